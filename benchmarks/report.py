"""The table, the plot and the description of the machine."""

import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.comparisons import DEVICES, Row

HEADING = "| work | against | numpy | torch | target | met |\n|---|---|---|---|---|---|"
_COLOURS = {"numpy": "#0072b2", "torch": "#e69f00"}
_TICKS = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50)


def machine() -> str:
    from threadpoolctl import threadpool_info

    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    blas = next(library for library in threadpool_info() if library["user_api"] == "blas")
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "torch", "transformers"))
    return (
        f"{processor[0]}, {os.cpu_count()} cores; Python {platform.python_version()}, {libraries}; "
        f"NumPy's BLAS is {blas['internal_api']} with {blas.get('architecture')} kernels"
    )


def line(row: Row) -> str:
    shown = {
        d: f"**{x:.3g}{row.unit}**" + (f" ({row.figures[d]})" if row.figures else "") for d, x in row.ratios.items()
    }
    cells = [shown.get(device, "") for device in DEVICES]
    goals = [f"{goal:g}{row.unit}" + ("" if key == "best" else f" on {key}") for key, goal in row.targets.items()]
    if len(goals) > 1 and len(set(row.targets.values())) == 1:
        goals = [goals[0].replace(f"on {DEVICES[0]}", "on each")]
    target = f"{'at most ' * (row.at_most and bool(goals))}{', '.join(goals)}"
    met = ("yes" if row.met else "**no**") if row.targets else ""
    return f"| {' | '.join([row.work, row.peer, *cells, target, met])} |"


def plot(races: Sequence[Row], path: Path) -> None:
    """The speed ratios, each with its target."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.4 * len(races)), layout="constrained")
    axes = figure.subplots()
    for shift, device in zip((-0.2, 0.2), DEVICES, strict=True):
        ratios = {index + shift: row.ratios[device] for index, row in enumerate(races) if device in row.ratios}
        places, widths = list(ratios), [ratio - 1 for ratio in ratios.values()]
        bars = axes.barh(places, widths, 0.38, left=1, color=_COLOURS[device], label=device)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=3, fontsize=8)
    goals = [max(row.targets.values()) for row in races]
    axes.scatter(goals, range(len(races)), marker="|", s=420, color="black", linewidths=1, label="target", zorder=3)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
    axes.set_yticks(range(len(races)), [row.work for row in races])
    axes.set(xlabel="times as fast as the peer", xlim=(0.08, 80), ylim=(len(races) - 0.5, -0.5))
    axes.legend(loc="upper right", markerscale=0.5)
    figure.savefig(path, dpi=110)
