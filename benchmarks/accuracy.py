"""The presets' accuracy on a dataset, pooled over five folds by group: `python -m benchmarks.accuracy DATASET`."""

from pathlib import Path
from typing import Any

import cyclopts
import numpy as np

from phmr.corpus.formats.dataset_reader import read_valid_dataset
from phmr.evaluation.metrics import score_rule
from phmr.evaluation.statistics import Interval, compute_accuracy_interval, run_paired_test
from phmr.experiments.aggregation import get_cluster_labels
from phmr.experiments.conditions import PredictorCondition
from phmr.experiments.personality import get_trait_estimator
from phmr.experiments.plan import ExperimentPlan, build_plan
from phmr.experiments.results import PredictorResult, ReasonerResult
from phmr.report.result_tables import build_character_types_table
from phmr.report.table import Table
from phmr.stages.workspace import Workspace
from phmr.store.snapshots import save_snapshot

_ANSWER_ONLY_VIEW: dict[str, Any] = {"context": "none", "personality": "none"}
_COMPARISONS = [
    ("paper", "longest option"),
    ("paper", "paper, answer-only"),
    ("word_match", "longest option"),
    ("word_match", "word_match, answer-only"),
    ("best", "paper"),
    ("best", "best, answer-only"),
]


def _to_percentages(interval: Interval) -> list[float]:
    return [100 * interval.mean, 100 * interval.low, 100 * interval.high]


def _run_jobs(workspace: Workspace, jobs: list[Any]) -> list[list[Any]]:
    """Run one seed's `jobs`, and return their results indexed by [seed][fold]."""
    for job in jobs:
        job.run(workspace)
    return [[job.load_result(workspace) for job in jobs]]


def _print_accuracies(scores: dict[str, np.ndarray], calibration_errors: dict[str, float], groups: list[str]) -> None:
    rows = []
    for label, model_scores in scores.items():
        calibration_error = f"{calibration_errors[label]:.3f}" if label in calibration_errors else ""
        rows.append([label, *_to_percentages(compute_accuracy_interval(model_scores, groups)), calibration_error])
    print(Table("", "Accuracy", ["Model", "Accuracy", "95% low", "95% high", "Calibration error"], rows).to_markdown())


def _print_paired_differences(scores: dict[str, np.ndarray], groups: list[str]) -> None:
    comparisons = [pair for pair in _COMPARISONS if set(pair) <= set(scores)]
    comparisons += [("best", label) for label in scores if "without" in label]
    rows = []
    for label, baseline_label in comparisons:
        test = run_paired_test(scores[label] - scores[baseline_label], groups)
        rows.append([f"{label} - {baseline_label}", *_to_percentages(test.interval), f"{test.p:.2g}"])
    columns = ["Pair", "Points", "95% low", "95% high", "p, uncorrected"]
    print(Table("", "Paired differences", columns, rows).to_markdown())


def _evaluate_predictors(preset: str, workspace: Workspace, plan: ExperimentPlan) -> None:
    """Train the personality predictors of `plan`, on seen and unseen characters, and print their Hamming losses."""
    modalities = plan.predictor_modalities
    held_out = {PredictorCondition(modalities, unseen=True): plan.create_predictor_jobs(modalities, hold_out=True)}
    for condition, jobs_by_seed in {**plan.predictors, **held_out}.items():
        result = PredictorResult.from_folds(_run_jobs(workspace, jobs_by_seed[0]))
        cluster_labels = get_cluster_labels(condition, result)
        rows = []
        for label, losses in zip((f"{preset}, {condition}", "majority"), result.compute_errors()):
            rows.append([label, *_to_percentages(compute_accuracy_interval(losses, cluster_labels))])
        print(Table("", "Hamming loss", ["Predictor", "Loss", "95% low", "95% high"], rows).to_markdown())
        if not condition.unseen:
            print(build_character_types_table(result, get_trait_estimator(plan.settings.model)).to_markdown())


def main(
    dataset: Path, *, workspace: Path = Path(".phmr"), presets: str = "paper,word_match,best", ablate: bool = False
) -> None:
    """Evaluate each of `presets` without video. With `ablate`, also train `best` without each of its inputs."""
    parsed_dataset = read_valid_dataset(dataset).dataset
    snapshot = save_snapshot(Workspace.open(workspace).results, parsed_dataset)

    def create_plan(preset: str, *overrides: str) -> tuple[Workspace, ExperimentPlan]:
        settings = ["study.folds=5", "study.seeds=1", "study.tables=6", f"model.word_match={preset == 'word_match'}"]
        base_preset = "best" if preset == "best" else "paper"
        runtime = Workspace.open(workspace, base_preset, overrides=[*settings, *overrides])
        return runtime, build_plan(runtime.settings, "study", parsed_dataset, snapshot, {})

    runtime, plan = create_plan("paper")
    for job in plan.tokenizers:
        job.run(runtime)
    questions = [question for fold in plan.folds for question in fold.load_dataset(runtime).labelled("test")]
    groups = [parsed_dataset.clips[question.clip].group for question in questions]
    scores = {"longest option": np.array([[score_rule("longest", question) for question in questions]])}
    calibration_errors = {}

    def evaluate_reasoner(label: str, preset: str, *overrides: str, **view: Any) -> None:
        runtime, plan = create_plan(preset, *overrides)
        jobs_by_seed = plan.create_reasoner_jobs(plan.main.with_view(**view))
        result = ReasonerResult.from_folds(_run_jobs(runtime, jobs_by_seed[0]))
        scores[label] = result.score_examples(questions)
        calibration_errors[label] = result.compute_calibration_error(questions)

    for preset in presets.split(","):
        evaluate_reasoner(preset, preset)
        evaluate_reasoner(f"{preset}, answer-only", preset, **_ANSWER_ONLY_VIEW)
    if ablate:
        option_features = create_plan("best")[0].settings.model.evidence
        ablations = {name: [name] for name in option_features if name != "windows"}
        ablations["language model"] = ["likelihood", "state"]
        for label, removed_features in ablations.items():
            remaining_features = [name for name in option_features if name not in removed_features]
            evaluate_reasoner(f"best without {label}", "best", f"model.evidence={remaining_features}")
        evaluate_reasoner("best without personality", "best", personality="none")

    _print_accuracies(scores, calibration_errors, groups)
    _print_paired_differences(scores, groups)
    for preset in presets.split(","):
        if preset != "word_match":
            _evaluate_predictors(preset, *create_plan(preset))


if __name__ == "__main__":
    cyclopts.run(main)
