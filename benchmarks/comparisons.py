"""The kinds of row that the report has, and how each is measured."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.contest import Contender, Result, contest
from benchmarks.work import ceilings

DEVICES = ("numpy", "torch")
_AGREEMENT = 1e-3  # of the largest value; two float32 runs of 30 layers differ by up to about 1e-4


@dataclass(frozen=True)
class Row:
    """One line of the report. `ratios` are by device; with `at_most`, a smaller one is better."""

    work: str
    peer: str
    figures: Mapping[str, str]
    ratios: Mapping[str, float]
    targets: Mapping[str, float]  # by device, or "best" for the better of the two
    at_most: bool = False
    unit: str = "x"

    @property
    def is_race(self) -> bool:
        return bool(self.targets) and not self.at_most and self.unit == "x"

    @property
    def met(self) -> bool:
        ratios = {**self.ratios, "best": (min if self.at_most else max)(self.ratios.values())}
        return all(ratios[key] <= goal if self.at_most else ratios[key] >= goal for key, goal in self.targets.items())


def show_seconds(count: float) -> str:
    return f"{count:.2f} s" if count >= 1 else f"{1000 * count:.3g} ms"


def show_time(result: Result) -> str:
    return f"{show_seconds(result.median)} ±{result.spread:.0%}, first {show_seconds(result.first)}"


def show_size(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"


def first_call(contender: Contender) -> Result:
    """Its first call, with glibc made to give back what is freed. Holes in the heap can add 1.6 GB to a figure."""
    return contest({"": replace(contender, environment={"MALLOC_MMAP_THRESHOLD_": "131072"})}, 0)[""]


def memory_row(work: str, ours: Mapping[str, Contender], name: str, peer: Result, goal: float | None) -> Row:
    """The memory that our first call adds, as a share of what the peer's did."""
    found = {device: first_call(contender) for device, contender in ours.items()}
    if peer.answer:
        check_answers(work, found, peer)
    sizes, ratios = {d: show_size(found[d].added) for d in found}, {d: found[d].added / peer.added for d in found}
    return Row(work, f"{name}: {show_size(peer.added)}", sizes, ratios, {"best": goal} if goal else {}, True)


def on_each(goal: float) -> dict[str, float]:
    return dict.fromkeys(DEVICES, goal)


def on_our_backends(function: str, *arguments: Any) -> dict[str, Contender]:
    return {device: Contender(function, (device, *arguments)) for device in DEVICES}


def check_answers(work: str, results: Mapping[str, Result], peer: Result) -> None:
    for name, result in results.items():
        if not result.distance(peer) <= _AGREEMENT:
            raise RuntimeError(f"{work}: the answer of {name} is {result.distance(peer):.1e} from the peer's")


def race(
    work: str,
    ours: dict[str, Contender],
    peers: dict[str, Contender],
    targets: dict[str, float],
    rounds: int,
    calls: int = 1,
    agree: bool = True,
) -> tuple[Row, dict[str, Result]]:
    """Us against the fastest of the peer's settings. If the peer gives no answer, our backends must agree."""
    results = contest(ours | peers, rounds, calls)
    best = min(peers, key=lambda name: results[name].median)
    answers = {name: result for name, result in results.items() if name in ours or results[best].answer}
    check_answers(work, answers if agree else {}, answers.get(best) or results[next(iter(ours))])
    figures = {d: show_time(results[d]) for d in ours}
    ratios = {d: results[best].median / results[d].median for d in ours}
    return Row(work, f"{best}: {show_time(results[best])}", figures, ratios, targets), results


def cost_row(work: str, ours: Result, name: str, other: Result, goal: float) -> Row:
    """The NumPy backend in a harder setting, against itself."""
    check_answers(work, {"numpy": ours}, other)
    figures, ratios = {"numpy": show_time(ours)}, {"numpy": ours.median / other.median}
    return Row(work, f"{name}: {show_time(other)}", figures, ratios, {"best": goal}, True)


def share_of_peak(work: str, ceiling: str, rates: Mapping[str, float], targets: Mapping[str, float]) -> Row:
    """Our `rates`, for each second, as a share of the best that any library reaches on the work `ceiling`."""
    amount, unit, libraries = ceilings.PROBES[ceiling]
    probes = contest({library: Contender(f"ceilings.{ceiling}", (library,)) for library in libraries}, 7)
    limits = {library: amount / min(probe.seconds) for library, probe in probes.items()}
    peer = ", ".join(f"{library} {limit / 1e9:.0f}" for library, limit in limits.items())
    figures = {device: f"{rate / 1e9:.0f} {unit}" for device, rate in rates.items()}
    shares = {device: 100 * rate / max(limits.values()) for device, rate in rates.items()}
    return Row(work, f"{peer} {unit}", figures, shares, targets, unit="%")
