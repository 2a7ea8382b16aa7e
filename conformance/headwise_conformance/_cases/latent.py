"""`MLA` and `EGMLA`. Their decoding gives the attention kernel one wide head that is both the keys and the values."""

from functools import partial
from typing import Any

import numpy as np

import headwise as hw
from headwise_conformance._case import ALL, FULL_PRECISION, case
from headwise_conformance._checks import (
    against_oracle,
    against_reference,
    caching,
    conserves,
    contract,
    finite_differences,
    padding,
)
from headwise_conformance._oracle.latent import Latent
from headwise_conformance._subjects import Layer
from headwise_conformance._trial import Trial

_DEEPSEEK: dict[str, Any] = {
    "causal": True,
    "head_dim": 5,
    "rope_dim": 4,
    "value_dim": 3,
    "d_query_latent": 8,
    "latent_norm": True,
    "out_proj": True,
}
_whole = partial(hw.MLA, 10, 7, 3, bias=True, **_DEEPSEEK)

PLAIN = Layer("mla.plain", partial(hw.MLA, 12, 5, 3), (2, 7, 12))
WHOLE = Layer("mla.deepseek", _whole, (2, 6, 10))
GROUPS = Layer("egmla.causal", partial(hw.EGMLA, 12, 5, 3, 2, causal=True), (2, 7, 12))
WHOLE_GROUPS = Layer("egmla.deepseek", partial(hw.EGMLA, 10, 7, 2, 3, **_DEEPSEEK), (2, 5, 10))


def _check_layer(layer: Layer, heads: int, is_causal: bool) -> None:
    sample = partial(Latent, heads=heads, is_causal=is_causal)
    against_oracle(
        layer,
        lambda a: [sample(x, a).output for x in a["x"]],
        lambda a, relevance, rule: [sample(x, a).relevance(r, rule) for x, r in zip(a["x"], relevance, strict=True)],
    )
    against_reference(layer)
    finite_differences(layer)


_check_layer(PLAIN, 3, False)
_check_layer(WHOLE, 3, True)
_check_layer(GROUPS, 6, True)
_check_layer(WHOLE_GROUPS, 6, True)
for _length in (1, 130):
    against_reference(Layer(f"mla.deepseek.{_length}", _whole, (2, _length, 10)))
conserves(WHOLE_GROUPS, "cplrp")
contract(WHOLE)
for _each in (PLAIN, WHOLE, GROUPS):
    padding(_each)
caching(WHOLE, long_splits=[(63, 1, 1, 66)])
caching(GROUPS)


def _steps(layer: Layer, masked: bool, trial: Trial) -> None:
    """Two steps and a short run after a prompt: their outputs and weights, and the size of the cache."""
    hosts, (batch, length, _) = layer.draw(trial), layer.shape
    module, truth = (layer.module(side, layer.put(side, hosts)) for side in (trial, trial.reference))
    mask = trial.rng.random((batch, module.num_heads, length, length)) < 0.7 if masked else None
    output, weights, cache = truth(hosts["x"], mask=mask), truth.last_attention_weights(), module.new_cache()
    for stop in (length - 5, length - 4, length - 3, length):
        rows = slice(cache.offset, stop)
        visible = None if mask is None else trial.put(mask[:, :, rows, :stop])
        found = module(trial.put(hosts["x"][:, rows]), mask=visible, cache=cache)
        trial.close(f"output up to token {stop}", found, output[:, rows], min_scale=np.abs(output).max())
        trial.close(f"weights up to token {stop}", module.last_attention_weights(), weights[:, :, rows, :stop])
    needed = batch * length * (module.d_latent + module.rope_dim) * trial.backend.xp.finfo(found.dtype).bits // 8
    trial.require(cache.nbytes == needed, f"nbytes must be {needed}, for latents and rotary keys; got {cache.nbytes}")


_REAL_WIDTH = Layer("mla.wide", partial(hw.MLA, 16, 512, 4, causal=True, rope_dim=64), (2, 9, 16))
case("cache/mla.wide/steps", ALL, 576)(partial(_steps, _REAL_WIDTH, False))
case("cache/egmla.causal/masked_steps", FULL_PRECISION)(partial(_steps, GROUPS, True))
