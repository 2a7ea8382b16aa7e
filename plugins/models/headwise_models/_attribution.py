"""One forward pass of a network, from which any number of scores can be explained."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError, LRPConfig, Module
from headwise._modules.layer import SoftmaxLayer
from headwise._ops.attention import AttentionOp
from headwise._ops.softmax import SoftmaxOp
from headwise._tape import Keep, Observer, Op, Pass, Signals, Tape, Walk
from headwise.backend import Array, Backend
from headwise_models._errors import NumericError, PromptError

Floats: TypeAlias = NDArray[np.floating[Any]]
_MOST_MAP_WEIGHTS = 1 << 30


def finite_on_host(backend: Backend, name: str, array: Array) -> Floats:
    host = backend.to_numpy(backend.widen(array))
    if not np.isfinite(host).all():
        raise NumericError(f"the {name} hold NaN or infinity: the weights are damaged, or the dtype is too narrow")
    return host


def rule_config(network: Module, attention: str, exact: LRPConfig | None, recompute: bool) -> LRPConfig:
    """Check the options of `explain` that choose the rules."""
    if exact is None:
        return LRPConfig(attention=attention)
    network._check_rule(exact)
    if recompute or attention not in ("attnlrp", exact.attention):
        raise ConfigError("exact takes its attention rule from its own config, and does not go with recompute")
    return exact


def check_map_size(weights: int, most: int, where: str) -> None:
    """Maps grow with the square of the length, and would otherwise end in a process killed for its memory."""
    if weights > most:
        raise PromptError(
            f"the attention maps have {weights:,} weights, more than the limit of {most:,} {where}; shorten the "
            "prompt, or leave the maps out"
        )


@dataclass(frozen=True)
class Trace:
    """The relevance that one reverse pass met on its way, on the host. Each list runs from the first layer."""

    inputs: Floats  # (N, L)
    positioned: list[Floats]  # (N, L) once position embeddings are added; empty if the network has none
    layers: list[Floats]  # (N, tokens) on each block's output; a block that saw fewer tokens saw the final ones
    heads: list[Floats]  # (N, H) on each attention's output
    softmax: list[Floats]  # (N,) that each softmax, in attention or in a router, took in and did not pass on

    def __add__(self, other: "Trace") -> "Trace":
        """Relevance is linear in the score, so this is the trace of two scores' sum."""
        lists = {name: list(map(np.add, getattr(self, name), getattr(other, name))) for name in vars(_Readings())}
        return Trace(self.inputs + other.inputs, **lists)


@dataclass
class _Readings:
    """The lists of a `Trace` while they are on the device, last layer first."""

    positioned: list[Array] = field(default_factory=list)
    layers: list[Array] = field(default_factory=list)
    heads: list[Array] = field(default_factory=list)
    softmax: list[Array] = field(default_factory=list)


class _Taps(Observer):
    """Reads relevance off the stages "positions", "output" (a block's), "context" (the heads') and a router's."""

    def __init__(self, rows: int, step: Callable[[], None], wants_maps: bool) -> None:
        self._rows, self._step, self._wants_maps = rows, step, wants_maps
        self.maps: dict[str, Floats | None] = {}
        self.readings = _Readings()
        # An output lives as long as its op does, so a block that is recomputed leaves nothing here.
        self._outputs = WeakKeyDictionary[Op, Array]()

    def forward(self, tape: Tape, stage: str, op: Op, outputs: tuple[Array, ...]) -> tuple[Array, ...]:
        kind, backend = stage.rpartition(".")[2], tape.backend
        if kind in ("positions", "output", "context") or (kind == "scores" and isinstance(op, SoftmaxOp)):
            self._outputs[op] = outputs[0]
        if kind == "context" and self._wants_maps and stage not in self.maps:
            self.maps[stage] = backend.to_numpy(backend.widen(op.weights())) if isinstance(op, AttentionOp) else None
        return outputs

    def arriving(self, walk: Walk, stage: str, op: Op, signals: Signals) -> None:
        if op not in self._outputs:
            return
        kind, by_token = stage.rpartition(".")[2], _by_token(walk.backend, walk.kind, signals[0], self._outputs[op])
        if kind == "positions":
            self.readings.positioned.append(by_token)
        elif kind == "context":
            self.readings.heads.append(walk.backend.xp.sum(by_token, axis=-1))
        elif kind == "scores":
            self.readings.softmax.append(self._by_row(walk.backend, by_token))
        else:
            self.readings.layers.append(by_token)
            self._step()

    def leaving(self, walk: Walk, stage: str, op: Op, signals: Signals) -> Signals:
        if isinstance(op, AttentionOp) and op in self._outputs:
            xp, operands = walk.backend.xp, zip(signals[:3], (op.call.q, op.call.k, op.call.v), strict=True)
            passed_on = sum(
                xp.sum(_by_token(walk.backend, walk.kind, signal, operand), axis=(1, 2))
                for signal, operand in operands
                if signal is not None
            )
            self.readings.softmax.append(xp.sum(self.readings.heads[-1], axis=1) - passed_on)
        elif isinstance(op, SoftmaxOp) and op in self._outputs and signals[0] is not None:
            passed_on = self._by_row(walk.backend, _by_token(walk.backend, walk.kind, signals[0], op.x))
            self.readings.softmax[-1] = self.readings.softmax[-1] - passed_on
        return signals

    def _by_row(self, backend: Backend, by_token: Array) -> Array:
        """A router sees the tokens of all rows as one list."""
        return backend.xp.sum(backend.xp.reshape(by_token, (self._rows, -1)), axis=1)


def _by_token(backend: Backend, kind: Pass, signal: Array, value: Array) -> Array:
    """The relevance on `value`, summed over its last axis."""
    return backend.xp.sum(signal if kind is Pass.RELEVANCE else signal * backend.widen(value), axis=-1)


class Attribution:
    """Runs `network` on `x`. `step` is called once for each block, in each direction.

    Relevance is input x modified gradient, or, if `exact`, the rules themselves with their denominators.

    Attributes:
        output: the network's.
        maps: if `attention_maps`, each layer's (N, H, L, L) weights, or None for a layer that has no softmax.
    """

    def __init__(
        self,
        network: Module,
        x: Array,
        *,
        exact: bool,
        step: Callable[[], None],
        attention_maps: bool = False,
        **options: Any,
    ) -> None:
        if attention_maps:
            heads = sum(part.num_heads for _, part in network.named_modules() if isinstance(part, SoftmaxLayer))
            check_map_size(x.shape[0] * heads * x.shape[1] ** 2, _MOST_MAP_WEIGHTS, "in memory")
        self._kind = Pass.RELEVANCE if exact else Pass.MODIFIED_GRADIENT
        self._taps = _Taps(x.shape[0], step, attention_maps)
        self._tape = Tape(network.backend, Keep.EVERYTHING if exact else Keep.MODIFIED_GRADIENT, self._taps)
        self._input = self._tape.input(x)
        self._output = self._tape.run("", network, self._input, step=step, **options)
        self.output = self._output.data
        self.maps = list(self._taps.maps.values()) if attention_maps else None

    def trace(self, direction: Floats, config: LRPConfig) -> Trace:
        """Explain the score `sum(output * direction)`. `direction` is on the host, and has the output's shape."""
        backend, output = self._tape.backend, self._tape.backend.widen(self.output)
        seed = backend.from_numpy(direction, backend.dtype_name(output))
        seed = seed * output if self._kind is Pass.RELEVANCE else seed
        self._taps.readings = readings = _Readings()
        (signal,) = self._tape.reverse(self._kind, [(self._output, seed)], [self._input], config).signals

        def on_host(array: Array) -> Floats:
            return finite_on_host(backend, "relevances", array)

        lists = {name: [on_host(array) for array in reversed(arrays)] for name, arrays in vars(readings).items()}
        return Trace(on_host(_by_token(backend, self._kind, signal, self._input.data)), **lists)
