"""A model's weights, wherever accelerate, PEFT or a quantiser has put them."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from accelerate.utils import align_module_device
from numpy.typing import NDArray
from torch import Tensor, nn

from headwise import ConfigError
from headwise_models import HeadWeights
from headwise_transformers._runner import Runner

_ADAPTER_STATE = ("_active_adapter", "active_adapter", "_disable_adapters", "_adapters_disabled", "scaling")
_SEPARATE = (("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("q", "k", "v"), ("q_lin", "k_lin", "v_lin"))


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Offloaded ones are fetched a module at a time."""
    for prefix, module in model.named_modules():
        if module._parameters or module._buffers:
            with align_module_device(module):
                yield from module.named_parameters(prefix, recurse=False)
                stored = (pair for pair in module.named_buffers(prefix, recurse=False))
                yield from (
                    pair for pair in stored if pair[0].rpartition(".")[2] not in module._non_persistent_buffers_set
                )


def state_dict(runner: Runner) -> dict[str, NDArray[Any]]:
    if getattr(runner.config, "quantization_config", None) is not None:
        raise ConfigError("state_dict needs weights that are not quantised; head_weights works on those that are")
    with runner.borrowed():
        return {name: _on_host(tensor) for name, tensor in _tensors(runner.module)}


def digest(runner: Runner, *facts: object) -> str:
    """Of the weights as they are now, the config, the modules' classes and settings, and `facts`."""
    config = {
        key: value
        for key, value in runner.config.to_dict().items()
        if key not in ("_name_or_path", "transformers_version")
    }
    adapters = [[vars(module).get(name) for name in _ADAPTER_STATE] for module in runner.module.modules()]
    total = hashlib.sha256(repr((config, runner.task, runner.module, adapters, facts)).encode())
    with runner.borrowed():
        for _, tensor in _tensors(runner.module):
            plain = tensor.data if type(tensor.data) is Tensor else tensor.dequantize()
            total.update(plain.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()[:32]


def head_weights(runner: Runner, layer: int, projections: Sequence[tuple[nn.Module, nn.Module, int]]) -> HeadWeights:
    found = []
    for attention, out_proj, heads in projections:
        owners = (
            [getattr(owner, name, None) for name in names] for owner in attention.modules() for names in _SEPARATE
        )
        if parts := next((own for own in owners if all(hasattr(part, "in_features") for part in own)), None):
            q, k, v, o = (_matrix(runner, part) for part in (*parts, out_proj))
            if len(q) == o.shape[1] and len(k) == len(v) and not len(q) % len(k):
                found.append(HeadWeights.from_projections(q, k, v, o, heads))
    if not found or len(found) < len(projections):
        raise ConfigError(
            f"head_weights needs separate projections for queries, keys and values, and layer {layer} of this model "
            "shows none; see state_dict()"
        )
    return HeadWeights(*map(np.concatenate, zip(*found, strict=True)))


def _matrix(runner: Runner, linear: Any) -> NDArray[Any]:
    """(out, in). It is read off the layer's outputs, so an adapter counts, and quantised weights are unpacked."""
    with runner.borrowed(), torch.no_grad():
        device = next((p.device for p in linear.parameters() if p.device.type != "meta"), runner.device)
        basis = torch.eye(linear.in_features + 1, linear.in_features, dtype=runner.body.dtype, device=device)
        rows = _on_host(linear(basis))
    return np.asarray((rows[:-1] - rows[-1]).T)


def _on_host(tensor: Tensor) -> NDArray[Any]:
    wide = torch.float32 if tensor.dtype is torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", wide, copy=True).numpy()
