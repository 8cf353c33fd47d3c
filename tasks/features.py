"""The tasks that read a dataset and extract its features."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from prefect import task

from phmr.core.errors import TransientError
from phmr.core.plugins import detect_source_edits
from phmr.experiments.plan import Kind
from phmr.features.extraction import BatchResult, ExtractionResult, assemble_result, extract_batch, lease_features
from phmr.features.plan import ExtractionPlan
from phmr.features.planning import apply_plan
from phmr.stages.preparation import RunInputs, plan_dataset_extraction, plan_source_extraction, read_run_inputs
from phmr.stages.workspace import Workspace
from phmr.store.results import Ref
from phmr.store.snapshots import save_snapshot
from phmr.tasks.options import TASK_OPTIONS, opaque
from phmr.tasks.ray_runner import open_ray_runner

_CLIPS_PER_TASK = 500
# On Ray, tasks are smaller and more numerous, so that every worker gets some.
_MAX_CLIPS_PER_RAY_TASK = 32
_MIN_RAY_TASKS = 8


@task(name="read-dataset", **TASK_OPTIONS)
def read_dataset(workspace: Workspace, directory: Path, kind: Kind) -> tuple[RunInputs, Ref]:
    """Validate the dataset in `directory`, and store the snapshot that all later tasks read."""
    inputs = read_run_inputs(workspace, directory, kind)
    return inputs, save_snapshot(workspace.results, inputs.dataset)


@task(name="plan-features", **TASK_OPTIONS)
def plan_dataset_features(
    workspace: Workspace, inputs: RunInputs, cached_only: bool = False, skip_incomplete: bool = False
) -> list[ExtractionPlan]:
    """Find the clips of `inputs` that lack features, and update the store's indexes."""
    plans = plan_dataset_extraction(workspace, inputs, cached_only=cached_only, skip_incomplete=skip_incomplete)
    return [apply_plan(workspace, plan) for plan in plans]


@task(name="plan-features", **TASK_OPTIONS)
def plan_source_features(workspace: Workspace, sources: list[Path]) -> list[ExtractionPlan]:
    """Find the clips of `sources` that lack features, and update the store's indexes."""
    return [apply_plan(workspace, plan) for plan in plan_source_extraction(workspace, sources)]


@task(name="extract-features", **TASK_OPTIONS)
def extract_clips(
    workspace: Workspace, batch: ExtractionPlan, done_before: int, total: int, retry_clips: bool
) -> BatchResult:
    """Extract the pending clips of `batch`. With `retry_clips`, a clip's transient error makes Prefect retry."""
    result = extract_batch(workspace, batch, done_before, total)
    if retry_clips and result.is_retryable:
        raise TransientError("\n".join(result.failures.values()))
    return result


@task(name="assemble-features", **TASK_OPTIONS)
def assemble_features(
    workspace: Workspace, plans: Sequence[ExtractionPlan], batch_results: list[list[BatchResult]]
) -> ExtractionResult:
    """Save the feature set of each of `plans`, given the results of its batches."""
    return assemble_result(workspace, plans, [sum(results, BatchResult()) for results in batch_results])


@contextmanager
def extract_features(
    workspace: Workspace, plans: Sequence[ExtractionPlan], *, retry_clips: bool = False
) -> Iterator[ExtractionResult]:
    """Run the tasks that execute `plans`, and yield their result.

    Within the block, the features are protected from `gc`, and an edit to a plugin's source is detected.
    """
    with detect_source_edits(workspace.settings.list_plugins()), lease_features(workspace, plans):
        batch_results = [_extract_in_batches(workspace, plan, retry_clips) for plan in plans]
        yield assemble_features(workspace, opaque(plans), batch_results, wait_for=[*map(opaque, plans)])


def _extract_in_batches(workspace: Workspace, plan: ExtractionPlan, retry_clips: bool) -> list[BatchResult]:
    if not plan.pending:
        return []
    ray = workspace.settings.ray
    total = len(plan.pending)
    batch_size = min(_MAX_CLIPS_PER_RAY_TASK, math.ceil(total / _MIN_RAY_TASKS)) if ray.address else _CLIPS_PER_TASK
    shared_parameters = {"workspace": workspace, "total": total, "retry_clips": retry_clips}
    calls = [
        {**shared_parameters, "batch": batch, "done_before": index * batch_size}
        for index, batch in enumerate(plan.split_batches(batch_size))
    ]
    if not ray.address:
        return [extract_clips(**parameters, wait_for=[opaque(plan)]) for parameters in calls]
    with open_ray_runner(ray, ray.extraction_gpus) as runner:
        futures = [runner.submit(extract_clips, parameters) for parameters in calls]
        return [future.result() for future in futures]
