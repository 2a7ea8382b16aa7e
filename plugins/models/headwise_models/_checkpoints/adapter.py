"""A LoRA adapter, merged into its base's tensors as they are read."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import Module
from headwise_models._checkpoints.adapter_settings import AdapterSettings
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.filling import Finder, Weight, named_weights
from headwise_models._checkpoints.table import Place, Table
from headwise_models._checkpoints.tensor_file import Alias, TensorFile, Tensors, widened
from headwise_models._errors import CheckpointError, UnsupportedModelError

_KEY = re.compile(r"(.*?)(?:\.base_layer)?\.(lora_(?:[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)|\w+)")
_WRAPPER = re.compile(r"\.modules_to_save\.[^.]+")
_MERGE_IT = "is not implemented; merge it with PEFT"


@dataclass(frozen=True)
class _Sum:
    """A tensor plus `scale` times a product of the adapter's. DoRA then gives each row the length in `magnitude`."""

    base: Tensors
    factors: Sequence[Alias]
    scale: float
    transposed: bool = False
    magnitude: Alias | None = None

    def shape(self, name: str) -> tuple[int, ...]:
        return self.base.shape(name)

    def stored(self, name: str) -> NDArray[Any]:
        whole = widened(self.base.stored(name))
        first, *rest = (widened(factor.stored(name)).astype(whole.dtype) for factor in self.factors)
        rows = whole.T if self.transposed else whole
        rows += self.scale * (first @ rest[0] if rest else first)
        if self.magnitude is not None:
            rows *= (widened(self.magnitude.stored(name)) / np.linalg.norm(rows, axis=1))[:, None]
        return whole


class _Target(NamedTuple):
    """One of the network's weights, and each place where a checkpoint may keep it."""

    weight: Weight
    places: list[Place]


class Adapted(Checkpoint):
    """`base` with an adapter, whose tensors have `names`. Call `match`, and then `merge`.

    An adapter names modules as transformers has them in memory, which is often not how the base's file names them.
    The family's table knows both spellings.

    Attributes:
        untouched: the base's tensors that the adapter leaves alone.
    """

    def __init__(self, base: Checkpoint, settings: AdapterSettings, tensors: Tensors, names: Sequence[str]) -> None:
        super().__init__(base.source)
        self.update_config(**base.config)
        self.settings, self.base, self.untouched = settings, base, set[str]()
        self.source.is_whole = False
        self._parts = defaultdict[str, dict[str, Alias]](dict)
        for key in names:
            # Of a module that was trained whole, PEFT may also save the frozen original, and the copy a second time.
            if ".original_module." in key or ((own := _WRAPPER.sub("", key)) != key and own in names):
                continue
            if (found := _KEY.fullmatch(re.sub(r"\.modules_to_save|(?<=magnitude_vector)\.weight$", "", key))) is None:
                raise CheckpointError(f"the adapter's tensor {key} belongs to no module")
            if found[2] in self._parts[found[1]]:
                raise UnsupportedModelError(f"modules_to_save within one another, at {found[1]}, {_MERGE_IT}")
            self._parts[found[1]][found[2]] = Alias(tensors, key)
        if not any(part.startswith("lora_") for parts in self._parts.values() for part in parts):
            raise CheckpointError("the adapter has no LoRA tensors")

    @cached_property
    def shards(self) -> dict[str, Tensors]:
        return dict(self.base.shards)

    @cached_property
    def weight_files(self) -> list[TensorFile]:
        return self.base.weight_files

    def match(self, network: Module, table: Table, prefixes: Sequence[str], unused: str) -> None:
        """Find the network's weight for each of the adapter's tensors. The arguments are those of `Plan`."""
        finder, by_spelling = Finder(self.base, table, prefixes), dict[str, _Target]()
        self._by_name = {w.name: _Target(w, finder.spellings(w.name, w.shape)) for w in named_weights(network)}
        for target in self._by_name.values():
            for place in target.places:
                by_spelling.setdefault(place.tensor, target)
        self._targets: dict[tuple[str, str], _Target] = {}
        for module, parts in self._parts.items():
            for part in {_changed_by(part) for part in parts}:
                name = f"{module.removeprefix('base_model.model.')}.{part}"
                others = (finder.prefix + name.removeprefix(p) for p in (*prefixes, "") if name.startswith(p))
                if found := next((by_spelling[each] for each in (name, *others) if each in by_spelling), None):
                    self._targets[module, part] = found
                elif part == "bias" and "lora_B.bias" in parts:
                    raise UnsupportedModelError(f"lora_bias for {module}, which has no bias, {_MERGE_IT}")
                elif not re.fullmatch(unused, name):  # such as an image encoder, which text does not pass through
                    raise self._for_another_base(f"it changes {name}, which is not there")

    def new_sizes(self) -> dict[str, int]:
        """The rows of those weights that the adapter replaces with more or fewer: new labels, or added tokens."""
        return {
            target.weight.name: rows
            for (module, part), target in self._targets.items()
            if part in self._parts[module] and re.fullmatch(r"(\w+\.)?embedding|head\.weight", target.weight.name)
            if (rows := self._parts[module][part].shape(part)[0]) != target.weight.shape[0]
        }

    def merge(self) -> bool:
        """Return whether the head, which shared the embedding, now needs a parameter of its own."""
        self.untouched, untied = set(self.base.shards), self._untie()
        for (module, part), target in self._targets.items():
            if (tensor := self._parts[module].get(part)) is not None:  # it was trained whole, or saved along
                self._set(target, tensor)
                if (shape := tensor.shape(part)) != (place := self._place(target)).stored_shape:
                    raise self._for_another_base(
                        f"{place.tensor} has shape {place.stored_shape}, and the adapter's has {shape}"
                    )
        if self.config.get("vocab_size") != self.base.config.get("vocab_size"):
            for place in (self._place(target) for target in self._by_name.values() if target.places):
                if place.tensor in self.untouched and self.shape(place.tensor) != place.stored_shape:
                    raise UnsupportedModelError(
                        f"the adapter has a vocabulary of {self.config['vocab_size']}, but does not hold the new "
                        f"rows of {place.tensor}; merge it with PEFT"
                    )
        everywhere = set()
        for (module, part), target in self._targets.items():
            if part == "weight" and (lora := {k: v for k, v in self._parts[module].items() if k.startswith("lora_")}):
                self._add_lora(module, target, lora)
                if self.settings.covers_every_layer(module):
                    everywhere.add(_any_layer(self._place(target).tensor))
        if bare := sorted(name for name in self.untouched if _any_layer(name) in everywhere):
            raise self._for_another_base(f"it has nothing for {bare[0]}, although its target_modules name that")
        return untied

    def _untie(self) -> bool:
        """Give the embedding and the head a tensor each, if they share one and the adapter changes either."""
        embedding, head = self._by_name.get("embedding"), self._by_name.get("head.weight")
        if not (embedding and embedding.places and head):
            return False
        sharing = [t for t in self._by_name.values() if t.places and t.weight.value is embedding.weight.value]
        tied = sharing + [head] * (self._place(head).tensor == self._place(embedding).tensor)
        changed = [(module, t) for (module, _), t in self._targets.items() if any(t is each for each in tied)]
        if len(tied) < 2 or not changed:
            return False
        if self.settings.values.get("ensure_weight_tying"):
            raise UnsupportedModelError(f"the adapter's ensure_weight_tying {_MERGE_IT}")
        held = next((n for t in tied if (n := self._place(t).tensor) in self.shards), embedding.places[0].tensor)
        shared = Alias(self.base.shard(held), held)
        for module, target in changed:
            parts, is_copy = self._parts[module], self.settings.trains_whole(module)
            if (
                (is_copy or parts.keys() != {"weight"})
                and target is not head
                and sum(t is not head for t in sharing) > 1
            ):
                raise UnsupportedModelError(f"an adapter on {module}, whose weight both stacks share, {_MERGE_IT}")
            if "weight" in parts and not is_copy:  # the shared weight itself, as it is saved once tokens were added
                shared = parts["weight"]
        for target in tied:
            if target is embedding or self._place(target).tensor in self.shards:
                self._set(target, shared)
        if self._place(head).tensor not in self.shards.keys() - {self._place(embedding).tensor}:
            self.shards[head.places[0].tensor] = shared
        return head.weight.value is embedding.weight.value

    def _add_lora(self, module: str, target: _Target, parts: dict[str, Alias]) -> None:
        place, is_embedding = self._place(target), "lora_embedding_A" in parts
        pair = ("lora_embedding_B", "lora_embedding_A") if is_embedding else ("lora_B.weight", "lora_A.weight")
        wanted = [*pair, *(["lora_magnitude_vector"] if self.settings.values.get("use_dora") else [])]
        if odd := parts.keys() - {"lora_B.bias"} ^ set(wanted):
            raise CheckpointError(f"the adapter's tensors for {module} do not fit its config, as to {min(odd)}")
        if (name := place.tensor) not in self.shards:
            raise self._for_another_base(f"it changes {name}, which is not there")
        (up, down), shape = [parts[key] for key in pair], self.shape(name)
        (outputs, *rank), (*inner, inputs) = up.shape(name), down.shape(name)
        if len(rank) != 1 or len(inner) != 1 or place.form.stack:
            raise UnsupportedModelError(f"LoRA on {module}, which is a convolution or stacked experts, {_MERGE_IT}")
        transposed = place.form.transposed or is_embedding
        if rank != inner or ((inputs, outputs) if transposed else (outputs, inputs)) != shape:
            raise self._for_another_base(
                f"{name} has shape {shape}, and its factors have {up.shape(name)} and {down.shape(name)}"
            )
        scale, magnitude = self.settings.scale(module, rank[0]), parts.get("lora_magnitude_vector")
        if magnitude is not None and (is_embedding or magnitude.shape(name) != (outputs,)):
            raise UnsupportedModelError(f"use_dora for {module}, which is not a linear layer, {_MERGE_IT}")
        self._set(target, _Sum(self.shards[name], (up, down), scale, transposed, magnitude))
        if (added := parts.get("lora_B.bias")) is not None:
            bias = self._place(bias_target := self._targets[module, "bias"]).tensor
            if added.shape(bias) != self.shape(bias):
                raise self._for_another_base(f"{bias} has shape {self.shape(bias)}, and not {added.shape(bias)}")
            self._set(bias_target, _Sum(self.shards[bias], (added,), scale))

    def _place(self, target: _Target) -> Place:
        """Where this checkpoint keeps it, or would."""
        return next((place for place in target.places if place.tensor in self.shards), target.places[0])

    def _set(self, target: _Target, tensor: Tensors) -> None:
        name = self._place(target).tensor
        self.shards[name] = tensor
        self.untouched.discard(name)

    def _for_another_base(self, sign: str) -> CheckpointError:
        trained_on = self.settings.values.get("base_model_name_or_path")
        return CheckpointError(f"the adapter is for another base{f' ({trained_on})' if trained_on else ''}: {sign}")


def _changed_by(part: str) -> str:
    """The module's own tensor that one of the adapter's replaces, or adds to."""
    return "bias" if part == "lora_B.bias" else "weight" if part.startswith("lora_") else part


def _any_layer(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
