"""A sentence embedder: vectors for texts, and why two texts are alike."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from headwise import ConfigError, LRPConfig
from headwise.checks import whole_number
from headwise.services import progress
from headwise_models._checkpoints.checkpoint import Checkpoint
from headwise_models._errors import PromptError
from headwise_models._explaining.edits import Edits, listed
from headwise_models._explaining.explanation import Explanation
from headwise_models._explaining.findings import Findings, side_by_side, wording
from headwise_models._explaining.method import Method, Rules
from headwise_models._explaining.readouts import SimilarityReadout
from headwise_models._explaining.scores import Ask, Floats, finite_on_host
from headwise_models._family import Plan
from headwise_models._networks.network import Feed, hidden_state
from headwise_models._tasks.model import TextModel, needed
from headwise_models._tasks.reader import readers_vocabulary
from headwise_models._text.embedded import EmbedderVocabulary
from headwise_models._text.prompts import Prompt, Question, ask_each, is_one_prompt
from headwise_models._text.tokenizer import Tokens

_MOST_TOKENS = 4096  # in one pass of `embed`, unless one text has more


class SentenceEmbedder(TextModel):
    """What `load` returns for a checkpoint of sentence-transformers, or for an encoder with no head.

    Attributes:
        prompts: the texts that the checkpoint can put before the user's, by name.
        max_seq_length: a longer text is cut, with a warning.
    """

    _vocabulary: EmbedderVocabulary
    _choices = _needed_choices = ("pair",)

    def __init__(self, checkpoint: Checkpoint, plan: Plan) -> None:
        super().__init__(checkpoint, plan)
        plain, settings = readers_vocabulary(checkpoint, plan), needed(plan, "sentences")
        self._vocabulary = EmbedderVocabulary(plain.size, plain.context_length, plain.tokenizer, settings=settings)
        self.prompts, self.max_seq_length = dict(settings.prompts), self._vocabulary.max_seq_length

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        prompt_name: str | None = None,
        batch_size: int = 32,
        edit: Edits = (),
    ) -> Floats:
        """A list of texts -> (N, width) in NumPy, or one text -> (width,). With `edit`, all run as one batch."""
        read = partial(self._vocabulary.after, self._vocabulary.prefix("prompt_name", prompt_name))
        is_one, size = is_one_prompt(texts), whole_number("batch_size", batch_size)
        listing: Any = [texts] if is_one else texts
        rows = [read(listing[0])] if is_one else ask_each(lambda text, *_: read(text), listing, None, None)
        groups, found = [list(range(len(rows)))] if listed(edit) else list(_like_lengths(rows, size)), []
        with progress("texts", len(rows)) as step:
            for group in groups:
                feed = self._feed([rows[index] for index in group])
                editors = self._editing(edit, feed)
                vectors = self._head(hidden_state(self._network, feed, editors), editors)
                found.append(finite_on_host(self._network.backend, "embeddings", vectors))
                for _ in group:
                    step()
        ordered: Floats = np.concatenate(found)[np.argsort(np.concatenate(groups))]
        return ordered[0] if is_one else ordered

    def explain(
        self,
        prompt: Prompt,
        *,
        pair: Prompt | None = None,
        prompt_name: str | None = None,
        pair_prompt_name: str | None = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
        rules: Rules = None,
        edit: Edits = (),
    ) -> Explanation:
        """How much each token of `prompt` and of `pair` adds to their similarity, whatever `score` is.

        Each text gets half, and the embeddings' lengths are held constant. To `edit`, the two are a batch of two rows.
        The options from `attention` on are those of `LanguageModel.explain`.
        """
        rows = self._both(prompt, pair=pair, prefixes=self._prefixes(prompt_name, pair_prompt_name))
        return self._compare([rows], Method(score, attention, recompute, attention_maps, exact, rules, edit=edit))[0]

    def explain_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        pairs: Sequence[Prompt] | None = None,
        prompt_name: str | None = None,
        pair_prompt_name: str | None = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
        rules: Rules = None,
        edit: Edits = (),
    ) -> list[Explanation]:
        """`explain` for each of `prompts` with its entry of `pairs`, in one padded pass."""
        both = partial(self._both, prefixes=self._prefixes(prompt_name, pair_prompt_name))
        method = Method(score, attention, recompute, attention_maps, exact, rules, edit=edit)
        return self._compare(ask_each(both, prompts, None, None, pair=pairs), method)

    def lens(self, *_: Any, **__: Any) -> NoReturn:
        raise ConfigError("lens names the likeliest tokens or labels, and an embedder has neither; use run")

    def _new_readout(self, plan: Plan) -> SimilarityReadout:
        settings = needed(plan, "sentences")
        return SimilarityReadout(plan.network.backend, settings.similarity, settings.normalize, settings.truncate_dim)

    def _prefixes(self, first: str | None, second: str | None) -> tuple[str, str]:
        if (kind := self._vocabulary.settings.similarity) not in ("cosine", "dot"):
            raise ConfigError(f"this checkpoint's similarity_fn_name is {kind!r}; only cosine and dot can be explained")
        return self._vocabulary.prefix("prompt_name", first), self._vocabulary.prefix("pair_prompt_name", second)

    def _both(self, prompt: Prompt, *_: None, pair: Any = None, prefixes: Sequence[str]) -> tuple[Tokens, Tokens]:
        if pair is None:
            raise PromptError("an embedder explains how alike two texts are, so it needs pair (--pair)")
        return self._vocabulary.after(prefixes[0], prompt), self._vocabulary.after(prefixes[1], pair, "pair")

    def _question(self, prompt: Prompt, target: None, contrast: None, *, pair: Prompt) -> Question:
        return Question(_joined(*self._both(prompt, pair=pair, prefixes=self._prefixes(None, None))), None, None)

    def _feed(self, rows: Sequence[Tokens], last: int | None = None) -> Feed:
        feed = super()._feed(rows, last)
        seen = np.cumsum(feed.options["padding_mask"], axis=1)
        return feed._replace(options={**feed.options, "pooled": seen > [[row.unpooled] for row in rows]})

    def _compare(self, pairs: Sequence[tuple[Tokens, Tokens]], method: Method) -> list[Explanation]:
        if not pairs:
            return self._explain([], method)
        feed = self._feed([tokens for pair in pairs for tokens in pair])
        (found,) = self._findings(feed, method, [Ask(row) for row in range(2 * len(pairs))])
        return [self._similarity(found, feed, 2 * index, _joined(*pair)) for index, pair in enumerate(pairs)]

    def _similarity(self, found: Findings, feed: Feed, row: int, tokens: Tokens) -> Explanation:
        noun = self._readout.noun
        return Explanation(
            model=self.name,
            **wording(tokens),
            **side_by_side(*(found.evidence(each, *self._columns(feed, each)) for each in (row, row + 1))),
            target=noun,
            target_id=0,
            target_kind=noun,
            probability=None,
            contrast=None,
            contrast_id=None,
            prediction=noun,
            prediction_id=0,
        )


def _joined(first: Tokens, second: Tokens) -> Tokens:
    segments = [0] * len(first.ids) + [1] * len(second.ids)
    return first.followed_by(second)._replace(segments=segments, offsets=first.spans() + second.spans())


def _like_lengths(rows: Sequence[Tokens], size: int) -> Iterator[list[int]]:
    group: list[int] = []
    for length, index in sorted((len(row.ids), index) for index, row in enumerate(rows)):
        if group and (len(group) == size or (len(group) + 1) * length > _MOST_TOKENS):
            yield group
            group = []
        group.append(index)
    yield group
