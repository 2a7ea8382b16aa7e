"""Which passages an answer used: relevance to rank them, and removal to check the leading ones."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from headwise import ConfigError
from headwise._internal.checks import check_bools
from headwise._internal.services import progress
from headwise_models._arrays import Floats, Integers
from headwise_models._errors import PromptError
from headwise_models._explaining.explain import trace_answer
from headwise_models._inputs import ModelInput
from headwise_models._options import ExplainOptions
from headwise_models._pipeline import Pipeline
from headwise_models._results.citation import Citation, CitedSentence, Source
from headwise_models._running.generation import answer_tokens, log_probabilities, text_processor
from headwise_models._text.chat import TemplateArgs
from headwise_models._text.sentences import owners, sentence_spans
from headwise_models._text.tokenizer import Tokens

# A model piles relevance on its first token, whatever that is, so no passage comes first.
_INSTRUCTION, _GAP = "Answer the question from these passages.", "\n\n"
_LEADING = 3  # so many sources are named for a sentence, and so many passages and sources are checked
_PARAGRAPH = re.compile(r"\S.*?(?=\s*\n\s*\n|\s*\Z)", re.DOTALL)
_Place = tuple[int, int, int]  # a passage, and characters within it


class _Prompt(NamedTuple):
    """The text that the model is given, and where each passage starts in it."""

    text: str
    passages: Sequence[str]
    starts: Sequence[int]

    def without(self, passage: int, start: int, end: int) -> str:
        """The space after the part goes with it, or at the end of a passage the space before it."""
        before, after = self.text[: self.starts[passage] + start], self.text[self.starts[passage] + end :]
        return before.rstrip() + after if start and end == len(self.passages[passage]) else before + after.lstrip()


def cite(
    pipeline: Pipeline,
    question: str | None,
    passages: Sequence[str] | None,
    answer: str | None,
    options: ExplainOptions,
    *,
    prompt: str | None,
    check: bool,
    max_new_tokens: int,
    settings: Mapping[str, Any] | None,
    chat: bool | None,
    template_args: TemplateArgs,
) -> Citation:
    check_bools(check=check, chat=chat)
    template = text_processor(pipeline).chat_template
    chat = bool(template_args or (template and template.exists)) if chat is None else chat
    if template_args and not chat:
        raise ConfigError("template_args does not go with chat=False")
    if options.edit or options.read or options.attention_maps:
        raise ConfigError("cite takes no edit, read or attention_maps; use explain_answer, and relevance_of(passage)")
    if passages is None and prompt is None:
        question, prompt = None, _some_text("the prompt", question)
    if prompt is not None and question:
        raise ConfigError("give a question, or your own prompt, not both")
    given = _with_question(question, passages, chat) if prompt is None else _own_prompt(prompt, passages)

    def processed(text: str) -> ModelInput:
        return pipeline.process(text, chat=chat, template_args=template_args)

    model_input = processed(given.text)
    if answer is not None:  # it follows "Answer:" as a word does
        answer = (
            " " * bool(question and not chat and not model_input.decoder_input_ids)
            + _some_text("the answer", answer).strip()
        )
    said = answer_tokens(pipeline, model_input, answer, max_new_tokens, settings)
    said = _without_end(pipeline, said) if answer is None else said
    sentences = _sentences_of(said)
    scores, traced = trace_answer(pipeline, model_input, said, [tokens for _, tokens in sentences], options)
    logs = np.array([score.log_probability for score in scores])

    places = [(index, *span) for index, text in enumerate(given.passages) for span in sentence_spans(text)]
    wholes = [(index, 0, len(text)) for index, text in enumerate(given.passages)]
    by_token = np.array([each.attribution.tokens for each in traced], np.float64)
    relevance, by_passage = (_summed(by_token, model_input, given, each) for each in (places, wholes))
    leading, falls = [wholes[index] for index in _strongest(by_passage.sum(axis=0))[:_LEADING]], dict[_Place, Floats]()
    if check:
        named = (places[i] for row in (relevance.sum(axis=0), *relevance) for i in _named(row))
        checked = [place for place in dict.fromkeys([*leading, *named]) if given.without(*place)]
        with progress("checking", len(checked), unit="runs") as step:
            for place in checked:
                falls[place] = logs - log_probabilities(pipeline, processed(given.without(*place)), said)
                step()

    def sources(row: Floats, chosen: Sequence[int], tokens: Any) -> list[Source]:
        return [
            Source(
                p,
                a,
                b,
                given.passages[p][a:b],
                float(row[i]),
                float(falls[p, a, b][tokens].sum()) if (p, a, b) in falls else None,
            )
            for i, (p, a, b) in ((i, places[i]) for i in chosen)
        ]

    return Citation(
        model=pipeline.name,
        question=question or "",
        passages=list(given.passages),
        answer="".join(said.texts).strip(),
        passage_relevance=by_passage.sum(axis=0),
        sources=sources(relevance.sum(axis=0), _strongest(relevance.sum(axis=0)), slice(None)),
        sentences=[
            CitedSentence(text, sources(row, _named(row), tokens), float(logs[tokens].sum()))
            for (text, tokens), row in zip(sentences, relevance, strict=True)
        ],
        drops={place[0]: float(falls[place].sum()) for place in leading if place in falls} if check else None,
        log_probability=float(logs.sum()),
    )


def _with_question(question: str | None, passages: Any, chat: bool) -> _Prompt:
    """With no question, as for a summary, the passages are the whole prompt."""
    passages, before, after = _checked(passages), [], []
    if question is not None and question != "":
        before, after = [_INSTRUCTION], [f"Question: {_some_text('the question', question)}" + "\nAnswer:" * (not chat)]
    starts = list(accumulate((len(part) + len(_GAP) for part in (*before, *passages[:-1])), initial=0))
    return _Prompt(_GAP.join([*before, *passages, *after]), passages, starts[len(before) :])


def _own_prompt(prompt: Any, passages: Any) -> _Prompt:
    """The passages are parts of it, and by default its paragraphs."""
    prompt = _some_text("the prompt", prompt)
    if passages is None:
        found = list(_PARAGRAPH.finditer(prompt))
        return _Prompt(prompt, [match[0] for match in found], [match.start() for match in found])
    starts, end = [], 0
    for index, passage in enumerate(passages := _checked(passages)):
        if (start := prompt.find(passage, end)) < 0:
            raise PromptError(f"passages[{index}] is not in the prompt{', after the passage before it' * bool(index)}")
        starts.append(start)
        end = start + len(passage)
    return _Prompt(prompt, passages, starts)


def _without_end(pipeline: Pipeline, answer: Tokens) -> Tokens:
    tokenizer = text_processor(pipeline).vocabulary.tokenizer
    ends = {*pipeline.engine.eos_token_ids, tokenizer and tokenizer.special_token_id("eos_token")}
    return answer.first(-1) if answer.ids[-1] in ends else answer


def _sentences_of(answer: Tokens) -> list[tuple[str, list[int]]]:
    """The text and the tokens of each. A token between two sentences goes with the first."""
    text = "".join(answer.texts)
    if not (spans := sentence_spans(text)):
        raise PromptError("the model's answer is empty, so there is nothing to cite; give answer=, or other settings")
    owner = np.maximum.accumulate(owners(Tokens(answer.ids, answer.texts), spans).clip(0))
    return [(text[slice(*spans[index])], np.flatnonzero(owner == index).tolist()) for index in np.unique(owner)]


def _summed(by_token: Floats, model_input: ModelInput, prompt: _Prompt, places: Sequence[_Place]) -> Floats:
    """(sentences of the answer, places)."""
    owner: Integers = owners(
        model_input.tokens, [(prompt.starts[i] + start, prompt.starts[i] + end) for i, start, end in places]
    )
    inside = np.flatnonzero(owner >= 0)
    return np.array([np.bincount(owner[inside], row[inside], len(places)) for row in by_token], np.float64)


def _strongest(relevance: Floats) -> list[int]:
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
