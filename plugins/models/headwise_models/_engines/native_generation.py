"""Generation on the native engine: its caches, under the loops that choose tokens."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from headwise import MLA, StateError
from headwise._internal.passes import Stepper
from headwise.backend import Array
from headwise.ops import Role, Tape, Value
from headwise_models._arrays import Floats, Integers, finite_on_host
from headwise_models._checkpoints.generation_settings import GenerationSettings
from headwise_models._engines.base import Call, GenerationRequest, observed_logits
from headwise_models._engines.output_layers import OutputLayer
from headwise_models._errors import PromptError
from headwise_models._generating.beam_search import beam_search
from headwise_models._generating.detokenizer import Detokenizer, NewToken
from headwise_models._generating.logits_processors import LogitsProcessor
from headwise_models._generating.loop import one_at_a_time
from headwise_models._generating.sampling import Sampler
from headwise_models._inputs import Batch
from headwise_models._networks.network import Network, run_network


def generate(
    network: Network,
    output_layer: OutputLayer,
    stored: GenerationSettings,
    context_length: int,
    request: GenerationRequest,
) -> Iterator[NewToken]:
    prompt, count, tokenizer = request.prompt, request.max_new_tokens, request.tokenizer
    source = prompt.input_ids if prompt.decoder_input_ids else None
    start = prompt.decoder_input_ids[:1] or prompt.input_ids  # a forced first token is a setting's to choose
    settings = stored.under(request.settings)
    if count > (room := context_length - len(start) + 1):  # the last new token is never fed back
        raise PromptError(
            f"the prompt has {len(start)} tokens, so the model's context of {context_length} leaves room for "
            f"{room} new ones, but max_new_tokens is {count}"
        )
    turn_end = tokenizer.special_token_id("eos_token") if prompt.messages and tokenizer else None
    ends = {*stored.eos_token_ids, *([] if turn_end is None else [turn_end])}
    ends = set(settings.get("eos_token_id", ())) if "eos_token_id" in request.settings else ends
    processor = LogitsProcessor(settings, len(start), count, source or start, ends)
    text = Detokenizer(tokenizer, () if source else start, request.silent_ids, settings.get("stop_strings", ()))
    decoder, stops = _Decoding(network, output_layer, request, source), ends if request.stop_at_eos else set()
    if settings.get("num_beams", 1) > 1:
        return beam_search(decoder, start, count, settings, processor, text, stops)
    return one_at_a_time(decoder, start, count, settings, processor, Sampler(settings, request.seed), text, stops)


class _Decoding:
    """A network as a function from new ids to the next token's logits."""

    def __init__(self, network: Any, output_layer: OutputLayer, request: GenerationRequest, source: list[int] | None):
        self._network, self._output_layer, self._count, self._editor = (
            network,
            output_layer,
            request.max_new_tokens,
            request.editor,
        )
        self._source = [] if source is None else [network.embed(np.array([source]))]
        self._call = Call(batch=Batch.of([request.prompt]), observers=[request.editor] if request.editor else [])
        self._seen, self._can_cache = np.zeros((1, 0), np.int64), self._edits_allow_caches()
        self._restart()

    def __call__(self, ids: Integers, rows: Sequence[int] | None = None) -> Floats:
        """(N, new) ids -> (N, vocabulary). `rows` says which earlier row each goes on from."""
        if rows is not None:
            self._seen = self._seen[list(rows)]
            for entry in self._caches or ():
                for cache in entry if isinstance(entry, tuple) else [entry]:
                    cache.select(list(rows))
        cached, self._seen = self._seen.shape[1], np.concatenate([self._seen, ids], axis=1)
        try:
            logits = self._logits_after(cached if self._caches else 0)
        except StateError:  # at this length, RoPE rotates every earlier key otherwise than the caches hold it
            self._restart()
            logits = self._logits_after(0)
        return finite_on_host(self._network.backend, "logits", logits)[:, 0]

    def _restart(self) -> None:
        self._caches = self._network.new_caches() if self._can_cache else None
        last = None if self._editor and self._editor.plan.applies else 1  # a function is given every new token

        def wiring(tape: Tape, x: Array) -> Value:
            return run_network(tape, self._network, [*self._source, x], {"caches": self._caches, "last": last})

        self._step = Stepper(self._network.backend, wiring, self._count, self._call.observers)

    def _logits_after(self, cached: int) -> Array:
        backend, new = self._network.backend, self._seen[:, cached:]
        if self._editor is not None:
            self._editor.cached = cached
        with backend.decoding(self._count) if new.size == 1 and (cached or not self._source) else nullcontext():
            hidden = self._step(self._network.embed(new))
            return observed_logits(
                backend, self._output_layer(hidden if hidden.shape[1] == 1 else hidden[:, -1:, :]), self._call
            )

    def _edits_allow_caches(self) -> bool:
        """An applied module that mixes tokens needs them all. Latent attention makes no keys and values for a cache."""
        if self._editor is None:
            return True
        plan = self._editor.plan
        if plan.mixes_tokens:
            return False
        edits_keys = any(own[0].entry.stage.role in (Role.KEYS, Role.VALUES) for own in plan.changes.values())
        return not (edits_keys and any(isinstance(module, MLA) for _, module in self._network.named_modules()))
