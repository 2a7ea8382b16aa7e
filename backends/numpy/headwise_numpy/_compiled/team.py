"""How threads share a kernel.

Every thread that takes part runs the same function, and draws the numbers of its pieces of work from `team`, the
address of a few counters that last for one call. The caller posts the call on a board that the pool's threads watch.
Nobody has to turn up, and the caller returns only when all who did have left. So no thread outlives the arrays that it
was given, whatever happens in Python.
"""

from collections.abc import Iterator
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from headwise_numpy._compiled.memory import pointer
from headwise_numpy._compiled.vectors import array, compiled, helper, intrinsic
from headwise_numpy._threads import Board

_DRAWN, FINISHED, _THREADS, JOINED, TEAM_BYTES = 0, 64, 128, 136, 192  # offsets in a team
_HELPERS, _WATCHING, _RECALLS, _POSTED, _FUNCTION, _ARGUMENTS, _MEMBERS, _FAILED, _OWNED, _CALLS = (
    8 * place for place in Board
)
_WORD, _STATUS = ir.IntType(64), ir.IntType(32)
_SPINS = 64  # between two offers of the core: a microsecond or two
_PATIENCE = 1 << 13  # spins before a thread that waits for another's piece first offers its core
_LINGER = 1 << 16  # spins without a call, after which a thread of the pool goes to sleep: a few milliseconds
binding.add_symbol("headwise_yield", 1)  # Numba wants an address, though nothing runs here. The loader has the real one


def _atomic(operation: str) -> Any:
    @intrinsic
    def change(_: Any, address: Any, number: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, pointer(builder, values[0], _WORD), values[1], "seq_cst")

        return types.int64(types.int64, types.int64), generate

    return change


add, _exchange = _atomic("add"), _atomic("xchg")  # each returns the old value


@intrinsic
def read(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(pointer(builder, values[0], _WORD), "seq_cst", 8, typ=_WORD)

    return types.int64(types.int64), generate


@intrinsic
def _call(_: Any, function: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(pointer(builder, values[0], ir.FunctionType(_STATUS, [_WORD])), [values[1]])

    return types.int32(types.int64, types.int64), generate


@intrinsic
def _spin(_: Any, offer_the_core: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def call(name: str, result: Any) -> None:
            builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, []), name), [])

        if binding.get_process_triple().startswith("x86"):
            call("llvm.x86.sse2.pause", ir.VoidType())
        with builder.if_then(values[0]):
            call("headwise_yield", _STATUS)

    return types.void(types.boolean), generate


@helper
def draw(team: int) -> int:
    """The number of the next piece that nobody has taken."""
    return add(team + _DRAWN, 1)  # type: ignore[no-any-return]


@helper
def pieces(team: int, stop: int, step: int) -> Iterator[int]:
    """This thread's share of `range(0, stop, step)`."""
    first = step * draw(team)
    while first < stop:
        yield first
        first = step * draw(team)


@helper
def thread_count(team: int) -> int:
    """How many threads may turn up."""
    return read(team + _THREADS)  # type: ignore[no-any-return]


@helper
def wait_until(address: int, count: int) -> None:
    """Wait for a counter to reach `count`."""
    spins = 0
    while read(address) < count:
        spins += 1
        _spin(spins > _PATIENCE and spins % _SPINS == 0)


@compiled(*[types.int64] * 4, returns=types.int32)
def share(board: int, team: int, function: int, arguments: int) -> int:
    """Run `function(arguments)` here, and on the pool's threads unless another caller has them."""
    helpers = read(board + _HELPERS)
    alone = not helpers or _exchange(board + _OWNED, 1)
    _exchange(team + _THREADS, 1 if alone else 1 + helpers)
    if alone:
        return _call(function, arguments)  # type: ignore[no-any-return]
    _exchange(board + _FUNCTION, function)
    _exchange(board + _ARGUMENTS, arguments)
    _exchange(board + _POSTED, add(board + _CALLS, 1) + 1)
    status = _call(function, arguments)
    _exchange(board + _POSTED, 0)
    wait_until(board + _MEMBERS, 0)
    status = max(status, _exchange(board + _FAILED, 0))
    _exchange(board + _OWNED, 0)
    return status  # type: ignore[no-any-return]


@compiled(array(1, "C", "int64", written=True))
def watch(counters: Any) -> None:
    """Take part in the calls on a board, until none has come for a while or the pool has other work."""
    board = types.int64(counters.ctypes.data)
    recalls, latest, spins = read(board + _RECALLS), 0, 0
    rank = add(board + _WATCHING, 1)
    while spins < _LINGER and rank < read(board + _HELPERS) and read(board + _RECALLS) == recalls:
        posted = read(board + _POSTED)
        if posted and posted != latest:
            latest, spins = posted, 0
            add(board + _MEMBERS, -1)  # it counts down, so that the caller can wait for it to rise to 0
            if read(board + _POSTED) == posted and _call(read(board + _FUNCTION), read(board + _ARGUMENTS)) > 0:
                _exchange(board + _FAILED, 1)
            add(board + _MEMBERS, 1)
        spins += 1
        _spin(spins % _SPINS == 0)
    add(board + _WATCHING, -1)
