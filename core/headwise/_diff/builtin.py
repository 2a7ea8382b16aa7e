"""The modules that a diff runs when it is given none. Between them they reach every kernel.

Saved traces name these cases and hold digests of their weights, so add new cases and leave the old ones as they are.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise._diff.case import STABLE_CONFIG, Case
from headwise._modules.gated_delta import GatedDeltaNet
from headwise._modules.latent import EGMLA, MLA
from headwise._modules.linear import Linear
from headwise._modules.module import Module
from headwise._modules.multi_head import MultiHeadAttention
from headwise._modules.norms import LayerNorm, RMSNorm
from headwise._modules.rope import RoPE
from headwise._modules.shifted_window import ShiftedWindowAttention
from headwise._ops.elementwise import ActivationOp, AddOp, GateOp
from headwise._parameter import Parameter
from headwise._tape import Tape
from headwise._value import Value

_BLANK: dict[str, Any] = {"init": "zeros", "device": "reference"}
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh")


class _FeedForward(Module):
    """Both norms, and every activation with and without a gate."""

    def __init__(self, width: int) -> None:
        super().__init__(device="reference")
        self.layer_norm, self.rms_norm = LayerNorm(width, **_BLANK), RMSNorm(width, offset=1.0, **_BLANK)
        self.gate_proj, self.up_proj = Linear(width, width, **_BLANK), Linear(width, width, False, **_BLANK)

    def wire(self, tape: Tape, x: Value) -> Value:
        gate = tape.run("gate_proj", self.gate_proj, tape.run("layer_norm", self.layer_norm, x))
        up = tape.run("up_proj", self.up_proj, tape.run("rms_norm", self.rms_norm, x))
        for kind in _ACTIVATIONS:
            x = tape.apply(f"{kind}.residual", AddOp(), x, tape.apply(kind, ActivationOp(kind), gate))
            x = tape.apply(f"gated_{kind}.residual", AddOp(), x, tape.apply(f"gated_{kind}", GateOp(kind), gate, up))
        return x


class _WithDistances(Module):
    def __init__(self, attention: MultiHeadAttention) -> None:
        super().__init__(device="reference")
        self.attention, self.distances = attention, Parameter(np.zeros((attention.num_heads, 9), np.float32))

    def wire(self, tape: Tape, x: Value, **options: Any) -> Value:
        return tape.run("attention", self.attention, x, relative_bias=tape.parameter(self.distances), **options)


def _pads(length: int) -> NDArray[np.bool_]:
    """Three samples, padded on the left, in the middle and on the right."""
    real = np.ones((3, length), bool)
    real[0, :3] = real[1, 4:6] = real[2, -3:] = False
    return real


def _sparse_mask(length: int) -> NDArray[np.bool_]:
    """Its first query sees nothing."""
    rows, keys = np.indices((length, length))
    return (rows * 3 + keys * 5) % 7 < np.minimum(rows, 4)


def _grouped(causal: bool = True, **options: Any) -> MultiHeadAttention:
    # With 6 heads on 2, no other way of grouping gives the right answer by chance.
    return MultiHeadAttention(24, 6, num_kv_heads=2, head_dim=8, causal=causal, **options, **_BLANK)


class _SideBySide(Module):
    """The sum of several layers on one input."""

    def __init__(self, layers: Mapping[str, Module]) -> None:
        super().__init__(device="reference")
        self._names = list(layers)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def wire(self, tape: Tape, x: Value, **options: Any) -> Value:
        first, *rest = (tape.run(name, getattr(self, name), x, **options) for name in self._names)
        return reduce(lambda total, y: tape.apply(None, AddOp(), total, y), rest, first)


def _real_widths(kind: Callable[..., Module], *sizes: Any, **options: Any) -> Module:
    """Kernels have paths of their own for these heads."""
    return _SideBySide({f"width_{d}": kind(8, 2, *sizes, head_dim=d, **options, **_BLANK) for d in (64, 96, 128)})


def _wide_norms(width: int) -> Module:
    return _SideBySide({"layer_norm": LayerNorm(width, **_BLANK), "rms_norm": RMSNorm(width, **_BLANK)})


def _deepseek() -> Module:
    sizes: dict[str, Any] = {"rope_dim": 4, "head_dim": 6, "value_dim": 5, "d_query_latent": 12}
    return MLA(24, 10, 3, causal=True, out_proj=True, latent_norm=True, **sizes, **_BLANK)


def _qwen() -> Module:
    options: dict[str, Any] = {"conv_size": 4, "decay": "softplus", "normalize_queries": True, "gated_norm": True}
    return GatedDeltaNet(24, 8, 6, num_heads=4, num_key_heads=2, scale=0.35, **options, **_BLANK)


def _case(name: str, module: Module, tokens: tuple[int, ...], width: int = 24, **options: Any) -> Case:
    """Uniform draws from RandomState are the same to the bit on every machine and in every release of NumPy."""

    def draw(key: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
        stream = np.random.RandomState(zlib.crc32(f"{name}/{key}".encode()))
        return (2 * stream.random_sample(shape) - 1).astype(np.float32)

    # No bias is left at zero and no norm weight at one, which would hide a kernel that ignores them.
    module.load_state_dict({key: w + 0.4 * draw(key, w.shape) for key, w in module.state_dict().items()})
    config = replace(STABLE_CONFIG, **options.pop("rule", {}))
    if "memory" in options:
        options["memory"] = 1.5 * draw("memory", options["memory"])
    return Case(name, module, 1.5 * draw("x", (*tokens, width)), options, config)


_HALF_ROPE: dict[str, Any] = {"layout": "half", "rotary_dim": 4, "device": "reference"}

CASES: dict[str, Callable[[str], Case]] = {
    "attention": lambda name: _case(name, MultiHeadAttention(24, 3, **_BLANK), (2, 11)),
    "grouped": lambda name: _case(name, _grouped(use_qk_norm=True, output_gate=True), (2, 13)),
    "window": lambda name: _case(name, _grouped(window=5, rope=RoPE(500.0, **_HALF_ROPE)), (2, 19)),
    "padded": lambda name: _case(name, _grouped(window=4), (3, 14), padding_mask=_pads(14)),
    "masked": lambda name: _case(name, MultiHeadAttention(24, 3, **_BLANK), (2, 9), mask=_sparse_mask(9)),
    "head_masks": lambda name: _case(
        name,
        MultiHeadAttention(24, 3, num_kv_heads=1, causal=True, **_BLANK),
        (3, 12),
        padding_mask=_pads(12),
        mask=np.stack([np.roll(_sparse_mask(12), head, axis=1) for head in range(3)]),
    ),
    "long": lambda name: _case(name, MultiHeadAttention(8, 2, num_kv_heads=1, causal=True, **_BLANK), (1, 1030), 8),
    "wide_window": lambda name: _case(name, _real_widths(MultiHeadAttention, causal=True, window=3), (1, 8), 8),
    "wide_masked": lambda name: _case(
        name, _real_widths(MultiHeadAttention), (3, 7), 8, padding_mask=_pads(7), mask=_sparse_mask(7)
    ),
    "wide_bias": lambda name: _case(
        name, _real_widths(ShiftedWindowAttention, 4, relative_position_bias=True), (1, 8), 8
    ),
    "many_heads": lambda name: _case(
        name, MultiHeadAttention(8, 72, num_kv_heads=18, head_dim=4, causal=True, **_BLANK), (1, 6), 8
    ),
    "wide_norm": lambda name: _case(name, _wide_norms(8200), (1, 2), 8200),
    "cplrp": lambda name: _case(name, _grouped(output_gate=True), (1, 10), rule={"attention": "cplrp"}),
    "large_epsilon": lambda name: _case(name, _grouped(), (1, 10), rule={"epsilon": 0.5}),
    "feed_forward": lambda name: _case(name, _FeedForward(24), (2, 7)),
    "mla": lambda name: _case(name, _deepseek(), (2, 12)),
    "egmla": lambda name: _case(name, EGMLA(24, 10, 2, 3, causal=True, **_BLANK), (3, 12), padding_mask=_pads(12)),
    "shifted_window": lambda name: _case(
        name,
        ShiftedWindowAttention(24, 3, (4, 4), 2, mask_wrapped=True, pad=True, relative_position_bias=True, **_BLANK),
        (2, 5, 7),
    ),
    "delta": lambda name: _case(name, GatedDeltaNet(24, 8, 6, num_heads=2, decay_first=False, **_BLANK), (2, 70)),
    "delta_conv": lambda name: _case(name, _qwen(), (3, 14), padding_mask=_pads(14)),
    "softcap": lambda name: _case(name, _grouped(softcap=1.5), (2, 9)),
    "sinks": lambda name: _case(name, _grouped(sinks=True), (2, 9)),
    "two_sided": lambda name: _case(name, _grouped(False, window=(3, 2)), (3, 12), padding_mask=_pads(12)),
    "relative_bias": lambda name: _case(name, _WithDistances(_grouped()), (3, 12), padding_mask=_pads(12)),
    "dropout": lambda name: _case(name, _grouped(dropout=0.25), (2, 9)),
    "cross": lambda name: _case(
        name, _grouped(memory_dim=10), (3, 7), memory=(3, 11, 10), memory_padding_mask=_pads(11)
    ),
}
