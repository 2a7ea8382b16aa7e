"""The contract that every module keeps."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from headwise._checks import check_bools, float_dtype, native_array
from headwise._devices import Device, get_backend
from headwise._errors import ConfigError, DTypeError, ShapeError, StateError, UnsupportedRuleError
from headwise._files import PathLike
from headwise._graph import Graph, Node
from headwise._inference import current_keep
from headwise._lrp import DEFAULT_CONFIG, LRPConfig
from headwise._modules import storage
from headwise._modules.foreign import ForeignOp
from headwise._op import Op, Pass
from headwise._op_type import OpType
from headwise._parameter import Parameter
from headwise._record import Record, accumulate, check_config
from headwise._tape import Keep, Observer, Reversed, Tape
from headwise._transfer import to_numpy
from headwise._value import Value
from headwise.backend import Array, Backend, NarrowWeight


class Module:
    """A function of one array, with parameters, a backward pass and a relevance pass.

    Attributes that are modules or parameters are found by themselves, in the order in which they were first set.
    A module of your own defines `wire`, with `headwise.ops`. Or it overrides `forward`, `backward` and
    `propagate_relevance`, and is then one step to whatever holds it. The option `memory` is a second input: `wire` gets
    it as a value of the tape.
    """

    op_type: ClassVar[OpType] = OpType.COMPOSITE
    # That `wire` applies the same ops to every new token, and changes nothing but its cache. It is not inherited.
    replayable: ClassVar[bool] = False
    _rules: ClassVar[tuple[str, ...]] = ("epsilon",)
    _is_foreign: ClassVar[bool] = False
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.partition(".")[0] == "headwise":
            return
        if vars(cls).keys() & {"forward", "backward", "propagate_relevance"}:
            cls._is_foreign = True
        if "propagate_relevance" in vars(cls):
            cls._rules = cls._rules or Module._rules
        elif "forward" in vars(cls):
            cls._rules = ()  # the inherited rule is for another function

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        # What `save` writes down.
        module._arguments = (tuple(map(_snapshot, args)), {name: _snapshot(value) for name, value in kwargs.items()})
        return module

    def __init__(self, *, device: Device = None, dtype: str = "float32") -> None:
        self._backend = get_backend(device)
        self._dtype = float_dtype(dtype, self._backend)
        self._training = True
        self._record: Record | None = None

    # The three passes

    def __call__(self, x: Array, **options: Any) -> Array:
        return self.forward(x, **options)

    def wire(self, tape: Tape, x: Value, *args: Any, **options: Any) -> Value:
        """Check the shape of `x`, and state the forward pass on `tape`. The reverse passes follow from it."""
        raise NotImplementedError(f"{type(self).__name__} must implement forward, or wire")

    def forward(self, x: Array, *args: Any, **options: Any) -> Array:
        """Run the module, and remember what the reverse passes need, unless under `inference()`."""
        if args:
            raise TypeError(f"{type(self).__name__} takes one array, and its options by keyword")
        return self._forward(x, **options)

    def backward(self, grad_output: Array) -> Array:
        """Return the gradient of the last input, and add to the `grad` of each trainable parameter.

        After a call with `memory`, it returns a pair: for the input and for the memory.
        """
        result = self._last_record().reverse(Pass.GRADIENT, [grad_output])
        accumulate(self._backend, result.gradients)
        return _one_or_pair(result)

    def propagate_relevance(self, relevance_out: Array, config: LRPConfig = DEFAULT_CONFIG) -> Array:
        """Return the relevance of the last input, in float32 or better, or a pair as `backward` does."""
        self._check_rule(config)
        return _one_or_pair(self._last_record().reverse(Pass.RELEVANCE, [relevance_out], config))

    def supports_lrp_rule(self, rule: str) -> bool:
        """Whether `propagate_relevance` implements this `LRPConfig.rule`."""
        return rule in self._rules and all(child.supports_lrp_rule(rule) for _, child in self._children())

    def forward_traced(self, x: Array, node: Node, graph: Graph, **options: Any) -> tuple[Array, Node]:
        """Run the module on `x`, which is the output of `node`, and add this call to `graph`."""
        if current_keep.get() is Keep.NOTHING:
            raise StateError("forward_traced must remember its call, so it cannot run under inference()")
        y, traced = graph._trace(self, x, node, lambda: self._record_call(x, options))
        return self._hand_back(y, x), traced

    # Parameters

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, under the name "", and every module inside it. A shared one is listed once."""
        found: dict[Module, str] = {self: ""}
        for name, child in self._children():
            for inner, module in child.named_modules():
                found.setdefault(module, _dotted(name, inner))
        return [(name, module) for module, name in found.items()]

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Every parameter with its dotted name, in a stable order. A shared one is listed once."""
        found: dict[Parameter, str] = {}
        for name, member in vars(self).items():
            if isinstance(member, Parameter):
                found.setdefault(member, name)
        for name, child in self._children():
            for inner, parameter in child.named_parameters():
                found.setdefault(parameter, _dotted(name, inner))
        return [(name, parameter) for parameter, name in found.items()]

    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in self.named_parameters()]

    def zero_grad(self) -> None:
        """Set every `grad` back to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def set_requires_grad(self, flag: bool, prefix: str = "") -> None:
        """Freeze or thaw the parameter named `prefix`, those under it, or all of them."""
        check_bools(flag=flag)
        named = dict(self.named_parameters())
        chosen = [p for name, p in named.items() if not prefix or f"{name}.".startswith(f"{prefix}.")]
        if prefix and not chosen:
            raise ConfigError(f"prefix {prefix!r} matches no parameter; the names are {_some(list(named))}")
        for parameter in chosen:
            parameter.requires_grad = bool(flag)

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """A copy of every parameter on the host, by name."""
        return {name: np.array(self._backend.to_numpy(p.stored), order="C") for name, p in self.named_parameters()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy in every parameter, from any backend's arrays. If anything does not fit, nothing changes."""
        if not isinstance(state, Mapping):
            raise ConfigError(f"state must be a mapping from names to arrays, got a {type(state).__name__}")
        named = dict(self.named_parameters())
        missing, unexpected = [n for n in named if n not in state], [str(n) for n in state if n not in named]
        if missing or unexpected:
            raise ConfigError(f"the state does not fit: missing {_some(missing)}; unexpected {_some(unexpected)}")
        loaded = {}
        for name, parameter in named.items():
            host = self._backend.to_numpy(state[name]) if self._backend.owns(state[name]) else state[name]
            host = to_numpy(host)
            if host.dtype.kind not in "iuf":
                raise DTypeError(f"{name} must hold real numbers, got dtype {host.dtype}")
            if host.shape != tuple(parameter.stored.shape):
                raise ShapeError(f"{name} must have shape {tuple(parameter.stored.shape)}, got {host.shape}")
            loaded[parameter] = self._backend.from_numpy(np.array(host, order="C"), self._dtype)
        for parameter, data in loaded.items():
            parameter.data = data
        for _, module in self.named_modules():
            module._forget()

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically, that `load_module` can open on any device."""
        storage.save(self, path)

    # Mode and place

    @property
    def is_training(self) -> bool:
        return self._training

    def set_training(self, flag: bool) -> None:
        for _, module in self.named_modules():
            module._training = bool(flag)

    @property
    def backend(self) -> Backend:
        return self._backend

    @property
    def device(self) -> str:
        return self._backend.name

    @property
    def dtype(self) -> str:
        return self._dtype

    def to(self, device: Device = None, dtype: str | None = None) -> Self:
        """Move parameters and gradients in place; None keeps the device or dtype. Records and caches are dropped."""
        source, target = self._backend, self._backend if device is None else get_backend(device)
        name = float_dtype(self._dtype if dtype is None else dtype, target)

        def move(array: Array | None) -> Array | None:
            if array is None:
                return None
            if isinstance(array, NarrowWeight):
                kept = name == "float32" and target.takes_narrow(array.stored_dtype)
                return array if kept else target.from_numpy(array.widened(), name)
            if target.owns(array):
                return target.cast(array, target.dtype(name))
            return target.from_numpy(source.to_numpy(array) if source.owns(array) else to_numpy(array), name)

        for parameter, data, grad in [(p, move(p.stored), move(p.grad)) for p in self.parameters()]:
            parameter.data, parameter.grad = data, grad
        for _, module in self.named_modules():
            module._backend, module._dtype = target, name
            module._forget()
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with no forward pass, whose record may hold what a backend cannot copy."""
        return {name: None if isinstance(member, Record | Op) else member for name, member in vars(self).items()}

    def __repr__(self) -> str:
        args, kwargs = self._arguments
        options = {k: v for k, v in kwargs.items() if k not in ("seed", "init", "device", "dtype")}
        options |= {"device": self.device, "dtype": self._dtype}
        return f"{type(self).__name__}({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in options.items())])})"

    # What the built-in modules implement and use

    def _forget(self) -> None:
        """Drop whatever was computed with the old parameters."""
        self._record = None

    def _children(self) -> Iterator[tuple[str, Module]]:
        return ((name, member) for name, member in vars(self).items() if isinstance(member, Module))

    def _wiring(self) -> Callable[..., Value]:
        if self._is_foreign:
            return lambda tape, x, **options: tape.apply("", ForeignOp(self, options), x)
        return self.wire

    def _forward(self, x: Array, **options: Any) -> Array:
        keep = current_keep.get()
        y, record = self._run(self.wire, x, options, keep)
        self._record = None if keep is Keep.NOTHING else record
        return y if keep is Keep.NOTHING else self._hand_back(y, x, options.get("memory"))

    def _hand_back(self, y: Array, x: Array, memory: Array | None = None) -> Array:
        weights = self.parameters()
        given = [x] if memory is None else [x, memory]
        return self._backend.hand_back(y, given + [p.stored for p in weights], any(p.requires_grad for p in weights))

    def _record_call(self, x: Array, options: dict[str, Any], *observers: Observer) -> tuple[Array, Record]:
        """A forward pass whose record goes to the caller."""
        y, record = self._run(self._wiring(), x, options, Keep.EVERYTHING, *observers)
        if not self._is_foreign:
            self._record = record
        return y, record

    def _run(
        self,
        wiring: Callable[..., Value],
        x: Array,
        options: dict[str, Any],
        keep: Keep,
        *observers: Observer,
    ) -> tuple[Array, Record]:
        backend = self._backend
        x = native_array("x", x, backend, self._dtype)
        for name, parameter in self.named_parameters():
            if self._dtype != "float32" or not isinstance(parameter.stored, NarrowWeight):
                native_array(name, parameter.data, backend, self._dtype)
        tape = Tape(backend, keep, observers)
        # The record has its own input and output, so that the caller may go on with `x += m(x)`.
        sources = [tape.input(backend.copy(x) if tape.recording else x)]
        if options.get("memory") is not None and wiring == self.wire:
            memory = native_array("memory", options["memory"], backend, self._dtype)
            sources.append(tape.input(backend.copy(memory) if tape.recording else memory, source=1))
            options = options | {"memory": sources[1]}
        result = wiring(tape, sources[0], **options)
        tape.commit()
        record = Record(tape, sources, [result], self._check_rule)
        return backend.copy(result.data) if tape.recording else result.data, record

    def _last_record(self) -> Record:
        if self._is_foreign and type(self).wire is Module.wire:
            raise NotImplementedError(f"{type(self).__name__} must implement backward")
        if self._record is None:
            raise StateError(
                f"{type(self).__name__} has no forward pass to reverse; call it first, outside inference()"
            )
        return self._record

    def _check_rule(self, config: LRPConfig) -> None:
        rule = check_config(config).rule
        if not self.supports_lrp_rule(rule):
            lacking = [(name, m) for name, m in self.named_modules() if not m.supports_lrp_rule(rule)]
            own_fault = [(name, m) for name, m in lacking if rule not in m._rules]
            name, module = own_fault[0] if own_fault else lacking[-1]
            where = f" (at {name})" if name else ""
            raise UnsupportedRuleError(f"{type(module).__name__}{where} does not implement the relevance rule {rule!r}")


def load_module(path: PathLike, *, device: Device = None, dtype: str | None = None) -> Module:
    """Open what `Module.save` wrote. Without `dtype`, it keeps the saved one, or float32 if the device lacks that."""
    module: Module = storage.load(path, get_backend(device))
    return module if dtype is None else module.to(dtype=dtype)


def accepts_keyword(module: Module, option: str, *, unnamed: bool = False) -> bool:
    """Whether the module's call names this keyword; or, with `unnamed`, has `**options` that would let it through."""
    names, is_open = _keywords(type(module).forward if module._is_foreign else type(module).wire)
    return option in names or (unnamed and is_open)


@cache
def _keywords(function: Callable[..., object]) -> tuple[frozenset[str], bool]:
    arguments = inspect.signature(function).parameters
    return frozenset(arguments), any(each.kind is each.VAR_KEYWORD for each in arguments.values())


def _one_or_pair(result: Reversed) -> Array:
    return result.signals[0] if len(result.signals) == 1 else tuple(result.signals)


def _snapshot(argument: object) -> object:
    """The caller may go on to change a list or a dict."""
    return argument.copy() if isinstance(argument, list | dict) else argument


def _dotted(outer: str, inner: str) -> str:
    return f"{outer}.{inner}" if inner else outer


def _some(names: list[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more or "none"
