"""Reads the stages of a run, and the relevance on them, onto the host."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from headwise import ConfigError
from headwise.backend import Array, Backend
from headwise.ops import AttentionOp, Observer, Op, Pass, Role, Signals, Stage, Tape, Value, Walk, reshape
from headwise_models._arrays import Flags, Floats
from headwise_models._errors import PromptError
from headwise_models._stages.catalog import Catalog, as_read, to_read_layout, weights_name
from headwise_models._stages.tap import tap

MAX_ATTENTION_WEIGHTS = 1 << 30


class ActivationReader(Observer):
    """Args:
    names: from `Catalog.matching`.
    masks: those of the batch, by source.
    stops: whether relevance goes no further back than these stages.
    """

    def __init__(
        self, catalog: Catalog, names: Sequence[str], rows: int, masks: Sequence[Flags | None], stops: bool = False
    ) -> None:
        self._parts, self._rows, self._masks = {name: catalog.resolve(name) for name in names}, rows, masks
        self._stages, self._stops = {entry.stage.name for entry, *_ in self._parts.values()}, stops
        self._values, self._relevance = dict[str, Floats](), dict[str, Floats]()

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        wanted = () if tape.replaying else self._stages
        if stage.role is Role.HEADS and isinstance(op, AttentionOp) and weights_name(stage) in wanted:
            self._values[weights_name(stage)] = _on_host(tape.backend, op.weights())
        if stage.name in wanted and stage.name not in self._values:
            self._values[stage.name] = _on_host(tape.backend, as_read(tape.backend, stage, output.data, self._rows))
        if stage.name not in self._stages:
            return output
        return tap(tape, output, partial(self._keep_relevance, stage), stops=self._stops)

    def wants(self, stage: Stage) -> bool:
        return stage.name in self._stages

    def arriving(self, walk: Walk, stage: Stage, op: Op, signals: Signals) -> None:
        if stage.role is Role.HEADS and isinstance(op, AttentionOp) and weights_name(stage) in self._stages:
            self._relevance[weights_name(stage)] = _on_host(walk.backend, _on_weights(walk, op, signals[0]))

    def check_reached(self, patterns: Iterable[str]) -> None:
        """After the forward pass of an explanation: each pattern must have found something in it."""
        reached = [name for name, (entry, *_) in self._parts.items() if entry.stage.name in self._values]
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in reached):
                raise ConfigError(f"read names {pattern!r}, which does not come before what is explained; run reads it")

    def activations(self, row: int) -> dict[str, Floats]:
        """One row's, without its pads and with a batch axis. A stage that the run did not reach is left out."""
        return self._of_row(self._values, row)

    def pop_relevance(self) -> list[dict[str, Floats]]:
        """That of the last reverse pass, for each row, shaped as `activations`."""
        zeros = {name: np.zeros_like(x) for name, x in self._values.items() if name not in self._relevance}
        found, self._relevance = zeros | self._relevance, {}
        return [self._of_row(found, row) for row in range(self._rows)]

    def _keep_relevance(self, stage: Stage, backend: Backend, relevance: Array) -> None:
        self._relevance[stage.name] = _on_host(backend, as_read(backend, stage, relevance, self._rows))

    def _of_row(self, arrays: dict[str, Floats], row: int) -> dict[str, Floats]:
        found = {}
        for name, (entry, head, unit) in self._parts.items():
            if (x := arrays.get(entry.stage.name)) is None:
                continue
            x = x.reshape(self._rows, -1, *x.shape[1:])[row]  # a row may be several windows
            for axis, source in entry.token_axes.items():
                if (mask := self._masks[source]) is not None and not mask[row].all():
                    x = x.compress(mask[row], axis)
            found[name] = x[..., head, :] if head is not None else x if unit is None else x[..., unit]
        return found


class AttentionMaps(Observer):
    """Keeps the attention weights. `lengths` are those of the model's sources, whose tokens it lays end to end.

    `total_rows` counts those of the whole call, of which this batch may be a piece.
    """

    def __init__(self, layer_count: int, total_rows: int, lengths: Sequence[int]) -> None:
        self._maps_per_head, self._starts = layer_count * total_rows, np.cumsum([0, *lengths]).tolist()
        self._layers, self._keys = defaultdict[int | None, dict[str, Floats | None]](dict), Stage()

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if stage.role is Role.KEYS:
            self._keys = stage
        if stage.role is Role.HEADS and stage.name not in (layer := self._layers[stage.layer]):
            layer[stage.name] = self._weights(tape.backend, stage, op) if isinstance(op, AttentionOp) else None
        return output

    def by_layer(self) -> list[Floats | None]:
        """(N, H, L, L), with the heads of a block's attention layers in turn; None if one of them has no softmax."""
        joined: list[Floats | None] = []
        for layer in self._layers.values():
            found = [weights for weights in layer.values() if weights is not None]
            joined.append(None if len(found) < len(layer) else np.concatenate(found, 1) if found[1:] else found[0])
        return joined

    def _weights(self, backend: Backend, stage: Stage, op: AttentionOp) -> Floats:
        starts = self._starts
        check_map_size(self._maps_per_head * op.call.q.shape[1] * starts[-1] ** 2, MAX_ATTENTION_WEIGHTS, "in memory")
        weights: Floats = backend.to_numpy(backend.widen(op.weights()))
        around = [(starts[source], starts[-1] - starts[source + 1]) for source in (stage.source, self._keys.source)]
        return np.pad(weights, [(0, 0), (0, 0), *around]) if np.any(around) else weights


class StageReachedError(Exception):
    """Ends a forward pass early. An engine catches it, and takes `output`, (N, tokens, width), as the model's."""

    def __init__(self, output: Value) -> None:
        self.output = output


class StopAt(Observer):
    def __init__(self, stage: Stage, rows: int) -> None:
        self._name, self._rows = stage.name, rows

    def wants(self, stage: Stage) -> bool:
        return stage.name == self._name

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if stage.name != self._name:
            return output
        x = to_read_layout(tape, stage, output, self._rows)
        raise StageReachedError(reshape(tape, x, self._rows, x.shape[1] if len(x.shape) > 2 else 1, -1))


def check_map_size(weights: int, most: int, where: str) -> None:
    """Maps grow with the square of the length, and would otherwise end in a process killed for its memory."""
    if weights > most:
        raise PromptError(
            f"the attention maps have {weights:,} weights, more than the limit of {most:,} {where}; shorten the "
            "prompt, or leave the maps out"
        )


def _on_weights(walk: Walk, op: AttentionOp, signal: Array) -> Array:
    """The weights are one of the two factors of the heads' output, so they have half of its relevance."""
    xp, widen, (rows, kv_heads, _, width) = walk.backend.xp, walk.backend.widen, op.call.v.shape
    gradient = walk.over(signal, op.out) if walk.kind is Pass.RELEVANCE else widen(signal)
    by_key = xp.reshape(gradient, (rows, kv_heads, -1, width)) @ xp.matrix_transpose(widen(op.call.v))
    share, weights = 1.0 if walk.kind is Pass.GRADIENT else 0.0 if walk.holds_gates else 0.5, widen(op.weights())
    return share * weights * xp.reshape(by_key, weights.shape)


def _on_host(backend: Backend, array: Array) -> Floats:
    return np.array(backend.to_numpy(backend.widen(array)), order="C")
