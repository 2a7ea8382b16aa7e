"""Checks of arguments. Each names the argument, what came and what was expected."""

import math
import secrets
from collections.abc import Collection, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import TypeAlias

import numpy as np

from headwise._errors import ConfigError, DeviceError, DTypeError, ShapeError
from headwise.backend import Array, Backend, Visibility

Window: TypeAlias = int | tuple[int | None, int | None] | None


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        expected = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise ConfigError(f"{name} must be {expected}, got {value!r}")
    return int(value)


def finite_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ConfigError(f"{name} must be a finite number, got {value!r}")
    return float(value)


def positive_number(name: str, value: object) -> float:
    number = finite_number(name, value)
    if number <= 0:
        raise ConfigError(f"{name} must be positive, got {value!r}")
    return number


def check_bools(**options: object) -> None:
    """Each must be true, false or None. Left to `bool`, the text "false" would switch an option on."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, Integral | np.bool_) and value in (0, 1)):
            raise ConfigError(f"{name} must be True or False, got {value!r}")


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ConfigError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def divides(name: str, value: int, whole_name: str, whole: int) -> int:
    """Return `whole / value`, which must be a whole number."""
    if whole % value:
        raise ConfigError(f"{whole_name} ({whole}) must be divisible by {name} ({value})")
    return whole // value


def attention_window(window: object, causal: bool) -> Window:
    """A count of keys up to the query's own, or a pair: the counts to its left and right, where None is no limit."""
    if window is None:
        return None
    if isinstance(window, tuple | list):
        if len(window) != 2:
            raise ConfigError(f"window must be a count or a pair (left, right), got {window!r}")
        left, right = (None if side is None else whole_number("each side of window", side, 0) for side in window)
        return left, right
    if not causal:
        raise ConfigError(f"window={window!r} needs causal=True; a two-sided window is a pair (left, right)")
    return whole_number("window", window)


def window_band(window: Window, causal: bool) -> Visibility:
    """What `causal` and a checked window show, in the oldest terms that can say it, which most kernels cover."""
    if not isinstance(window, tuple):
        return Visibility(bool(causal), window)
    left, right = window
    causal = bool(causal) or right == 0
    return Visibility(causal, None if left is None else left + 1, ahead=None if causal else right)


def dropout_rate(rate: object) -> float:
    number = finite_number("dropout", rate)
    if not 0 <= number < 1:
        raise ConfigError(f"dropout must be at least 0 and below 1, got {rate!r}")
    return number


def dropout_seed(seed: object, backend: Backend) -> int:
    """`seed`, or for None one from the library's own generator, or else a fresh one."""
    if seed is None:
        drawn = backend.draw_seed()
        return secrets.randbits(64) if drawn is None else drawn % (1 << 64)
    if (number := whole_number("seed", seed, 0)) >> 64:
        raise ConfigError(f"seed must be below 2^64, got {seed!r}")
    return number


def dtype_name(dtype: object) -> str:
    """From a name, or a NumPy or torch dtype."""
    if isinstance(dtype, np.dtype):
        return dtype.name  # without the byte order
    return str(getattr(dtype, "__name__", dtype)).strip().lower().rpartition(".")[2]


def float_dtype(dtype: object, backend: Backend) -> str:
    """The name of a float dtype that `backend` declares."""
    name = dtype_name(dtype)
    if name not in backend.dtypes:
        raise ConfigError(f"dtype must be one of {', '.join(backend.dtypes)} on device {backend.name!r}, got {dtype!r}")
    return name


def native_array(name: str, array: object, backend: Backend, *dtypes: str) -> Array:
    """Return `array`, which must be on `backend` and have one of `dtypes`."""
    if not backend.owns(array):
        kind = type(array)
        place = f" on {array.device}" if hasattr(array, "device") else ""
        raise DeviceError(
            f"{name} must be an array on device {backend.name!r}, got a {kind.__module__}.{kind.__name__}{place}; "
            f"convert it with hw.asarray({name}, device={backend.name!r})"
        )
    found = backend.dtype_name(array)
    if found not in dtypes:
        raise DTypeError(f"{name} must have dtype {' or '.join(dict.fromkeys(dtypes))}, got {found}")
    return backend.detach(array)


def boolean_array(name: str, array: object, backend: Backend) -> Array:
    """Like `native_array`, but a mask may also come as lists or a NumPy array."""
    if isinstance(array, list | tuple | np.ndarray):
        try:
            host = np.asarray(array)
        except ValueError as error:
            raise ShapeError(f"{name} must be rectangular: {error}") from None
        if host.dtype != np.bool_:
            raise DTypeError(f"{name} must have dtype bool, got {host.dtype}")
        return backend.from_numpy(host)
    return native_array(name, array, backend, "bool")


def score_mask(mask: object, backend: Backend, scores: Sequence[int]) -> Array:
    """A caller's `mask` as a 4-D array that broadcasts to `scores`. Axes that only repeat are cut to size 1."""
    native = boolean_array("mask", mask, backend)
    shape = broadcasts_to("mask", native.shape, scores)
    steps = getattr(native, "strides", None) or getattr(native, "stride", tuple)()
    distinct = native[(*(slice(None) if step else slice(0, 1) for step in steps), ...)]
    return backend.xp.reshape(distinct, (*shape[: len(shape) - native.ndim], *distinct.shape))


@lru_cache(1024)  # a decoding step asks the same few questions hundreds of times
def has_shape(name: str, found: tuple[int, ...], *expected: int | str) -> None:
    """In `expected`, a name stands for any positive size, and a leading "..." for any number of axes."""
    open_ended = expected[:1] == ("...",)
    sizes = expected[1:] if open_ended else expected
    rank_fits = len(found) >= len(sizes) if open_ended else len(found) == len(sizes)
    if not rank_fits or any(isinstance(e, int) and e != f for e, f in zip(sizes[::-1], found[::-1], strict=False)):
        raise ShapeError(f"{name} must have shape ({', '.join(map(str, expected))}), got {tuple(found)}")
    if 0 in found:
        raise ShapeError(f"{name} must not be empty, got shape {tuple(found)}")


def broadcasts_to(name: str, found: Sequence[int], target: Sequence[int]) -> tuple[int, ...]:
    """Return `found` with leading ones up to the rank of `target`, to which it must broadcast."""
    padded = (1,) * (len(target) - len(found)) + tuple(found)
    if len(padded) != len(target) or any(size not in (1, full) for size, full in zip(padded, target, strict=True)):
        raise ShapeError(f"{name} must broadcast to the scores' shape {tuple(target)}, got {tuple(found)}")
    return padded
