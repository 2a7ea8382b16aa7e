"""Runs the passes of a case on one side, and shows the arrays of every named stage to a listener."""

import inspect
import math
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from headwise._devices import get_backend
from headwise._diff.case import Case
from headwise._diff.side import Side, rounded
from headwise._diff.spill import SpillError
from headwise._errors import HeadwiseError, UnsupportedRuleError
from headwise._inference import inference
from headwise._modules.containers import Sequential
from headwise._modules.layer import SequenceLayer
from headwise._modules.module import Module
from headwise._op import Op, Pass, Signals, Walk
from headwise._record import Record
from headwise._stages import Stage
from headwise._tape import Keep, MarkOp, Observer, Tape
from headwise._value import Value
from headwise.backend import Array

_REVERSE = {"backward": Pass.GRADIENT, "relevance": Pass.RELEVANCE, "relevance_gradient": Pass.MODIFIED_GRADIENT}
PASSES = ("forward", *_REVERSE, "inference", "decode")
ENDS = ("(output)", "(input)")  # the last stage of a forward pass, and of a reverse one
PARAMETER = ".grad"  # ends the name of a parameter's gradient
_FOLDED_WIDTH = 4099  # a prime, so that the columns of a weight do not line up
_LONG_GENERATION = 1000  # steps, so that a backend takes its paths for long generations

Parts = Mapping[str, NDArray[Any]]


class Listener(Protocol):
    def hear(self, pass_name: str, stage: str, parts: Parts) -> Parts:
        """Take a stage's arrays, which may share memory with the side's. Those returned take their place."""

    def skip(self, pass_name: str, reason: str) -> None:
        """The module does not have this pass."""

    def fail(self, pass_name: str, message: str) -> None:
        """The side raised in this pass."""


def run_passes(
    case: Case, side: Side, precision: str, passes: Collection[str], listener: Listener, step: Callable[[], None]
) -> None:
    """Run `passes`, with weights and input rounded to `precision`. Reverse passes need "forward" to be among them."""
    module, record = side.twin(case.module, precision), None
    x, options = rounded(case.x, precision), _options(case, side, precision)
    for name in (name for name in PASSES if name in passes):
        tap = _Tap(side, name, listener)
        try:
            with np.errstate(all="ignore"):  # NaN and infinity are reported with their stage
                if name == "forward":
                    y, record = module._record_call(side.take(x, precision), options, tap)
                    tap.show("(output)", {"output": y})
                elif name not in _REVERSE:
                    record = None  # the reverse passes are over, so let go of their memory
                    module._forget()
                    if name == "decode":
                        _decode(module, x, options, tap)
                    else:
                        _infer(module, x, options, tap)
                elif record is None:
                    listener.fail(name, "")
                else:
                    _reverse(case, module, record, tap)
        except UnsupportedRuleError as error:
            listener.skip(name, str(error))
        except (MemoryError, SpillError):
            raise
        except Exception as error:
            if name == "forward" and isinstance(error, HeadwiseError):
                _raise_if_bad_input(case)
            listener.fail(name, f"{side.label} raised {tap.whereabouts}: {_described(error)}")
        step()


def _options(case: Case, side: Side, precision: str) -> dict[str, Any]:
    """Masks may stay on the host, but a memory is an input as x is."""
    memory = case.options.get("memory")
    return {**case.options, **({"memory": side.take(memory, precision)} if isinstance(memory, np.ndarray) else {})}


def _reverse(case: Case, module: Module, record: Record, tap: "_Tap") -> None:
    side, kind, y = tap.side, _REVERSE[tap.pass_name], record.outputs[0].data
    # Multiples of 1/128 are exact in every dtype, and RandomState's stream is the same in every release of NumPy.
    seed = side.take(np.random.RandomState(0).randint(-128, 129, tuple(y.shape), np.int32) / 128, side.dtype)
    if kind is Pass.RELEVANCE:  # a multiple of the output, or dividing by outputs near zero would drown real faults
        seed = side.backend.widen(seed) * side.backend.widen(y)
    tap.attach(record.tape)
    result = record.reverse(kind, [seed], case.config)
    # What is left are the gradients that came through an unnamed step, and those that a user's own module added.
    gradients = {name: result.gradients.get(p, p.grad) for name, p in module.named_parameters()}
    module.zero_grad()
    inputs = dict(zip(("x", "memory"), result.signals, strict=False))
    tap.show("(input)", inputs | {name + PARAMETER: grad for name, grad in gradients.items()})


def _infer(module: Module, x: NDArray[Any], options: dict[str, Any], tap: "_Tap") -> None:
    """A forward pass that keeps nothing, for which a backend may have kernels of its own."""
    with inference():
        y, _ = module._run(module._wiring(), tap.side.take(x, tap.side.dtype), options, Keep.NOTHING, tap)
    tap.show("(output)", {"output": y})


def _decode(module: Module, x: NDArray[Any], given: dict[str, Any], tap: "_Tap") -> None:
    """Feed the tokens through a cache: a prompt, a run of several more, and then two single ones."""
    parts = [part for _, part in module.named_modules()]
    layers = [part for part in parts if isinstance(part, SequenceLayer) and part._can_cache]
    if "memory" not in given and not all(layer.causal for layer in layers):
        layers = []  # the memory of its cross-attention comes from x, and so cannot arrive in pieces
    if not layers or any(part._is_foreign for part in parts):
        tap.listener.skip("decode", "it needs causal layers, and no module with a forward pass of its own")
        return
    # The layers' own caches reach more of a Sequential's than its new_cache does: those in blocks that take no cache.
    cache = {"cache": module.new_cache()} if hasattr(module, "new_cache") and not isinstance(module, Sequential) else {}
    for layer in layers:
        layer.use_cache = not cache
    length = x.shape[1]
    for start, stop in pairwise(sorted({0, length // 2, max(length - 2, 0), length - 1, length})):
        options = {**given, **cache}
        if "padding_mask" in options:
            options["padding_mask"] = np.asarray(options["padding_mask"])[:, start:stop]
        if "mask" in options:
            mask = np.asarray(options["mask"])
            keys = mask.shape[-1] if "memory" in given else length
            rows = np.broadcast_to(mask, (*mask.shape[:-2], length, keys))[..., start:stop, :]
            options["mask"] = rows if "memory" in given else rows[..., :stop]
        tap.begin_call(start, stop)
        with tap.side.backend.decoding(_LONG_GENERATION) if stop - start == 1 else nullcontext():
            _infer(module, x[:, start:stop], options, tap)


class _Tap(Observer):
    """Names the arrays of each stage of one pass, and carries them between the side and the listener."""

    def __init__(self, side: Side, pass_name: str, listener: Listener) -> None:
        self.side, self.pass_name, self.listener = side, pass_name, listener
        self.whereabouts = "in the first stage"
        self._call = ""
        self._visits: Counter[str] = Counter()
        self._is_parameter: dict[Op, list[bool]] = {}

    def begin_call(self, start: int, stop: int) -> None:
        """Name the arrays of a cached call after its tokens."""
        self._call = f"token {start}: " if stop - start == 1 else f"tokens {start}-{stop - 1}: "
        self._visits.clear()

    def attach(self, tape: Tape) -> None:
        """Watch a reverse pass over `tape`."""
        tape.observers = [self]
        slots = {value._slot for value in tape._parameters.values()}
        self._is_parameter = {entry.op: [slot in slots for slot in entry.inputs] for entry in tape._entries}

    def show(self, stage: str, arrays: Mapping[str, Array | None]) -> list[Array | None]:
        """Return `arrays`, or what the listener wants in their place."""
        backend = self.side.backend
        self._visits[stage] += 1
        call = self._call + (f"visit {self._visits[stage]}: " if self._visits[stage] > 1 else "")
        named = {call + name: array for name, array in arrays.items()}
        parts = {name: backend.to_numpy(array) for name, array in named.items() if array is not None}
        parts |= {name: _folded(part) for name, part in parts.items() if name.endswith(PARAMETER)}
        fed = self.listener.hear(self.pass_name, stage, parts)
        self.whereabouts = f"in the stage after {stage}"
        return [
            backend.from_numpy(_laid_out_like(parts[name], fed[name]), backend.dtype_name(own)) if name in fed else own
            for name, own in named.items()
        ]

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if not isinstance(op, MarkOp):
            own, (output.data,) = output.data, self.show(stage.name, {"output": output.data})
            # An op keeps its output to divide relevance by. That is an input of its rules, so it is replaced too.
            vars(op).update({name: output.data for name, kept in vars(op).items() if kept is own})
            op.results = [output.data if kept is own else kept for kept in op.results]
        return output

    def arriving(self, walk: Walk, stage: Stage, op: Op, signals: Signals) -> None:
        self.whereabouts = f"in the stage {stage.name}"

    def leaving(self, walk: Walk, stage: Stage, op: Op, signals: Signals) -> Signals:
        if isinstance(op, MarkOp):
            return signals
        is_parameter = self._is_parameter[op]
        inputs = zip(_input_names(op), is_parameter, walk.wants, signals, strict=False)
        shown = self.show(
            stage.name, {name + PARAMETER * last: s if wanted else None for name, last, wanted, s in inputs}
        )
        # Nothing reads a parameter's gradient again, and together they are as large as the model.
        return tuple(None if last else signal for last, signal in zip(is_parameter, shown, strict=True))


def _laid_out_like(own: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
    """A copy of `values` with its axes in the memory order of `own`, so that a fault that depends on it still shows."""
    copy = np.empty_like(own, values.dtype, shape=values.shape)
    copy[...] = values
    return copy


def _input_names(op: Op) -> Iterator[str]:
    """From the op's `forward(tape, ...)`."""
    for parameter in list(inspect.signature(op.forward).parameters.values())[1:]:
        if parameter.kind is parameter.VAR_POSITIONAL:
            yield from (f"{parameter.name} {index + 1}" for index in range(1 << 16))
        yield parameter.name


def _folded(gradient: NDArray[Any]) -> NDArray[Any]:
    """A large gradient, cut into rows that are added up with fixed random signs. Every element still counts."""
    if gradient.size <= 4 * _FOLDED_WIDTH:
        return gradient
    flat, rows = gradient.ravel(), math.ceil(gradient.size / _FOLDED_WIDTH)
    total = np.zeros(_FOLDED_WIDTH)
    for row, sign in enumerate(np.random.RandomState(0).randint(0, 2, rows, np.int32) * 2.0 - 1):
        piece = flat[row * _FOLDED_WIDTH : (row + 1) * _FOLDED_WIDTH]
        total[: piece.size] += sign * piece
    return total


def _raise_if_bad_input(case: Case) -> None:
    """A refusal that the reference device makes too is the caller's fault, and not the side's."""
    side = Side(get_backend("reference"), "float32")
    try:
        side.twin(case.module, side.dtype)._record_call(side.take(case.x, side.dtype), _options(case, side, side.dtype))
    except HeadwiseError as error:
        raise error from None


def _described(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno}, in {frame.name})"
