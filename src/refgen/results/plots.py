"""The plots of tables and reports. None touches pyplot's global state, and names are never read as mathematics."""

import io
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, StrMethodFormatter

from refgen.metrics.diversity import words_of
from refgen.metrics.significance import Interval
from refgen.results.scores import COUNTS, NAMES
from refgen.results.table_file import Row
from refgen.results.table_values import FilledTable

HUMANS = "references (one per object)"
_CURVES = ("val/cider", "val/listener_accuracy", "val/vocabulary", "val/asl", "train/loss")
_MARKERS, _LINES = "osD^vP*X", ("-", ":", "-.")
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "svg.hashsalt": "refgen",
}
_styled = matplotlib.rc_context(_STYLE)


@_styled
def as_bytes(figure: Figure, kind: str) -> bytes:
    """Without a date, so that the same numbers give the same file."""
    buffer = io.BytesIO()
    undated: dict[str, dict[str, Any]] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
    figure.savefig(buffer, format=kind, dpi=130, metadata=undated.get(kind))
    return buffer.getvalue()


@_styled
def table_plot(filled: FilledTable) -> Figure:
    """Means with one standard deviation over seeds: against `x` for a figure, and row by row for a table."""
    table = filled.table
    height = 3.0 if table.x else 0.7 + 0.28 * len(table.rows)
    width = max(8, 2.5 + 2.4 * len(table.scores))
    notes = textwrap.fill(" ".join(filled.notes), int(width * 18))
    figure = Figure((width, 1 + height * len(table.splits) + 0.12 * notes.count("\n")), layout="constrained")
    grid = figure.subplots(len(table.splits), len(table.scores), squeeze=False, sharey=not table.x)
    handles: dict[str, Any] = {}
    for split, panels in zip(table.splits, grid, strict=True):
        for score, axes in zip(table.scores, panels, strict=True):
            axes.set_title(f"{NAMES[score]}, {split}")
            handles |= (_against_x if table.x else _row_by_row)(axes, filled, split, score)
            if score in COUNTS:
                (axes.yaxis if table.x else axes.xaxis).set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    _legend(figure, handles if len(handles) > 1 else {})
    figure.suptitle(filled.title)
    figure.supxlabel(notes, fontsize=7, x=0.01, ha="left")
    return figure


def _row_by_row(axes: Axes, filled: FilledTable, split: str, score: str) -> dict[str, Any]:
    rows, handles = list(filled.table.rows.values()), dict[str, Any]()
    for place, row in enumerate(rows):
        cell = filled.cell(row, split, score)
        if cell.mean is not None:
            handles["here"] = axes.errorbar(cell.mean, place, xerr=cell.spread, fmt="o", color="C0", ms=4, capsize=3)
        if cell.published is not None:
            handles["published"] = axes.plot(cell.published, place, "D", color="grey", mfc="none", ms=5)[0]
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    return handles


def _against_x(axes: Axes, filled: FilledTable, split: str, score: str) -> dict[str, Any]:
    handles: dict[str, Any] = {}
    series: dict[str, list[Row]] = {}
    for row in filled.table.rows.values():
        if (mean := filled.cell(row, split, score).mean) is None:
            continue
        if row.x is None:
            handles[row.label] = axes.axhline(mean, color="grey", linestyle="--")
        else:
            series.setdefault(row.series or "here", []).append(row)
    for index, (name, rows) in enumerate(series.items()):
        points = [(row.x, filled.cell(row, split, score)) for row in rows]
        x, means, spreads = zip(*sorted((at, cell.mean, cell.spread or 0) for at, cell in points), strict=True)
        handles[name] = axes.errorbar(x, means, spreads if any(spreads) else None, capsize=3, **_look(index))
    places = sorted({row.x for row in filled.table.rows.values() if row.x is not None})
    if places[0] > 0 and places[-1] >= 100 * places[0]:  # such as learning rates
        axes.set_xscale("log")
        axes.minorticks_off()
    if len(places) <= 8 or axes.get_xscale() == "log":
        axes.set_xticks(places, [f"{place:g}" for place in places])
    axes.set_xlabel(filled.table.x or "")
    return handles


@_styled
def learning_curves(metrics: Mapping[str, pd.DataFrame]) -> Figure | None:
    """None if no run has logged anything to draw."""
    columns = [column for column in _CURVES if any(column in frame for frame in metrics.values())]
    if not columns:
        return None
    figure, handles = Figure((11, 2.9), layout="constrained"), {}
    for column, axes in zip(columns, figure.subplots(1, len(columns), squeeze=False)[0], strict=True):
        axes.set(title=column, xlabel="epoch")
        for index, (name, frame) in enumerate(metrics.items()):
            if column in frame:
                logged = frame.dropna(subset=column)
                size = 3 if len(logged) < 40 else 0
                handles[name] = axes.plot(logged["epoch"], logged[column], **_look(index) | {"markersize": size})[0]
    _legend(figure, handles)
    return figure


@_styled
def accuracy_against_diversity(systems: Mapping[str, Mapping[str, Interval]]) -> Figure:
    figure, handles = Figure((11, 3.3), layout="constrained"), {}
    for key, axes in zip((*COUNTS, "asl"), figure.subplots(1, 3, sharey=True), strict=True):
        axes.set_xlabel(NAMES[key])
        for index, (name, scores) in enumerate(systems.items()):
            x, y = scores[key], scores["cider"]
            handles[name] = axes.errorbar(x.value, y.value, _arms(y), _arms(x), elinewidth=0.8, **_look(index))
    figure.axes[0].set_ylabel(NAMES["cider"])
    _legend(figure, handles)
    return figure


@_styled
def word_frequencies(systems: Mapping[str, Iterable[str]], humans: Iterable[str]) -> Figure:
    """How often the commonest, second commonest, … word is used."""
    figure, handles = Figure((11, 3.3), layout="constrained"), {}
    axes = figure.subplots()
    looks: list[dict[str, Any]] = [_look(index) | {"marker": ""} for index in range(len(systems))]
    looks.append({"color": "black", "linestyle": "--"})
    for (name, expressions), look in zip([*systems.items(), (HUMANS, humans)], looks, strict=True):
        counts = sorted(Counter(words_of(expressions)).values(), reverse=True)
        handles[name] = axes.plot(range(1, len(counts) + 1), counts, **look)[0]
    axes.set(xscale="log", yscale="log", xlabel="rank of the word", ylabel="uses")
    for axis in (axes.xaxis, axes.yaxis):  # the default labels are mathematics
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axis.set_minor_formatter(NullFormatter())
    _legend(figure, handles)
    return figure


def _look(index: int) -> dict[str, Any]:
    """The same for a system in every plot."""
    marker, line = _MARKERS[index % len(_MARKERS)], _LINES[index // 10 % len(_LINES)]
    return {"color": f"C{index % 10}", "marker": marker, "markersize": 5, "linestyle": line}


def _arms(interval: Interval) -> Sequence[Sequence[float]]:
    return [[max(0, interval.value - interval.low)], [max(0, interval.high - interval.value)]]


def _legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    if handles:
        labels = [textwrap.fill(name, 30) for name in handles]
        figure.legend(list(handles.values()), labels, loc="outside right center", frameon=False)
