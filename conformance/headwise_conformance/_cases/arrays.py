"""A backend's array methods, and moving weights on and off it."""

import math
import tempfile
from pathlib import Path

import numpy as np

import headwise as hw
from headwise_conformance._case import FULL_PRECISION, case
from headwise_conformance._trial import Trial


@case("shapes/arrays/round_trip")
def _(trial: Trial) -> None:
    backend, host = trial.backend, trial.normal(3, 4, 5)
    frozen = host.copy()
    frozen.flags.writeable = False
    views = {
        "packed": host,
        "read-only": frozen,
        "reversed": host[::-1, :, ::-2],
        "transposed": host.T,
        "broadcast": np.broadcast_to(host[:1], host.shape),
        "large transposed": trial.many(1025, 1024).T,
        "large stepped": trial.many(1025, 2048)[:, ::2],
        "special": np.array([np.nan, np.inf, -np.inf, 0.0]),
    }
    for label, view in views.items():
        native = backend.from_numpy(view, trial.dtype)
        trial.has(f"the {label} array", native, view.shape, trial.dtype)
        back, dtype = backend.to_numpy(native), "float32" if trial.dtype == "bfloat16" else trial.dtype
        trial.require(isinstance(back, np.ndarray), f"to_numpy must give a NumPy array, got a {type(back).__name__}")
        trial.require(back.dtype == dtype, f"to_numpy must give {dtype}, got {back.dtype}")
        trial.equal(f"the {label} array", back, view)


@case("shapes/arrays/masks_and_indices", ["float32"])
def _(trial: Trial) -> None:
    backend = trial.backend
    for host in (np.array([[True, False, True]]), np.array([[0, -3, 2**40 + 1]], np.int64)):
        native = backend.from_numpy(host)
        trial.has(f"an array of {host.dtype}", native, host.shape, host.dtype.name)
        trial.equal(f"an array of {host.dtype}", native, host)
    trial.has("arange", backend.arange(2, 5), (3,), "int64")
    trial.equal("arange", backend.arange(2, 5), [2, 3, 4])


@case("shapes/arrays/helpers")
def _(trial: Trial) -> None:
    backend, host = trial.backend, trial.normal(2, 3, 4)
    native = trial.put(host)
    trial.has("zeros", backend.zeros((2, 3), native.dtype), (2, 3), trial.dtype)
    trial.equal("zeros", backend.zeros((2, 3), native.dtype), 0)
    trial.has("widen", backend.widen(native), host.shape, trial.wide)
    trial.has("stabilize", backend.stabilize(native, 1e-6), host.shape, trial.wide)
    for name, result in (("copy", backend.copy(native)), ("detach", backend.detach(native))):
        trial.has(name, result, host.shape, trial.dtype)
        trial.equal(name, result, host)
    for shape, axes in (((4,), (0, 1)), ((3, 1), (0, 2)), ((2, 1, 4), (1,)), ((2, 3, 4), ())):
        total = backend.sum_to(native, shape)
        trial.has(f"sum_to {shape}", total, shape, trial.dtype)
        trial.close(f"sum_to {shape}", total, host.sum(axis=axes).reshape(shape))


@case("forward/arrays/erf", FULL_PRECISION)
def _(trial: Trial) -> None:
    x = trial.normal(4, 9, scale=2)
    found = trial.backend.erf(trial.put(x))
    trial.has("erf", found, x.shape, trial.dtype)
    trial.close("erf", found, [[math.erf(each) for each in row] for row in x])


@case("cache/arrays/write_rows")
def _(trial: Trial) -> None:
    backend, host = trial.backend, trial.normal(2, 3, 7, 4)
    original = trial.put(host)
    for start, count in ((0, 2), (3, 1), (4, 3), (0, 7)):
        rows, expected = trial.normal(2, 3, count, 4), host.copy()
        expected[:, :, start : start + count] = rows
        written = backend.write_rows(backend.copy(original), start, trial.put(rows))
        trial.equal(f"the buffer with {count} rows written at {start}", written, expected)
        trial.equal("the array of which the buffer was a copy", original, host)


@case("determinism/arrays/same_seed_same_weights")
def _(trial: Trial) -> None:
    found, expected = (hw.MultiHeadAttention(8, 2, seed=7, **side.place) for side in (trial, trial.reference))
    trial.all_close("the parameter", found.state_dict(), expected.state_dict(), "forward")


@case("shapes/arrays/save_load_and_move")
def _(trial: Trial) -> None:
    module = hw.MultiHeadAttention(8, 2, seed=7, **trial.place)
    state, x = module.state_dict(), trial.normal(1, 3, 8)
    with tempfile.TemporaryDirectory() as folder:
        module.save(Path(folder) / "module.safetensors")
        loaded = hw.load_module(Path(folder) / "module.safetensors", device=trial.backend)
    expected = module.to(**trial.reference.place)(x)
    for label, each in (("loaded", loaded), ("moved", module.to(**trial.place))):
        for name, parameter in each.named_parameters():
            trial.has(f"the {label} {name}", parameter.data, state[name].shape, trial.dtype)
            trial.equal(f"the {label} {name}", parameter.data, state[name])
        trial.close(f"the {label} module's output", each(trial.put(x)), expected)
