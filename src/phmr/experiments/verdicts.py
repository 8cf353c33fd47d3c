"""Tests each hypothesis of a plan, with Holm's correction, and assigns it a verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from phmr.core.settings import FrozenModel
from phmr.corpus.modalities import format_modalities
from phmr.corpus.traits import fit_trait_scheme
from phmr.evaluation.statistics import Difference, add_seed_variance, apply_holm_correction, run_paired_test
from phmr.experiments.aggregation import PlanResults, get_cluster_labels
from phmr.experiments.conditions import Condition

# The audit findings that an answer-only baseline can exploit.
_OPTION_SHORTCUTS = ("longest-option", "shortest-option", "options-only")


class Verdict(FrozenModel):
    """The test result for the hypothesis `claim`. `questions` and `groups` are the sample sizes.

    `difference`, its 95% interval from `low` to `high`, and the minimum `detectable` difference are fractions. `p` is
    Holm-corrected, and determines `verdict`. The interval corresponds to the uncorrected `p_alone`. The main hypotheses
    are also phrased as a `question`.
    """

    claim: str
    verdict: str
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    p: float | None = None
    p_alone: float | None = None
    detectable: float | None = None
    questions: int | None = None
    groups: int | None = None
    question: str | None = None


@dataclass(frozen=True)
class Comparison:
    """A hypothesis's paired accuracy `differences` of shape (seeds, examples), or None if a training job failed.

    `learned` holds whether each trained network was above chance on dev. `control_learned` holds the same for the
    control, and is empty if the control is a baseline rule.
    """

    claim: str
    question: str | None
    differences: np.ndarray | None = None
    groups: Sequence[str] = ()
    learned: Sequence[bool] = ()
    control_learned: Sequence[bool] = ()
    is_leaked: bool = False


def _check_control(results: PlanResults, control: Condition | str) -> list[bool]:
    """Return, for each trained network of `control`, whether it is above chance or is expected to be at chance.

    A control without the question's context cannot exceed chance, unless the audit found a shortcut in the options.
    """
    if isinstance(control, str):
        return []
    result = results.reasoners[control]
    if result is None:
        return []
    has_shortcut = any(finding.kind in _OPTION_SHORTCUTS for finding in results.audit.findings)
    is_chance_expected = control.view.context in ("none", "other") and not has_shortcut
    return [training.learned or is_chance_expected for training in result.trainings]


def _iter_reasoner_comparisons(results: PlanResults) -> Iterator[Comparison]:
    """Yield a comparison of condition and control for each hypothesis of the plan."""
    for hypothesis in results.plan.hypotheses:
        control = hypothesis.without
        result = results.reasoners[hypothesis.condition]
        control_accuracies = results.score_examples(control)
        if not result or control_accuracies is None:
            yield Comparison(hypothesis.text, hypothesis.question)
            continue
        # A hypothesis about personality is tested only on the questions where a label is available.
        varies_personality = (
            isinstance(control, Condition) and control.view.personality != hypothesis.condition.view.personality
        )
        indices = np.flatnonzero(results.has_traits_mask | (not varies_personality))
        yield Comparison(
            hypothesis.text,
            hypothesis.question,
            differences=(result.score_examples(results.questions) - control_accuracies)[:, indices],
            groups=[results.groups[index] for index in indices],
            learned=[training.learned for training in result.trainings],
            control_learned=_check_control(results, control),
            is_leaked=results.is_leaked,
        )


def _iter_predictor_comparisons(results: PlanResults) -> Iterator[Comparison]:
    """Yield a comparison of each personality predictor with the training prior."""
    baseline_label = "the mean score" if fit_trait_scheme(results.dataset).scale else "the majority letter"
    for condition, result in results.predictors.items():
        population = " of unseen characters" if condition.unseen else ""
        text = f"Predicting types{population} from {format_modalities(condition.modalities)}, against {baseline_label}"
        question = "Can a new character's personality be predicted?" if condition.unseen else None
        if not result:
            yield Comparison(text, question)
            continue
        model_errors, baseline_errors = result.compute_errors()
        yield Comparison(
            text,
            question,
            differences=baseline_errors - model_errors,
            groups=get_cluster_labels(condition, result),
            learned=[training.learned for training in result.trainings],
            is_leaked=any(speaker.group in results.leaked_groups for speaker in result.test[0]),
        )


def _select_verdict(comparison: Comparison, test: Difference, test_across_seeds: Difference) -> str:
    """Select the verdict of `test`, unless a leak, a network at chance or seed variance could explain it."""
    if comparison.is_leaked:
        return "leaked"
    if not any(comparison.learned) or (test.verdict == "hurts" and not all(comparison.learned)):
        return "didn't learn"
    if test.verdict == "helps" and not all(comparison.control_learned):
        return "control didn't learn"
    return test.verdict if test.verdict in ("can't tell", test_across_seeds.verdict) else "one seed"


def decide_verdicts(comparisons: Sequence[Comparison]) -> list[Verdict]:
    """Test each of `comparisons`, with Holm's correction for their number."""
    uncorrected = {}
    across_seeds = {}
    for comparison in comparisons:
        if comparison.differences is not None:
            test = run_paired_test(comparison.differences, comparison.groups)
            uncorrected[comparison.claim] = test
            if len(comparison.differences) == 1:
                test = add_seed_variance(test, trained_model_count=2 if comparison.control_learned else 1)
            across_seeds[comparison.claim] = test
    tests = dict(zip(uncorrected, apply_holm_correction(list(uncorrected.values()))))
    tests_across_seeds = dict(zip(across_seeds, apply_holm_correction(list(across_seeds.values()))))
    verdicts = []
    for comparison in comparisons:
        claim = comparison.claim
        if claim not in tests:
            verdicts.append(Verdict(claim=claim, question=comparison.question, verdict="failed"))
            continue
        test = tests[claim]
        verdict = Verdict(
            claim=claim,
            question=comparison.question,
            verdict=_select_verdict(comparison, test, tests_across_seeds[claim]),
            difference=test.interval.mean,
            low=test.interval.low,
            high=test.interval.high,
            p=test.p,
            p_alone=uncorrected[claim].p,
            detectable=test.detectable,
            questions=len(comparison.groups),
            groups=len(set(comparison.groups)),
        )
        verdicts.append(verdict)
    return verdicts


def compute_verdicts(results: PlanResults) -> list[Verdict]:
    """Compute a verdict for each hypothesis of the plan, and for each personality predictor."""
    return decide_verdicts([*_iter_reasoner_comparisons(results), *_iter_predictor_comparisons(results)])
