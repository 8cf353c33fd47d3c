"""The study as a Prefect flow: every condition of the paper's tables and of the controls, and one report."""

from collections.abc import Sequence
from pathlib import Path

from prefect import flow

from phmr.flows.summaries import StudySummary, raise_failures, summarize_extraction, summarize_study
from phmr.stages.preparation import drop_unread_features
from phmr.stages.workspace import Workspace
from phmr.tasks.experiments import plan_experiment, write_report
from phmr.tasks.features import extract_features, plan_dataset_features, read_dataset
from phmr.tasks.options import opaque, reraise_interrupts
from phmr.tasks.scheduler import submit_jobs


@flow(name="phmr-study")
@reraise_interrupts()
def study_flow(
    dataset: str,
    workspace: str = ".phmr",
    preset: str = "paper",
    config: str | None = None,
    overrides: Sequence[str] = (),
    cached_only: bool = False,
) -> StudySummary:
    """Train each condition for each seed and fold, and report them. A failed job doesn't stop the others."""
    runtime = drop_unread_features(Workspace.open(workspace, preset, config, overrides), "study")
    inputs, snapshot = read_dataset(runtime, Path(dataset), "study")
    extraction_plans = plan_dataset_features(runtime, opaque(inputs), cached_only, wait_for=[snapshot])
    with extract_features(runtime, extraction_plans) as features:
        raise_failures(summarize_extraction(features))
        plan = plan_experiment(runtime, opaque(inputs), snapshot, features)
        jobs = submit_jobs(runtime, plan, keep_going=True)
        report = write_report(runtime, opaque(plan), opaque(inputs.videos), jobs.failures, wait_for=jobs.states)
    return raise_failures(summarize_study(runtime, snapshot, features, [*jobs.outputs, report], jobs.failures))
