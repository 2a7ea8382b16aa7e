"""One forward pass under the relevance rules, and reverse passes over it."""

import sys
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import torch
from torch import Tensor, nn

from headwise import ConfigError, DTypeError, LRPConfig, ShapeError, StateError
from headwise._internal.checks import finite_number, whole_number
from headwise_torch._modes import relevance_mode
from headwise_torch._relevance.lineage import Lineage, elementwise
from headwise_torch._relevance.mode import RuleMode
from headwise_torch._relevance.nodes import Backward, attach, widened
from headwise_torch._relevance.operation import Context

Gamma = float | Mapping[nn.Module, float]


def relevance(
    fn: Callable[..., Tensor],
    *inputs: Tensor,
    attention: str = "attnlrp",
    residual_gamma: float = 0.0,
    gamma: Gamma = 0.0,
) -> Any:
    """How much each element of each input adds to the scalar `fn(*inputs)`, by AttnLRP or CP-LRP.

    It returns a tensor in the shape of the input, in float32 or better, or a tuple of them for several inputs. The
    options are those of `Recording`.
    """
    if not inputs:
        raise ConfigError("relevance needs at least one input after fn")
    with Recording(attention=attention, residual_gamma=residual_gamma, gamma=gamma) as recording:
        score = fn(*(recording.input(index, x) for index, x in enumerate(inputs)))
    if not isinstance(score, Tensor) or score.numel() != 1:
        found = f"the shape {tuple(score.shape)}" if isinstance(score, Tensor) else f"a {type(score).__name__}"
        raise ShapeError(f"fn must return a tensor with one element, such as a logit; got {found}")
    result = recording.backward(score, retain_graph=False)
    return result.relevance(0) if len(inputs) == 1 else tuple(map(result.relevance, range(len(inputs))))


@dataclass(frozen=True)
class ReversePass:
    """What `Recording.backward` returns.

    Attributes:
        values: each input and kept tensor, by its key.
        gradients: the modified gradient on each of them, and zeros where none came.
        absorbed: (rows,), on the CPU in float64: the relevance that the softmaxes took in and did not pass on.
            None unless `rows` was given.
    """

    values: Mapping[Hashable, Tensor]
    gradients: Mapping[Hashable, Tensor]
    absorbed: Tensor | None

    def relevance(self, key: Hashable) -> Tensor:
        """The value times its modified gradient, in float32 or better."""
        return widened(self.values[key]) * self.gradients[key]


class Recording:
    """Within its `with` block, and on that thread alone, torch's operations run under the relevance rules.

    Args:
        attention: "attnlrp", or "cplrp", which holds attention weights and gates constant.
        residual_gamma: how much a residual sum favours the term that has its sign. 0 is the epsilon rule.
        gamma: the same for the terms of linear layers and convolutions. A mapping gives it for some modules and those
            inside them; a later entry wins, and other modules get 0.

    Attributes:
        values: a copy of each input and kept tensor, by its key.
    """

    def __init__(self, *, attention: str = "attnlrp", residual_gamma: float = 0.0, gamma: Gamma = 0.0) -> None:
        attention = LRPConfig(attention=attention).attention
        self._context = Context(attention, _not_negative("residual_gamma", residual_gamma), _by_module(gamma))
        self._mode, self._stack, self._lock = RuleMode(self._context), ExitStack(), threading.Lock()
        self._state = "new"
        self.values: dict[Hashable, Tensor] = {}

    def __enter__(self) -> Self:
        if self._state != "new" or relevance_mode() is not None:
            raise StateError("a Recording runs one forward pass, and not inside another Recording")
        self._state = "running"
        for context in (torch.inference_mode(False), torch.enable_grad(), self._mode):
            self._stack.enter_context(context)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        self._mode.liveness.follow_stack(None)
        self._release_buffers()
        self._state = "recorded"

    @property
    def is_active(self) -> bool:
        """Whether this thread is in the forward pass, or in a checkpoint's second run of a part of it."""
        return relevance_mode() is self._mode

    @property
    def is_recomputing(self) -> bool:
        """Whether this thread is in a checkpoint's second run, in which forward hooks fire again."""
        return self.is_active and self._mode.liveness.in_reverse

    def input(self, key: Hashable, x: Tensor) -> Tensor:
        """Mark `x` as an input: relevance stops there. Go on with the tensor that is returned."""
        return self._watch(key, x, is_input=True)

    def keep(self, key: Hashable, x: Tensor) -> Tensor:
        """Keep `x` and its modified gradients. Go on with the tensor that is returned."""
        return self._watch(key, x, is_input=False)

    def apply(self, function: Callable[..., tuple[Tensor, Backward]], x: Tensor, *others: Tensor) -> Tensor:
        """A step on `x` that runs outside the rules, and has a way back of its own.

        `function(x, *others)` gets detached tensors. It returns a tensor to go on with, and a function from the
        modified gradient on that to one on each of its arguments.
        """
        liveness, inputs = self._mode.liveness, (x, *others)
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            liveness.follow_stack(sys._getframe())
            source, flags = liveness.lineage(x), [*map(liveness.is_live, inputs)]
            with torch.no_grad():
                output, backward = function(*(each.detach() for each in inputs))
            if source is None or source.held:
                return output
            live = list(compress(inputs, flags))
            result = attach(output.detach(), live, lambda grad: list(compress(backward(grad), flags)))
            liveness.tag(result, elementwise([source]))
            return result

    def backward(
        self,
        output: Tensor | Sequence[Tensor],
        seed: Tensor | Sequence[Tensor] | None = None,
        *,
        rows: int | None = None,
        retain_graph: bool = True,
    ) -> ReversePass:
        """Explain the score `(output * seed).sum()`, or the sum of several such. A scalar needs no seed.

        `output` must have been computed inside the `with` block. With `rows`, the size of the batch, the result has
        `absorbed`. `retain_graph=False` frees the activations on the way, and allows no further pass.
        """
        outputs = [output] if isinstance(output, Tensor) else list(output)
        seeds = [None] * len(outputs) if seed is None else [seed] if isinstance(seed, Tensor) else list(seed)
        if len(seeds) != len(outputs):
            raise ConfigError(f"seed must have a tensor for each of the {len(outputs)} outputs, got {len(seeds)}")
        rows = None if rows is None else whole_number("rows", rows)
        liveness, collector = self._mode.liveness, self._context.collector
        with self._lock, torch.inference_mode(False):
            if self._state != "recorded":
                when = "after a pass with retain_graph=False" if self._state == "freed" else "until its block has ended"
                raise StateError(f"a Recording has no reverse pass {when}")
            pairs = [(y, _checked_seed(y, each)) for y, each in zip(outputs, seeds, strict=True)]
            if not (pairs := [pair for pair in pairs if liveness.is_live(pair[0])]):
                raise StateError(
                    "the score depends on no input, or only through values that the rules hold constant, such as a "
                    "sigmoid or a detached tensor. Explain a logit, and not a probability"
                )
            collector.gradients, collector.absorbed, collector.rows, liveness.in_reverse = {}, [], rows, True
            self._state = "recorded" if retain_graph else "freed"
            try:
                with self._mode:
                    torch.autograd.backward(*zip(*pairs, strict=True), retain_graph=retain_graph)  # type: ignore[misc,arg-type]
            finally:
                liveness.in_reverse = False
                liveness.follow_stack(None)
                self._release_buffers()
            found, collector.gradients = collector.gradients, {}
            gradients = {key: found[key] if key in found else torch.zeros_like(x) for key, x in self.values.items()}
            return ReversePass(self.values, gradients, None if rows is None else _total(collector.absorbed, rows))

    def _watch(self, key: Hashable, x: Tensor, is_input: bool) -> Tensor:
        if not self.is_active:  # a hook also fires for other threads that run the model
            return x
        liveness = self._mode.liveness
        with torch._C.DisableTorchFunction(), torch.inference_mode(False):
            if not isinstance(x, Tensor) or not x.is_floating_point():
                found = x.dtype if isinstance(x, Tensor) else type(x).__name__
                raise DTypeError(
                    f"{'input' if is_input else 'kept value'} {key!r} must be a floating-point tensor, got {found}. "
                    "For token ids, take the embeddings"
                )
            liveness.follow_stack(sys._getframe())
            call = liveness.call
            while call is not None:
                call.is_self_contained, call = False, call.outer
            if not liveness.in_reverse:
                if key in self.values:
                    raise ConfigError(f"the key {key!r} is in use already")
                self.values[key] = x.detach().clone()
            source, collector = liveness.lineage(x), self._context.collector
            if is_input:
                anchor = torch.empty(0, requires_grad=True)
                result, lineage = collector.watch(key, x.detach().clone(), anchor, passes_on=False), Lineage()
            elif source is None or source.held:
                return x
            else:
                result, lineage = collector.watch(key, x.detach(), x, passes_on=True), elementwise([source])
            liveness.tag(result, lineage)
            return result

    def _release_buffers(self) -> None:
        while self._mode.written_buffers:
            self._mode.written_buffers.pop().detach_()


def _not_negative(name: str, value: object) -> float:
    if (number := finite_number(name, value)) < 0:
        raise ConfigError(f"{name} must not be negative, got {value}")
    return number


def _by_module(gamma: Gamma) -> float | dict[nn.Module, float]:
    if not isinstance(gamma, Mapping):
        return _not_negative("gamma", gamma)
    if others := [key for key in gamma if not isinstance(key, nn.Module)]:
        raise ConfigError(f"the keys of gamma must be torch modules, got {others[0]!r:.200}")
    return {part: _not_negative("gamma", value) for module, value in gamma.items() for part in module.modules()}


def _checked_seed(output: Tensor, seed: Tensor | None) -> Tensor:
    if not isinstance(output, Tensor) or not isinstance(seed, Tensor | None):
        raise ConfigError(f"output and seed must be tensors, got a {type(output).__name__} and a {type(seed).__name__}")
    if output.shape != (output.shape if seed is None else seed.shape) or (seed is None and output.numel() != 1):
        found = None if seed is None else tuple(seed.shape)
        raise ShapeError(f"seed must have its output's shape {tuple(output.shape)}, got {found}")
    return torch.ones_like(output) if seed is None else seed.detach().to(output.device, output.dtype)


def _total(parts: Sequence[Tensor], rows: int) -> Tensor:
    """With one download from each device."""
    total = torch.zeros(rows, dtype=torch.float64, device="cpu")
    for device in {part.device for part in parts}:
        total += torch.stack([part for part in parts if part.device == device]).cpu().double().sum(0)
    return total
