"""Whole-model work, on SmolLM2."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contest import ROOT
from benchmarks.work import Timed, Work

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The Eiffel Tower is located in the city of"


def explain_flops(length: int, model: str = MODEL, recompute: bool = False) -> float:
    """Two matmuls for each weight, and seven over the causal triangle. The last block runs for one token."""
    config = json.loads(Path(folder(model), "config.json").read_text())
    width, shared = config["hidden_size"], config["num_key_value_heads"] / config["num_attention_heads"]
    weights = width * (2 * width * (1 + shared) + 3 * config["intermediate_size"])
    by_weight, over_triangle = (3, 9) if recompute else (2, 7)
    return float(
        (config["num_hidden_layers"] - 1) * length * (2 * by_weight * weights + over_triangle * width * length)
    )


def downloaded(size: str) -> str:
    from huggingface_hub import snapshot_download

    snapshot_download(name := f"HuggingFaceTB/SmolLM2-{size}", allow_patterns=["*.json", "model.safetensors"])
    return name


def file_size(model: str) -> int:
    return Path(folder(model), "model.safetensors").stat().st_size


def _ids(length: int) -> list[int]:
    return [int(token) for token in np.random.default_rng(0).integers(100, 20_000, length)]


def passages() -> list[str]:
    articles = json.loads((ROOT / "benchmarks" / "data" / "xquad_sample.json").read_text(encoding="utf-8"))["articles"]
    return [passage for article in articles for passage in article["passages"]]


def folder(model: str = MODEL) -> str:
    from huggingface_hub import hf_hub_download

    return str(Path(hf_hub_download(model, "config.json", local_files_only=True)).parent)


def explain(device: str, length: int, recompute: bool = False, warm: bool = False, name: str = MODEL) -> Work:
    """`warm` brings the weights and the libraries into memory first."""
    from headwise_models import load

    model, ids = load(name, device=device), _ids(length)
    if warm:
        model.explain(ids[:8])
    return lambda: model.explain(ids, score="logit", recompute=recompute).relevance


def explain_residual(device: str, residual_gamma: float) -> Work:
    from headwise_models import load

    model, ids = load(MODEL, device=device), _ids(512)
    return lambda: model.explain(ids, residual_gamma=residual_gamma).relevance


def explain_lxt(length: int, warm: bool = False) -> Work:
    from benchmarks.work import lxt_script

    model, ids = lxt_script.load(folder()), _ids(length)
    if warm:
        lxt_script.explain(model, ids[:8])
    return lambda: lxt_script.explain(model, ids)


def _explainer(who: str, dtype: str) -> Callable[[list[int], int], Any]:
    """From a prompt and a target to the relevance. `who` is a device, or "LXT"."""
    if who == "LXT":
        from benchmarks.work import lxt_script

        return partial(lxt_script.explain, lxt_script.load(folder(), dtype))
    from headwise_models import load

    model = load(MODEL, device=who, dtype=dtype)
    return lambda ids, target: model.explain(ids, score="logit", target=target).relevance


def explain_target(who: str, dtype: str, length: int) -> Work:
    """The target is fixed, since rounding may change which token is the likeliest."""
    return partial(_explainer(who, dtype), _ids(length), 1000)


def explain_passages(who: str, dtype: str) -> Work:
    """The token that follows the first 32 of each of eight passages."""
    from tokenizers import Tokenizer

    tokenizer, run = Tokenizer.from_file(f"{folder()}/tokenizer.json"), _explainer(who, dtype)
    prompts = [tokenizer.encode(passage).ids for passage in passages()[:8]]
    return lambda: [run(ids[:32], ids[32]) for ids in prompts]


def _printed_relevance(*arguments: str) -> Work:
    command = [sys.executable, "-m", *arguments]
    return lambda: json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["relevance"]


def command(device: str) -> Work:
    return _printed_relevance("headwise", "explain", folder(), PROMPT, "--score=logit", "--json", f"--device={device}")


def command_without_kernels() -> Work:
    """Afterwards it waits for the compiler, which would otherwise slow the next contender."""

    def work() -> Timed:
        with tempfile.TemporaryDirectory() as os.environ["NUMBA_CACHE_DIR"]:
            start, answer = time.perf_counter(), command("numpy")()
            seconds = time.perf_counter() - start
            subprocess.run([sys.executable, "-m", "headwise_numpy"], check=True)
        return Timed(seconds, answer)

    return work


def command_lxt() -> Work:
    return _printed_relevance("benchmarks.work.lxt_script", folder(), PROMPT)


def generate(device: str, count: int = 64) -> Work:
    from headwise_models import load

    model = load(MODEL, device=device)
    return lambda: model.generate(_ids(32), count, stop_at_eos=False).token_ids


def decode(device: str, name: str, dtype: str = "float32") -> Work:
    """The 64 steps that follow a prompt of 32 tokens."""
    from headwise_models import load

    model = load(name, device=device, dtype=dtype)

    def work() -> Timed:
        tokens = model.stream(_ids(32), 65, stop_at_eos=False)
        first, start = next(tokens), time.perf_counter()
        ids = [token.id for token in (first, *tokens)]
        return Timed(time.perf_counter() - start, ids)

    return work


def read_prompt(device: str, name: str, dtype: str) -> Work:
    from headwise_models import load

    model = load(name, device=device, dtype=dtype)
    return lambda: model.generate(_ids(512), 1).token_ids


def on_one_core(threads: int, task: str, tokens: int) -> Work:
    from threadpoolctl import threadpool_limits

    work = {"generate": generate, "explain": explain}[task]("numpy", tokens)
    threadpool_limits(threads)
    core = min(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})
    return work


def generate_transformers(compiled: bool) -> Work:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder(), dtype=torch.float32, attn_implementation="sdpa")
    model.generation_config.eos_token_id = None
    if compiled:
        model.generation_config.cache_implementation = "static"
        model.forward = torch.compile(model.forward, dynamic=False)

    def work() -> object:
        with torch.no_grad():
            return model.generate(torch.tensor([_ids(32)]), max_new_tokens=64, do_sample=False)[0, 32:]

    return work
