"""Lets `headwise.diff` run a model, and tells it how to read the logits."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from headwise import Cache, ConfigError, Module, get_backend
from headwise.backend import Array
from headwise.ops import Tape, Value
from headwise.plugins import DiffModel
from headwise_models._checkpoints.opening import open_checkpoint
from headwise_models._engines.native import NativeEngine
from headwise_models._errors import PromptError
from headwise_models._heads.logits import LogitHead
from headwise_models._inputs import Batch, ModelInput
from headwise_models._loading.native import built
from headwise_models._models.base import Model
from headwise_models._networks.blocks import last_tokens
from headwise_models._networks.decoder import Decoder
from headwise_models._networks.network import Network
from headwise_models._pipeline import Pipeline


class DiffCall(NamedTuple):
    """One model on one input. `module` on `x` is what the diff runs."""

    pipeline: Pipeline
    engine: NativeEngine
    model_input: ModelInput
    module: Module
    x: Array


class _Labels(Module):
    """From embeddings or patches to an encoder's logits, or to an embedder's vector."""

    def __init__(self, network: Network, options: Mapping[str, Any]) -> None:
        super().__init__(device=network.backend, dtype=network.dtype)
        self.network, self._options = network, options

    def wire(self, tape: Tape, x: Value) -> Value:
        hidden, head = tape.run("", self.network, x, **self._options), getattr(self.network, "head", None)
        return hidden if head is None else tape.run("head", head, hidden)


class _NextToken(Module):
    """From a prompt's embeddings to the logits of the token after it; or, with `every`, after each of its tokens."""

    def __init__(self, network: Decoder) -> None:
        super().__init__(device=network.backend, dtype=network.dtype)
        self.network = network

    @property
    def new_cache(self) -> Callable[[], list[Cache] | None]:
        if self.network.new_caches() is None:
            raise AttributeError("a layer of this network keeps no cache")
        return self.network.new_caches

    def wire(self, tape: Tape, x: Value, *, cache: list[Cache] | None = None, every: bool = False) -> Value:
        hidden = tape.run("", self.network, x, caches=cache)
        return tape.run("head", self.network.head, last_tokens(tape, hidden, None if every else 1))


class _FirstToken(Module):
    """From a source's embeddings to the logits of the token after the decoder's prompt."""

    def __init__(self, network: Network, decoder_input_ids: Any) -> None:
        super().__init__(device=network.backend, dtype=network.dtype)
        self.network, self._ids = network, decoder_input_ids

    def wire(self, tape: Tape, x: Value) -> Value:
        hidden = tape.run("", self.network, x, Value(self.network.embed(self._ids)))
        return tape.run("head", self.network.head, last_tokens(tape, hidden, 1))


def is_transformers_model(thing: object) -> bool:
    """With or without PEFT's wrapper. Neither library is imported."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(thing).__mro__}
    return bool(kinds & {("transformers", "PreTrainedModel"), ("peft", "PeftModel")})


def adapt(subject: Any, given: Any) -> tuple[Module, Array] | tuple[Module, Array, DiffModel] | None:
    """A model that is not loaded yet is loaded on the host in float32. The diff copies it to each side."""
    named = isinstance(subject, str | os.PathLike) or is_transformers_model(subject)
    if not isinstance(model := _weights_of(subject) if named else subject, Model):
        return None
    pipeline, head = model.pipeline, model.pipeline.head
    if not isinstance(engine := pipeline.engine, NativeEngine):
        raise ConfigError(f"a diff compares backends, which only the native engine runs on; {model!r} is not on it")
    if engine.plan.patching is None and isinstance(given, os.PathLike):
        raise PromptError(f"{model.name} takes text, not an image")
    if engine.plan.patching is not None and isinstance(given, str) and not os.path.exists(given):
        raise PromptError(f"{model.name} takes an image, and no file has the name {given[:200]!r}")
    model_input, network = pipeline.process(given), engine.network
    (x, *_), options = engine.arguments(batch := Batch.of([model_input]))
    module: Module
    if isinstance(network, Decoder):
        module = _NextToken(network)
    elif batch.decoder_input_ids is not None:
        module = _FirstToken(network, batch.decoder_input_ids)
    else:
        module = _Labels(network, {key: value for key, value in options.items() if key != "padding_mask"})
    if not isinstance(head, LogitHead):
        return module, x
    is_causal = isinstance(module, _NextToken)
    return (
        module,
        x,
        DiffModel(
            options={"every": True} if is_causal else {},
            tokens=model_input.tokens.texts if is_causal or "at" in head.arguments else (),
            noun=head.noun,
            name_of=lambda index: head.name(index, model_input),
            independent=head.activation != "softmax",
            source=DiffCall(pipeline, engine, model_input, module, x),
        ),
    )


def _weights_of(subject: object) -> Model:
    """An object is not checked against its weights and config, since what else it does is what a diff looks for."""
    return Model(built(open_checkpoint(subject, None, None, None), get_backend("reference"), "float32"))
