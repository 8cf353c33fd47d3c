"""The layout of one question in the browser: its visible context around the masked span."""

from dataclasses import dataclass

from phmr.corpus.modalities import TEXT_FIELDS, Modality
from phmr.corpus.records import Line
from phmr.experiments.attention_traces import AttentionTrace

_MAX_QUOTED_LINE_COUNT = 40
# In percent of the timeline, so that a very short span stays visible.
_MIN_SPAN_WIDTH = 0.4


@dataclass(frozen=True)
class TimelineSpan:
    """A span with `left` and `width` in percent of the timeline, and an attention `weight` from 0 to 1."""

    left: float
    width: float
    weight: float = 0
    line: Line | None = None


@dataclass(frozen=True)
class Timeline:
    """One track of spans per modality, and the lines to quote before and after the masked span.

    If there are too many lines, those with the highest attention are quoted, and then the nearest.
    """

    start: float
    end: float
    masked_span: TimelineSpan
    tracks: dict[Modality, list[TimelineSpan]]
    lines_before: list[TimelineSpan]
    lines_after: list[TimelineSpan]


def build_timeline(trace: AttentionTrace) -> Timeline:
    """Build the timeline of the question in `trace`."""
    scene = trace.scene
    intervals_by_modality: dict[Modality, list[tuple[float, float, Line | None]]] = {}
    for modality in TEXT_FIELDS:
        intervals_by_modality[modality] = [(line.start, line.end, line) for line in scene.get_lines(modality)]
    for modality, rows in scene.rows.items():
        intervals_by_modality[modality] = [(*trace.row_times[modality][row].tolist(), None) for row in rows]
    times = [scene.start, scene.end]
    for intervals in intervals_by_modality.values():
        for start, end, _ in intervals:
            times += [start, end]
    start_time = min(times)
    end_time = max(times)
    percent_per_second = 100 / max(end_time - start_time, 1e-3)

    def create_span(start: float, end: float, line: Line | None = None, weight: float = 0) -> TimelineSpan:
        left = (start - start_time) * percent_per_second
        width = max((end - start) * percent_per_second, _MIN_SPAN_WIDTH)
        return TimelineSpan(round(left, 1), round(width, 1), round(weight, 2), line)

    tracks: dict[Modality, list[TimelineSpan]] = {}
    for modality, intervals in intervals_by_modality.items():
        weights = trace.attention.get(modality, {})
        max_weight = max(weights.values(), default=0) or 1
        if intervals:
            tracks[modality] = [
                create_span(*interval, weights.get(index, 0) / max_weight) for index, interval in enumerate(intervals)
            ]
    masked_span = create_span(scene.start, scene.end)
    line_spans = [span for track in tracks.values() for span in track if span.line]
    line_spans.sort(key=lambda span: (-span.weight, abs(span.left - masked_span.left)))
    quoted_spans = sorted(line_spans[:_MAX_QUOTED_LINE_COUNT], key=lambda span: span.left)
    lines_before = [span for span in quoted_spans if span.line and span.line.start < scene.start]
    return Timeline(start_time, end_time, masked_span, tracks, lines_before, quoted_spans[len(lines_before) :])
