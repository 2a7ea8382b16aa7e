"""Compares methods on a model and some prompts."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from headwise import ConfigError
from headwise._internal.checks import check_bools, one_of, whole_number
from headwise._internal.services import progress
from headwise_models._datasets.explainer import check_chats
from headwise_models._errors import PromptError
from headwise_models._evaluation import figure as _figure  # noqa: F401 (it gives an evaluation its plot)
from headwise_models._evaluation.deletion import DELETIONS, deleted_parts, scores_without
from headwise_models._evaluation.methods import Case, rankers
from headwise_models._evaluation.prompts import short_prompts
from headwise_models._evaluation.result import Evaluation
from headwise_models._evaluation.samples import ImageSample, Sample, TextSample, sample_of
from headwise_models._heads.logits import LabelHead, NextTokenHead
from headwise_models._pipeline import Pipeline
from headwise_models._processors.base import for_each_prompt
from headwise_models._processors.image import ImageProcessor
from headwise_models._processors.text import TextProcessor
from headwise_models._running.forward import scores
from headwise_models._text.chat import TemplateArgs

MOST_STEPS = 1000
_GROUP_TOKENS = 256  # short prompts share their passes, up to this many tokens


def evaluate(
    model: Any,
    prompts: Sequence[Any] | None = None,
    *,
    targets: Sequence[int | str | None] | None = None,
    contrasts: Sequence[int | str | None] | None = None,
    pairs: Sequence[str] | None = None,
    evidence: Sequence[Any] | None = None,
    chat: bool = False,
    template_args: TemplateArgs = None,
    methods: Sequence[str] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    score: str | None = None,
    deletion: str = "zero",
    steps: int = 10,
    up_to: float = 1.0,
    seed: int = 0,
) -> Evaluation:
    """Compare methods by deleting each prompt's tokens or regions, most relevant first and least relevant first.

    Args:
        model: a language model, an encoder-decoder, or a classifier of texts or images, from `load`.
        prompts: texts or images; by default a built-in set of short texts. See also `long_prompts`. `targets`,
            `contrasts`, `pairs`, `chat`, `template_args` and `score` are as in `model.explain_batch`.
        evidence: for each text, the part that is known to decide its target: a text, a span (start, end) of characters,
            a list of those, or None.
        methods: by default all that apply, but for the costly "integrated_gradients" and "occlusion".
        variants: more methods, as a name and the options of `explain` for each. They come first.
        deletion: "zero" sets a token's embedding or a region's normalised pixels to zero; "remove" takes a token out.
        steps, up_to: the number of equal steps from nothing deleted to this share of the prompt.
        seed: of the random order and of the bootstrap.
    """
    pipeline = checked_pipeline(model)
    check_bools(chat=chat)
    chat_options = check_chats(model, template_args) if chat or template_args else {}
    steps, seed = whole_number("steps", steps, 2), whole_number("seed", seed, 0)
    if steps > MOST_STEPS:
        raise ConfigError(f"steps must be at most {MOST_STEPS}, got {steps}")
    if isinstance(up_to, bool) or not isinstance(up_to, Real) or not 0 < float(up_to) <= 1:
        raise ConfigError(f"up_to must be a share of the prompt, above 0 and at most 1, got {up_to!r:.200}")
    reads_images = isinstance(pipeline.processor, ImageProcessor)
    if one_of("deletion", deletion, DELETIONS) == "remove" and reads_images:
        raise ConfigError("a region cannot be removed from an image, so deletion must be 'zero'")
    if prompts is None and reads_images:
        raise ConfigError("the built-in prompts are texts, so this model needs images of your own")
    prompts = short_prompts() if prompts is None else prompts
    if evidence is not None and not (_is_list(evidence) and _is_list(prompts) and len(evidence) == len(prompts)):
        raise ConfigError(f"evidence must be a list with one entry for each prompt, got {evidence!r:.200}")
    columns = {"target": targets, "contrast": contrasts, "pair": pairs, "evidence": evidence}
    samples = for_each_prompt(partial(sample_of, pipeline, **chat_options), prompts, columns)
    if len(samples) < 2:
        raise PromptError(f"a confidence interval needs at least 2 prompts, got {len(samples)}")
    chosen, fractions = rankers(samples, methods, variants, score, deletion), np.arange(steps + 1) / steps * up_to

    curves, kinds = np.empty((len(chosen), 2, len(samples), steps + 1)), set[str]()
    hits, is_predicted = np.zeros((len(chosen), len(samples)), bool), np.zeros(len(samples), bool)
    with progress("evaluating", len(samples), unit="prompts") as step:
        for group in _groups(samples):
            whole = scores(pipeline, [samples[index].request for index in group], score)
            cases = [Case(samples[index], each, (seed, index)) for index, each in zip(group, whole, strict=True)]
            by_case = zip(*(rank(cases) for rank in chosen.values()), strict=True)
            for index, (sample, own, _), by_method in zip(group, cases, by_case, strict=True):
                deleted = np.array([deleted_parts(values, sample.deletable, fractions) for values in by_method])
                curves[:, :, index] = scores_without(sample, own, deleted, deletion)
                if isinstance(sample, TextSample) and sample.evidence is not None:
                    hits[:, index] = [*map(sample.points_at_evidence, by_method)]
                is_predicted[index] = own.target_id == own.prediction_id
                kinds.add(own.kind)
                step()
    has_evidence = np.array([sample.evidence is not None for sample in samples])
    return Evaluation.from_curves(
        dict(zip(chosen, curves, strict=True)),
        dict(zip(chosen, hits[:, has_evidence], strict=True)) if has_evidence.any() else {},
        model=pipeline.name,
        input_kind="image" if isinstance(samples[0], ImageSample) else "text",
        score_kind=next(iter(kinds - {"contrast"}), "contrast"),
        deletion=deletion,
        seed=seed,
        fractions=fractions,
        is_predicted=is_predicted,
    )


def checked_pipeline(model: Any) -> Pipeline:
    """That of a model which gives one score for a whole text or image."""
    pipeline = getattr(model, "pipeline", None)
    if not (
        isinstance(pipeline, Pipeline)
        and isinstance(pipeline.processor, TextProcessor | ImageProcessor)
        and isinstance(pipeline.head, NextTokenHead | LabelHead)
        and not pipeline.head.required
    ):
        raise ConfigError(f"evaluate takes a language model or a text classifier, or one of images; got {model!r:.200}")
    return pipeline


def _is_list(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str)


def _groups(samples: Sequence[Sample]) -> Iterator[list[int]]:
    group: list[int] = []
    for length, index in sorted((sample.length, index) for index, sample in enumerate(samples)):
        if group and (len(group) + 1) * length > _GROUP_TOKENS:
            yield group
            group = []
        group.append(index)
    yield group
