"""Generation, and the answers that are explained or cited."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from headwise import ConfigError
from headwise._internal.checks import check_bools, whole_number
from headwise._internal.services import progress
from headwise_models._engines.base import GenerationRequest
from headwise_models._generating.detokenizer import NewToken
from headwise_models._heads.base import ScoreRequest
from headwise_models._inputs import ModelInput
from headwise_models._pipeline import Pipeline
from headwise_models._processors.text import TextProcessor
from headwise_models._results.run import Generation
from headwise_models._running.forward import scores
from headwise_models._stages.editor import Editor
from headwise_models._stages.edits import Edits
from headwise_models._text.tokenizer import Tokens


def stream(
    pipeline: Pipeline, prompt: ModelInput, count: int, settings: Mapping[str, Any], edit: Edits
) -> Iterator[NewToken]:
    """`settings` may hold `seed` and `stop_at_eos` too."""
    processor, asked, count = text_processor(pipeline), dict(settings), whole_number("max_new_tokens", count, 0)
    seed, stop_at_eos, plan = (
        asked.pop("seed", None),
        asked.pop("stop_at_eos", True),
        pipeline.plan(edit, [prompt], max(count - 1, 0)),
    )
    check_bools(stop_at_eos=stop_at_eos)
    request = GenerationRequest(
        prompt=prompt,
        max_new_tokens=count,
        settings=asked,
        seed=None if seed is None else whole_number("seed", seed, 0),
        stop_at_eos=stop_at_eos,
        tokenizer=processor.vocabulary.tokenizer,
        silent_ids=processor.silent_ids,
        editor=Editor(plan) if plan else None,
    )
    return pipeline.engine.generate(request)


def collected(tokens: Iterator[NewToken], count: int) -> Generation:
    new = []
    with progress("generating", count, unit="tokens") as step:
        for token in tokens:
            new.append(token)
            step()
    return Generation("".join(token.text for token in new), [token.id for token in new])


def answer_tokens(
    pipeline: Pipeline,
    prompt: ModelInput,
    answer: str | Sequence[int] | None,
    count: int = 1,
    settings: Mapping[str, Any] | None = None,
    edit: Edits = (),
    *,
    name: str = "the answer",
) -> Tokens:
    """`answer`, in the spelling that the model finds likelier; or else what the model says."""
    if settings is not None and (answer is not None or not isinstance(settings, Mapping)):
        raise ConfigError(f"settings must be a dict, and is for an answer that is generated; got {settings!r:.200}")
    if answer is None:
        if "edit" in (settings or ()):
            raise ConfigError("give edit= by itself, not among settings, so that the explanation follows it too")
        count = whole_number("max_new_tokens", count)
        answer = collected(stream(pipeline, prompt, count, settings or {}, edit), count).token_ids
    first, *others = text_processor(pipeline).answers(name, answer, prompt)
    if all(each.ids == first.ids for each in others):
        return first
    return max((first, *others), key=lambda tokens: sum(log_probabilities(pipeline, prompt, tokens)))


def answer_requests(pipeline: Pipeline, prompt: ModelInput, answer: Tokens) -> list[ScoreRequest]:
    """One for each of its tokens, all on one input: the prompt, and the answer without its last token."""
    if len(answer.ids) > 1:
        pipeline.engine.check_causal(prompt)
    whole, places = prompt.followed_by(answer.first(-1)), enumerate(answer.ids, -len(answer.ids))
    return [ScoreRequest(pipeline.head, (whole,), range(at, at + 1), (token,)) for at, token in places]


def log_probabilities(pipeline: Pipeline, prompt: ModelInput, answer: Tokens) -> list[float]:
    return [score.log_probability or 0.0 for score in scores(pipeline, answer_requests(pipeline, prompt, answer))]


def text_processor(pipeline: Pipeline) -> TextProcessor:
    assert isinstance(pipeline.processor, TextProcessor)
    return pipeline.processor
