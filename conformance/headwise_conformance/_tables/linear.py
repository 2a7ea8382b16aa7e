"""The tables of linear layers: with an ordinary weight, and with one that stays in its checkpoint's 16 bits."""

from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from headwise.backend import Array, NarrowWeight
from headwise_conformance._subjects import Arrays, Hosts, Run
from headwise_conformance._tables.profiles import with_outliers
from headwise_conformance._tables.table import Table, Values
from headwise_conformance._tables.tokenwise import BATCHES, MLP_WIDTHS, MODEL_WIDTHS, TOKENS, leading_shape, token_count
from headwise_conformance._trial import Side, Trial, roundoff, wide_dtype

_MAX_WIDENED = 1 << 20
_SIDES = (("inputs", "outputs"), ("outputs", "inputs"))


class Linear(Table):
    """With the profile "sparse", 98% of the inputs are zero, as after a ReLU. With "positive", no terms cancel."""

    name = "linear"
    kernels: Sequence[str] = ("linear", "linear_backward", "linear_weight_backward")
    dimensions = {
        "batch": BATCHES,
        "tokens": TOKENS,
        "inputs": (*MODEL_WIDTHS, *MLP_WIDTHS),
        "outputs": (8, 1, 64, 65, 576, 1025, 4096, 7168, 28672, 50257, 129280),
        "bias": ("no", "yes"),
        "layout": ("packed", "fused", "transposed"),
    }
    extras = {"weight": ("trained", "frozen")}
    profiles: Sequence[str] = ("outliers", "sparse", "positive", "last_token", "nan")
    depth = 600
    edges: Sequence[str] = ("batch.0+tokens.1+inputs.1+outputs.5", "tokens.64+inputs.64+outputs.64+bias.yes")
    sizes = ("batch", "tokens", "inputs", "outputs")
    options: tuple[str, ...] = ("bias", "layout")
    typical = (
        "tokens.67+inputs.576+outputs.576+bias.yes",
        "tokens.1+inputs.576+outputs.576",
    )
    fast_paths = [{side: 4096, other: 64, "tokens": count} for side, other in _SIDES for count in (1, 64)]
    corners: Sequence[Values] = [{"inputs": 2048, "outputs": 2048, "tokens": count} for count in (4, 1, 129)]
    large: Sequence[str] = ("tokens.2+inputs.1024+outputs.1024", "tokens.1+inputs.1024+outputs.1024")
    has_plain_rule = True

    def cost(self, row: Values) -> float:
        tokens, inputs, outputs = token_count(row), row["inputs"], row["outputs"]
        return float(2 + 5e-5 * (inputs * outputs + tokens * (inputs + outputs)) + 4e-7 * tokens * inputs * outputs)

    def required(self) -> Iterator[Values]:
        for tokens in (1, 16, 513):
            yield {"batch": 1, "tokens": tokens, "inputs": 768, "outputs": 2304, "layout": "packed"}
        yield {"batch": 2, "tokens": 203, "inputs": 576, "outputs": 480, "layout": "packed", "bias": "yes"}
        for tokens, inputs in ((1, 4096), (33, 2048)):
            yield self.row(f"tokens.{tokens}+inputs.{inputs}+outputs.4096+weight.frozen")

    def draw(self, row: Values, trial: Trial) -> Hosts:
        inputs, outputs = row["inputs"], row["outputs"]
        hosts = {
            "x": trial.many(*leading_shape(row), inputs),
            "weight": trial.many(outputs, inputs, scale=inputs**-0.5),
        }
        if row["profile"] == "outliers":
            hosts["x"] = with_outliers(trial, hosts["x"], massive=8000)
            hosts["weight"][1::53] *= 16
            hosts["weight"].flat[5::4099] *= 128
        elif row["profile"] == "sparse":
            hosts["x"] = trial.rounded(30 * np.maximum(hosts["x"] - 2, 0))
            hosts["weight"][2::7] = hosts["x"][..., 1::5, :] = 0
        elif row["profile"] == "positive":
            hosts = {name: abs(x) for name, x in hosts.items()}
        return hosts | ({"bias": trial.many(outputs)} if row["bias"] == "yes" else {})

    def rounding(self, row: Values, hosts: Hosts, signals: Hosts, pass_name: str, dtype: str) -> Hosts:
        """Every addition after a massive term rounds at that term's size."""
        if row["profile"] == "usual" or pass_name != "forward":
            return {}
        terms = abs(hosts["x"]) @ abs(hosts["weight"]).T
        return {"output": row["inputs"] ** 0.5 * roundoff(wide_dtype(dtype)) * terms}

    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        backend = side.backend

        def to_input(grads: Arrays, _: object = None) -> Arrays:
            return {"x": backend.linear_backward(grads["output"], a["weight"])}

        def backward(grads: Arrays) -> Arrays:
            grad, found = grads["output"], to_input(grads)
            found |= {"weight": backend.linear_weight_backward(grad, a["x"])} if row["weight"] == "trained" else {}
            return found | ({"bias": backend.sum_to(grad, a["bias"].shape)} if "bias" in a else {})

        return Run({"output": backend.linear(a["x"], a["weight"], a.get("bias"))}, backward, None, to_input)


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
    kernels = ("linear", "linear_backward")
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
    profiles = ("outliers", "sparse")
    depth = 130
    corners = large = edges = ()
    typical = ("tokens.1+inputs.576+outputs.576+memory.mapped", "tokens.7+inputs.576+outputs.65+stored.float16")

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
        return super().start(row | {"weight": "frozen"}, side, a | {"weight": self._weight(row, side, a)})

    def inspect(self, row: Values, side: Side, a: Arrays) -> Arrays:
        """As the gamma rule reads a weight."""
        if row["inputs"] * row["outputs"] > _MAX_WIDENED:
            return {}
        return {"size of the widened weight": side.backend.xp.abs(side.backend.widen(self._weight(row, side, a)))}

    def _weight(self, row: Values, side: Side, a: Arrays) -> Array:
        return as_stored(side, a["weight"], row["stored"], row["memory"] == "mapped")


class FusedLinear(Table):
    """Several layers on one input. With `activations` "float32", a backend with `mixed_precision` gets a float32 input
    beside 16-bit weights, as in a model."""

    name = "fused_linear"
    kernels = ("fused_linear", "fused_linear_backward")
    dimensions = {
        "layers": (2, 1, 3, 4),
        "batch": (1, 3),
        "tokens": (2, 1, 16, 129),
        "inputs": (8, 65, 576, 4096),
        "outputs": (8, 65, 576, 1536),
        "bias": ("no", "yes"),
        "stored": ("same", "bfloat16"),
        "activations": ("same", "float32"),
        "layout": ("packed", "fused"),
    }
    sizes = ("batch", "tokens", "inputs", "outputs")
    options = ("bias", "stored", "activations", "layout")
    limit, draws_calls = 30.0, False
    profiles = ("outliers", "last_token")
    typical = ("layers.3+tokens.16+inputs.576+outputs.576",)
    of_models = tuple(
        f"layers.{layers}+tokens.{tokens}+inputs.576+outputs.1536+bias.{bias}"
        for layers, bias in ((2, "no"), (3, "yes"))
        for tokens in (1, 129)
    )
    has_plain_rule = True

    def cost(self, row: Values) -> float:
        return float(row["layers"] * Linear().cost(row))

    def wide(self, row: Values) -> Sequence[str]:
        return ("x", *(f"output {i}" for i in range(row["layers"]))) if row["activations"] == "float32" else ()

    def draw(self, row: Values, trial: Trial) -> Hosts:
        hosts = {"x": trial.many(*leading_shape(row), row["inputs"])}
        if row["profile"] == "outliers":
            hosts["x"] = with_outliers(trial, hosts["x"], massive=8000)
        for i in range(row["layers"]):  # the later ones are narrower, as k and v are
            weight = trial.many(max(row["outputs"] // (3 if i else 1), 1), row["inputs"], scale=row["inputs"] ** -0.5)
            hosts[f"weight {i}"] = trial.rounded(weight, None if row["stored"] == "same" else row["stored"])
            hosts |= {f"bias {i}": trial.many(len(weight))} if row["bias"] == "yes" and i != 1 else {}
        return hosts

    def rounding(self, row: Values, hosts: Hosts, signals: Hosts, pass_name: str, dtype: str) -> Hosts:
        alone = ({"x": hosts["x"], "weight": hosts[f"weight {i}"]} for i in range(row["layers"]))
        bounds = (Linear().rounding(row, each, signals, pass_name, dtype) for each in alone)
        return {f"output {i}": bound["output"] for i, bound in enumerate(bounds) if bound}

    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        backend, layers, x = side.backend, range(row["layers"]), a["x"]
        weights = [a[f"weight {i}"] for i in layers]
        given = x if backend.mixed_precision else backend.cast(x, weights[0].dtype)
        if row["stored"] != "same":  # a small matrix is widened at load, so the kinds may differ
            weights[:2] = [as_stored(side, weight, row["stored"]) for weight in weights[:2]]
        outputs = backend.fused_linear(given, weights, [a.get(f"bias {i}") for i in layers])

        def to_input(grads: Arrays, _: object = None) -> Arrays:
            return {"x": backend.fused_linear_backward([grads[f"output {i}"] for i in layers], weights)}

        def backward(grads: Arrays) -> Arrays:
            return to_input({name: backend.cast(grad, weights[0].dtype) for name, grad in grads.items()})

        found = outputs if given is x else [backend.widen(y) for y in outputs]
        return Run({f"output {i}": y for i, y in zip(layers, found, strict=True)}, backward, None, to_input)
