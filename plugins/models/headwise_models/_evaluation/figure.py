"""Deletion curves as a matplotlib figure."""

from collections.abc import Mapping
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from headwise_models._evaluation.wording import METHODS, caption

# Colours that stay apart under colour blindness (Okabe and Ito), and markers for print in grey.
_STYLES = {
    "attnlrp": ("#D55E00", "o"),
    "cplrp": ("#0072B2", "s"),
    "gradient_x_input": ("#009E73", "^"),
    "rollout": ("#CC79A7", "D"),
    "random": ("#666666", "x"),
}
_TITLES = {
    "most_first": "Most relevant first (lower is better)",
    "least_first": "Least relevant first (higher is better)",
}


def figure(result: Mapping[str, Any]) -> Figure:
    """`result` is from `Evaluation.to_dict`."""
    drawn = Figure((12, 4.2), dpi=110, facecolor="white", layout="constrained")
    most, least, gaps = drawn.subplots(1, 3, width_ratios=(4, 4, 3))
    least.sharey(most)
    fractions, methods = result["fractions"], result["methods"]
    for place, (method, found) in enumerate(methods.items()):
        colour, marker = _STYLES[method]
        style = {"color": colour, "marker": marker, "markersize": 4}
        for axes, order in zip((most, least), _TITLES, strict=True):
            curve = found[order]["curve"]
            axes.fill_between(fractions, curve["low"], curve["high"], color=colour, alpha=0.15, linewidth=0)
            axes.plot(fractions, curve["mean"], label=METHODS[method], markevery=len(fractions) // 21 + 1, **style)
        gaps.plot([found["gap"]["low"], found["gap"]["high"]], [place, place], color=colour, linewidth=2)
        gaps.plot(found["gap"]["mean"], place, **(style | {"markersize": 7}))
    for axes, title in zip((most, least), _TITLES.values(), strict=True):
        axes.set(title=title, xlabel="tokens deleted", xlim=(0, 1))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    most.set_ylabel("mean score")
    most.legend(frameon=False)
    gaps.axvline(0, color="#bbbbbb", linewidth=1, zorder=0)
    gaps.set(title="Gap (higher is better)", xlabel="area between the curves", ylim=(len(methods) - 0.5, -0.5))
    gaps.set_yticks(range(len(methods)), [METHODS[method] for method in methods])
    for axes in (most, least, gaps):
        axes.spines[["top", "right"]].set_visible(False)
    drawn.suptitle(caption(result), fontsize=10, color="#444444", parse_math=False, usetex=False)
    return drawn
