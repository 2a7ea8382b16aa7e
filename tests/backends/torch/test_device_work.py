"""What the backend asks of a device: transfers, the dtypes of matmuls, and each form of a kernel."""

import importlib

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
import headwise_conformance as conformance
from headwise_models import load
from headwise_torch import _matmul, _sdpa
from support import ROOT, relative_error
from transformers_engine.tiny_architectures import tiny_model

PROMPTS = [list(range(5, 16)), [6, 7, 8]]


@pytest.fixture
def work(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.work.{name}")


def saved(family, layers, folder):
    if family == "t5":
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 8, "num_heads": 2, "decoder_start_token_id": 0}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(vocab_size=96, num_layers=layers, **sizes)
        )
    else:
        options = {
            "mistral": {"sliding_window": 4},
            "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"] * (layers // 2)},
            "deepseek_v3": {"first_k_dense_replace": layers},  # experts are chosen on the host
        }
        model = tiny_model(family, num_hidden_layers=layers, **options[family])
    model.save_pretrained(folder / str(layers))
    return folder / str(layers)


@pytest.mark.parametrize("family", ["mistral", "t5", "qwen3_5_text", "deepseek_v3"])
def test_transfers_do_not_grow_with_the_layers(family, work, tmp_path, monkeypatch):
    gpu, counts = work("emulated_gpu"), []
    for layers in (4, 6):
        monkeypatch.setattr("headwise._transfer._constants", {})
        folder = saved(family, layers, tmp_path)
        with gpu.emulated_gpu() as bus:
            model = load(folder, device=gpu.DEVICE)
            bus.transfers.clear()
            found = model.explain_batch(PROMPTS)
        counts.append(bus.transfers)
    assert counts[0] == counts[1]
    for ours, expected in zip(found, load(folder, device="reference").explain_batch(PROMPTS), strict=True):
        assert relative_error(ours.relevance, expected.relevance) < 1e-4


def test_a_decoding_step_uploads_its_token_and_downloads_its_logits(work, tmp_path):
    gpu, folder, totals = work("emulated_gpu"), saved("mistral", 2, tmp_path), []
    with gpu.emulated_gpu() as bus:
        model = load(folder, device=gpu.DEVICE)
        for count in (3, 9):
            bus.transfers.clear()
            ids = model.generate(PROMPTS[0], count, stop_at_eos=False).token_ids
            totals.append(bus.transfers.total())
    assert totals[1] - totals[0] <= 2 * 6
    assert list(ids) == list(load(folder, device="reference").generate(PROMPTS[0], 9, stop_at_eos=False).token_ids)


@pytest.mark.parametrize("window", [None, 3])
def test_attention_never_waits_for_a_gpu(window, work):
    gpu = work("emulated_gpu")
    with gpu.emulated_gpu() as bus:
        layer = hw.MultiHeadAttention(8, 2, causal=True, window=window, seed=0, device=gpu.DEVICE)
        x = hw.asarray(np.ones((2, 5, 8)), device=gpu.DEVICE, dtype="float32")
        bus.transfers.clear()
        layer.backward(layer(x, padding_mask=np.arange(5) >= np.array([[0], [2]])))
        with pytest.raises(RuntimeError, match="on the host"):
            x + torch.ones(8)
    assert {direction for direction, _ in bus.transfers} == {"upload"}


def test_without_that_wait_nan_still_shows_and_hides(monkeypatch):
    def like_a_gpu(q, k, v, mask=None, *, is_causal, scale, enable_gqa):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril() if is_causal else mask
        return (q @ k.mT * scale + (0 if mask is None else torch.where(mask, 0, -torch.inf))).softmax(-1) @ v

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", like_a_gpu)
    monkeypatch.setattr(_sdpa, "_runs_on_cpu", lambda call: False)
    report = conformance.run("torch", ["extremes/*nan*/float32", "masks/attention/*/float32"], max_size=40)
    assert report.ok


def test_rope_is_right_on_both_sides_of_the_tables_that_it_keeps():
    rope, x = hw.RoPE(device="torch", dtype="float64"), torch.ones(3, 4, dtype=torch.float64)
    for offset in (0, 1, 128, 129, 130, 5, 100_000, 99_999):
        first = rope(x, offset=offset)[:, 0]
        angles = offset + np.arange(3.0)
        assert relative_error(first, np.cos(angles) - np.sin(angles)) < 1e-10


@pytest.mark.parametrize("native", [False, True])
def test_a_bfloat16_model_multiplies_in_bfloat16_both_ways(native, work, tmp_path, monkeypatch):
    monkeypatch.setattr(_matmul, "cpu_has_bfloat16", lambda: native)
    folder = saved("mistral", 2, tmp_path)
    model, expected = (load(folder, device="torch", dtype=dtype) for dtype in ("bfloat16", "float64"))
    calls, linear_backward = [], _matmul.linear_backward

    def counted(grad, weight):
        with work("torch_counts").counter() as counting:
            result = linear_backward(grad, weight)
        calls.append((counting.totals["32-bit matmul flops"], counting.totals["16-bit matmul flops"] > 0, result.dtype))
        return result

    monkeypatch.setattr(_matmul, "linear_backward", counted)
    found = model.explain(PROMPTS[0], target=5).relevance
    assert set(calls) == {(0, True, torch.float32)}
    assert relative_error(found, expected.explain(PROMPTS[0], target=5).relevance) < 0.05


@given(st.sampled_from([1, 4, 96, 97]), st.booleans(), st.booleans(), st.booleans())
def test_each_form_of_a_float32_matmul(rows, has_bias, strided, onednn):
    generator = torch.Generator().manual_seed(rows)
    x, weight, bias = (torch.randn(shape, generator=generator) for shape in ((1, rows, 514), (300, 257), (300,)))
    x, bias = x[..., ::2] if strided else x[..., :257].contiguous(), bias if has_bias else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_matmul, "prefers_onednn", lambda: onednn and torch.backends.mkldnn.is_available())
        y = _matmul.linear(x, weight, bias)
        d_x = _matmul.linear_backward(y, weight)
    assert y.is_contiguous()
    assert relative_error(y, x.double() @ weight.double().T + (bias if has_bias else 0)) < 1e-5
    assert relative_error(d_x, y.double() @ weight.double()) < 1e-5


def test_a_long_bfloat16_sum_is_kept_in_float32():
    grad, weight = torch.ones(5, 4096), torch.ones(4096, 3, dtype=torch.bfloat16)
    assert _matmul.linear_backward(grad, weight).unique().tolist() == [4096]
