"""The report's plots, as SVG."""

import io
import math
import statistics
import textwrap
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from phmr.experiments.conditions import Condition
from phmr.experiments.results import ReasonerResult
from phmr.report.table import Table

_BLUE = "#2563a8"
_ORANGE = "#c8641b"
# Figure widths in inches. The stylesheet shows the narrow figure on small screens, so its text stays legible.
_FULL_WIDTH = 9
_NARROW_WIDTH = 4.5
_NARROW_LABEL_LENGTH = 38
_MAX_WORD_LENGTH = 16
# An interval that spans this fraction of the possible range carries no information, and its row is not plotted.
_MAX_INTERVAL_FRACTION = 0.9
# A plot is omitted if its median interval spans more than this fraction, since no two rows could be told apart.
_MAX_MEDIAN_FRACTION = 0.5
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _render_svgs(full_height: float, narrow_height: float, draw_figure: Callable[[Figure, bool], None]) -> str:
    """Render a full-width and a narrow SVG. `draw_figure` takes the figure and whether it is narrow."""
    svgs = []
    for css_class, size in (("full", (_FULL_WIDTH, full_height)), ("narrow", (_NARROW_WIDTH, narrow_height))):
        # Each figure has its own salt, so that neither refers to an id inside the other while that is hidden.
        style: Any = {**_STYLE, "svg.hashsalt": css_class}
        with matplotlib.rc_context(style), warnings.catch_warnings():
            # Matplotlib warns of missing glyphs, but the browser renders the text with its fonts.
            warnings.simplefilter("ignore", UserWarning)
            figure = Figure(figsize=size, layout="constrained")
            draw_figure(figure, css_class == "narrow")
            buffer = io.StringIO()
            figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        svgs.append(f'<svg class="{css_class}"' + buffer.getvalue().partition("<svg")[2])
    return "".join(svgs)


def plot_intervals(table: Table, column: str, axis_label: str, is_difference: bool = False) -> str:
    """Plot each row's value in `column` with its interval. Return "" if the intervals are missing or uninformative."""
    column_indices = [table.columns.index(name) for name in (column, "95% low", "95% high")]
    possible_range = 200 if is_difference else 100
    rows = []
    fractions = []
    for row in table.rows:
        mean, low, high = (row[index] for index in column_indices)
        if isinstance(low, float) and isinstance(high, float):
            fractions.append((high - low) / possible_range)
            if fractions[-1] < _MAX_INTERVAL_FRACTION:
                rows.append((str(row[0]), mean, low, high))
    if not rows or statistics.median(fractions) > _MAX_MEDIAN_FRACTION:
        return ""

    def draw_figure(figure: Figure, is_narrow: bool) -> None:
        axes: Any = figure.subplots()
        for index, (_, mean, low, high) in enumerate(rows):
            axes.plot([low, high], [index, index], color=_BLUE)
            axes.plot(mean, index, "o", color=_BLUE)
        if is_difference:
            axes.axvline(0, color="grey", linewidth=0.8)
        labels = [textwrap.fill(row[0], _NARROW_LABEL_LENGTH) if is_narrow else row[0] for row in rows]
        axes.set(yticks=range(len(rows)), yticklabels=labels, ylim=(len(rows), -1))
        axes.set_xlabel(axis_label, loc="right" if is_narrow else "center")
        axes.grid(axis="x", alpha=0.25)

    return _render_svgs(0.8 + 0.24 * len(rows), 0.8 + 0.36 * len(rows), draw_figure)


def plot_loss_curves(results: Mapping[Condition, ReasonerResult]) -> str:
    """Plot the train and dev loss per epoch of every training in `results`, with one panel per condition."""

    def draw_figure(figure: Figure, is_narrow: bool) -> None:
        shape = (len(results), 1) if is_narrow else (1, len(results))
        for panel_number, (condition, result) in enumerate(results.items(), 1):
            axes: Any = figure.add_subplot(*shape, panel_number)
            for training in result.trainings:
                for losses, color in ((training.train_loss, _BLUE), (training.dev_loss, _ORANGE)):
                    axes.plot(range(1, len(losses) + 1), losses, ".-", color=color, alpha=0.75, markersize=3)
            axes.set_title(str(condition), fontsize=9)
            axes.set(xlabel="Epoch", ylabel="Loss" if is_narrow or panel_number == 1 else "")
            axes.xaxis.get_major_locator().set_params(integer=True)
        figure.axes[0].legend(["train", "dev"], frameon=False)

    return _render_svgs(2.6, 2 * len(results), draw_figure) if results else ""


def plot_distinctive_words(table: Table) -> str:
    """Plot figure 6 from the `table` of `find_distinctive_words`, with one panel per trait dimension."""
    rows_by_dimension: dict[Any, list[Any]] = {}
    for row in table.rows:
        rows_by_dimension.setdefault(row[0], []).append(row)
    narrow_row_count = math.ceil(len(rows_by_dimension) / 2)

    def draw_figure(figure: Figure, is_narrow: bool) -> None:
        shape = (narrow_row_count, 2) if is_narrow else (1, len(rows_by_dimension))
        for panel_number, (dimension, rows) in enumerate(rows_by_dimension.items(), 1):
            axes: Any = figure.add_subplot(*shape, panel_number)
            labels = [word[:_MAX_WORD_LENGTH] for _, _, word, _ in rows]
            z_scores = [z_score for *_, z_score in rows]
            colors = [_BLUE if z_score >= 0 else _ORANGE for z_score in z_scores]
            axes.barh(range(len(rows)), z_scores, color=colors, tick_label=labels)
            axes.set(title=f"{dimension[1]}  ←  →  {dimension[0]}", xlabel="z")
            axes.invert_yaxis()

    return _render_svgs(3.8, 3.4 * narrow_row_count, draw_figure) if rows_by_dimension else ""
