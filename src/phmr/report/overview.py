"""The text of the report's header: the headline result, the main hypotheses, and their reliability."""

from collections.abc import Sequence
from dataclasses import dataclass

from phmr.core.text import format_count
from phmr.corpus.traits import fit_trait_scheme
from phmr.evaluation.statistics import ASSUMED_SEED_DEVIATION, Interval, compute_accuracy_interval
from phmr.experiments.aggregation import PlanResults, get_cluster_labels
from phmr.experiments.conditions import PredictorCondition
from phmr.experiments.verdicts import Verdict
from phmr.report.data import ReportData

# With fewer test groups, confidence intervals are wide, and the report recommends cross-validation.
_MIN_RECOMMENDED_GROUP_COUNT = 10
# Both are keyed by `Verdict.verdict`.
_CONCLUSIONS = {
    "helps": "Yes.",
    "hurts": "No, the reverse.",
    "can't tell": "Not significant.",
    "one seed": "Not significant.",
}
_UNKNOWN_REASONS = {
    "didn't learn": "The model is at chance.",
    "control didn't learn": "The control model is at chance.",
    "leaked": "Leaks affect the entire test split.",
}


@dataclass(frozen=True)
class Answer:
    """A hypothesis phrased as a `question`, with a short `conclusion` and the numbers behind it in `detail`."""

    question: str
    verdict: str
    conclusion: str
    detail: str


def build_headline(data: ReportData) -> list[str]:
    """Build the headline with the main model's accuracy, followed by a paragraph on its inputs and baselines."""
    results = data.results
    plan = results.plan
    if not plan.has_questions:
        return _build_predictor_headline(results)
    questions = format_count(len(results.questions), "test question")
    accuracies = results.accuracies
    accuracy = accuracies.get(str(plan.main))
    if not accuracy:
        return [f"This {plan.kind} has {questions}, and no result for {plan.main}."]

    inputs = [*plan.modalities]
    if plan.has_types:
        inputs.append(f"{fit_trait_scheme(results.dataset).label} personality")
    context_extent = "before and after" if plan.has_future else "before"
    sentences = [
        _describe_interval(accuracy, results),
        f"Its inputs are {_join_words(inputs)}, with context from {context_extent} the masked span.",
        f"Chance is {accuracies['random option'].mean:.0%}, "
        f"and the longest-option baseline gets {accuracies['longest option'].mean:.0%}.",
    ]
    answer_only_accuracy = accuracies.get(str(plan.main.with_view(context="none", personality="none")))
    if answer_only_accuracy:
        sentences.append(f"The answer-only baseline gets {answer_only_accuracy.mean:.0%}.")
    return [f"The {plan.main.model} model has {accuracy.mean:.0%} accuracy on {questions}.", " ".join(sentences)]


def _build_predictor_headline(results: PlanResults) -> list[str]:
    condition = PredictorCondition(results.plan.predictor_modalities, results.plan.has_unseen_test_cast)
    result = results.predictors[condition]
    if not result:
        return [f"This {results.plan.kind} has no result for its personality predictor."]
    cluster_labels = get_cluster_labels(condition, result)
    model_errors, baseline_errors = result.compute_errors()
    model_error = compute_accuracy_interval(model_errors, cluster_labels)
    baseline_error = compute_accuracy_interval(baseline_errors, cluster_labels)
    character_count = len({speaker.name for speaker in result.test[0]})
    if condition.unseen:
        characters = format_count(character_count, "unseen character")
    else:
        characters = f"{format_count(character_count, 'character')} seen in other clips"
    if result.scheme.scale:
        metric = f"a mean absolute error of {100 * model_error.mean:.0f} percentiles"
        baseline = "mean"
    else:
        metric = f"a Hamming loss of {model_error.mean:.0%} on {result.scheme.label}"
        baseline = "majority"
    return [
        f"The personality predictor has {metric}, for {characters}.",
        f"{_describe_interval(model_error, results)} The {baseline} baseline has {baseline_error.mean:.0%}. "
        "The dataset has no questions, so no reasoner was trained. It is not for judging real people.",
    ]


def _describe_interval(interval: Interval, results: PlanResults) -> str:
    if len(results.test_groups) < 2:
        return "One test group gives no confidence interval."
    return f"The 95% interval is {interval.low:.0%} to {interval.high:.0%}."


def _join_words(words: Sequence[str]) -> str:
    """Join `words` as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def build_answers(verdicts: Sequence[Verdict]) -> list[Answer]:
    """Build an answer for each of `verdicts` that has a `question`."""
    return [
        Answer(verdict.question, verdict.verdict, *_describe_verdict(verdict))
        for verdict in verdicts
        if verdict.question
    ]


def _describe_verdict(verdict: Verdict) -> tuple[str, str]:
    """Return the conclusion and the detail for `verdict`."""
    if verdict.difference is None or verdict.low is None or verdict.high is None:
        return "Unknown.", "A training failed."
    if verdict.verdict not in _CONCLUSIONS:
        return "Unknown.", _UNKNOWN_REASONS[verdict.verdict]
    interval = f"{100 * verdict.low:+.1f} to {100 * verdict.high:+.1f}"
    detail = f"The difference is {100 * verdict.difference:+.1f} points ({interval})."
    if verdict.verdict == "can't tell":
        detail += f" The minimum detectable effect at this test size is {100 * (verdict.detectable or 1):.1f} points."
    if verdict.verdict == "one seed":
        detail += " Two seeds of one model can differ by that much: `phmr study` trains several."
    return _CONCLUSIONS[verdict.verdict], detail


def describe_reliability(data: ReportData) -> list[str]:
    """Describe the size of the test split, the treatment of seed variance, and the audit's outcome."""
    plan = data.results.plan
    group_count = len(data.results.test_groups)
    examples = "questions" if plan.has_questions else "speakers"
    test_size = f"The test {examples} come from {format_count(group_count, 'group')} of clips held out from training."
    if group_count < _MIN_RECOMMENDED_GROUP_COUNT:
        test_size += " With so few groups the intervals are wide: `phmr study --folds 5` tests every group."
    if len(plan.seeds) > 1:
        seeds = f"Each model was trained with {len(plan.seeds)} seeds, and the intervals include seed variance."
        if len(plan.seeds) == 2:
            seeds += " Two seeds estimate it poorly, so more may narrow the intervals a lot: raise `study.seeds`."
    else:
        seeds = (
            "Each model was trained once, so the intervals exclude seed variance. A verdict also assumes "
            f"a standard deviation of {100 * ASSUMED_SEED_DEVIATION:.0f} points between seeds."
        )
    audit = "The audit found no leak or shortcut."
    if data.findings:
        audit = "The audit found the following, which can inflate the results."
    return [test_size, seeds, audit]
