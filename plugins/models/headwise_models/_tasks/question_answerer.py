"""A model that answers a question with a span of a context."""

from typing import Any, NoReturn

import numpy as np

from headwise import ConfigError
from headwise_models._errors import PromptError
from headwise_models._explaining.edits import Edits
from headwise_models._explaining.parts import tokens_of_span, tokens_of_text
from headwise_models._explaining.readouts import SpanReadout
from headwise_models._explaining.scores import Ask, Score
from headwise_models._family import Plan
from headwise_models._tasks.reader import Choice, Reader
from headwise_models._text.prompts import Prompt, Question
from headwise_models._text.tokenizer import Tokens
from headwise_models._text.words import word_span, word_text


class Answer(str):
    """The text of a span, `context[start:end]`.

    Attributes:
        score: its start logit plus its end logit.
        no_answer_score: the same for the first token. A model that was taught to abstain does so by a higher one.
        probability: that of its start times that of its end, among the context's tokens and that first one.
    """

    start: int
    end: int
    score: float
    no_answer_score: float
    probability: float

    @property
    def text(self) -> str:
        return str(self)


class QuestionAnswerer(Reader):
    """What `load` returns for extractive question answering. `logits` has a start and an end for each token.

    `explain(question, pair=context)` explains a span's start logit plus its end logit, whatever `score` is. A target is
    a part of the context: its text, or its characters (start, end).
    """

    _readout: SpanReadout

    def answer(self, question: str, context: str, *, edit: Edits = ()) -> Answer:
        """The span of up to 30 tokens that has the highest score."""
        tokens = self._vocabulary.pair(question, context)
        logits = self.run(tokens, edit=edit).logits[0].astype(np.float64)
        score = self._readout.span_score(Ask(0, among=self._context(tokens)), logits)
        start, end = word_span(tokens, *divmod(score.target_id, len(logits)))
        answer = Answer(context[start:end])
        answer.start, answer.end, answer.no_answer_score = start, end, float(logits[0].sum())
        answer.score, answer.probability = score.value, score.probability
        return answer

    def lens(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError("lens names the likeliest tokens or labels, and a question answerer has neither; use run")

    def _new_readout(self, plan: Plan) -> SpanReadout:
        return SpanReadout(plan.network.head, "answer")

    def _question(
        self, prompt: Prompt, target: Choice, contrast: Choice, *, pair: str | None = None, at: Choice = None
    ) -> Question:
        if pair is None and isinstance(prompt, str):
            raise PromptError("a question needs its context, which is pair (--pair, or --pair-column for a dataset)")
        question = super()._question(prompt, target, contrast, pair=pair, at=at)
        return question._replace(position=slice(-len(question.tokens.ids), None), among=self._context(question.tokens))

    def _context(self, tokens: Tokens) -> range:
        """In ids, it lies after the first run of separators, and up to the next. With none, it is the whole prompt."""
        if tokens.segments is not None:
            own = np.array(tokens.segments, bool) & ~np.array(tokens.is_template)
        else:
            named = None if self.tokenizer is None else self.tokenizer.special_token_id("sep_token")
            separates = np.array(tokens.ids) == (self.config.get("sep_token_id") if named is None else named)
            own = ~separates & (np.cumsum(separates) > 0) if separates.any() else ~separates
            own &= np.cumsum(separates) == np.cumsum(separates)[own.argmax()]
        if not own.any():
            raise PromptError("the prompt has no context: no token follows its separator")
        return range(int(own.argmax()), int(own.argmax() + own.sum()))

    def _check_choices(self, target: Choice, contrast: Choice) -> tuple[None, None]:
        return None, None

    def _id(self, name: str, choice: Any, tokens: Tokens) -> int | None:
        if choice is None:
            return None
        within, offsets = np.isin(range(len(tokens.ids)), self._context(tokens)), np.array(tokens.spans())
        try:
            if isinstance(choice, str):
                hit = tokens_of_text(choice, tokens.texts, within, within, offsets)
            else:
                hit = tokens_of_span(choice, tokens.texts, within, offsets)
        except PromptError as error:
            raise PromptError(f"{name}: {str(error).replace('the prompt', 'the context')}") from None
        if not (found := np.flatnonzero(hit).tolist()):
            raise PromptError(f"{name} {choice!r:.200} holds no token of the context")
        return int(found[0] * len(tokens.ids) + found[-1])

    def _place(self, score: Score, tokens: Tokens) -> dict[str, Any]:
        return {"at": list(divmod(score.target_id, len(tokens.ids)))}

    def _name_of(self, target_id: int, prompt: Tokens) -> str:
        return word_text(prompt, *divmod(target_id, len(prompt.ids)))
