"""Curves as inline SVG. They hold only numbers: titles and legends are the page's own text."""

import io
import re
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup

from multicourse.report.runs import ReportedRun

AXES = {"step": "steps", "tokens": "tokens", "seconds": "minutes"}
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c6d31")
STYLES = [(colour, dash) for dash, colour in product(("solid", "dashed", "dotted"), COLOURS)]
MOST_POINTS, MOST_CHARTS = 200, 30
LAST = ("grad_norm", "lr", "tokens_per_second")
NOT_DRAWN = re.compile(
    r"step|tokens|seconds|skipped|ci95|loss/task|.*(?:_total|_thresh|/positive_rate|/precision|/pos1)"
)


class Chart(NamedTuple):
    title: str
    by_axis: dict[str, Markup]


def charts_of(runs: Sequence[ReportedRun]) -> list[Chart]:
    """The nth run gets the nth style. The first MOST_CHARTS figures are drawn."""
    logged = dict.fromkeys(
        name.removeprefix("eval/") for run in runs for line in run.lines for name in line if line[name] is not None
    )
    names = sorted(
        (name for name in logged if not NOT_DRAWN.fullmatch(name)),
        key=lambda name: (name in LAST, "/pos" in name, name.endswith("/recall"), not name.endswith("/auc")),
    )
    return [Chart(_title(name), {axis: _svg(runs, name, axis) for axis in AXES}) for name in names[:MOST_CHARTS]]


def _title(name: str) -> str:
    cells = {"pos2": "missed", "pos3": "false alarms", "pos4": "caught"}
    return f"{name} ({cells[name[-4:]]})" if name[-4:] in cells else name


def _points(run: ReportedRun, name: str, axis: str) -> np.ndarray:
    """[points, 2]. In a long log, neighbouring points are averaged."""
    points = np.array([(line[axis], line[name]) for line in run.lines if line.get(name) is not None], float)
    points = points.reshape(-1, 2) / (60 if axis == "seconds" else 1, 1)
    if len(points) <= MOST_POINTS:
        return points
    return np.array([group.mean(0) for group in np.array_split(points, MOST_POINTS)])


def _svg(runs: Sequence[ReportedRun], name: str, axis: str) -> Markup:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(3.6, 2.3))
    axes: Any = figure.add_axes((0.16, 0.19, 0.81, 0.76))
    for run, (colour, dash) in zip(runs, STYLES, strict=False):
        trained, held_out = _points(run, name, axis), _points(run, f"eval/{name}", axis)
        style = {"color": colour, "linestyle": dash, "markersize": 3.5}
        marker = "." if len(trained) == 1 else ""
        axes.plot(*trained.T, **style, linewidth=1, alpha=0.35 if len(held_out) else 1, marker=marker)
        axes.plot(*held_out.T, **style, linewidth=1.5, marker="o")
    axes.set_xlabel(AXES[axis], fontsize=9, labelpad=2)
    axes.set_xlim(left=0)
    if axis != "seconds":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_formatter("{x:.4g}" if name != "tokens_per_second" else EngFormatter(sep=""))
    axes.locator_params(nbins=4)
    axes.tick_params(labelsize=8, length=0)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": f"{id(runs)} {name} {axis}"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Markup(_strip_for_page(text.getvalue()))


def _strip_for_page(svg: str) -> str:
    """Without the prologue, a style that would apply to the whole page, and ids that would repeat in it."""
    svg = re.sub(
        r"<style.*?</style>|(?<=<g) id=\"[^\"]*\"|(?<=font-family: )[^;\"]*(?=sans-serif)",
        "",
        svg[svg.index("<svg") :],
        flags=re.DOTALL,
    )
    return " ".join(svg.split())
