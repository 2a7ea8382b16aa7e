"""The methods that give a value to each part of a prompt."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from headwise import ConfigError
from headwise._internal.checks import one_of
from headwise.ops import Pass
from headwise_models._arrays import Floats
from headwise_models._evaluation.deletion import same_score, scores_without
from headwise_models._evaluation.rollout import obstacle_to_rollout, rollout
from headwise_models._evaluation.samples import ImageSample, Sample
from headwise_models._explaining.attribution import Attribution
from headwise_models._explaining.recorded import RecordedPass
from headwise_models._heads.base import Score, ScoreRequest
from headwise_models._options import ExplainOptions
from headwise_models._pipeline import Pipeline
from headwise_models._running.memory import pieces
from headwise_models._stages.edit_plan import EditPlan

INTEGRATION_STEPS = 16
_RULE_OPTIONS = ("attention", "residual_gamma", "gamma", "rules", "exact")
_IMAGE_GAMMA = 0.25  # the gamma rule is a part of AttnLRP as it was published for images


class Case(NamedTuple):
    """A sample, its score with nothing deleted, and the seed of its random order."""

    sample: Sample
    score: Score
    seed: Sequence[int]


Ranker = Callable[[Sequence[Case]], list[Floats]]


@dataclass(frozen=True)
class Method:
    """Attributes:
    title: what a table or a plot calls it.
    rules: for a form of LRP, the options of `explain` that give it.
    is_costly: whether it needs many passes for each prompt, and so runs only if it is asked for.
    """

    title: str
    rules: Mapping[str, Any] | None = None
    is_costly: bool = False


METHODS = {
    "attnlrp": Method("AttnLRP", {"attention": "attnlrp", "residual_gamma": 0}),
    "reslrp": Method("ResLRP", {"attention": "attnlrp", "residual_gamma": 1}),
    "cplrp": Method("CP-LRP", {"attention": "cplrp", "residual_gamma": 0}),
    "gradient_x_input": Method("gradient x input"),
    "integrated_gradients": Method("integrated gradients", is_costly=True),
    "occlusion": Method("occlusion", is_costly=True),
    "rollout": Method("attention rollout"),
    "recency": Method("recency"),
    "center": Method("center"),
    "random": Method("random"),
}


def title_of(name: str) -> str:
    return METHODS[name].title if name in METHODS else name


def rankers(
    samples: Sequence[Sample], methods: Any, variants: Any, score: str | None, deletion: str
) -> dict[str, Ranker]:
    """Those of `evaluate`'s `variants` and `methods`, by name. By default, every cheap method that applies."""
    pipeline, variants = samples[0].pipeline, _checked_variants(variants)
    if methods is None:
        methods = [name for name, each in METHODS.items() if not (each.is_costly or _obstacle(name, samples))]
    if not isinstance(methods, list | tuple) or not (methods or variants):
        raise ConfigError(f"methods must be a list of one or more of {', '.join(METHODS)}, got {methods!r:.200}")
    for name in methods:
        if obstacle := _obstacle(one_of("method", name, METHODS), samples):
            raise ConfigError(obstacle)

    def lrp(rules: Mapping[str, Any], kind: Pass | None = None) -> Ranker:
        return partial(_relevance, pipeline.split_options({**rules, "score": score})[0], kind)

    def each_case(rank: Callable[[Case], Floats]) -> Ranker:
        return lambda cases: [*map(rank, cases)]

    for_images, plain = {"gamma": _IMAGE_GAMMA} if "gamma" in pipeline.defaults else {}, ExplainOptions(score=score)
    every: dict[str, Ranker] = {
        **{name: lrp({**for_images, **each.rules}) for name, each in METHODS.items() if each.rules},
        "gradient_x_input": partial(_relevance, plain, Pass.GRADIENT),
        "integrated_gradients": each_case(partial(_integrated_gradients, plain)),
        "occlusion": each_case(partial(_occlusion, deletion)),
        "rollout": each_case(lambda case: case.sample.by_part(rollout(pipeline, case.sample.input))),
        "recency": each_case(_recency),
        "center": each_case(_center),
        "random": each_case(lambda case: np.random.default_rng(case.seed).random(len(case.sample.deletable)) - 0.5),
    }
    return {name: lrp(rules) for name, rules in variants.items()} | {name: every[name] for name in methods}


def _checked_variants(variants: Any) -> Mapping[str, Mapping[str, Any]]:
    variants = {} if variants is None else variants
    if not isinstance(variants, Mapping) or not all(isinstance(each, Mapping) for each in variants.values()):
        example = '{"mine": {"residual_gamma": 2}}'
        raise ConfigError(f"variants must map names to options of explain, as {example} does; got {variants!r:.200}")
    for name, rules in variants.items():
        if not isinstance(name, str) or name in METHODS:
            raise ConfigError(f"a variant's name must be a text that names no method, got {name!r:.200}")
        for option in rules:
            one_of(f"an option of the variant {name!r}", option, _RULE_OPTIONS)
    return variants


def _obstacle(name: str, samples: Sequence[Sample]) -> str | None:
    """Why a method does not apply to these samples, if it does not."""
    is_image = isinstance(samples[0], ImageSample)
    if name == ("recency" if is_image else "center"):
        return "recency is the baseline for a text, and center for an image"
    longest = max(samples, key=lambda sample: sample.length)
    return obstacle_to_rollout(longest.pipeline, longest.input, longest.length) if name == "rollout" else None


def _attributions(
    pipeline: Pipeline,
    requests: Sequence[ScoreRequest],
    options: ExplainOptions,
    kind: Pass | None,
    plan: EditPlan | None = None,
) -> list[Attribution]:
    """Each request has an input of its own."""
    found, true_gradient = dict[int, Attribution](), kind is Pass.GRADIENT
    like = replace(options, gamma=1.0) if true_gradient else options  # it keeps as much as a rule on every layer does
    for items, frugal in pieces(pipeline.engine, [request.inputs for request in requests], like, 1):
        own, chosen = [requests[i] for i in items], replace(options, recompute=bool(frugal and frugal.recompute))
        with RecordedPass(pipeline, own, chosen, plan and plan.select(items), true_gradient=true_gradient) as recorded:
            by_input = recorded.attribute(recorded.scores(own), kind=kind)
        found |= {index: by_input[requests[index].inputs[0]] for index in items}
        del recorded  # before the next piece is run
    return [found[index] for index in range(len(requests))]


def _relevance(options: ExplainOptions, kind: Pass | None, cases: Sequence[Case]) -> list[Floats]:
    requests = [same_score(case.score, [replace(case.sample.input)])[0] for case in cases]
    found = _attributions(cases[0].sample.pipeline, requests, options, kind)
    return [case.sample.relevance(each) for case, each in zip(cases, found, strict=True)]


def _integrated_gradients(options: ExplainOptions, case: Case) -> Floats:
    """By the midpoint rule (Sundararajan et al. 2017)."""
    scales = (np.arange(INTEGRATION_STEPS) + 0.5) / INTEGRATION_STEPS
    inputs, plan = case.sample.scaled(scales)
    found = _attributions(case.sample.pipeline, same_score(case.score, inputs), options, Pass.GRADIENT, plan)
    return np.asarray(np.mean([*map(case.sample.relevance, found, scales)], axis=0))


def _occlusion(deletion: str, case: Case) -> Floats:
    """How far the score falls without each part alone."""
    return case.score.value - scores_without(case.sample, case.score, np.diag(case.sample.deletable), deletion)


def _recency(case: Case) -> Floats:
    """It falls so fast that the last token outweighs all the others, and the last word is the strongest."""
    deletable = case.sample.deletable
    return np.asarray(deletable / np.maximum(np.cumsum(deletable[::-1])[::-1], 1) ** 2.0)


def _center(case: Case) -> Floats:
    assert isinstance(case.sample, ImageSample)
    rows, cols = (np.arange(count) - (count - 1) / 2 for count in case.sample.grid)
    return np.asarray(-np.hypot(rows[:, None], cols).ravel())
