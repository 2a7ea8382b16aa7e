"""Rotary position embedding (Su et al. 2021)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise._checks import has_shape, one_of, positive_number, whole_number
from headwise._devices import Device
from headwise._errors import ConfigError, DTypeError, ShapeError
from headwise._modules.module import Module
from headwise._modules.rope_scaling import Scaling
from headwise._modules.storage import storable
from headwise._op_type import OpType
from headwise._ops.rope import RopeOp
from headwise._tape import Tape
from headwise._transfer import to_numpy
from headwise._value import Value
from headwise.backend import Array, Backend

_LOOK_AHEAD = 128  # positions


@storable
class RoPE(Module):
    """Rotates pair i of (..., L, D) by `position * theta^(-2i/D)`: `(a, b) -> (a cos - b sin, a sin + b cos)`.

    It has no weights, so one instance can serve q, k and every layer.

    Args:
        layout: "interleaved" pairs channels (2i, 2i + 1), and "half" pairs (i, i + D/2).
        rotary_dim: stands for D above; later channels pass through.
        max_positions: how many positions there are. A later one is an error.
        scaling: "linear", "llama3", "yarn", "dynamic" or "longrope" scaling, as a mapping with the keys of a
            checkpoint's `rope_scaling`. The last two follow each row's length, which is its greatest position plus 1.
    """

    op_type = OpType.EMBEDDING
    replayable = True

    def __init__(
        self,
        theta: float = 10000.0,
        *,
        layout: str = "interleaved",
        rotary_dim: int | None = None,
        max_positions: int | None = None,
        scaling: Mapping[str, Any] | None = None,
        device: Device = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__(device=device, dtype=dtype)
        self.theta, self.layout = positive_number("theta", theta), one_of("layout", layout, ("interleaved", "half"))
        self.rotary_dim = None if rotary_dim is None else whole_number("rotary_dim", rotary_dim)
        self.max_positions = None if max_positions is None else whole_number("max_positions", max_positions)
        self._scaling = Scaling(scaling)
        self.scaling = dict(scaling) | self._scaling._by_pair if scaling else None
        self._latest: tuple[object, Array, Array] | None = None
        self._ahead: tuple[object, range, list[Array]] | None = None
        if self.rotary_dim is not None:
            self._rotated_width(self.rotary_dim, "rotary_dim")

    def forward(self, x: Array, *, offset: int = 0, positions: Any = None) -> Array:
        """Rows are at `offset`, `offset + 1` and so on, or at `offset + positions`: integers, (L,) or (N, L)."""
        return self._forward(x, offset=offset, positions=positions)

    def frequencies(self, width: int, length: int = 1) -> NDArray[np.float64]:
        """The angle per position of each pair, for inputs of this width in a sequence of this length."""
        return self._scaling.frequencies(
            self.theta, self._rotated_width(width, "width"), whole_number("length", length)
        )

    def wire(self, tape: Tape, x: Value, *, offset: int = 0, positions: Any = None) -> Value:
        shape = x.shape
        has_shape("x", shape, "...", "L", "D")
        host = np.arange(shape[-2]) if positions is None else to_numpy(positions)
        if host.dtype.kind not in "iu":
            raise DTypeError(f"positions must be integers, got dtype {host.dtype}")
        if host.ndim == 2 and len(shape) > 2:
            has_shape("positions", host.shape, shape[0], shape[-2])
        else:
            has_shape("positions", host.shape, shape[-2])
        host = host.astype(np.int64, copy=False)  # a narrower type would wrap round
        if offset != 0:
            host = host + whole_number("offset", offset, 0)
        dtype = "float64" if tape.backend.dtype_name(x.data) == "float64" else "float32"
        cos, sin = self._tables(tape.backend, dtype, shape[-1], host)
        if host.ndim == 2:
            cos, sin = (table[:, *[None] * (len(shape) - 3), ...] for table in (cos, sin))
        return tape.apply("", RopeOp(cos, sin, self.layout == "interleaved"), x)

    def _tables(self, backend: Backend, dtype: str, width: int, positions: NDArray[np.int64]) -> tuple[Array, Array]:
        """cos and sin, from float64 angles. The latest are kept, since every layer of a pass asks for the same."""
        options = (self.theta, self.rotary_dim, self.max_positions)
        key, latest = (backend, dtype, width, options, positions.shape, positions.tobytes()), self._latest
        if latest is None or latest[0] != key:
            if positions.min() < 0:
                raise ConfigError(f"positions must not be negative, got {positions.min()}")
            if self.max_positions is not None and positions.max() >= self.max_positions:
                raise ShapeError(f"position {positions.max()} is past RoPE's max_positions={self.max_positions}")
            first, count = int(positions.flat[0]), positions.size
            if self._scaling.is_steady and np.array_equal(positions, np.arange(first, first + count)):
                cos, sin = self._range_of_tables(backend, dtype, width, range(first, first + count), key[:4])
            else:
                cos, sin = self._new_tables(backend, dtype, width, positions)
            self._latest = latest = (key, cos, sin)
        return latest[1], latest[2]

    def _range_of_tables(self, backend: Backend, dtype: str, width: int, wanted: range, key: object) -> list[Array]:
        """From tables that reach a little further, so that a decoding step uploads none."""
        held = self._ahead
        if held is None or held[0] != key or wanted.start < held[1].start or wanted.stop > held[1].stop:
            covered = range(wanted.start, wanted.stop + _LOOK_AHEAD)
            self._ahead = held = (key, covered, self._new_tables(backend, dtype, width, np.array(covered)))
        return [table[wanted.start - held[1].start : wanted.stop - held[1].start, :] for table in held[2]]

    def _new_tables(self, backend: Backend, dtype: str, width: int, positions: NDArray[np.int64]) -> list[Array]:
        rotated, lengths = self._rotated_width(width, "x's width"), positions.max(axis=-1)[..., None, None] + 1
        angles = positions[..., None] * self._scaling.frequencies(self.theta, rotated, lengths)
        return [backend.from_numpy(f(angles) * self._scaling.magnitude, dtype) for f in (np.cos, np.sin)]

    def _rotated_width(self, width: int, name: str) -> int:
        rotated = self.rotary_dim or width
        if rotated % 2:
            raise _WidthError(f"RoPE rotates pairs of channels and needs an even width, but {name} is odd: {rotated}")
        if rotated > width:
            raise _WidthError(f"RoPE's rotary_dim={rotated} must not exceed {name}, which is {width}")
        self._scaling.check_width(rotated)
        return rotated


class _WidthError(ConfigError, ShapeError):
    """The width comes from an option when a layer is built, and from an array when RoPE is called by itself."""
