"""Deletion curves and gaps as a plot. matplotlib is loaded when one is asked for."""

from io import BytesIO
from itertools import cycle
from typing import Any

from headwise._internal.services import printable
from headwise_models._evaluation.methods import title_of
from headwise_models._evaluation.result import Evaluation
from headwise_models._results.views import plot

# Colours that stay apart under colour blindness (Okabe and Ito, then Tol), and markers for print in grey.
_STYLES = {
    "attnlrp": ("#D55E00", "o"),
    "reslrp": ("#E69F00", "P"),
    "cplrp": ("#0072B2", "s"),
    "gradient_x_input": ("#009E73", "^"),
    "integrated_gradients": ("#999933", "v"),
    "occlusion": ("#882255", "X"),
    "rollout": ("#CC79A7", "D"),
    "recency": ("#56B4E9", ">"),
    "center": ("#56B4E9", ">"),
    "random": ("#888888", "x"),
}
_VARIANT_STYLES = (("#000000", "*"), ("#332288", "p"), ("#117733", "h"), ("#661100", "<"), ("#44AA99", "d"))
_TITLES = ("Most relevant first (lower is better)", "Least relevant first (higher is better)")


@plot.register
def _evaluation_plot(result: Evaluation) -> bytes:
    """The panel of gaps names each method beside its mark, so it is the legend too."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    has_hits, fractions = result.by_method[result.methods[0]].hit_rate is not None, result.fractions
    drawn = Figure((12 + 2 * has_hits, 4.2), dpi=110, facecolor="white", layout="constrained")
    most, least, gaps, *hits = drawn.subplots(1, 3 + has_hits, width_ratios=(4, 4, 3, 3)[: 3 + has_hits])
    least.sharey(most)
    spare = cycle(_VARIANT_STYLES)
    for place, (method, found) in enumerate(result.by_method.items()):
        colour, marker = _STYLES.get(method) or next(spare)
        style: dict[str, Any] = {"color": colour, "marker": marker}
        for axes, order in ((most, found.most_first), (least, found.least_first)):
            axes.fill_between(fractions, order.curve["low"], order.curve["high"], color=colour, alpha=0.12, linewidth=0)
            axes.plot(fractions, order.curve["mean"], markevery=len(fractions) // 21 + 1, markersize=5, **style)
        for axes, estimate in zip((gaps, *hits), filter(None, (found.gap, found.hit_rate)), strict=False):
            axes.plot([estimate["low"], estimate["high"]], [place, place], color=colour, linewidth=2)
            axes.plot(estimate["mean"], place, markersize=7, clip_on=False, **style)
    parts = "regions" if result.input_kind == "image" else "tokens"
    for axes, title in zip((most, least), _TITLES, strict=True):
        axes.set(title=title, xlabel=f"{parts} deleted", xlim=(0, fractions[-1]))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    most.set_ylabel("mean score")
    gaps.axvline(0, color="#bbbbbb", linewidth=1, zorder=0)
    gaps.set(title="Gap (higher is better)", xlabel="area between the curves", ylim=(len(result.methods) - 0.5, -0.5))
    names = [printable(title_of(method)) for method in result.methods]
    gaps.set_yticks(range(len(names)), names, parse_math=False, usetex=False)
    for axes in hits:
        axes.set(title="Top word in the evidence", xlabel="prompts", xlim=(0, 1), ylim=gaps.get_ylim())
        axes.set_yticks(range(len(names)), [])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    for axes in (most, least, gaps, *hits):
        axes.spines[["top", "right"]].set_visible(False)
    drawn.suptitle(result.caption, fontsize=10, color="#444444", parse_math=False, usetex=False)
    drawn.savefig(buffer := BytesIO(), format="png")
    return buffer.getvalue()
