"""What is compared with what, and the targets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.contest import Contender, Result, contest
from benchmarks.work import ceilings, layers, models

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
    def met(self) -> bool:
        ratios = {**self.ratios, "best": (min if self.at_most else max)(self.ratios.values())}
        return all(ratios[key] <= goal if self.at_most else ratios[key] >= goal for key, goal in self.targets.items())


def _time(result: Result) -> str:
    median = f"{result.median:.2f} s" if result.median >= 1 else f"{1000 * result.median:.3g} ms"
    return f"{median} ±{result.spread:.0%}"


def _size(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"


def _each(goal: float) -> dict[str, float]:
    return dict.fromkeys(DEVICES, goal)


def _ours(function: str, *arguments: Any) -> dict[str, Contender]:
    return {device: Contender(function, (device, *arguments)) for device in DEVICES}


def _check(work: str, results: Mapping[str, Result], peer: Result) -> None:
    for name, result in results.items():
        if not result.distance(peer) <= _AGREEMENT:
            raise RuntimeError(f"{work}: the answer of {name} is {result.distance(peer):.1e} from the peer's")


def _race(
    work: str,
    ours: dict[str, Contender],
    peers: dict[str, Contender],
    targets: dict[str, float],
    rounds: int,
    calls: int = 1,
) -> tuple[Row, dict[str, Result]]:
    """Us against the fastest of the peer's settings."""
    results = contest(ours | peers, rounds, calls)
    best = min(peers, key=lambda name: results[name].median)
    _check(work, results, results[best])
    figures, ratios = (
        {d: _time(results[d]) for d in DEVICES},
        {d: results[best].median / results[d].median for d in DEVICES},
    )
    return Row(work, f"{best}: {_time(results[best])}", figures, ratios, targets), results


def _share(work: str, ceiling: str, amounts: tuple[float, float], unit: str, results: dict[str, Result]) -> Row:
    """Our rate as a share of the machine's. `amounts` are what the ceiling's work and ours get through."""
    probes = contest({library: Contender(ceiling, (library,)) for library in DEVICES}, 7)
    limits = {library: amounts[0] / min(probe.seconds) / 1e9 for library, probe in probes.items()}
    rates = {device: amounts[1] / results[device].median / 1e9 for device in DEVICES}
    peer = ", ".join(f"{library} {limit:.0f}" for library, limit in limits.items())
    shares = {device: 100 * rate / max(limits.values()) for device, rate in rates.items()}
    return Row(work, f"{peer} {unit}", {d: f"{rate:.0f} {unit}" for d, rate in rates.items()}, shares, {}, unit="%")


def explain(lxt: Callable[[], str]) -> Iterator[Row]:
    for length, goal, rounds in ((512, 1.25, 21), (2048, 1.3, 3)):
        peers = {"LXT": Contender("models.explain_lxt", (length,), lxt())}
        work = f"explain {length:,} tokens"
        row, results = _race(work, _ours("models.explain", length), peers, {"best": goal}, rounds)
        yield row
        flops = (ceilings.PRODUCT_FLOPS, models.explain_flops(length))
        yield _share(f"{work}, of the product ceiling", "ceilings.matrix_product", flops, "GFLOP/s", results)


def memory(lxt: Callable[[], str]) -> Iterator[Row]:
    """Each with glibc made to give back what is freed. Otherwise holes in the heap add up to 1.6 GB to LXT's figure."""

    def first_call(contender: Contender) -> Result:
        return contest({"": replace(contender, environment={"MALLOC_MMAP_THRESHOLD_": "131072"})}, 0)[""]

    peer = first_call(Contender("models.explain_lxt", (2048,), lxt()))
    for recompute, goal in ((False, 1 / 2), (True, 1 / 8)):
        work = "memory added at 2,048 tokens" + ", recompute" * recompute
        found = {d: first_call(contender) for d, contender in _ours("models.explain", 2048, recompute).items()}
        _check(work, found, peer)
        sizes, ratios = {d: _size(found[d].added) for d in DEVICES}, {d: found[d].added / peer.added for d in DEVICES}
        yield Row(work, f"LXT: {_size(peer.added)}", sizes, ratios, {"best": goal}, True)


def command(lxt: Callable[[], str]) -> Iterator[Row]:
    peers = {"LXT script": Contender("models.command_lxt", (), lxt())}
    yield _race("the whole explain command", _ours("models.command"), peers, {"best": 3}, 5)[0]


def generate() -> Iterator[Row]:
    names = {False: "transformers", True: "transformers, compiled"}
    peers = {name: Contender("models.generate_transformers", (compiled,)) for compiled, name in names.items()}
    row, results = _race("generate 64 tokens after 32", _ours("models.generate"), peers, {"best": 2}, 5)
    yield row
    streamed = (ceilings.STREAMED_BYTES, 64 * models.WEIGHT_BYTES)
    yield _share("generate, of the bandwidth ceiling", "ceilings.bandwidth", streamed, "GB/s", results)


def t5() -> Iterator[Row]:
    peers = {
        f"transformers' forward and backward, {kind}": Contender("encoder_decoder.both_ways_transformers", (kind, 512))
        for kind in ("eager", "sdpa")
    }
    ours = _ours("encoder_decoder.explain", 512)
    yield _race("explain 512 tokens, Flan-T5-small", ours, peers, {"best": 1.25}, 11)[0]


def quota() -> Iterator[Row]:
    """As in a container whose BLAS has counted the whole machine's cores."""
    works = {
        "generate 48 tokens": ("generate", 48),
        "generate 8 tokens": ("generate", 8),  # too few for the compiled kernels
        "explain 32 tokens": ("explain", 32),
        "explain 384 tokens": ("explain", 384),
    }
    for work, task in works.items():
        found = contest({str(n): Contender("models.on_one_core", (n, *task)) for n in (1, 8)}, 3)
        _check(work, found, found["1"])
        figures, ratios = {"numpy": _time(found["8"])}, {"numpy": found["8"].median / found["1"].median}
        peer = f"one thread: {_time(found['1'])}"
        yield Row(f"{work}, 8 BLAS threads on one core", peer, figures, ratios, {"best": 1.5}, True)


def attention() -> Iterator[Row]:
    ours, peers = _ours("kernels.attention", "both ways"), {"SDPA": Contender("kernels.attention_sdpa")}
    yield _race("causal attention both ways, 8 x 2,048 x 64", ours, peers, {"numpy": 0.75, "torch": 0.95}, 41, 3)[0]
    parts = {
        f"{d} {part}": Contender("kernels.attention", (d, part)) for d in DEVICES for part in ("backward", "relevance")
    }
    found = contest(parts, 9, 3)
    figures = {d: f"{_time(found[f'{d} relevance'])} to {_time(found[f'{d} backward'])}" for d in DEVICES}
    ratios = {d: found[f"{d} relevance"].median / found[f"{d} backward"].median for d in DEVICES}
    yield Row("exact relevance, the same shape", "our own backward", figures, ratios, _each(2), True)


def softcap() -> Iterator[Row]:
    names = {False: "the dense formula in torch", True: "the dense formula in torch, compiled"}
    peers = {name: Contender("kernels.softcap_dense", (compiled,)) for compiled, name in names.items()}
    work = "soft-capped causal attention both ways, 8 x 2,048 x 64"
    yield _race(work, _ours("kernels.softcap"), peers, {"best": 2}, 9)[0]


def window() -> Iterator[Row]:
    peers = {f"compiled FlexAttention, blocks of {n}": Contender("kernels.window_flex", (n,)) for n in (64, 128)}
    yield _race("window 256, 8 x 8,192 x 64, forward", _ours("kernels.window"), peers, {"best": 2}, 21, 3)[0]


def latent() -> Iterator[Row]:
    peers = {
        f"transformers, {kind}": Contender("kernels.latent_step_transformers", (kind,)) for kind in ("eager", "sdpa")
    }
    yield _race("MLA decode step, 4,096 cached", _ours("kernels.latent_step"), peers, {"best": 20}, 7, 5)[0]


def delta() -> Iterator[Row]:
    for name, both_ways, goal in (("forward", False, 1.5), ("both ways", True, 3)):
        peers = {
            f"transformers, chunks of {n}": Contender("kernels.delta_rule_transformers", (n, both_ways))
            for n in (32, 64, 128)
        }
        ours = _ours("kernels.delta_rule", both_ways)
        yield _race(f"delta rule, 8 x 4,096 x 128, {name}", ours, peers, {"best": goal}, 7)[0]


def growth() -> Iterator[Row]:
    for name in layers.LAYERS:
        linear = name in ("ShiftedWindowAttention", "GatedDeltaNet")
        batch, length = (1, 4096) if linear else (1, 1024)
        shapes = {"usual": (batch, length), "length": (batch, 10 * length), "batch": (10 * batch, length)}
        contenders = {
            f"{d} {axis}": Contender("layers.three_passes", (d, name, *s))
            for d in DEVICES
            for axis, s in shapes.items()
        }
        found = contest(contenders, 9 if linear else 0)
        for axis in ("length", "batch"):
            pairs = {d: (found[f"{d} {axis}"], found[f"{d} usual"]) for d in DEVICES}
            work, peer = f"{name}, 10 times the {axis}", f"1 x {length:,} tokens"
            sizes, ratios = (
                {d: _size(a.added) for d, (a, _) in pairs.items()},
                {d: a.added / b.added for d, (a, b) in pairs.items()},
            )
            yield Row(f"{work}: memory", peer, sizes, ratios, _each(12), True)
            if linear:
                times, ratios = (
                    {d: _time(a) for d, (a, _) in pairs.items()},
                    {d: a.median / b.median for d, (a, b) in pairs.items()},
                )
                yield Row(f"{work}: time", peer, times, ratios, _each(12), True)
    copies = {steps: layers.cache_copies(steps) for steps in (1000, 10_000)}
    figures, ratios = dict.fromkeys(DEVICES, f"{copies[10_000]} copies"), _each(copies[10_000] / copies[1000])
    yield Row(
        "10,000 cached steps: copies of the cache", f"1,000 steps: {copies[1000]}", figures, ratios, _each(1.5), True
    )


def long() -> Iterator[Row]:
    layer = contest(_ours("layers.three_passes", "MultiHeadAttention", 1, 16_384), 0)
    added = {device: layer[device].added / 1e9 for device in DEVICES}
    yield Row("one layer's three passes at 16,384 tokens: memory added", "", {}, added, _each(1), True, " GB")
    whole = {
        d: contest({d: contender}, 0)[d].peak / 1e9 for d, contender in _ours("models.explain", 8000, True).items()
    }
    yield Row("explain 8,000 tokens, recompute: the whole process", "", {}, whole, {"best": 3}, True, " GB")
