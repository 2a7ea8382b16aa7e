"""The table of products with a weight that stays in 16 bits."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from headwise.backend import Array, NarrowWeight
from headwise_conformance import _runs
from headwise_conformance._subjects import Arrays, Hosts, Run
from headwise_conformance._tables.table import Values
from headwise_conformance._tables.tokenwise import Linear
from headwise_conformance._trial import Side, Trial

_MOST_WIDENED = 1 << 20


def as_stored(side: Side, weight: Array, stored: str, mapped: bool = False) -> Array:
    """A `NarrowWeight` if a model on this side would hold one, and otherwise `weight`, which 16 bits hold exactly."""
    if side.dtype != "float32" or not side.backend.takes_narrow(stored):
        return weight
    host = side.backend.to_numpy(weight)
    bits = np.empty(host.size + 1, np.uint16)[mapped:][: host.size].reshape(host.shape)  # a file aligns it to 2 bytes
    bits.view(ml_dtypes.bfloat16 if stored == "bfloat16" else np.float16)[...] = host
    bits.flags.writeable = not mapped
    return NarrowWeight(bits, stored)


class NarrowLinear(Linear):
    """With `values` "far", float16 weights are subnormal, and bfloat16 ones lie beyond float16's range."""

    name = "narrow_linear"
    dimensions = {
        "batch": (1, 3),
        "tokens": (2, 1, 7, 64, 513),
        "inputs": (8, 3, 65, 576, 4096, 7168, 28672),
        "outputs": (8, 1, 65, 576, 4096, 28672, 129280),
        "bias": ("no", "yes"),
        "stored": ("bfloat16", "float16"),
        "memory": ("own", "mapped"),
        "values": ("usual", "far"),
        "layout": ("packed", "fused", "transposed"),
    }
    extras = {}
    options = ("bias", "stored", "memory", "values", "layout")
    dtypes = ("float32",)
    limit, draws_calls = 60.0, False
    corners = held = ()
    typical = ("tokens.1+inputs.576+outputs.512+memory.mapped", "tokens.7+inputs.576+outputs.65+stored.float16")

    def required(self) -> Iterator[Values]:
        for stored in self.dimensions["stored"]:
            for tokens in (1, 33):
                yield {"batch": 1, "tokens": tokens, "inputs": 768, "outputs": 2304, "stored": stored}

    def draw(self, row: Values, trial: Trial) -> Hosts:
        hosts = super().draw(row, trial)
        factor = 1.0 if row["values"] == "usual" else 2.0**-16 if row["stored"] == "float16" else 2.0**24
        hosts["weight"] = trial.rounded(factor * hosts["weight"], row["stored"])
        return hosts | ({"bias": factor * hosts["bias"]} if "bias" in hosts else {})

    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        return _runs.linear(side, a | {"weight": self._weight(row, side, a)}, frozen=True)

    def inspect(self, row: Values, side: Side, a: Arrays) -> Arrays:
        """As the gamma rule reads a weight."""
        if row["inputs"] * row["outputs"] > _MOST_WIDENED:
            return {}
        return {"size of the widened weight": side.backend.xp.abs(side.backend.widen(self._weight(row, side, a)))}

    def _weight(self, row: Values, side: Side, a: Arrays) -> Array:
        return as_stored(side, a["weight"], row["stored"], row["memory"] == "mapped")
