"""The result tables: the paper's tables 3 to 7 next to its published numbers, the controls, and the verdicts.

Table names, column names and row labels are part of the JSON output, under `tables`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from phmr.core.text import format_count
from phmr.corpus.casts import CastIndex
from phmr.corpus.modalities import format_modalities
from phmr.corpus.records import Question
from phmr.corpus.traits import MBTI, fit_trait_scheme, get_gold_types
from phmr.evaluation.metrics import RULES, PersonalityMetrics
from phmr.evaluation.statistics import compute_accuracy_interval
from phmr.experiments.aggregation import PlanResults, get_cluster_labels
from phmr.experiments.attention_traces import AttentionTrace
from phmr.experiments.conditions import Condition
from phmr.experiments.personality import TraitEstimator, get_trait_estimator
from phmr.experiments.results import PredictorResult
from phmr.experiments.verdicts import Verdict
from phmr.report import published
from phmr.report.table import Cell, PValue, Table

ACCURACY_COLUMNS = ["Accuracy", "SD of seeds", "95% low", "95% high"]
_MAX_CHARACTER_COUNT = 30
_PUBLISHED_NOTE = "The paper's numbers were measured on different data, and are not comparable with these."
_INTERVAL_NOTE = "An interval needs at least 2 test groups."
_UNSEEN_NOTE = "All of these characters are unseen in training."
_SEEN_NOTE = "Each character has one type, so with a small cast, type prediction is largely speaker identification."


def _compute_accuracy_cells(scores: np.ndarray | None, groups: list[str]) -> list[Cell]:
    """Compute `ACCURACY_COLUMNS` in percent. `scores` is (seeds, examples), or None if a training failed."""
    if scores is None:
        return ["failed", None, None, None]
    seed_deviation = float(100 * scores.mean(1).std(ddof=1)) if len(scores) > 1 else None
    interval = compute_accuracy_interval(scores, groups)
    if len(set(groups)) < 2:
        return [100 * interval.mean, seed_deviation, None, None]
    return [100 * interval.mean, seed_deviation, 100 * interval.low, 100 * interval.high]


def _group_indices(names: Iterable[str]) -> list[tuple[str, list[int]]]:
    """Return each distinct value of `names` with its indices, most frequent first and then alphabetically."""
    indices_by_name = defaultdict[str, list[int]](list)
    for index, name in enumerate(names):
        indices_by_name[name].append(index)
    return sorted(indices_by_name.items(), key=lambda item: (-len(item[1]), item[0]))


def build_verdict_table(verdicts: Sequence[Verdict]) -> Table:
    """Build the table of `verdicts`, with each difference, confidence interval and p-value."""
    rows = []
    for verdict in verdicts:
        fractions = (verdict.difference, verdict.low, verdict.high, verdict.detectable)
        points = [None if fraction is None else 100 * fraction for fraction in fractions]
        p_values = [None if p_value is None else PValue(p_value) for p_value in (verdict.p_alone, verdict.p)]
        if verdict.groups == 1:
            points = [points[0], None, None, None]
            p_values = [None, None]
        label = verdict.verdict.replace("tell", "tell at this size")
        rows.append([verdict.claim, label, *points, *p_values, verdict.questions, verdict.groups])
    note = "Differences are in points of test accuracy, of accuracy per dimension, or of reduction in percentile error."
    if {verdict.groups for verdict in verdicts} - {None} == {1}:
        note += f" {_INTERVAL_NOTE}"
    else:
        note += (
            ' The intervals correspond to the uncorrected p-value, "p alone". Verdicts follow p, which is '
            "Holm-corrected for the number of comparisons. The smallest detectable difference is at 80% power. "
            "A comparison of personality inputs excludes questions about characters without a label."
        )
    columns = ["Comparison", "Verdict", "Difference", "95% low", "95% high", "Smallest detectable"]
    return Table("verdicts", "Verdicts", [*columns, "p alone", "p", "Questions", "Groups"], rows, note)


def _build_condition_table(results: PlanResults, name: str, title: str, conditions: Iterable[Condition]) -> Table:
    rows = []
    at_chance_labels = []
    for condition in conditions:
        view = condition.view
        result = results.reasoners[condition]
        if result and not result.learned:
            at_chance_labels.append(str(condition))
        published_accuracy = None
        if view.context == "own" and not view.margin and results.plan.has_future:
            accuracy_by_modalities = published.ACCURACY.get((condition.reasoner, view.personality), {})
            published_accuracy = accuracy_by_modalities.get(format_modalities(view.modalities))
        cells = _compute_accuracy_cells(results.score_examples(condition), results.groups)
        rows.append([str(condition), *cells, published_accuracy])
    note = f"Percent. {_PUBLISHED_NOTE}"
    if at_chance_labels:
        note += f" At chance on dev: {'; '.join(at_chance_labels)}."
    return Table(name, title, ["Model", *ACCURACY_COLUMNS, "Paper"], rows, note)


def build_accuracy_table(results: PlanResults) -> Table:
    """Build the table of the main model, its ablations and the rule baselines."""
    groups = results.groups
    rows = []
    for condition in results.list_ablations():
        result = results.reasoners[condition]
        calibration_error = 100 * result.compute_calibration_error(results.questions) if result else None
        cells = _compute_accuracy_cells(results.score_examples(condition), groups)
        rows.append([str(condition), *cells, calibration_error])
    for rule in RULES:
        cells = _compute_accuracy_cells(results.score_examples(rule), groups)
        rows.append([f"{rule.capitalize()} option", *cells, None])
    group_count = len(set(groups))
    note = f"Percent, on {format_count(len(groups), 'test question')} from {format_count(group_count, 'group')}."
    if group_count < 2:
        note += f" {_INTERVAL_NOTE}"
    return Table("accuracy", "Accuracy and controls", ["Model", *ACCURACY_COLUMNS, "Calibration error"], rows, note)


def build_paper_tables(results: PlanResults) -> Iterator[Table]:
    """Yield those of the paper's tables 3 to 7 that the plan requests."""
    main_view = results.plan.main.view
    requested_tables = results.plan.tables
    if "3" in requested_tables and results.questions:
        yield _build_rule_table(results)
    if "4" in requested_tables:
        conditions = [
            condition
            for condition in results.reasoners
            if condition.view.replace(modalities=main_view.modalities) == main_view
        ]
        conditions.sort(key=lambda condition: (condition.model, len(condition.view.modalities)))
        yield _build_condition_table(results, "table-4", "Table 4: models and modalities", conditions)
    if "5" in requested_tables:
        conditions = _list_paired_conditions(results, "none")
        if conditions:
            yield _build_condition_table(results, "table-5", "Table 5: with and without personality", conditions)
    if results.predictors:
        yield _build_predictor_table(results)
    if "7" in requested_tables:
        conditions = _list_paired_conditions(results, "predicted")
        if conditions:
            yield _build_condition_table(results, "table-7", "Table 7: gold and predicted personality", conditions)


def _build_rule_table(results: PlanResults) -> Table:
    rows = []
    for rule in RULES:
        cells = _compute_accuracy_cells(results.score_examples(rule), results.groups)
        rows.append([rule, *cells, published.RULE_ACCURACY[rule]])
    columns = ["Rule", *ACCURACY_COLUMNS, "Paper"]
    return Table("table-3", "Table 3: rule baselines", columns, rows, f"Percent. {_PUBLISHED_NOTE}")


def _list_paired_conditions(results: PlanResults, personality: str) -> list[Condition]:
    """List each condition with gold labels that has a counterpart with `personality`, followed by that counterpart."""
    gold_conditions = [condition for condition in results.reasoners if condition.view.personality == "given"]
    conditions = []
    for condition in sorted(gold_conditions, key=lambda condition: len(condition.view.modalities)):
        counterpart = condition.with_view(personality=personality)
        if counterpart in results.reasoners:
            conditions += [condition, counterpart]
    return conditions


def _list_secondary_metrics(metrics: PersonalityMetrics) -> list[float]:
    """List the values of table 6's columns after the confidence interval, as fractions."""
    if metrics.scores:
        return [metrics.scores.guess_error, *metrics.scores.correlation.values()]
    return [
        metrics.majority_loss or 0,
        metrics.ranking_loss,
        metrics.average_precision,
        max(metrics.calibration_error.values()),
        *metrics.axis_accuracy.values(),
    ]


def _build_predictor_table(results: PlanResults) -> Table:
    scheme = fit_trait_scheme(results.dataset)
    if scheme.scale:
        columns = ["Error", *ACCURACY_COLUMNS[1:], "Mean's error"]
        columns += [f"r of {trait}" for trait in scheme.columns]
        units = "Errors are in percentile points, and correlations (r) are times 100"
    else:
        columns = ["Hamming loss", *ACCURACY_COLUMNS[1:], "Majority's loss", "Ranking loss", "Average precision"]
        columns.append("Worst calibration error")
        columns += [f"{axis[0]}/{axis[1]} right" for axis in scheme.axes]
        units = "Percent"
    published_columns = ["Paper HL", "Paper RL", "Paper AP"] if scheme == MBTI else []

    rows: list[list[Cell]] = []
    for condition, result in results.predictors.items():
        cells: list[Cell] = ["failed", *[None] * (len(columns) - 1)]
        if result:
            metrics_by_seed = [_list_secondary_metrics(metrics) for metrics in result.compute_metrics()]
            cells = _compute_accuracy_cells(result.compute_errors()[0], get_cluster_labels(condition, result))
            cells += (100 * np.mean(metrics_by_seed, 0)).tolist()
        published_metrics = published.PERSONALITY_METRICS.get(str(condition), (None, None, None))
        rows.append([str(condition), *cells, *published_metrics[: len(published_columns)]])

    example = get_trait_estimator(results.plan.settings.model).example_description
    note = f"{units}. An example is {example}. {_UNSEEN_NOTE if results.plan.has_unseen_test_cast else _SEEN_NOTE}"
    if published_columns:
        note += f" {_PUBLISHED_NOTE}"
    return Table("table-6", f"Table 6: {scheme.label} prediction", ["Input", *columns, *published_columns], rows, note)


def build_character_types_table(result: PredictorResult, estimator: TraitEstimator, is_unseen: bool = False) -> Table:
    """Build the table of each character's predicted type, pooled over their test examples and the seeds."""
    scheme = result.scheme
    rows = []
    baseline_correct_count = 0
    for name, indices in _group_indices(speaker.name for speaker in result.test[0]):
        predictions_by_seed = [[predictions[index] for index in indices] for predictions in result.test]
        trainings = []
        probabilities_by_seed = []
        for predictions in predictions_by_seed:
            trainings += [result.trainings[prediction.training] for prediction in predictions]
            probabilities_by_seed.append([prediction.types for prediction in predictions])
        training_mean = np.asarray(np.mean([training.usual for training in trainings], 0))
        prior = np.asarray(np.mean([training.prior for training in trainings], 0))
        probabilities = np.asarray(np.mean(probabilities_by_seed, 0))
        word_counts = [max(prediction.words, 1) for prediction in predictions_by_seed[0]]
        pooled_probabilities = estimator.pool_probabilities(probabilities, word_counts, training_mean, prior)
        predicted_type = scheme.to_type(scheme.to_expected_traits(pooled_probabilities).tolist())
        majority_type = scheme.to_type(scheme.to_expected_traits(prior).tolist())
        gold_type = scheme.to_type(predictions_by_seed[0][0].traits)
        rows.append([name, len(indices), gold_type, predicted_type, _count_equal_letters(gold_type, predicted_type)])
        baseline_correct_count += _count_equal_letters(gold_type, majority_type)

    correct_count = sum(row[-1] for row in rows)
    note = (
        f"Correct dimensions: {correct_count} of {len(scheme.axes) * len(rows)}, "
        f"and {baseline_correct_count} for the majority baseline."
    )
    if scheme.scale:
        note += " A letter says whether a score is above or below the mean of the training characters."
    note += f" {_UNSEEN_NOTE if is_unseen else _SEEN_NOTE}"
    columns = ["Character", "Test examples", "Given", "Predicted", "Letters right"]
    return Table("pooled-types", "Types, pooled over each character's test clips", columns, rows, note)


def _count_equal_letters(first_type: str, second_type: str) -> int:
    return sum(first == second for first, second in zip(first_type, second_type))


def find_question_person(question: Question, casts: CastIndex) -> str:
    """Find the subject of `question`: its `person`, or else the first character named in its gold answer."""
    person = casts.get_person_key(question.clip, question.person)
    if person:
        return person
    gold_answer = question.options[question.answer or 0]
    named_characters = casts.get_name_matcher(question.clip).find_all(gold_answer)
    return next(iter(named_characters), "(nobody named)")


def build_character_accuracy_table(results: PlanResults, scores: np.ndarray) -> Table:
    """Build the table of accuracy per character, from the main model's (seeds, questions) `scores`."""
    casts = CastIndex.from_dataset(results.dataset)
    types = get_gold_types(results.dataset)
    groups = results.groups
    people = [find_question_person(question, casts) for question in results.questions]
    rows = []
    for name, indices in _group_indices(people)[:_MAX_CHARACTER_COUNT]:
        cells = _compute_accuracy_cells(scores[:, indices], [groups[index] for index in indices])
        rows.append([name, types.get(name), len(indices), *cells])
    note = f"Percent, for up to {_MAX_CHARACTER_COUNT} characters with the most questions. {_INTERVAL_NOTE}"
    columns = ["Character", "Type", "Questions", *ACCURACY_COLUMNS]
    return Table("characters", "Accuracy per character", columns, rows, note)


def build_answers_table(traces: Iterable[AttentionTrace]) -> Table:
    """Build the table of the main model's prediction for each of `traces`."""
    rows = []
    for trace in traces:
        question = trace.question
        predicted_index = int(np.argmax(trace.probabilities))
        nearest_line = min(trace.scene.dialogue, key=lambda line: abs(line.start - question.start), default=None)
        nearest_text = nearest_line.text if nearest_line else None
        gold_answer = question.options[question.answer or 0]
        prediction = question.options[predicted_index] if any(trace.probabilities) else None
        percent = 100 * trace.probabilities[predicted_index]
        rows.append([question.id, question.clip, nearest_text, gold_answer, prediction, percent])
    columns = ["Question", "Clip", "Nearest visible line", "Right option", "Chosen option", "Its probability"]
    return Table("answers", "Test questions", columns, rows)
