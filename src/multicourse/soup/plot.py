"""A picture of each member's score beside the soup's."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from multicourse.console import printable

PLOT = "scores.png"
MEMBER_COLOUR, SOUP_COLOUR = "#0072b2", "#d55e00"
LONGEST_NAME, TALLEST = 48, 60  # characters, and inches


def plot_scores(recipe: Mapping[str, Any], path: Path) -> None:
    """Dots and not bars, since the differences are far smaller than the scores."""
    from matplotlib.figure import Figure

    scores = recipe["scores"]
    splits, sign = list(scores["examples"]), -1 if scores["lower_is_better"] else 1
    members = sorted(recipe["members"], key=lambda member: sign * member["scores"][scores["compared_on"]])
    names = [f"{printable(member['name'])[-LONGEST_NAME:]}  ({member['weight']:.0%})" for member in members]

    size = 3.5 + 3 * len(splits), min(1.6 + 0.25 * len(members), TALLEST)
    figure = Figure(figsize=size, layout="constrained")
    for axes, split in zip(figure.subplots(1, len(splits), sharey=True, squeeze=False)[0], splits, strict=True):
        values = [member["scores"][split] for member in members]
        fills = [MEMBER_COLOUR if member["weight"] else "white" for member in members]
        axes.axvline(scores["soup"][split], color=SOUP_COLOUR, linewidth=1)
        axes.scatter(values, range(len(members)), c=fills, edgecolors=MEMBER_COLOUR, zorder=2)
        axes.scatter(scores["soup"][split], len(members), color=SOUP_COLOUR, marker="D", zorder=2)
        axes.set_yticks(range(len(members) + 1), [*names, f"{recipe['method']} soup"], parse_math=False)
        axes.set_title(f"{split} split, {scores['examples'][split]:,} examples", fontsize="medium")
        axes.ticklabel_format(axis="x", useOffset=False)
        axes.locator_params(axis="x", nbins=4)
        axes.grid(axis="y", color="0.92")
        axes.spines[["top", "right"]].set_visible(False)
    better = "lower" if scores["lower_is_better"] else "higher"
    figure.supxlabel(f"{printable(scores['measure'])} ({better} is better)", fontsize="medium", parse_math=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the table has the names that the font cannot draw
        figure.savefig(path, dpi=120)
