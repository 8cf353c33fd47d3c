"""The contract of reasoners, predictors and backbones, checked on a synthetic scene with random weights.

The main rule is that the masked span must not affect a score. A network receives only the visible context, so it can
violate that rule only by reading its padding or the other examples in its batch.
"""

import copy
import io
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor

from phmr.core.errors import InputError
from phmr.core.settings import FrozenModel
from phmr.corpus.modalities import MODALITIES, TEXT_FIELDS, Modality, is_dense
from phmr.corpus.records import Character, Clip, Dataset, Line, Question
from phmr.corpus.settings import DatasetSettings
from phmr.corpus.vocabulary import Lexicon, fit_vocabulary
from phmr.features.runtime import Runtime
from phmr.models.backbones.base import Backbone, create_probe_pixels, use_seed
from phmr.models.inputs import Sizes
from phmr.models.layers import Network
from phmr.models.spec import Role
from phmr.store.feature_sets import ClipRows, FeatureSet
from phmr.store.recipe import WINDOW, Part, Recipe
from phmr.training.batches import Examples
from phmr.training.encoding import Encoder
from phmr.training.examples import encode_questions, encode_speakers, list_question_speakers
from phmr.training.settings import View
from phmr.training.trainer import compute_logits

_WINDOW_COUNT = 6
_VIDEO_WIDTH = 8
_FRAME_SIDE = 64
_CAST = [Character("Ana", "ENFP"), Character("Bo", "ISTJ"), Character("Cy", "INTP")]
_CAST_WITH_OTHER_TYPES = [Character("Ana", "ISTJ"), Character("Bo", "ENFP"), Character("Cy", "ESFJ")]
_ACTIONS = ("opens the window", "drinks her cold tea at last", "laughs", "drops a plate")
_UTTERANCES = (
    "Who left the window open?",
    "The tea is cold.",
    "Mind that plate, please!",
    "Ha.",
    "So it is you again.",
)
_QUESTION = Question("asked", "clip", 3.5, 5, tuple(f"Ana {action}." for action in _ACTIONS), 1, "Ana")
# A span, in seconds, inside the visible context of `_QUESTION`.
_VISIBLE_SPAN = (0.5, 1.25)
_PREDICTOR_MODALITIES = MODALITIES[:2]
# Rounding depends on the batch shape.
_TOLERANCE = 1e-4
_WEIGHT_NOISE_STD = 0.1
# An exception is attributed to the innermost stack frame outside these directories.
_LIBRARY_DIRECTORIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


class ModelCheck(FrozenModel):
    """The result of a contract check. `breaches` are the violated rules, and `ignores` the inputs with no effect."""

    model: str
    kind: str
    breaches: list[str]
    ignores: list[str] = Field(default_factory=list)


def _create_synthetic_dataset() -> Dataset:
    dialogue = []
    for index in range(12):
        start = 0.75 * index
        dialogue.append(Line(start, start + 0.6, _UTTERANCES[index % len(_UTTERANCES)], _CAST[index % len(_CAST)].name))
    behaviors = []
    for index in range(5):
        text = f"{_CAST[index % len(_CAST)].name} {_ACTIONS[index % len(_ACTIONS)]}."
        behaviors.append(Line(2 * index, 2 * index + 1, text))
    return Dataset(DatasetSettings(), [_QUESTION], _CAST, {"clip": Clip("clip", "clip", "train", dialogue, behaviors)})


@dataclass(frozen=True)
class _Harness:
    """Runs the reasoner or predictor of `runtime` on a synthetic `dataset` and its `video` features."""

    runtime: Runtime
    role: Role
    dataset: Dataset
    video: Tensor

    def encode_examples(self, questions: Sequence[Question], **view_options: Any) -> tuple[Examples, Sizes]:
        """Encode `questions` for a reasoner, or their speakers for a predictor. `view_options` are `View` fields."""
        recipe = Recipe(parts=(Part(key="video", label="video", width=_VIDEO_WIDTH),))
        clip_rows = ClipRows("", _WINDOW_COUNT, WINDOW, _WINDOW_COUNT * WINDOW, (0,))
        features = {"video": FeatureSet(recipe, {"clip": clip_rows})}
        lexicon = Lexicon(fit_vocabulary(_create_synthetic_dataset(), 300), self.dataset.characters)
        encoder = Encoder(lexicon, self.runtime.settings.model, torch.device("cpu"), features, {"video": self.video})
        encoder.read_frames = self.render_frames
        if self.role == "reasoner":
            view = View(modalities=MODALITIES, **view_options)
            dataset = replace(self.dataset, questions=list(questions))
            examples = encode_questions(self.runtime, encoder, dataset, questions, view, {})[0]
            return examples, encoder.get_sizes(view.modalities, examples)
        speakers = [speaker for _, speaker in list_question_speakers(self.dataset, questions, encoder)]
        examples = encode_speakers(self.runtime, encoder, self.dataset, speakers, _PREDICTOR_MODALITIES)
        return examples, encoder.get_sizes(_PREDICTOR_MODALITIES, examples)

    def render_frames(self, clip: str, spans: Sequence[tuple[float, float]]) -> list[tuple[float, bytes]]:
        """Render each window's row of `video` as a frame of gray stripes."""
        frames = []
        for start, end in spans:
            pixels = (255 * self.video[1 + round(start / WINDOW)].float().sigmoid()).byte().numpy()
            buffer = io.BytesIO()
            Image.fromarray(pixels[None]).resize((_FRAME_SIDE, _FRAME_SIDE)).convert("RGB").save(buffer, "JPEG")
            frames.append(((start + end) / 2, buffer.getvalue()))
        return frames

    def build_network(self, sizes: Sizes) -> Network:
        """Build the network with noise added to its weights, since a zero-initialized layer would hide its inputs."""
        settings = self.runtime.settings.model
        with use_seed(0):
            network = settings.get_spec(self.role).build(settings, sizes)
            for parameter in network.parameters():
                parameter.data += _WEIGHT_NOISE_STD * torch.randn_like(parameter)
        return network

    def compute_scores(self, *questions: Question, **view_options: Any) -> Tensor:
        """Return the logits of `questions`, by default `_QUESTION`, as one batch."""
        examples, sizes = self.encode_examples(questions or [_QUESTION], **view_options)
        return compute_logits(self.build_network(sizes), examples)

    def perturb_span(self, modality: Modality, start: float, end: float) -> _Harness:
        """Return a copy in which all content of `modality` that overlaps `start` to `end` seconds is changed."""
        dataset = copy.deepcopy(self.dataset)
        video = self.video.clone()
        if is_dense(modality):
            rows = slice(1 + math.floor(start / WINDOW), 1 + math.ceil(end / WINDOW))
            video[rows] += torch.linspace(-3, 3, _VIDEO_WIDTH)
        else:
            lines = getattr(dataset.clips["clip"], TEXT_FIELDS[modality])
            new_line = Line(start, end, f"Cy {_QUESTION.options[0]}", "Ana" if modality == "dialogue" else None)
            outside_lines = [line for line in lines if line.end <= start or line.start >= end]
            lines[:] = sorted([new_line, *outside_lines], key=lambda line: line.start)
        return replace(self, dataset=dataset, video=video)


def _is_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, rtol=_TOLERANCE, atol=_TOLERANCE)


def _has_valid_output(harness: _Harness) -> bool:
    """Check the shape of the logits, and that logits and gradients are finite."""
    examples, sizes = harness.encode_examples([_QUESTION, replace(_QUESTION, id="other", start=6, end=7)])
    network = harness.build_network(sizes)
    logits = network(examples.get_batch(torch.arange(len(examples))))
    class_count = len(_ACTIONS) if harness.role == "reasoner" else 2**sizes.traits
    loss = network.compute_loss(logits, examples.targets) + network.compute_regularization()
    if loss.requires_grad:
        loss.backward()
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    is_finite = all(bool(values.isfinite().all()) for values in (logits, *gradients))
    return logits.shape == (len(examples), class_count) and is_finite


def _is_deterministic(harness: _Harness) -> bool:
    return torch.equal(harness.compute_scores(), harness.compute_scores())


def _is_invariant_to_masked_span(harness: _Harness) -> bool:
    """Perturb the masked span of `_QUESTION`, in a batch with a question for which that span is visible."""
    neighbor = replace(_QUESTION, id="neighbour", start=0, end=0.25)
    example_count = len(harness.compute_scores())
    expected = harness.compute_scores(_QUESTION, neighbor)[:example_count]
    for modality in MODALITIES:
        perturbed = harness.perturb_span(modality, _QUESTION.start, _QUESTION.end)
        if not _is_close(expected, perturbed.compute_scores(_QUESTION, neighbor)[:example_count]):
            return False
    return True


def _is_invariant_to_padding(harness: _Harness) -> bool:
    short_question = replace(_QUESTION, id="short", start=0, end=7, options=("Yes", "No"), answer=0, person="Bo")
    unpadded = harness.compute_scores(short_question)
    padded = harness.compute_scores(short_question, _QUESTION)
    return _is_close(padded[: len(unpadded), : unpadded.shape[1]], unpadded)


def _is_invariant_to_option_order(harness: _Harness) -> bool:
    order = [2, 0, 3, 1]
    reordered = replace(_QUESTION, options=tuple(_QUESTION.options[index] for index in order))
    return _is_close(harness.compute_scores(reordered), harness.compute_scores()[:, order])


def _has_distinct_scores(harness: _Harness) -> bool:
    return bool(harness.compute_scores().std() > _TOLERANCE)


def _can_score_empty_context(harness: _Harness) -> bool:
    fully_masked = replace(_QUESTION, start=0, end=100, person=None)
    if not harness.compute_scores(fully_masked).isfinite().all():
        return False
    return bool(harness.compute_scores(context="none", personality="none").isfinite().all())


def _is_invariant_to_identity(harness: _Harness) -> bool:
    def score_utterance(speaker: str, listener: str) -> Tensor:
        clip = Clip("clip", "clip", "train", [Line(20, 21, f"Mind that plate, {listener}.", speaker)])
        return replace(harness, dataset=replace(harness.dataset, clips={"clip": clip})).compute_scores()

    return torch.equal(score_utterance("Ana", "Bo"), score_utterance("Bo", "Cy"))


# Each rule, with the message that reports its violation.
_SHARED_RULES = {
    _has_valid_output: "It can't be built, or doesn't return finite logits of the expected shape and finite gradients",
    _is_deterministic: "Its scores are not deterministic: disable randomness outside training",
    _is_invariant_to_masked_span: "The masked span affects a score, through other examples in the batch",
    _is_invariant_to_padding: "Padding or other examples in the batch affect a score: apply every mask",
}
_RULES: dict[Role, dict[Callable[[_Harness], bool], str]] = {
    "reasoner": {
        **_SHARED_RULES,
        _has_distinct_scores: "It gives every option the same score",
        _is_invariant_to_option_order: "The order of the options changes their scores",
        _can_score_empty_context: "It fails with no context, no cast, or `batch.people` None",
    },
    "predictor": {
        **_SHARED_RULES,
        _is_invariant_to_identity: "The identity of the speaker or of a mentioned person changes its prediction",
    },
}


def check_network(runtime: Runtime, role: Role) -> ModelCheck:
    """Check the contract of the reasoner or predictor that `runtime.settings.model` selects for `role`."""
    video = torch.randn(1 + _WINDOW_COUNT, _VIDEO_WIDTH, generator=torch.Generator().manual_seed(0)).half()
    video[0] = 0  # Row 0 is padding.
    harness = _Harness(runtime, role, _create_synthetic_dataset(), video)
    name = getattr(runtime.settings.model, role)
    violations = _find_violations({message: partial(rule, harness) for rule, message in _RULES[role].items()})
    if violations:
        return ModelCheck(model=name, kind=role, breaches=violations)
    return ModelCheck(model=name, kind=role, breaches=[], ignores=_find_ignored_inputs(harness))


def _find_ignored_inputs(harness: _Harness) -> list[str]:
    """List the inputs, modalities or `personality`, that can be perturbed without changing any score."""
    modalities = MODALITIES if harness.role == "reasoner" else _PREDICTOR_MODALITIES
    variants = {modality: harness.perturb_span(modality, *_VISIBLE_SPAN) for modality in modalities}
    if harness.role == "reasoner":
        variants["personality"] = replace(harness, dataset=replace(harness.dataset, characters=_CAST_WITH_OTHER_TYPES))
    expected = harness.compute_scores()
    return [name for name, variant in variants.items() if torch.equal(variant.compute_scores(), expected)]


@torch.no_grad()
def check_backbone(backbone: Backbone, name: str) -> ModelCheck:
    """Check `backbone`. A window's features must not depend on the other windows in its batch, which may be masked."""
    pixels = create_probe_pixels(3, len(backbone.frames))

    def has_valid_output() -> bool:
        features = backbone(pixels)
        return features.shape == (3, backbone.width) and bool(features.half().isfinite().all())

    def is_invariant_to_batch() -> bool:
        return _is_close(backbone(pixels[:2])[0], backbone(pixels[::2])[0])

    rules = {
        "It doesn't return features of shape (windows, width) within the range of float16": has_valid_output,
        "A window's features depend on the other windows of its batch": is_invariant_to_batch,
    }
    return ModelCheck(model=name, kind="backbone", breaches=_find_violations(rules))


def _describe_exception(error: Exception) -> str:
    """Format `error` with the innermost source location outside torch and phmr, or else the innermost one."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_DIRECTORIES)]
    frame = (user_frames or frames)[-1]
    return f"{frame.filename}:{frame.lineno} raised {type(error).__name__}: {error}"


def _find_violations(rules: Mapping[str, Callable[[], bool]]) -> list[str]:
    """Return the message of each of `rules` that returns False or raises.

    The first rule checks that the network runs at all. If it fails, the rest would repeat that error and are skipped.
    """
    violations = []
    for index, (message, is_satisfied) in enumerate(rules.items()):
        try:
            if not is_satisfied():
                violations.append(f"{message}.")
        except InputError:
            raise
        except Exception as error:  # A custom model may raise any exception.
            violations.append(f"{message}. {_describe_exception(error)}")
        if violations and index == 0:
            break
    return violations
