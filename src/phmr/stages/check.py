"""`phmr check`: validates and audits a dataset, and reports all of its problems in one pass."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from phmr.core.errors import InputError, Problem, WorkError
from phmr.core.filesystem import write_atomically
from phmr.core.hashing import hash_values
from phmr.corpus.formats.alignments import AlignedPair, compute_aligned_fraction, find_poor_alignments, read_alignments
from phmr.corpus.formats.dataset_reader import find_split_problems, parse_dataset
from phmr.corpus.problems import has_errors
from phmr.corpus.settings import SplitSettings
from phmr.corpus.splits import assign_splits
from phmr.evaluation.audit import audit_dataset
from phmr.features.planning import plan_extraction
from phmr.features.source import VideoSource
from phmr.features.video_summaries import summarize_videos
from phmr.stages.workspace import Workspace
from phmr.store.feature_sets import FeatureSet


class CheckResult(BaseModel):
    """A dataset's row counts, validation errors and audit findings.

    For each episode whose script was aligned to subtitles, `placed` is the fraction of aligned subtitles, and
    `alignment` is the path of the HTML page that shows them. `notes` describe the consequences of any leaks.
    """

    counts: dict[str, int]
    problems: list[Problem]
    placed: dict[str, float] = {}
    alignment: str | None = None
    notes: list[str] = []

    @property
    def is_valid(self) -> bool:
        """Whether none of `problems` is an error."""
        return not has_errors(self.problems)


def check(
    directory: Path, split: SplitSettings, page_directory: Path | None = None, *, workspace: Workspace | None = None
) -> CheckResult:
    """Validate the dataset in `directory`, probe its videos, and audit it for leaks.

    If the dataset has alignments, their page is written to `page_directory`. The videos' hashes and thumbnails are
    cached in `workspace`, if it is given.
    """
    if workspace is None:
        with tempfile.TemporaryDirectory() as temporary_directory:
            return check(directory, split, page_directory, workspace=Workspace.open(temporary_directory))
    try:
        parsed = parse_dataset(directory)
    except InputError as error:
        empty_counts: dict[str, int] = dict.fromkeys(("clips", "questions", "utterances", "behaviors"), 0)
        return CheckResult(counts=empty_counts, problems=error.problems)

    dataset = assign_splits(parsed.dataset, split)
    problems = list(parsed.problems)
    if dataset.questions or not has_errors(problems):
        problems += find_split_problems(parsed, split)
    if workspace.settings.forecast:
        dataset = replace(dataset, settings=dataset.settings.replace(forecast=True))

    videos = VideoSource.from_dataset(directory, dataset)
    summaries, video_problems = summarize_videos(workspace, videos, _find_stored_features(workspace, videos))
    alignments = read_alignments(directory, problems)
    audit = audit_dataset(workspace, [dataset], summaries, find_poor_alignments(alignments))
    page_path = None
    if page_directory and alignments:
        page_path = str(_write_alignment_page(directory, alignments, page_directory))
    return CheckResult(
        counts=dataset.count_rows(),
        problems=sorted([*problems, *video_problems, *audit.findings], key=lambda problem: problem.severity),
        placed={episode: compute_aligned_fraction(pairs) for episode, pairs in alignments.items()},
        alignment=page_path,
        notes=audit.notes,
    )


def _find_stored_features(workspace: Workspace, videos: VideoSource) -> FeatureSet | None:
    """Find the imported or cached video features that a run would use for a dataset that has no video files."""
    if not videos.media:
        # Errors in the store are reported by `phmr run`.
        with suppress(InputError, WorkError):
            plan = plan_extraction(workspace, videos)
            return plan.collect_features(workspace.open_store().load_catalog())
    return None


def _write_alignment_page(
    dataset_directory: Path, alignments: Mapping[str, Sequence[AlignedPair]], page_directory: Path
) -> Path:
    """Write the HTML page of `alignments` to `page_directory`, and return its path."""
    from phmr.report.alignment import render_alignment_page

    dataset_directory = dataset_directory.resolve()
    page_path = page_directory / f"{dataset_directory.name}-{hash_values(str(dataset_directory))[:6]}.html"
    write_atomically(page_path, render_alignment_page(dataset_directory.name, alignments).encode())
    return page_path
