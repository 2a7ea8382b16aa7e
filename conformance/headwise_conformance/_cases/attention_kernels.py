"""The attention kernels, called directly."""

from collections.abc import Callable
from typing import Any

import numpy as np

from headwise.backend import AttentionCall, Visibility
from headwise_conformance import _runs
from headwise_conformance._case import case
from headwise_conformance._checks import against_reference, contract, finite_differences
from headwise_conformance._subjects import Arrays, Hosts, Kernel, Run
from headwise_conformance._trial import Host, Side, Trial

Seen = Callable[[int, int, int, int], dict[str, Any]]  # (N, H, Lq, Lk) -> the fields of a Visibility


def _holes(*shape: int) -> Host:
    return np.random.default_rng(shape).random(shape) < 0.7


def _masked(batch: int, heads: int, queries: int, keys: int) -> dict[str, Any]:
    """Query 1 sees nothing, and query 2 sees nothing before the last key."""
    mask = _holes(batch, heads, queries, keys)
    mask[:, :, 1:3] = False
    mask[:, :, 2:3, -1] = True
    return {"mask": mask}


def _padded(batch: int, heads: int, queries: int, keys: int) -> dict[str, Any]:
    real = _holes(batch, keys)
    start = np.arange(keys - queries, keys) // 3
    return {"causal": True, "key_mask": real, "first_key": np.where(real[:, -queries:], start, keys).astype(np.int64)}


_SEEN: dict[str, Seen] = {
    "full": lambda *_: {},
    "causal": lambda *_: {"causal": True},
    "window": lambda n, h, queries, keys: {"causal": True, "window": 10 if keys > 16 else 3},
    "wide_window": lambda n, h, queries, keys: {"causal": True, "window": keys * 2 // 5},
    "masked": _masked,
    "padded": _padded,
    "biased": lambda n, h, queries, keys: {"causal": True, "mask": _holes(1, 1, queries, keys)},
}


class AttentionKernel(Kernel):
    """`heads` is (H, Hkv), and `widths` is (D, Dv)."""

    def __init__(
        self,
        seen: str,
        queries: int,
        keys: int,
        *,
        batch: int = 2,
        heads: tuple[int, int] = (6, 2),
        widths: tuple[int, int] = (8, 8),
        label: str = "",
    ) -> None:
        name = f"attention.{seen}.{keys if queries == keys else f'{queries}x{keys}'}{label and f'.{label}'}"
        super().__init__(name, self._arrays, self._passes, max(queries, keys, batch, *heads, *widths))
        self._seen, self._scores, self._scale = _SEEN[seen], (batch, heads[0], queries, keys), 0.9 * widths[0] ** -0.5
        self._shapes = {
            "q": (batch, heads[0], queries, widths[0]),
            "k": (batch, heads[1], keys, widths[0]),
            "v": (batch, heads[1], keys, widths[1]),
        } | ({"bias": (1, heads[0], queries, keys)} if seen == "biased" else {})

    def call(self, side: Side, a: Arrays) -> AttentionCall:
        fields = {
            name: side.put(x) if isinstance(x, np.ndarray) else x for name, x in self._seen(*self._scores).items()
        }
        return AttentionCall(a["q"], a["k"], a["v"], self._scale, Visibility(**fields), a.get("bias"))

    def _arrays(self, trial: Trial) -> Hosts:
        return {name: trial.normal(*shape) for name, shape in self._shapes.items()}

    def _passes(self, side: Side, a: Arrays) -> Run:
        return _runs.attention(side, self.call(side, a), "bias" in a)


def other_entries(kernel: AttentionKernel) -> None:
    @case(f"forward/{kernel.name}/unsaved_and_weights", size=kernel.size)
    def _(trial: Trial) -> None:
        hosts, reference = kernel.draw(trial), trial.reference
        call, truth = (kernel.call(side, kernel.put(side, hosts)) for side in (trial, reference))
        trial.close("output", trial.backend.attention(call, False)[0], reference.backend.attention(truth, False)[0])
        weights, expected = trial.backend.attention_weights(call), reference.backend.attention_weights(truth)
        trial.has("weights", weights, expected.shape, trial.dtype)
        trial.close("weights", weights, expected)

    @case(f"relevance/{kernel.name}/values_only", size=kernel.size)
    def _(trial: Trial) -> None:
        hosts = kernel.draw(trial)
        grad, found = trial.normal(*hosts["q"].shape[:3], hosts["v"].shape[3]), []
        for side in (trial, trial.reference):
            call = kernel.call(side, kernel.put(side, hosts))
            kept = side.backend.attention(call, True)
            found.append(side.backend.attention_value_backward(side.put(grad, side.wide), call, *kept))
        trial.close("gradient of v", found[0], found[1], "backward")


for _seen in ("full", "causal", "window", "masked", "padded", "biased"):
    _small = AttentionKernel(_seen, 5, 5, widths=(4, 3))
    finite_differences(_small)
    if _seen != "window":
        contract(_small)
    for _queries, _keys in ((1, 1), (9, 9), (1, 9), (3, 9)):
        against_reference(AttentionKernel(_seen, _queries, _keys))
    other_entries(AttentionKernel(_seen, 3, 9))
for _seen in ("full", "causal", "window"):
    against_reference(AttentionKernel(_seen, 9, 4))
for _widths in ((1, 1), (3, 5)):
    for _queries in (1, 33):
        _label = "width_{}_{}".format(*_widths)
        against_reference(AttentionKernel("causal", _queries, 33, batch=1, heads=(2, 1), widths=_widths, label=_label))
