"""The table of the attention kernels with an option.

It stands apart because such a call reaches only a backend that declares the option. In one table, most rows would pass
by the kernels of a backend that declares none. For the same reason a drawn row has one option.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from headwise.backend import AttentionCall, Dropout
from headwise_conformance._subjects import Arrays, Hosts
from headwise_conformance._tables.attention import OFF, Attention, key_count
from headwise_conformance._tables.table import Values
from headwise_conformance._trial import Trial

# The second value of each meets every value of the other dimensions.
_OPTIONS = {
    "softcap": (0, 2.0, 50.0),
    "sinks": ("no", "yes"),
    "ahead": ("none", 3, 64, "open"),
    "relative_bias": ("no", "yes", "frozen"),
    "dropout": (0, 0.1, 0.5),
}
_NONE: Values = {name: values[0] for name, values in _OPTIONS.items()}
_EACH: Sequence[Values] = [{name: values[1]} for name, values in _OPTIONS.items()]
_MODELS: dict[str, Values] = {
    "Gemma-2-9B": {"kv_heads": 8, "group": 2, "width": 256, "softcap": 50.0, "scale": 0.0625},
    "GPT-OSS": {"kv_heads": 8, "group": 8, "width": 64, "sinks": "yes"},
    "T5-large": {"kv_heads": 16, "width": 64, "relative_bias": "yes", "scale": 1.0},
}


class AttentionOptions(Attention):
    """With `ahead` the call is not causal: it is the far side of a two-sided window, whose near side is `window`."""

    name = "attention_options"
    dimensions = {
        **Attention.dimensions,
        "batch": (1, 3),
        "kv_heads": (1, 3, 32),
        "group": (1, 4, 7),
        "queries": (5, 1, 33, 129, 513),
        "keys": ("same", 63, 513, 4097, "plus_20"),
        "width": (4, 40, 64, 80, 96, 128, 256),
        "value_width": ("same", 3, 128),
        "window": (0, 24, 3, 128),
        "scale": ("usual", 1.0),
        **_OPTIONS,
    }
    sizes = (*Attention.sizes, "ahead")
    reals = ("scale", "softcap", "dropout")
    options = (*Attention.options, *_OPTIONS)
    flexible = (*Attention.flexible, "window")
    typical = (
        "group.2+queries.128+keys.276+width.64+softcap.2.0",
        "batch.2+group.3+queries.1+keys.601+width.128+sinks.yes",
        "group.2+queries.128+keys.276+width.64+relative_bias.yes",
        "group.2+queries.128+keys.276+width.64+window.24+ahead.3",
        "batch.3+kv_heads.3+group.7+queries.5+keys.70+width.96+dropout.0.1",
        "group.2+queries.33+width.256+softcap.50.0",
    )
    of_models = (
        "kv_heads.2+group.2+queries.129+width.256+softcap.2.0",
        "batch.2+queries.129+width.64+window.65+ahead.64+pads.left",
        *(
            f"batch.2+{phase}+width.64+{name}.{value}"
            for each in _EACH
            for name, value in each.items()
            for phase in ("queries.257", "kv_heads.2+group.2+queries.1+keys.2049")
        ),
    )
    profiles = ("ramp", "sink", "low")
    fast_paths = corners = edges = large = ()  # `required` has each option on the fast paths
    depth, draws_calls = 20, False
    has_plain_rule = False

    def cost(self, row: Values) -> float:
        return super().cost(row) * (1 if row["sinks"] == "yes" else 1.5)

    def is_valid(self, row: Values) -> bool:
        sided = row["ahead"] == "none" or (row["causal"] == "yes" and (row["ahead"] != "open" or row["window"]))
        counted = not _has_positions(row) or row["queries"] <= key_count(row)
        return bool(sided and counted and row["softcap"] >= 0 and 0 <= row["dropout"] < 1 and super().is_valid(row))

    def allows(self, row: Values) -> bool:
        return sum(row[name] != off for name, off in _NONE.items()) == 1 and super().allows(row)

    def singles(self) -> Iterator[Values]:
        return ({name: value} for name, values in _OPTIONS.items() for value in values[1:])

    def pairs(self) -> Iterator[Values]:
        others = [other for other in super().singles() if other.keys().isdisjoint(_OPTIONS)]
        return (each | other for each in _EACH for other in others)

    def required(self) -> Iterator[Values]:
        plain = OFF | {"value_width": "same"}
        for option in _EACH:
            for width in (64, 128):
                yield plain | option | {"width": width, "queries": 129, "keys": "same"}
                yield plain | option | {"width": width, "queries": 128, "keys": "plus_20"}
                if "ahead" not in option:
                    yield plain | option | {"width": width, "queries": 1, "keys": 1025, "group": 4}
        for model in _MODELS.values():
            yield plain | model | {"queries": 9, "keys": "same", "layout": "split"}
            yield plain | model | {"queries": 1, "keys": 33, "window": 24, "layout": "cached"}
        for pads in ("none", "right", "holes"):  # ModernBERT's window
            yield plain | {"width": 64, "queries": 300, "keys": "same", "window": 65, "ahead": 64, "pads": pads}

    def rules(self, row: Values, dtype: str) -> Sequence[str]:
        return ("cplrp", "attnlrp") if row["softcap"] else super().rules(row, dtype)

    def draw(self, row: Values, trial: Trial) -> Hosts:
        hosts, heads = super().draw(row, trial), row["kv_heads"] * row["group"]
        queries, keys = row["queries"], key_count(row)
        if row["sinks"] == "yes":  # about as much as all the keys
            hosts["sinks"] = trial.rounded(trial.many(heads) + np.log(min(row["window"] or keys, keys)))
        if row["relative_bias"] != "no":
            hosts["relative_bias"] = trial.many(heads, queries + keys - 1, scale=64 if row["profile"] == "ramp" else 1)
        if _has_positions(row):
            hosts["positions"] = np.cumsum(hosts["key_mask"], axis=1, dtype=np.int64)
        if isinstance(row["ahead"], int) and "first_key" in hosts:  # within the band, as where it skips pads
            own = np.arange(keys - queries, keys) + trial.rng.integers(0, row["ahead"] + 1, (row["batch"], queries))
            hosts["last_key"] = np.clip(own, 0, keys - 1).astype(np.int64)
        return hosts

    def wants_bias(self, row: Values) -> bool:
        return row["relative_bias"] == "yes" or super().wants_bias(row)

    def call(self, row: Values, a: Arrays) -> AttentionCall:
        call = super().call(row, a)
        if row["ahead"] != "none":
            ahead = None if row["ahead"] == "open" else row["ahead"]
            sides = replace(call.visibility, causal=False, ahead=ahead, last_key=a.get("last_key"))
            call = replace(call, visibility=sides)
        seed = 2**32 * 7 + zlib.crc32(self.spell(row).encode())  # another for each row, at the same shapes too
        return replace(
            call,
            softcap=row["softcap"] or None,
            dropout=Dropout(row["dropout"], seed) if row["dropout"] else None,
            sinks=a.get("sinks"),
            relative_bias=a.get("relative_bias"),
            positions=a.get("positions"),
        )

    def row_of(self, call: AttentionCall) -> Values:
        seen = call.visibility
        sides = {"causal": "yes", "ahead": "open" if seen.ahead is None else seen.ahead}
        return super().row_of(call) | {
            **(sides if "two_sided" in call.options else {}),
            "softcap": float(call.softcap) if call.softcap else 0,
            "sinks": "no" if call.sinks is None else "yes",
            "relative_bias": "no" if call.relative_bias is None else "yes",
        }


def _has_positions(row: Values) -> bool:
    return bool(row["relative_bias"] != "no" and row["pads"] == "holes")
