"""Times rows that have passed, on the backend and on a second device."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress

import headwise as hw
from headwise_conformance._checks.row_call import STEPS, RowCall
from headwise_conformance._functions.backend import FunctionBackend
from headwise_conformance._results import Timing
from headwise_conformance._subjects import Arrays
from headwise_conformance._tables.table import Table, Values
from headwise_conformance._trial import Trial, UnsupportedError, finished

_SECONDS, _MIN_CALLS, _MAX_CALLS = 0.05, 3, 200


def timings(name: str, table: Table, row: Values, backend: hw.Backend, other: hw.Backend) -> Iterator[Timing]:
    """A second device that lacks the case's dtype runs in float32."""
    dtype = name.rpartition("/")[2]
    own = _passes(name, table, row, backend, dtype)
    theirs = _passes(name, table, row, other, dtype if dtype in other.dtypes else "float32")
    yield from (Timing(name, pass_name, seconds, theirs[pass_name]) for pass_name, seconds in own.items())


def _passes(name: str, table: Table, row: Values, backend: hw.Backend, dtype: str) -> dict[str, float]:
    trial = Trial(backend, dtype, name)
    arrays, found = RowCall(table, row, trial).inputs(trial), {}
    with backend.guard():
        with backend.decoding(STEPS) if table.is_step(row) else nullcontext():
            infers = bool(table.infer(row, trial, arrays))
            found["forward"] = _fastest(
                backend, lambda: table.infer(row, trial, arrays) if infers else table.start(row, trial, arrays).outputs
            )
        if table.has_gradients and not table.is_step(row):
            run = table.start(row, trial, arrays)
            grads = {key: trial.put(trial.many(*x.shape), backend.dtype_name(x)) for key, x in run.outputs.items()}
            with suppress(UnsupportedError):
                found["backward"] = _fastest(backend, lambda: run.backward(grads))
    return found


def _fastest(backend: hw.Backend, work: Callable[[], Arrays]) -> float:
    """Of a function, only its own time counts, and not that of building its masks."""

    def clock() -> float:
        return backend.seconds if isinstance(backend, FunctionBackend) else time.perf_counter()

    def durations() -> Iterable[float]:
        deadline = time.perf_counter() + _SECONDS
        for count in range(_MAX_CALLS):
            if count >= _MIN_CALLS and time.perf_counter() > deadline:
                return
            started = clock()
            finished(backend, work().values())
            yield clock() - started

    return min(durations())
