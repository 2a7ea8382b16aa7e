"""The engine that runs our own networks on a tape, on any backend."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError, Linear, LRPConfig, Module, MultiHeadAttention, asarray
from headwise._internal.passes import check_rule
from headwise.backend import Array, TiledBackend
from headwise.ops import Gamma, Keep, Observer, Op, Pass, Role, Stage, Tape, Value, Walk
from headwise_models._arrays import Floats, finite_on_host
from headwise_models._checkpoints.generation_settings import GenerationSettings
from headwise_models._checkpoints.source import Source
from headwise_models._engines.base import (
    Call,
    Engine,
    GenerationRequest,
    InputRelevance,
    Recording,
    Seed,
    observed_logits,
)
from headwise_models._engines.native_generation import generate
from headwise_models._engines.output_layers import OutputLayer
from headwise_models._family import Plan
from headwise_models._generating.detokenizer import NewToken
from headwise_models._inputs import Batch, ModelInput
from headwise_models._networks.experts import Experts
from headwise_models._networks.network import SkipBlocks, run_network, without_none
from headwise_models._options import ExplainOptions
from headwise_models._results.run import HeadWeights
from headwise_models._stages.activations import StageReachedError
from headwise_models._stages.catalog import Catalog
from headwise_models._stages.relevance import RuleChoice
from headwise_models._stages.tap import relevance_on

# The numbers that a pass holds for one token, as multiples of what the linear layers give for it.
_KEPT, _KEPT_FOR_RULES, _WORKING = 1.3, 2.6, 4


class NativeEngine(Engine):
    """`source` has the checkpoint's files. `generation` is None for a network that does not generate."""

    name = "native"

    def __init__(
        self, plan: Plan, output_layer: OutputLayer, source: Source | None, generation: GenerationSettings | None = None
    ) -> None:
        self.source = source
        self.plan, self.network, self.output_layer, self.generation = plan, plan.network, output_layer, generation
        self.backend, self.dtype, self.layer_count = self.network.backend, self.network.dtype, len(self.network.layers)
        self.eos_token_ids = () if generation is None else generation.eos_token_ids

    def arguments(self, batch: Batch, last: int | None = None) -> tuple[list[Array], dict[str, Any]]:
        """An array for each of the network's inputs, and the keywords of its `wire`."""
        if (patching := self.plan.patching) is not None:
            pixels = asarray(batch.features["pixel_values"], device=self.backend, dtype=self.dtype)
            return [patching.cut(self.backend, pixels)], {}
        if (vectors := batch.features.get("inputs_embeds")) is not None:
            return [asarray(vectors, device=self.backend, dtype=self.dtype)], {}
        ids, mask, decoder_ids = batch.input_ids, batch.attention_mask, batch.decoder_input_ids
        assert ids is not None and mask is not None  # noqa: PT018
        given = without_none(
            padding_mask=mask,
            decoder_padding_mask=batch.decoder_attention_mask,
            token_types=batch.token_type_ids,
            pooled=batch.pooling_mask,
            last=None if self.generation is None else last,
        )
        arrays = [self.network.embed(each) for each in (ids, decoder_ids) if each is not None]
        return arrays, self.network.options(ids, mask) | given

    def forward(self, call: Call) -> Array:
        tape = Tape(self.backend, Keep.NOTHING, call.observers, step=call.step)
        try:
            hidden = run_network(tape, self.network, *self.arguments(call.batch, call.last)).data
        except StageReachedError as stop:
            return stop.output.data
        is_longer = hidden.ndim == 3 and call.last is not None and hidden.shape[1] > call.last
        return observed_logits(
            self.backend, self.output_layer(hidden[:, -(call.last or 0) :, :] if is_longer else hidden), call
        )

    def record(self, call: Call, options: ExplainOptions, true_gradient: bool = False) -> Recording:
        if options.exact is not None:
            check_rule(self.network, options.exact)
        keep = Keep.RESIDUAL_SUMS if options.config.residual_gamma else Keep.MODIFIED_GRADIENT
        keep = Keep.EVERYTHING if true_gradient or options.exact is not None else keep
        own = RuleChoice(options.rules or {})
        choices = [own] * bool(options.rules) + [RuleChoice({"*": Gamma(options.gamma)})] * bool(options.gamma)
        # The block that the pass ends in has no output to start from again.
        depth = self.layer_count if call.until is None or call.until.layer is None else call.until.layer
        recomputed = set(range(depth * options.recompute)).difference(call.linked_layers)
        tape = Tape(self.backend, keep, [*choices, *call.observers], recompute=recomputed, step=call.step)
        sources: list[Value] = []
        try:
            hidden = run_network(tape, self.network, *self.arguments(call.batch, call.last), sources)
            layer = self.output_layer
        except StageReachedError as stop:
            hidden, layer = stop.output, OutputLayer(self.backend)
        own.check_all_used()
        return _TapeRecording(tape, sources, hidden, layer)

    def memory_needed(self, model_input: ModelInput, options: ExplainOptions | None, last: int | None) -> int:
        patching, (per_block, width, heads, outputs) = self.plan.patching, self._sizes
        length = len(model_input) or int(
            np.prod(patching.grid(model_input.features["pixel_values"].shape[2:]) if patching else 0)
        )
        numbers = _WORKING * max(per_block, default=0) * length + 3 * outputs * min(last or length, length)
        if not isinstance(self.backend, TiledBackend):  # the plain formulas make every score at once
            numbers += 5 * heads * length**2
        if options is not None:
            has_rules = options.exact is not None or options.gamma or options.rules
            kept = (_KEPT_FOR_RULES if has_rules else _KEPT) * np.array(per_block) + 4 * width * bool(
                options.residual_gamma
            )
            numbers += length * int(width * len(kept) + kept.max(initial=0) if options.recompute else kept.sum())
        return numbers * (8 if self.dtype == "float64" else 4)

    def generate(self, request: GenerationRequest) -> Iterator[NewToken]:
        assert self.generation is not None
        return generate(self.network, self.output_layer, self.generation, self.plan.context_length or 0, request)

    def lens(self, call: Call, catalog: Catalog, position: int) -> dict[int, Floats]:
        """Layers whose output does not fit the last one's, as an encoder's or one on a finer grid, are left out."""
        blocks, (arrays, options) = _BlockOutputs(), self.arguments(call.batch)
        run_network(
            Tape(self.backend, Keep.NOTHING, [*call.observers, blocks], step=call.step), self.network, arrays, options
        )
        outputs, last = blocks.by_layer, max(blocks.by_layer)

        def ended_after(layer: int) -> Floats:
            tape = SkipBlocks(self.backend, lambda index, _: outputs[layer if index == last else index][1])
            hidden = run_network(tape, self.network, arrays, options).data
            logits = self.output_layer(hidden[:, position, :] if hidden.ndim == 3 else hidden)
            return np.array(finite_on_host(self.backend, "logits", logits)[0])

        kind = outputs[last][0].source, outputs[last][1].shape
        return {layer: ended_after(layer) for layer, (stage, x) in outputs.items() if (stage.source, x.shape) == kind}

    def state_dict(self) -> dict[str, NDArray[Any]]:
        return self.network.state_dict()

    def head_weights(self, layer: int) -> HeadWeights:
        layers = [module for _, module in self.network.layers[layer].named_modules() if hasattr(module, "num_heads")]
        if not layers or not all(isinstance(each, MultiHeadAttention) for each in layers):
            kinds = " and ".join(type(each).__name__ for each in layers) or "no attention layer"
            raise ConfigError(
                f"head_weights needs multi-head attention, and layer {layer} has {kinds}; see state_dict()"
            )
        found = []
        for each in layers:
            assert isinstance(each, MultiHeadAttention)
            q, k, v, o = (
                part.state_dict()["weight"] for part in (each.q_proj, each.k_proj, each.v_proj, each.out_proj)
            )
            found.append(HeadWeights.from_projections(q, k, v, o, each.num_heads))
        return HeadWeights(*map(np.concatenate, zip(*found, strict=True)))

    @cached_property
    def _sizes(self) -> tuple[list[int], int, int, int]:
        """What each block's linear layers give for a token; the widest input; the most heads; the outputs."""
        modules = [module for _, module in self.network.named_modules()]
        width = min((module.in_features for module in modules if isinstance(module, Linear)), default=1)
        width = max((getattr(module, "d_model", width) for module in modules), default=width)
        heads = max(getattr(module, "num_heads", 1) for module in modules)
        outputs = self.network.head.out_features if hasattr(self.network, "head") else width
        return [max(_linear_outputs(block), 8 * width) for block in self.network.layers], width, heads, outputs


def _linear_outputs(block: Module) -> int:
    """A token takes only some of the experts, and is copied for each."""
    total = sum(module.out_features for _, module in block.named_modules() if isinstance(module, Linear))
    for _, module in block.named_modules():
        if isinstance(module, Experts):
            total -= _linear_outputs(module.experts[0]) * (len(module.experts) - 2 * module.routing.top_k)
    return total


class _TapeRecording(Recording):
    def __init__(self, tape: Tape, sources: Sequence[Value], hidden: Value, output_layer: OutputLayer) -> None:
        self._tape, self._sources, self._hidden, self._layer = tape, sources, hidden, output_layer
        self._states = tape.backend.xp.reshape(hidden.data, (hidden.shape[0], -1, hidden.shape[-1]))

    def outputs(self, rows: Sequence[int], positions: Sequence[int]) -> Floats:
        backend, (count, length, width) = self._tape.backend, self._states.shape
        index = backend.from_numpy(np.array(rows) * length + np.array(positions) % length, "int64")
        states = backend.xp.take(backend.xp.reshape(self._states, (count * length, width)), index, axis=0)
        return finite_on_host(backend, self._layer.noun, self._layer(states))

    def reverse(self, seeds: Sequence[Seed], kind: Pass, config: LRPConfig) -> InputRelevance:
        backend, direction = self._tape.backend, np.zeros(self._states.shape)
        for seed in seeds:
            state = self._states[seed.row, seed.position, :]
            direction[seed.row, seed.position] += self._layer.direction(seed, state, kind is Pass.GRADIENT)
        hidden = self._hidden.data if kind is Pass.GRADIENT else backend.widen(self._hidden.data)
        signal = backend.from_numpy(direction.reshape(self._hidden.shape), backend.dtype_name(hidden))
        start = [(self._hidden, signal * hidden if kind is Pass.RELEVANCE else signal)]
        pairs = zip(self._tape.reverse(kind, start, self._sources, config).signals, self._sources, strict=True)
        found = [backend.xp.sum(relevance_on(Walk(backend, kind, config), s, x.data), axis=-1) for s, x in pairs]
        if found[0].ndim == 3:  # by patch
            return InputRelevance(tokens=[None], features={"pixel_values": found[0]})
        return InputRelevance(tokens=found)


class _BlockOutputs(Observer):
    def __init__(self) -> None:
        self.by_layer: dict[int, tuple[Stage, Array]] = {}

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        if stage.role is Role.BLOCK_OUTPUT:
            self.by_layer[stage.layer or 0] = stage, output.data
        return output
