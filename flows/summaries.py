"""The summaries that the flows return and `--json` prints. They are loaded from stored outputs, without Prefect."""

from collections.abc import Mapping, Sequence

from phmr.core.errors import Incomplete
from phmr.core.settings import FrozenModel
from phmr.corpus.records import Dataset
from phmr.evaluation.metrics import PersonalityMetrics
from phmr.experiments.bundle import load_bundle
from phmr.experiments.bundle_writer import get_model_name
from phmr.experiments.champions import find_champion
from phmr.features.extraction import ExtractionResult
from phmr.report.saving import ReportSummary, load_summary
from phmr.stages.workspace import Workspace
from phmr.store.registry import Decision
from phmr.store.results import Counts, Ref, count_by_stage


class ExtractSummary(FrozenModel):
    """The outcome of an extraction. `failures` maps each failed clip to its error message."""

    stages: dict[str, Counts]
    failures: dict[str, str]
    notes: list[str]


class StudySummary(ReportSummary):
    """The outcome of a study. `failures` maps each failed clip or job to its error message."""

    stages: dict[str, Counts]
    failures: dict[str, str]
    report: str


class RunSummary(StudySummary):
    """The outcome of a run. `personality` is None without labelled speakers, and `accuracy` is empty without questions.

    `met_strangers` means that `personality` was measured on characters that are unseen in training.
    """

    model: str
    accuracy: dict[str, float]
    personality: PersonalityMetrics | None
    met_strangers: bool


class RetrainSummary(RunSummary):
    """The outcome of a run and of its promotion. `decision` is None if the same comparison was already made."""

    promoted: bool
    champion: str | None
    decision: Decision | None


def raise_failures[Summary: ExtractSummary | StudySummary](summary: Summary) -> Summary:
    """Return `summary`, or raise `Incomplete` with it if any clip or job failed."""
    if summary.failures:
        raise Incomplete(summary.failures, summary)
    return summary


def summarize_extraction(features: ExtractionResult) -> ExtractSummary:
    """Summarize the feature stage alone."""
    return ExtractSummary(stages={"features": features.counts}, failures=features.failures, notes=list(features.notes))


def summarize_study(
    workspace: Workspace,
    snapshot: Ref,
    features: ExtractionResult,
    outputs: Sequence[Ref],
    job_failures: Mapping[Ref, str],
) -> StudySummary:
    """Summarize a study. `outputs` are those of its successful jobs, followed by the report."""
    stages = {**count_by_stage([snapshot]), "features": features.counts, **count_by_stage(outputs, job_failures)}
    failures = features.failures | {ref.key: message for ref, message in job_failures.items()}
    return StudySummary(stages=stages, failures=failures, **load_summary(workspace, outputs[-1]))


def summarize_run(
    workspace: Workspace, snapshot: Ref, features: ExtractionResult, outputs: Sequence[Ref]
) -> RunSummary:
    """Summarize a run. `outputs` are those of its jobs, followed by the bundle and the report."""
    model_name = get_model_name(outputs[-2])
    bundle, _ = load_bundle(workspace.registry.root / model_name)
    return RunSummary(
        **dict(summarize_study(workspace, snapshot, features, outputs, {})),
        model=model_name,
        accuracy=bundle.accuracy,
        personality=bundle.predictor.metrics if bundle.predictor else None,
        met_strangers=bool(bundle.predictor and bundle.predictor.met_strangers),
    )


def summarize_retraining(
    workspace: Workspace, dataset: Dataset, summary: RunSummary, decision: Decision | None
) -> RetrainSummary:
    """Add `decision` and the current champion of `dataset` to a run's `summary`."""
    is_promoted = decision is not None and decision.action == "promote"
    champion = find_champion(workspace.registry, dataset)
    return RetrainSummary(**dict(summary), promoted=is_promoted, champion=champion, decision=decision)
