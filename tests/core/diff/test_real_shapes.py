"""Faults that only the sizes of real models bring out."""

from dataclasses import replace

import pytest

import headwise as hw
from headwise.backend import ReferenceBackend


def without(call, lost):
    if lost == "bias":
        return replace(call, bias=None)
    return replace(call, visibility=replace(call.visibility, **{lost: None}))


@pytest.mark.parametrize(
    ("width", "lost", "case"),
    [
        (64, "window", "wide_window"),
        (128, "mask", "wide_masked"),
        (96, "key_mask", "wide_masked"),
        (128, "bias", "wide_bias"),
    ],
)
def test_a_fast_path_for_one_width_that_drops_an_option(width, lost, case):
    class Hasty(ReferenceBackend):
        def attention(self, call, keep):
            return super().attention(without(call, lost) if call.q.shape[3] == width else call, keep)

    assert hw.diff("reference", Hasty(), cases=case, passes="forward").culprit.stage == f"width_{width}.context"


def test_a_head_index_of_four_bits():
    class Wraps(ReferenceBackend):
        def attention(self, call, keep):
            return super().attention(replace(call, k=call.k[:, [h % 16 for h in range(call.k.shape[1])]]), keep)

    assert hw.diff("reference", Wraps(), cases="many_heads", passes="forward").culprit.stage == "context"


def test_a_norms_backward_that_stops_at_2048_channels():
    class Short(ReferenceBackend):
        def norm_backward(self, *arguments):
            grad = super().norm_backward(*arguments)
            grad[..., 2048:] = 0
            return grad

    culprit = hw.diff("reference", Short(), cases="wide_norm", passes="backward").culprit
    assert (culprit.pass_name, culprit.stage) == ("backward", "rms_norm")
