"""The paper's pipeline as a Prefect flow: from a dataset directory to a trained and evaluated model."""

from collections.abc import Sequence
from pathlib import Path

from prefect import flow

from phmr.flows.summaries import RunSummary, raise_failures, summarize_run
from phmr.stages.preparation import drop_unread_features
from phmr.stages.workspace import Workspace
from phmr.tasks.experiments import plan_experiment, save_bundle, write_report
from phmr.tasks.features import extract_features, plan_dataset_features, read_dataset
from phmr.tasks.options import opaque, reraise_interrupts
from phmr.tasks.scheduler import submit_jobs


@flow(name="phmr-run")
@reraise_interrupts()
def run_flow(
    dataset: str,
    workspace: str = ".phmr",
    preset: str = "paper",
    config: str | None = None,
    overrides: Sequence[str] = (),
    cached_only: bool = False,
) -> RunSummary:
    """Read a dataset, extract features, predict personality, train the reasoners, and evaluate them."""
    runtime = drop_unread_features(Workspace.open(workspace, preset, config, overrides), "run")

    # Input: videos, dialogue, behaviors, personality labels, and questions with masked spans.
    inputs, snapshot = read_dataset(runtime, Path(dataset), "run")

    # Feature extraction: frozen 2D and 3D backbones embed the clips that the Zarr store lacks.
    extraction_plans = plan_dataset_features(runtime, opaque(inputs), cached_only, wait_for=[snapshot])
    with extract_features(runtime, extraction_plans) as features:
        # Training: tokenizer -> personality predictor -> predicted types -> a reasoner for each condition, which
        # encodes the masked context, fuses it with given, predicted or no personality, and scores the options.
        plan = plan_experiment(runtime, opaque(inputs), snapshot, features)
        jobs = submit_jobs(runtime, plan)

        # Output: the saved model, and the report with test accuracy and paired comparisons.
        model = save_bundle(runtime, opaque(plan), inputs.videos.path, wait_for=jobs.states)
        report = write_report(runtime, opaque(plan), opaque(inputs.videos), {}, wait_for=jobs.states)

    return raise_failures(summarize_run(runtime, snapshot, features, [*jobs.outputs, model, report]))
