"""The example backend, and through it the promise that the contract suits immutable arrays."""

import array_api_strict
import numpy as np
import pytest

import headwise as hw
from support import on, perturbed, relative_error


@pytest.fixture
def frozen(monkeypatch):
    """Arrays behave as JAX's do: assignment raises, and `+=` makes a new array."""
    kind = type(array_api_strict.asarray(0))

    def refuse(*_):
        raise TypeError("arrays are immutable")

    monkeypatch.setattr(kind, "__setitem__", refuse)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "mod", "matmul", "and", "or", "xor"):
        monkeypatch.setattr(kind, f"__i{name}__", getattr(kind, f"__{name}__"))


def test_arrays_make_the_round_trip_and_keep_to_their_device(rng):
    host = rng.normal(size=(3, 4))[::-1, ::2]
    array = hw.asarray(host, device="example")
    assert np.array_equal(hw.to_numpy(array), host)
    assert hw.get_backend("example").owns(array)
    assert not hw.get_backend("example").owns(array_api_strict.asarray(host))
    with pytest.raises(hw.BackendUnavailableError, match="nothing after a colon"):
        hw.get_backend("example:1")


@pytest.mark.usefixtures("frozen")
def test_every_built_in_module_runs_every_pass_on_arrays_that_refuse_assignment():
    result = hw.diff("reference:float64", "example:float64")
    assert result.ok, (result, result.failures)
    assert len({stage.pass_name for stage in result.stages}) == 6


@pytest.mark.usefixtures("frozen")
def test_those_arrays_do_stop_a_backend_that_claims_to_be_mutable():
    class Mutable(type(hw.get_backend("example"))):
        mutable = True

    result = hw.diff("reference", Mutable(), cases=["grouped"])
    assert len(result.failures) == 1
    assert "decode pass" in result.failures[0]
    assert "arrays are immutable" in result.failures[0]


@pytest.mark.usefixtures("frozen")
@pytest.mark.parametrize(
    "make",
    [
        lambda **place: hw.MultiHeadAttention(12, 3, causal=True, window=3, **place),
        lambda **place: hw.MLA(12, 5, 3, causal=True, rope_dim=4, **place),
        lambda **place: hw.GatedDeltaNet(12, 4, 4, conv_size=3, **place),
    ],
)
def test_caches_branch_and_gradients_add_up_on_arrays_that_refuse_assignment(make, rng):
    x, found = rng.normal(size=(2, 8, 12)), {}
    for device in ("reference", "example"):
        layer = perturbed(make(seed=0, device=device, dtype="float64"))
        for _ in range(2):
            layer.backward(layer(on(layer, x)))
        cache = layer.new_cache()
        layer(on(layer, x[:, :5]), cache=cache)
        branch = cache.copy().select([1, 1, 0])
        outputs = [layer(on(layer, x[[1, 1, 0], 5:]), cache=branch), layer(on(layer, x[:, 5:]), cache=cache)]
        found[device] = [*outputs, layer.q_proj.weight.grad]
    assert all(relative_error(*pair) < 1e-12 for pair in zip(found["example"], found["reference"], strict=True))
