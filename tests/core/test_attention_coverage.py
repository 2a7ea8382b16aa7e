"""An option of attention reaches only the kernels that declare it."""

import numpy as np
import pytest

import headwise as hw
from headwise.backend import ReferenceBackend, covered_options
from headwise_numpy._backend import NumpyBackend
from headwise_torch._backend import TorchBackend
from support import relative_error

KERNELS = ("attention", "attention_weights", "attention_backward", "attention_value_backward", "attention_relevance")


def test_what_our_own_kernels_cover():
    assert len(covered_options(ReferenceBackend())) == 5
    assert covered_options(NumpyBackend()) == {"softcap", "sinks", "two_sided", "relative_bias"}
    assert covered_options(TorchBackend()) == {"two_sided"}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("base", [ReferenceBackend, NumpyBackend, TorchBackend])
def test_a_subclass_or_a_patch_inherits_no_declaration(base, kernel, rng):
    def fails(*_):
        raise AssertionError("it was handed an option")

    older = type("Older", (base,), {kernel: fails})
    newer, patched = type("Newer", (older,), {"attention_options": ("two_sided",)}), base()
    setattr(patched, kernel, fails)
    x = rng.normal(size=(1, 5, 8))

    def passes(backend):
        layer = hw.MultiHeadAttention(8, 2, window=(1, 1), seed=0, device=backend, dtype="float64")
        y = layer(hw.asarray(x, device=backend))
        relevance = (layer.propagate_relevance(y, hw.LRPConfig(attention=rule)) for rule in ("attnlrp", "cplrp"))
        return y, layer.last_attention_weights(), layer.backward(y), *relevance

    for backend in (older(), newer(), patched):
        assert np.max([*map(relative_error, passes(backend), passes("reference"))]) < 1e-9
