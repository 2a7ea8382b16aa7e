"""A causal language model: logits, generation and explanation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError, LRPConfig, StateError
from headwise.backend import Array
from headwise.checks import whole_number
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._checkpoints.generation_settings import GenerationSettings
from headwise_models._errors import PromptError
from headwise_models._explaining.answer import AnswerExplanation, contrasted
from headwise_models._explaining.editor import Editor
from headwise_models._explaining.edits import Edits, listed
from headwise_models._explaining.explanation import Explanation
from headwise_models._explaining.findings import wording
from headwise_models._explaining.method import Method, Rules
from headwise_models._explaining.scores import Ask, finite_on_host
from headwise_models._family import Plan
from headwise_models._generating.loop import Generation, NewToken, Opening, collected, new_tokens
from headwise_models._generating.sampling import Sampler
from headwise_models._networks.decoder import Decoder
from headwise_models._networks.encoder_decoder import EncoderDecoder
from headwise_models._networks.network import Feed, hidden_states
from headwise_models._tasks.citing import Citing
from headwise_models._tasks.model import needed
from headwise_models._text.chat import ChatTemplate, TemplateArgs
from headwise_models._text.prompts import Prompt, Question, Vocabulary, ask_each
from headwise_models._text.tokenizer import Tokens
from headwise_models._text.tokenizer_files import load_tokenizer


class LanguageModel(Citing):
    """What `load` returns for a causal language model.

    Attributes:
        name: the hub name or folder that it came from.
        config: the values of its config.json.
        tokenizer: None if the checkpoint has none; prompts must then be token ids.
        eos_token_ids: the tokens at which generation stops. A chat also stops at the tokenizer's own.
    """

    _network: Decoder | EncoderDecoder
    _reads_last_token = True

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        super().__init__(checkpoint, plan)
        tokenizer, size = load_tokenizer(self._source), self._network.head.out_features
        template = ChatTemplate.from_source(self._source, tokenizer)
        self._vocabulary = Vocabulary(size, needed(plan, "context_length"), tokenizer, template)
        self._generation = GenerationSettings(
            self._source, checkpoint.parsed_config.values, size, tokenizer is not None
        )
        self.eos_token_ids = self._generation.eos_token_ids

    def logits(self, ids: Any, *, padding_mask: Any = None, edit: Edits = ()) -> Array:
        """(N, L) token ids -> (N, L, vocabulary), as an array of the model's device."""
        checked = self._vocabulary.ids("ids", ids, "N", "L")
        return self._logits(Feed([self._network.embed(checked)], {"padding_mask": padding_mask}), edit)

    def generate(self, prompt: Prompt, max_new_tokens: int = 32, **options: Any) -> Generation:
        """Continue `prompt`. It takes the options of `stream`."""
        return collected(self.stream(prompt, max_new_tokens, **options), max_new_tokens)

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 32,
        *,
        chat: bool = False,
        template_args: TemplateArgs = None,
        stop_at_eos: bool = True,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        edit: Edits = (),
        **settings: Any,
    ) -> Iterator[NewToken]:
        """Yield new tokens as they are made: greedily, unless `do_sample` or a setting of sampling asks otherwise.

        The checkpoint's generation settings apply. `settings`, such as `repetition_penalty=1.2`, take their place, and
        None there turns one off. In `edit`, indices refer to the prompt, and `tokens=None` covers new tokens too.
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        settings |= {name: value for name, value in sampling.items() if value is not None}
        tokens = self._vocabulary.prompt(prompt, chat, template_args)
        return self._stream(tokens, max_new_tokens, settings | {"seed": seed, "stop_at_eos": stop_at_eos, "edit": edit})

    def explain(
        self,
        prompt: Prompt,
        *,
        target: int | str | None = None,
        contrast: int | str | None = None,
        chat: bool = False,
        template_args: TemplateArgs = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
        rules: Rules = None,
        edit: Edits = (),
    ) -> Explanation:
        """How much each token of `prompt` adds to the score of the next token.

        Args:
            target: an id or the text of one token; by default the predicted one.
            contrast: explain the target's logit minus this token's, in place of `score`.
            chat: take the text as a user's message, and apply the checkpoint's chat template. A prompt that is a list
                of messages, each with a "role" and a "content", always goes through the template.
            template_args: variables for the template, such as `{"enable_thinking": False}`. They imply `chat`.
            score: "centered" is the logit minus the mean logit, and "logit" the raw logit.
            attention: "attnlrp" or "cplrp".
            recompute: keep only each block's input, and run the block again on the way back.
            attention_maps: also return every head's attention weights, which take L x L numbers each.
            exact: run the rules with their denominators under this config, in place of their gradient form.
            rules: a `headwise.ops.Rule` in place of their own for some stages, by a role or a glob pattern of names.
            edit: explain the run with these changes, as `run` takes them. `account.edits` is what their values add.
        """
        question = self._question(prompt, target, contrast, chat, template_args)
        return self._explain([question], Method(score, attention, recompute, attention_maps, exact, rules, edit=edit))[
            0
        ]

    def explain_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        targets: Sequence[int | str | None] | None = None,
        contrasts: Sequence[int | str | None] | None = None,
        chat: bool = False,
        template_args: TemplateArgs = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
        rules: Rules = None,
        edit: Edits = (),
    ) -> list[Explanation]:
        """`explain` for each of `prompts`, in one padded pass. `targets` and `contrasts` have an entry for each."""
        ask = partial(self._question, chat=chat, template_args=template_args)
        questions = ask_each(ask, prompts, targets, contrasts)
        return self._explain(questions, Method(score, attention, recompute, attention_maps, exact, rules, edit=edit))

    def explain_answer(
        self,
        prompt: Prompt,
        answer: str | Sequence[int] | None = None,
        *,
        max_new_tokens: int = 32,
        settings: Mapping[str, Any] | None = None,
        per_token: bool = True,
        contrast: str | Sequence[int] | None = None,
        chat: bool = False,
        template_args: TemplateArgs = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
        rules: Rules = None,
        edit: Edits = (),
    ) -> AnswerExplanation:
        """Explain every token of a continuation, from one forward pass. It also takes the options of `explain`.

        Args:
            answer: text or ids. By default it is what `generate` gives for `max_new_tokens` and `settings`.
            settings: options of `generate`, such as `{"repetition_penalty": 1.0}`.
            per_token: give `matrix` and `steps`, at one reverse pass for each token. Without it, the answer is
                explained as one span, in one reverse pass.
            contrast: another answer, whose score is subtracted. Each is then one span, and the result has only the
                prompt's tokens.
        """
        edit = listed(edit)
        method = Method(score, attention, recompute, attention_maps, exact, rules, edit=edit).check(self._network)
        tokens = self._vocabulary.prompt(prompt, chat, template_args)
        other = None if contrast is None else self._vocabulary.answer(contrast, tokens)
        said = self._answer_to(tokens, answer, max_new_tokens, settings, edit)
        if other is None:
            return self._explain_answer(tokens, said, per_token, method)
        if other.ids == said.ids:
            raise PromptError(f"contrast must differ from the answer, but both are {''.join(said.texts)!r:.200}")
        return contrasted(*(self._explain_answer(tokens, each, False, method) for each in (said, other)))

    def _answer_to(
        self,
        prompt: Tokens,
        answer: Any,
        count: int,
        settings: Mapping[str, Any] | None,
        edit: Edits = (),
        *,
        with_end: bool = True,
    ) -> Tokens:
        """`answer`, or else what the model says. Without `with_end`, that leaves out a closing special token."""
        if settings is not None and (answer is not None or not isinstance(settings, Mapping)):
            raise ConfigError(f"settings must be a dict, and is for an answer that is generated; got {settings!r:.200}")
        if answer is None:
            count = whole_number("max_new_tokens", count)
            if "edit" in (settings or ()):
                raise ConfigError("give edit= by itself, not among settings, so that the explanation follows it too")
            options = {**(settings or {}), "edit": edit}
            answer = collected(self._stream(prompt, count, options, insist=False), count).token_ids
            ends = {*self.eos_token_ids, self.tokenizer and self.tokenizer.special_token_id("eos_token")}
            if not with_end and answer[-1] in ends and not (answer := answer[:-1]):
                return Tokens([], [])
        return self._vocabulary.answer(answer, prompt)

    def _check_choices(self, target: Any, contrast: Any) -> tuple[int | None, int | None]:
        return self._question([0], target, contrast)[1:3]

    def _question(
        self,
        prompt: Prompt,
        target: int | str | None,
        contrast: int | str | None,
        chat: bool = False,
        template_args: TemplateArgs = None,
    ) -> Question:
        vocabulary = self._vocabulary
        return Question(
            vocabulary.prompt(prompt, chat, template_args),
            None if target is None else vocabulary.token("target", target),
            None if contrast is None else vocabulary.token("contrast", contrast),
        )

    def _name_of(self, target_id: int, prompt: Tokens) -> str:
        return self._vocabulary.text(target_id, prompt.ids)

    def _explain_answer(self, prompt: Tokens, answer: Tokens, per_token: bool, method: Method) -> AnswerExplanation:
        whole, count = prompt.followed_by(answer).first(-1), len(answer.ids)
        asks = [Ask(0, index - count, token) for index, token in enumerate(answer.ids)]
        feed = self._feed([whole], None if method.attention_maps else count)
        if not isinstance(method.edit, Editor):  # its indices count the prompt's tokens, as in generation
            editors = self._editing(method.edit, self._feed([prompt]), count - 1)
            method = replace(method, edit=self._explainable(editors))
        found = self._findings(feed, method, *([[ask] for ask in asks] if per_token else [asks]))
        total = reduce(add, found)
        steps = (
            self._explanation(each, 0, whole.first(seen), *self._columns(feed, 0, seen))
            for seen, each in enumerate(found, len(prompt.ids))
        )
        return AnswerExplanation(
            model=self.name,
            prompt_length=len(prompt.ids),
            answer_tokens=answer.texts,
            answer_ids=answer.ids,
            probabilities=np.array([score.probability for score in total.scores]),
            steps=list(steps) if per_token else None,
            **wording(whole),
            **total.evidence(0, *self._columns(feed, 0)),
        )

    def _opening(self, prompt: Tokens) -> Opening:
        return Opening(prompt.ids)

    def _stream(
        self, prompt: Tokens, count: int, options: Mapping[str, Any], insist: bool = True
    ) -> Iterator[NewToken]:
        asked, opening = dict(options), self._opening(prompt)
        ids = opening.ids
        seed, stops, edit = asked.pop("seed", None), asked.pop("stop_at_eos", True), asked.pop("edit", ())
        settings = self._generation.under(asked, insist=insist)
        room = self.context_length - len(ids) + 1  # the last new token is never fed back
        if whole_number("max_new_tokens", count, 0) > room:
            raise PromptError(
                f"the prompt has {len(ids)} tokens, so the model's context of {self.context_length} leaves room for "
                f"{room} new ones, but max_new_tokens is {count}"
            )
        turn_end = self.tokenizer.special_token_id("eos_token") if prompt.is_chat and self.tokenizer else None
        ends = {*self.eos_token_ids, *([] if turn_end is None else [turn_end])}
        ends = set(settings.get("eos_token_id", ())) if "eos_token_id" in asked else ends
        network, seen = self._network, list[int]()
        editors = self._editing(edit, self._feed([prompt]), max(count - 1, 0)) if edit else []
        backend, caches = network.backend, network.new_caches() if self._can_cache(editors) else None
        source = [] if opening.source is None else [network.embed(np.array([opening.source]))]
        run = hidden_states(network, source, caches, count, editors)

        def logits_after(cached: int) -> Array:
            """Of the token after `seen`, of which the caches hold the first `cached`."""
            for editor in editors:
                editor.cached = cached
            with backend.decoding(count) if len(seen) - cached == 1 and (cached or not source) else nullcontext():
                return self._head(run(network.embed(np.array([seen[cached:]]))), editors)

        def advance(pending: list[int]) -> NDArray[Any]:
            nonlocal caches, run
            seen.extend(pending)
            try:
                logits = logits_after(len(seen) - len(pending) if caches else 0)
            except StateError:  # at this length, RoPE turns every earlier key otherwise than the caches hold it
                caches = network.new_caches() if caches else None
                run = hidden_states(network, source, caches, count, editors)
                logits = logits_after(0)
            return np.asarray(finite_on_host(backend, "logits", logits)[0, 0])

        sampler = Sampler(settings, seed)
        return new_tokens(advance, opening, count, settings, sampler, self.tokenizer, ends=ends, stop_at_end=stops)
