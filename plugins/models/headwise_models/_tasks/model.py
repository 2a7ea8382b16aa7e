"""What every loaded model has, and what those that read text have too."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headwise.backend import Array
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._errors import CheckpointError
from headwise_models._explaining.editor import Editor
from headwise_models._explaining.edits import Edits
from headwise_models._explaining.explanation import Explanation
from headwise_models._explaining.findings import Columns, Findings, verdict, wording
from headwise_models._explaining.method import Method
from headwise_models._explaining.run import explain
from headwise_models._explaining.scores import Ask, Readout, Score
from headwise_models._family import Plan
from headwise_models._networks.network import Feed
from headwise_models._tasks.circuits import Traceable
from headwise_models._tasks.reading import Batch, Readable
from headwise_models._text.chat import TemplateArgs
from headwise_models._text.labels import label_index
from headwise_models._text.prompts import Question, Vocabulary, ask_each, is_one_prompt, left_padded
from headwise_models._text.tokenizer import Tokenizer, Tokens


class Model(Readable, Traceable):
    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        self._source, self._network = checkpoint.source, plan.network
        self.name, self.config, self._plan = checkpoint.name, dict(checkpoint.config), plan
        self._readout, self._digest = self._new_readout(plan), checkpoint.digest

    @property
    def device(self) -> str:
        return self._network.device

    @property
    def dtype(self) -> str:
        return self._network.dtype

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} on {self.device!r} in {self.dtype}>"

    def _new_readout(self, plan: Plan) -> Readout:
        return Readout(plan.network.head, cap=plan.network.logit_cap)

    def _logits(self, feed: Feed, edit: Edits = ()) -> Array:
        editors = self._editing(edit, feed)
        return self._head(self._hidden(feed, editors), editors)

    def _findings(self, feed: Feed, method: Method, *spans: Sequence[Ask]) -> list[Findings]:
        if not isinstance(method.edit, Editor):
            method = replace(method, edit=self._explainable(self._editing(method.edit, feed)))
        return explain(self._network, self._readout, feed, method.check(self._network), spans)


class Classifier(Model):
    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        super().__init__(checkpoint, plan)
        self.labels = checkpoint.parsed_config.labels()

    def _new_readout(self, plan: Plan) -> Readout:
        independent = self.config.get("problem_type") == "multi_label_classification"
        return Readout(plan.network.head, "label", independent=independent)

    def _label(self, name: str, label: int | str | None) -> int | None:
        return None if label is None else label_index(self.labels, name, label)

    def _output_name(self, index: int, fields: dict[str, Any]) -> str:
        return self.labels[index]


class TextModel(Model):
    _vocabulary: Vocabulary
    # What may differ from prompt to prompt, and which of those a prompt cannot do without.
    _choices: tuple[str, ...] = ("target", "contrast")
    _needed_choices: tuple[str, ...] = ()

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._vocabulary.tokenizer

    @property
    def vocab_size(self) -> int:
        return self._vocabulary.size

    @property
    def context_length(self) -> int:
        return self._vocabulary.context_length

    def _name_of(self, target_id: int, prompt: Tokens) -> str:
        raise NotImplementedError

    def _check_choices(self, target: Any, contrast: Any) -> tuple[int | None, int | None]:
        """The ids of a target and a contrast that many prompts share, where these do not depend on the prompt."""
        return None, None

    def _place(self, score: Score, tokens: Tokens) -> dict[str, Any]:
        """The fields of an explanation that say where its score was read."""
        return {}

    def _feed(self, rows: Sequence[Tokens], last: int | None = None) -> Feed:
        """The rows, padded on the left. With `last`, only so many final tokens' outputs are needed."""
        ids, real = left_padded([row.ids for row in rows])
        options: dict[str, Any] = {"padding_mask": real} | ({"last": last} if self._reads_last_token else {})
        if types := [row.types for row in rows if row.types is not None]:
            options["token_types"] = left_padded(types)[0]
        return Feed([self._network.embed(ids)], options | self._network.options(ids, real))

    def _columns(self, feed: Feed, row: int, count: int | None = None) -> list[Columns]:
        """Where a row's tokens, or the first `count` of them, lie in each of the feed's arrays."""
        return [np.flatnonzero(feed.options["padding_mask"][row])[:count]]

    def _batch(self, prompts: Any, last: int | None, chat: bool = False, template_args: TemplateArgs = None) -> Batch:
        def ask(prompt: Any, *_: Any) -> Question:
            return Question(self._vocabulary.prompt(prompt, chat, template_args), None, None)

        questions = [ask(prompts)] if is_one_prompt(prompts) else ask_each(ask, prompts, None, None)
        rows = [question.tokens for question in questions]
        ids, real = left_padded([row.ids for row in rows])
        return Batch(
            self._feed(rows, last), {"token_ids": ids, "padding_mask": real, "tokens": [r.texts for r in rows]}
        )

    def _trial(self) -> Feed:
        return self._feed([self._vocabulary.prompt(list(self._network.trial_ids[: self.context_length]))])

    def _output_name(self, index: int, fields: dict[str, Any]) -> str:
        return self._name_of(index, Tokens(fields["token_ids"][0].tolist(), fields["tokens"][0]))

    def _explain(self, questions: Sequence[Question], method: Method) -> list[Explanation]:
        if not questions:
            method.check(self._network)
            return []
        feed = self._feed([question.tokens for question in questions], None if method.attention_maps else 1)
        asks = [Ask(row, q.position, q.target_id, q.contrast_id, q.among) for row, q in enumerate(questions)]
        (found,) = self._findings(feed, method, asks)
        return [self._explanation(found, row, q.tokens, *self._columns(feed, row)) for row, q in enumerate(questions)]

    def _explanation(self, found: Findings, row: int, tokens: Tokens, *columns: Columns) -> Explanation:
        return Explanation(
            model=self.name,
            target_kind=self._readout.noun,
            **self._place(found.scores[row], tokens),
            **wording(tokens),
            **verdict(found.scores[row], lambda index: self._name_of(index, tokens)),
            **found.evidence(row, *columns),
        )


def needed(plan: Plan, name: str) -> Any:
    """A field of the plan that its task cannot do without."""
    if (value := getattr(plan, name)) is None:
        raise CheckpointError(f"the family's plan for a {plan.task} must give {name}")
    return value
