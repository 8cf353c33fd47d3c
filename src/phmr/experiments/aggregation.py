"""Aggregates the results of a plan's conditions over seeds and folds."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from phmr.corpus.casts import CastIndex
from phmr.corpus.records import Dataset, Question
from phmr.evaluation.audit import Audit
from phmr.evaluation.metrics import RULES, score_rule
from phmr.evaluation.statistics import Interval, compute_accuracy_interval
from phmr.experiments.conditions import Condition, PredictorCondition
from phmr.experiments.jobs import PredictorJob, ReasonerJob
from phmr.experiments.plan import ExperimentPlan
from phmr.experiments.results import PredictorResult, ReasonerResult
from phmr.features.runtime import Runtime


@dataclass(frozen=True)
class PlanResults:
    """The results of a plan, with None for a condition that failed.

    `dataset` has the first fold's splits. `questions` are the test questions of all folds, without those that a leak
    affects. `is_leaked` means that leaks affect the whole test split of some fold, which is then included anyway.
    """

    plan: ExperimentPlan
    audit: Audit
    dataset: Dataset
    questions: list[Question]
    reasoners: dict[Condition, ReasonerResult | None]
    predictors: dict[PredictorCondition, PredictorResult | None]
    is_leaked: bool
    leaked_groups: set[str]

    @classmethod
    def gather(cls, runtime: Runtime, plan: ExperimentPlan, failed: Collection[str] = ()) -> PlanResults:
        """Load the results of `plan`, whose jobs have run. `failed` holds the cache keys of the jobs that failed."""

        def load_pooled_result(result_class: Any, jobs_by_seed: Sequence[Sequence[ReasonerJob | PredictorJob]]) -> Any:
            if failed and any(job.key.ref.key in failed for jobs in jobs_by_seed for job in jobs):
                return None
            return result_class.from_folds([[job.load_result(runtime) for job in jobs] for jobs in jobs_by_seed])

        datasets = [fold.load_dataset(runtime) for fold in plan.folds]
        audit = plan.audit.load_result(runtime)
        questions: list[Question] = []
        leaked_groups: set[str] = set()
        is_leaked = False
        for dataset, leaks in zip(datasets, audit.leaks):
            fold_questions = leaks.select_questions(dataset, "test")
            questions += fold_questions
            is_leaked |= any(question.id in leaks.questions for question in fold_questions)
            test_groups = {clip.group for clip in dataset.clips.values() if clip.split == "test"}
            leaked_groups |= test_groups & leaks.groups.keys()

        predictors = {}
        for condition, jobs_by_seed in plan.predictors.items():
            result = load_pooled_result(PredictorResult, jobs_by_seed)
            predictors[condition] = result and result.exclude_groups(leaked_groups)
        reasoners = {condition: load_pooled_result(ReasonerResult, jobs) for condition, jobs in plan.reasoners.items()}
        return cls(plan, audit, datasets[0], questions, reasoners, predictors, is_leaked, leaked_groups)

    @cached_property
    def groups(self) -> list[str]:
        """The group of each of `questions`."""
        return [self.dataset.clips[question.clip].group for question in self.questions]

    @property
    def test_groups(self) -> set[str]:
        """The groups of the test questions or, if there are none, of the test speakers."""
        if self.groups:
            return set(self.groups)
        groups = set[str]()
        for result in self.predictors.values():
            if result:
                groups.update(speaker.group for speaker in result.test[0])
        return groups

    def list_ablations(self) -> list[Condition]:
        """List the main condition, followed by the other conditions with its reasoner and modalities."""
        main = self.plan.main
        ablations = [
            condition
            for condition in self.reasoners
            if condition.reasoner == main.reasoner and condition.view.modalities == main.view.modalities
        ]
        return sorted(ablations, key=lambda condition: condition != main)

    def score_examples(self, condition_or_rule: Condition | str) -> np.ndarray | None:
        """Return per-example accuracies of shape (seeds, test questions), or None for a condition that failed."""
        if isinstance(condition_or_rule, str):
            return np.array([[score_rule(condition_or_rule, question) for question in self.questions]])
        result = self.reasoners[condition_or_rule]
        return result.score_examples(self.questions) if result else None

    @cached_property
    def has_traits_mask(self) -> np.ndarray:
        """False for each question about a person without a personality label. All True if that would leave none."""
        casts = CastIndex.from_dataset(self.dataset)
        labels = self.dataset.types()
        mask = np.array([not q.person or casts.find_character(q.clip, q.person) in labels for q in self.questions])
        return mask | ~mask.any()

    @cached_property
    def accuracies(self) -> dict[str, Interval]:
        """The test accuracy of each ablation, of each other reasoner under the main view, and of each baseline rule."""
        if not self.questions:
            return {}
        main_view_conditions = [condition for condition in self.reasoners if condition.view == self.plan.main.view]
        intervals = {}
        for condition_or_rule in (*self.list_ablations(), *main_view_conditions, *RULES):
            example_accuracies = self.score_examples(condition_or_rule)
            if example_accuracies is not None:
                label = f"{condition_or_rule} option" if isinstance(condition_or_rule, str) else str(condition_or_rule)
                intervals[label] = compute_accuracy_interval(example_accuracies, self.groups)
        return intervals


def get_cluster_labels(condition: PredictorCondition, result: PredictorResult) -> list[str]:
    """Return each test example's cluster for significance tests.

    That is its group, or its character if `condition` tests unseen characters and some character spans several groups.
    """
    names = [speaker.name for speaker in result.test[0]]
    groups = [speaker.group for speaker in result.test[0]]
    spans_groups = len(set(zip(names, groups))) > len(set(names))
    return names if condition.unseen and spans_groups else groups
