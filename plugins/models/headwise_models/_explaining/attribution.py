"""What one reverse pass found for one input, on the host and without pads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from headwise.backend import Backend
from headwise.ops import Role
from headwise_models._arrays import Flags, Floats, all_on_host
from headwise_models._engines.base import InputRelevance
from headwise_models._inputs import ModelInput
from headwise_models._stages.editor import Absorbed
from headwise_models._stages.relevance import RelevanceSums


@dataclass(frozen=True, kw_only=True)
class Attribution:
    """Attributes:
    tokens: (L,), over the tokens of all the input's sources in turn.
    media: the map of each image or sound.
    layers: (layers, L), on each block's output.
    feature_layers: the same for blocks that run over an image or a sound: (its tokens,), or (rows, cols).
    heads: for each layer, (heads,).
    positions, softmax, edits: what each absorbed.
    stages: on those that were read.
    """

    tokens: Floats
    media: Sequence[Floats]
    layers: Floats
    feature_layers: Sequence[Floats]
    heads: Sequence[Floats]
    positions: float
    softmax: float
    edits: float
    stages: Mapping[str, Floats] = field(default_factory=dict)

    def __add__(self, other: "Attribution") -> "Attribution":
        """Relevance is linear in the score, so this is that of two scores' sum."""
        return Attribution(**{f.name: _sum(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)})


def _sum(a: Any, b: Any) -> Any:
    if isinstance(a, Mapping):
        return {name: a[name] + b[name] for name in a}
    return [x + y for x, y in zip(a, b, strict=True)] if isinstance(a, list) else a + b


def attributions(
    backend: Backend,
    model_inputs: Sequence[ModelInput],
    masks: Sequence[Flags | None],
    inputs: InputRelevance,
    sums: RelevanceSums,
    absorbed: Sequence[Absorbed],
    stages: Sequence[Mapping[str, Floats]],
) -> list[Attribution]:
    """One for each row of a batch. All the figures leave the device together."""
    met, rows = sums.stages[::-1], len(model_inputs)
    groups = {
        "tokens": [(backend, x) for x in inputs.tokens if x is not None],
        "features": [(backend, x) for x in inputs.features.values()],
        "stages": [(each.backend, each.values) for each in met],
        "softmax": [(backend, x) for x in (*sums.softmax, inputs.softmax) if x is not None],
        "positions": [(backend, x) for x in (inputs.positions,) if x is not None],
        "edits": [(each.backend, each.values) for each in absorbed],
    }
    arrays = iter(all_on_host("relevances", [pair for group in groups.values() for pair in group]))
    host = {name: [next(arrays) for _ in group] for name, group in groups.items()}
    dtype = (host["tokens"] + host["features"])[0].dtype
    depth = 1 + max((each.stage.layer or 0 for each in met if each.stage.role is not Role.POSITIONS), default=-1)

    def total(arrays: Sequence[Floats], row: int) -> float:
        return sum((float(x.reshape(rows, -1)[row].sum(dtype=np.float64)) for x in arrays), 0.0)

    def of_row(row: int) -> Attribution:
        by_source = dict(zip((s for s, mask in enumerate(masks) if mask is not None), host["tokens"], strict=True))
        real = {source: mask[row] for source, mask in enumerate(masks) if mask is not None}
        layers = {source: np.zeros((depth, len(mask)), dtype) for source, mask in real.items()}
        heads, feature_layers, positions = (
            [[np.zeros(0, dtype)] for _ in range(depth)],
            [],
            total(host["positions"], row),
        )
        for ((_, role, layer, _, source), *_), values in zip(met, host["stages"], strict=True):
            if role is Role.HEADS:  # windows run as a batch, and are added up
                heads[layer or 0].append(values.reshape(rows, -1, values.shape[-1])[row].sum(axis=0))
            elif role is Role.POSITIONS:
                positions += total([values], row)
            elif source in layers:  # a block that saw fewer tokens saw the final ones
                layers[source][layer, -values.shape[1] :] = values[row]
            else:
                feature_layers.append(values[row])
        for source in {each.stage.source for each in met if each.stage.role is Role.POSITIONS}:
            early = [x for each, x in zip(absorbed, host["edits"], strict=True) if each.before_positions == source]
            positions -= total([*([by_source[source]] if source in by_source else host["features"]), *early], row)
        features = {
            name: x[row] if len(x) == rows else x for name, x in zip(inputs.features, host["features"], strict=True)
        }
        return Attribution(
            tokens=np.concatenate([np.zeros(0, dtype), *(x[row, real[source]] for source, x in by_source.items())]),
            media=[segment.to_map(features) for segment in model_inputs[row].media],
            layers=np.concatenate(
                [np.zeros((depth, 0), dtype), *(x[:, real[source]] for source, x in layers.items())], 1
            ),
            feature_layers=feature_layers,
            heads=[np.concatenate(layer) for layer in heads],
            positions=positions,
            softmax=total(host["softmax"], row),
            edits=total(host["edits"], row),
            stages=stages[row] if stages else {},
        )

    return [*map(of_row, range(rows))]
