"""Trait schemes: how a personality is parsed, encoded for a network, predicted and scored.

In every scheme, a person's traits are one number in [0, 1] for each axis. A letter is encoded as 1 if it is the first
of its axis, and otherwise 0. A score is encoded as its percentile under a normal fit to the training cast.
"""

import itertools
import re
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from phmr.core.errors import InputError
from phmr.core.settings import FrozenModel
from phmr.corpus.casts import CastIndex
from phmr.corpus.records import Dataset, Personality

Traits = Sequence[float]

# A score more than this many standard deviations from the training cast's mean is on another scale.
_MAX_Z_SCORE = 10
# A predicted percentile is clipped this far from 0 and 1, where a score would be infinite.
_PERCENTILE_EPSILON = 0.001


class TraitScheme(FrozenModel):
    """A personality model. `name` is its column in the character list, and its field of `Character`.

    Each of `axes` is two letters, and the regex `suffix` matches what may follow a type's letters. A scheme with
    `columns`, one for each axis, also accepts scores; `scale` then holds each axis's mean and standard deviation. With
    `has_tokens`, each type is a token of the vocabulary; otherwise a network gets the traits as numbers.
    """

    name: str
    label: str
    axes: tuple[str, ...]
    suffix: str = ""
    columns: tuple[str, ...] = ()
    has_tokens: bool = False
    scale: tuple[tuple[float, float], ...] = ()

    @property
    def types(self) -> tuple[str, ...]:
        """Every combination of letters. A predictor gives a probability for each."""
        return tuple(map("".join, itertools.product(*self.axes)))

    def parse(self, text: str) -> str:
        """Parse `text` as a type, or raise `ValueError`."""
        letters_pattern = "".join(f"[{axis}]" for axis in self.axes)
        if match := re.fullmatch(f"({letters_pattern}){self.suffix}", text.upper()):
            return match[1]
        expected = f"one of the {len(self.types)} {self.label} types, such as {self.types[-1]}"
        raise ValueError(f"{self.name} {text!r} is not {expected}; leave it out if unknown")

    def encode(self, personality: Personality) -> list[float]:
        """Convert `personality`, a type or a tuple of scores, to traits in [0, 1]."""
        if isinstance(personality, str):
            return [float(letter == axis[0]) for letter, axis in zip(personality, self.axes)]
        z_scores = [(score - mean) / std for score, (mean, std) in zip(personality, self.scale)]
        if not z_scores or max(map(abs, z_scores)) > _MAX_Z_SCORE:
            expected = f"scores on another scale, near {self.scale[0][0]:.3g}" if z_scores else "letters"
            raise InputError(f"the {self.label} scores {personality} don't fit a model that learns from {expected}")
        return [NormalDist().cdf(z_score) for z_score in z_scores]

    def to_type(self, traits: Traits) -> str:
        """Round `traits` to the nearest type."""
        return "".join(axis[0] if trait >= 0.5 else axis[1] for trait, axis in zip(traits, self.axes))

    def to_scores(self, traits: Traits) -> dict[str, float]:
        """Convert `traits` to scores on the cast's scale, by column. The result is empty without a `scale`."""
        return {
            column: NormalDist(*scale).inv_cdf(min(max(trait, _PERCENTILE_EPSILON), 1 - _PERCENTILE_EPSILON))
            for column, scale, trait in zip(self.columns, self.scale, traits)
        }

    def to_type_probabilities(self, traits: np.ndarray) -> np.ndarray:
        """Convert `traits` (..., axes) to the cross-entropy target (..., types), which is one-hot for a type."""
        return np.where(build_type_matrix(len(self.axes)), traits[..., None, :], 1 - traits[..., None, :]).prod(-1)

    def to_expected_traits(self, probabilities: np.ndarray) -> np.ndarray:
        """Convert `probabilities` (..., types) to (..., axes): P(first letter), or the expected percentile."""
        return (probabilities @ build_type_matrix(len(self.axes))).clip(0, 1)

    def to_point_estimate(self, expected: np.ndarray) -> np.ndarray:
        """Round the `expected` traits to the more probable letters. Percentiles are returned unchanged."""
        return expected if self.scale else (expected >= 0.5).astype(float)

    def compute_error(self, expected: np.ndarray, gold: np.ndarray) -> np.ndarray:
        """Reduce (..., axes) to (...): the Hamming loss for letters, or the mean absolute percentile error."""
        return np.abs(self.to_point_estimate(expected) - gold).mean(-1)


MBTI = TraitScheme(
    name="mbti", label="MBTI", axes=("EI", "SN", "TF", "JP"), suffix=r"(?:\s*[-–]?\s*[AT])?", has_tokens=True
)
# The letters are SLOAN's: social or reserved, limbic or calm, organised or unstructured, accommodating or egocentric,
# and inquisitive or non-curious. The first of each is the high end of its column.
BIG_FIVE = TraitScheme(
    name="big_five",
    label="Big Five",
    axes=("SR", "LC", "OU", "AE", "IN"),
    columns=("extraversion", "neuroticism", "conscientiousness", "agreeableness", "openness"),
)
# A dataset that has several is run with the first, unless `traits` names another.
SCHEMES = {scheme.name: scheme for scheme in (MBTI, BIG_FIVE)}
# The adjectives for the first and the second letter of each axis.
_TRAIT_WORDS = {
    "mbti": (
        ("extraverted", "introverted"),
        ("sensing", "intuitive"),
        ("thinking", "feeling"),
        ("judging", "perceiving"),
    ),
    "big_five": (
        ("outgoing", "reserved"),
        ("anxious", "calm"),
        ("organized", "careless"),
        ("agreeable", "self-centered"),
        ("curious", "conventional"),
    ),
}
# A trait this close to the midpoint is described as slight.
_SLIGHT_TRAIT_DISTANCE = 0.15


def describe_traits(scheme: TraitScheme, traits: Traits) -> str:
    """Describe `traits` in words that a pretrained model knows, with one adjective for each axis of `scheme`."""
    adjectives = []
    for trait, (high_word, low_word) in zip(traits, _TRAIT_WORDS[scheme.name]):
        qualifier = "slightly " if abs(trait - 0.5) < _SLIGHT_TRAIT_DISTANCE else ""
        adjectives.append(qualifier + (high_word if trait >= 0.5 else low_word))
    return ", ".join(adjectives)


def build_type_matrix(axis_count: int) -> np.ndarray:
    """Return the traits of each type, with shape (types, axes), in the order of `TraitScheme.types`."""
    return np.array(list(itertools.product((1, 0), repeat=axis_count)))


def fit_trait_scheme(dataset: Dataset) -> TraitScheme:
    """Return the scheme of `dataset`, with `scale` fitted on the training split's speakers and question subjects."""
    scheme = SCHEMES[dataset.scheme]
    scores_by_key = {key: label for key, label in dataset.types().items() if not isinstance(label, str)}
    if not scores_by_key:
        return scheme
    casts = CastIndex.from_dataset(dataset)
    train_keys = {casts.get_person_key(question.clip, question.person) for question in dataset.labelled("train")}
    for clip in dataset.clips.values():
        if clip.split == "train":
            train_keys.update(casts.get_speaker_keys(clip))
    all_scores = list(scores_by_key.values())
    train_scores = np.array([scores for key, scores in scores_by_key.items() if key in train_keys] or all_scores)
    # Nothing can be learned on an axis with zero training variance, so any positive standard deviation works there.
    stds = np.where(train_scores.std(0) > 0, train_scores.std(0), np.ptp(all_scores, axis=0) + 1)
    return scheme.replace(scale=tuple(zip(train_scores.mean(0).tolist(), stds.tolist())))


def get_gold_types(dataset: Dataset) -> dict[str, str]:
    """Map each labelled character's key to their type. Scores are binarized at the training mean."""
    scheme = fit_trait_scheme(dataset)
    return {key: scheme.to_type(scheme.encode(label)) for key, label in dataset.types().items()}
