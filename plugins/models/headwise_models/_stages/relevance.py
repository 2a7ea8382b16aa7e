"""Sums the relevance on the stages of a run, by the role that each declares."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple
from weakref import WeakKeyDictionary

from headwise import ConfigError
from headwise.backend import Array, Backend
from headwise.ops import AttentionOp, Observer, Op, Role, Rule, Signals, SoftmaxOp, Stage, Tape, Value, Walk
from headwise_models._stages.tap import relevance_on

_READ = (Role.POSITIONS, Role.HEADS, Role.BLOCK_OUTPUT)


class StageSum(NamedTuple):
    """The relevance on a stage: (N, H) on heads, and elsewhere (N, tokens), or (N, rows, cols) on a grid."""

    stage: Stage
    backend: Backend
    values: Array


class RelevanceSums(Observer):
    """`step` is called for each block on the way back.

    Attributes:
        stages: what the reverse passes so far met, last stage first.
        softmax: (N,) that each softmax, in attention or in a router, took in and did not pass on.
    """

    sees_projections = False

    def __init__(self, rows: int, step: Callable[[], None]) -> None:
        self._rows, self._step = rows, step
        self.stages, self.softmax = list[StageSum](), list[Array]()
        # An output lives as long as its op does, so a block that is recomputed leaves nothing here.
        self._outputs = WeakKeyDictionary[Op, Array]()

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        is_softmax = isinstance(op, AttentionOp | SoftmaxOp) and stage.role is not Role.APPLIED  # or else the edit's
        if tape.recording and (stage.role in _READ or is_softmax):
            self._outputs.setdefault(op, output.data)
        return output

    def wants(self, stage: Stage) -> bool:
        return stage.role in _READ

    def arriving(self, walk: Walk, stage: Stage, op: Op, signals: Signals) -> None:
        if op not in self._outputs or signals[0] is None:
            return
        xp = walk.backend.xp
        values = xp.sum(relevance_on(walk, signals[0], self._outputs[op]), axis=-1)
        if stage.role is Role.HEADS:
            heads = stage.axes.index("heads") if "heads" in stage.axes else 1
            values = xp.sum(values, axis=tuple(axis for axis in range(1, values.ndim) if axis != heads))
        if stage.role in _READ:
            self.stages.append(StageSum(stage, walk.backend, values))
        if isinstance(op, AttentionOp | SoftmaxOp):
            self.softmax.append(self._by_row(walk, values))
        if stage.role is Role.BLOCK_OUTPUT:
            self._step()

    def leaving(self, walk: Walk, stage: Stage, op: Op, signals: Signals) -> Signals:
        if isinstance(op, AttentionOp | SoftmaxOp) and op in self._outputs:
            operands = (op.call.q, op.call.k, op.call.v) if isinstance(op, AttentionOp) else (op.x,)
            for signal, operand in zip(signals, operands, strict=False):
                if signal is not None:
                    self.softmax[-1] = self.softmax[-1] - self._by_row(walk, relevance_on(walk, signal, operand))
        return signals

    def _by_row(self, walk: Walk, values: Array) -> Array:
        """A router sees the tokens of all rows as one list, and windows run as a batch."""
        xp = walk.backend.xp
        if values.shape[0] == self._rows:
            return xp.sum(values, axis=tuple(range(1, values.ndim)))
        return xp.sum(xp.reshape(values, (self._rows, -1)), axis=1)


class RuleChoice(Observer):
    """A stage gets the first rule that fits its op, and whose key is its role or a glob pattern for its name."""

    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules, self._idle, self._stages = rules, dict.fromkeys(rules), list[str]()

    def rule(self, stage: str, role: Role, op: Op) -> Rule | None:
        self._stages.append(stage)
        for key, rule in self._rules.items():
            if (role is key if isinstance(key, Role) else fnmatchcase(stage, key)) and rule.fits(op):
                self._idle.pop(key, None)
                return rule
        return None

    def check_all_used(self) -> None:
        for key in self._idle:
            near = ", ".join(get_close_matches(key, dict.fromkeys(self._stages), cutoff=0))
            raise ConfigError(
                f"rules[{key!r}] applies nowhere: no stage that it names has an op that {self._rules[key]!r} fits, "
                f"or an earlier rule took them all; the nearest names are {near}"
            )
