"""Which passages an answer used: relevance to rank them, and removal to check the leading ones."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError
from headwise.checks import switches
from headwise.services import progress
from headwise_models._errors import PromptError
from headwise_models._explaining.citation import Citation, CitedSentence, Source
from headwise_models._explaining.edits import Edits
from headwise_models._explaining.method import Method
from headwise_models._explaining.scores import Ask, Floats, finite_on_host
from headwise_models._tasks.model import TextModel
from headwise_models._text.chat import TemplateArgs
from headwise_models._text.sentences import Span, owners, sentence_spans
from headwise_models._text.tokenizer import Tokens

# A model piles relevance on its first token, whatever that is, so no passage comes first.
_OPENING, _GAP = "Answer the question from these passages.", "\n\n"
_LEADING = 3  # so many sources are named for a sentence, and so many passages and sources are checked


class _Brief(NamedTuple):
    """What the model is asked, and how."""

    question: str
    passages: Sequence[str]
    chat: bool
    template_args: TemplateArgs

    @property
    def text(self) -> str:
        parts = [_OPENING, *self.passages, f"Question: {self.question}" + ("" if self.chat else "\nAnswer:")]
        return _GAP.join(filter(None, parts))

    @property
    def starts(self) -> list[int]:
        return list(accumulate(len(part) + len(_GAP) for part in (_OPENING, *self.passages[:-1])))

    def without(self, passage: int, start: int, end: int) -> "_Brief":
        passages = list(self.passages)
        passages[passage] = (passages[passage][:start] + passages[passage][end:].lstrip()).rstrip()
        return self._replace(passages=passages)


class Citing(TextModel):
    """The part of a model that answers which can also cite."""

    def cite(
        self,
        question: str,
        passages: Sequence[str],
        answer: str | None = None,
        *,
        check: bool = False,
        max_new_tokens: int = 64,
        settings: Mapping[str, Any] | None = None,
        chat: bool | None = None,
        template_args: TemplateArgs = None,
        attention: str = "attnlrp",
        recompute: bool = False,
    ) -> Citation:
        """Rank `passages`, and their sentences, by how much they add to an answer.

        It takes one forward pass, and one reverse pass for each sentence of the answer.

        Args:
            answer: by default what the model says, for `max_new_tokens` and `settings`.
            check: also leave out each leading passage and sentence in turn, at one forward pass each, for `drops`.
            chat: whether to use the chat template; by default, if the checkpoint has one.
        """
        switches(check=check, chat=chat)
        method, template = Method(attention=attention, recompute=recompute), self._vocabulary.chat_template
        chat = bool(template_args or (template and template.exists)) if chat is None else chat
        if template_args and not chat:
            raise ConfigError("template_args does not go with chat=False")
        brief = _Brief(_some_text("the question", question), _checked(passages), chat, template_args)
        method.check(self._network)
        prompt = self._briefed(brief)
        if answer is not None:  # it follows "Answer:" as a word does
            answer = ("" if chat or self._answers_apart else " ") + _some_text("the answer", answer).strip()
        said = self._answer_to(prompt, answer, max_new_tokens, settings, with_end=False)
        parts = _sentences_of(said)

        count = len(said.ids)
        feed = self._feed([_with_answer(prompt, said)], count)
        asks = [[Ask(0, index - count, said.ids[index]) for index in tokens] for _, tokens in parts]
        places = [(index, *span) for index, text in enumerate(brief.passages) for span in sentence_spans(text)]
        starts = brief.starts
        owner = owners(prompt, [(starts[index] + start, starts[index] + end) for index, start, end in places])
        passage = owners(prompt, [(at, at + len(text)) for at, text in zip(starts, brief.passages, strict=True)])
        by_token = np.array([found.trace.inputs[0][0] for found in self._findings(feed, method, *asks)])
        relevance = np.array([_summed(row, owner, len(places)) for row in by_token])  # (parts, places)
        by_passage = _summed(by_token.sum(axis=0, dtype=np.float64), passage, len(starts))

        falls: dict[tuple[int, int, int], Floats] = {}
        leading = [(int(i), 0, len(brief.passages[i])) for i in _strongest(by_passage)[:_LEADING]]
        if check:
            named = (places[i] for row in (relevance.sum(axis=0), *relevance) for i in _named(row))
            falls = self._falls(brief, said, list(dict.fromkeys([*leading, *named])))

        def sources(row: Floats, chosen: Sequence[int], tokens: Sequence[int]) -> list[Source]:
            return [
                Source(p, a, b, brief.passages[p][a:b], float(row[i]), drop)
                for i, (p, a, b) in ((i, places[i]) for i in chosen)
                for drop in [float(falls[p, a, b][tokens].sum()) if (p, a, b) in falls else None]
            ]

        return Citation(
            model=self.name,
            question=question,
            passages=list(brief.passages),
            answer="".join(said.texts).strip(),
            passage_relevance=by_passage,
            sources=sources(relevance.sum(axis=0), _strongest(relevance.sum(axis=0)), list(range(count))),
            sentences=[
                CitedSentence(text, sources(row, _named(row), tokens))
                for (text, tokens), row in zip(parts, relevance, strict=True)
            ],
            drops={place[0]: float(falls[place].sum()) for place in leading} if check else None,
        )

    @property
    def _answers_apart(self) -> bool:
        """Whether an answer starts a text of its own, as an encoder-decoder's does."""
        return len(self._network.inputs) > 1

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
        raise NotImplementedError

    def _briefed(self, brief: _Brief) -> Tokens:
        return self._vocabulary.prompt(brief.text, brief.chat, brief.template_args)

    def _falls(
        self, brief: _Brief, answer: Tokens, places: Sequence[tuple[int, int, int]]
    ) -> dict[tuple[int, int, int], Floats]:
        """For each place, how far the log-probability of each of the answer's tokens falls without it."""
        found = []
        with progress("checking", 1 + len(places), unit="runs") as step:
            for each in (brief, *(brief.without(*place) for place in places)):
                feed = self._feed([_with_answer(self._briefed(each), answer)], len(answer.ids))
                logits = finite_on_host(self._network.backend, "logits", self._logits(feed))[0, -len(answer.ids) :]
                totals = np.logaddexp.reduce(logits, axis=1, dtype=np.float64)
                found.append(logits[np.arange(len(logits)), answer.ids] - totals)
                step()
        return {place: found[0] - without for place, without in zip(places, found[1:], strict=True)}


def _with_answer(prompt: Tokens, answer: Tokens) -> Tokens:
    """The last token is never fed back."""
    return prompt.followed_by(answer).first(-1)


def _sentences_of(answer: Tokens) -> list[tuple[str, list[int]]]:
    """The text and the tokens of each. A token between two sentences goes with the first."""
    text = "".join(answer.texts)
    spans: list[Span] = sentence_spans(text)
    if not spans:
        raise PromptError("the model's answer is empty, so there is nothing to cite; give answer=, or other settings")
    owner = np.maximum.accumulate(owners(Tokens(answer.ids, answer.texts), spans).clip(0))
    return [(text[slice(*spans[index])], np.flatnonzero(owner == index).tolist()) for index in np.unique(owner)]


def _summed(relevance: Floats, owner: NDArray[np.intp], count: int) -> Floats:
    inside = np.flatnonzero(owner >= 0)
    return np.bincount(owner[inside], relevance[inside], count).astype(np.float64)


def _strongest(relevance: NDArray[Any]) -> list[int]:
    return list(np.argsort(-relevance, kind="stable").tolist())


def _named(relevance: Floats) -> list[int]:
    """The leading ones that speak for the answer, or else the one that speaks least against it."""
    order = _strongest(relevance)[:_LEADING]
    return order[:1] + [index for index in order[1:] if relevance[index] > 0]


def _checked(passages: Any) -> list[str]:
    if isinstance(passages, str | bytes | Mapping | set) or not hasattr(passages, "__len__"):
        raise PromptError(f"passages must be a list of texts, got a {type(passages).__name__}")
    if not len(passages):
        raise PromptError("there are no passages to cite")
    return [_some_text(f"passages[{index}]", passage) for index, passage in enumerate(passages)]


def _some_text(name: str, text: object) -> str:
    if not isinstance(text, str) or not text.strip():
        raise PromptError(f"{name} must be a text that is not empty, got {text!r:.100}")
    return str(text)
