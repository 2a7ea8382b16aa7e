"""Calls the user's object on a batch, and picks out the outputs of its task."""

import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from headwise import StateError
from headwise_models.engine import Batch

# A processor gives these for each token of the prompt, so they must grow with an answer.
_BY_TOKEN = ("token_type_ids", "cross_attention_mask")
_KNOWN_CODE = (
    "torch.",
    "transformers.",
    "accelerate.",
    "peft.",
    "sentence_transformers.",
    "bitsandbytes.",
    "headwise_",
)
_locks = WeakKeyDictionary[nn.Module, Any]()


class Runner:
    """Args:
    module: what is called: a model of transformers, or PEFT's or sentence-transformers' wrapper of one.
    body: the model of transformers itself.

    Attributes:
        answer_type: the token type of what follows a prompt.
    """

    def __init__(self, module: Any, body: Any, task: str) -> None:
        self.module, self.body, self.task, self.config = module, body, task, body.config
        self.generates = task in ("language model", "encoder-decoder")
        self.answer_type, self._lock = 0, _locks.setdefault(body, threading.RLock())
        self._modules = [*module.modules()]
        self.parameters = {*inspect.signature(body.forward).parameters}
        if "kwargs" in self.parameters and hasattr(self.config.get_text_config(), "use_cache"):
            self.parameters.add("use_cache")

    @property
    def device(self) -> torch.device:
        """Where inputs go. Weights that accelerate has offloaded lie on the meta device."""
        devices = (parameter.device for parameter in self.body.parameters())
        return next((device for device in devices if device.type != "meta"), torch.device("cpu"))

    @cached_property
    def encoder(self) -> nn.Module | None:
        found: nn.Module | None = self.body.get_encoder() if self.config.is_encoder_decoder else None
        return found

    @property
    def has_own_code(self) -> bool:
        """Whether the user has given it a hook, or a `forward` of another library's."""
        return any(
            not str(getattr(getattr(code, "func", code), "__module__", "")).startswith(_KNOWN_CODE)
            for module in self._modules
            for code in (module.forward, *module._forward_hooks.values(), *module._forward_pre_hooks.values())
        )

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """For one caller at a time, and in eval mode. It is left as it was found."""
        with self._lock:
            if [*self.module.modules()] != self._modules:  # its stages were found among the old ones
                raise StateError("modules of this model were added or replaced after it was loaded; load it again")
            training = [module for module in self._modules if module.training]
            try:
                for module in training:
                    module.training = False
                yield
            finally:
                for module in training:
                    module.training = True

    def tensors(self, batch: Batch) -> dict[str, Any]:
        """The model's keywords. No row has pads."""
        device, ids = self.device, batch.input_ids
        given = {"input_ids": ids, "token_type_ids": batch.token_type_ids, "decoder_input_ids": batch.decoder_input_ids}
        given["attention_mask"] = None if ids is None else np.ones_like(ids)
        found: dict[str, Any] = {name: torch.tensor(x, device=device) for name, x in given.items() if x is not None}
        for name, value in batch.features.items():
            if isinstance(value, np.ndarray) and value.ndim:
                if name.endswith(_BY_TOKEN) and ids is not None:
                    more = [(0, (ids.shape[1] - value.shape[1]) * (axis == 1)) for axis in range(value.ndim)]
                    fill: dict[str, Any] = {"constant_values": self.answer_type * (name == "token_type_ids")}
                    value = np.pad(value, more, **{"mode": "edge"} if name.endswith("mask") else fill)
                value = torch.tensor(value)
            if isinstance(value, Tensor):
                found[name] = value.to(device, self.body.dtype if value.is_floating_point() else None)
            else:
                found[name] = value.item()  # a processor's note to its model
        return found

    def __call__(self, tensors: Mapping[str, Any], last: int | None = None) -> Tensor:
        """(N, positions, width), or (N, width)."""
        if isinstance(self.module, nn.Sequential):  # of sentence-transformers
            features = self.module(dict(tensors))
            if self.task == "sentence embedder":
                embeddings: Tensor = features["sentence_embedding"]
                return embeddings[..., : self.module.truncate_dim]
            scores: Tensor = features["scores"]
            return scores.reshape(len(tensors["input_ids"]), -1)
        if self.task == "image embedder" and hasattr(self.body, "get_image_features"):
            return self._pooled(self.body.get_image_features(**tensors))
        options = {"use_cache": False, "logits_to_keep": last if self.generates else None}
        outputs = self.module(
            **tensors, **{k: v for k, v in options.items() if v is not None and k in self.parameters}, return_dict=True
        )
        if self.task.endswith("embedder"):
            return self._pooled(outputs)
        logits: Tensor = (
            torch.stack([outputs.start_logits, outputs.end_logits], -1) if "start_logits" in outputs else outputs.logits
        )
        if logits.ndim == 2:
            return logits
        # Prompt tuning puts virtual tokens first.
        count = tensors.get("decoder_input_ids", tensors.get("input_ids")).shape[1]
        return logits[:, -min(last or count, count) :] if logits.shape[1] > min(last or count, count) else logits

    def _pooled(self, outputs: Any) -> Tensor:
        """An image's is the model's own. A text's is what sentence-transformers takes when it has no settings."""
        if self.task == "image embedder" and getattr(outputs, "pooler_output", None) is not None:
            pooled: Tensor = outputs.pooler_output
            return pooled.flatten(1)
        states: Tensor = outputs.last_hidden_state
        if self.task == "image embedder":
            return states[:, 0]
        return states[:, -1] if "".join(self.config.architectures or ()).endswith("ForCausalLM") else states.mean(1)
