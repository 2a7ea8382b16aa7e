"""`--model`: the cases are the calls that a checkpoint makes."""

import shlex
from dataclasses import replace

import pytest
import torch

import headwise_conformance as conformance
from headwise.backend import ReferenceBackend
from support import run_command
from tiny_models import save_tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("mistral")
    save_tiny("Mistral", path, head_dim=22, sliding_window=5, rms_norm_eps=3e-5)
    return path


def test_the_rows_have_the_shapes_and_options_of_the_checkpoint(folder):
    listing = run_command("conformance", "--list", "--model", folder, "--text", "nine here", "-k", "/float32").stdout
    assert {
        "sizes/kernel.attention/kv_heads.2+group.3+queries.8+width.22+window.5+layout.split/float32",
        "sizes/kernel.norm/tokens.8+width.24+eps.3e-05/float32",
        "sizes/kernel.rope/heads.6+tokens.1+width.22/float32",
        "sizes/kernel.activation/tokens.8+width.40+gated.yes/float32",
        "sizes/kernel.linear/tokens.1+inputs.24+outputs.256/float32",
    } <= set(listing.split())
    assert "narrow_linear" not in listing


@pytest.mark.parametrize(("dtype", "spelled"), [("bfloat16", ""), ("float16", "stored.float16+")])
def test_a_16_bit_checkpoint_has_its_products_with_narrow_weights(dtype, spelled, tmp_path):
    save_tiny("Llama", tmp_path).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    listing = run_command("conformance", "--list", "--model", tmp_path, "--text", "nine here").stdout
    assert f"sizes/kernel.narrow_linear/tokens.1+inputs.24+outputs.256+{spelled}memory.mapped/float32" in listing


def test_a_right_backend_passes_on_a_model_too_short_for_the_long_prompt(folder):
    report = conformance.run("numpy", model=folder)
    assert report.ok
    assert report.counts["passed"] > 30


def test_a_fault_at_this_model_s_own_width_is_found_and_reruns_without_it(folder):
    class WrongAt22(ReferenceBackend):
        def attention(self, call, keep):
            return super().attention(replace(call, scale=0.25) if call.q.shape[3] == 22 else call, keep)

    (failure,) = conformance.run(WrongAt22(), model=folder, model_input="nine here", exitfirst=True).failures
    assert failure.smallest == "sizes/kernel.attention/width.22/float32"
    assert not conformance.run(WrongAt22(), failure.smallest).ok


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--model {0}/missing", "missing"), ("--model {0} --image {0}/config.json", "takes text")],
)
def test_bad_input_exits_2(folder, arguments, message):
    result = run_command("conformance", "reference", *shlex.split(arguments.format(folder)))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
