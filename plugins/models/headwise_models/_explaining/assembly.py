"""From scores and attributions to results."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import exp
from typing import Any, NamedTuple, TypeVar

import numpy as np

from headwise_models._arrays import Floats
from headwise_models._explaining.attribution import Attribution
from headwise_models._heads.base import Score
from headwise_models._inputs import ModelInput
from headwise_models._options import ExplainOptions
from headwise_models._pipeline import Pipeline
from headwise_models._processors.image import ImageProcessor
from headwise_models._results.explanation import Account, BaseExplanation, Explanation, MediaRelevance
from headwise_models._results.image import ImageExplanation
from headwise_models._results.run import TokenAxes
from headwise_models._stages.edits import as_edit_list

_E = TypeVar("_E", bound=BaseExplanation)


class Traced(NamedTuple):
    """All that was found for one input."""

    model_input: ModelInput
    attribution: Attribution
    activations: Mapping[str, Floats]
    attention_maps: list[Floats | None] | None
    token_axes: TokenAxes
    unit_counts: dict[str, int]

    def first(self, count: int) -> "Traced":
        """For a score that only the first tokens can have caused. The maps stay views of the whole ones."""
        whole, source = self.attribution, int(bool(self.model_input.decoder_input_ids))
        kept = slice(count - source * len(self.model_input.input_ids))

        def cut(stages: Mapping[str, Floats]) -> dict[str, Floats]:
            return {
                name: x[*(kept if self.token_axes[name].get(axis) == source else slice(None) for axis in range(x.ndim))]
                for name, x in stages.items()
            }

        attribution = replace(
            whole, tokens=whole.tokens[:count], layers=whole.layers[:, :count], stages=cut(whole.stages)
        )
        maps = self.attention_maps and [x if x is None else x[:, :count, :count] for x in self.attention_maps]
        model_input = self.model_input.first(count)
        return Traced(model_input, attribution, cut(self.activations), maps, self.token_axes, self.unit_counts)


def explanation(pipeline: Pipeline, options: ExplainOptions, score: Score, traced: Sequence[Traced]) -> Explanation:
    """Of one score, over one input or two side by side."""
    head, model_input = score.request.head, traced[0].model_input
    result = assembled(
        Explanation,
        pipeline,
        options,
        [score],
        traced,
        target=head.name(score.target_id, model_input),
        target_id=score.target_id,
        target_kind=head.noun,
        probability=None if score.log_probability is None else exp(score.log_probability),
        contrast=None if score.contrast_id is None else head.name(score.contrast_id, model_input),
        contrast_id=score.contrast_id,
        prediction=head.name(score.prediction_id, model_input),
        prediction_id=score.prediction_id,
        rivals=[(head.name(index, model_input), share) for index, share in score.rivals],
        at=list(score.at),
    )
    if answer := score.request.answer_elsewhere:
        result = replace(result, prediction=answer[0], prediction_id=-1, rivals=[answer, *result.rivals[:-1]])
    return (
        _of_image(result, pipeline.processor, traced[0]) if isinstance(pipeline.processor, ImageProcessor) else result
    )


def assembled(
    kind: type[_E],
    pipeline: Pipeline,
    options: ExplainOptions,
    scores: Sequence[Score],
    traced: Sequence[Traced],
    **own: Any,
) -> _E:
    """The result for the sum of `scores`. `own` are the fields that its class adds."""
    tokens, found = [each.model_input.tokens for each in traced], [each.attribution for each in traced]
    media = [
        MediaRelevance(segment.kind, found_map, segment.seconds, segment.preview)
        for each in traced
        for segment, found_map in zip(each.model_input.media, each.attribution.media, strict=True)
    ]
    relevance, value = np.concatenate([each.tokens for each in found]), sum(score.value for score in scores)
    parts = {name: sum(getattr(each, name) for each in found) for name in ("positions", "softmax", "edits")}
    parts["tokens"] = float(relevance.sum(dtype=np.float64))
    for each in media:
        parts[each.kind] = parts.get(each.kind, 0.0) + float(each.relevance.sum(dtype=np.float64))
    heads = [np.sum(layer, axis=0) for layer in zip(*(each.heads for each in found), strict=True)]
    most = max(map(len, heads), default=0)
    segments = [index + segment for index, each in enumerate(tokens) for segment in each.segments or ()]
    return kind(
        model=pipeline.name,
        tokens=[text for each in tokens for text in each.texts],
        token_ids=[token for each in tokens for token in each.ids],
        offsets=np.array([span for each in tokens for span in each.spans()], np.int64).reshape(-1, 2),
        is_template=np.array([flag for each in tokens for flag in each.is_template or ()], bool),
        segments=np.array(segments, np.int64),
        relevance=relevance,
        media=media,
        score=value,
        score_kind=scores[0].kind,
        attention=options.config.attention,
        residual_gamma=options.config.residual_gamma,
        gamma=options.gamma if media else 0.0,
        edits=[repr(edit) for edit in as_edit_list(options.edit)],
        account=Account(**parts, biases=value - sum(parts.values())),
        layer_relevance=np.concatenate([each.layers for each in found], axis=1),
        head_relevance=np.array([np.pad(x, (0, most - len(x))) for x in heads], relevance.dtype).reshape(
            len(heads), most
        ),
        head_counts=[len(layer) for layer in heads],
        attention_maps=_apart([each.attention_maps for each in traced]),
        activations=_joined([each.activations for each in traced], traced[0].token_axes),
        stage_relevance=_joined([each.stages for each in found], traced[0].token_axes),
        unit_counts=traced[0].unit_counts,
        **own,
    )


def _joined(reads: Sequence[Mapping[str, Floats]], token_axes: TokenAxes) -> dict[str, Floats]:
    """Without the batch axis. A second input's tokens follow the first's; its pooled stages make a second row."""
    if len(reads) == 1:
        return {name: x[0] if len(x) == 1 else x for name, x in reads[0].items()}
    return {
        name: _block_diagonal(x[0], reads[1][name][0])
        if len(token_axes[name]) > 1
        else np.concatenate([each[name][0] if token_axes[name] else each[name] for each in reads])
        for name, x in reads[0].items()
    }


def _apart(maps: Sequence[list[Floats | None] | None]) -> list[Floats | None] | None:
    """One map for two inputs, neither of which looks at the other."""
    if len(maps) == 1 or maps[0] is None or maps[1] is None:
        return maps[0]
    return [None if a is None or b is None else _block_diagonal(a, b) for a, b in zip(maps[0], maps[1], strict=True)]


def _block_diagonal(first: Floats, second: Floats) -> Floats:
    after, before = (0, second.shape[1]), (first.shape[1], 0)
    return np.asarray(np.pad(first, [(0, 0), after, after]) + np.pad(second, [(0, 0), before, before]))


def _of_image(result: Explanation, processor: ImageProcessor, traced: Traced) -> ImageExplanation:
    """The first image's patches take the place of tokens."""
    (own, *others), account = result.media, result.account
    on_patches, grid = float(own.relevance.sum(dtype=np.float64)), own.relevance.shape
    layers = [_by_patch(values, *grid) for values in traced.attribution.feature_layers]
    changed: dict[str, Any] = {
        "relevance": own.relevance,
        "media": others,
        "account": replace(account, tokens=on_patches, image=account.image - on_patches),
        "layer_relevance": np.zeros((0, *grid), own.relevance.dtype)
        if not layers or any(x is None for x in layers)
        else np.array(layers),
    }
    height, width = traced.model_input.features["pixel_values"].shape[-2:]
    return ImageExplanation(
        **vars(result) | changed,
        patch_size=processor.patch_size,
        input_size=(height, width),
        picture=traced.model_input.media[0].preview,
        box=traced.model_input.media[0].box,
    )


def _by_patch(values: Floats, rows: int, cols: int) -> Floats | None:
    """A merged token's relevance is spread evenly over its patches. Leading class tokens are left out."""
    for side in (2**power for power in range(max(rows, cols).bit_length() + 1)):
        coarse = (-(-rows // side), -(-cols // side))
        if values.shape == coarse or (values.ndim == 1 and 0 <= len(values) - coarse[0] * coarse[1] <= 8 * (side == 1)):
            owners = (np.arange(rows)[:, None] // side * coarse[1] + np.arange(cols) // side).ravel()
            own = values.ravel()[values.size - coarse[0] * coarse[1] :]
            return np.asarray((own / np.bincount(owners))[owners].reshape(rows, cols), values.dtype)
    return None
