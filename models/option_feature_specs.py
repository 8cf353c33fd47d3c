"""The registry of option features: the inputs of the `pretrained` reasoner, which `model.evidence` selects.

This module imports no torch, so that settings can be validated cheaply. `phmr.features.text.option_features` computes
the values. Saved models depend on every formula and constant here. Notation:

    o           an option
    d           the distance in seconds from a visible line or row to the masked span
    decay(d)    exp(-d / tau), for each tau in (3, 12, 1000) seconds unless a formula gives others
    wmean(x)    sum(decay(d) * x) / (sum(decay(d)) + 0.1), over the visible lines or rows
    w(t)        the weight of a token t of o: (1 - the fraction of the other options that contain t) ** 2,
                times 0.15 for a stop word
    h(t)        the L2-normalized hidden state of t
    u(o)        the distinctive embedding of o: normalize(sum(w(t) * h(t)) + 0.001 * mean(h(t)))
    s(o)        the L2-normalized sentence embedding of o
    length(o)   (log n, n, whether o is the longest option), for n characters
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Evidence = Literal[
    # Functions of the options alone.
    "wording", "meaning", "style", "voice",
    # Functions of the options and the visible text.
    "matches", "echoes", "names", "fit", "likelihood", "state",
    # Functions of the options and the visible dense rows.
    "pictures", "windows", "rows",
]  # fmt: skip
TextModelSetting = Literal["text_encoder", "language_model", "line_encoder"]


@dataclass(frozen=True, kw_only=True)
class OptionFeatureSpec:
    """The definition of one block of per-option features.

    `text_model` is the field of `ModelSettings` that names the frozen model that the feature needs, if it needs one.
    If `changes_architecture` is set, selecting the feature gives `PretrainedReasoner` a term for each recurring
    character, and the regularization for large datasets.
    """

    formula: str
    text_model: TextModelSetting | None = None
    changes_architecture: bool = False


OPTION_FEATURES: dict[Evidence, OptionFeatureSpec] = {
    "wording": OptionFeatureSpec(
        formula="length(o); the mean and max over the other options p of u(o) . u(p) and of s(o) . s(p); sum(w(t))",
        text_model="text_encoder",
    ),
    "meaning": OptionFeatureSpec(formula="u(o)", text_model="text_encoder"),
    "style": OptionFeatureSpec(
        formula="the mean hidden state of o in an early layer and in the middle layer",
        text_model="text_encoder",
    ),
    "voice": OptionFeatureSpec(
        formula="the mean hidden state of the anonymized o in the middle layer and in the last layer",
        text_model="line_encoder",
        changes_architecture=True,
    ),
    "matches": OptionFeatureSpec(
        formula=(
            "Over the visible behaviors b, with embeddings e(b) and s(b), for each tau: sum(exact), sum(exact) / W, "
            "sum(soft), sum(soft) / W, max(soft), max(decay(d) * u(o) . e(b)), wmean(u(o) . e(b)), wmean(s(o) . s(b)). "
            "exact(t) = w(t) * max over b of decay(d) * [t is in b]. "
            "soft(t) = w(t) * max over b and its tokens v of decay(d) * max(h(t) . h(v) - chance cosine, 0). "
            "W = sum(w(t)) + 0.3. e(b) = normalize(sum(h(v)))."
        ),
        text_model="text_encoder",
    ),
    "echoes": OptionFeatureSpec(formula="`matches`, over the visible dialogue", text_model="text_encoder"),
    "names": OptionFeatureSpec(
        formula=(
            "Over the characters that o names and some other option does not: whether there are any, and for tau in "
            "(10, 1000) the mean decay(d) of their nearest utterance, mention in dialogue, and mention in a behavior"
        ),
    ),
    "fit": OptionFeatureSpec(
        formula=(
            "length(o); then for x in (middle-layer cosine, last-layer cosine, shared stems / (2 + stems of o)) "
            "between o and each visible line, centered over the options: sum(decay(d) * x) / (sum(decay(d)) + 0.3) for "
            "tau in (2, 20) and each of 8 line categories (dialogue or behavior, the target person's or not, past or "
            "future), and max(x, 0) over the dialogue and over the behaviors"
        ),
        text_model="line_encoder",
    ),
    "likelihood": OptionFeatureSpec(
        formula=(
            "sum(p), mean(p), min(p), the token count, sum(g), sum(max(g, 0)), sum(max(g - 2, 0)), max(g), min(g). "
            "p(t) = log P(t) without the scene in the prompt. g(t) = log P(t | scene) - p(t)."
        ),
        text_model="language_model",
    ),
    "state": OptionFeatureSpec(
        formula="the last layer's hidden state over o, with the scene in the prompt",
        text_model="language_model",
    ),
    "pictures": OptionFeatureSpec(
        formula=(
            "`windows`, after centering the normalized text embeddings over the options, and subtracting the training "
            "mean, which is fitted with `rows`, from each window"
        ),
    ),
    "windows": OptionFeatureSpec(
        formula=(
            "max(decay(d) * x) and wmean(x) for each tau, summed over the video backbones that have a text tower. "
            "x = the cosine similarity of o and a visible window, centered over the options."
        ),
    ),
    "rows": OptionFeatureSpec(
        formula=(
            "For each dense modality and text modality: cos(e, P r) for each tau, and the mean and standard deviation "
            "of cos(e, P r) over the training rows. e = the centered last-layer embedding of o. r = the centered, "
            "decay-weighted mean of the visible rows. P = a cross-modal projection, fitted by ridge regression."
        ),
        text_model="line_encoder",
    ),
}

# The default for a small dataset uses the large text encoder. That would take hours for a large dataset, whose default
# needs only the small line encoder.
SMALL_DATASET_FEATURES: tuple[Evidence, ...] = (
    "wording", "meaning", "style", "matches", "echoes", "names", "pictures", "rows",
)  # fmt: skip
LARGE_DATASET_FEATURES: tuple[Evidence, ...] = ("voice", "fit", "names", "pictures", "rows")


def get_feature_specs(names: Iterable[Evidence]) -> list[OptionFeatureSpec]:
    """Return the spec of each option feature in `names`."""
    return [OPTION_FEATURES[name] for name in names]
