"""The module of an `Apply`, fitted to a model's stages."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from headwise import ConfigError, Module, to_numpy
from headwise._internal.passes import accepts_keyword
from headwise.ops import Keep, Tape, Value, narrow, reshape
from headwise_models._stages.autoencoder import SparseAutoencoder
from headwise_models._stages.catalog import Catalog, Entry
from headwise_models._stages.edits import Apply


class Place(NamedTuple):
    """A stage, or the one head or unit of it that a circuit's name means."""

    entry: Entry
    head: int | None
    unit: int | None

    def cut(self, tape: Tape, x: Value) -> Value:
        """From the stage as it is read. A head loses that axis, and a unit has a width of 1."""
        if self.head is not None:
            axes = tuple(axis for axis in self.entry.stage.axes if axis != "heads")
            return reshape(tape, narrow(tape, x, -2, self.head, self.head + 1), *x.shape[:-2], x.shape[-1], axes=axes)
        return x if self.unit is None else narrow(tape, x, -1, self.unit, self.unit + 1)


@dataclass(frozen=True, eq=False)
class AppliedModule:
    """Attributes:
    name: what its stages are named under.
    memory: the earlier stage that it reads too, as a transcoder does.
    """

    module: Module
    name: str
    place: Place
    memory: Place | None

    @classmethod
    def of(cls, edit: Apply, module: Module, catalog: Catalog, earlier: int) -> "AppliedModule":
        """`earlier` counts the modules that are applied under the same name before it."""
        place, memory = Place(*catalog.resolve(edit.stage)), None
        if isinstance(module, SparseAutoencoder):
            # Its error is added back, so the output would not show that it reads the wrong layer.
            if module.stage is not None and Place(*catalog.resolve(module.stage)) != place:
                raise ConfigError(
                    f"Apply({edit.stage!r}): this autoencoder was trained on {module.stage!r}. Apply it at sae.stage, "
                    "or load it with hook_name=None to use it elsewhere"
                )
            module = module._fitted(catalog)
        if (name := getattr(module, "input_stage", None)) is not None:
            who = f"Apply({edit.stage!r}): its module reads {name!r:.80}"
            if not isinstance(name, str) or not accepts_keyword(module, "memory") or type(module).wire is Module.wire:
                raise ConfigError(f"{who}, so that must be a stage's name, and its wire must take memory")
            if "keys" in (memory := Place(*catalog.resolve(name))).entry.stage.axes:
                raise ConfigError(f"{who}, but attention weights can only be read by run and explain")
            if not catalog.comes_before(memory.entry, place.entry):
                raise ConfigError(f"{who}, which does not come before that stage")
        return cls(module, f"{edit.stage}#{earlier + 1}" if earlier else edit.stage, place, memory)

    @cached_property
    def mixes_tokens(self) -> bool:
        """Whether a token's output depends on its place or on other tokens."""
        return self._changes_alone(2) or self.looks_ahead

    @cached_property
    def looks_ahead(self) -> bool:
        return self._changes_alone(0)

    def _changes_alone(self, token: int) -> bool:
        """Whether one of three random tokens has another output when it is run by itself."""
        if "tokens" not in self.place.entry.stage.axes:
            return False
        backend = self.module.backend

        def outputs(tokens: slice) -> Any:
            tape, rng, given = Tape(backend, Keep.NOTHING), np.random.default_rng(0), []
            for place in filter(None, (self.place, self.memory)):
                x = rng.normal(size=(1, 3, *place.entry.shape[2:]))[:, tokens]
                given.append(place.cut(tape, Value(backend.from_numpy(x, self.module.dtype))))
            options: dict[str, Any] = {"memory": given[1]} if self.memory else {}
            output = tape.run("", self.module, given[0], **options)
            return to_numpy(backend.widen(output.data))

        together, alone = outputs(slice(None))[:, token], outputs(slice(token, token + 1))[:, 0]
        rounding = float(backend.xp.finfo(backend.dtype(self.module.dtype)).eps) ** 0.5
        return bool(np.abs(together - alone).max() > rounding * np.abs(together).max())
