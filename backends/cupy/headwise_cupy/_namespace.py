"""CuPy as an array API namespace that keeps bfloat16."""

from types import SimpleNamespace

import array_api_compat.cupy
import cupy
import ml_dtypes
import numpy as np

from headwise.backend import Array

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def _where(condition: Array, x1: Array, x2: Array, /) -> Array:
    """CuPy has no bfloat16 loop for it, and answers in float32."""
    chosen = cupy.where(condition, x1, x2)
    dtypes = {x.dtype for x in (x1, x2) if isinstance(x, cupy.ndarray)}
    return chosen.astype(BFLOAT16) if dtypes == {BFLOAT16} else chosen


def _sign(x: Array, /) -> Array:
    """That of array-api-compat puts NaNs back through a boolean index, which waits for the GPU."""
    return _where(cupy.isnan(x), x, cupy.sign(x))


def _finfo(of: Array, /) -> object:
    """CuPy's is NumPy's, which has not always known bfloat16."""
    return ml_dtypes.finfo(of.dtype if isinstance(of, cupy.ndarray) else of)  # type: ignore[no-untyped-call]


_CHANGED = {"bfloat16": BFLOAT16, "finfo": _finfo, "sign": _sign, "where": _where}
xp = SimpleNamespace(**vars(array_api_compat.cupy) | _CHANGED)
