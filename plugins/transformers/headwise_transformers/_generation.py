"""transformers' own `generate`, as a stream of tokens."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from headwise import ConfigError, HeadwiseError
from headwise_models import NewToken, NumericError, PromptError
from headwise_models.engine import Batch, Call, Detokenizer, GenerationRequest
from headwise_transformers._hooks import Hooks
from headwise_transformers._runner import Runner
from headwise_transformers._structure import Structure

_SAMPLING = ("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_OUR_OWN = ("max_length", "num_return_sequences", "return_dict_in_generate", "use_cache")


def generate(
    runner: Runner, structure: Structure, request: GenerationRequest, context_length: int
) -> Iterator[NewToken]:
    prompt, count = request.prompt, request.max_new_tokens
    # A text's decoder starts by itself, and a forced first token is then among the new ones, as on the native engine.
    start = prompt.decoder_input_ids[: 1 if prompt.input_ids else None] or prompt.input_ids
    if count > (room := context_length - len(start) + 1):
        raise PromptError(
            f"the prompt has {len(start)} tokens, so the model's context of {context_length} leaves room for "
            f"{room} new ones, but max_new_tokens is {count}"
        )
    settings = _settings(runner, request)
    stops = settings.pop("stop_strings", runner.body.generation_config.stop_strings) or ()
    text = Detokenizer(
        request.tokenizer,
        () if prompt.decoder_input_ids else start,
        request.silent_ids,
        [stops] if isinstance(stops, str) else stops,
    )
    return (
        _tokens(_Generation(runner, structure, request, start, settings | {"stop_strings": None}, text), text)
        if count
        else iter(())
    )


def _settings(runner: Runner, request: GenerationRequest) -> dict[str, Any]:
    """The caller alone says how long it is, and whether it samples."""
    asked, stored = dict(request.settings), runner.body.generation_config
    known = GenerationConfig().to_dict()  # type: ignore[no-untyped-call]
    if fixed := [key for key in asked if key in _OUR_OWN]:
        raise ConfigError(f"{fixed[0]} cannot be set: generate gives one sequence, of up to max_new_tokens")
    if unknown := [key for key in asked if key not in known or key.startswith("_")]:
        raise ConfigError(f"{unknown[0]} is not a setting; they are those of transformers' GenerationConfig")
    if asked.get("penalty_alpha") and not asked.get("do_sample"):
        raise ConfigError("penalty_alpha asks for contrastive search, which is not implemented")
    samples = (
        any(asked.get(key) is not None for key in _SAMPLING) if asked.get("do_sample") is None else asked["do_sample"]
    )
    if asked.get("temperature") == 0:
        samples, asked["temperature"] = False, None
    ends = asked.get("eos_token_id", stored.eos_token_id)
    ends = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
    if request.prompt.messages and request.tokenizer and "eos_token_id" not in asked:
        ends += [token for token in [request.tokenizer.special_token_id("eos_token")] if token is not None]
    ends, pad = list(dict.fromkeys(ends)) if request.stop_at_eos else [], stored.pad_token_id
    own = {"do_sample": samples, "max_new_tokens": request.max_new_tokens, "num_return_sequences": 1}
    own["max_length"] = None  # or transformers warns that there are both
    return asked | own | {"eos_token_id": ends or None, "pad_token_id": next(iter(ends), 0) if pad is None else pad}


class _CheckFinite(LogitsProcessor):
    """Greedy search would read NaN as token 0. Minus infinity is how a setting forbids a token."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if not scores.max() < torch.inf:
            raise NumericError("the logits hold NaN or infinity, from an edit, damaged weights or too narrow a dtype")
        return scores


class _Generation(StoppingCriteria):
    """Runs on a thread of its own, and never waits for its reader, so the model is not held between two tokens.

    `queue` gets each token, and then None, or an error.
    """

    def __init__(
        self,
        runner: Runner,
        structure: Structure,
        request: GenerationRequest,
        start: list[int],
        settings: dict[str, Any],
        text: Detokenizer,
    ) -> None:
        self._runner, self._request, self._start, self._settings, self._text = runner, request, start, settings, text
        self._batch, self._length = Batch.of([request.prompt]), len(start)
        self._hooks = Hooks(
            runner, structure, Call(batch=self._batch, observers=[request.editor] if request.editor else [])
        )
        self._hooks.on_embedding = self._note_cached
        self._has_beams = (settings.get("num_beams", runner.body.generation_config.num_beams) or 1) > 1
        self.queue, self.cancelled = SimpleQueue[int | BaseException | None](), threading.Event()
        self.ends = settings["eos_token_id"] or ()

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self._length, new = (
            self._length + 1,
            input_ids[:, input_ids.shape[1] - (self._length + 1 - len(self._start)) :].tolist(),
        )
        if not self._has_beams:
            self.queue.put(new[0][-1])
        return torch.tensor(
            [self.cancelled.is_set() or self._text.would_stop(row) for row in new], device=input_ids.device
        )

    def run(self) -> None:
        try:
            sequence = self._generated()
            new = sequence[len(self._start) :] if sequence[: len(self._start)] == self._start else sequence
            for token in new if self._has_beams else ():
                self.queue.put(token)
            self.queue.put(None)
        except (TypeError, ValueError) as error:
            refusal = ConfigError(f"transformers cannot generate with these settings: {error}")
            refusal.__cause__ = error
            self.queue.put(error if isinstance(error, HeadwiseError) else refusal)
        except BaseException as error:
            self.queue.put(error)

    def _generated(self) -> list[int]:
        runner, seed, editor = self._runner, self._request.seed, self._request.editor
        tensors, settings = runner.tensors(self._batch), dict(self._settings)
        if self._batch.input_ids is not None:
            tensors.pop("decoder_input_ids", None)
        if editor is not None and editor.plan.mixes_tokens:
            settings["use_cache"] = False
        with ExitStack() as stack:
            stack.enter_context(self._hooks.installed())
            if seed is not None:
                stack.enter_context(torch.random.fork_rng([runner.device] if runner.device.type == "cuda" else []))
                torch.manual_seed(seed)
            criteria, settings["logits_processor"] = StoppingCriteriaList([self]), LogitsProcessorList([_CheckFinite()])
            outputs = runner.module.generate(
                **tensors, **settings, stopping_criteria=criteria, return_dict_in_generate=True
            )
        sequence: list[int] = outputs["sequences"][0].tolist()
        return sequence

    def _note_cached(self, count: int) -> None:
        if self._request.editor is not None:
            self._request.editor.cached = max(self._length - count, 0)


def _tokens(generation: _Generation, text: Detokenizer) -> Iterator[NewToken]:
    """Each is held until the next has come, which says whether it is the last."""
    thread, held = threading.Thread(target=generation.run, name="headwise-generate"), None
    thread.start()
    try:
        while True:
            if isinstance(coming := generation.queue.get(), BaseException):
                raise coming
            if held is not None:
                yield text.add(held, is_last=coming is None, is_eos=held in generation.ends)
            if coming is None or held in generation.ends or text.has_stopped:
                return
            held = coming
    finally:
        generation.cancelled.set()
        thread.join()
