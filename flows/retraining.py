"""Unattended retraining as a Prefect flow: the pipeline, and then a comparison of its model with the champion."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from prefect import flow
from prefect.states import Completed

from phmr.flows.summaries import (
    RetrainSummary,
    raise_failures,
    summarize_extraction,
    summarize_retraining,
    summarize_run,
)
from phmr.stages.preparation import drop_unread_features
from phmr.stages.workspace import Workspace
from phmr.tasks.experiments import challenge_champion, plan_experiment, save_bundle, write_report
from phmr.tasks.features import extract_features, plan_dataset_features, read_dataset
from phmr.tasks.options import opaque, reraise_interrupts
from phmr.tasks.scheduler import submit_jobs


@flow(name="phmr-retrain")
@reraise_interrupts()
def retrain_flow(
    dataset: str,
    workspace: str = ".phmr",
    preset: str = "paper",
    config: str | None = None,
    overrides: Sequence[str] = (),
) -> RetrainSummary:
    """Train a challenger and decide on its promotion.

    Unlike `run_flow`, this skips videos that are still being copied, retries transient errors of single clips, and
    stops before training if any clip fails.
    """
    runtime = drop_unread_features(Workspace.open(workspace, preset, config, overrides), "run")
    inputs, snapshot = read_dataset(runtime, Path(dataset), "run")
    extraction_plans = plan_dataset_features(runtime, opaque(inputs), skip_incomplete=True, wait_for=[snapshot])
    with extract_features(runtime, extraction_plans, retry_clips=True) as features:
        raise_failures(summarize_extraction(features))
        plan = plan_experiment(runtime, opaque(inputs), snapshot, features)
        jobs = submit_jobs(runtime, plan)
        model = save_bundle(runtime, opaque(plan), inputs.videos.path, wait_for=jobs.states)
        report = write_report(runtime, opaque(plan), opaque(inputs.videos), {}, wait_for=jobs.states)
        run_summary = summarize_run(runtime, snapshot, features, [*jobs.outputs, model, report])
        decision = challenge_champion(runtime, Path(dataset), opaque(plan), run_summary.model, wait_for=[model])
    summary = summarize_retraining(runtime, inputs.folds[0], run_summary, decision)
    # Prefect returns the state's data to the caller. `schedule` and the UI show its message.
    return cast(RetrainSummary, Completed(message=_format_outcome(summary), data=summary))


def _format_outcome(summary: RetrainSummary) -> str:
    accuracy = f", dev accuracy {summary.accuracy['dev']:.1%}" if "dev" in summary.accuracy else ""
    if summary.decision:
        decision = f"{'Promoted' if summary.promoted else 'Not promoted'}: {summary.decision.reason}"
    else:
        decision = f"No new decision: nothing has changed, and the champion is {summary.champion or 'unset'}"
    return f"Model {summary.model}{accuracy}. {decision}."
