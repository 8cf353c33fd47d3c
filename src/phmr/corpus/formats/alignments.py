"""Read and write `alignment.jsonl`, which records how an import aligned each episode's script with its subtitles."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from phmr.core.errors import Problem
from phmr.core.text import format_count
from phmr.corpus.formats import cells
from phmr.corpus.formats.dataset_writer import write_jsonl
from phmr.corpus.formats.tables import Row, parse_table
from phmr.corpus.problems import create_finding, format_examples

_FILE_NAME = "alignment.jsonl"
# An episode with a smaller fraction of aligned subtitles is reported as a finding.
_MIN_ALIGNED_FRACTION = 0.7


@dataclass(frozen=True, slots=True)
class AlignedPair:
    """A subtitle and the script text that is aligned with it.

    An unaligned subtitle has no `speaker`, and an unaligned speech of the script has an empty `subtitle`.
    """

    start: float | None
    speaker: str | None
    script: str
    subtitle: str


def compute_aligned_fraction(pairs: Sequence[AlignedPair]) -> float:
    """Return the fraction of the subtitles in `pairs` that are aligned with the script."""
    is_aligned = [bool(pair.speaker) for pair in pairs if pair.subtitle]
    return sum(is_aligned) / max(len(is_aligned), 1)


def write_alignments(pairs_by_episode: Mapping[str, Sequence[AlignedPair]], directory: Path) -> None:
    """Write `pairs_by_episode` into the dataset `directory`. No file is written if there are no pairs."""
    rows = [
        {"clip": clip, "start": pair.start, "speaker": pair.speaker, "script": pair.script, "subtitle": pair.subtitle}
        for clip, pairs in pairs_by_episode.items()
        for pair in pairs
    ]
    if rows:
        write_jsonl(directory / _FILE_NAME, rows)


def read_alignments(directory: Path, problems: list[Problem]) -> dict[str, list[AlignedPair]]:
    """Read the aligned pairs of the dataset `directory` by episode, and append any invalid row to `problems`."""
    pairs_by_episode = defaultdict[str, list[AlignedPair]](list)

    def add_pair(row: Row) -> None:
        start = cells.parse_seconds(row.cells["start"], "start") if "start" in row.cells else None
        script = cells.get_optional_text(row, "script") or ""
        subtitle = cells.get_optional_text(row, "subtitle") or ""
        pairs = pairs_by_episode[cells.parse_clip_name(row)]
        pairs.append(AlignedPair(start, cells.get_optional_text(row, "speaker"), script, subtitle))

    path = directory / _FILE_NAME
    if path.exists():
        parse_table(path, ["clip"], add_pair, problems)
    return pairs_by_episode


def find_poor_alignments(pairs_by_episode: Mapping[str, Sequence[AlignedPair]]) -> list[Problem]:
    """Return a finding if any episode has less than `_MIN_ALIGNED_FRACTION` of its subtitles aligned."""
    examples = []
    for episode, pairs in pairs_by_episode.items():
        fraction = compute_aligned_fraction(pairs)
        if fraction < _MIN_ALIGNED_FRACTION:
            examples.append(f"{episode} ({fraction:.0%})")
    if not examples:
        return []
    message = (
        f"the script is aligned with under {_MIN_ALIGNED_FRACTION:.0%} of the subtitles in "
        f"{format_count(len(examples), 'episode')}: {format_examples(examples)}"
    )
    return [create_finding("poorly-placed", "dialogue", message)]
