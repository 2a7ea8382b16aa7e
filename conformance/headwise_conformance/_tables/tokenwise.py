"""The tables of the kernels that work on one token at a time. A `batch` or `heads` of 0 leaves out that axis."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from headwise_conformance._case import HALF_PRECISION
from headwise_conformance._layouts import OF_MODELS
from headwise_conformance._oracle.pointwise import ACTIVATIONS
from headwise_conformance._subjects import Arrays, Hosts, Run
from headwise_conformance._tables.profiles import with_outliers
from headwise_conformance._tables.table import Table, Values
from headwise_conformance._trial import Side, Trial, roundoff, wide_dtype

BATCHES = (1, 0, 2, 3, 17)
TOKENS = (2, 1, 7, 16, 64, 129, 512, 1025, 4097, 65537)
# From GPT-2 and SmolLM2 to Llama-70B (8,192 and 28,672) and DeepSeek-V3 (7,168 and 18,432), and some off every tile.
MODEL_WIDTHS = (8, 3, 64, 65, 96, 128, 576, 768, 1025, 2880, 4096, 7168, 8192)
MLP_WIDTHS = (14336, 18432, 28672)


def leading_shape(row: Values) -> tuple[int, ...]:
    return tuple(size for size in (row["batch"], row.get("heads"), row["tokens"]) if size)


def token_count(row: Values) -> int:
    return int((row["batch"] or 1) * (row.get("heads") or 1) * row["tokens"])


class Norm(Table):
    """Usual inputs are about as small as `eps`, so that it counts. The squares of "large" ones overflow float16."""

    name = "norm"
    kernels = ("norm", "norm_backward", "norm_weight_backward", "norm_modified_backward")
    dimensions = {
        "batch": BATCHES,
        "heads": (0, 3, 64),
        "tokens": TOKENS,
        "width": (*MODEL_WIDTHS, 256, 1536, 16384),
        "kind": ("rms", "layer"),
        "bias": ("no", "yes"),
        "eps": (0.1, 1e-3, 1e-5, 1e-6),
        "weight": ("same", "float32"),
        "layout": ("packed", "split", "fused", "transposed"),
    }
    profiles = ("outliers", "large", "off_center", "zeros", "last_token", "nan")
    sizes = ("batch", "heads", "tokens", "width")
    reals = ("eps",)
    options = ("kind", "bias", "eps", "weight", "layout")
    typical = (
        "tokens.67+width.768+kind.layer+bias.yes",
        "tokens.67+width.768+eps.1e-06",
        "tokens.1+width.4096",
    )
    of_models = tuple(f"tokens.1+width.4096+kind.{kind}+profile.outliers" for kind in ("rms", "layer"))
    depth = 520
    fast_paths = [{"width": 4096, "tokens": 1}, {"width": 4096, "tokens": 16}, {"width": 128, "tokens": 64}]
    corners = [{"width": 4096, "tokens": 129}]
    large = ("tokens.512+width.2048",)

    def cost(self, row: Values) -> float:
        return float(2 + token_count(row) * (2.5e-4 + 1.7e-4 * row["width"]))

    def is_valid(self, row: Values) -> bool:
        return bool(row["eps"] > 0 and row["width"] > 2)  # two centred numbers have no gradient to compare

    def required(self) -> Iterator[Values]:
        for width in (576, 4096, 8192):
            for kind, bias in (("rms", "no"), ("layer", "yes")):
                for tokens in (1, 2**19 // width):
                    plain = {"batch": 1, "heads": 0, "layout": "packed", "weight": "same"}
                    yield plain | {"width": width, "tokens": tokens, "kind": kind, "bias": bias}

    def min_tolerance(self, row: Values, hosts: Hosts, dtype: str) -> float:
        """A mean of 1,000 deviations is known to about a ten-thousandth of one, times the error of its sum."""
        return float(500 * (16 + row["width"] ** 0.5) * roundoff(wide_dtype(dtype)) * (row["profile"] == "off_center"))

    def wide(self, row: Values) -> Sequence[str]:
        return ("inverse_std", "weight") if row["weight"] == "float32" else ("inverse_std",)

    def draw(self, row: Values, trial: Trial) -> Hosts:
        width = row["width"]
        hard = {"large": (200, 2), "off_center": (1, 30 if trial.dtype in HALF_PRECISION else 1000), "outliers": (1, 0)}
        spread, mean = hard.get(row["profile"], (max(3 * row["eps"] ** 0.5, 3e-3), 0.5))
        x = mean + trial.many(*leading_shape(row), width)
        x[..., :2] = mean + np.array([-1, 1]) * (1 + abs(x[..., :2] - mean))  # no short row is nearly constant
        hosts = {"x": trial.rounded(spread * x), "weight": trial.uniform(width, low=0.5, high=1.5)}
        if row["profile"] == "outliers":
            hosts["x"] = with_outliers(trial, hosts["x"])
            hosts["weight"][1::7] = trial.rounded(np.resize([-2, 0, 23, 5e-5], hosts["weight"][1::7].shape))
        elif row["profile"] == "zeros":  # as pads may be
            hosts["x"].reshape(-1, width)[::3] = 0
        return hosts | ({"bias": trial.many(width)} if row["bias"] == "yes" else {})

    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        backend, x, weight, center = side.backend, a["x"], a["weight"], row["kind"] == "layer"
        output, inverse_std = backend.norm(x, weight, a.get("bias"), row["eps"], center)

        def backward(grads: Arrays) -> Arrays:
            return {
                "x": backend.norm_backward(grads["output"], x, weight, inverse_std, center),
                "weight": backend.norm_weight_backward(grads["output"], x, inverse_std, center),
            }

        def modified(grads: Arrays, _: object) -> Arrays:
            return {"x": backend.norm_modified_backward(grads["output"], weight, inverse_std, center)}

        return Run({"output": output, "inverse_std": inverse_std}, backward, modified_gradient=modified)


class Rope(Table):
    """Usual angles are random. With the profile "positions" they are a model's, so most are tiny."""

    name = "rope"
    kernels = ("rope", "rope_backward")
    dimensions = {
        "batch": (1, 2, 3, 17),
        "heads": (2, 0, 1, 9, 32, 64, 128),
        "tokens": (*TOKENS[:-1], 8193, 32769),
        "width": (8, 32, 64, 80, 96, 128, 130, 192, 256, 512),
        "rotary_dim": ("all", "half", "quarter"),
        "pairs": ("half", "interleaved"),
        "angles": ("shared", "per_sample"),
        "gain": (1.0, 1.35),  # YaRN's, which makes it more than a rotation
        "layout": OF_MODELS,
    }
    profiles = ("outliers", "positions", "last_token", "nan")
    depth = 260
    sizes = ("batch", "heads", "tokens", "width", "rotary_dim")
    options = ("rotary_dim", "pairs", "angles", "gain", "layout")
    flexible = ("batch", "heads")
    typical = (
        "heads.9+tokens.129+width.64",
        "heads.32+tokens.1+width.128",
    )
    fast_paths = [{"width": width, "tokens": count} for width in (64, 128) for count in (1, 64)]
    corners = [{"batch": 2, "tokens": 513, "width": width} for width in (64, 128)]
    of_models = tuple(
        f"batch.3+heads.9+tokens.{tokens}+width.{width}+angles.per_sample" for tokens in (1, 65) for width in (64, 128)
    )
    large = ("heads.16+tokens.512+width.128",)
    has_plain_rule = True

    def cost(self, row: Values) -> float:
        return float(2 + token_count(row) * (5e-4 + 1.3e-4 * row["width"]))

    def is_valid(self, row: Values) -> bool:
        return bool(0 < 2 * self._pairs(row) <= row["width"] and (row["angles"] == "shared" or row["batch"] > 1))

    def required(self) -> Iterator[Values]:
        for width in (64, 128):
            for pairs in self.dimensions["pairs"]:
                for tokens in (1, 200):
                    yield {
                        "width": width,
                        "pairs": pairs,
                        "tokens": tokens,
                        "heads": 4,
                        "batch": 1,
                        "rotary_dim": "all",
                    }
                yield {"width": width, "pairs": pairs, "tokens": 200, "batch": 2, "angles": "per_sample"}

    def wide(self, row: Values) -> Sequence[str]:
        return "cos", "sin"

    def draw(self, row: Values, trial: Trial) -> Hosts:
        samples = () if row["angles"] == "shared" else (row["batch"], 1)[: 2 if row["heads"] else 1]
        angles = np.float32(2 * np.pi) * trial.rng.random((*samples, row["tokens"], self._pairs(row)), np.float32)
        if row["profile"] == "positions":
            starts = 7 * np.arange(np.prod(samples, dtype=int)).reshape(*samples, 1) + (row["tokens"] == 1)
            angles = (starts + np.arange(row["tokens"]))[..., None] * 5e5 ** np.linspace(0, -1, self._pairs(row))
        x = trial.many(*leading_shape(row), row["width"])
        tables = {f.__name__: trial.rounded(row["gain"] * f(angles), trial.wide) for f in (np.cos, np.sin)}
        return {"x": with_outliers(trial, x, 20, 1200) if row["profile"] == "outliers" else x} | tables

    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        rotation = a["cos"], a["sin"], row["pairs"] == "interleaved"

        def backward(grads: Arrays, _: object = None) -> Arrays:
            return {"x": side.backend.rope_backward(grads["output"], *rotation)}

        return Run({"output": side.backend.rope(a["x"], *rotation)}, backward, modified_gradient=backward)

    def _pairs(self, row: Values) -> int:
        share = {"all": 2, "half": 4, "quarter": 8}.get(row["rotary_dim"])
        return int(row["width"] // share if share else row["rotary_dim"] // 2)


class Activation(Table):
    """With the profile "large", every fourth input is far out on the tails. With "negative", most are below -10."""

    name = "activation"
    kernels = ("activation", "activation_backward", "gated_activation", "gated_activation_backward")
    dimensions = {
        "batch": BATCHES,
        "tokens": TOKENS,
        "width": (8, 65, 128, 1025, 1536, 2048, 3072, 4864, 8192, *MLP_WIDTHS),
        "kind": tuple(ACTIVATIONS),
        "gated": ("no", "yes"),
        "layout": ("packed", "fused", "transposed"),
    }
    profiles = ("large", "negative", "zeros", "last_token", "nan")
    sizes = ("batch", "tokens", "width")
    options = ("kind", "gated", "layout")
    typical = (
        "tokens.33+width.3072+gated.yes",
        "tokens.33+width.3072+kind.gelu_tanh",
        "tokens.1+width.14336+gated.yes",
    )
    fast_paths = [{"width": 14336, "tokens": 1}, {"width": 1536, "tokens": 16}]
    corners = [{"width": width, "tokens": 7, "gated": gated} for gated in ("yes", "no") for width in (14336, 28672)]
    large = ("tokens.128+width.8192+gated.yes",)

    def cost(self, row: Values) -> float:
        each = (1.2e-3 if row["kind"] == "gelu" else 1.4e-4) * (2 if row["gated"] == "yes" else 1)
        return float(3 + each * token_count(row) * row["width"])

    def required(self) -> Iterator[Values]:
        for kind in ACTIVATIONS:
            for gated in self.dimensions["gated"]:
                for tokens, width in ((1, 14336), (17, 4096)):
                    yield {"kind": kind, "gated": gated, "tokens": tokens, "width": width, "layout": "packed"}
        yield {"kind": "silu", "gated": "yes", "tokens": 129, "width": 8192, "layout": "packed"}

    def draw(self, row: Values, trial: Trial) -> Hosts:
        x = trial.many(*leading_shape(row), row["width"], scale=1.5)
        if row["profile"] == "large":
            x[..., 3::4] *= np.resize([8, 32, 128], x[..., 3::4].shape[-1])
        elif row["profile"] == "negative":
            x = trial.rounded(8 * x - 20 * (np.arange(row["width"]) > 0))
        elif row["profile"] == "zeros":
            x[..., ::3], x[..., 1::6] = 0, trial.rounded(x[..., 1::6] / 4096)
        return {"x": x} | (
            {"up": trial.many(*x.shape, scale=16 if row["profile"] == "large" else 1)} if row["gated"] == "yes" else {}
        )

    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        backend, x, kind = side.backend, a["x"], row["kind"]

        def backward(modified: bool, grads: Arrays, _: object = None) -> Arrays:
            if "up" not in a:
                return {"x": backend.activation_backward(grads["output"], x, kind, modified)}
            d_gate, d_up = backend.gated_activation_backward(grads["output"], x, a["up"], kind, modified)
            return {"x": d_gate, "up": d_up}

        output = backend.gated_activation(x, a["up"], kind) if "up" in a else backend.activation(x, kind)
        return Run({"output": output}, partial(backward, False), modified_gradient=partial(backward, True))


class ArrayMethods(Table):
    """What a cache and the relevance rules ask of a backend. `tokens` rows are written after `start` others."""

    name = "arrays"
    has_gradients = False
    kernels = ("write_rows", "sum_to", "stabilize", "erf")
    dimensions = {
        "batch": (1, 3),
        "heads": (2, 8, 128),
        "tokens": (2, 1, 65, 513, 4097),
        "start": (1, 0, 63, 256, 4095, 32768),
        "width": (8, 64, 128, 576),
        "epsilon": (1e-8, 0.5, 1e-2),
        "layout": ("packed", "split", "cached"),
    }
    profiles = ("outliers", "zeros")
    sizes = ("batch", "heads", "tokens", "start", "width")
    options = ("epsilon", "layout")
    typical = ("heads.8+tokens.7+start.253+width.64",)

    def cost(self, row: Values) -> float:
        return float(1 + (4e-4 * row["tokens"] + 8e-5 * row["start"]) * row["batch"] * row["heads"] * row["width"])

    def wide(self, row: Values) -> Sequence[str]:
        return "1 / stabilize", "erf"

    def draw(self, row: Values, trial: Trial) -> Hosts:
        lengths = {"x": row["tokens"], "buffer": row["start"] + row["tokens"] + 1}
        hosts = {name: trial.many(row["batch"], row["heads"], count, row["width"]) for name, count in lengths.items()}
        hosts["x"] = trial.rounded(hosts["x"] + np.copysign(0.25, hosts["x"]))  # or one reciprocal would hide the rest
        hosts["x"][..., ::3] *= row["profile"] != "zeros"
        return hosts | ({"x": with_outliers(trial, hosts["x"], 10, 1200)} if row["profile"] == "outliers" else {})

    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        backend, x, buffer_rows = side.backend, a["x"], a["buffer"].shape[2]
        outputs = {
            "write_rows": backend.write_rows(backend.copy(a["buffer"]), row["start"], x),
            "sum_to": backend.sum_to(x, (x.shape[1], 1, x.shape[3])),
            "1 / stabilize": 1 / backend.stabilize(x, row["epsilon"]),
            "erf": backend.erf(backend.widen(x)),
            "take": backend.xp.take(a["buffer"], buffer_rows - 1 - backend.arange(0, buffer_rows), axis=2),
        }
        return Run(outputs, lambda _: {})
