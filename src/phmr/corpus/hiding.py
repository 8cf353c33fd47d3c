"""Context masking. Every model, stage and report gets a question's visible context from `scene_of`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from phmr.corpus.modalities import TEXT_FIELDS, Modality
from phmr.corpus.records import Clip, Line, Question
from phmr.corpus.settings import DatasetSettings

Side = Literal["both", "past", "future"]
RowTimes = np.ndarray | Mapping[Modality, np.ndarray]
NO_WINDOWS = np.empty((0, 2))
# `SceneFinder` prefilters a clip's lines with NumPy when there are more than this.
_MAX_UNFILTERED_LINES = 200


def is_masked(start: Any, end: Any, masked_span: tuple[float, float]) -> Any:
    """Return whether the span from `start` to `end` intersects `masked_span`, elementwise for arrays.

    Two spans intersect if they share more than an endpoint, or if one has zero length and lies within the other,
    endpoints included.
    """
    masked_start, masked_end = masked_span
    overlaps = (start < masked_end) & (end > masked_start)
    touches = (start <= masked_end) & (end >= masked_start)
    return overlaps | (touches & ((start == end) | (masked_start == masked_end)))


@dataclass(frozen=True, slots=True)
class Scene:
    """The visible context around the masked span from `start` to `end`.

    `rows` maps each dense modality to the indices of the clip's visible feature rows.
    """

    clip: str
    start: float
    end: float
    dialogue: Sequence[Line] = ()
    behaviors: Sequence[Line] = ()
    rows: Mapping[Modality, Sequence[int]] = field(default_factory=dict)

    @property
    def windows(self) -> Sequence[int]:
        """The indices of the visible video rows."""
        return self.rows.get("video", ())

    def get_lines(self, modality: Modality) -> Sequence[Line]:
        """Return the visible lines of the text modality `modality`."""
        return getattr(self, TEXT_FIELDS[modality])

    def compute_offset(self, start: float, end: float) -> float:
        """Return the seconds from the masked span to the visible span from `start` to `end`, negative in the past."""
        if start < self.start:
            return min(end - self.start, -1e-6)
        return max(start - self.end, 0)

    def compute_row_offsets(self, modality: Modality, times: np.ndarray) -> list[float]:
        """Return the offset of each visible row of `modality`. `times` has shape (rows, 2), for the whole clip."""
        visible_times = times[list(self.rows.get(modality, ()))]
        return [self.compute_offset(start, end) for start, end in visible_times.tolist()]

    def select_modalities(self, modalities: Collection[Modality]) -> Scene:
        """Return a copy that holds only `modalities`."""
        cleared_fields: dict[str, Any] = {
            field_name: () for modality, field_name in TEXT_FIELDS.items() if modality not in modalities
        }
        rows = {modality: indices for modality, indices in self.rows.items() if modality in modalities}
        return replace(self, rows=rows, **cleared_fields)


def scene_of(
    question: Question,
    clip: Clip,
    window_times: RowTimes,
    settings: DatasetSettings,
    side: Side = "both",
) -> Scene:
    """Mask `clip` for `question`, and return the context that stays visible on `side` of the masked span.

    `window_times` holds each feature row's start and end, with shape (rows, 2): one array for the video, or a mapping
    with an array for each dense modality.
    """
    context_start = question.end if side == "future" else question.start - settings.context
    context_end = question.start if side == "past" or settings.forecast else question.end + settings.context

    def add_margin(margin: float) -> tuple[float, float]:
        if not margin:
            return question.start, question.end
        # Rounded, so that floating-point error cannot mask a line that ends exactly where the margin begins.
        return round(question.start - margin, 6), round(question.end + margin, 6)

    def select_visible_lines(lines: Sequence[Line], margin: float) -> list[Line]:
        masked_span = add_margin(margin)
        return [
            line
            for line in lines
            if line.start < context_end and line.end > context_start
            if not is_masked(line.start, line.end, masked_span)
        ]

    dialogue = select_visible_lines(clip.dialogue, settings.dialogue_margin)
    behaviors = [
        line
        for line in select_visible_lines(clip.behaviors, settings.behavior_margin)
        if line.question != question.id and question.id not in line.hidden_from
    ]

    times_by_modality = window_times if isinstance(window_times, Mapping) else {"video": window_times}
    rows: dict[Modality, Sequence[int]] = {}
    for modality, times in times_by_modality.items():
        starts = times[:, 0]
        ends = times[:, 1]
        is_in_context = (ends > context_start) & (starts < context_end)
        is_visible = is_in_context & ~is_masked(starts, ends, add_margin(settings.get_margin(modality)))
        rows[modality] = np.flatnonzero(is_visible).tolist()
    return Scene(clip.name, question.start, question.end, dialogue, behaviors, rows)


class SceneFinder:
    """A faster `scene_of` for many questions, which first drops a long clip's lines outside the context window.

    It caches each clip's line times, so create a new instance after a clip changes.
    """

    def __init__(self, settings: DatasetSettings) -> None:
        self._settings = settings
        self._line_times: dict[tuple[str, str], np.ndarray] = {}

    def __call__(self, question: Question, clip: Clip, times: RowTimes = NO_WINDOWS, side: Side = "both") -> Scene:
        """Return the context of `clip` that is visible to `question`."""
        return scene_of(question, self._crop_to_context(question, clip), times, self._settings, side)

    def _crop_to_context(self, question: Question, clip: Clip) -> Clip:
        context = self._settings.context
        cropped_fields: dict[str, Any] = {}
        for field_name in TEXT_FIELDS.values():
            lines = getattr(clip, field_name)
            if len(lines) <= _MAX_UNFILTERED_LINES:
                continue
            cache_key = (clip.name, field_name)
            if cache_key not in self._line_times:
                self._line_times[cache_key] = np.array([[line.start for line in lines], [line.end for line in lines]])
            starts, ends = self._line_times[cache_key]
            is_in_context = (starts < question.end + context) & (ends > question.start - context)
            cropped_fields[field_name] = [lines[index] for index in np.flatnonzero(is_in_context).tolist()]
        return replace(clip, **cropped_fields) if cropped_fields else clip
