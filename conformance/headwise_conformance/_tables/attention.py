"""The table of the attention kernels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import numpy as np

import headwise as hw
from headwise._internal.kernels import kernels_for
from headwise.backend import Array, AttentionCall, AttentionSignals, Visibility
from headwise_conformance._case import HALF_PRECISION
from headwise_conformance._layouts import OF_MODELS
from headwise_conformance._subjects import Arrays, Hosts, Run
from headwise_conformance._tables.attention_rounding import rounding_bounds
from headwise_conformance._tables.profiles import OF_ATTENTION, shape_attention
from headwise_conformance._tables.table import Table, Value, Values
from headwise_conformance._trial import Host, Side, Trial, roundoff, wide_dtype

_MAX_HEADS = 128
_MANY_KEYS = 64
_MAX_WEIGHTS = 1 << 17  # past so many scores, `attention_weights` is not asked

# Key/value heads, query heads for each, and the widths of keys and values.
_MODELS = {
    "GPT-2": (12, 1, 64, "same"),
    "SmolLM2-135M": (3, 3, 64, "same"),
    "Qwen2.5-7B": (4, 7, 128, "same"),
    "Falcon-7B": (1, 71, 64, "same"),
    "Qwen2.5-14B": (8, 5, 128, "same"),
    "Phi-3": (32, 1, 96, "same"),
    "Gemma-2-9B": (8, 2, 256, "same"),
    "Llama-8B": (8, 4, 128, "same"),
    "Llama-70B": (8, 8, 128, "same"),
    "DeepSeek-V3": (128, 1, 192, 128),
    "DeepSeek-V3, decoding in latent space": (1, 128, 576, 512),
}
_FEATURES: tuple[Values, ...] = (
    {},
    {"causal": "no"},
    {"window": 24},
    {"pads": "left"},
    {"pads": "holes", "causal": "no"},
    {"mask": "each"},
    {"mask": "documents", "causal": "no"},
    {"bias": "each"},
    {"bias": "shared", "causal": "no"},
)
OFF: Values = {"causal": "yes", "window": 0, "pads": "none", "mask": "none", "bias": "none"}


class Attention(Table):
    """There are `kv_heads * group` query heads. Usual scores have the same spread at every width and scale.

    `keys` "plus_20" is a prefix of 20 cached tokens. The mask "top_left" is the triangle of torch's `is_causal`. The
    bias "hiding" is -inf on whole tiles.
    """

    name = "attention"
    kernels = ("attention", *(f"attention_{each}" for each in ("weights", "backward", "value_backward", "relevance")))
    dimensions: Mapping[str, Sequence[Value]] = {
        "batch": (1, 2, 3, 17),
        "kv_heads": (1, 2, 3, 8, 32, 128),
        "group": (1, 2, 3, 4, 7, 8, 16, 128),
        "queries": (5, 1, 2, 16, 33, 64, 129, 256, 1025, 4097),
        "keys": ("same", 7, 63, 128, 513, 1024, 4097, 8200, 32769, "plus_1", "plus_20", "plus_64", "plus_300"),
        "width": (4, 16, 32, 40, 64, 72, 80, 96, 112, 128, 192, 256, 576),
        "value_width": ("same", 3, 64, 128, 512),
        "causal": ("yes", "no"),
        "window": (0, 24, 3, 100, 128, 1024, 4096),
        "pads": ("none", "left", "right", "holes"),
        "mask": ("none", "each", "shared", "keys", "documents", "top_left"),
        "bias": ("none", "each", "shared", "keys", "frozen", "hiding", "alibi", "large"),
        "scale": ("usual", 1.0, 0.0625, 0.135),
        "layout": OF_MODELS,
    }
    extras = {"values": ("own", "keys")}
    profiles: Sequence[str] = (*OF_ATTENTION, "last_token", "nan")
    sizes: Sequence[str] = ("batch", "kv_heads", "group", "queries", "keys", "width", "value_width", "window")
    reals: Sequence[str] = ("scale",)
    options: Sequence[str] = ("causal", "window", "pads", "mask", "bias", "scale", "layout")
    flexible: Sequence[str] = ("queries", "keys", "value_width")
    typical: Sequence[str] = (
        "group.2+queries.128+keys.276+width.64",
        "kv_heads.2+queries.161+width.128",
        "batch.2+group.3+queries.1+keys.601+width.128",
        "batch.3+kv_heads.3+group.7+queries.5+keys.70+width.96",
    )
    edges: Sequence[str] = (
        *(f"queries.{count}+keys.150+width.64+scale.-0.125" for count in (1, 70)),
        *(f"batch.2+group.3+queries.1+width.{width}{each}" for width in (1, 64) for each in ("", "+bias.each")),
        *(f"queries.{count}+keys.150+width.64+window.{size}" for count in (1, 70, 150) for size in (1, 149, 150, 4096)),
        *(f"group.2+queries.{count}+keys.150+width.64+causal.no+mask.top_left" for count in (1, 70, 200)),
        *(f"queries.{count}+keys.{keys}+width.64" for count, keys in ((128, 148), (256, 1100), (513, 533), (200, 70))),
    )
    of_models: Sequence[str] = (
        *(
            f"kv_heads.{min(kv_heads, 2)}+group.{group}+width.{width}+value_width.{value_width}+{phase}"
            for kv_heads, group, width, value_width in _MODELS.values()
            if group <= 8
            for phase in ("batch.2+queries.1+keys.300", "queries.129")
        ),
        *(f"kv_heads.2+group.2+queries.{count}+keys.1100+width.64+window.512" for count in (1, 4)),
        "batch.2+queries.128+width.64+pads.left",
        "batch.260+queries.16+width.32+causal.no+pads.holes+mask.each",  # shifted windows run as a batch
    )
    large: Sequence[str] = ("queries.513+width.64",)
    fast_paths: Sequence[Values] = [
        {"width": width, "queries": queries, "keys": keys}
        for width in (64, 128)
        for queries, keys in ((1, 300), (64, "same"), (129, "plus_20"))
    ]
    corners: Sequence[Values] = [{"batch": 2, "queries": 1, "keys": 4097, "width": width} for width in (64, 128)]
    has_plain_rule = True

    def cost(self, row: Values) -> float:
        queries, keys, widths = row["queries"], key_count(row), row["width"] + _value_width(row)
        scores = queries * keys * (2.5e-4 + 2e-7 * widths) * (1 if row["bias"] == "none" else 1.5)
        each_head = scores + widths * (1e-4 * queries + 3e-5 * keys) + 1.5e-3 * queries
        return float(6 + row["batch"] * row["kv_heads"] * (row["group"] * each_head + 6e-5 * widths * keys))

    def is_valid(self, row: Values) -> bool:
        fits = row["values"] == "own" or _value_width(row) <= row["width"]
        return bool(fits and (row["causal"] == "yes" or not row["window"]))

    def allows(self, row: Values) -> bool:
        matters = row["kv_heads"] * row["group"] <= _MAX_HEADS and key_count(row) > max(row["window"], 1)
        return bool(matters and self.is_valid(row))

    def is_step(self, row: Values) -> bool:
        return bool(row["queries"] == 1)

    def required(self) -> Iterator[Values]:
        """A fast path asks for a width, a phase, and that all options but its own are off."""
        prompts, pasts = cycle((64, 129, 65, 128, 33)), cycle((128, 257, 63, 300))
        prefixes = cycle(((128, 148), (70, 199), (64, 320), (4, 259), (200, 277), (65, 129), (96, 97)))
        for width in (32, 64, 80, 96, 128, 256):
            for feature in _FEATURES:
                alone = OFF | feature | {"width": width, "value_width": "same"}
                yield alone | {"queries": next(prompts), "keys": "same"}
                yield alone | {"queries": 1, "keys": next(pasts)}
                yield alone | dict(zip(("queries", "keys"), next(prefixes), strict=True))
                if width == 64:
                    yield alone | {"queries": 1, "keys": 2049, "group": 2}
                    yield alone | {"queries": 513, "keys": "same"}
                if width == 128:
                    yield alone | {"queries": 16, "keys": 130, "batch": 2, "kv_heads": 2, "group": 2}
                    yield alone | {"queries": 256, "keys": "same"}
        for kv_heads, group, width, value_width in _MODELS.values():
            model = OFF | {"kv_heads": kv_heads, "group": group, "width": width, "value_width": value_width}
            yield model | {"queries": 9, "keys": "same", "layout": "split"}
            yield model | {"queries": 1, "keys": 17, "layout": "cached", "values": "keys" if width == 576 else "own"}
        for queries in (1, 33):  # across to a padded memory, as long as Whisper's
            yield OFF | {"queries": queries, "keys": 1500, "width": 64, "causal": "no", "pads": "holes"}
        yield OFF | {"queries": 2049, "keys": "same", "width": 64, "value_width": "same"}
        yield OFF | {"queries": 1025, "keys": "same", "window": 512, "pads": "left", "group": 2}
        yield OFF | {"queries": 1025, "keys": "same", "causal": "no", "mask": "documents", "bias": "shared"}
        yield OFF | {"queries": 1, "keys": 8200, "width": 128, "value_width": "same"}
        yield OFF | {"queries": 1, "keys": 131073, "group": 2}

    def rules(self, row: Values, dtype: str) -> Sequence[str]:
        return ("cplrp", "attnlrp") if dtype in HALF_PRECISION else ("cplrp",)  # a float32 signal then meets 16 bits

    def rounding(self, row: Values, hosts: Hosts, signals: Hosts, pass_name: str, dtype: str) -> Hosts:
        """Usual scores are small, so there only the rounding to 16 bits counts."""
        if (
            row["profile"] == "usual"
            and row["bias"] not in ("alibi", "large")
            and (dtype not in HALF_PRECISION or pass_name != "backward")
        ):
            return {}
        of_scores = roundoff(wide_dtype(dtype)) * (8 if pass_name == "relevance" else 1)  # it divides by the output
        grad = None if pass_name == "forward" else signals["output"]
        bounds = rounding_bounds(self.call(row, hosts), grad, of_scores, roundoff(dtype))
        return {n: x * abs(hosts[n]) for n, x in bounds.items() if n in hosts} if pass_name == "relevance" else bounds

    def draw(self, row: Values, trial: Trial) -> Hosts:
        batch, heads, queries, keys = row["batch"], row["kv_heads"] * row["group"], row["queries"], key_count(row)
        width, shapes = row["width"], {"each": (batch, heads, queries, keys), "keys": (batch, 1, 1, keys)}
        hosts = {
            "q": trial.many(batch, heads, queries, width, scale=1.5 * width**-0.5 / abs(_scale(row))),
            "k": trial.many(batch, row["kv_heads"], keys, width),
        }
        if keys > _MANY_KEYS:  # the keys at the edges get weight enough for the last query to miss one
            last = hosts["q"][:, :: row["group"], -1:]
            edges = sorted(
                {max(edge, 0) for edge in (0, keys - 1, keys - (row["window"] or 1), keys - row["window"] - 1)}
            )
            pull = 0.45 * np.log(keys) * last / np.linalg.norm(last, axis=-1, keepdims=True)
            hosts["k"][:, :, edges] = trial.rounded(hosts["k"][:, :, edges] / 2 + pull)
        if row["values"] == "own":
            hosts["v"] = trial.many(batch, row["kv_heads"], keys, _value_width(row))
        if row["profile"] in OF_ATTENTION:
            shape_attention(row["profile"], hosts, _scale(row), trial)
        query, key = np.arange(keys - queries, keys)[:, None], np.arange(keys)
        if row["bias"] == "alibi":
            hosts["bias"] = trial.rounded(-(0.5 ** (1 + np.arange(heads) % 8))[None, :, None, None] * abs(query - key))
        elif row["bias"] != "none":
            shape = {"keys": (1, heads, 1, keys), "each": shapes["each"]}.get(row["bias"], (1, heads, queries, keys))
            hosts["bias"] = trial.many(*shape, scale=64 if row["bias"] == "large" else 1)
        if row["bias"] == "hiding":
            hosts["bias"][..., (query >= 3 * keys // 5) != (key >= 3 * keys // 5)] = -np.inf
        if row["mask"] == "top_left":
            hosts["mask"] = np.tri(queries, keys, dtype=bool)[None, None]
        elif row["mask"] == "documents":  # whole tiles are hidden, and whole tiles visible
            starts = trial.rng.integers(1, max(keys - 1, 2), (batch, 1, 1, 1))
            hosts["mask"] = (query >= starts) == (key >= starts)
        elif row["mask"] != "none":
            hosts["mask"] = trial.rng.random(shapes.get(row["mask"], (1, 1, queries, keys))) < 0.7
        return hosts | ({} if row["pads"] == "none" else _pads(row, trial))

    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        call, want_bias = self.call(row, a), self.wants_bias(row)
        backend = kernels_for(side.backend, call)
        out, saved = backend.attention(call, True)

        def named(signals: AttentionSignals) -> Arrays:
            asked = ("q", "k", "v", "sinks", *(("bias", "relative_bias") if want_bias else ()))
            return {name: getattr(signals, name) for name in asked if getattr(call, name) is not None}

        def backward(grads: Arrays, call: AttentionCall = call) -> Arrays:
            return named(backend.attention_backward(grads["output"], call, out, saved, want_bias))

        def relevance(signals: Arrays, config: hw.LRPConfig) -> Arrays:
            if config.attention == "cplrp":  # it has no kernel of its own
                return {}
            return named(backend.attention_relevance(signals["output"], call, out, saved, config.epsilon, want_bias))

        def modified(grads: Arrays, config: hw.LRPConfig) -> Arrays:
            if config.attention == "cplrp":
                return {"v": backend.attention_value_backward(grads["output"], call, out, saved)}
            return backward(grads, replace(call, modified=call.softcap is not None))

        return Run({"output": out}, backward, *(() if side.is_function else (relevance, modified)))

    def infer(self, row: Values, side: Side, a: Arrays) -> Arrays:
        call = self.call(row, a)
        return {"output": kernels_for(side.backend, call).attention(call, False)[0]}

    def inspect(self, row: Values, side: Side, a: Arrays) -> Arrays:
        call, few = self.call(row, a), np.prod(a["q"].shape[:3]) * key_count(row) <= _MAX_WEIGHTS
        return (
            {"weights": kernels_for(side.backend, call).attention_weights(call)} if few and not side.is_function else {}
        )

    def wants_bias(self, row: Values) -> bool:
        return row["bias"] not in ("none", "frozen", "alibi")

    def call(self, row: Values, a: Arrays) -> AttentionCall:
        window = None if row["pads"] == "right" else row["window"] or None  # there, `first_key` alone has it
        seen = Visibility(row["causal"] == "yes", window, a.get("mask"), a.get("key_mask"), a.get("first_key"))
        v = a["v"] if row["values"] == "own" else a["k"][..., : _value_width(row)]
        return AttentionCall(a["q"], a["k"], v, _scale(row), seen, a.get("bias"))

    def row_of(self, call: AttentionCall) -> Values:
        """The row with this call's shapes and options, and the kind of mask, pads and bias that it has."""
        seen, (batch, heads, queries, width), (kv_heads, keys) = call.visibility, call.q.shape, call.k.shape[1:3]

        def kind(array: Array | None) -> str:
            if array is None:
                return "none"
            return "keys" if array.shape[2] < queries else "each" if array.shape[0] > 1 else "shared"

        return {
            "batch": batch,
            "kv_heads": kv_heads,
            "group": heads // kv_heads,
            "queries": queries,
            "keys": "same" if keys == queries else keys,
            "width": width,
            "value_width": "same" if call.v.shape[3] == width else call.v.shape[3],
            "causal": "yes" if seen.causal else "no",
            "window": seen.window or 0,
            "pads": "none" if seen.key_mask is None else "holes" if seen.first_key is None else "left",
            "mask": kind(seen.mask),
            "bias": kind(call.bias),
            "scale": "usual" if math.isclose(call.scale, width**-0.5) else float(call.scale),
            "values": "keys" if np.may_share_memory(call.k[0, 0, 0], call.v[0, 0, 0]) else "own",
        }


def key_count(row: Values) -> int:
    if isinstance(keys := row["keys"], int):
        return keys
    return int(row["queries"] + int(keys.partition("_")[2] or 0))


def _value_width(row: Values) -> int:
    return int(row["width"] if row["value_width"] == "same" else row["value_width"])


def _scale(row: Values) -> float:
    return float(row["width"] ** -0.5 if row["scale"] == "usual" else row["scale"])


def _pads(row: Values, trial: Trial) -> dict[str, Host]:
    """As the modules give them, but holes come with no `first_key`."""
    batch, queries, keys = row["batch"], row["queries"], key_count(row)
    if row["pads"] == "holes":
        return {"key_mask": trial.rng.random((batch, keys)) < 0.7}
    count = trial.rng.integers(1, max(keys * 3 // 4, 1) + 1, (batch, 1))
    real = np.arange(keys) >= count if row["pads"] == "left" else np.arange(keys) < keys - count
    own = np.clip(np.arange(keys - queries, keys), 0, None)
    seeing = real[:, own] | (own == keys - 1)
    start = np.maximum(own - row["window"] + 1, 0) if row["window"] else own // 4
    return {"key_mask": real, "first_key": np.where(seeing, start, keys).astype(np.int64)}
