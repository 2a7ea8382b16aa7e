"""Which of torch's kernels run."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile

import headwise as hw
from support import relative_error

FLASH = "aten::_scaled_dot_product_flash_attention_for_cpu"


def both_ways(q, k, v, **options):
    with profile() as trace:
        out, pull = hw.functional.vjp(hw.functional.attention, q, k, v, **options)
        pull.backward(out)
    return {event.name for event in trace.events()}


@pytest.mark.parametrize(
    ("key_count", "value_width", "options"),
    [
        (9, 4, {}),
        (9, 4, {"causal": True}),
        (12, 4, {"causal": True}),
        (9, 7, {"causal": True, "window": 3}),
        (9, 1, {"mask": torch.ones(6, 9, 9, dtype=torch.bool)}),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_is_fused_both_ways(key_count, value_width, options, dtype):
    q, k = torch.ones(1, 6, 4, 9, dtype=dtype).mT, torch.ones(1, 2, key_count, 8, dtype=dtype)[..., ::2]
    names = both_ways(q, k, torch.ones(1, 2, key_count, value_width, dtype=dtype), **options)
    assert {FLASH, f"{FLASH}_backward"} <= names
    assert "aten::_scaled_dot_product_attention_math" not in names


def test_without_a_fused_kernel_the_tiled_code_runs():
    q = torch.ones(1, 2, 9, 4)
    with sdpa_kernel(SDPBackend.MATH):
        assert not any("scaled_dot_product" in name for name in both_ways(q, q, q))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("window", [None, 3])
def test_torchs_modes_change_nothing(mode, window, rng):
    layer, x = (
        hw.MultiHeadAttention(8, 2, causal=True, window=window, seed=0, device="torch"),
        rng.normal(size=(1, 5, 8)),
    )

    def passes():
        y = layer(torch.tensor(x, dtype=torch.float32))
        return y, layer.backward(y), layer.propagate_relevance(y)

    expected = passes()
    with mode():
        assert all(relative_error(a, b) == 0 for a, b in zip(passes(), expected, strict=True))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("bfloat16", 3e-2)])
def test_half_precision(dtype, tolerance, rng):
    layer, x = (
        hw.MultiHeadAttention(32, 2, causal=True, seed=0, device="torch", dtype=dtype),
        rng.normal(size=(1, 200, 32)),
    )
    results = []
    for name in (dtype, "float64"):
        native = hw.asarray(x, device="torch", dtype=name)
        y = layer.to(dtype=name)(native)
        relevance = layer.propagate_relevance(y * native, hw.LRPConfig(bias_in_denominator=True))
        results.append((y, layer.backward(native), relevance))
    assert [str(a.dtype) for a in results[0]] == [f"torch.{dtype}", f"torch.{dtype}", "torch.float32"]
    assert np.max([relative_error(a, b) for a, b in zip(*results, strict=True)]) < tolerance


def test_a_cache_outlives_inference_mode():
    layer, x = hw.MultiHeadAttention(8, 2, causal=True, seed=0, device="torch"), torch.linspace(-1, 1, 32).view(1, 4, 8)
    cache = layer.new_cache()
    with torch.inference_mode():
        layer(x[:, :3], cache=cache)
    assert relative_error(layer(x[:, 3:], cache=cache), layer(x)[:, 3:]) < 1e-6
