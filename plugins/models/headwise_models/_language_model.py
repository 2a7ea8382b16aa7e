"""A causal language model: logits, generation and explanation."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import LRPConfig
from headwise._checks import whole_number
from headwise._progress import progress
from headwise._tape import Keep, Tape, Value
from headwise.backend import Array
from headwise_models._answer import AnswerExplanation
from headwise_models._attribution import finite_on_host
from headwise_models._byte_pairs import byte_pair_tokenizer
from headwise_models._chat import ChatTemplate
from headwise_models._checkpoint import Checkpoint
from headwise_models._decoder import Decoder
from headwise_models._errors import CheckpointError, PromptError
from headwise_models._explainer import Explainer
from headwise_models._explanation import Explanation
from headwise_models._model import TextModel
from headwise_models._prompts import Prompt, Question, Vocabulary, ask_each
from headwise_models._sampling import Sampler
from headwise_models._scores import Readout
from headwise_models._tokenizer import TextStream, Tokenizer


class NewToken(NamedTuple):
    """`text` is empty for an end-of-text token, and while a character is unfinished."""

    id: int
    text: str


@dataclass(frozen=True)
class Generation:
    """The new text and the new ids. An end-of-text token that stopped it is in `token_ids` alone."""

    text: str
    token_ids: list[int]


class LanguageModel(TextModel):
    """What `load` returns for a causal language model.

    Attributes:
        name: the hub name or folder that it came from.
        config: the values of its config.json.
        tokenizer: None if the checkpoint has none; prompts must then be token ids.
        eos_token_ids: the tokens at which generation stops.
    """

    _network: Decoder

    def __init__(self, checkpoint: Checkpoint, network: Decoder, context_length: int) -> None:
        super().__init__(checkpoint, network)
        tokenizer = Tokenizer._from(self._source) or byte_pair_tokenizer(self._source)
        self._vocabulary = Vocabulary(network.head.out_features, context_length, tokenizer, ChatTemplate(self._source))
        self._readout = Readout(network.head)
        eos = (self._source.json("generation_config.json") or {}).get("eos_token_id")
        eos = checkpoint._config.get("eos_token_id", []) if eos is None else eos
        self.eos_token_ids = tuple(eos) if isinstance(eos, list) else (eos,)
        if not all(isinstance(token, int) for token in self.eos_token_ids):
            raise CheckpointError(f"eos_token_id must be an id or a list of ids, got {eos!r}")

    def logits(self, ids: Any, *, padding_mask: Any = None) -> Array:
        """(N, L) token ids -> (N, L, vocabulary), as an array of the model's device."""
        checked = self._vocabulary.ids("ids", ids, "N", "L")
        with progress("running", len(self._network.layers)) as step:
            return self._logits(checked, padding_mask=padding_mask, step=step)

    def generate(self, prompt: Prompt, max_new_tokens: int = 32, **options: Any) -> Generation:
        """Continue `prompt`. It takes the options of `stream`."""
        tokens, new = self.stream(prompt, max_new_tokens, **options), []
        with progress("generating", max_new_tokens) as step:
            for token in tokens:
                new.append(token)
                step()
        return Generation("".join(token.text for token in new), [token.id for token in new])

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 32,
        *,
        chat: bool = False,
        stop_at_eos: bool = True,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[NewToken]:
        """Yield new tokens as they are made: greedily, unless `temperature`, `top_k` or `top_p` asks for sampling."""
        ids, sampler = self._vocabulary.prompt(prompt, chat).ids, Sampler(temperature, top_k, top_p, seed)
        room = self.context_length - len(ids) + 1  # the last new token is never fed back
        if whole_number("max_new_tokens", max_new_tokens, 0) > room:
            raise PromptError(
                f"the prompt has {len(ids)} tokens, so the model's context of {self.context_length} leaves room for "
                f"{room} new ones, but max_new_tokens is {max_new_tokens}"
            )
        return self._stream(ids, max_new_tokens, sampler, self.eos_token_ids if stop_at_eos else ())

    def explain(
        self,
        prompt: Prompt,
        *,
        target: int | str | None = None,
        contrast: int | str | None = None,
        chat: bool = False,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
    ) -> Explanation:
        """How much each token of `prompt` adds to the score of the next token.

        Args:
            target: an id or the text of one token; by default the predicted one.
            contrast: explain the target's logit minus this token's, in place of `score`.
            chat: take the text as a user's message, and apply the checkpoint's chat template. A prompt that is a list
                of messages, each with a "role" and a "content", always goes through the template.
            score: "centered" is the logit minus the mean logit, and "logit" the raw logit.
            attention: "attnlrp" or "cplrp".
            recompute: keep only each block's input, and run the block again on the way back.
            attention_maps: also return every head's attention weights, which take L x L numbers each.
            exact: run the rules with their denominators under this config, in place of their gradient form.
        """
        question = self._question(prompt, target, contrast, chat)
        return self._explainer(score, attention, recompute, attention_maps, exact).batch([question])[0]

    def explain_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        targets: Sequence[int | str | None] | None = None,
        contrasts: Sequence[int | str | None] | None = None,
        chat: bool = False,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
    ) -> list[Explanation]:
        """`explain` for each of `prompts`, in one padded pass. `targets` and `contrasts` have an entry for each."""
        questions = ask_each(partial(self._question, chat=chat), prompts, targets, contrasts)
        return self._explainer(score, attention, recompute, attention_maps, exact).batch(questions)

    def explain_answer(
        self,
        prompt: Prompt,
        answer: str | Sequence[int] | None = None,
        *,
        max_new_tokens: int = 32,
        per_token: bool = True,
        chat: bool = False,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
    ) -> AnswerExplanation:
        """Explain every token of a continuation, from one forward pass. It also takes the options of `explain`.

        Args:
            answer: text or ids. By default it is generated greedily, up to `max_new_tokens` or an end-of-text token.
            per_token: give `matrix` and `steps`, at one reverse pass for each token. Without it, the answer is
                explained as one span, in one reverse pass.
        """
        explainer = self._explainer(score, attention, recompute, attention_maps, exact)
        tokens = self._vocabulary.prompt(prompt, chat)
        if answer is None:
            answer = self.generate(tokens.ids, whole_number("max_new_tokens", max_new_tokens)).token_ids
        return explainer.answer(tokens, self._vocabulary.answer(answer, tokens), per_token)

    def _question(
        self, prompt: Prompt, target: int | str | None, contrast: int | str | None, chat: bool = False
    ) -> Question:
        vocabulary = self._vocabulary
        return Question(
            vocabulary.prompt(prompt, chat),
            None if target is None else vocabulary.token("target", target),
            None if contrast is None else vocabulary.token("contrast", contrast),
        )

    def _explainer(
        self, score: str, attention: str, recompute: bool, attention_maps: bool, exact: LRPConfig | None
    ) -> Explainer:
        parts = (self.name, self._network, self._readout, self._vocabulary)
        return Explainer(*parts, score, attention, recompute, attention_maps, exact)

    def _logits(self, ids: NDArray[np.int64], **options: Any) -> Array:
        network = self._network
        tape = Tape(network.backend, Keep.NOTHING)
        logits = self._readout.logits(tape.run("", network, Value(network.embed(ids)), **options).data)
        tape.commit()
        return logits

    def _stream(self, ids: list[int], count: int, sampler: Sampler, stops: tuple[int, ...]) -> Iterator[NewToken]:
        caches, pending = self._network.new_caches(), ids
        texts = None if self.tokenizer is None else TextStream(self.tokenizer, ids)
        for remaining in reversed(range(count)):
            with self._network.backend.decoding(count) if len(pending) == 1 else nullcontext():
                logits = self._logits(np.array([pending]), caches=caches, last=1)
            token = sampler.choose(finite_on_host(self._network.backend, "logits", logits)[0, 0])
            if token in stops:
                yield NewToken(token, "" if texts is None else texts.flush())
                return
            text = f"<{token}>" if texts is None else texts.add(token) + ("" if remaining else texts.flush())
            yield NewToken(token, text)
            pending = [token]
