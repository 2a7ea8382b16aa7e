"""The plot of error against depth."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from headwise._diff.passes import PASSES
from headwise._diff.result import Diff, StageDiff
from headwise._errors import ConfigError
from headwise._files import PathLike, replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SUFFIXES = (".png", ".svg", ".pdf")
_MOST_LABELS = 36
_PROPAGATED, _ISOLATED, _ALARM = "#0072b2", "#e69f00", "#c00000"


def check_plot_name(path: PathLike) -> None:
    if Path(path).suffix.lower() not in _SUFFIXES:
        raise ConfigError(f"the plot's name must end in {', '.join(_SUFFIXES)}, got {str(path)!r}")


def save_plot(diff: Diff, path: PathLike) -> None:
    from matplotlib.figure import Figure

    check_plot_name(path)
    panels = {name: stages for name in PASSES if (stages := [s for s in diff.stages if s.pass_name == name])}
    if not panels:
        raise ConfigError(f"there is nothing to plot: {diff}")
    errors = [e for s in diff.stages for e in (s.propagated, s.isolated, s.tolerance) if e and math.isfinite(e)]
    limits = min(errors) / 10, max(errors) * 10
    figure = Figure(figsize=(12, 1 + 2.5 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False)[:, 0]
    for axes, stages in zip(grid, panels.values(), strict=True):
        _draw(axes, stages, diff.culprit, *limits)
    figure.legend(
        *grid[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3,
        frameon=False,
        title="Stages in the order in which they ran. An error of 0 is on the lower edge, and infinity on the upper.",
    )
    figure.suptitle(textwrap.fill(str(diff), 110), parse_math=False)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110, format=Path(path).suffix[1:].lower())


def _draw(axes: Axes, stages: Sequence[StageDiff], culprit: StageDiff | None, low: float, high: float) -> None:
    def heights(errors: Sequence[float | None]) -> list[float]:
        return [math.nan if error is None else min(max(error, low), high) for error in errors]

    propagated, isolated = heights([s.propagated for s in stages]), heights([s.isolated for s in stages])
    axes.plot(propagated, color=_PROPAGATED, linewidth=1, label="propagated (the effect)", clip_on=False)
    if any(stage.isolated is not None for stage in stages):
        axes.plot(isolated, ".", color=_ISOLATED, markersize=5, label="isolated (the cause)", clip_on=False)
    axes.axhline(stages[0].tolerance, color="0.3", linestyle="--", linewidth=1, label="tolerance")
    if bad := [index for index, stage in enumerate(stages) if not stage.ok]:
        axes.plot(bad, heights([stages[index].error for index in bad]), "x", color=_ALARM, clip_on=False)
    if culprit is not None and culprit in stages:
        index = stages.index(culprit)
        on_left = index < len(stages) / 2
        axes.annotate(
            culprit.stage,
            (index, heights([culprit.error])[0]),
            xytext=(8 if on_left else -8, 5),
            textcoords="offset points",
            horizontalalignment="left" if on_left else "right",
            color=_ALARM,
            parse_math=False,
        )
    places, labels = zip(*_landmarks(stages), strict=True)
    axes.set_xticks(places, labels, rotation=30, horizontalalignment="right", fontsize=8, parse_math=False)
    axes.set(yscale="log", ylim=(low, high), xlim=(-1, len(stages)), ylabel="relative error")
    axes.set_title(stages[0].pass_name, loc="left", fontsize=11)
    axes.grid(axis="x", color="0.92")


def _landmarks(stages: Sequence[StageDiff]) -> list[tuple[int, str]]:
    """Where each case starts, if there are several; else where each numbered layer does, if stages are many."""
    if len({stage.case for stage in stages}) > 1:
        names = [stage.case for stage in stages]
    elif len(stages) > _MOST_LABELS:
        names = [re.sub(r"(\d)\.\D*$", r"\1", stage.stage) for stage in stages]
    else:
        names = [stage.stage for stage in stages]
    marks = [(0, names[0])]
    for index, (before, name) in enumerate(pairwise(names), 1):
        if name != before and index - marks[-1][0] >= len(names) / _MOST_LABELS:  # closer ones would overlap
            marks.append((index, name))
    return marks
