"""`MultiHeadAttention`."""

from functools import partial
from typing import Any

import numpy as np

import headwise as hw
from headwise_conformance._case import case
from headwise_conformance._checks import (
    against_oracle,
    against_reference,
    caching,
    conserves,
    contract,
    finite_differences,
    padding,
)
from headwise_conformance._oracle.multi_head import MultiHead
from headwise_conformance._oracle.pointwise import Rope
from headwise_conformance._subjects import Layer
from headwise_conformance._trial import Trial


def _layer(name: str, length: int = 7, rope: dict[str, Any] | None = None, **options: Any) -> Layer:
    """Six query heads on two key/value heads, so that no two of the counts can be mistaken for each other."""

    def build(*, device: hw.Backend, dtype: str, **more: Any) -> hw.Module:
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        rotation = None if rope is None else hw.RoPE(**rope, **place)
        return hw.MultiHeadAttention(10, 6, num_kv_heads=2, head_dim=8, rope=rotation, **options, **place, **more)

    return Layer(f"multi_head.{name}", build, (2, length, 10))


def _check_layer(layer: Layer, **options: Any) -> None:
    def sample(x: Any, weights: dict[str, Any]) -> MultiHead:
        return MultiHead(x, weights, 6, 2, **options)

    against_oracle(
        layer,
        lambda a: [sample(x, a).output for x in a["x"]],
        lambda a, relevance, rule: [sample(x, a).relevance(r, rule) for x, r in zip(a["x"], relevance, strict=True)],
    )
    against_reference(layer)
    finite_differences(layer)


PLAIN = _layer("plain", use_rope=False)
CAUSAL = _layer("causal", causal=True, use_qk_norm=True)
WINDOW = _layer("window", causal=True, window=3, bias=False, scale=0.3, rope={"theta": 100.0, "layout": "half"})
GATED = _layer(
    "gated",
    causal=True,
    use_qk_norm=True,
    qk_norm_axis="all",
    qk_norm_offset=1.0,
    output_gate=True,
    rope={"rotary_dim": 4},
)

_check_layer(PLAIN)
_check_layer(CAUSAL, is_causal=True, rope=Rope())
_check_layer(WINDOW, is_causal=True, window=3, scale=0.3, rope=Rope(100.0, "half"))
_check_layer(GATED, is_causal=True, norm_across_heads=True, norm_offset=1.0, rope=Rope(rotary_dim=4))
for _length in (1, 65, 130):
    against_reference(_layer(f"causal.{_length}", _length, causal=True, use_qk_norm=True))
conserves(WINDOW, "cplrp")
contract(CAUSAL)
for _each in (PLAIN, CAUSAL, WINDOW):
    padding(_each)
caching(CAUSAL, long_splits=[(63, 1, 1, 66)])
caching(WINDOW, long_splits=[(63, 1, 1, 66)])
caching(GATED)


def _weights(layer: Layer, trial: Trial, **options: Any) -> None:
    hosts = layer.draw(trial)
    module, x = layer.module(trial, layer.put(trial, hosts)), hosts["x"]
    lists = {name: host.tolist() for name, host in hosts.items()}
    expected = np.array([MultiHead(each, lists, 6, 2, **options).attention.weights for each in lists["x"]])
    module(trial.put(x))
    trial.close("weights", module.last_attention_weights(), expected)
    cache = module.new_cache()
    module(trial.put(x[:, :4]), cache=cache)
    module(trial.put(x[:, 4:]), cache=cache)
    trial.close("weights of a cached call", module.last_attention_weights(), expected[:, :, 4:])


case("forward/multi_head.causal/weights")(partial(_weights, CAUSAL, is_causal=True, rope=Rope()))


def _cached_mask(layer: Layer, trial: Trial) -> None:
    """A mask spans every token so far, even those that a windowed cache has dropped."""
    hosts, mask = layer.draw(trial), trial.rng.random((2, 1, 7, 7)) < 0.7
    expected = layer.start(trial.reference, hosts, mask=mask).outputs["output"]
    module = layer.module(trial, layer.put(trial, hosts))
    cache = module.new_cache()
    found = [
        trial.get(
            module(trial.put(hosts["x"][:, start:stop]), mask=trial.put(mask[:, :, start:stop, :stop]), cache=cache)
        )
        for start, stop in ((0, 4), (4, 5), (5, 7))
    ]
    trial.close("output", np.concatenate(found, axis=1), expected)


for _each in (CAUSAL, WINDOW):
    case(f"cache/{_each.name}/masked")(partial(_cached_mask, _each))


@case("cache/multi_head/size", size=40)
def _(trial: Trial) -> None:
    token_bytes = 2 * 2 * 8 * {"float64": 8, "float32": 4}.get(trial.dtype, 2)  # k and v, heads, width, bytes
    for layer, most in ((CAUSAL, 40), (WINDOW, 3)):
        module = layer.module(trial, layer.put(trial, layer.draw(trial)))
        cache = module.new_cache()
        for length in (30, 1, 8, 1):
            module(trial.put(trial.normal(1, length, 10)), cache=cache)
        live = cache.nbytes / token_bytes
        trial.require(most - (layer is WINDOW) <= live <= most, f"{layer.name} must hold {most} tokens, got {live}")
