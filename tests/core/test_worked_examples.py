"""Check values from outside the project."""

import numpy as np
import pytest

import headwise as hw
from support import figures, on

ATTENTION, ROPE = figures("worked_examples")["attention"], figures("worked_examples")["rope"]


def example_module(device, **options):
    module = hw.MultiHeadAttention(4, 2, device=device, dtype="float64", **options)
    module.load_state_dict(module.state_dict() | ATTENTION["state_dict"])
    return module


def assert_matches(found, expected):
    np.testing.assert_allclose(hw.to_numpy(found), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("use_rope", "key"), [(True, "y_rope"), (False, "y_no_rope")])
def test_output(device, use_rope, key):
    module = example_module(device, use_rope=use_rope)
    assert_matches(module(on(module, ATTENTION["x"])), ATTENTION[key])


@pytest.mark.parametrize(("use_rope", "key"), [(True, "y000_rope_qk_norm"), (False, "y000_qk_norm_only")])
def test_output_with_qk_norm(device, use_rope, key):
    module = example_module(device, use_rope=use_rope, use_qk_norm=True)
    assert_matches(module(on(module, ATTENTION["x"]))[0, 0, 0], ATTENTION[key])


def test_relevance(device):
    module = example_module(device)
    module(on(module, ATTENTION["x"]))
    assert_matches(module.propagate_relevance(on(module, ATTENTION["relevance_out"])), ATTENTION["relevance_in_rope"])


def test_rope(device):
    rope = hw.RoPE(device=device, dtype="float64")
    assert_matches(rope(on(rope, [ROPE["x"]]), offset=1)[0], ROPE["y"])
    assert_matches(rope.backward(on(rope, np.ones((1, 4))))[0], ROPE["grad_x_for_ones"])
