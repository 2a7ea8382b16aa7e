"""Counters that threads share in compiled code: the elements of an int64 array."""

from typing import Any

from llvmlite import ir
from numba import types

from headwise_numpy._compiled.vectors import address, array, intrinsic

COUNTERS = array(1, "C", "int64", written=True)


def _place(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return address(context, builder, signature.args[0], values[0], values[1:2], ir.IntType(64))


def _atomic(operation: str) -> Any:
    @intrinsic
    def change(_: Any, counters: Any, place: Any, number: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, _place(context, builder, signature, values), values[2], "seq_cst")

        return types.int64(counters, types.intp, types.int64), generate

    return change


add, exchange = _atomic("add"), _atomic("xchg")  # each returns the old value


@intrinsic
def read(_: Any, counters: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_place(context, builder, signature, values), "acquire", 8, typ=ir.IntType(64))

    return types.int64(counters, types.intp), generate
