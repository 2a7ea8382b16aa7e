"""One torch call, as a rule sees it."""

import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor, nn

from headwise_torch._relevance.lineage import Lineage
from headwise_torch._relevance.nodes import Collector

_T = TypeVar("_T")
_SEQUENCES = (list, tuple)


class TensorMap(Generic[_T]):
    """A value for each tensor object, for as long as that lives. It is a few times as fast as torch's own."""

    def __init__(self) -> None:
        self.entries: dict[int, tuple[weakref.ref[Tensor], _T]] = {}

    def set(self, x: Tensor, value: _T) -> None:
        key, owner = id(x), weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := owner()) is not None:
                alive.entries.pop(key, None)

        self.entries[key] = weakref.ref(x, forget), value

    def get(self, x: object) -> _T | None:
        entry = self.entries.get(id(x))
        return None if entry is None else entry[1]

    def pop(self, x: object) -> _T | None:
        entry = self.entries.pop(id(x), None)
        return None if entry is None else entry[1]


class ResidualSum(NamedTuple):
    lineage: Lineage
    skip: Tensor
    skip_lineage: Lineage
    branch: Tensor


@dataclass
class Context:
    """The options of a recording, and the state that its rules share."""

    attention: str
    residual_gamma: float
    gamma: float | dict[nn.Module, float]
    collector: Collector = field(default_factory=Collector)
    residual_sums: TensorMap[ResidualSum] = field(default_factory=TensorMap)

    def layer_gamma(self) -> float:
        if not isinstance(self.gamma, dict):
            return self.gamma
        module = next(running_modules(), None)
        return 0.0 if module is None else self.gamma.get(module, 0.0)


@dataclass(slots=True)
class Operation:
    """A call with a live operand. Its other operands are detached. A rule may replace any of `args`.

    Attributes:
        lineages: by `id`, for each operand that depends on an input.
        target: the tensor that the call writes to, if it works in place.
        under_rules: calls a function of torch operations, each with its own rule.
    """

    context: Context
    name: str
    func: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    lineages: dict[int, Lineage]
    target: Tensor | None
    under_rules: Callable[..., Any]

    @property
    def parents(self) -> list[Lineage]:
        return list(self.lineages.values())

    @property
    def live(self) -> list[Tensor]:
        return [x for x in tensors_in((*self.args, *self.kwargs.values())) if self.is_live(x)]

    def is_live(self, x: object) -> bool:
        return (lineage := self.lineages.get(id(x))) is not None and not lineage.held

    def operands(self, *names: str) -> list[Any]:
        """The first arguments, which become positional. None stands for one that was not given."""
        if len(self.args) >= len(names):
            return self.args[: len(names)]
        for name in names[len(self.args) :]:
            if name not in self.kwargs:
                break
            self.args.append(self.kwargs.pop(name))
        return [*self.args[: len(names)], *map(self.kwargs.get, names[len(self.args) :])]

    def run(self, change: Callable[[Tensor], Tensor] | None = None) -> Any:
        """Make the call, with `change(x)` in the place of each live operand x."""
        if change is None:
            return self.func(*self.args, **self.kwargs)
        self.make_out_of_place()
        args, kwargs = map_tensors(lambda x: change(x) if self.is_live(x) else x, self.args, self.kwargs)
        return self.func(*args, **kwargs)

    def make_out_of_place(self) -> None:
        """From here on the call works on copies, and the caller writes the rule's result to `target`."""
        if self.target is None or self.args[0] is not self.target:
            return
        target, func, before = self.target, self.func, self.target.clone()
        if (lineage := self.lineages.pop(id(target), None)) is not None:
            self.lineages[id(before)] = lineage
        if lineage is None or lineage.held:
            before.detach_()
        self.args = [before if each is target else each for each in self.args]
        self.func = lambda x, *args, **kwargs: func(x.clone(), *args, **kwargs)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(value)
    return found


def floats_in(result: object) -> list[Tensor]:
    return [x for x in tensors_in((result,)) if x.is_floating_point() or x.is_complex()]


def map_tensors(
    change: Callable[[Tensor], Tensor], args: Iterable[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    mapped = [change(x) if isinstance(x, Tensor) else _mapped(change, x) for x in args]
    return mapped, {name: _mapped(change, x) for name, x in kwargs.items()} if kwargs else {}


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    return type(value)(_mapped(change, each) for each in value) if type(value) in _SEQUENCES else value


def running_modules() -> Iterator[nn.Module]:
    """The modules that have been called and have not returned, innermost first."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "_call_impl" and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module


def no_rule_message(operation: str, advice: str = "Give it one with headwise_torch.register_rule") -> str:
    modules, place = list(running_modules()), "outside any module"
    if modules:
        paths = {module: path for path, module in modules[-1].named_modules()}
        module = next(each for each in modules if each in paths)
        place = f"run by {type(module).__name__}" + (f" (at {paths[module]})" if paths[module] else "")
    return f"{operation}, {place}, has no relevance rule. {advice}"
