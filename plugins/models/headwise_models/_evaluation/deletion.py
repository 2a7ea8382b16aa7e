"""Deletes tokens in the order that each method gives, and follows the score."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError
from headwise.checks import one_of, whole_number
from headwise.services import progress
from headwise_models._datasets.explainer import check_chats, check_reads_text
from headwise_models._errors import PromptError
from headwise_models._evaluation.methods import Ranked, obstacle_to_rollout, rank_tokens
from headwise_models._evaluation.result import Evaluation
from headwise_models._evaluation.wording import METHODS
from headwise_models._explaining.scores import SCORES, Floats
from headwise_models._networks.network import hidden_state
from headwise_models._tasks.language_model import LanguageModel
from headwise_models._tasks.text_classifier import TextClassifier
from headwise_models._text.chat import TemplateArgs
from headwise_models._text.prompts import Prompt, Question, ask_each
from headwise_models._text.tokenizer import Tokens

DELETIONS = ("zero", "remove")
MOST_STEPS = 1000
_RANKED_TOKENS, _DELETED_TOKENS = 256, 1024  # in one pass; the first kind of pass keeps all its activations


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
    chat: bool = False,
    template_args: TemplateArgs = None,
    methods: Sequence[str] | None = None,
    score: str = "centered",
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
    score, deletion = one_of("score", score, SCORES), one_of("deletion", deletion, DELETIONS)
    steps, seed = whole_number("steps", steps, 2), whole_number("seed", seed, 0)
    if steps > MOST_STEPS:
        raise ConfigError(f"steps must be at most {MOST_STEPS}, got {steps}")
    methods = _chosen_methods(model, methods)
    prompts = built_in_prompts() if prompts is None else prompts
    questions = ask_each(partial(checked_question, model, **chat_options), prompts, targets, contrasts)
    if len(questions) < 2:
        raise PromptError(f"a confidence interval needs at least 2 prompts, got {len(questions)}")

    curves = np.empty((len(methods), 2, len(questions), steps + 1))
    with progress("evaluating", len(questions), unit="prompts") as step:
        for group in _groups(questions):
            rankings = rank_tokens(model, [questions[index] for index in group], methods, score)
            for index, ranked in zip(group, rankings, strict=True):
                ids = np.array(questions[index].tokens.ids)
                ranked.relevance["random"] = np.random.default_rng([seed, index]).random(len(ids))
                free = _deletable(model, ids)
                kept = np.array([kept_tokens(ranked.relevance[method], free, steps) for method in methods])
                curves[:, :, index] = _scores(model, questions[index].tokens, kept, ranked, deletion)
                step()
    return Evaluation(
        model=model.name,
        score_kind="contrast" if all(question.contrast_id is not None for question in questions) else score,
        deletion=deletion,
        seed=seed,
        most_first=dict(zip(methods, curves[:, 0], strict=True)),
        least_first=dict(zip(methods, curves[:, 1], strict=True)),
    )


def checked_question(model: Any, prompt: Prompt, target: Any, contrast: Any, **chat_options: Any) -> Question:
    question: Question = model._question(prompt, target, contrast, **chat_options)
    if question.contrast_id is not None and question.target_id in (None, question.contrast_id):
        raise PromptError("a contrast needs a target that differs from it")
    if _deletable(model, np.array(question.tokens.ids)).sum() < 2:
        raise PromptError("the prompt needs at least 2 tokens that can be deleted, or there is no order to test")
    return question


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
    if "rollout" in chosen and (obstacle := obstacle_to_rollout(model)):
        reason = f"rollout needs attention weights over one sequence in every layer, and this model has {obstacle}"
        if methods is not None:
            raise ConfigError(reason)
        warnings.warn(f"{reason}, so it is left out", stacklevel=3)
        chosen.remove("rollout")
    return chosen


def _deletable(model: Any, ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Special tokens stay: a model breaks without them, whatever the prompt says."""
    added = {} if model.tokenizer is None else model.tokenizer.added_tokens_decoder
    is_given = np.arange(len(ids)) < len(ids) - len(model._vocabulary.opening)
    return is_given & ~np.isin(ids, [index for index, token in added.items() if token.special])


def _groups(questions: Sequence[Question]) -> Iterator[list[int]]:
    group: list[int] = []
    for length, index in sorted((len(question.tokens.ids), index) for index, question in enumerate(questions)):
        if group and (len(group) + 1) * length > _RANKED_TOKENS:
            yield group
            group = []
        group.append(index)
    yield group


def _scores(model: Any, tokens: Tokens, kept: NDArray[np.bool_], ranked: Ranked, deletion: str) -> Floats:
    """The score for each row of `kept`, (..., L). Methods often agree on a row, which then runs once."""
    network, backend, ids = model._network, model._network.backend, np.array(tokens.ids)
    rows, given = kept.reshape(-1, len(ids)).copy(), len(ids) - len(model._vocabulary.opening)
    if deletion == "remove":  # a model needs one token, so with none left it gets the last
        rows[~rows[:, :given].any(axis=1), given - 1] = True
    distinct, back = np.unique(rows, axis=0, return_inverse=True)
    scores = np.full(len(distinct), ranked.score.value)
    to_run = sorted(np.flatnonzero(~distinct.all(axis=1)), key=lambda row: distinct[row].sum())
    size = max(1, _DELETED_TOKENS // len(ids) // (1 if deletion == "zero" else 4))  # more, shorter batches pad less
    for start in range(0, len(to_run), size):
        batch = to_run[start : start + size]
        feed = model._feed([tokens if deletion == "zero" else tokens.only(distinct[row]) for row in batch], 1)
        if deletion == "zero":
            left = backend.xp.where(backend.from_numpy(distinct[batch, :given, None]), feed.arrays[0], 0.0)
            feed = feed._replace(arrays=[left, *feed.arrays[1:]])
        hidden = backend.xp.reshape(hidden_state(network, feed), (len(batch), -1))
        scores[batch] = model._readout.value_at(ranked.score, ranked.hidden, hidden)
    return scores[back].reshape(kept.shape[:-1])
