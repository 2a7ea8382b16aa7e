import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise.ops import AddOp
from support import relative_error

WIDE = {"dtype": "float64"}


class Residual(hw.Module):
    def __init__(self, inner):
        super().__init__(**WIDE)
        self.inner = inner

    def wire(self, tape, x, **options):
        return tape.apply("output", AddOp(), x, tape.run("inner", self.inner, x, **options))


def stack():
    return hw.Sequential(
        hw.Linear(4, 8, seed=0, **WIDE),
        Residual(hw.MultiHeadAttention(8, 2, causal=True, window=3, seed=1, **WIDE)),
        hw.Sequential(hw.RMSNorm(8, **WIDE), hw.MLA(8, 4, 2, causal=True, seed=2, **WIDE)),
        Residual(hw.Linear(8, 8, seed=3, **WIDE)),
        hw.GatedDeltaNet(8, 4, 4, seed=4, **WIDE),
    )


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 100))
def test_any_split_equals_one_pass(sizes, seed):
    model, x = stack(), np.random.default_rng(seed).normal(size=(2, sum(sizes), 4))
    cache = model.new_cache()
    pieces = [model(piece, cache=cache) for piece in np.split(x, np.cumsum(sizes)[:-1], axis=1)]
    assert relative_error(np.concatenate(pieces, axis=1), model(x)) < 1e-12
    assert cache.offset == sum(sizes)
    assert cache.nbytes > 0


def test_a_copy_and_a_selection_go_on_by_themselves(rng):
    model, x = stack(), rng.normal(size=(2, 5, 4))
    cache = model.new_cache()
    model(x[:, :4], cache=cache)
    swapped = cache.copy().select([1, 0])
    assert relative_error(model(x[::-1, 4:], cache=swapped)[::-1], model(x)[:, 4:]) < 1e-12
    assert (cache.offset, swapped.offset) == (4, 5)


def test_what_cannot_be_cached_is_refused_by_name(rng):
    causal = hw.MultiHeadAttention(8, 2, causal=True, **WIDE)
    with pytest.raises(hw.ConfigError, match=r"MultiHeadAttention \(at 1\): a cache needs causal"):
        hw.Sequential(causal, hw.MultiHeadAttention(8, 2, **WIDE)).new_cache()
    with pytest.raises(hw.ConfigError, match="needs no cache"):
        hw.Sequential(hw.Linear(2, 2)).new_cache()
    model = hw.Sequential(causal, hw.RoPE(**WIDE))
    cache = model.new_cache()
    with pytest.raises(hw.ConfigError, match=r"RoPE \(at 1\) depends on a token's place"):
        model(rng.normal(size=(1, 2, 8)), cache=cache)
    assert cache.offset == 0
    with pytest.raises(hw.ConfigError, match="a Sequential like this one"):
        stack()(rng.normal(size=(1, 2, 4)), cache=cache)
