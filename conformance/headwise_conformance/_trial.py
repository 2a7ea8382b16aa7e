"""What a case is given: the backend, seeded inputs, the float64 reference, and the comparisons."""

import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from headwise._internal.checks import Discrepancy, discrepancy, scale_of, tolerance
from headwise.backend import Array, Backend, ReferenceBackend

Host: TypeAlias = NDArray[Any]


_POOL = 1_000_003


@cache
def _pool() -> Host:
    return np.tile(np.random.default_rng(0).standard_normal(_POOL), 2)


def roundoff(dtype: str) -> float:
    """The largest relative error of rounding to `dtype`."""
    return float(ml_dtypes.finfo(dtype).eps) / 2  # type: ignore[no-untyped-call]


def wide_dtype(dtype: str) -> str:
    """The dtype of sums and statistics."""
    return "float64" if dtype == "float64" else "float32"


def finished(backend: Backend, arrays: Iterable[object]) -> None:
    """Wait for queued work. JAX has no way to wait but array by array."""
    backend.synchronize()
    for array in arrays:
        getattr(array, "block_until_ready", lambda: None)()


class Comparison(NamedTuple):
    what: str
    worst: Discrepancy
    tolerance: float


class CheckError(AssertionError):
    """The backend did something wrong."""

    def __init__(self, message: str, comparison: Comparison | None = None) -> None:
        super().__init__(message)
        self.comparison = comparison


class UnsupportedError(Exception):
    """The case does not apply to what is being checked. The message says why."""


class NoGradientError(UnsupportedError):
    """The function that is being checked cannot be differentiated."""


class Side:
    """A backend and a dtype.

    Attributes:
        wide: the dtype of relevance and statistics: float32, or float64 in float64.
        place: `device=` and `dtype=`, for a module.
        is_function: whether one attention function is being checked, which has no relevance and shows no weights.
    """

    def __init__(self, backend: Backend, dtype: str, is_function: bool = False) -> None:
        self.backend, self.dtype, self.is_function = backend, dtype, is_function
        self.wide = wide_dtype(dtype)
        self.place: dict[str, Any] = {"device": backend, "dtype": dtype}

    def put(self, host: ArrayLike, dtype: str | None = None) -> Array:
        """A copy on the backend. Floats take `dtype`, by default the side's; booleans and integers stay as they are."""
        copy = np.array(host, order="C")
        return self.backend.from_numpy(copy, (dtype or self.dtype) if copy.dtype.kind == "f" else None)

    def get(self, array: Array) -> Host:
        """A float64 copy on the host."""
        if not self.backend.owns(array):
            raise CheckError(f"expected an array of device {self.backend.name!r}, got a {type(array).__name__}")
        return np.array(self.backend.to_numpy(array), np.float64)


class Trial(Side):
    """One run of one case.

    Attributes:
        rng: seeded by the case's name.
        reference: the `reference` device in float64.
        closest: of the comparisons so far, the one that came nearest to its tolerance.
        note: a measurement for the report.
    """

    def __init__(self, backend: Backend, dtype: str, name: str) -> None:
        super().__init__(backend, dtype, hasattr(backend, "checked_function"))
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.reference = Side(ReferenceBackend(), "float64", self.is_function)
        self.closest: Comparison | None = None
        self.checks, self.note = 0, ""

    # Inputs. They are float64 arrays that the trial's dtype holds exactly, so both sides start from the same numbers.

    def rounded(self, host: ArrayLike, dtype: str | None = None) -> Host:
        name = dtype or self.dtype
        return np.asarray(host, np.float64).astype(ml_dtypes.bfloat16 if name == "bfloat16" else name).astype(float)

    def normal(self, *shape: int, scale: float = 1.0) -> Host:
        return self.rounded(self.rng.normal(0, scale, shape))

    def many(self, *shape: int, scale: float = 1.0) -> Host:
        """Like `normal`, at the speed of a copy: a stretch of one long draw, whose length is prime."""
        pool, count = _pool(), math.prod(shape)
        start = int(self.rng.integers(_POOL))
        stretch = self.rounded(scale * pool[start : start + min(count, _POOL)])
        return (stretch if count <= _POOL else np.resize(stretch, count)).reshape(shape)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Host:
        return self.rounded(self.rng.uniform(low, high, shape))

    # Verdicts. `found` is the backend's array or a host array, and `expected` is on the host.

    def require(self, condition: object, message: str) -> None:
        self.checks += 1
        if not condition:
            raise CheckError(message)

    def close(
        self,
        what: str,
        found: Array,
        expected: ArrayLike,
        pass_name: str = "forward",
        *,
        min_scale: float | Host = 0.0,
        min_tolerance: float = 0.0,
        slack: Host | None = None,
    ) -> None:
        """Hold the scale-relative error to the tolerance of "forward", "backward" or "relevance".

        `min_scale` is for a sum whose terms cancel: their size. As an array, it is the scale of each element.
        `min_tolerance` is the error of `expected` itself, and `slack` an absolute error that each element may add.
        """
        self._compare(what, found, expected, max(tolerance(pass_name, self.dtype), min_tolerance), min_scale, slack)

    def all_close(self, what: str, found: Mapping[str, Array], expected: Mapping[str, Host], pass_name: str) -> None:
        """`close` for each entry of `expected`."""
        for name, scale in shared_scales(expected).items():
            self.require(found.get(name) is not None, f"{what} {name} is missing")
            self.close(f"{what} {name}".strip(), found[name], expected[name], pass_name, min_scale=scale)

    def equal(self, what: str, found: Array, expected: ArrayLike) -> None:
        """The same numbers, NaN included. A single number stands for an array full of it."""
        expected = np.full(tuple(found.shape), expected) if np.ndim(expected) == 0 else expected
        self._compare(what, found, expected, 0.0, 0.0)

    def finite(self, what: str, found: Array) -> None:
        host = self._host(found)
        self.equal(what, host, np.where(np.isfinite(host), host, 0.0))

    def has(self, what: str, found: Array, shape: tuple[int, ...], dtype: str) -> None:
        """`found` is the backend's own array, with this shape and dtype."""
        self.require(self.backend.owns(found), f"{what} must be the backend's array, got a {type(found).__name__}")
        self.require(tuple(found.shape) == shape, f"{what} must have shape {shape}, got {tuple(found.shape)}")
        name = self.backend.dtype_name(found)
        self.require(name == dtype, f"{what} must have dtype {dtype}, got {name}")

    @contextmanager
    def raises(self, kind: type[Exception], what: str, mention: str = "") -> Iterator[None]:
        """The block must raise `kind`, with `mention` in the message."""
        try:
            yield
        except kind as error:
            self.require(mention in str(error), f"the error for {what} must mention {mention!r}, got {str(error)!r}")
        except Exception as error:
            raise CheckError(f"{what} must raise {kind.__name__}, got {type(error).__name__}: {error}") from error
        else:
            raise CheckError(f"{what} must raise {kind.__name__}, but was accepted")

    def _host(self, found: Array) -> Host:
        return np.asarray(found) if isinstance(found, np.ndarray | np.generic) else self.get(found)

    def _compare(
        self,
        what: str,
        found: Array,
        expected: ArrayLike,
        bound: float,
        min_scale: float | Host,
        slack: Host | None = None,
    ) -> None:
        found, expected = self._host(found), np.asarray(expected, np.float64)
        self.require(found.shape == expected.shape, f"{what} must have shape {expected.shape}, got {found.shape}")
        if slack is None and not isinstance(min_scale, np.ndarray):
            worst = discrepancy(found, expected, min_scale)
        else:
            scale = min_scale if isinstance(min_scale, np.ndarray) else max(min_scale, scale_of(expected)) or 1.0
            scale = scale + (0 if slack is None else slack / bound)
            with np.errstate(invalid="ignore"):
                one, other = (
                    x / scale if slack is None else np.where(np.isinf(scale), 0, x / scale) for x in (found, expected)
                )
            error, at, *_ = discrepancy(one, other, 1.0)
            worst = Discrepancy(error, at, float(found[at]), float(expected[at]))
        comparison = Comparison(what, worst, bound)
        if worst.error > bound:
            verdict = f"error {worst.error:.2e}, tolerance {bound:.2g}"
            if math.isinf(worst.error):
                verdict = "NaN or infinity on one side only"
            element = f"{what} at {list(worst.at)} is {worst.found:.12g}, expected {worst.expected:.12g}"
            raise CheckError(f"{element}: {verdict}", comparison)
        if bound and (self.closest is None or worst.error / bound > self.closest.worst.error / self.closest.tolerance):
            self.closest = comparison


def shared_scales(arrays: Mapping[str, Host]) -> dict[str, float]:
    """The scale of each array. `x.bias` shares that of `x.weight`, since a key bias's true gradient can be zero."""
    scales = {name: scale_of(array) for name, array in arrays.items()}
    return {
        name: max(scale, scales.get(name.removesuffix("bias") + "weight", 0.0) if name.endswith(".bias") else 0.0)
        for name, scale in scales.items()
    }
