"""The tables of what has no kernel of its own: windows, the short convolution and caches.

These reach a backend through its namespace, and as calls that the kernels' tables lack, such as thousands of windows in
one batch. The layers have a small d_model, so that the projections cost little.
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import headwise as hw
from headwise_conformance._subjects import Arrays, Hosts, Layer, Run
from headwise_conformance._tables.table import Table, Values
from headwise_conformance._trial import Host, Side, Trial

_MODEL = 8


class _OfLayer(Table):
    family = "layer"
    dtypes = ("float32",)
    limit, draws_calls, depth = 40.0, False, 4
    profiles = ("large",)

    @abstractmethod
    def layer(self, row: Values) -> Layer: ...

    def draw(self, row: Values, trial: Trial) -> Hosts:
        layer = self.layer(row)
        hosts = layer.draw(trial)
        hosts["x"] *= 4 if row["profile"] == "large" else 1  # scores grow as its square
        return hosts | ({} if row["pads"] == "none" else {"real": _real(row, layer.shape[:-1], trial)})

    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        return self.layer(row).start(side, a, **({"padding_mask": a["real"]} if "real" in a else {}))

    def min_tolerance(self, row: Values, hosts: Hosts, dtype: str) -> float:
        return 1e-3 if row["profile"] == "large" else 0.0

    def is_step(self, row: Values) -> bool:
        return False


def _real(row: Values, shape: tuple[int, ...], trial: Trial) -> Host:
    if row["pads"] == "holes":
        return np.where(np.arange(shape[-1]) == 0, True, trial.rng.random(shape) < 0.7)
    return np.arange(shape[-1]) >= trial.rng.integers(0, shape[-1] // 2 + 1, (*shape[:-1], 1))


class Windows(_OfLayer):
    """`ShiftedWindowAttention` on `rows` by `tokens`, or with no rows on a sequence."""

    name = "windows"
    dimensions = {
        "batch": (1, 2, 9),
        "rows": (0, 7, 24, 56),
        "tokens": (5, 14, 56, 1025, 4097),
        "window": (2, 7, 12, 16, 256),
        "heads": (1, 3, 12, 48),
        "width": (4, 32, 64),
        "shift": ("none", "masked", "wrapped"),
        "filler": ("hidden", "seen"),
        "bias": ("no", "yes"),
        "pads": ("none", "holes"),
    }
    sizes = ("batch", "rows", "tokens", "window", "heads", "width")
    options = ("shift", "filler", "bias", "pads")
    flexible = ("rows", "tokens")
    typical = ("batch.9+rows.14+tokens.14+window.7+width.32+shift.masked+bias.yes",)

    def cost(self, row: Values) -> float:
        window, sides = row["window"], [side for side in (row["rows"], row["tokens"]) if side]
        tokens = row["batch"] * np.prod([side + -side % window for side in sides], dtype=float)
        return float(10 + tokens * (4e-3 + row["heads"] * (3e-4 * window ** len(sides) + 7e-4 * row["width"])))

    def is_valid(self, row: Values) -> bool:
        return bool(row["window"] > 1 and row["tokens"] > 1)

    def required(self) -> Iterator[Values]:
        swin = {"batch": 1, "width": 32, "window": 7, "shift": "masked", "bias": "yes", "pads": "none"}
        yield swin | {"rows": 56, "tokens": 56, "heads": 3}
        yield swin | {"rows": 14, "tokens": 14, "heads": 12}

    def layer(self, row: Values) -> Layer:
        window, grid = row["window"], (row["rows"], row["tokens"]) if row["rows"] else (row["tokens"],)
        build = partial(
            hw.ShiftedWindowAttention,
            _MODEL,
            row["heads"],
            (window, window) if row["rows"] else window,
            0 if row["shift"] == "none" else window // 2,
            head_dim=row["width"],
            mask_wrapped=row["shift"] == "masked",
            pad=True,
            mask_filler=row["filler"] == "hidden",
            relative_position_bias=row["bias"] == "yes",
            bias=False,
        )
        return Layer(self.name, build, (row["batch"], *grid, _MODEL))


class Convolution(_OfLayer):
    """`GatedDeltaNet`, whose values pass through a convolution over `heads * width` channels."""

    name = "convolution"
    dimensions = {
        "batch": (1, 3),
        "tokens": (5, 1, 2, 65, 257),
        "heads": (1, 4, 32),
        "width": (4, 65, 128, 8192),
        "size": (4, 2, 7),
        "decay": ("sigmoid", "softplus"),
        "pads": ("none", "left", "holes"),
    }
    sizes = ("batch", "tokens", "heads", "width", "size")
    options = ("decay", "pads")
    typical = ("width.8192",)

    def cost(self, row: Values) -> float:
        channels = row["heads"] * (row["width"] + 8)
        return float(12 + 4e-3 * channels + row["tokens"] * (0.5 + 1e-3 * row["batch"] * channels))

    def is_valid(self, row: Values) -> bool:
        return bool(row["size"] > 1)

    def required(self) -> Iterator[Values]:
        yield {"batch": 1, "tokens": 16, "heads": 32, "width": 128, "size": 4, "decay": "softplus"}  # Qwen3-Next's

    def layer(self, row: Values) -> Layer:
        options = {"num_heads": row["heads"], "conv_size": row["size"], "decay": row["decay"]}
        build = partial(hw.GatedDeltaNet, _MODEL, 4, row["width"], **options)
        return Layer(self.name, build, (row["batch"], row["tokens"], _MODEL))


class Cache(_OfLayer):
    """A prompt, a step, a choice of rows as in beam search, another step, and `chunk` more tokens.

    A "latent" layer has DeepSeek's proportions: its cache holds four times `width`, and half a `width` for RoPE.
    """

    name = "cache"
    has_gradients = False
    dimensions = {
        "kind": ("multi_head", "latent"),
        "batch": (1, 2, 9),
        "tokens": (3, 1, 63, 255, 1025),
        "chunk": (2, 70),
        "kv_heads": (1, 8, 32),
        "group": (2, 1, 8),
        "width": (4, 64, 96, 128),
        "window": (0, 3, 128),
        "pads": ("none", "left", "holes"),
    }
    sizes = ("batch", "tokens", "chunk", "kv_heads", "group", "width", "window")
    options = ("window", "pads")
    flexible = ("tokens",)
    typical = ("tokens.63+width.64",)

    def cost(self, row: Values) -> float:
        heads, tokens, width = row["kv_heads"] * row["group"], row["tokens"] + row["chunk"] + 2, row["width"]
        weights = heads * width * (8 * width if row["kind"] == "latent" else 0) + 4 * _MODEL * heads * width
        return float(8 + 1e-4 * weights + row["batch"] * heads * tokens * (5e-5 * tokens + 2e-4 * width))

    def is_valid(self, row: Values) -> bool:
        return bool(row["width"] % 4 == 0 and not (row["window"] and row["kind"] == "latent"))

    def allows(self, row: Values) -> bool:
        return row["kv_heads"] * row["group"] <= 128 and row["window"] < row["tokens"] + 2 and self.is_valid(row)

    def required(self) -> Iterator[Values]:
        yield self.row("kind.latent+batch.2+kv_heads.32+width.64+pads.left")

    def layer(self, row: Values) -> Layer:
        heads, width = row["kv_heads"] * row["group"], row["width"]
        build: Any = partial(
            hw.MultiHeadAttention, _MODEL, heads, num_kv_heads=row["kv_heads"], window=row["window"] or None
        )
        if row["kind"] == "latent":
            build = partial(hw.MLA, _MODEL, 4 * width, heads, rope_dim=width // 2, out_proj=True)
        shape = row["batch"], row["tokens"] + 2 + row["chunk"], _MODEL
        return Layer(self.name, partial(build, head_dim=width, causal=True), shape)

    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        module, prompt, outputs = self.layer(row).module(side, a), row["tokens"], {}
        cache = module.new_cache()
        for label, count in (("prompt", prompt), ("first step", 1), ("second step", 1), ("chunk", row["chunk"])):
            if label == "second step":
                cache.select(np.arange(row["batch"])[::-1] // 2 * 2)
            tokens = slice(cache.offset, cache.offset + count)
            real = a["real"][:, tokens] if "real" in a and label == "prompt" else None
            with hw.inference():
                outputs[f"output of the {label}"] = module(a["x"][:, tokens, :], cache=cache, padding_mask=real)
        return Run(outputs, lambda _: {})
