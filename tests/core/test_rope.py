import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from support import on

YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 4096}
DYNAMIC = {"rope_type": "dynamic", "factor": 3.0, "original_max_position_embeddings": 6}
LONG = DYNAMIC | {"rope_type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3], "long_factor": [1.5, 2, 4, 8]}


@pytest.mark.parametrize(
    ("layout", "expected"), [("half", [0.5403, 0, 0.8415, 0]), ("interleaved", [0.5403, 0.8415, 0, 0])]
)
def test_layouts(device, layout, expected):
    rope = hw.RoPE(layout=layout, rotary_dim=4, device=device)
    np.testing.assert_allclose(hw.to_numpy(rope(on(rope, [[1, 0, 0, 0, 7]]), offset=1))[0], [*expected, 7], atol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float16", 1e-3), ("bfloat16", 4e-3)])
def test_far_positions_are_exact_in_every_dtype(dtype, tolerance):
    rope, positions = (
        hw.RoPE(layout="half", device="torch", dtype=dtype),
        np.array([256, 257, 2048, 2049, 4095, 131071]),
    )
    angles = positions[:, None] / 10000 ** (np.arange(32) / 32)
    found = rope(on(rope, np.tile(np.repeat([1, 0], 32), (6, 1))), positions=positions)
    np.testing.assert_allclose(hw.to_numpy(found), np.hstack([np.cos(angles), np.sin(angles)]), atol=tolerance)


def test_llama3_and_linear_scaling():
    bands = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
    plain = hw.RoPE(5e5).frequencies(8)
    llama3 = hw.RoPE(5e5, scaling={"rope_type": "llama3", "factor": 8, **bands}).frequencies(8)
    np.testing.assert_allclose(plain / llama3, [1, 1, 2.6945, 8], atol=1e-4)
    np.testing.assert_allclose(plain / hw.RoPE(5e5, scaling={"type": "linear", "factor": 3}).frequencies(8), 3)


@pytest.mark.parametrize(
    ("keys", "expected"), [({"mscale": 1, "mscale_all_dim": 1}, 1), ({"attention_factor": 1}, 1), ({}, 1.2773)]
)
def test_yarn_multiplier(keys, expected):
    assert hw.RoPE(scaling=YARN | keys)(np.float32([[1, 0, 0, 0]]))[0, 0] == pytest.approx(expected, abs=1e-4)


@given(shift=st.integers(0, 10**6), layout=st.sampled_from(["half", "interleaved"]))
def test_scores_depend_on_distance_alone(shift, layout):
    rope, x = hw.RoPE(layout=layout, dtype="float64"), np.random.default_rng(0).normal(size=(5, 8))
    near, far = rope(x), rope(x, offset=shift)
    np.testing.assert_allclose(far @ far.T, near @ near.T, atol=1e-8)


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"type": "spiral", "factor": 2}, "'spiral'"),
        ({"type": "dynamic", "factor": 2}, "original_max_position_embeddings"),
        (LONG | {"factor": None}, "attention_factor, or factor"),
        (LONG | {"long_factor": 2}, "long_factor must be a list"),
        (LONG | {"short_factor": [1, 0, 1, 1]}, "each short_factor must be positive"),
        ({"factor": 2}, "rope_type"),
        ({"type": "llama3", "factor": 2}, "low_freq_factor"),
        (YARN | {"rope_type": "linear"}, "two types"),
        (YARN | {"extrapolation_factor": 2}, "extrapolation_factor"),
        (YARN | {"factor": 0}, "factor"),
    ],
)
def test_bad_scaling_is_named(scaling, message):
    with pytest.raises(hw.ConfigError, match=message):
        hw.RoPE(scaling=scaling)


def test_an_offset_does_not_wrap_narrow_positions():
    rope, x = hw.RoPE(), np.ones((1, 4), np.float32)
    assert np.array_equal(rope(x, offset=100, positions=np.uint8([200])), rope(x, offset=300))


def test_a_changed_theta_counts_at_the_same_positions():
    rope, x = hw.RoPE(), np.ones((3, 4), np.float32)
    rope(x)
    rope.theta = 2.0
    assert np.array_equal(rope(x), hw.RoPE(2.0)(x))


@pytest.mark.parametrize("scaling", [DYNAMIC, LONG, LONG | {"attention_factor": 1.2}])
@pytest.mark.parametrize("length", [6, 7, 40])
def test_scalings_that_follow_the_length_are_those_of_transformers(scaling, length, rng):
    import torch
    from transformers.models.llama import modeling_llama as llama

    theirs = {key: value for key, value in scaling.items() if scaling is not DYNAMIC or "original" not in key}
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "max_position_embeddings": 6 if scaling is DYNAMIC else 18}
    config = llama.LlamaConfig(**sizes, rope_parameters=theirs | {"rope_theta": 50.0})
    x = torch.from_numpy(rng.normal(size=(1, 1, length, 8))).float()
    expected, _ = llama.apply_rotary_pos_emb(x, x, *llama.LlamaRotaryEmbedding(config)(x, torch.arange(length)[None]))
    np.testing.assert_allclose(hw.RoPE(50.0, layout="half", scaling=scaling)(x.numpy()), expected, atol=2e-5)


@pytest.mark.parametrize("scaling", [DYNAMIC, LONG])
def test_each_row_follows_its_own_length_and_a_cache_stops_where_it_would_be_wrong(scaling, rng):
    x, real = rng.normal(size=(2, 9, 8)).astype(np.float32), np.arange(9) >= np.array([[0], [4]])
    rope = hw.RoPE(scaling=scaling)
    for kind, sizes, options in ((hw.MultiHeadAttention, (8, 1), {}), (hw.MLA, (8, 4, 1), {"rope_dim": 8})):
        layer = kind(*sizes, causal=True, rope=rope, seed=0, **options)
        padded = layer(x, padding_mask=real)
        np.testing.assert_allclose(padded[0], layer(x[:1])[0], atol=1e-5)
        np.testing.assert_allclose(padded[1, 4:], layer(x[1:, 4:])[0], atol=1e-5)
        short, long = layer.new_cache(), layer.new_cache()
        layer(x[:, :5], cache=short)
        np.testing.assert_allclose(layer(x[:, 5:6], cache=short), layer(x[:, :6])[:, 5:], atol=1e-5)
        with pytest.raises(hw.StateError, match=f"{scaling['rope_type']} RoPE scaling changes .* past 6 tokens"):
            layer(x[:, 6:7], cache=short)
        assert short.offset == 6
        np.testing.assert_allclose(layer(x[:, :8], cache=long), layer(x[:, :8]), atol=1e-5)
        if scaling is LONG:
            np.testing.assert_allclose(layer(x[:, 8:], cache=long), layer(x)[:, 8:], atol=1e-5)
        else:
            with pytest.raises(hw.StateError, match="dynamic"):
                layer(x[:, 8:], cache=long)


def test_longrope_needs_a_factor_for_each_pair():
    with pytest.raises(hw.ConfigError, match="short_factor must have a number for each of RoPE's 2 pairs, got 4"):
        hw.MultiHeadAttention(8, 2, rope=hw.RoPE(scaling=LONG))
