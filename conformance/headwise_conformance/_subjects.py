"""What the generic checks run: a module, a function or a kernel, with its inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import headwise as hw
from headwise._internal.passes import record
from headwise.backend import Array
from headwise.ops import Pass
from headwise_conformance._trial import Host, Side, Trial

Arrays = dict[str, Array]
Hosts = dict[str, Host]
Draw = Callable[[Trial], Hosts]


@dataclass(frozen=True)
class Run:
    """One forward pass. A reverse pass takes a signal for each output and gives one for each array, by name."""

    outputs: Arrays
    backward: Callable[[Arrays], Arrays]
    relevance: Callable[[Arrays, hw.LRPConfig], Arrays] | None = None
    modified_gradient: Callable[[Arrays, hw.LRPConfig], Arrays] | None = None


class Subject(ABC):
    """Attributes:
    name: the middle of its cases' names.
    size: its longest length or width.
    wide: the arrays and outputs that are float32 when the rest has 16 bits.
    table: the table of which it is a row, if any.
    """

    name: str
    size: int
    wide: Sequence[str] = ()
    table = ""

    @abstractmethod
    def draw(self, trial: Trial) -> Hosts:
        """Every array that has a gradient, parameters included."""

    @abstractmethod
    def start(self, side: Side, arrays: Arrays) -> Run:
        """The forward pass, on arrays that are on the side's backend."""

    def dtype(self, side: Side, name: str) -> str:
        return side.wide if name in self.wide else side.dtype

    def put(self, side: Side, hosts: Mapping[str, Host]) -> Arrays:
        return {name: side.put(host, self.dtype(side, name)) for name, host in hosts.items()}

    def run(self, side: Side, hosts: Mapping[str, Host]) -> Run:
        return self.start(side, self.put(side, hosts))


class Layer(Subject):
    """A module on an input of `shape`. Its arrays are "x" and its parameters, and its output is "output".

    Args:
        build: takes `device=` and `dtype=`, and `seed=` unless `weights` is false. Usually a `functools.partial`.
        options: of each call. NumPy arrays among them go to the backend.
    """

    def __init__(
        self, name: str, build: Callable[..., Any], shape: tuple[int, ...], *, weights: bool = True, **options: Any
    ) -> None:
        self.name, self.shape, self.size, self.options = name, shape, max(shape), options
        self._build, self._seed = build, {"seed": 0} if weights else {}

    def draw(self, trial: Trial) -> Hosts:
        hosts = {"x": trial.normal(*self.shape)}
        for name, start in self._build(**trial.reference.place, **self._seed).state_dict().items():
            spread = 0.2 if start.ndim < 2 else 0.3 / start.shape[-1] ** 0.5  # no bias stays 0, no norm weight 1
            hosts[name] = trial.rounded(start + trial.rng.normal(0, spread, start.shape))
        return hosts

    def module(self, side: Side, arrays: Arrays, **arguments: Any) -> Any:
        """The module, with its parameters from `arrays`, and any further arguments of its constructor."""
        module = self._build(**side.place, **self._seed, **arguments)
        for name, parameter in module.named_parameters():
            parameter.data = arrays[name]
        return module

    def start(self, side: Side, arrays: Arrays, **options: Any) -> Run:
        module = self.module(side, arrays)
        output, call = record(module, arrays["x"], **_placed(side, self.options | options))

        def backward(grads: Arrays) -> Arrays:
            module.zero_grad()
            return {"x": module.backward(grads["output"])} | {n: p.grad for n, p in module.named_parameters()}

        def modified(grads: Arrays, config: hw.LRPConfig) -> Arrays:
            return {"x": call.reverse(Pass.MODIFIED_GRADIENT, [grads["output"]], config).signals[0]}

        return Run(
            {"output": output},
            backward,
            lambda signals, config: {"x": module.propagate_relevance(signals["output"], config)},
            modified,
        )


class Function(Subject):
    """A function of `hw.functional`.

    Args:
        draw: gives its arrays by name, in the order of the signature.
        wrt: those of them that are keyword arguments.
        outputs: a name for each output.
        options: the other keyword arguments. NumPy arrays among them go to the backend.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        draw: Draw,
        size: int,
        *,
        wrt: Sequence[str] = (),
        outputs: Sequence[str] = ("output",),
        wide: Sequence[str] = (),
        **options: Any,
    ) -> None:
        self.name, self.size, self.wide, self.options = name, size, wide, options
        self._function, self._draw, self._wrt, self._outputs = function, draw, wrt, outputs

    def draw(self, trial: Trial) -> Hosts:
        return self._draw(trial)

    def start(self, side: Side, arrays: Arrays) -> Run:
        positional = [name for name in arrays if name not in self._wrt]
        keywords = {name: arrays[name] for name in self._wrt} | _placed(side, self.options)
        result, pull = hw.functional.vjp(
            self._function, *(arrays[name] for name in positional), wrt=self._wrt, device=side.backend, **keywords
        )
        single = len(self._outputs) == 1

        def each(signals: Arrays) -> list[Array]:
            return [signals.get(name) for name in self._outputs]

        def given(signals: Arrays) -> Any:
            return each(signals)[0] if single else tuple(each(signals))

        def named(signals: Sequence[Array]) -> Arrays:
            return dict(zip([*positional, *self._wrt], signals, strict=True))

        return Run(
            dict(zip(self._outputs, [result] if single else result, strict=True)),
            lambda grads: named(pull.backward(given(grads))),
            lambda signals, config: named(pull.propagate_relevance(given(signals), config)),
            lambda grads, config: named(pull.record.reverse(Pass.MODIFIED_GRADIENT, each(grads), config).signals),
        )


def on_host(side: Side, arrays: Arrays) -> Hosts:
    return {name: side.get(array) for name, array in arrays.items()}


def _placed(side: Side, options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: side.put(value) if isinstance(value, np.ndarray) else value for name, value in options.items()}
