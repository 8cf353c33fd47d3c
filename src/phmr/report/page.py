"""Writing of a report directory: one self-contained HTML page, and its tables as CSV, Markdown and LaTeX."""

from collections import Counter
from functools import partial
from pathlib import Path

from phmr.corpus.casts import CastIndex
from phmr.evaluation.metrics import score_prediction
from phmr.experiments.aggregation import PlanResults
from phmr.experiments.personality import get_trait_estimator
from phmr.report import dataset_statistics, plots, result_tables
from phmr.report.data import ReportData
from phmr.report.overview import build_answers, build_headline, describe_reliability
from phmr.report.table import Table, format_cell
from phmr.report.templates import find_backticked_user_texts, render_code_spans, render_template
from phmr.report.timeline import build_timeline

# A table and the SVG of its plot, which is "" if it has none.
type Section = tuple[Table, str]


def write_report(data: ReportData, directory: Path) -> list[Table]:
    """Write `report.html` and `tables/` into `directory`, and return the tables that the page shows."""
    sections = _build_sections(data)
    page_tables = [table for table, _ in sections]
    tables_directory = directory / "tables"
    tables_directory.mkdir()
    for table in page_tables:
        _write_table(table, tables_directory)
    if data.traces:
        _write_table(result_tables.build_answers_table(data.traces), tables_directory)
    (directory / "report.html").write_text(_render_page(data, sections), encoding="utf-8")
    return page_tables


def _write_table(table: Table, directory: Path) -> None:
    for suffix, text in (("csv", table.to_csv()), ("md", table.to_markdown()), ("tex", table.to_latex())):
        (directory / f"{table.name}.{suffix}").write_text(text, encoding="utf-8")


def _render_page(data: ReportData, sections: list[Section]) -> str:
    results = data.results
    casts = CastIndex.from_dataset(results.dataset)
    person_by_question = {
        trace.question.id: result_tables.find_question_person(trace.question, casts) for trace in data.traces
    }
    return render_template(
        "page.jinja",
        data=data,
        plan=results.plan,
        title=results.plan.main if results.plan.has_questions else "the personality predictor",
        headline=build_headline(data),
        answers=build_answers(data.verdicts),
        reliability=describe_reliability(data),
        sections=sections,
        curves=_plot_main_loss_curves(results),
        person_by_question=person_by_question,
        question_counts=Counter(person_by_question.values()).most_common(),
        score_prediction=score_prediction,
        format_cell=format_cell,
        render_code_spans=partial(render_code_spans, user_texts=find_backticked_user_texts(results.dataset)),
        build_timeline=build_timeline,
    )


def _plot_main_loss_curves(results: PlanResults) -> str:
    """Plot the losses of the main model, its ablation without personality, and its answer-only baseline."""
    main = results.plan.main
    results_by_condition = {}
    for condition in (main, main.with_view(personality="none"), main.with_view(personality="none", context="none")):
        result = results.reasoners.get(condition)
        if result:
            results_by_condition[condition] = result
    return plots.plot_loss_curves(results_by_condition)


def _build_sections(data: ReportData) -> list[Section]:
    """Build the page's sections in order, omitting empty tables."""
    results = data.results
    plan = results.plan
    table = result_tables.build_verdict_table(data.verdicts)
    sections = [(table, plots.plot_intervals(table, "Difference", "Points, with 95% interval", is_difference=True))]
    if plan.has_questions:
        table = result_tables.build_accuracy_table(results)
        sections.append((table, plots.plot_intervals(table, "Accuracy", "Test accuracy (%), with 95% interval")))
    if "1" in plan.tables and plan.has_questions:
        clips = data.features["video"].clips if "video" in data.features else {}
        window_counts = {name: clip.rows for name, clip in clips.items()}
        sections.append((dataset_statistics.build_statistics_table(results.dataset, window_counts), ""))
    if "2" in plan.tables:
        sections.append((dataset_statistics.build_trait_balance_table(results.dataset), ""))
    sections += [(table, "") for table in result_tables.build_paper_tables(results)]

    is_unseen = plan.has_unseen_test_cast
    predictor_results = [
        result for condition, result in results.predictors.items() if result and condition.unseen == is_unseen
    ]
    if predictor_results:
        estimator = get_trait_estimator(plan.settings.model)
        sections.append((result_tables.build_character_types_table(predictor_results[-1], estimator, is_unseen), ""))
    if "words" in plan.tables:
        table = dataset_statistics.find_distinctive_words(results.dataset)
        sections.append((table, plots.plot_distinctive_words(table)))
    main_result = results.reasoners.get(plan.main)
    if main_result:
        scores = main_result.score_examples(results.questions)
        sections.append((result_tables.build_character_accuracy_table(results, scores), ""))
    return [(table, plot) for table, plot in sections if table.rows]
