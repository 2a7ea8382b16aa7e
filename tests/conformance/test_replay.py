"""`--model`: a checkpoint's calls, on their real activations."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch

import headwise_conformance as conformance
from headwise.backend import ReferenceBackend
from support import run_command
from tiny_models import save_tiny
from wrong_backends import WithFloat16, wrong_backends

TEXT = "nine here"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("mistral")
    save_tiny("Mistral", path, head_dim=22, sliding_window=5, rms_norm_eps=3e-5)
    return path


def test_the_calls_have_the_shapes_and_options_of_the_checkpoint_in_every_phase(folder):
    listing = run_command("conformance", "--list", "--model", folder, "--text", TEXT, "-k", "/float32").stdout
    rows = ["/".join(name.split("/")[1:3]) for name in listing.split()]
    assert {
        "kernel.attention/kv_heads.2+group.3+queries.8+width.22+window.5+layout.split",
        "kernel.norm/tokens.8+width.24+eps.3e-05",
        "kernel.rope/heads.6+tokens.1+width.22",
        "kernel.activation/tokens.9+width.40+gated.yes",
        "kernel.linear/tokens.1+inputs.24+outputs.256",
    } <= set(rows)
    assert rows.count("kernel.norm/tokens.8+width.24+eps.3e-05") > 2  # every layer's, not one for the shape
    assert "narrow_linear" not in listing


@pytest.mark.parametrize(("dtype", "spelled"), [("bfloat16", ""), ("float16", "stored.float16+")])
def test_a_16_bit_checkpoint_has_its_matmuls_with_16_bit_weights(dtype, spelled, tmp_path):
    save_tiny("Llama", tmp_path).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    row = f"kernel.narrow_linear/tokens.1+inputs.24+outputs.256+{spelled}memory.mapped/"
    assert conformance.run("numpy", row, model=tmp_path, model_input=TEXT).counts["passed"] == 3


def test_a_right_backend_passes_on_a_model_too_short_for_the_long_prompt(folder):
    report = conformance.run(WithFloat16(), model=folder)
    assert report.ok
    assert report.counts["passed"] > 150


def test_a_fault_at_this_model_s_own_width_is_found_and_reruns_without_it(folder):
    class WrongAt22(ReferenceBackend):
        def attention(self, call, keep):
            return super().attention(replace(call, scale=0.25) if call.q.shape[3] == 22 else call, keep)

    (failure,) = conformance.run(WrongAt22(), model=folder, model_input=TEXT, exitfirst=True).failures
    assert failure.smallest == "sizes/kernel.attention/width.22/float32"
    assert not conformance.run(WrongAt22(), failure.smallest).ok


def test_a_fault_that_only_the_real_values_show_is_found_and_reruns_with_the_model(folder, install, tmp_path):
    seen = []

    class Listening(ReferenceBackend):
        def norm(self, x, *rest):
            seen.append(x.copy())
            return super().norm(x, *rest)

    class Allergic(ReferenceBackend):
        def norm(self, x, weight, *rest):
            return super().norm(x, weight * (1 + np.array_equal(x, seen[2])), *rest)

    conformance.run(Listening(), "kernel.norm/*float32", model=folder, model_input=TEXT)
    install(Allergic)
    arguments = ["--model", folder, "--text", TEXT, "-k", "/float32", "--json"]
    (path := tmp_path / "report.json").write_text(run_command("conformance", "trial", *arguments).stdout)
    (failure,) = (result for result in json.loads(path.read_text())["results"] if result["status"] == "failed")
    assert failure["smallest"] == ""
    for again in ([*shlex.split(failure["rerun"])[2:], "--json"], ["trial", "--failed-in", path, *arguments]):
        results = json.loads(run_command("conformance", *again).stdout)["results"]
        assert [(result["name"], result["status"]) for result in results] == [(failure["name"], "failed")]
    assert "give the same --model" in run_command("conformance", "trial", "--failed-in", path).stderr


def test_a_worker_replays_the_same_calls(folder):
    options = {"model": folder, "model_input": TEXT, "kernel": "attention"}
    here, there = (conformance.run("reference", "float32", jobs=jobs, **options).results for jobs in (0, 1))
    assert [(r.name, r.status, r.error) for r in there] == [(r.name, r.status, r.error) for r in here]


def test_activations_that_overflow_float16_are_not_blamed_on_the_backend(tmp_path):
    model = save_tiny("Llama", tmp_path)
    model.get_input_embeddings().weight.data *= 1e8
    model.save_pretrained(tmp_path)
    report = conformance.run(WithFloat16(), "/float16", model=tmp_path, model_input=TEXT)
    assert report.ok
    assert any("overflows float16" in note for note in report.notes)


@pytest.mark.hub
@pytest.mark.large
def test_pythia_s_own_scores_tell_a_wrong_softmax_from_a_right_one():
    options = {"pattern": "/float32", "model": "EleutherAI/pythia-70m", "kernel": "attention"}
    assert conformance.run("numpy", **options).ok
    for name in ("SoftmaxKeepsTheMaximumOfItsFirstTile", "RunningMaximumStartsAtMinus50000"):
        assert not conformance.run(wrong_backends()[name].backend(), exitfirst=True, **options).ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model {0}/missing", "missing"),
        ("--model {0} --image {0}/config.json", "takes text"),
        ("--model {0} --quick", "give one of them"),
    ],
)
def test_bad_input_exits_2(folder, arguments, message):
    result = run_command("conformance", "reference", *shlex.split(arguments.format(folder)))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
