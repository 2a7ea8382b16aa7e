"""Deletes tokens in the order that each method gives, and follows the score."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError
from headwise.checks import one_of, whole_number
from headwise.services import progress
from headwise_models._arrays import Floats
from headwise_models._datasets.explainer import check_chats, check_reads_text
from headwise_models._errors import PromptError
from headwise_models._evaluation.methods import obstacle_to_rollout, rank_tokens
from headwise_models._evaluation.result import Evaluation
from headwise_models._evaluation.wording import METHODS
from headwise_models._heads.base import Score, ScoreRequest
from headwise_models._inputs import ModelInput
from headwise_models._models.encoders import TextClassifier
from headwise_models._models.language import LanguageModel
from headwise_models._options import ExplainOptions
from headwise_models._pipeline import Pipeline
from headwise_models._processors.base import for_each_prompt
from headwise_models._processors.text import Prompt
from headwise_models._running.forward import inputs_of, scores
from headwise_models._running.generation import text_processor
from headwise_models._stages.edits import Set
from headwise_models._text.chat import TemplateArgs

DELETIONS = ("zero", "remove")
MOST_STEPS = 1000
_RANKED_TOKENS = 256  # in one pass, which keeps all its activations


def built_in_prompts() -> list[str]:
    """Short English beginnings of sentences, written by a language model."""
    return files(__package__).joinpath("prompts.txt").read_text(encoding="utf-8").splitlines()


def check_can_evaluate(model: Any) -> None:
    check_reads_text(model)
    if not isinstance(model, LanguageModel | TextClassifier):
        raise ConfigError(f"evaluate takes a language model or a text classifier, got {model!r}")


def evaluate(
    model: Any,
    prompts: Sequence[Prompt] | None = None,
    *,
    targets: Sequence[int | str | None] | None = None,
    contrasts: Sequence[int | str | None] | None = None,
    pairs: Sequence[str] | None = None,
    chat: bool = False,
    template_args: TemplateArgs = None,
    methods: Sequence[str] | None = None,
    score: str | None = None,
    deletion: str = "zero",
    steps: int = 10,
    seed: int = 0,
) -> Evaluation:
    """Compare methods by deleting each prompt's tokens, most relevant first and least relevant first.

    Args:
        model: a language model or a text classifier, from `load`.
        prompts: by default a built-in set of short English ones. `targets`, `contrasts`, `chat`, `template_args` and
            `score` are as in `model.explain_batch`.
        methods: any of "attnlrp", "cplrp", "gradient_x_input", "rollout" and "random"; by default all that apply.
        deletion: "zero" sets a token's embedding to zero, and "remove" takes the token out.
        steps: the number of equal steps from no token deleted to all of them.
        seed: of the random order and of the bootstrap.
    """
    check_can_evaluate(model)
    chat_options = check_chats(model, template_args) if chat or template_args else {}
    score, deletion = ExplainOptions(score=score).score, one_of("deletion", deletion, DELETIONS)
    steps, seed = whole_number("steps", steps, 2), whole_number("seed", seed, 0)
    if steps > MOST_STEPS:
        raise ConfigError(f"steps must be at most {MOST_STEPS}, got {steps}")
    methods = _chosen_methods(model, methods)
    prompts = built_in_prompts() if prompts is None else prompts
    pipeline, columns = model.pipeline, {"target": targets, "contrast": contrasts, "pair": pairs}
    requests = for_each_prompt(partial(checked_request, pipeline, **chat_options), prompts, columns)
    if len(requests) < 2:
        raise PromptError(f"a confidence interval needs at least 2 prompts, got {len(requests)}")

    curves, kinds = np.empty((len(methods), 2, len(requests), steps + 1)), set[str]()
    with progress("evaluating", len(requests), unit="prompts") as step:
        for group in _groups(requests):
            rankings = rank_tokens(pipeline, [requests[index] for index in group], methods, score)
            for index, ranked in zip(group, rankings, strict=True):
                free = _deletable(pipeline, requests[index].inputs[0])
                ranked.relevance["random"] = np.random.default_rng([seed, index]).random(len(free))
                kept = np.array([kept_tokens(ranked.relevance[method], free, steps) for method in methods])
                curves[:, :, index] = _scores(pipeline, ranked.score, kept, deletion)
                kinds.add(ranked.score.kind)
                step()
    return Evaluation(
        model=model.name,
        score_kind=next(iter(kinds - {"contrast"}), "contrast"),
        deletion=deletion,
        seed=seed,
        most_first=dict(zip(methods, curves[:, 0], strict=True)),
        least_first=dict(zip(methods, curves[:, 1], strict=True)),
    )


def checked_request(pipeline: Pipeline, prompt: Any, **arguments: Any) -> ScoreRequest:
    request = pipeline.request(prompt, **arguments)
    if request.contrasts and not request.targets:
        raise PromptError("a contrast needs a target that differs from it")
    if _deletable(pipeline, request.inputs[0]).sum() < 2:
        raise PromptError("the prompt needs at least 2 tokens that can be deleted, or there is no order to test")
    return request


def kept_tokens(relevance: Floats, deletable: NDArray[np.bool_], steps: int) -> NDArray[np.bool_]:
    """(2, steps + 1, L): what is left at each step, with the most relevant deleted first, and then the least."""
    places = np.flatnonzero(deletable)
    falling = places[np.argsort(-relevance[places], kind="stable")]
    turn = np.full((2, len(relevance)), len(relevance))
    turn[0, falling] = turn[1, falling[::-1]] = np.arange(len(places))
    counts = (2 * np.arange(steps + 1) * len(places) + steps) // (2 * steps)  # to the nearest token
    return turn[:, None, :] >= counts[:, None]


def _chosen_methods(model: Any, methods: Sequence[str] | None) -> list[str]:
    if isinstance(methods, str) or (methods is not None and not len(methods)):
        raise ConfigError(f"methods must be a list of one or more of {', '.join(METHODS)}, got {methods!r}")
    chosen = [one_of("method", method, METHODS) for method in dict.fromkeys(methods or METHODS)]
    if "rollout" in chosen and (obstacle := obstacle_to_rollout(model.pipeline)):
        reason = f"rollout needs attention weights over one sequence in every layer, and this model has {obstacle}"
        if methods is not None:
            raise ConfigError(reason)
        warnings.warn(f"{reason}, so it is left out", stacklevel=3)
        chosen.remove("rollout")
    return chosen


def _deletable(pipeline: Pipeline, model_input: ModelInput) -> NDArray[np.bool_]:
    """Special tokens stay: a model breaks without them, whatever the prompt says."""
    tokenizer, is_source = (
        text_processor(pipeline).vocabulary.tokenizer,
        np.arange(len(model_input)) < len(model_input.input_ids),
    )
    return is_source & ~np.isin(model_input.tokens.ids, [] if tokenizer is None else tokenizer.all_special_ids)


def _groups(requests: Sequence[ScoreRequest]) -> Iterator[list[int]]:
    group: list[int] = []
    for length, index in sorted((len(request.inputs[0]), index) for index, request in enumerate(requests)):
        if group and (len(group) + 1) * length > _RANKED_TOKENS:
            yield group
            group = []
        group.append(index)
    yield group


def _scores(pipeline: Pipeline, score: Score, kept: NDArray[np.bool_], deletion: str) -> Floats:
    """The score for each row of `kept`, (..., L). Methods often agree on a row, which then runs once."""
    (whole,), contrasts = score.request.inputs, () if score.contrast_id is None else (score.contrast_id,)
    rows, given = kept.reshape(-1, len(whole)).copy(), len(whole.input_ids)
    if deletion == "remove":  # a model needs one token, so with none left it gets the last
        rows[~rows[:, :given].any(axis=1), given - 1] = True
    distinct, back = np.unique(rows, axis=0, return_inverse=True)
    found, to_run = np.full(len(distinct), score.value), ~distinct.all(axis=1)
    inputs = (replace(whole) if deletion == "zero" else whole.only(row) for row in distinct[to_run])
    requests = [
        replace(score.request, inputs=(each,), targets=(score.target_id,), contrasts=contrasts) for each in inputs
    ]
    plan = pipeline.plan(Set("embedding", 0), inputs_of(requests)) if deletion == "zero" else None
    kind = None if contrasts else score.kind
    found[to_run] = [
        each.value for each in scores(pipeline, requests, kind, plan and plan.only_at(~distinct[to_run, :given]))
    ]
    return found[back].reshape(kept.shape[:-1])
