"""Linear layers on one input run as one kernel only where nothing could tell."""

import numpy as np
import pytest

import headwise as hw
from headwise.backend import ReferenceBackend
from headwise.ops import Keep, Observer, Pass, Tape
from support import on, perturbed, relative_error


class Counting(ReferenceBackend):
    fused = 0

    def fused_linear(self, x, weights, biases):
        self.fused += len(weights)
        return super().fused_linear(x, weights, biases)


class Blind(Observer):
    sees_projections = False


class Doubled(hw.Linear):
    def wire(self, tape, x):
        y = super().wire(tape, x)
        return tape.apply(None, hw.ops.AddOp(), y, y)


def passes(layer, keep=Keep.MODIFIED_GRADIENT, observers=(), rule="attnlrp", **options):
    tape = Tape(layer.backend, keep, observers)
    x = tape.input(on(layer, np.random.default_rng(0).standard_normal((2, 5, 12))))
    y = tape.run("attention", layer, x, **options)
    return y.data, tape.reverse(Pass.MODIFIED_GRADIENT, [(y, y.data)], [x], hw.LRPConfig(attention=rule)).signals[0]


@pytest.mark.parametrize("rule", ["attnlrp", "cplrp"])
@pytest.mark.parametrize("last", [None, 2])
def test_fused_and_separate_agree(device, rule, last):
    layer = perturbed(hw.MultiHeadAttention(12, 6, num_kv_heads=2, causal=True, seed=0, device=device))
    fused, separate = (passes(layer, observers=[each()], rule=rule, last=last) for each in (Blind, Observer))
    assert max(map(relative_error, fused, separate)) < 1e-5


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, 3),
        ({"observers": [Blind()]}, 3),
        ({"last": 1}, 2),
        ({"observers": [Blind(), Observer()]}, 0),
        ({"keep": Keep.EVERYTHING}, 0),
    ],
)
def test_when_they_are_fused(options, fused):
    passes(layer := hw.MultiHeadAttention(12, 6, causal=True, device=Counting()), **options)
    assert layer.backend.fused == fused


def test_a_layer_of_the_users_own_is_run():
    layer = hw.MultiHeadAttention(12, 6, seed=0, device=Counting())
    layer.v_proj = Doubled(12, 12, seed=0, device=layer.backend)
    assert max(map(relative_error, passes(layer), passes(layer, Keep.EVERYTHING))) == 0
    assert layer.backend.fused == 0
