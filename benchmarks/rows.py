"""What is compared with what, and the targets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from benchmarks.contest import Contender, Result, contest
from benchmarks.indirect_objects import CORRUPTIONS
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
    def is_race(self) -> bool:
        return bool(self.targets) and not self.at_most and self.unit == "x"

    @property
    def met(self) -> bool:
        ratios = {**self.ratios, "best": (min if self.at_most else max)(self.ratios.values())}
        return all(ratios[key] <= goal if self.at_most else ratios[key] >= goal for key, goal in self.targets.items())


def _seconds(count: float) -> str:
    return f"{count:.2f} s" if count >= 1 else f"{1000 * count:.3g} ms"


def _time(result: Result) -> str:
    return f"{_seconds(result.median)} ±{result.spread:.0%}, first {_seconds(result.first)}"


def _size(count: int) -> str:
    return f"{count / 1e6:,.0f} MB"


def _alone(contender: Contender) -> Result:
    """Its first call, with glibc made to give back what is freed. Holes in the heap can add 1.6 GB to a figure."""
    return contest({"": replace(contender, environment={"MALLOC_MMAP_THRESHOLD_": "131072"})}, 0)[""]


def _lean(work: str, ours: Mapping[str, Contender], name: str, peer: Result, goal: float | None) -> Row:
    """The memory that our first call adds, as a share of what the peer's did."""
    found = {device: _alone(contender) for device, contender in ours.items()}
    if peer.answer:
        _check(work, found, peer)
    sizes, ratios = {d: _size(found[d].added) for d in found}, {d: found[d].added / peer.added for d in found}
    return Row(work, f"{name}: {_size(peer.added)}", sizes, ratios, {"best": goal} if goal else {}, True)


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
    """Us against the fastest of the peer's settings. If the peer gives no answer, our backends must agree."""
    results = contest(ours | peers, rounds, calls)
    best = min(peers, key=lambda name: results[name].median)
    answers = {name: result for name, result in results.items() if name in ours or results[best].answer}
    _check(work, answers, answers.get(best, results[DEVICES[0]]))
    figures = {d: _time(results[d]) for d in ours}
    ratios = {d: results[best].median / results[d].median for d in ours}
    return Row(work, f"{best}: {_time(results[best])}", figures, ratios, targets), results


def _share(work: str, ceiling: str, rates: Mapping[str, float], targets: Mapping[str, float]) -> Row:
    """Our `rates`, for each second, as a share of the best that either library reaches on the work `ceiling`."""
    amount, unit = ceilings.AMOUNTS[ceiling]
    probes = contest({library: Contender(f"ceilings.{ceiling}", (library,)) for library in DEVICES}, 7)
    limits = {library: amount / min(probe.seconds) for library, probe in probes.items()}
    peer = ", ".join(f"{library} {limit / 1e9:.0f}" for library, limit in limits.items())
    figures = {device: f"{rate / 1e9:.0f} {unit}" for device, rate in rates.items()}
    shares = {device: 100 * rate / max(limits.values()) for device, rate in rates.items()}
    return Row(work, f"{peer} {unit}", figures, shares, targets, unit="%")


def _explain(length: int, goal: float, rounds: int, lxt: str) -> Iterator[Row]:
    work, peers = f"explain {length:,} tokens", {"LXT": Contender("models.explain_lxt", (length,), lxt)}
    row, results = _race(work, _ours("models.explain", length), peers, {"best": goal}, rounds)
    yield row
    rates = {device: models.explain_flops(length) / results[device].median for device in DEVICES}
    yield _share(f"{work}, of the product ceiling", "matrix_product", rates, {"best": 80})


def explain(lxt: Callable[[], str]) -> Iterator[Row]:
    yield from _explain(512, 1.5, 9, lxt())
    yield from _explain(2048, 1.8, 3, lxt())


def _torch_engines(function: str, length: int, dtype: str, lxt: str) -> dict[str, Contender]:
    """Our own family on the torch backend, `headwise_torch.relevance` on transformers' model, and LXT."""
    ours = {name: Contender(f"torch_counts.{function}", (name, length, dtype)) for name in ("native", "relevance")}
    return ours | {"LXT": Contender(f"torch_counts.{function}", ("lxt", length, dtype), lxt)}


def torch_counts(lxt: Callable[[], str]) -> Iterator[Row]:
    for dtype in ("float32", "bfloat16"):
        found = {
            name: contest({"": each}, 0)[""].answer
            for name, each in _torch_engines("counts", 128, dtype, lxt()).items()
        }
        peer = found.pop("LXT")
        for engine, counts in found.items():
            for index, name in enumerate(("operations", "bytes written")):
                figures, ratios = {"torch": f"{counts[index]:,}"}, {"torch": counts[index] / peer[index]}
                yield Row(
                    f"128 tokens, {dtype}, {engine}: {name}",
                    f"LXT: {peer[index]:,}",
                    figures,
                    ratios,
                    {"torch": 1},
                    True,
                )
    few, many = (contest({"": Contender("torch_counts.transfers", (n,))}, 0)[""].answer[0] for n in (3, 30))
    yield Row(
        "transfers, 30 layers", f"3 layers: {few}", {"torch": str(many)}, {"torch": many / few}, {"torch": 1}, True
    )


def any_torch_model(lxt: Callable[[], str]) -> Iterator[Row]:
    """bfloat16 says little on a CPU without its instructions."""
    for dtype, length in product(("float32", "bfloat16"), (128, 2048)):
        work, engines = (
            f"headwise_torch.relevance, {length:,} tokens, {dtype}",
            _torch_engines("explain", length, dtype, lxt()),
        )
        found = contest({"torch": engines["relevance"], "LXT": engines["LXT"]}, 9 if length < 1000 else 3)
        if dtype == "float32":
            _check(work, found, found["LXT"])
        figures, ratios = {"torch": _time(found["torch"])}, {"torch": found["LXT"].median / found["torch"].median}
        yield Row(work, f"LXT: {_time(found['LXT'])}", figures, ratios, {"torch": 0.9})
        ours, peer = (_alone(engines[name]).added for name in ("relevance", "LXT"))
        yield Row(
            f"{work}: memory added",
            f"LXT: {_size(peer)}",
            {"torch": _size(ours)},
            {"torch": ours / peer},
            {"torch": 1.1},
            True,
        )


def first(lxt: Callable[[], str]) -> Iterator[Row]:
    """Each turn is a new process, which has only loaded the model."""
    work = "the first explain of 512 tokens in a process"
    contenders = _ours("models.explain", 512) | {"LXT": Contender("models.explain_lxt", (512,), lxt())}
    turns = [contest(contenders, 0) for _ in range(3)]
    found = {name: replace(turns[0][name], seconds=[turn[name].first for turn in turns]) for name in contenders}
    _check(work, found, found["LXT"])
    figures = {name: f"{_seconds(result.median)} ±{result.spread:.0%}" for name, result in found.items()}
    ratios = {device: found["LXT"].median / found[device].median for device in DEVICES}
    yield Row(work, f"LXT: {figures.pop('LXT')}", figures, ratios, {"best": 1.25})


def residual() -> Iterator[Row]:
    found = contest({f"{d} {g}": Contender("models.explain_residual", (d, g)) for d in DEVICES for g in (0, 1)}, 7)
    figures = {d: f"{_time(found[f'{d} 1'])} to {_time(found[f'{d} 0'])}" for d in DEVICES}
    ratios = {d: found[f"{d} 1"].median / found[f"{d} 0"].median for d in DEVICES}
    yield Row("explain 512 tokens with the residual rule", "our own, without it", figures, ratios, _each(1.1), True)


def billion() -> Iterator[Row]:
    """One call, on NumPy alone: torch and LXT would each hold 6.8 GB of widened weights before they began."""
    work, name = "explain 2,048 tokens with SmolLM2-1.7B, recompute", models.downloaded("1.7B")
    found = contest({"": Contender("models.explain", ("numpy", 2048, True, False, name))}, 0)[""]
    rate = models.explain_flops(2048, name, recompute=True) / found.first
    row = _share(f"{work}, of the product ceiling", "matrix_product", {"numpy": rate}, {})
    yield replace(row, figures={"numpy": f"{_seconds(found.first)}, {row.figures['numpy']}"})
    size = models.file_size(name)
    figures, ratios = {"numpy": _size(found.peak)}, {"numpy": found.peak / size}
    yield Row(f"{work}: peak memory", f"its file: {_size(size)}", figures, ratios, {}, True)


def memory(lxt: Callable[[], str]) -> Iterator[Row]:
    peer = _alone(Contender("models.explain_lxt", (2048, True), lxt()))
    for recompute, goal in ((False, 1 / 2), (True, 1 / 8)):
        work = "memory added at 2,048 tokens" + ", recompute" * recompute
        yield _lean(work, _ours("models.explain", 2048, recompute, True), "LXT", peer, goal)


def command(lxt: Callable[[], str]) -> Iterator[Row]:
    peers = {"LXT script": Contender("models.command_lxt", (), lxt())}
    yield _race("the whole explain command", _ours("models.command"), peers, {"best": 5}, 5)[0]


def generate() -> Iterator[Row]:
    names = {False: "transformers", True: "transformers, compiled"}
    peers = {name: Contender("models.generate_transformers", (compiled,)) for compiled, name in names.items()}
    yield _race("generate 64 tokens after 32", _ours("models.generate"), peers, {"numpy": 2, "torch": 1.1}, 5)[0]


def _against_llama(work: str, function: str, name: str, goal: float) -> tuple[Row, dict[str, Result]]:
    settings = {False: "llama.cpp", True: "llama.cpp, flash attention"}
    peers = {label: Contender(f"llama_cpp.{function}", (name, flash)) for flash, label in settings.items()}
    return _race(work, _ours(f"models.{function}", name), peers, {"best": goal}, 3)


def decode() -> Iterator[Row]:
    for size in ("135M", "360M"):
        work, name = f"decode 64 tokens after 32, {size}", models.downloaded(size)
        row, results = _against_llama(work, "decode", name, 0.9)
        yield row
        read = {"numpy": 64 * models.file_size(name), "torch": 128 * models.file_size(name)}  # torch widens at load
        rates = {device: read[device] / results[device].median for device in DEVICES}
        yield _share(f"{work}, of the bandwidth ceiling", "bandwidth", rates, {})


def prompt() -> Iterator[Row]:
    for size in ("135M", "360M"):
        yield _against_llama(f"read a prompt of 512 tokens, {size}", "read_prompt", models.downloaded(size), 1)[0]


def footprint() -> Iterator[Row]:
    name = models.downloaded("360M")
    size, found = models.file_size(name), contest(_ours("models.decode", name), 0)
    sizes, ratios = {d: _size(found[d].peak) for d in DEVICES}, {d: found[d].peak / size for d in DEVICES}
    yield Row("peak memory, generating with 360M", f"its file: {_size(size)}", sizes, ratios, {"best": 1.3}, True)


def t5() -> Iterator[Row]:
    peers = {
        f"transformers' forward and backward, {kind}": Contender("encoder_decoder.both_ways_transformers", (kind, 512))
        for kind in ("eager", "sdpa")
    }
    ours = _ours("encoder_decoder.explain", 512)
    yield _race("explain 512 tokens, Flan-T5-small", ours, peers, {"best": 1.25}, 11)[0]


def modernbert() -> Iterator[Row]:
    work, name = "explain 4,096 tokens, ModernBERT-base", "transformers' forward and backward"
    peer = Contender("encoder.both_ways_transformers", (4096,))
    yield _race(work, _ours("encoder.explain", 4096), {name: peer}, {"best": 1.5}, 3)[0]
    theirs = _alone(peer)
    yield _lean(f"{work}: memory added", _ours("encoder.explain", 4096), name, theirs, 1 / 2)
    yield _lean(f"{work}, recompute: memory added", _ours("encoder.explain", 4096, True), name, theirs, None)


def patching() -> Iterator[Row]:
    for corruption, meaning in CORRUPTIONS.items():
        ours = _ours("circuits.attribute", "nodes", "patch", corruption)
        peers = {"transformers with hooks": Contender("circuits.patch_transformers", (corruption,))}
        yield _race(f"patch GPT-2's 157 nodes, 32 prompts; {meaning}", ours, peers, {"best": 3}, 1)[0]


def edges(transformer_lens: Callable[[], str]) -> Iterator[Row]:
    """TransformerLens has no RelP, so the answers are compared for the gradient, which costs us the same."""
    work, ours = "relp for GPT-2's 32,491 edges, 32 prompts", _ours("circuits.attribute", "edges", "relp")
    found = contest(ours | {f"{d} batch": Contender("circuits.explain_batch", (d,)) for d in DEVICES}, 5)
    figures = {d: f"{_time(found[d])} to {_time(found[f'{d} batch'])}" for d in DEVICES}
    ratios = {d: found[d].median / found[f"{d} batch"].median for d in DEVICES}
    yield Row(work, "our own explain_batch", figures, ratios, _each(2.5), True)
    work, ours = work.replace("relp", "gradient"), _ours("circuits.attribute", "edges", "gradient")
    python = transformer_lens()
    peers = {
        f"hooks on TransformerLens, batches of {n}": Contender("circuits.edges_transformer_lens_hooks", (n,), python)
        for n in (8, 32)
    }
    row, results = _race(work, ours, peers, {"best": 3}, 3)
    yield row
    best = min(peers, key=lambda name: results[name].median)
    yield _lean(f"{work}: memory added", ours, best, _alone(peers[best]), 1 / 2)
    own = contest({"": Contender("circuits.edges_transformer_lens", (), python)}, 0)[""]
    peer = f"TransformerLens's attribution_patch: {_seconds(own.first)}, {_size(own.added)}"
    figures, ratios = (
        {d: _seconds(results[d].first) for d in DEVICES},
        {d: own.first / results[d].first for d in DEVICES},
    )
    yield Row(f"{work}: first call", peer, figures, ratios, {})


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
    for name, both_ways, goal in (("forward", False, 1.5), ("both ways", True, 4)):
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
