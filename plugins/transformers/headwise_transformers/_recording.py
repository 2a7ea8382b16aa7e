"""A forward pass of the user's object under the rules of `headwise_torch`, kept for reverse passes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

import headwise_torch
from headwise import LRPConfig
from headwise.ops import Pass
from headwise_models import NumericError
from headwise_models.engine import Call, ExplainOptions, InputRelevance, Recording, Seed
from headwise_transformers._hooks import EndedEarlyError, Hooks
from headwise_transformers._runner import Runner
from headwise_transformers._structure import Structure

_FEATURES = ("pixel_values", "input_features", "input_values", "flattened_patches")


class _Run(NamedTuple):
    rules: tuple[Pass, str, float]
    recording: Any
    hooks: Hooks
    outputs: Tensor  # (N, positions, width)


class TorchRecording(Recording):
    """The rules shape autograd's graph, so a reverse pass under other rules than the last runs the model again."""

    def __init__(self, runner: Runner, structure: Structure, call: Call, options: ExplainOptions) -> None:
        self._runner, self._structure, self._call, self._options = runner, structure, call, options
        self._run: _Run | None = None
        self._recorded(Pass.MODIFIED_GRADIENT, options.config)

    def outputs(self, rows: Sequence[int], positions: Sequence[int]) -> NDArray[Any]:
        assert self._run is not None
        found = _wide(self._run.outputs.detach()[list(rows), list(positions)]).cpu().numpy()
        if not np.isfinite(found).all():
            raise NumericError("the outputs hold NaN or infinity, from an edit, damaged weights or too narrow a dtype")
        return found

    def reverse(self, seeds: Sequence[Seed], kind: Pass, config: LRPConfig) -> InputRelevance:
        run, batch, device = self._recorded(kind, config), self._call.batch, self._runner.device
        seed = torch.zeros_like(run.outputs, requires_grad=False)
        if seeds:
            weights = np.stack([each.weights - each.centered / len(each.weights) for each in seeds])
            places = torch.tensor([(each.row, each.position) for each in seeds], device=seed.device)
            seed.index_put_((places[:, 0], places[:, 1]), torch.tensor(weights).to(seed), accumulate=True)
        with run.hooks.installed() if self._options.recompute else nullcontext():
            found = run.recording.backward(run.outputs, seed, rows=batch.size)
        positions = torch.zeros(batch.size, dtype=_wide(seed[:0]).dtype, device=device)
        tokens = [None if mask is None else positions.new_zeros(mask.shape) for mask in batch.masks]
        for key, lookup in run.hooks.lookups.items():
            relevance, total = found.relevance(key).sum(-1).to(device), tokens[lookup.source]
            positions += relevance.reshape(batch.size, -1).sum(1)
            if lookup.axis is not None and total is not None:
                by_place = relevance.movedim(lookup.axis, -1)
                own = by_place.reshape(batch.size, -1, by_place.shape[-1]).sum(1)[:, lookup.offset :][
                    :, : total.shape[1]
                ]
                total[:, : own.shape[1]] += own
                positions -= own.sum(1)
        features = {name: found.relevance(name).to(device) for name in _FEATURES if name in batch.features}
        softmax = None if found.absorbed is None else found.absorbed.to(positions)
        return InputRelevance(tokens=tokens, features=features, positions=positions, softmax=softmax)

    def _recorded(self, kind: Pass, config: LRPConfig) -> _Run:
        rules = (kind, config.attention, config.residual_gamma)
        if self._run is not None and self._run.rules == rules:
            return self._run
        call = self._call if self._run is None else replace(self._call, step=lambda: None)
        self._run, runner, is_true = None, self._runner, kind is Pass.GRADIENT
        gamma = _gamma_by_module(runner, self._options.gamma) if call.batch.features else 0.0
        recording: Any = (
            _TrueGradient()
            if is_true
            else headwise_torch.Recording(attention=config.attention, residual_gamma=config.residual_gamma, gamma=gamma)
        )
        hooks = Hooks(runner, self._structure, call, recording, kind, config, () if is_true else self._recomputed())
        with torch.inference_mode(False):
            tensors = runner.tensors(call.batch)
        with hooks.installed(), recording:
            tensors |= {name: recording.input(name, tensors[name]) for name in _FEATURES if name in tensors}
            try:
                outputs = runner(tensors, call.last)
            except EndedEarlyError as stop:
                outputs = stop.output
            self._run = _Run(rules, recording, hooks, outputs if outputs.ndim == 3 else outputs[:, None])
        return self._run

    def _recomputed(self) -> list[nn.Module]:
        """The outermost blocks, of an image encoder too. The one that the pass ends in has no output to start at."""
        if not self._options.recompute:
            return []
        blocks, until = self._structure.blocks, self._call.until
        found = {*blocks, *(m for m in self._runner.module.modules() if isinstance(m, GradientCheckpointingLayer))}
        kept = {blocks[layer] for layer in (until and until.layer, *self._call.linked_layers) if layer is not None}
        found = {module for module in found if kept.isdisjoint(module.modules())}
        return list(found - {inner for module in found for inner in module.modules() if inner is not module})


def _gamma_by_module(runner: Runner, gamma: float) -> float | Mapping[nn.Module, float]:
    """For the layers that read the image or the sound: not a decoder of text, nor the last layer of a classifier."""
    body = runner.body
    if not gamma or runner.task == "image embedder":
        return gamma
    if runner.generates:
        return {runner.module: gamma, body.get_decoder(): 0.0, body.get_output_embeddings(): 0.0}
    return {runner.module: gamma, [module for module in body.modules() if isinstance(module, nn.Linear)][-1]: 0.0}


class _TrueGradient(ExitStack):
    """What `Hooks` asks of a recording, by plain autograd."""

    is_recomputing = False

    def __enter__(self) -> Self:
        self.enter_context(torch.inference_mode(False))
        self.enter_context(torch.enable_grad())
        self._inputs: dict[Hashable, Tensor] = {}
        return self

    def input(self, key: Hashable, x: Tensor) -> Tensor:
        self._inputs[key] = x.detach().clone().requires_grad_()
        return self._inputs[key].clone()

    def apply(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        return _Step.apply(function, *tensors)  # type: ignore[no-untyped-call]

    def backward(self, output: Tensor, seed: Tensor, rows: int) -> headwise_torch.ReversePass:
        found = torch.autograd.grad(output, [*self._inputs.values()], seed, retain_graph=True, materialize_grads=True)
        values = {key: x.detach() for key, x in self._inputs.items()}
        return headwise_torch.ReversePass(values, dict(zip(values, found, strict=True)), None)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *tensors: Tensor) -> Any:
        output, ctx.formula = function(*tensors)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.formula(grad)


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.element_size() < 4 else x
