"""The commands that run flows, and the formatting of a flow's summary."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from phmr.cli.options import DEFAULTS, CommonOptions
from phmr.cli.output import Output, format_list, format_table
from phmr.core.text import format_count

if TYPE_CHECKING:
    from phmr.deployments.schedule import Scheduled

Force = Annotated[
    list[str] | None,
    Parameter(
        json_list=False,
        help="Stage to recompute even if it is cached: features, read, audit, tokenizer, personality, types, "
        "train, bundle or report. May be repeated.",
    ),
]


def _build_force_overrides(stages: list[str] | None) -> list[str]:
    return [f"force={','.join(stages)}"] if stages else []


def _format_accuracy_table(fields: dict[str, Any]) -> str:
    rows = []
    for name, interval in fields["test_accuracy"].items():
        bounds = f"{interval.low:.1%} to {interval.high:.1%}" if fields["test_groups"] > 1 else "needs 2 groups"
        rows.append([name, f"{interval.mean:.1%}", bounds])
    questions = format_count(fields["test_questions"], "test question")
    groups = format_count(fields["test_groups"], "group")
    return format_table([f"On {questions} from {groups}", "Accuracy", "95% interval"], rows)


def _format_verdict_table(fields: dict[str, Any]) -> str:
    rows = []
    for verdict in fields["verdicts"]:
        points = "" if verdict.difference is None else f"{100 * verdict.difference:+.1f}"
        rows.append([verdict.claim, points, verdict.verdict])
    return format_table(["Comparison", "Points", "Verdict"], rows)


def _format_personality_metrics(fields: dict[str, Any]) -> str:
    metrics = fields["personality"]
    if metrics.scores:
        text = (
            f"mean absolute error {100 * metrics.scores.error:.1f} percentiles "
            f"(mean baseline {100 * metrics.scores.guess_error:.1f})"
        )
    else:
        text = (
            f"Hamming loss {metrics.hamming_loss:.1%} (majority baseline {metrics.majority_loss:.1%}), "
            f"ranking loss {metrics.ranking_loss:.1%}, average precision {metrics.average_precision:.1%}"
        )
    caveat = "With a small cast, type prediction is largely speaker identification."
    if fields["met_strangers"]:
        caveat = "All test characters are unseen in training. It is not for judging real people."
    return f"Personality: {text}.\n{caveat}"


def print_summary(summary: Any) -> None:
    """Print the `summary` of any flow, with a block for each of the optional fields that it has."""
    fields = dict(summary)
    stage_rows = [[stage, *dict(counts).values()] for stage, counts in fields["stages"].items()]
    blocks = [
        format_list([*fields.get("findings", ()), *fields["notes"]]),
        format_table(["Stage", "Pending" if "plan" in fields else "Computed", "Cached", "Failed"], stage_rows),
    ]
    if "plan" in fields:
        step_rows = [[step.stage, step.what, step.why] for step in fields["plan"]]
        blocks.append(format_table(["Would compute", "What", "Why"], step_rows) or "Nothing would be computed.")
        blocks.append(format_list(fields["failures"].values()))
    if "report" in fields:
        blocks.append(_format_accuracy_table(fields))
        blocks.append(_format_verdict_table(fields))
    if fields.get("personality"):
        blocks.append(_format_personality_metrics(fields))
    if "promoted" in fields:
        outcome = "Promoted" if fields["promoted"] else "Not promoted"
        reason = fields["decision"].reason if fields["decision"] else "nothing has changed"
        blocks.append(f"{outcome}: {reason}.")
    outputs = [f"{name.capitalize()}: {fields[name]}" for name in ("model", "champion", "report") if fields.get(name)]
    Output.print_result(summary, *blocks, "\n".join(outputs))


def run_demo(*, out: Path | None = None, no_effect: bool = False, common: CommonOptions = DEFAULTS) -> None:
    """Generate a small synthetic show, and run every stage on it with the demo preset.

    Parameters
    ----------
    out
        Directory of the show. Default: a directory in the workspace.
    no_effect
        Generate behavior that is independent of personality, as a negative control.
    """
    from phmr import flows
    from phmr.stages.demo import ensure_show

    show_directory = out or common.open_workspace().root / ("demo-no-effect" if no_effect else "demo")
    ensure_show(show_directory, planted=not no_effect)
    options = replace(common, preset="demo") if common.preset == "paper" else common
    summary = flows.run(show_directory, **options.to_flow_arguments())
    print_summary(summary.replace(notes=[*summary.notes, f"The show is in {show_directory}"]))


def extract_features(*sources: Path, force: Force = None, common: CommonOptions = DEFAULTS) -> None:
    """Extract and store the features of each dense modality in `modalities`.

    Parameters
    ----------
    sources
        A dataset directory, or videos and directories of videos.
    """
    from phmr import flows

    flow_arguments = common.to_flow_arguments(*_build_force_overrides(force))
    print_summary(flows.extract(sources, **flow_arguments))


def run_pipeline(
    dataset: Path,
    *,
    cached_only: bool = False,
    dry_run: bool = False,
    force: Force = None,
    common: CommonOptions = DEFAULTS,
) -> None:
    """Read a dataset, extract features, train and evaluate. Cached results are reused.

    Parameters
    ----------
    cached_only
        Use only stored features, and fail if any are missing. Needs neither videos nor backbone weights.
    dry_run
        Only list what would be computed, and why.
    """
    from phmr import flows

    flow_arguments = common.to_flow_arguments(*_build_force_overrides(force))
    print_summary(flows.run(dataset, cached_only=cached_only, dry_run=dry_run, **flow_arguments))


def run_study(
    dataset: Path,
    *,
    folds: int | None = None,
    tables: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    cached_only: bool = False,
    dry_run: bool = False,
    force: Force = None,
    common: CommonOptions = DEFAULTS,
) -> None:
    """Reproduce the paper's tables, with control experiments that the paper lacks.

    Parameters
    ----------
    folds
        Number of folds for cross-validation by group.
    tables
        Compute only these: any of 1 to 7, words, controls and person.
    cached_only
        Use only stored features, and fail if any are missing.
    dry_run
        Only list what would be computed, and why.
    """
    from phmr import flows
    from phmr.stages.status import explain_status, get_run_status
    from phmr.stages.workspace import Workspace

    study_settings = {"folds": folds, "tables": tables and ",".join(tables)}
    overrides = [f"study.{name}={value}" for name, value in study_settings.items() if value is not None]
    flow_arguments = common.to_flow_arguments(*overrides, *_build_force_overrides(force))
    if dry_run:
        workspace = Workspace.open(*(flow_arguments[name] for name in ("workspace", "preset", "config", "overrides")))
        print_summary(explain_status(workspace, get_run_status(workspace, dataset, "study")))
    else:
        print_summary(flows.study(dataset, cached_only=cached_only, **flow_arguments))


def retrain_model(dataset: Path, *, force: Force = None, common: CommonOptions = DEFAULTS) -> None:
    """Run the pipeline, compare the model with the champion on the dev split, and decide on its promotion."""
    from phmr import flows

    flow_arguments = common.to_flow_arguments(*_build_force_overrides(force))
    print_summary(flows.retrain(dataset, **flow_arguments))


def _print_deployment(scheduled: Scheduled) -> None:
    login = f"\nIts password is the entire content of {scheduled.secret_file}" if scheduled.secret_file else ""
    Output.print_result(
        scheduled,
        f"Serving {scheduled.deployment}\nUI: {scheduled.ui}{login}",
        f"Next runs ({scheduled.timezone}):\n{format_list(scheduled.next_runs)}",
    )


def schedule_retraining(
    dataset: Path,
    *,
    cron: str | None = None,
    every: float | None = None,
    port: int | None = None,
    common: CommonOptions = DEFAULTS,
) -> None:
    """Retrain on a schedule, until stopped.

    Parameters
    ----------
    cron
        Cron expression, in your time zone. "0 6 * * 1" is Mondays at 06:00.
    every
        Interval between runs, in seconds.
    port
        Loopback port of the Prefect server. Default: 4200, or a free port if that is in use.
    """
    from phmr.deployments.schedule import schedule

    schedule(dataset, _print_deployment, cron=cron, every=every, port=port, **common.to_flow_arguments())
