"""Which outputs of a run or a study are cached and which are pending. This is also `run --dry-run`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from phmr.core.filesystem import write_atomically
from phmr.core.hashing import hash_values
from phmr.core.settings import FrozenModel
from phmr.experiments.bundle_writer import build_bundle_key, get_model_name
from phmr.experiments.cache_keys import CacheKey
from phmr.experiments.plan import ExperimentPlan, Kind
from phmr.features.extraction import describe_failures
from phmr.features.plan import ExtractionPlan
from phmr.features.video_summaries import summarize_videos
from phmr.report.saving import build_report_key, get_report_directory
from phmr.stages.preparation import (
    RunInputs,
    build_experiment_plan,
    drop_unread_features,
    plan_dataset_extraction,
    read_run_inputs,
)
from phmr.stages.workspace import Workspace
from phmr.store.feature_sets import get_feature_set_ref
from phmr.store.results import Counts, Ref, count_by_stage
from phmr.store.snapshots import serialize_snapshot

# A run record maps each output's name to the hashes of its inputs.
_RUN_RECORD_ADAPTER = TypeAdapter(dict[str, dict[str, str]])
_MAX_LISTED_CLIPS = 5
# Stands for a feature set whose key is unknown until it is extracted, so that no result that reads it is cached.
_PENDING_FEATURES = Ref(stage="features", key="pending")


class Step(FrozenModel):
    """An output (`what`) that a run would compute, and the reason (`why`)."""

    stage: str
    what: str
    why: str


class DryRun(FrozenModel):
    """What a run would do. In `stages`, `computed` counts the pending outputs.

    `requests` and `tokens` are the uncached requests to `model.llm_url`, and their approximate prompt tokens.
    """

    dry_run: bool = True
    stages: dict[str, Counts]
    plan: list[Step]
    failures: dict[str, str]
    notes: list[str]
    requests: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class RunStatus:
    """The cache status of a run or a study. Each `Ref` has `cached` set if its output is stored and valid.

    `outputs` has every job by name, followed by "model" (for a run) and "report". `failures` maps each clip that is
    already known to fail to its error message.
    """

    inputs: RunInputs
    snapshot: Ref
    extraction_plans: list[ExtractionPlan]
    plan: ExperimentPlan
    outputs: dict[str, Ref]
    failures: dict[str, str]

    @property
    def is_complete(self) -> bool:
        """Whether every output is cached and no clip has failed."""
        has_pending_clips = any(plan.pending for plan in self.extraction_plans)
        is_cached = all(ref.cached for ref in (self.snapshot, *self.outputs.values()))
        return is_cached and not has_pending_clips and not self.failures


def get_run_status(
    workspace: Workspace,
    directory: Path,
    kind: Kind = "run",
    *,
    cached_only: bool = False,
    skip_incomplete: bool = False,
) -> RunStatus:
    """Check the cache for each output of the dataset in `directory`. Nothing is extracted, trained or stored.

    The keyword arguments are those of `plan_extraction`.
    """
    workspace = drop_unread_features(workspace, kind)
    inputs = read_run_inputs(workspace, directory, kind)
    extraction_plans = plan_dataset_extraction(
        workspace, inputs, cached_only=cached_only, skip_incomplete=skip_incomplete
    )
    catalog = workspace.open_store().load_catalog()
    feature_sets = {}
    feature_refs = {}
    failures = {}
    notes = []
    for extraction_plan in extraction_plans:
        modality = extraction_plan.modality
        feature_set = feature_sets[modality] = extraction_plan.collect_features(catalog)
        if extraction_plan.pending:
            feature_refs[modality] = _PENDING_FEATURES
        elif feature_set:
            feature_refs[modality] = get_feature_set_ref(feature_set)
        failures |= extraction_plan.failures
        notes += extraction_plan.notes
    notes = [*dict.fromkeys(notes), *describe_failures(failures)]

    snapshot, _ = serialize_snapshot(inputs.dataset)
    video_summaries, _ = summarize_videos(workspace, inputs.videos, feature_sets.get("video"), dry_run=True)
    plan = build_experiment_plan(workspace, inputs, snapshot, feature_refs, video_summaries, notes)
    outputs = {name: _check_cache(workspace, key.ref) for name, key in _build_output_keys(workspace, plan).items()}
    return RunStatus(inputs, _check_cache(workspace, snapshot), extraction_plans, plan, outputs, failures)


def _build_output_keys(workspace: Workspace, plan: ExperimentPlan) -> dict[str, CacheKey]:
    keys = {name: job.key for name, job in plan.name_jobs().items()}
    if plan.kind == "run":
        keys["model"] = build_bundle_key(workspace, plan)
    keys["report"] = build_report_key(plan, {})
    return keys


def _check_cache(workspace: Workspace, ref: Ref) -> Ref:
    """Return `ref` with `cached` set. Bundles and reports are stored outside the results directory."""
    directories = {
        "bundle": workspace.registry.root / get_model_name(ref),
        "report": get_report_directory(workspace, ref),
    }
    return ref.replace(cached=workspace.results.has(ref, directories.get(ref.stage)))


def _get_record_path(workspace: Workspace, directory: Path) -> Path:
    return workspace.root / "runs" / f"{hash_values(str(directory.resolve()))}.json"


def save_run_record(workspace: Workspace, directory: Path, plan: ExperimentPlan) -> None:
    """Record the inputs of each output of `plan`, so that a later dry run on `directory` can name what changed."""
    record = {name: key.flatten() for name, key in _build_output_keys(workspace, plan).items()}
    write_atomically(_get_record_path(workspace, directory), _RUN_RECORD_ADAPTER.dump_json(record))


def explain_status(workspace: Workspace, status: RunStatus) -> DryRun:
    """List each pending output of `status`, with the reason that it is pending."""
    record_path = _get_record_path(workspace, status.inputs.videos.path)
    record = _RUN_RECORD_ADAPTER.validate_json(record_path.read_bytes()) if record_path.exists() else {}

    def create_step(ref: Ref, name: str, reason: str) -> Step:
        return Step(stage=ref.stage, what=name, why="forced" if ref.stage in workspace.results.forced else reason)

    steps = []
    if not status.snapshot.cached:
        steps.append(create_step(status.snapshot, "dataset snapshot", "the tables are new or changed"))
    clip_counts = Counts()
    for plan in status.extraction_plans:
        steps += _iter_extraction_steps(plan)
        clip_counts.computed += len(plan.pending)
        clip_counts.cached += plan.cached_count
        clip_counts.failed += len(plan.failures)
    for name, key in _build_output_keys(workspace, status.plan).items():
        if not status.outputs[name].cached:
            steps.append(create_step(status.outputs[name], name, _explain_cache_miss(key, record.get(name))))
    stages = {"features": clip_counts, **count_by_stage([status.snapshot, *status.outputs.values()])}
    dry_run = DryRun(stages=stages, plan=steps, failures=status.failures, notes=list(status.plan.notes))
    return _add_request_estimate(workspace, status, dry_run)


def _add_request_estimate(workspace: Workspace, status: RunStatus, dry_run: DryRun) -> DryRun:
    """Return `dry_run` with the requests of the pending jobs that use a server, if there are any."""
    plan = status.plan
    jobs = [
        job for job in plan.list_reasoner_jobs() if job.model.uses_server and not workspace.results.has(job.key.ref)
    ]
    if not jobs:
        return dry_run
    from phmr.experiments.request_estimate import estimate_requests  # It imports torch.

    catalog = workspace.open_store().load_catalog()
    features = {}
    for extraction_plan in status.extraction_plans:
        feature_set = extraction_plan.collect_features(catalog)
        if feature_set and not extraction_plan.pending:
            features[extraction_plan.modality] = feature_set
    jobs_with_datasets = [(job, status.inputs.folds[plan.folds.index(job.fold)]) for job in jobs]
    estimate = estimate_requests(workspace, jobs_with_datasets, features, status.inputs.videos.media)
    note = (
        f"Would send {'' if estimate.is_exact else 'at most '}{estimate.requests:,} requests with about "
        f"{estimate.tokens:,} prompt tokens to {jobs[0].model.llm_url}."
    )
    return dry_run.replace(requests=estimate.requests, tokens=estimate.tokens, notes=[*dry_run.notes, note])


def _explain_cache_miss(key: CacheKey, previous_hashes: dict[str, str] | None) -> str:
    if previous_hashes is None:
        return "not computed yet"
    changed_inputs = [name for name, value in key.flatten().items() if previous_hashes.get(name) != value]
    if not changed_inputs:
        return "its output is missing or corrupt"
    return f"changed since the last run: {', '.join(changed_inputs)}"


def _iter_extraction_steps(plan: ExtractionPlan) -> Iterator[Step]:
    """Yield one step for each distinct reason among the pending clips of `plan`."""
    clips_by_reason = defaultdict[str, list[str]](list)
    for pending_clip in plan.pending:
        clips_by_reason[pending_clip.reason].append(pending_clip.clip)
    for reason, clips in clips_by_reason.items():
        names = ", ".join(clips[:_MAX_LISTED_CLIPS])
        if len(clips) > _MAX_LISTED_CLIPS:
            names += f" and {len(clips) - _MAX_LISTED_CLIPS} more"
        yield Step(stage="features", what=names, why=reason)
