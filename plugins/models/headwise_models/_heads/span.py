"""The head of extractive question answering: a span's start logit plus its end logit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headwise_models._arrays import Floats
from headwise_models._errors import PromptError
from headwise_models._heads.base import RIVALS, Head, Score, ScoreRequest
from headwise_models._inputs import ModelInput
from headwise_models._text.parts import tokens_of_span, tokens_of_text
from headwise_models._text.words import word_starts, word_text

MAX_ANSWER_LENGTH = 30  # in tokens, as BERT's authors had it
MAX_PAIR_LENGTH = 1 << 16  # of a question with its context
_OVERLAP = 128  # of two windows, in tokens


class SpanHead(Head):
    """Each token has a start logit and an end logit. Of L tokens, a span has the id `first * L + last`."""

    noun = "answer"

    def __init__(self, context_length: int, sep_token_id: int | None) -> None:
        self._context_length, self._separator = context_length, sep_token_id

    def request(self, *inputs: ModelInput, target: Any = None, contrast: Any = None, **_: Any) -> ScoreRequest:
        (model_input,) = inputs
        self._context(model_input)
        targets, contrasts = self._span("target", target, model_input), self._span("contrast", contrast, model_input)
        return ScoreRequest(self, inputs, range(-len(model_input), 0), targets, contrasts)

    def score(self, request: ScoreRequest, outputs: Sequence[Floats], kind: str | None) -> Score:
        """The first token stands for no answer, so it shares in the two softmaxes."""
        logits, context = outputs[0], np.array(self._context(request.inputs[0]))
        firsts, lasts = np.broadcast_arrays(context[:, None], context[:, None] + np.arange(MAX_ANSWER_LENGTH))
        length, firsts, lasts = len(logits), firsts[lasts <= context[-1]], lasts[lasts <= context[-1]]
        best = np.argsort(-(logits[firsts, 0] + logits[lasts, 1]), kind="stable")[: RIVALS + 1]
        leaders = (firsts * length + lasts)[best].tolist()
        target_id, contrast_id = next(iter(request.targets), leaders[0]), next(iter(request.contrasts), None)
        if target_id == contrast_id:
            raise PromptError("contrast must differ from the target, but both are the same span")
        weights = np.zeros(logits.shape)
        for span, sign in ((target_id, 1), (contrast_id, -1)):
            if span is not None:
                weights[divmod(span, length), (0, 1)] += sign
        by_token = logits - np.logaddexp.reduce(logits[np.union1d(context, 0)], axis=0)
        logs = {span: float(by_token[divmod(span, length), (0, 1)].sum()) for span in (*leaders, target_id)}
        return Score(
            request=request,
            kind="logit" if contrast_id is None else "contrast",
            value=float((weights * logits).sum()),
            weights=[weights],
            target_id=target_id,
            contrast_id=contrast_id,
            prediction_id=leaders[0],
            log_probability=logs[target_id],
            rivals=[(span, float(np.exp(logs[span]))) for span in leaders if span != target_id][:RIVALS],
            at=divmod(target_id, length),
        )

    def name(self, index: int, model_input: ModelInput) -> str:
        return word_text(model_input.tokens, *divmod(index, len(model_input)))

    def windows(self, request: ScoreRequest) -> list[ScoreRequest]:
        """Each has the question and a part of the context, which holds any target and contrast."""
        (whole,), found = request.inputs, []
        if len(whole) <= self._context_length:
            return [request]
        context, places = self._context(whole), np.arange(len(whole))
        ends = [divmod(span, len(whole)) for span in (*request.targets, *request.contrasts)]
        for start, stop in self._bounds(whole, context):
            if all(start <= first and last < stop for first, last in ends):
                part = whole.only(
                    (places < context.start) | (places >= context.stop) | (start <= places) & (places < stop)
                )
                moved = [(first * len(part) + last - (start - context.start) * (len(part) + 1)) for first, last in ends]
                targets, contrasts = tuple(moved[: len(request.targets)]), tuple(moved[len(request.targets) :])
                found.append(
                    replace(
                        request, inputs=(part,), positions=range(-len(part), 0), targets=targets, contrasts=contrasts
                    )
                )
        if not found:
            raise PromptError(f"the target and contrast must lie in one window of {self._context_length} tokens")
        return found

    def _bounds(self, whole: ModelInput, context: range) -> Iterator[tuple[int, int]]:
        """Windows overlap, and start and end between words where they can."""
        room, start = self._context_length - (len(whole) - len(context)), context.start
        if room < self._context_length // 4:
            raise PromptError(f"the question leaves {max(room, 0)} of {self._context_length} tokens for its context")
        edges = np.array(word_starts(whole.tokens.texts))

        def edge(least: int, most: int) -> int:
            return int(edges[(least < edges) & (edges <= most)].max(initial=0)) or most

        while start + room < context.stop:
            stop = edge(start + room * 3 // 4, start + room)
            yield start, stop
            start = edge(start + room // 8, stop - min(_OVERLAP, room // 2))
        yield start, context.stop

    def _context(self, model_input: ModelInput) -> range:
        """In ids, it lies after the first run of separators, and up to the next. With none, it is the whole prompt."""
        tokens = model_input.segments[0].tokens
        if tokens.segments is not None:
            own = np.array(tokens.segments, bool) & ~np.array(tokens.is_template)
        elif tokens.is_template is not None:
            raise PromptError("a question needs its context, which is pair (--pair, or --pair-column for a dataset)")
        else:
            separates = np.array(tokens.ids) == self._separator
            own = ~separates & (np.cumsum(separates) > 0) if separates.any() else ~separates
            own &= np.cumsum(separates) == np.cumsum(separates)[own.argmax()]
        if not own.any():
            raise PromptError("the prompt has no context: no token follows its separator")
        return range(int(own.argmax()), int(own.argmax() + own.sum()))

    def _span(self, name: str, part: Any, model_input: ModelInput) -> tuple[int, ...]:
        if part is None:
            return ()
        tokens = model_input.tokens
        within, offsets = np.isin(range(len(model_input)), self._context(model_input)), np.array(tokens.spans())
        try:
            if isinstance(part, str):
                hit = tokens_of_text(part, tokens.texts, within, within, offsets)
            else:
                hit = tokens_of_span(part, tokens.texts, within, offsets)
        except PromptError as error:
            raise PromptError(f"{name}: {str(error).replace('the prompt', 'the context')}") from None
        if not (found := np.flatnonzero(hit).tolist()):
            raise PromptError(f"{name} {part!r:.200} holds no token of the context")
        return (found[0] * len(model_input) + found[-1],)
