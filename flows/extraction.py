"""Feature extraction alone, as a Prefect flow."""

from collections.abc import Sequence
from pathlib import Path

from prefect import flow

from phmr.flows.summaries import ExtractSummary, raise_failures, summarize_extraction
from phmr.stages.workspace import Workspace
from phmr.tasks.features import extract_features, plan_source_features
from phmr.tasks.options import reraise_interrupts


@flow(name="phmr-extract")
@reraise_interrupts()
def extract_flow(
    sources: list[str],
    workspace: str = ".phmr",
    preset: str = "paper",
    config: str | None = None,
    overrides: Sequence[str] = (),
) -> ExtractSummary:
    """Extract the features of `sources`: a dataset directory, or videos."""
    runtime = Workspace.open(workspace, preset, config, overrides)
    extraction_plans = plan_source_features(runtime, [Path(source) for source in sources])
    with extract_features(runtime, extraction_plans) as features:
        return raise_failures(summarize_extraction(features))
