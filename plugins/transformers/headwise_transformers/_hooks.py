"""Shows a model's stages to headwise's observers, through hooks that last for one pass.

Each stage is put on a small tape of its own, so reads, edits and sums of relevance are those of the native engine.
"""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import Cache

from headwise import Backend, LRPConfig, get_backend
from headwise.ops import Keep, Pass, Tape
from headwise_models.engine import Call, Editor, StageReachedError
from headwise_transformers._block_sites import Site
from headwise_transformers._runner import Runner
from headwise_transformers._structure import Lookup, Structure


class EndedEarlyError(Exception):
    """An observer has ended the pass, at the stage `output`."""

    def __init__(self, output: Tensor) -> None:
        self.output = output


@cache
def backend_on(device: torch.device) -> Backend:
    return get_backend("torch" if device.type == "cpu" else f"torch:{device}")


def _copied(cache: Any) -> Any:
    """With the same tensors. Prefix tuning gives a block a cache, which its second run must find as its first did."""
    found = copy(cache)
    found.__dict__.update({name: _copied(part) for name, part in vars(cache).items() if isinstance(part, Cache)})
    found.layers = [*map(copy, getattr(cache, "layers", ()))]
    return found


class Hooks:
    """Args:
    recording: a `headwise_torch.Recording` or its like, for a pass that has a way back of this `kind` and `config`.
    recomputed: the modules that keep only their inputs.

    Attributes:
        lookups: those that were marked as inputs of the recording, by their keys there.
        on_embedding: called with the number of tokens that the last source is given, before any observer.
    """

    def __init__(
        self,
        runner: Runner,
        structure: Structure,
        call: Call,
        recording: Any = None,
        kind: Pass = Pass.MODIFIED_GRADIENT,
        config: LRPConfig | None = None,
        recomputed: Collection[nn.Module] = (),
    ) -> None:
        self._runner, self._structure, self._call, self._recording = runner, structure, call, recording
        self._kind, self._config, self._recomputed = kind, config or LRPConfig(), recomputed
        self._editor = next((each for each in call.observers if isinstance(each, Editor)), None)
        self._keep = Keep.EVERYTHING if kind is Pass.GRADIENT else Keep.RESIDUAL_SUMS
        self._in_encoder, self._rows, self._earlier = False, call.batch.size, dict[str, Tensor]()
        self.lookups, self._uses = dict[Any, Lookup](), Counter[Any]()
        self.on_embedding: Callable[[int], None] = lambda count: None

    @contextmanager
    def installed(self) -> Iterator[None]:
        """They act for this thread alone, and in a reverse pass for whichever thread autograd runs it on."""
        self._thread, structure = threading.get_ident(), self._structure
        with self._runner.borrowed(), ExitStack() as undo:
            if (encoder := self._runner.encoder) is not None:
                undo.enter_context(encoder.register_forward_pre_hook(partial(self._note_side, True)))
                undo.enter_context(encoder.register_forward_hook(partial(self._note_side, False), always_call=True))
            for module in {module for module, _ in structure.lookups}:
                undo.enter_context(module.register_forward_hook(self._looked_up))
            for site in filter(self._is_wanted, structure.sites):
                if site.argument is None:
                    undo.enter_context(site.module.register_forward_hook(partial(self._after, site)))
                else:
                    undo.enter_context(
                        site.module.register_forward_pre_hook(partial(self._before, site), with_kwargs=True)
                    )
            for block in structure.blocks:
                undo.enter_context(block.register_forward_hook(self._count_block))
            for module in self._recomputed:
                own = vars(module).get("forward")  # accelerate puts its own there
                undo.callback(partial(setattr, module, "forward", own) if own else partial(delattr, module, "forward"))
                module.forward = partial(self._checkpointed, module.forward)
            yield

    @property
    def _is_ours(self) -> bool:
        return threading.get_ident() == self._thread or self._is_recomputing

    @property
    def _is_recomputing(self) -> bool:
        return self._recording is not None and bool(self._recording.is_recomputing)

    def _is_wanted(self, site: Site) -> bool:
        return any(observer.wants(site.stage) for observer in self._call.observers)

    def _note_side(self, in_encoder: bool, *_: Any) -> None:
        if self._is_ours:
            self._in_encoder = in_encoder

    def _count_block(self, *_: Any) -> None:
        if self._is_ours and not self._is_recomputing:
            self._call.step()

    def _checkpointed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_ours:
            return forward(*args, **kwargs)
        in_encoder, caches = self._in_encoder, {k: _copied(v) for k, v in kwargs.items() if isinstance(v, Cache)}

        def run(*args: Any) -> Any:
            self._in_encoder = in_encoder
            return forward(*args, **kwargs | {k: _copied(v) for k, v in caches.items() if self._is_recomputing})

        return checkpoint(run, *args, use_reentrant=False)

    def _looked_up(self, module: nn.Module, args: Any, x: Any) -> Any:
        lookup = self._structure.lookups.get((module, self._in_encoder))
        if lookup is None or not self._is_ours or not isinstance(x, Tensor):
            return x
        mask = self._call.batch.masks[lookup.source]
        if self._recording is not None and mask is not None:
            if lookup.axis is not None and (x.ndim <= lookup.axis + 1 or x.shape[lookup.axis] < mask.shape[1]):
                return x  # some single row, such as a pad's
            if lookup.axis is None and self._rows > 1:  # so that each row has a share of its own
                x = x.expand(self._rows, *x.shape[-2:])
            self._uses[module] += 1
            key = (module, self._uses[module])
            if not self._is_recomputing:
                self.lookups[key] = lookup
            x = self._recording.input(key, x)
        if lookup.site is None or x.ndim != 3:
            return x
        self._rows = len(x)  # a beam search has more than the batch
        if lookup.source == len(self._call.batch.masks) - 1:
            self.on_embedding(x.shape[1])
        return self._observed(lookup.site, x) if self._is_wanted(lookup.site) else x

    def _after(self, site: Site, module: nn.Module, args: Any, output: Any) -> Any:
        if not self._is_ours:
            return output
        if isinstance(output, Tensor):
            return self._observed(site, output)
        return type(output)([self._observed(site, output[0]), *output[1:]])

    def _before(self, site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_ours:
            return None
        if isinstance(place := site.argument, int):
            return (*args[:place], self._observed(site, args[place]), *args[place + 1 :]), kwargs
        return args, kwargs | {str(place): self._observed(site, kwargs[str(place)])}

    def _observed(self, site: Site, x: Tensor) -> Tensor:
        changes = self._editor.plan.changes.get(site.stage.name, ()) if self._editor else ()
        names = [each.applied.memory.entry.stage.name for each in changes if each.applied and each.applied.memory]
        earlier, ended = [self._earlier[name].to(x.device) for name in names], list[bool]()
        run = partial(self._on_a_tape, site, names, ended)
        y: Tensor = run(x, *earlier)[0] if self._recording is None else self._recording.apply(run, x, *earlier)
        if ended:
            raise EndedEarlyError(y)
        if self._editor and site.stage.name in self._editor.inputs:
            self._earlier[site.stage.name] = self._laid_out(site, y).clone()
        return y

    def _laid_out(self, site: Site, x: Tensor) -> Tensor:
        return x.reshape(len(x) if x.ndim == 3 else self._rows, -1, *site.tail)

    def _on_a_tape(
        self, site: Site, names: Sequence[str], ended: list[bool], x: Tensor, *earlier: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], Sequence[Tensor]]]:
        stage, editor, backend, again = site.stage, self._editor, backend_on(x.device), self._is_recomputing
        observers = [editor] if again and editor else [] if again else self._call.observers
        tape = Tape(backend, Keep.NOTHING if self._recording is None or again else self._keep, observers)
        sources = [tape.input(self._laid_out(site, x), stage.axes, stage.source), *map(tape.input, earlier)]
        if editor is not None:
            editor.inputs |= dict(zip(names, sources[1:], strict=True))
        try:
            result = tape.show(stage, sources[0])
        except StageReachedError as stop:
            result = stop.output
            ended.append(True)
        is_edited, shapes = result.data is not sources[0].data, [each.shape for each in (x, *earlier)]

        def backward(grad: Tensor) -> Sequence[Tensor]:
            signal = backend.widen(grad) if is_edited and self._kind is not Pass.GRADIENT else grad
            signals = tape.reverse(self._kind, [(result, signal.reshape(result.shape))], sources, self._config).signals
            return [each.reshape(shape).to(grad.dtype) for each, shape in zip(signals, shapes, strict=True)]

        y = result.data if ended else result.data.reshape(x.shape)
        return y.clone() if site.is_overwritten and tape.recording else y, backward
