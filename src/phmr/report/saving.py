"""Caching of a report in the workspace, under a key of everything that it shows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from phmr.core.errors import Problem
from phmr.core.settings import FrozenModel
from phmr.evaluation.statistics import Interval
from phmr.experiments.cache_keys import CacheKey
from phmr.experiments.plan import ExperimentPlan
from phmr.experiments.verdicts import Verdict
from phmr.features.runtime import Runtime
from phmr.report.table import Cell
from phmr.store.results import Ref

_SUMMARY_FILENAME = "summary.json"
_DIRECTORY_NAME_LENGTH = 12


class ReportSummary(FrozenModel):
    """The results of a report.

    `test_accuracy` covers the main model, its ablations, the other models and the rule baselines. `tables` maps each
    table's name to its rows, as records.
    """

    test_questions: int
    test_groups: int
    test_accuracy: dict[str, Interval]
    verdicts: list[Verdict]
    findings: list[Problem]
    notes: list[str]
    tables: dict[str, list[dict[str, Cell]]]


def build_report_key(plan: ExperimentPlan, failed: Mapping[str, str]) -> CacheKey:
    """Build the cache key of the report of `plan`. `failed` maps the key of each failed job to its error message.

    Thumbnails do not affect any result, so the videos are not part of the key.
    """
    job_keys = [job.key.ref.key for job in (*plan.list_reasoner_jobs(), *plan.list_predictor_jobs())]
    conditions = [(condition.model, condition.view) for condition in (plan.main, *plan.reasoners)]
    hypotheses = [(hypothesis.text, hypothesis.question) for hypothesis in plan.hypotheses]
    contents = (plan.kind, plan.tables, conditions, hypotheses, plan.notes, dict(failed))
    return CacheKey(
        "report", {"the training results": job_keys, "the audit": plan.audit.key.ref, "its contents": contents}
    )


def get_report_directory(runtime: Runtime, ref: Ref) -> Path:
    """Return the directory of the report `ref`."""
    return runtime.root / "reports" / ref.key[:_DIRECTORY_NAME_LENGTH]


def load_summary(runtime: Runtime, ref: Ref) -> dict[str, Any]:
    """Load the `ReportSummary` fields of the report `ref`, and add the path of its page as `report`."""
    directory = get_report_directory(runtime, ref)
    summary = ReportSummary.model_validate_json((directory / _SUMMARY_FILENAME).read_bytes())
    return dict(summary, report=str(directory / "report.html"))


def save_report(runtime: Runtime, plan: ExperimentPlan, media: Mapping[str, Path], failed: Mapping[str, str]) -> Ref:
    """Write the report of `plan` unless it is cached. `media` maps clip names to videos, for thumbnails."""

    def write_files(directory: Path) -> None:
        # Imported here, so that a cache hit loads neither matplotlib nor torch.
        from phmr.report.data import ReportData
        from phmr.report.page import write_report

        data = ReportData.from_plan(runtime, plan, media, failed)
        tables = write_report(data, directory)
        summary = ReportSummary(
            test_questions=len(data.results.questions),
            test_groups=len(data.results.test_groups),
            test_accuracy=data.results.accuracies,
            verdicts=data.verdicts,
            findings=data.findings,
            notes=data.notes,
            tables={table.name: table.to_records() for table in tables},
        )
        (directory / _SUMMARY_FILENAME).write_text(summary.model_dump_json(indent=1), encoding="utf-8")

    ref = build_report_key(plan, failed).ref
    return runtime.results.ensure(ref, write_files, get_report_directory(runtime, ref))
