"""A trace of module calls that can be walked backwards."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from headwise._checks import has_shape
from headwise._errors import ConfigError, DeviceError, ShapeError, StateError
from headwise._lrp import DEFAULT_CONFIG, LRPConfig
from headwise._op import Pass
from headwise._op_type import OpType
from headwise._record import Record, accumulate
from headwise.backend import Array


@dataclass(frozen=True, eq=False)
class Node:
    """One traced call, or an input, which has no `op_type`, `module` or `parent`."""

    index: int
    shape: tuple[int, ...]
    op_type: OpType | None = None
    module: Any = field(default=None, repr=False)
    parent: Node | None = field(default=None, repr=False)


class Graph:
    """The calls made through `Module.forward_traced`. Each keeps its own record, so a module may appear many times."""

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._records: dict[Node, Record] = {}
        self._signals: dict[Pass, dict[Node, Array]] = {Pass.GRADIENT: {}, Pass.RELEVANCE: {}}

    def input(self, x: Array) -> Node:
        """Add a leaf for `x`."""
        self._nodes.append(Node(len(self._nodes), _shape("x", x)))
        return self._nodes[-1]

    def nodes(self, op_type: OpType | None = None) -> list[Node]:
        """The nodes of one kind, or all of them, in the order in which they were added."""
        if op_type is not None and not isinstance(op_type, OpType):
            raise ConfigError(f"op_type must be an OpType, such as OpType.ATTENTION, got {op_type!r}")
        return [node for node in self._nodes if op_type in (None, node.op_type)]

    def backward(self, node: Node, grad: Array) -> Array:
        """Walk from `node` to its leaf, adding to every `Parameter.grad` on the way. Returns the leaf's gradient."""
        return self._walk(Pass.GRADIENT, node, grad, DEFAULT_CONFIG)

    def propagate_relevance(self, node: Node, relevance: Array, config: LRPConfig = DEFAULT_CONFIG) -> Array:
        """Walk from `node` to its leaf. Returns the leaf's relevance."""
        return self._walk(Pass.RELEVANCE, node, relevance, config)

    def gradient(self, node: Node) -> Array:
        """The gradient on `node`'s output in the latest `backward` that reached it."""
        return self._read(Pass.GRADIENT, node)

    def relevance(self, node: Node) -> Array:
        """The relevance on `node`'s output in the latest `propagate_relevance` that reached it."""
        return self._read(Pass.RELEVANCE, node)

    def _trace(
        self, module: Any, x: Array, parent: Node, call: Callable[[], tuple[Array, Record]]
    ) -> tuple[Array, Node]:
        self._check(parent)
        if _shape("x", x) != parent.shape:
            raise ShapeError(f"x must have the shape of its node, {parent.shape}, got {tuple(x.shape)}")
        y, record = call()
        node = Node(len(self._nodes), tuple(y.shape), module.op_type, module, parent)
        self._nodes.append(node)
        self._records[node] = record
        return y, node

    def _walk(self, kind: Pass, node: Node, signal: Array, config: LRPConfig) -> Array:
        self._check(node)
        name = "grad" if kind is Pass.GRADIENT else "relevance"
        has_shape(name, _shape(name, signal), *node.shape)
        start, signals, results, steps = node, {node: signal}, [], []
        while node.parent is not None:
            self._records[node].tape._check_reversible()  # before a user's module adds to its gradients
            steps.append((self._records[node], node.parent))
            node = node.parent
        for record, parent in steps:
            result = record.reverse(kind, [signal], config)
            results.append((record.tape.backend, result.gradients))
            signals[parent] = signal = result.signals[0]
        if start in self._records:  # the caller may refill its array
            backend = self._records[start].tape.backend
            signals[start] = backend.copy(backend.detach(signals[start]))
        for backend, gradients in results:  # only now, so that a walk that is refused half way changes nothing
            accumulate(backend, gradients)
        self._signals[kind].update(signals)
        return signal

    def _read(self, kind: Pass, node: Node) -> Array:
        self._check(node)
        if node not in self._signals[kind]:
            raise StateError(f"no {kind.value} has reached node {node.index}; walk the graph from a later node first")
        return self._signals[kind][node]

    def _check(self, node: Node) -> None:
        if not isinstance(node, Node) or self._nodes[node.index : node.index + 1] != [node]:
            raise ConfigError(f"node must be a node of this graph, got {node!r}")


def _shape(name: str, array: Array) -> tuple[int, ...]:
    if not hasattr(array, "shape"):
        raise DeviceError(f"{name} must be an array, got a {type(array).__name__}; convert it with hw.asarray")
    return tuple(array.shape)
