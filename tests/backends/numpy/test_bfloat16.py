"""`dtype="bfloat16"` rounds the operands of linear layers, and nothing else."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise_models import load
from headwise_numpy._loader import LOADER
from headwise_numpy._program import Program
from support import relative_error
from tiny_models import save_random

BACKEND, IDS = hw.get_backend("numpy"), [5, 9, 200, 31, 77, 140, 8]
SIZES = {"vocab_size": 301, "hidden_size": 66, "intermediate_size": 131, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "attention_bias": True}


def rounded(x):
    return torch.as_tensor(x).bfloat16().double()


def test_rounding_is_torchs_for_every_kind_of_float(rng):
    upper = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    x = (upper | np.uint32([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])).view(np.float32).reshape(-1, 3 * 32)[:, 1:]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(BACKEND._rounded(LOADER.kernels(), x, False), rounded(x))


@given(sizes=st.tuples(st.integers(1, 40), st.integers(1, 900), st.integers(1, 200)), has_kernels=st.booleans())
def test_a_matmul_rounds_its_operands_and_sums_in_float32(sizes, has_kernels):
    rng, (rows, depth, width) = np.random.default_rng(sizes), sizes
    x, grad, weight = (rng.standard_normal(s, np.float32) for s in ((rows, depth), (rows, width), (width, depth)))
    held = hw.asarray(weight, device="numpy", dtype="bfloat16")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LOADER, "_kernels", LOADER.kernels() if has_kernels else None)
        y, d_x = BACKEND.linear(x, held, None), BACKEND.linear_backward(grad, held)
    assert y.dtype == d_x.dtype == np.float32
    assert np.abs(y - (rounded(x) @ rounded(weight).T).numpy()).max() < 5e-6 * depth**0.5
    assert np.abs(d_x - (rounded(grad) @ rounded(weight)).numpy()).max() < 5e-6 * width**0.5


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    config, folder = transformers.LlamaConfig(**SIZES, eos_token_id=None), tmp_path_factory.mktemp("llama")
    save_random(transformers.AutoModelForCausalLM.from_config, config, folder, 0.05)
    return folder


def test_a_model_is_transformers_with_rounded_linear_layers(saved):
    peer = transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16).double()
    exact = peer(torch.tensor([IDS])).logits.detach()
    for layer in peer.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(lambda _, given: rounded(given[0]))
    expected, found = (
        peer(torch.tensor([IDS])).logits.detach(),
        load(saved, device="numpy", dtype="bfloat16").logits([IDS]),
    )
    # An operand that lies at a tie may round the other way, so most of the logits agree, and not all.
    assert np.median(np.abs(found - expected.numpy())) < 0.05 * (exact - expected).abs().median()


def test_replayed_steps_give_the_tokens_of_whole_passes(saved, monkeypatch):
    model, calls, run = load(saved, device="numpy", dtype="bfloat16"), [], Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *given: calls.append(given[1][0].dtype) or run(*given))
    tokens = model.generate(IDS, 12).token_ids
    assert set(calls) == {np.dtype(np.float32)}
    assert model.logits([IDS + tokens])[0, len(IDS) - 1 : -1].argmax(-1).tolist() == tokens


def test_it_is_nearer_to_float32_than_torchs_bfloat16_is(saved):
    exact = load(saved, device="numpy").explain(IDS, target=3).relevance
    ours, torchs = (
        load(saved, device=d, dtype="bfloat16").explain(IDS, target=3).relevance for d in ("numpy", "torch")
    )
    assert 1e-5 < relative_error(ours, exact) < relative_error(torchs, exact)
