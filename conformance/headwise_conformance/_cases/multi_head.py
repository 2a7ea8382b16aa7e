"""`MultiHeadAttention`."""

from functools import partial
from typing import Any

import headwise as hw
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


def _layer(name: str, length: int = 7, rope: dict[str, Any] | None = None, **options: Any) -> Layer:
    """Six query heads on two key/value heads, so that no two of the counts can be mistaken for each other."""

    def build(*, device: hw.Backend, dtype: str, **more: Any) -> hw.Module:
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        rotation = None if rope is None else hw.RoPE(**rope, **place)
        return hw.MultiHeadAttention(10, 6, num_kv_heads=2, head_dim=8, rope=rotation, **options, **place, **more)

    return Layer(f"multi_head.{name}", build, (2, length, 10))


def _anchor(layer: Layer, **options: Any) -> None:
    sample = partial(MultiHead, heads=6, kv_heads=2, **options)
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

_anchor(PLAIN)
_anchor(CAUSAL, is_causal=True, rope=Rope())
_anchor(WINDOW, is_causal=True, window=3, scale=0.3, rope=Rope(100.0, "half"))
_anchor(GATED, is_causal=True, norm_across_heads=True, norm_offset=1.0, rope=Rope(rotary_dim=4))
for _length in (1, 65, 130):
    against_reference(_layer(f"causal.{_length}", _length, causal=True, use_qk_norm=True))
conserves(WINDOW, "cplrp")
contract(CAUSAL)
for _each in (PLAIN, CAUSAL, WINDOW):
    padding(_each)
caching(CAUSAL, long_splits=[(63, 1, 1, 66)])
caching(WINDOW, long_splits=[(63, 1, 1, 66)])
caching(GATED)
