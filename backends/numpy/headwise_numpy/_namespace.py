"""NumPy as an array API namespace that knows bfloat16, and whose commonest functions skip NumPy's dispatch."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from headwise.backend import Array


@cache
def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # slow to import

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and dtype == bfloat16()


class Namespace:
    def __getattr__(self, name: str) -> Any:
        setattr(self, name, found := bfloat16() if name == "bfloat16" else getattr(np, name))
        return found

    @staticmethod
    def reshape(x: Array, /, shape: Sequence[int], *, copy: bool | None = None) -> Array:
        return x.reshape(shape) if copy is None else np.reshape(x, shape, copy=copy)

    @staticmethod
    def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
        return x.transpose(axes)

    @staticmethod
    def where(condition: Array, x1: Array, x2: Array, /) -> Array:
        """NumPy widens bfloat16 when it meets a Python number."""
        chosen: Array = np.where(condition, x1, x2)
        dtypes = {x.dtype for x in (x1, x2) if isinstance(x, np.ndarray)}
        return chosen.astype(bfloat16(), copy=False) if dtypes and all(map(is_bfloat16, dtypes)) else chosen

    @staticmethod
    def finfo(of: Any, /) -> Any:
        if not is_bfloat16(dtype := of.dtype if isinstance(of, np.ndarray) else np.dtype(of)):
            return np.finfo(dtype)
        import ml_dtypes

        return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
