"""A transformers model in memory, read as a checkpoint. Neither transformers nor torch is imported."""

import json
import re
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from numpy.typing import NDArray

from headwise import ConfigError
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.source import Source
from headwise_models._errors import CheckpointError

_KNOWN_CODE = ("torch.", "transformers.", "accelerate.", "peft.")


class Saved(Source):
    """The small files that objects write with `save_pretrained`, in a folder that lasts as long as this does."""

    def __init__(self, name: str, *objects: Any, config: Mapping[str, Any] = {}) -> None:
        self._held = TemporaryDirectory(prefix="headwise-")
        weakref.finalize(self, self._held.cleanup)
        Path(self._held.name, "config.json").write_text(json.dumps(dict(config)), encoding="utf-8")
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
            raise CheckpointError(f"the tensor {name} is on the meta device, so it has no values; it may be offloaded")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise CheckpointError(f"the tensor {name} has dtype {tensor.dtype}; quantised weights are not supported")
        return tuple(tensor.shape)

    def stored(self, name: str) -> NDArray[Any]:
        self.shape(name)
        tensor = self._state[name].detach().cpu()
        array: NDArray[Any] = (tensor.float() if tensor.element_size() == 2 else tensor).numpy()
        return array


def live_checkpoint(model: Any) -> Checkpoint:
    """With the class of `model` as its architecture. An adapter's own tensors are left out."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(model, "state_dict") or not hasattr(getattr(model, "config", None), "to_json_string"):
        raise ConfigError(f"model must be a hub name, a folder or a transformers model, got a {type(model).__name__}")
    kind = next((each for each in type(model).__mro__ if each.__module__.startswith("transformers.")), type(model))
    _warn_of_own_code(model, kind)
    config = json.loads(model.config.to_json_string()) | {"architectures": [kind.__name__]}
    name = getattr(model, "name_or_path", None) or kind.__name__
    source = Saved(f"{name} (in memory)", config=config)
    if (generation := getattr(model, "generation_config", None)) is not None:
        (source.folder / "generation_config.json").write_text(generation.to_json_string(), encoding="utf-8")
    state = {
        re.sub(r"\.(base_layer|original_module)\.", ".", key): tensor
        for key, tensor in model.state_dict().items()
        if not (hasattr(model, "peft_config") and re.search(r"\.(lora_\w+|modules_to_save)\.", key))
    }
    checkpoint = Checkpoint(source)
    checkpoint.shards = dict.fromkeys(state, LiveTensors(state))
    return checkpoint


def live_adapter(model: Any) -> tuple[dict[str, Any], LiveTensors] | None:
    """The config and the tensors of the adapter that a PEFT model is running with, named as in its files."""
    layers, configs = [m for m in model.modules() if hasattr(m, "base_layer")], getattr(model, "peft_config", None)
    if not configs or not (layers or hasattr(model, "get_base_model")):  # unloading can leave the config behind
        return None
    active = {name for layer in layers for name in layer.active_adapters} or set(configs)
    if len(active) != 1 or any(layer.merged or layer.disable_adapters for layer in layers):
        raise CheckpointError(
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


def _warn_of_own_code(model: Any, kind: type) -> None:
    """Only the weights and the config are read, so whatever else changes the model's output would be left out."""
    for path, module in model.named_modules():
        if module is model and type(model).forward is kind.forward:  # type: ignore[attr-defined]
            runs = [vars(module).get("forward")]
        else:
            runs = [module.forward]
        for code in filter(None, [*runs, *module._forward_hooks.values(), *module._forward_pre_hooks.values()]):
            if not str(getattr(getattr(code, "func", code), "__module__", "")).startswith(_KNOWN_CODE):
                warnings.warn(
                    f"{path or kind.__name__} has a hook or a forward method that is not transformers' own; only "
                    "weights and config are read, so what it does is left out",
                    stacklevel=2,
                )
                return
