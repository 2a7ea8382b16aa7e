"""The table of the gated delta rule."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from headwise.backend import DeltaRuleCall
from headwise_conformance._subjects import Arrays, Hosts, Run
from headwise_conformance._tables.profiles import with_outliers
from headwise_conformance._tables.table import Table, Values
from headwise_conformance._trial import Side, Trial

OPERANDS = ("q", "k", "v", "log_alpha", "beta", "initial_state")


class DeltaRule(Table):
    """With `decay` "slow" the first token still counts at the last, and "ends" has gates of exactly 0 and 1 too.

    With the profile "similar_keys", a chunk's triangular system is nearly all ones, and its powers are huge. With
    "resets", sums that run past a huge `log a` have no digits left for the small ones after it.
    """

    name = "delta_rule"
    kernels = ("delta_rule", "delta_rule_step", "delta_rule_backward")
    dimensions = {
        "batch": (1, 2, 9),
        "heads": (2, 1, 3, 32, 64),
        "tokens": (3, 1, 16, 33, 64, 65, 129),
        "width": (4, 64, 96, 128, 160, 256),
        "value_width": (4, "same", 48, 128, 136, 512),
        "order": ("decay_first", "decay_last"),
        "scale": (0.7, 1.0, 0.088),
        "decay": ("slow", "fast", "ends"),
        "state": ("given", "zero"),
        "gates": ("same", "float32"),
        "layout": ("packed", "split", "fused"),
    }
    profiles = ("similar_keys", "forgetful", "resets", "outliers", "last_token", "nan")
    depth = 70
    sizes = ("batch", "heads", "tokens", "width", "value_width")
    reals = ("scale",)
    options = ("order", "scale", "decay", "state", "gates", "layout")
    flexible = ("tokens", "heads")
    typical = (
        "heads.1+tokens.67+width.128+value_width.same",
        "tokens.1+width.128+value_width.same",
    )
    fast_paths = [
        {"width": 128, "value_width": "same", "tokens": 1},
        {"width": 64, "value_width": "same", "tokens": 65},
    ]
    corners = [{"width": 128, "value_width": "same", "tokens": 257, "heads": 1}]
    wide_signals = True

    def cost(self, row: Values) -> float:
        heads, widths = row["batch"] * row["heads"], (row["width"], _value_width(row))
        state = heads * widths[0] * widths[1]
        return float(6 + 2e-4 * state + row["tokens"] * (0.4 + 5e-5 * state + heads * (0.02 + 6e-4 * sum(widths))))

    def required(self) -> Iterator[Values]:
        for order, long in zip(self.dimensions["order"], (2049, 1025), strict=True):
            plain = {"order": order, "batch": 1, "decay": "slow", "state": "given"}
            yield plain | {"tokens": long, "heads": 1}
            yield plain | {"tokens": 511 if long > 2000 else 512}
            for width in (64, 128):
                for tokens, heads in ((1, 32), (64, 1), (131, 1)):
                    yield plain | {"tokens": tokens, "heads": heads, "width": width, "value_width": "same"}

    def wide(self, row: Values) -> Sequence[str]:
        return "initial_state", "final_state", *(("log_alpha", "beta") if row["gates"] == "float32" else ())

    def draw(self, row: Values, trial: Trial) -> Hosts:
        shape, width, value_width = (row["batch"], row["heads"], row["tokens"]), row["width"], _value_width(row)
        k = trial.many(*shape, width)
        log_alpha = trial.uniform(*shape, low=-(6 if row["decay"] == "fast" else 1 / row["tokens"]), high=0)
        beta = trial.uniform(*shape, high=min(1, 4 * width / row["tokens"]) if row["decay"] == "slow" else 1)
        if row["decay"] == "ends":
            ends = trial.rng.random(shape) * (np.arange(row["tokens"]) > 0)
            log_alpha = np.select([ends > 0.95, ends > 0.9, ends > 0.8], [-np.inf, -100, 0], log_alpha)
            beta = np.select([ends > 0.85, ends > 0.75], [1, 0], beta)
        v, place = trial.many(*shape, value_width), np.arange(row["tokens"])
        if row["profile"] == "similar_keys":
            k, beta = k[:, :, :1] + 0.1 * k, trial.uniform(*shape, low=0.9)
        elif row["profile"] == "forgetful":
            log_alpha = trial.uniform(*shape, low=-20, high=-4)
        elif row["profile"] == "resets":
            log_alpha = trial.rounded(
                np.select([place % 23 == at for at in (2, 11, 20)], [-3e4, -np.inf, 0], log_alpha - 0.05)
            )
        elif row["profile"] == "outliers":
            v = with_outliers(trial, v, 10, 100)
        return {
            "q": trial.many(*shape, width),
            "k": trial.rounded(k / np.linalg.norm(k, axis=-1, keepdims=True)),
            "v": v,
            "log_alpha": log_alpha,
            "beta": beta,
            "initial_state": trial.many(*shape[:2], width, value_width, scale=width**-0.5 * (row["state"] == "given")),
        }

    def start(self, row: Values, side: Side, a: Arrays, keep: bool = True) -> Run:
        q, k, v, log_alpha, beta, state = (a[name] for name in OPERANDS)
        call = DeltaRuleCall(q, k, v, log_alpha, beta, state, row["scale"], row["order"] == "decay_first")
        output, state, saved = side.backend.delta_rule(call, keep)

        def reverse(hold_gates: bool, grads: Arrays, _: object = None) -> Arrays:
            signals = side.backend.delta_rule_backward(grads["output"], grads["final_state"], call, saved, hold_gates)
            return {name: signal for name, signal in zip(OPERANDS, signals, strict=True) if signal is not None}

        return Run({"output": output, "final_state": state}, partial(reverse, False), None, partial(reverse, True))

    def infer(self, row: Values, side: Side, a: Arrays) -> Arrays:
        return self.start(row, side, a, keep=False).outputs


def _value_width(row: Values) -> int:
    return int(row["width"] if row["value_width"] == "same" else row["value_width"])
