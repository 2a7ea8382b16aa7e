import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from support import on

YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 4096}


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
        ({"type": "dynamic", "factor": 2}, "'dynamic'"),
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
