"""The tasks that plan an experiment, and that save, report and promote its results. `scheduler.py` runs its jobs."""

from collections.abc import Mapping
from pathlib import Path

from prefect import task
from prefect.artifacts import create_markdown_artifact

from phmr.core.control_characters import drop_control_characters
from phmr.experiments import bundle_writer, promotion
from phmr.experiments.plan import ExperimentPlan
from phmr.features.extraction import ExtractionResult, describe_failures
from phmr.features.source import VideoSource
from phmr.features.video_summaries import summarize_videos
from phmr.report.saving import get_report_directory, save_report
from phmr.report.table import escape_markdown
from phmr.stages.preparation import RunInputs, build_experiment_plan
from phmr.stages.status import save_run_record
from phmr.stages.workspace import Workspace
from phmr.store.feature_sets import load_feature_set
from phmr.store.registry import Decision
from phmr.store.results import Ref
from phmr.tasks.options import TASK_OPTIONS


@task(name="plan-experiment", **TASK_OPTIONS)
def plan_experiment(
    workspace: Workspace, inputs: RunInputs, snapshot: Ref, features: ExtractionResult
) -> ExperimentPlan:
    """Hash and thumbnail the videos for the audit, and list a job for each condition, seed and fold."""
    video_ref = features.features.get("video")
    video_features = load_feature_set(workspace.root, video_ref) if video_ref else None
    # Unreadable videos are already in `features.failures`.
    video_summaries, _ = summarize_videos(workspace, inputs.videos, video_features)
    notes = [*features.notes, *describe_failures(features.failures)]
    return build_experiment_plan(workspace, inputs, snapshot, features.features, video_summaries, notes)


@task(name="save-bundle", **TASK_OPTIONS)
def save_bundle(workspace: Workspace, plan: ExperimentPlan, dataset_directory: Path) -> Ref:
    """Save the main model of `plan`, and the run record that a dry run compares with."""
    ref = bundle_writer.save_bundle(workspace, plan, dataset_directory.name)
    save_run_record(workspace, dataset_directory, plan)
    return ref


@task(name="write-report", **TASK_OPTIONS)
def write_report(
    workspace: Workspace, plan: ExperimentPlan, videos: VideoSource, job_failures: Mapping[Ref, str]
) -> Ref:
    """Evaluate the results of `plan`, write the report, and publish its tables as artifacts."""
    ref = save_report(workspace, plan, videos.media, {job.key: message for job, message in job_failures.items()})
    _publish_report(get_report_directory(workspace, ref), plan.kind)
    return ref


@task(name="challenge-champion", **TASK_OPTIONS)
def challenge_champion(
    workspace: Workspace, dataset_directory: Path, plan: ExperimentPlan, challenger: str
) -> Decision | None:
    """Decide whether the model `challenger` replaces the champion, and publish the decision as an artifact."""
    decision = promotion.challenge_champion(workspace, dataset_directory, plan, challenger)
    if decision:
        _publish_decision(decision)
    return decision


def _publish_report(directory: Path, kind: str) -> None:
    """Publish each table of the report in `directory`, except `answers`, which has a row for every question."""
    # An artifact's key may contain dashes, but no underscores.
    description = f"From {escape_markdown(str(directory))}"
    for path in sorted((directory / "tables").glob("*.md")):
        if path.stem != "answers":
            markdown = drop_control_characters(path.read_text(encoding="utf-8"))
            create_markdown_artifact(markdown, f"phmr-{kind}-{path.stem}", description)


def _publish_decision(decision: Decision) -> None:
    """Publish a promotion or a rejection."""
    outcome = "Promoted" if decision.action == "promote" else "Not promoted"
    markdown = f"**{outcome}** `{decision.model}`: {escape_markdown(decision.reason)}."
    create_markdown_artifact(drop_control_characters(markdown), "phmr-decision")
