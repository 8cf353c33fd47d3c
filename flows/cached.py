"""Loads a command's summary if it has nothing to compute, which saves the seconds that Prefect takes to start.

Each function returns None if any output is pending.
"""

from collections.abc import Sequence
from pathlib import Path

from phmr.core.errors import InputError, WorkError
from phmr.experiments.bundle_writer import get_model_name
from phmr.experiments.promotion import needs_decision
from phmr.features.extraction import ExtractionResult, extract_in_process
from phmr.features.plan import ExtractionPlan
from phmr.features.planning import apply_plan
from phmr.features.video_summaries import summarize_videos
from phmr.flows.summaries import (
    ExtractSummary,
    RetrainSummary,
    RunSummary,
    StudySummary,
    summarize_extraction,
    summarize_retraining,
    summarize_run,
    summarize_study,
)
from phmr.stages.preparation import plan_source_extraction
from phmr.stages.status import RunStatus, get_run_status, save_run_record
from phmr.stages.workspace import Workspace


def load_cached_extraction(workspace: Workspace, sources: Sequence[Path]) -> ExtractSummary | None:
    """Load the summary of `extract`."""
    plans = plan_source_extraction(workspace, sources)
    if any(plan.pending or plan.failures for plan in plans):
        return None
    return summarize_extraction(_update_indexes(workspace, plans))


def load_cached_run(workspace: Workspace, directory: Path, cached_only: bool) -> RunSummary | None:
    """Load the summary of `run`."""
    status = get_run_status(workspace, directory, cached_only=cached_only)
    return _load_run_summary(workspace, status) if status.is_complete else None


def load_cached_study(workspace: Workspace, directory: Path, cached_only: bool) -> StudySummary | None:
    """Load the summary of `study`."""
    status = get_run_status(workspace, directory, "study", cached_only=cached_only)
    if not status.is_complete:
        return None
    features = _update_indexes(workspace, status.extraction_plans)
    return summarize_study(workspace, status.snapshot, features, list(status.outputs.values()), {})


def load_cached_retraining(workspace: Workspace, directory: Path) -> RetrainSummary | None:
    """Load the summary of `retrain`. An error is left to the flow, so that the history of an unattended job has it."""
    try:
        status = get_run_status(workspace, directory, skip_incomplete=True)
    except InputError, WorkError:
        return None
    dataset = status.inputs.folds[0]
    model_name = get_model_name(status.outputs["model"])
    if not status.is_complete or needs_decision(workspace.registry, dataset, model_name, workspace.settings.retrain):
        return None
    return summarize_retraining(workspace, dataset, _load_run_summary(workspace, status), None)


def _update_indexes(workspace: Workspace, plans: Sequence[ExtractionPlan]) -> ExtractionResult:
    """Apply `plans`, which have no pending clips, so that moved or touched videos are not hashed again."""
    return extract_in_process(workspace, [apply_plan(workspace, plan) for plan in plans])


def _load_run_summary(workspace: Workspace, status: RunStatus) -> RunSummary:
    """Summarize the complete run `status`, and record it as the latest."""
    videos = status.inputs.videos
    features = _update_indexes(workspace, status.extraction_plans)
    if "video" not in features.features:
        # No feature index records these videos' hashes.
        summarize_videos(workspace, videos, None)
    workspace.registry.mark_latest(get_model_name(status.outputs["model"]))
    save_run_record(workspace, videos.path, status.plan)
    return summarize_run(workspace, status.snapshot, features, list(status.outputs.values()))
