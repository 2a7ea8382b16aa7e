"""`GatedDeltaNet`."""

from functools import partial
from typing import Any

import headwise as hw
from headwise_conformance._case import FULL_PRECISION, case
from headwise_conformance._checks import (
    against_oracle,
    against_reference,
    caching,
    conserves,
    contract,
    finite_differences,
    padding,
)
from headwise_conformance._oracle.delta_rule import GatedDelta
from headwise_conformance._subjects import Layer
from headwise_conformance._trial import Trial

_QWEN: dict[str, Any] = {
    "num_key_heads": 2,
    "conv_size": 4,
    "decay": "softplus",
    "normalize_queries": True,
    "scale": 0.4,
    "gated_norm": True,
    "norm_eps": 1e-3,  # where q . k is near zero, the norm magnifies rounding by up to 1 / sqrt(norm_eps)
}


def _layer(name: str, length: int = 7, **options: Any) -> Layer:
    return Layer(f"gated_delta.{name}", partial(hw.GatedDeltaNet, 10, 5, 4, num_heads=6, **options), (2, length, 10))


def _check_layer(layer: Layer, key_heads: int = 6, **options: Any) -> None:
    def sample(x: Any, weights: dict[str, Any]) -> GatedDelta:
        return GatedDelta(x, weights, 6, key_heads, **options)

    against_oracle(
        layer,
        lambda a: [sample(x, a).output for x in a["x"]],
        lambda a, relevance, rule: [sample(x, a).relevance(r, rule) for x, r in zip(a["x"], relevance, strict=True)],
    )
    against_reference(layer)
    finite_differences(layer)


PLAIN = _layer("plain")
DECAY_LAST = _layer("decay_last", decay_first=False, bias=True)
QWEN = _layer("qwen", **_QWEN)

_check_layer(PLAIN)
_check_layer(DECAY_LAST, decay_first=False)
_check_layer(QWEN, 2, normalize_queries=True, scale=0.4, norm_eps=1e-3)
against_reference(_layer("qwen.65", 65, **_QWEN), FULL_PRECISION)
for _rule in ("attnlrp", "cplrp"):
    conserves(PLAIN, _rule)
    conserves(QWEN, _rule)
contract(QWEN, FULL_PRECISION)
for _each in (DECAY_LAST, QWEN):
    padding(_each)
    caching(_each, long_splits=[(63, 1, 1, 66)])


@case("cache/gated_delta.qwen/constant_size", FULL_PRECISION, 40)
def _(trial: Trial) -> None:
    module = QWEN.module(trial, QWEN.put(trial, QWEN.draw(trial)))
    cache, sizes = module.new_cache(), []
    for length in (1, 40, 1):
        module(trial.put(trial.normal(2, length, 10)), cache=cache)
        sizes.append(cache.nbytes)
    expected = 2 * (6 * 5 * 4 + 3 * (10 + 10 + 24)) * (8 if trial.dtype == "float64" else 4)
    trial.require(sizes == [expected] * 3, f"nbytes must stay {expected}, got {sizes}")
