"""The engine: it runs the user's own object where it lies, and leaves it as it found it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headwise import ConfigError, LRPConfig
from headwise.ops import Observer, Op, Pass, Role, Stage, Tape, Value
from headwise_models import HeadWeights, NewToken, PromptError
from headwise_models.engine import (
    Batch,
    Call,
    Catalog,
    Engine,
    ExplainOptions,
    GenerationRequest,
    ModelInput,
    Recording,
    observed_logits,
)
from headwise_transformers import _weights
from headwise_transformers._causality import check_predicts_next, depends_on_length, has_prefix_types, sees_later_tokens
from headwise_transformers._generation import generate
from headwise_transformers._hooks import EndedEarlyError, Hooks, backend_on
from headwise_transformers._memory import memory_needed
from headwise_transformers._recording import TorchRecording
from headwise_transformers._runner import Runner
from headwise_transformers._structure import Structure, find_structure, trial_batches


class TransformersEngine(Engine):
    """Args:
    example: gives the least that the model can run on.
    trial_ids: fourteen ordinary tokens.
    """

    name, takes_padding = "transformers", False  # no two architectures agree on what a pad does

    def __init__(
        self, runner: Runner, example: Callable[[], ModelInput], trial_ids: Sequence[int], context_length: int
    ) -> None:
        self.runner, self._context_length, config = runner, context_length, runner.config
        self.backend, self.dtype = backend_on(runner.device), str(runner.body.dtype).removeprefix("torch.")
        ends = runner.body.generation_config.eos_token_id if runner.generates else None
        self.eos_token_ids = () if ends is None else (ends,) if isinstance(ends, int) else tuple(ends)
        eos = config.eos_token_id if config.is_encoder_decoder and not runner.generates else None
        self._ordinary_id = trial_ids[0] if trial_ids else 0
        self._trials = trial_batches(Batch.of([example()]), trial_ids, eos)
        self.structure: Structure = find_structure(runner, *self._trials)
        self.layer_count, self.unknown_layers = len(self.structure.blocks), self.structure.unknown_layers
        self._is_causal = runner.task != "language model" or not sees_later_tokens(runner, trial_ids)
        if not self._is_causal:
            check_predicts_next(runner, trial_ids)
            runner.answer_type = int(has_prefix_types(runner, trial_ids))

    def check_causal(self, prompt: ModelInput) -> None:
        if not self._is_causal and not (self.runner.answer_type and "token_type_ids" in prompt.features):
            raise PromptError("this model reads its input both ways, so explain an answer one token at a time")
        if self._is_causal and self.runner.has_own_code and depends_on_length(self.runner, self._trials[0]):
            raise PromptError(
                "a hook or a module of this model makes a token's output depend on what follows it, so explain an "
                "answer one token at a time, or steer with edit="
            )

    def digest(self, *facts: object) -> str:
        """Code has no digest, so a model with the user's own is known by its outputs too."""
        outputs = self.forward(Call(batch=self._trials[0])).tolist() if self.runner.has_own_code else None
        return _weights.digest(self.runner, *facts, outputs)

    @cached_property
    def takes_batches(self) -> bool:  # type: ignore[override]
        """Whether a row comes out as it does alone when another is beside it, with their positions told apart."""
        if not self.structure.batches:
            return False
        first, second = self._trials
        names = ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask")
        both: dict[str, Any] = {
            name: np.concatenate([x, getattr(second, name)])
            for name in names
            if (x := getattr(first, name)) is not None
        }
        try:
            alone = self.record(Call(batch=first), ExplainOptions()).outputs([0], [-1])
            together = self.record(Call(batch=replace(first, size=2, **both)), ExplainOptions())
            together.reverse([], Pass.MODIFIED_GRADIENT, LRPConfig())
        except Exception:
            return False
        tolerance = 8 * torch.finfo(self.runner.body.dtype).eps ** 0.75 * np.abs(alone).max()
        return bool(np.abs(together.outputs([0], [-1]) - alone).max() <= tolerance)

    def forward(self, call: Call) -> Tensor:
        with Hooks(self.runner, self.structure, call).installed(), torch.no_grad():
            try:
                outputs = self.runner(self.runner.tensors(call.batch), call.last)
            except EndedEarlyError as stop:
                return stop.output.to(self.runner.device)
            observed: Tensor = observed_logits(self.backend, outputs.to(self.runner.device), call)
            return observed

    def record(self, call: Call, options: ExplainOptions, true_gradient: bool = False) -> Recording:
        if refused := [name for name in ("exact", "rules", "attention_maps") if getattr(options, name)]:
            raise ConfigError(f"{refused[0]} needs the native engine, and this model runs on the transformers one")
        return TorchRecording(self.runner, self.structure, call, options)

    def memory_needed(self, model_input: ModelInput, options: ExplainOptions | None, last: int | None) -> int:
        return memory_needed(self.runner, model_input, options, last)

    def generate(self, request: GenerationRequest) -> Iterator[NewToken]:
        return generate(self.runner, self.structure, request, self._context_length)

    def lens(self, call: Call, catalog: Catalog, position: int) -> dict[int, NDArray[Any]]:
        """The model is run again with each layer's output in the last one's place."""
        if not (blocks := catalog.having(Role.BLOCK_OUTPUT)):
            raise ConfigError("lens needs the model's blocks, and the transformers engine could not confirm any")
        last, streams = blocks[-1].stage, _Streams()
        self.forward(replace(call, observers=[*call.observers, streams]))
        kind = last.source, streams.by_stage[last.name].shape
        fitting = {
            e.stage.layer or 0: x
            for e in blocks
            if (e.stage.source, (x := streams.by_stage[e.stage.name]).shape) == kind
        }

        def ended_with(batch: Batch, x: Tensor) -> NDArray[Any]:
            outputs = self.forward(Call(batch=batch, observers=[_Streams({last.name: x})]))
            return self.backend.to_numpy(self.backend.widen(outputs[0]))

        if self.runner.task == "language model" and not call.batch.features:  # its end treats each token by itself
            ids = np.full((1, len(fitting)), self._ordinary_id)
            states = [x[:, position].to(self.runner.device) for x in fitting.values()]
            batch = Batch(size=1, input_ids=ids, attention_mask=np.ones(ids.shape, bool))
            return dict(zip(fitting, ended_with(batch, torch.stack(states, 1)), strict=True))
        outputs = {layer: ended_with(call.batch, x) for layer, x in fitting.items()}
        return {layer: x[position] if x.ndim == 2 else x for layer, x in outputs.items()}

    def state_dict(self) -> dict[str, NDArray[Any]]:
        return _weights.state_dict(self.runner)

    def head_weights(self, layer: int) -> HeadWeights:
        return _weights.head_weights(self.runner, layer, self.structure.projections[layer])


class _Streams(Observer):
    """Keeps each block's output, or puts `given` ones in their places."""

    def __init__(self, given: dict[str, Tensor] | None = None) -> None:
        self._given, self.by_stage = given or {}, dict[str, Tensor]()

    def wants(self, stage: Stage) -> bool:
        return stage.name in self._given if self._given else stage.role is Role.BLOCK_OUTPUT

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if stage.name in self._given:
            return Value(self._given[stage.name].to(output.data, copy=True))
        if stage.role is Role.BLOCK_OUTPUT:
            self.by_stage[stage.name] = output.data.clone()
        return output
