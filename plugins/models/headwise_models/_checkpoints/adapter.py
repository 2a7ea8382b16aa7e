"""A LoRA adapter, merged into its base's tensors as they are read."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise_models._checkpoints.adapter_settings import AdapterSettings
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.tensor_file import Alias, Tensors, widened
from headwise_models._errors import CheckpointError

_KEY = re.compile(
    r"(.*?)(?:\.base_layer|\.modules_to_save)?\.(lora_(?:[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector)|\w+)"
)
_LABEL_HEADS = (
    "classifier.weight",
    "classifier.out_proj.weight",
    "classification_head.out_proj.weight",
    "score.weight",
)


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


class Adapted(Checkpoint):
    """`base` with an adapter, whose tensors have `names`. Nothing is added to them until `merge` is called.

    Attributes:
        untouched: the base's tensors that the adapter leaves alone.
    """

    def __init__(self, base: Checkpoint, settings: AdapterSettings, tensors: Tensors, names: Sequence[str]) -> None:
        super().__init__(base.source)
        self.update_config(**base.config)
        self.settings, self._base = settings, base
        self.source.is_whole = False
        self._parts = defaultdict[str, dict[str, Alias]](dict)
        for key in names:
            if (found := _KEY.fullmatch(re.sub(r"(?<=magnitude_vector)\.weight$", "", key))) is None:
                raise CheckpointError(f"the adapter's tensor {key} belongs to no module")
            self._parts[found[1]][found[2]] = Alias(tensors, key)
        if not any(part.startswith("lora_") for parts in self._parts.values() for part in parts):
            raise CheckpointError("the adapter has no LoRA tensors")
        self.shards, self.untouched = dict(base.shards), set(base.shards)
        for module, parts in self._parts.items():
            for part in (part for part in parts if not part.startswith("lora_")):
                self._replace(self._stored_name(module, part), parts[part])

    def untie(self, names: Collection[str]) -> bool:
        """Give the two tensors that share the embedding a copy each, if the adapter changes either of them."""
        tied = [self._stored_name(*name.rsplit(".", 1)) for name in names]
        if not any(self._stored_name(module, "weight") in tied for module in self._parts):
            return False
        if self.settings.values.get("ensure_weight_tying"):
            raise CheckpointError("the adapter's ensure_weight_tying is not implemented; merge it with PEFT")
        held = next((name for name in tied if name in self._base.shards), tied[0])
        for name in tied:
            self.shards.setdefault(name, Alias(self._base.shard(held), held))
        return True

    def merge(self, transposed: Collection[str]) -> None:
        """`transposed` has the modules whose weights are stored as (in, out), with `*` for an index."""
        for module, parts in self._parts.items():
            inner = _any_layer(module.removeprefix("base_model.model."))
            if lora := {part: tensor for part, tensor in parts.items() if part.startswith("lora_")}:
                self._add_lora(module, lora, any(name.endswith(inner) for name in transposed))
        adapted = (module for module in self._parts if self.settings.covers_every_layer(module))
        everywhere = {_any_layer(self._stored_name(module, "weight")) for module in adapted}
        if bare := sorted(name for name in self.untouched if _any_layer(name) in everywhere):
            raise self._for_another_base(f"it has nothing for {bare[0]}, although its target_modules name that")

    def _add_lora(self, module: str, parts: dict[str, Alias], transposed: bool) -> None:
        name, is_embedding = self._stored_name(module, "weight"), "lora_embedding_A" in parts
        pair = ("lora_embedding_B", "lora_embedding_A") if is_embedding else ("lora_B.weight", "lora_A.weight")
        wanted = [*pair, *(["lora_magnitude_vector"] if self.settings.values.get("use_dora") else [])]
        if odd := parts.keys() - {"lora_B.bias"} ^ set(wanted):
            raise CheckpointError(f"the adapter's tensors for {module} do not fit its config, as to {min(odd)}")
        if name not in self.shards:
            raise self._for_another_base(f"it changes {name}, which is not there")
        (up, down), transposed, shape = [parts[key] for key in pair], transposed or is_embedding, self.shape(name)
        (outputs, *rank), (*inner, inputs) = up.shape(name), down.shape(name)
        if len(rank) != 1 or len(inner) != 1:
            raise CheckpointError(f"the adapter changes {module}, and LoRA on a convolution is not implemented")
        if rank != inner or ((inputs, outputs) if transposed else (outputs, inputs)) != shape:
            raise self._for_another_base(
                f"{name} has shape {shape}, and its factors have {up.shape(name)} and {down.shape(name)}"
            )
        scale, magnitude = self.settings.scale(module, rank[0]), parts.get("lora_magnitude_vector")
        if magnitude is not None and (is_embedding or magnitude.shape(name) != (outputs,)):
            raise CheckpointError(f"use_dora is implemented only for linear layers, and not for {module}")
        self.shards[name] = _Sum(self.shards[name], (up, down), scale, transposed, magnitude)
        self.untouched.discard(name)
        if (added := parts.get("lora_B.bias")) is not None:
            if (bias := self._stored_name(module, "bias")) not in self.shards or added.shape(bias) != (outputs,):
                raise CheckpointError(
                    f"lora_bias is implemented only for layers that have a bias, and not for {module}"
                )
            self.shards[bias] = _Sum(self.shards[bias], (added,), scale)

    def _replace(self, name: str, tensor: Alias) -> None:
        """With a module that was trained whole. A new head, or a longer vocabulary, changes the config."""
        shape = tensor.shape(name)
        before = self._base.shape(name) if name in self._base.shards else shape
        is_head = name.removesuffix("bias") + "weight" * name.endswith("bias") in _LABEL_HEADS
        if is_head and shape[1:] == before[1:]:
            if len(self.parsed_config.labels()) != shape[0]:
                self.update_config(id2label=None, label2id=None, num_labels=shape[0])
        elif shape[1:] == before[1:] and before[:1] == (self._base.config.get("vocab_size"),):
            self.update_config(vocab_size=shape[0])
        elif shape != before:
            raise self._for_another_base(f"{name} has shape {before}, and the adapter's has {shape}")
        self.shards[name] = tensor
        self.untouched.discard(name)

    def _stored_name(self, module: str, part: str) -> str:
        """A file may have been saved with the body's prefix or without, whatever the adapter was trained on."""
        name = f"{module.removeprefix('base_model.model.')}.{part}"
        old = re.sub(r"(?<=LayerNorm\.)(weight|bias)$", lambda end: {"weight": "gamma", "bias": "beta"}[end[0]], name)
        for spelling in (name, old):
            for found in (spelling, spelling.partition(".")[2], self._without_prefix.get(spelling)):
                if found in self._base.shards:
                    return found
        return name

    @cached_property
    def _without_prefix(self) -> dict[str, str]:
        return {name.partition(".")[2]: name for name in self._base.shards}

    def _for_another_base(self, sign: str) -> CheckpointError:
        trained_on = self.settings.values.get("base_model_name_or_path")
        return CheckpointError(f"the adapter is for another base{f' ({trained_on})' if trained_on else ''}: {sign}")


def _any_layer(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)
