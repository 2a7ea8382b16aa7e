"""Counters that threads share in compiled code: the elements of an int64 array. And a way to wait for one."""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from headwise_numpy._compiled.vectors import address, array, helper, intrinsic

COUNTERS = array(1, "C", "int64", written=True)
_SPINS = 256  # well under a microsecond, which is what a call to the system takes
binding.add_symbol("headwise_yield", 1)  # Numba wants an address, though nothing runs here. `_loops` gives the real one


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


@intrinsic
def _yield(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "headwise_yield"), [])

    return types.void(), generate


@helper
def idle(turns: int) -> int:
    """Count one more turn of a waiting loop. Now and then it offers the core to a thread that has work to do."""
    if turns < _SPINS:
        return turns + 1
    _yield()
    return 0


@helper
def wait_for(counters: Any, place: int, least: int) -> None:
    turns = 0
    while read(counters, place) < least:
        turns = idle(turns)
