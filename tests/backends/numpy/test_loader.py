"""However the compiler fares, results are right, and nothing waits for it."""

import os
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers

import headwise_conformance
from headwise_models import load
from headwise_numpy import _cache
from headwise_numpy._loader import LOADER
from support import relative_error
from tiny_models import save_random

WORK = """
import sys, numpy as np, headwise as hw
from headwise_numpy._loader import LOADER

def check():
    x = np.random.default_rng(0).standard_normal((1, 40, 64), np.float32)
    ours, plain = (hw.MultiHeadAttention(64, 2, seed=0, device=device) for device in ("numpy", "reference"))
    np.testing.assert_allclose(ours(x), plain(x), atol=1e-5)
    np.testing.assert_allclose(ours.backward(x), plain.backward(x), atol=1e-5)
    print(LOADER.kernels() is not None)
"""
AND_AFTER_WAITING = WORK + "check(); hw.get_backend('numpy').synchronize(); check(); assert 'numba' not in sys.modules"
COMPILER = """
import pathlib, sys, time, types

def build():
    folder = pathlib.Path(__file__).parent
    with open(folder / "runs", "a") as runs:
        runs.write("x")
    {body}

sys.modules["headwise_numpy._compiled.build"] = types.SimpleNamespace(build=build)
"""
AT_ONCE = "return (folder / 'code').read_bytes()"
ON_CUE = f"[time.sleep(0.02) for _ in range(9000) if not (folder / 'go').exists()]; {AT_ONCE}"


@pytest.fixture
def compiler(tmp_path):
    """Variables under which the cache is empty, and the compiler does `body`. The file `code` has its real output."""
    (tmp_path / "code").write_bytes(_cache.read(_cache.file_name()))

    def variables(body):
        (tmp_path / "sitecustomize.py").write_text(COMPILER.format(body=body))
        return {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    return variables


def test_short_commands_do_not_wait_and_a_later_one_has_the_kernels(python, compiler, tmp_path):
    variables = compiler(ON_CUE)
    for _ in range(2):
        first = python(WORK + "check()", **variables)
        assert (first.stdout.split(), first.stderr[:28]) == (["False"], "Compiling headwise's kernels")
    (tmp_path / "go").touch()
    deadline = time.monotonic() + 120
    while not any(tmp_path.glob("cache/headwise/*.nbc")) and time.monotonic() < deadline:
        time.sleep(0.05)
    later = python(WORK + "check()", **variables)
    assert (later.stdout.split(), later.stderr) == (["True"], "")
    assert (tmp_path / "runs").read_text() == "x"


def test_a_process_takes_up_the_kernels_with_nowhere_to_keep_them(python, compiler, tmp_path):
    variables = compiler(AT_ONCE) | {"NUMBA_CACHE_DIR": str(tmp_path / "code")}
    assert python(AND_AFTER_WAITING, **variables).stdout.split()[-1] == "True"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("raise ImportError('this Numba is too new')", "this Numba is too new"),
        ("import os; os._exit(9)", "status 9"),
        (f"{AT_ONCE}.partition(bytes([10]))[0]", "status -"),
    ],
)
def test_a_failure_leaves_a_right_result_and_says_why(python, compiler, body, cause):
    result = python(AND_AFTER_WAITING, **compiler(body))
    assert result.stdout.split() == ["False", "False"]
    assert "no compiled kernels" in result.stderr
    assert cause in result.stderr


@pytest.mark.parametrize(
    "setting",
    [
        "sys.frozen = True",
        "sys.executable = os.path.abspath('application')",
        "sys.executable = None",
        "sys.modules['llvmlite'] = None",
    ],
)
def test_an_application_is_not_started_again(python, compiler, tmp_path, setting):
    (tmp_path / "application").write_text("#!/bin/sh\ntouch runs\n")
    (tmp_path / "application").chmod(0o755)
    result = python(f"import os, sys; {setting}\n{AND_AFTER_WAITING}", tmp_path, **compiler(AT_ONCE))
    assert result.stdout.split() == ["False", "False"]
    assert "no compiled kernels" in result.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("home", [None, "relative", "/no/such/folder"])
@pytest.mark.parametrize("cache_home", [None, "", "relative"])
def test_without_a_home_nothing_is_kept_in_the_working_folder(monkeypatch, home, cache_home):
    def no_entry(_):
        raise KeyError

    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", no_entry)
    for name, value in (("HOME", home), ("XDG_CACHE_HOME", cache_home), ("NUMBA_CACHE_DIR", None)):
        monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, value)
    assert _cache.folders() == [Path(_cache.__file__).with_name("_compiled") / "__pycache__"]


@pytest.mark.parametrize("damaged", [lambda b: b[:-1], lambda b: b"C" + b[1:], lambda b: bytes(4), lambda b: b""])
def test_a_changed_file_is_not_trusted(tmp_path, monkeypatch, damaged):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    _cache.write("a.nbc", b"code")
    assert _cache.read("a.nbc") == b"code"
    [file] = tmp_path.rglob("*.nbc")
    file.write_bytes(damaged(file.read_bytes()))
    assert _cache.read("a.nbc") is None


def test_conformance_holds_without_kernels(monkeypatch):
    monkeypatch.setattr(LOADER, "_kernels", None)
    report = headwise_conformance.run("numpy", quick=True)
    assert report.failures == []
    assert report.counts["passed"] > 100


@pytest.mark.parametrize("family", ["Llama", "Qwen3_5Text"])
def test_the_kernels_may_arrive_at_any_point(tmp_path, monkeypatch, family):
    sizes = {"vocab_size": 301, "hidden_size": 264, "intermediate_size": 2100, "num_hidden_layers": 2, "head_dim": 32}
    sizes |= {"num_attention_heads": 6, "num_key_value_heads": 2, "bos_token_id": None, "eos_token_id": None}
    if family != "Llama":
        sizes |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16}
    config = getattr(transformers, f"{family}Config")(**sizes)
    save_random(lambda c: transformers.AutoModelForCausalLM.from_config(c).to(torch.bfloat16), config, tmp_path, 0.02)
    model, exact = load(tmp_path, device="numpy"), load(tmp_path, device="reference", dtype="float64")
    ids, kernels = [5, 9, 200, 31, 77, 140, 8], LOADER.kernels()
    relevance, tokens = exact.explain(ids).relevance, exact.generate(ids, 6)
    for delay in (0, 3, 11, 29, 47, 83, 10**6):
        for work in ("explain", "generate"):
            answers = iter([None] * min(delay, 1000))
            monkeypatch.setattr(LOADER, "kernels", lambda answers=answers: next(answers, kernels))
            if work == "explain":
                assert relative_error(model.explain(ids).relevance, relevance) < 1e-4
            else:
                assert model.generate(ids, 6) == tokens


@pytest.mark.hub
def test_a_short_prompt_imports_nothing_slow(python):
    code = """
import sys
from headwise_models import load
model = load("HuggingFaceTB/SmolLM2-135M", device="numpy")
model.explain_answer("The Eiffel Tower is located in the city of", max_new_tokens=2)
print(sys.modules.keys() & {"numba", "ml_dtypes", "scipy", "torch"})
"""
    assert python(code).stdout.strip() == "set()"
