"""What is compared with what, and the targets."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from benchmarks.comparisons import (
    DEVICES,
    Row,
    check_answers,
    cost_row,
    first_call,
    memory_row,
    on_each,
    on_our_backends,
    race,
    share_of_peak,
    show_seconds,
    show_size,
    show_time,
)
from benchmarks.contest import Contender, Result, contest
from benchmarks.indirect_objects import CORRUPTIONS
from benchmarks.work import ceilings, layers, models

_LENGTHS = {16: 21, 64: 15, 128: 15, 512: 9, 2048: 3}  # each with its turns


def explain(lxt: Callable[[], str], *lengths: int) -> Iterator[Row]:
    for length in lengths or _LENGTHS:
        work, peers = f"explain {length:,} tokens", {"LXT": Contender("models.explain_lxt", (length,), lxt())}
        targets = {"numpy": 2.2 if length == 2048 else 1.7, "torch": 1.1}
        row, results = race(work, on_our_backends("models.explain", length), peers, targets, _LENGTHS[length])
        yield row
        if length == 512:
            rates = {device: models.explain_flops(length) / results[device].median for device in DEVICES}
            yield share_of_peak(f"{work}, of the peak matmul throughput", "matmul", rates, {"best": 75})


def bfloat16(lxt: Callable[[], str], *lengths: int) -> Iterator[Row]:
    """Without the instructions, torch's bfloat16 is so slow that the times say nothing: they then have no target."""

    def contender(function: str, who: str, *arguments: Any) -> Contender:
        return Contender(f"models.{function}", (who, *arguments), lxt() if who == "LXT" else sys.executable)

    def relevance(who: str, dtype: str) -> Any:
        return np.reshape(contest({"": contender("explain_passages", who, dtype)}, 0)[""].answer, (8, -1))

    exact = relevance("LXT", "float32")
    errors = {
        who: float(np.mean(np.linalg.norm(relevance(who, "bfloat16") - exact, axis=1) / np.linalg.norm(exact, axis=1)))
        for who in ("LXT", *DEVICES)
    }
    figures, ratios = {d: f"{errors[d]:.2%}" for d in DEVICES}, {d: errors[d] / errors["LXT"] for d in DEVICES}
    yield Row("bfloat16: distance from float32", f"LXT: {errors['LXT']:.2%}", figures, ratios, {"numpy": 1}, True)

    is_native = ceilings.has_bfloat16_instructions()
    for length in lengths or (_LENGTHS if is_native else (16, 128)):
        contenders = {who: contender("explain_target", who, "bfloat16", length) for who in (*DEVICES, "LXT")}
        contenders["float32"] = contender("explain_target", "numpy", "float32", length)
        found = contest(contenders, _LENGTHS[length] if is_native else 3)
        work = f"explain {length:,} tokens in bfloat16" + ("" if is_native else ", on a CPU with no such instructions")
        figures, ratios = (
            {d: show_time(found[d]) for d in found},
            {d: found["LXT"].median / found[d].median for d in found},
        )
        peer, targets = f"LXT: {figures['LXT']}", {"numpy": 1.5, "torch": 1.1} if is_native else {}
        yield Row(work, peer, {d: figures[d] for d in DEVICES}, {d: ratios[d] for d in DEVICES}, targets)
        yield Row(f"{work}; ours in float32", peer, {"numpy": figures["float32"]}, {"numpy": ratios["float32"]}, {})


def _torch_engines(function: str, length: int, dtype: str, lxt: str) -> dict[str, Contender]:
    """Each engine of `load` on torch, `headwise_torch.relevance` on transformers' model, and LXT."""
    names = ("native", "transformers", "relevance")
    ours = {name: Contender(f"torch_counts.{function}", (name, length, dtype)) for name in names}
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


def any_torch_model(lxt: Callable[[], str], *lengths: int) -> Iterator[Row]:
    """Without bfloat16 instructions, 2,048 tokens in bfloat16 would take hours."""
    is_native, goal = ceilings.has_bfloat16_instructions(), {"torch": 0.9}
    for dtype, length in product(("float32", "bfloat16"), lengths or (128, 2048)):
        if (is_emulated := dtype == "bfloat16" and not is_native) and length > 128:
            continue
        work, engines = (
            f"the transformers engine, {length:,} tokens, {dtype}",
            _torch_engines("explain", length, dtype, lxt()),
        )
        ours, peer = {"torch": engines["transformers"]}, engines["LXT"]
        turns = 2 if is_emulated or length > 1000 else 9
        yield race(work, ours, {"LXT": peer}, goal, turns, agree=dtype == "float32")[0]
        theirs = first_call(peer)
        yield memory_row(
            f"{work}: memory added", ours, "LXT", theirs if dtype == "float32" else replace(theirs, answer=[]), 1.1
        )


def first(lxt: Callable[[], str]) -> Iterator[Row]:
    """Each turn is a new process, which has only loaded the model."""
    work = "the first explain of 512 tokens in a process"
    contenders = on_our_backends("models.explain", 512) | {"LXT": Contender("models.explain_lxt", (512,), lxt())}
    turns = [contest(contenders, 0) for _ in range(3)]
    found = {name: replace(turns[0][name], seconds=[turn[name].first for turn in turns]) for name in contenders}
    check_answers(work, found, found["LXT"])
    figures = {name: f"{show_seconds(result.median)} ±{result.spread:.0%}" for name, result in found.items()}
    ratios = {device: found["LXT"].median / found[device].median for device in DEVICES}
    yield Row(work, f"LXT: {figures.pop('LXT')}", figures, ratios, {"best": 1.25})


def residual() -> Iterator[Row]:
    found = contest({f"{d} {g}": Contender("models.explain_residual", (d, g)) for d in DEVICES for g in (0, 1)}, 7)
    figures = {d: f"{show_time(found[f'{d} 1'])} to {show_time(found[f'{d} 0'])}" for d in DEVICES}
    ratios = {d: found[f"{d} 1"].median / found[f"{d} 0"].median for d in DEVICES}
    yield Row("explain 512 tokens with the residual rule", "our own, without it", figures, ratios, on_each(1.1), True)


def billion() -> Iterator[Row]:
    """One call, on NumPy alone: torch and LXT would each hold 6.8 GB of widened weights before they began."""
    work, name = "explain 2,048 tokens with SmolLM2-1.7B, recompute", models.downloaded("1.7B")
    found = contest({"": Contender("models.explain", ("numpy", 2048, True, False, name))}, 0)[""]
    rate = models.explain_flops(2048, name, recompute=True) / found.first
    row = share_of_peak(f"{work}, of the peak matmul throughput", "matmul", {"numpy": rate}, {})
    yield replace(row, figures={"numpy": f"{show_seconds(found.first)}, {row.figures['numpy']}"})
    size = models.file_size(name)
    figures, ratios = {"numpy": show_size(found.peak)}, {"numpy": found.peak / size}
    yield Row(f"{work}: peak memory", f"its file: {show_size(size)}", figures, ratios, {}, True)


def memory(lxt: Callable[[], str]) -> Iterator[Row]:
    peer = first_call(Contender("models.explain_lxt", (2048, True), lxt()))
    for recompute, goal in ((False, None), (True, 1 / 8)):
        work = "memory added at 2,048 tokens" + ", recompute" * recompute
        yield memory_row(work, on_our_backends("models.explain", 2048, recompute, True), "LXT", peer, goal)


def command(lxt: Callable[[], str]) -> Iterator[Row]:
    peers = {"LXT script": Contender("models.command_lxt", (), lxt())}
    yield race("the whole explain command", on_our_backends("models.command"), peers, {"best": 5}, 5)[0]


def uncompiled() -> Iterator[Row]:
    work = "the whole explain command, with no compiled kernels"
    found = contest(
        {"later": Contender("models.command", ("numpy",)), "": Contender("models.command_without_kernels")}, 2
    )
    yield cost_row(work, found[""], "a later run", found["later"], 2)


def dataset() -> Iterator[Row]:
    name = "transformers' forward and backward, sorted batches of"
    peers = {f"{name} {size}": Contender("dataset.both_ways_transformers", (size,)) for size in (32, 128)}
    yield race("explain 1,000 short rows, DistilBERT", on_our_backends("dataset.explain"), peers, {"best": 1.5}, 2)[0]


def generate() -> Iterator[Row]:
    names = {False: "transformers", True: "transformers, compiled"}
    peers = {name: Contender("models.generate_transformers", (compiled,)) for compiled, name in names.items()}
    ours = on_our_backends("models.generate")
    yield race("generate 64 tokens after 32", ours, peers, {"numpy": 2, "torch": 1.1}, 5)[0]


def _against_llama(work: str, function: str, size: str, goal: float) -> tuple[Row, dict[str, Result]]:
    """On a CPU with bfloat16 instructions llama.cpp uses them, and so does the NumPy backend."""
    name, settings = models.downloaded(size), {False: "llama.cpp", True: "llama.cpp, flash attention"}
    peers = {label: Contender(f"llama_cpp.{function}", (name, flash)) for flash, label in settings.items()}
    dtype = "bfloat16" if ceilings.has_bfloat16_instructions() else "float32"
    ours = on_our_backends(f"models.{function}", name, dtype)
    return race(f"{work}, {size}, {dtype}", ours, peers, {"best": goal}, 5, agree=dtype == "float32")


def decode() -> Iterator[Row]:
    for size in ("135M", "360M"):
        row, results = _against_llama("decode 64 tokens after 32", "decode", size, 1)
        yield row
        read, widens = 64 * models.file_size(models.downloaded(size)), not ceilings.has_bfloat16_instructions()
        rates = {d: read * (2 if d == "torch" and widens else 1) / results[d].median for d in DEVICES}
        yield share_of_peak(f"{row.work}, of the peak bandwidth", "bandwidth", rates, {})


def prompt() -> Iterator[Row]:
    for size in ("135M", "360M"):
        yield _against_llama("read a prompt of 512 tokens", "read_prompt", size, 1.1)[0]


def footprint() -> Iterator[Row]:
    name = models.downloaded("360M")
    size, found = models.file_size(name), contest(on_our_backends("models.decode", name), 0)
    sizes, ratios = {d: show_size(found[d].peak) for d in DEVICES}, {d: found[d].peak / size for d in DEVICES}
    yield Row("peak memory, generating with 360M", f"its file: {show_size(size)}", sizes, ratios, {"best": 1.3}, True)


def t5() -> Iterator[Row]:
    peers = {
        f"transformers' forward and backward, {kind}": Contender("encoder_decoder.both_ways_transformers", (kind, 512))
        for kind in ("eager", "sdpa")
    }
    ours = on_our_backends("encoder_decoder.explain", 512)
    yield race("explain 512 tokens, Flan-T5-small", ours, peers, {"best": 1.25}, 11)[0]


def modernbert() -> Iterator[Row]:
    work, name = "explain 4,096 tokens, ModernBERT-base", "transformers' forward and backward"
    peer = Contender("encoder.both_ways_transformers", (4096,))
    yield race(work, on_our_backends("encoder.explain", 4096), {name: peer}, {"best": 1.5}, 3)[0]
    theirs = first_call(peer)
    yield memory_row(f"{work}: memory added", on_our_backends("encoder.explain", 4096), name, theirs, 1 / 2)
    yield memory_row(
        f"{work}, recompute: memory added", on_our_backends("encoder.explain", 4096, True), name, theirs, None
    )


def patching() -> Iterator[Row]:
    for corruption, meaning in CORRUPTIONS.items():
        ours = on_our_backends("circuits.attribute", "nodes", "patch", corruption)
        peers = {"transformers with hooks": Contender("circuits.patch_transformers", (corruption,))}
        yield race(f"patch GPT-2's 157 nodes, 32 prompts; {meaning}", ours, peers, {"best": 3}, 1)[0]


def edges(transformer_lens: Callable[[], str]) -> Iterator[Row]:
    """TransformerLens has no RelP, so the answers are compared for the gradient, which costs us the same."""
    work, ours = "relp for GPT-2's 32,491 edges, 32 prompts", on_our_backends("circuits.attribute", "edges", "relp")
    found = contest(ours | {f"{d} batch": Contender("circuits.explain_batch", (d,)) for d in DEVICES}, 5)
    figures = {d: f"{show_time(found[d])} to {show_time(found[f'{d} batch'])}" for d in DEVICES}
    ratios = {d: found[d].median / found[f"{d} batch"].median for d in DEVICES}
    yield Row(work, "our own explain_batch", figures, ratios, on_each(2.5), True)
    work, ours = work.replace("relp", "gradient"), on_our_backends("circuits.attribute", "edges", "gradient")
    python = transformer_lens()
    peers = {
        f"hooks on TransformerLens, batches of {n}": Contender("circuits.edges_transformer_lens_hooks", (n,), python)
        for n in (8, 32)
    }
    row, results = race(work, ours, peers, {}, 3)
    yield row
    best = min(peers, key=lambda name: results[name].median)
    yield memory_row(f"{work}: memory added", ours, best, first_call(peers[best]), 1 / 2)
    own = contest({"": Contender("circuits.edges_transformer_lens", (), python)}, 0)[""]
    peer = f"TransformerLens's attribution_patch: {show_seconds(own.first)}, {show_size(own.added)}"
    figures, ratios = (
        {d: show_seconds(results[d].first) for d in DEVICES},
        {d: own.first / results[d].first for d in DEVICES},
    )
    yield Row(f"{work}: first call", peer, figures, ratios, {})


def inside() -> Iterator[Row]:
    peers = {f"transformers with hooks, {15 * n} rows": Contender("inside.trace_transformers", (n,)) for n in (1, 4)}
    ours = on_our_backends("inside.trace")
    yield race("trace a fact in GPT-2, 12 layers by 15 tokens", ours, peers, {"best": 2}, 3)[0]
    for length in (15, 256):
        logit = {f"{d} logit": Contender("inside.explain", (d, length, None)) for d in DEVICES}
        found = contest(on_our_backends("inside.explain", length, "m3.n120") | logit, 9)
        figures = {d: f"{show_time(found[d])} to {show_time(found[f'{d} logit'])}" for d in DEVICES}
        ratios = {d: found[d].median / found[f"{d} logit"].median for d in DEVICES}
        work = f"explain a neuron of GPT-2's layer 3, {length} tokens"
        yield Row(work, "explaining the logit", figures, ratios, on_each(0.5), True)


def quota() -> Iterator[Row]:
    """As in a container whose BLAS has counted the whole machine's cores."""
    works = {
        "generate 48 tokens": ("generate", 48),
        "explain 32 tokens": ("explain", 32),
        "explain 384 tokens": ("explain", 384),
    }
    for work, task in works.items():
        found = contest({str(n): Contender("models.on_one_core", (n, *task)) for n in (1, 8)}, 3)
        yield cost_row(f"{work}, 8 BLAS threads on one core", found["8"], "one thread", found["1"], 1.5)


def busy() -> Iterator[Row]:
    usual = Contender("models.explain", ("numpy", 128))
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        found = contest({"": usual, "one": replace(usual, environment={"OMP_NUM_THREADS": "1"})}, 9)
    yield cost_row(
        "explain 128 tokens while other processes fill the cores", found[""], "one thread", found["one"], 1.3
    )


def attention() -> Iterator[Row]:
    ours, peers = on_our_backends("kernels.attention", "both ways"), {"SDPA": Contender("kernels.attention_sdpa")}
    yield race("causal attention both ways, 8 x 2,048 x 64", ours, peers, {"numpy": 0.75, "torch": 0.95}, 41, 3)[0]
    parts = {
        f"{d} {part}": Contender("kernels.attention", (d, part)) for d in DEVICES for part in ("backward", "relevance")
    }
    found = contest(parts, 9, 3)
    figures = {d: f"{show_time(found[f'{d} relevance'])} to {show_time(found[f'{d} backward'])}" for d in DEVICES}
    ratios = {d: found[f"{d} relevance"].median / found[f"{d} backward"].median for d in DEVICES}
    yield Row("exact relevance, the same shape", "our own backward", figures, ratios, on_each(2), True)


def softcap() -> Iterator[Row]:
    names = {False: "the dense formula in torch", True: "the dense formula in torch, compiled"}
    peers = {name: Contender("kernels.softcap_dense", (compiled,)) for compiled, name in names.items()}
    work = "soft-capped causal attention both ways, 8 x 2,048 x 64"
    yield race(work, on_our_backends("kernels.softcap"), peers, {"best": 2}, 9)[0]


def window() -> Iterator[Row]:
    peers = {f"compiled FlexAttention, blocks of {n}": Contender("kernels.window_flex", (n,)) for n in (64, 128)}
    yield race("window 256, 8 x 8,192 x 64, forward", on_our_backends("kernels.window"), peers, {"best": 2}, 21, 3)[0]


def latent() -> Iterator[Row]:
    peers = {
        f"transformers, {kind}": Contender("kernels.latent_step_transformers", (kind,)) for kind in ("eager", "sdpa")
    }
    yield race("MLA decode step, 4,096 cached", on_our_backends("kernels.latent_step"), peers, {"best": 20}, 7, 5)[0]


def delta() -> Iterator[Row]:
    for name, both_ways, goal in (("forward", False, 1.5), ("both ways", True, 4)):
        peers = {
            f"transformers, chunks of {n}": Contender("kernels.delta_rule_transformers", (n, both_ways))
            for n in (32, 64, 128)
        }
        ours = on_our_backends("kernels.delta_rule", both_ways)
        yield race(f"delta rule, 8 x 4,096 x 128, {name}", ours, peers, {"best": goal}, 7)[0]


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
                {d: show_size(a.added) for d, (a, _) in pairs.items()},
                {d: a.added / b.added for d, (a, b) in pairs.items()},
            )
            yield Row(f"{work}: memory", peer, sizes, ratios, on_each(12), True)
            if linear:
                times, ratios = (
                    {d: show_time(a) for d, (a, _) in pairs.items()},
                    {d: a.median / b.median for d, (a, b) in pairs.items()},
                )
                yield Row(f"{work}: time", peer, times, ratios, on_each(12), True)
    copies = {steps: layers.cache_copies(steps) for steps in (1000, 10_000)}
    figures, ratios = dict.fromkeys(DEVICES, f"{copies[10_000]} copies"), on_each(copies[10_000] / copies[1000])
    yield Row(
        "10,000 cached steps: copies of the cache", f"1,000 steps: {copies[1000]}", figures, ratios, on_each(1.5), True
    )


def long() -> Iterator[Row]:
    layer = contest(on_our_backends("layers.three_passes", "MultiHeadAttention", 1, 16_384), 0)
    added = {device: layer[device].added / 1e9 for device in DEVICES}
    yield Row("one layer's three passes at 16,384 tokens: memory added", "", {}, added, on_each(1), True, " GB")
    whole = {
        d: contest({d: contender}, 0)[d].peak / 1e9
        for d, contender in on_our_backends("models.explain", 8000, True).items()
    }
    yield Row("explain 8,000 tokens, recompute: the whole process", "", {}, whole, {"best": 3}, True, " GB")
