"""Explains a causal language model's next tokens, for a batch of prompts or along one answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import LRPConfig
from headwise._checks import one_of
from headwise._progress import progress
from headwise_models._answer import AnswerExplanation
from headwise_models._attribution import Attribution, Trace, rule_config
from headwise_models._decoder import Decoder
from headwise_models._explanation import Explanation, explanation_of, located
from headwise_models._prompts import Question, Vocabulary, left_padded
from headwise_models._scores import SCORES, Readout, Score
from headwise_models._tokenizer import Tokens


@dataclass
class Explainer:
    """A model, with the options of one call to `explain`. Making one checks them."""

    name: str
    network: Decoder
    readout: Readout
    vocabulary: Vocabulary
    score: str
    attention: str
    recompute: bool
    attention_maps: bool
    exact: LRPConfig | None

    def __post_init__(self) -> None:
        one_of("score", self.score, SCORES)
        self._config = rule_config(self.network, self.attention, self.exact, self.recompute)

    def batch(self, questions: Sequence[Question]) -> list[Explanation]:
        if not questions:
            return []
        ids, real = left_padded([question.tokens.ids for question in questions])
        with progress("explaining", 2 * len(self.network.layers)) as step:
            run = self._forward(ids, 1, step, padding_mask=real)
            scores = [
                self.readout.score(logits, question.target_id, question.contrast_id, self.score)
                for logits, question in zip(self.readout.host_logits(run.output[:, -1, :]), questions, strict=True)
            ]
            direction = np.zeros(run.output.shape)
            direction[:, -1] = [score.direction for score in scores]
            trace = run.trace(direction, self._config)
        return [
            self._explanation(question.tokens, score, run, trace, row, np.flatnonzero(real[row]))
            for row, (question, score) in enumerate(zip(questions, scores, strict=True))
        ]

    def answer(self, prompt: Tokens, answer: Tokens, per_token: bool) -> AnswerExplanation:
        """One forward pass, and then a reverse pass for each token of the answer, or one for them all."""
        ids, texts, count = (prompt.ids + answer.ids)[:-1], (prompt.texts + answer.texts)[:-1], len(answer.ids)
        spans = [[index] for index in range(count)] if per_token else [list(range(count))]
        with progress("explaining", (1 + len(spans)) * len(self.network.layers)) as step:
            run = self._forward(np.array([ids]), count, step)
            logits = self.readout.host_logits(run.output[0, -count:, :])
            scores = [self.readout.score(row, t, None, self.score) for row, t in zip(logits, answer.ids, strict=True)]
            traces = []
            for span in spans:
                direction = np.zeros(run.output.shape)
                direction[0, np.array(span) - count] = [scores[index].direction for index in span]
                traces.append(run.trace(direction, self._config))

        def explain_step(index: int) -> Explanation:
            seen = len(prompt.ids) + index
            earlier = Tokens(ids[:seen], texts[:seen])
            return self._explanation(earlier, scores[index], run, traces[index], 0, np.arange(seen))

        return AnswerExplanation(
            model=self.name,
            tokens=texts,
            token_ids=ids,
            score_kind=self.score,
            attention=self._config.attention,
            prompt_length=len(prompt.ids),
            answer_tokens=answer.texts,
            answer_ids=answer.ids,
            probabilities=np.array([score.probability for score in scores]),
            steps=[explain_step(index) for index in range(count)] if per_token else None,
            **located(reduce(add, traces), run.maps, 0, np.arange(len(ids)), sum(score.value for score in scores)),
        )

    def _forward(self, ids: NDArray[np.int64], last: int, step: Callable[[], None], **options: Any) -> Attribution:
        """Only the `last` final tokens go through the last block, unless its whole attention map is wanted."""
        return Attribution(
            self.network,
            self.network.embed(ids),
            exact=self.exact is not None,
            step=step,
            attention_maps=self.attention_maps,
            last=None if self.attention_maps else last,
            recompute=self.recompute,
            **options,
        )

    def _explanation(
        self, tokens: Tokens, score: Score, run: Attribution, trace: Trace, row: int, columns: NDArray[np.intp]
    ) -> Explanation:
        return explanation_of(
            self.name,
            tokens,
            score,
            trace=trace,
            maps=run.maps,
            row=row,
            columns=columns,
            name=partial(self.vocabulary.text, after=tokens.ids),
            target_kind="token",
            attention=self._config.attention,
        )
