"""What every model has for reading and editing a run."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from headwise import MLA, ConfigError
from headwise.backend import Array
from headwise.checks import whole_number
from headwise.ops import Padding, Role, Tape
from headwise.passes import Keep, MarkOp, Observer, Stage
from headwise.services import progress
from headwise_models._errors import PromptError
from headwise_models._explaining.catalog import LOGITS, WEIGHT_AXES, Catalog
from headwise_models._explaining.editor import Editor, Places
from headwise_models._explaining.edits import Edits, listed
from headwise_models._explaining.explanation import check_map_size
from headwise_models._explaining.reading import BlockOutputs, Bypass, LensLayer, Reader, RunResult
from headwise_models._explaining.scores import Readout, finite_on_host
from headwise_models._networks.network import Feed, Network, enter, hidden_state

MASKS = ("padding_mask", "decoder_padding_mask")  # of a network's inputs, in order
_MOST_WEIGHTS = 1 << 30


class Batch(NamedTuple):
    """A caller's prompts or pictures. `fields` are those of `RunResult` that describe them."""

    feed: Feed
    fields: dict[str, Any]


class Readable:
    _network: Network
    _readout: Readout
    _reads_last_token = False  # so that the others need not go through the last block

    def stages(self) -> list[Stage]:
        """What `run` can read, in order. Each has a `name`, a `role`, a `layer` and the `axes` that it is read in."""
        return [entry.stage for entry in self._catalog.entries.values()]

    def run(self, prompts: Any, *, read: str | Iterable[str] = (), edit: Edits = (), **options: Any) -> RunResult:
        """Run one prompt or picture, or a list of them.

        Args:
            read: names of stages, or glob patterns such as "layers.*.output". A read sees the edited value.
            edit: a `Set`, an `Add` or a `Hide`, or a list of them, which apply in order.
            options: `chat` and `template_args`, or `pair`, as in `explain`.
        """
        names = self._catalog.matching(read) if read else []
        if "pairs" in options and "pair" not in options:  # as `explain_batch` spells it
            options["pair"] = options.pop("pairs")
        feed, fields = self._batch(prompts, None if names else 1, **options)
        rows, length = feed.arrays[0].shape[0], max(x.shape[1] for x in feed.arrays)
        maps = [entry.shape for name in names if (entry := self._catalog.entries[name]).stage.axes == WEIGHT_AXES]
        if fields:
            check_map_size(sum(shape[1] for shape in maps) * rows * length**2, _MOST_WEIGHTS, "in memory")
        reader = Reader(names, rows)
        observers = [*self._editing(edit, feed), *([reader] if names else [])]
        hidden = self._hidden(feed, observers)
        if self._reads_last_token and LOGITS not in names:
            hidden = hidden[:, -1:, ...]
        logits = self._head(hidden, observers)
        logits = logits[:, -1, :] if self._reads_last_token and logits.ndim == 3 else logits
        found = np.array(finite_on_host(self._network.backend, "logits", logits))
        return RunResult(logits=found, stages={name: reader.stages[name] for name in names}, **fields)

    def lens(self, prompt: Any, top: int = 5, *, at: int = -1, edit: Edits = (), **options: Any) -> list[LensLayer]:
        """Each layer's output, put straight through the model's final norm or pooling, and its head.

        Layers whose output does not fit those, as in an encoder before a decoder or on a finer grid, are left out.

        Args:
            top: how many of the likeliest tokens or labels to name.
            at: the token to look at, if each has logits of its own.
        """
        top, (feed, fields) = whole_number("top", top), self._batch(prompt, None, **options)
        if feed.arrays[0].shape[0] != 1:
            raise PromptError(f"lens takes one prompt, got {feed.arrays[0].shape[0]}")
        count = feed.arrays[-1].shape[1] if "tokens" in self._catalog.entries[LOGITS].stage.axes else 1
        if not -count <= whole_number("at", at, -count) < count:
            raise PromptError(f"at must be a token from {-count} to {count - 1}, got {at}")
        outputs, backend = BlockOutputs(), self._network.backend
        self._hidden(feed, [*self._editing(edit, feed), outputs])
        last, layers = max(outputs.layers), []

        def ended_after(layer: int) -> Array:
            tape = Bypass(backend, lambda index, _: outputs.layers[layer if index == last else index][1])
            hidden = enter(tape, self._network, feed)[1].data
            return self._readout.logits(hidden[:, at, :] if hidden.ndim == 3 else hidden)

        final_stage, final = outputs.layers[last]
        for layer, (stage, x) in outputs.layers.items():
            if stage.source == final_stage.source and x.shape == final.shape:
                logits = np.array(finite_on_host(backend, "logits", ended_after(layer))[0])
                ids = np.argsort(-logits, kind="stable")[:top].tolist()
                shares = self._readout.probabilities(logits.astype(np.float64))[ids].tolist()
                layers.append(LensLayer(layer, [self._output_name(i, fields) for i in ids], ids, shares, logits))
        return layers

    def _batch(self, prompts: Any, last: int | None, *_: Any, **options: Any) -> Batch:
        raise NotImplementedError

    def _trial(self) -> Feed:
        """The least that the network can run on."""
        raise NotImplementedError

    def _output_name(self, index: int, fields: dict[str, Any]) -> str:
        raise NotImplementedError

    @cached_property
    def _catalog(self) -> Catalog:
        catalog = Catalog()
        self._head(hidden_state(self._network, self._trial(), [catalog]), [catalog])
        return catalog

    def _editing(self, edit: Edits, feed: Feed, later: int = 0) -> list[Editor]:
        """The observer that makes `edit`, if there is any to make. Up to `later` tokens will follow the feed's."""
        if not (edits := listed(edit)):
            return []
        places: list[Places | None] = []
        for x, mask in zip(feed.arrays, MASKS, strict=False):
            padding = Padding.of(self._network.backend, feed.options.get(mask), *x.shape[:2])
            real = np.ones(x.shape[:2], bool) if padding is None else padding.real
            places.append(Places(real, later if len(places) == len(feed.arrays) - 1 else 0) if x.ndim == 3 else None)
        return [Editor(edits, self._catalog_for(feed), feed.arrays[0].shape[0], places)]

    def _catalog_for(self, feed: Feed) -> Catalog:
        """A picture of another size gives its stages other shapes."""
        x = feed.arrays[0]
        if x.ndim == 3 or x.shape[1] * x.shape[2] == self._catalog.entries[self._network.inputs[0]].shape[1]:
            return self._catalog
        catalog = Catalog()
        self._head(hidden_state(self._network, Feed([x[:1, ...]]), [catalog]), [catalog])
        return catalog

    def _can_cache(self, editors: Sequence[Editor]) -> bool:
        """Against a cache, latent attention never makes its keys and values, so they could not be edited."""
        roles = {self._catalog.entries[name].stage.role for editor in editors for name in editor.parts}
        if roles.isdisjoint((Role.KEYS, Role.VALUES)):
            return True
        return not any(isinstance(module, MLA) for _, module in self._network.named_modules())

    def _explainable(self, editors: list[Editor]) -> Editor | None:
        if editors and LOGITS in editors[0].parts:
            raise ConfigError("an explanation starts from the logits, so it cannot edit them; edit an earlier stage")
        return editors[0] if editors else None

    def _hidden(self, feed: Feed, observers: Sequence[Observer]) -> Array:
        with progress("running", len(self._network.layers), unit="layers") as step:
            return hidden_state(self._network, feed, observers, step)

    def _head(self, hidden: Array, observers: Sequence[Observer]) -> Array:
        logits = self._readout.logits(hidden)
        if not observers:
            return logits
        tape = Tape(self._network.backend, Keep.NOTHING, observers)
        axes = ("batch", *["tokens"] * (logits.ndim - 2), "width")
        return tape.apply(LOGITS, MarkOp(), tape.input(logits, axes, len(self._network.inputs) - 1)).data
