"""A transformers model in memory, read as a checkpoint. Neither transformers nor torch is imported."""

import json
import re
import sys
import weakref
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from numpy.typing import NDArray

from headwise import ConfigError
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.source import Source
from headwise_models._errors import UnsupportedModelError


class Saved(Source):
    """The small files that objects write with `save_pretrained`, in a folder that lasts as long as this does."""

    def __init__(self, name: str, *objects: Any, files: Mapping[str, str] = {}) -> None:
        self._held = TemporaryDirectory(prefix="headwise-")
        weakref.finalize(self, self._held.cleanup)
        for file, text in {"config.json": "{}", **files}.items():
            Path(self._held.name, file).write_text(text, encoding="utf-8")
        for each in objects:
            each.save_pretrained(self._held.name)
        super().__init__(self._held.name)
        self.name, self.is_whole = name, False


class LiveTensors:
    """Some of a state dict. A tensor comes to the host only when it is read."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._state, self.names = state, sorted(state)

    def shape(self, name: str) -> tuple[int, ...]:
        tensor = self._state[name]
        if tensor.is_meta:
            raise UnsupportedModelError(
                f"the tensor {name} is on the meta device, so it has no values; it may be offloaded"
            )
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UnsupportedModelError(
                f"the tensor {name} has dtype {tensor.dtype}; quantised weights are not implemented"
            )
        return tuple(tensor.shape)

    def stored(self, name: str) -> NDArray[Any]:
        self.shape(name)
        tensor = self._state[name].detach().cpu()
        torch = sys.modules["torch"]
        array: NDArray[Any] = (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
        return array


class LiveCheckpoint(Checkpoint):
    """With the class of `model` as its architecture. An adapter's own tensors are left out."""

    def __init__(self, model: Any) -> None:
        body = model.get_base_model() if hasattr(model, "get_base_model") else model
        if not hasattr(body, "state_dict") or not hasattr(getattr(body, "config", None), "to_json_string"):
            raise ConfigError(
                f"model must be a hub name, a folder or a transformers model, got a {type(model).__name__}"
                + "; headwise_torch.relevance explains any torch function" * hasattr(model, "named_modules")
            )
        kind = _library_class(body)
        config = json.loads(body.config.to_json_string()) | {"architectures": [kind.__name__]}
        files = {"config.json": json.dumps(config)}
        if (generation := getattr(body, "generation_config", None)) is not None:
            files["generation_config.json"] = generation.to_json_string()
        super().__init__(Saved(f"{getattr(body, 'name_or_path', None) or kind.__name__} (in memory)", files=files))
        state = {
            re.sub(r"\.(base_layer|original_module)\.", ".", key): tensor
            for key, tensor in body.state_dict().items()
            if not (hasattr(body, "peft_config") and re.search(r"\.(lora_\w+|modules_to_save)\.", key))
        }
        self.shards, self.weight_files = dict.fromkeys(state, LiveTensors(state)), []
        if config.get("auto_map"):  # the object's class says what code it runs
            self.update_config(auto_map=None)


def live_adapter(model: Any) -> tuple[dict[str, Any], LiveTensors] | None:
    """The config and the tensors of the adapter that a PEFT model is running with, named as in its files."""
    layers, configs = [m for m in model.modules() if hasattr(m, "base_layer")], getattr(model, "peft_config", None)
    if not configs or not (layers or hasattr(model, "get_base_model")):  # unloading can leave the config behind
        return None
    active = {name for layer in layers for name in getattr(layer, "active_adapters", ())} or set(configs)
    is_off = any(getattr(layer, flag, False) for layer in layers for flag in ("merged", "disable_adapters"))
    if len(active) != 1 or is_off:
        raise UnsupportedModelError(
            "a PEFT model must have one active adapter, which is neither merged nor disabled; else give what "
            "merge_and_unload() or unload() returns"
        )
    (name,) = active
    own = re.compile(rf"(?:(\.lora_\w+)|\.modules_to_save)\.{re.escape(name)}(?=\.|$)")
    state = {own.sub(r"\1", key): tensor for key, tensor in model.state_dict().items() if own.search(key)}
    config = configs[name].to_dict()
    adapted = {path: layer for path, layer in model.named_modules() if name in getattr(layer, "lora_alpha", ())}
    scales = {path: layer.scaling[name] for path, layer in adapted.items()}  # they can be changed after the config
    return config | {"peft_type": config["peft_type"].value, "task_type": None, "_scales": scales}, LiveTensors(state)


def _library_class(model: Any) -> type:
    return next((kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.")), type(model))
