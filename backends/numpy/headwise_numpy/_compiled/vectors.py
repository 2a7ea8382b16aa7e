"""A vector of float32 lanes for compiled code, so that speed does not hang on what the compiler vectorises by itself.

Arithmetic operators work lane by lane, and a number on either side stands for a vector full of it.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

from headwise.backend import Array

_F = TypeVar("_F", bound=Callable[..., Any])
KERNELS: list[Any] = []
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# Two registers wide: six such sums fill the 16 registers of AVX2 and hide the latency of its multiply-add.
LANES = 32 if binding.get_host_cpu_features().get("avx512f") else 16
_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


VECTOR = _VectorType(f"float32x{LANES}")


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def array(axes: int, layout: str = "A", dtype: str = "float32", *, written: bool = False) -> Any:
    """The type of an argument. Layout "A" admits any strides, and "C" a contiguous array.

    For a kernel, the leading axes of a contiguous array are merged as needed, and "uint8" admits any dtype.
    """
    return types.Array(getattr(types, dtype), axes, layout, readonly=not written)


def compiled(*arguments: Any, returns: Any = types.void, **options: Any) -> Callable[[_F], _F]:
    """Compile a function for these argument types now."""
    return cast(Any, numba.njit(returns(*arguments), **_OPTIONS, **options))  # type: ignore[no-any-return]


def kernel(*arguments: Any, **options: Any) -> Callable[[_F], _F]:
    """A function that Python can call. Threads share it, and its first argument, before these, is their `team`."""

    def decorate(function: _F) -> _F:
        KERNELS.append(dispatcher := compiled(types.int64, *arguments, **options)(function))
        return dispatcher

    return decorate


def helper(function: _F) -> _F:
    """A function that only compiled code calls. It makes no array, so it is spared counting references to them."""
    return cast(_F, extending.register_jitable(**_OPTIONS, _nrt=False)(function))


def maker(function: _F) -> _F:
    """A helper that makes or returns arrays."""
    return cast(_F, extending.register_jitable(**_OPTIONS, _nrt=True)(function))


@maker
def scratch(rows: int, width: int) -> Array:
    """Zeros with `width` rounded up to whole vectors. Every array that a kernel makes starts on a cache line."""
    return np.zeros((rows, width + -width % LANES), np.float32)


def _filled(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_FLOATS(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


def _lanewise(emit: Callable[..., Any], *kinds: Any) -> tuple[Any, Callable[..., Any]]:
    """The signature and code of an intrinsic that is `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            value if kind == VECTOR else _filled(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *vectors)

    return VECTOR(*kinds), generate


def _llvm(builder: Any, name: str, *vectors: Any) -> Any:
    kind = ir.FunctionType(_FLOATS, [_FLOATS] * len(vectors))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), vectors)


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _lanewise(lambda builder, x, y: getattr(builder, instruction)(x, y), a, b)

    extending.overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if VECTOR in (a, b) else None)


intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic
for _name, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define(getattr(operator, _name), _instruction)


@intrinsic
def full(_: Any, number: Any) -> Any:
    return _lanewise(lambda builder, x: x, number)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    return _lanewise(lambda builder, *x: _llvm(builder, "fmuladd", *x), a, b, c)


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    return _lanewise(lambda builder, x: _llvm(builder, "fabs", x), a)


@intrinsic
def total(_: Any, a: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rest, half = values[0], LANES
        while half := half // 2:
            order = ir.VectorType(ir.IntType(32), half)
            rest = builder.fadd(
                *(builder.shuffle_vector(rest, rest, order([*range(at, at + half)])) for at in (0, half))
            )
        return builder.extract_element(rest, ir.IntType(32)(0))

    return types.float32(VECTOR), generate


@intrinsic
def where_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where `a < b`, and `otherwise` in the others, those with a NaN among them."""
    return _lanewise(
        lambda builder, x, y, *z: builder.select(builder.fcmp_ordered("<", x, y), *z), a, b, then, otherwise
    )


@intrinsic
def _as_exponent(_: Any, a: Any) -> Any:
    """The floats whose exponent fields are the lowest bits of `a`."""

    def emit(builder: Any, x: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(x, _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS)

    return _lanewise(emit, a)


def address(context: Any, builder: Any, kind: Any, matrix: Any, index: Any, target: Any) -> Any:
    """For intrinsics: where `matrix[index]` lies, as a pointer to `target`."""
    element = cgutils.get_item_pointer(
        context, builder, kind, context.make_array(kind)(context, builder, matrix), index
    )
    return builder.bitcast(element, target.as_pointer())


def _address(context: Any, builder: Any, signature: Any, values: Any, target: Any) -> Any:
    return address(context, builder, signature.args[0], values[0], values[1:3], target)


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + LANES]`, which must be contiguous. Nothing is checked, here or below."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values, _FLOATS), typ=_FLOATS, align=4)

    return VECTOR(matrix, types.intp, types.intp), generate


@intrinsic
def spread(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """`matrix[row, column]` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        number = ir.FloatType()
        return _filled(builder, builder.load(_address(context, builder, signature, values, number), typ=number))

    return VECTOR(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _address(context, builder, signature, values, _FLOATS), align=4)

    return types.void(matrix, types.intp, types.intp, vector), generate


@helper
def exp(x: Any) -> Any:
    """For x up to 0, within 3 units of the last place. It gives 0 below -87, and NaN for NaN.

    `exp(x) = 2^n exp(r)`, with n the whole number nearest to `x / ln 2`, and a Taylor series for the small rest r.
    """
    rounder = 1.5 * 2**23 + 127  # adding it rounds to a whole number, and leaves n's biased form in the lowest bits
    biased = multiply_add(x, 1.4426950408889634, rounder)
    n = biased - rounder
    r = multiply_add(n, -1.4286068203094173e-06, multiply_add(n, -0.693145751953125, x))  # ln 2 in two parts
    series = multiply_add(multiply_add(multiply_add(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = multiply_add(multiply_add(multiply_add(series, r, 1 / 2), r, 1), r, 1)
    return where_less(x, -87, 0, series * _as_exponent(biased))
