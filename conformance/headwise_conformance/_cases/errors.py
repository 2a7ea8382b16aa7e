"""Bad calls are refused by name, and change nothing. The checks are core's, but they rest on what a backend says."""

from typing import Any

import numpy as np

import headwise as hw
from headwise.backend import Array
from headwise_conformance._case import case
from headwise_conformance._trial import Trial

_ONCE = ("float32",)


def _layer(trial: Trial, **options: Any) -> tuple[hw.MultiHeadAttention, Array]:
    return hw.MultiHeadAttention(8, 2, seed=0, **options, **trial.place), trial.put(trial.normal(2, 3, 8))


@case("errors/device/foreign_inputs", _ONCE)
def _(trial: Trial) -> None:
    class OtherArray:
        shape, dtype, ndim, device = (2, 3, 8), np.dtype("float32"), 3, "cpu"

    module, x = _layer(trial)
    host = np.zeros((2, 3, 8), np.float32)
    for foreign in (host.tolist(), 1.0, None, OtherArray(), *([] if isinstance(x, np.ndarray) else [host])):
        with trial.raises(hw.DeviceError, f"an input of type {type(foreign).__name__}", trial.backend.name):
            module(foreign)


@case("errors/dtype/other_dtypes")
def _(trial: Trial) -> None:
    module, x = _layer(trial)
    module(x)
    for dtype in (*trial.backend.dtypes, "int64", "bool"):
        if dtype != trial.dtype:
            other = trial.put(np.ones((2, 3, 8)), dtype)
            with trial.raises(hw.DTypeError, f"an input in {dtype}", dtype):
                module(other)
            with trial.raises(hw.DTypeError, f"a gradient in {dtype}", dtype):
                module.backward(other)
    with trial.raises(hw.DTypeError, "a padding mask of floats", "padding_mask"):
        module(x, padding_mask=trial.put(np.ones((2, 3))))
    with trial.raises(hw.DTypeError, "a mask of floats", "mask"):
        module(x, mask=trial.put(np.ones((3, 3))))
    with trial.raises(hw.ConfigError, "a dtype that is not declared", "int8"):
        hw.Linear(2, 2, device=trial.backend, dtype="int8")


@case("errors/shape/attention", _ONCE)
def _(trial: Trial) -> None:
    fitting = {"q": (2, 6, 4, 8), "k": (2, 2, 5, 8), "v": (2, 2, 5, 8)}
    misfits: dict[str, dict[str, tuple[int, ...]]] = {
        "5 keys with 3 values": {"v": (2, 2, 3, 8)},
        "keys of another width": {"k": (2, 2, 5, 4)},
        "keys of another batch size": {"k": (1, 2, 5, 8), "v": (1, 2, 5, 8)},
        "6 query heads on 4 key heads": {"k": (2, 4, 5, 8), "v": (2, 4, 5, 8)},
        "a query with 3 axes": {"q": (6, 4, 8)},
        "no keys": {"k": (2, 2, 0, 8), "v": (2, 2, 0, 8)},
        "a bias that does not broadcast": {"bias": (5, 4)},
        "a mask that does not broadcast": {"mask": (3, 4, 5)},
    }
    for what, shapes in misfits.items():
        arrays = {n: trial.put(np.ones(s, bool if n == "mask" else float)) for n, s in (fitting | shapes).items()}
        with trial.raises(hw.ShapeError, what):
            hw.functional.attention(**arrays, device=trial.backend)


@case("errors/shape/modules", _ONCE)
def _(trial: Trial) -> None:
    module, x = _layer(trial)
    for shape in ((2, 3, 7), (3, 8), (1, 2, 3, 8), (2, 0, 8)):
        with trial.raises(hw.ShapeError, f"an input of shape {shape}", str(shape)):
            module(trial.put(np.zeros(shape)))
    with trial.raises(hw.ShapeError, "a padding mask of another shape", "padding_mask"):
        module(x, padding_mask=trial.put(np.ones((2, 4), bool)))
    with trial.raises(hw.ShapeError, "RoPE on an odd width", "RoPE"):
        hw.RoPE(**trial.place)(trial.put(np.ones((2, 3))))
    with trial.raises(hw.ShapeError, "a position past the last", "max_positions"):
        hw.RoPE(max_positions=4, **trial.place)(x, offset=2)


@case("errors/state/no_forward_pass", _ONCE)
def _(trial: Trial) -> None:
    module, x = _layer(trial)
    for when in ("before a forward pass", "after inference()"):
        for reverse in (module.backward, module.propagate_relevance):
            with trial.raises(hw.StateError, f"{reverse.__name__} {when}"):
                reverse(x)
        with hw.inference():
            module(x)


@case("errors/state/refused_calls_change_nothing", _ONCE)
def _(trial: Trial) -> None:
    module, x = _layer(trial)
    state, short = module.state_dict(), trial.put(np.ones((2, 2, 8)))
    module(x)
    expected = trial.get(module.backward(x))
    gradients = {name: trial.get(parameter.grad) for name, parameter in module.named_parameters()}
    for reverse in (module.backward, module.propagate_relevance):
        with trial.raises(hw.ShapeError, f"{reverse.__name__} with another shape", "(2, 2, 8)"):
            reverse(short)
    with trial.raises(hw.ShapeError, "an input of another width"):
        module(trial.put(np.ones((2, 3, 7))))
    with trial.raises(hw.ShapeError, "a state with one wrong shape", "out_proj.bias"):
        module.load_state_dict({name: host + 1 for name, host in state.items()} | {"out_proj.bias": np.ones(3)})
    for name, parameter in module.named_parameters():
        trial.equal(name, parameter.data, state[name])
        trial.equal(f"gradient of {name}", parameter.grad, gradients[name])
    trial.close("gradient of x", module.backward(x), expected, "backward")


@case("errors/rule/unsupported", _ONCE)
def _(trial: Trial) -> None:
    class NoRule(hw.Linear):
        def forward(self, x: Array) -> Array:
            return x

    module, x = _layer(trial)
    module(x)
    with trial.raises(hw.UnsupportedRuleError, "the gamma rule on attention", "gamma"):
        module.propagate_relevance(x, hw.LRPConfig(rule="gamma"))
    module.v_proj = NoRule(8, 8, **trial.place)
    module(x)
    with trial.raises(hw.UnsupportedRuleError, "a projection that has no rule", "NoRule"):
        module.propagate_relevance(x)
