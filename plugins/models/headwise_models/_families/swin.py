"""Swin (Liu et al. 2021), as an image classifier. Hidden states are grids, (N, rows, cols, width)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from headwise import LayerNorm, Linear, Module, ShiftedWindowAttention
from headwise._internal.checks import whole_number
from headwise.ops import AddOp, MeanOp, Role, Tape, Value, permute, reshape, take
from headwise_models import kit
from headwise_models.kit import BLANK, MLP, Block, CheckpointError, Config, Encoder, Family, Part, Patching, Plan, blank

_TABLE = "relative_position_bias_table"
_BLOCK: kit.Table = {
    "attention_norm": "layernorm_before",
    "attention.q_proj": ["attention.self.query", "attention.q_proj"],
    "attention.k_proj": ["attention.self.key", "attention.k_proj"],
    "attention.v_proj": ["attention.self.value", "attention.v_proj"],
    "attention.out_proj": ["attention.output.dense", "attention.o_proj"],
    "attention.position_bias": [f"attention.self.{_TABLE}", f"attention.relative_position_bias.{_TABLE}"],
    "mlp_norm": "layernorm_after",
    "mlp.up_proj": ["intermediate.dense", "mlp.fc1"],
    "mlp.down_proj": ["output.dense", "mlp.fc2"],
}
_UNUSED = r".*\.relative_position_index|swin\.embeddings\.mask_token"
_FIXED_EPS = 1e-5  # of the norms in the stem and between stages, which do not follow layer_norm_eps
_MAX_STAGES, _MAX_DEPTH = 8, 128


class _Stem(Part):
    def __init__(self, patching: Patching, width: int, positions: bool) -> None:
        super().__init__()
        self.projection = Linear(patching.width, width, **BLANK)
        self.norm = LayerNorm(width, _FIXED_EPS, **BLANK)
        tokens = math.prod(patching.grid(patching.image))
        self.position_embedding = blank(1, tokens, width) if positions else None

    def wire(self, tape: Tape, x: Value) -> Value:
        x = tape.run("norm", self.norm, tape.run("projection", self.projection, x))
        if self.position_embedding is None:
            return x
        positions = tape.backend.xp.reshape(self.position_embedding.data, x.shape[1:])
        return tape.apply("positions", AddOp(), x, Value(positions), role=Role.POSITIONS)


class _Merge(Part):
    """Halves the grid and doubles the width: each 2 x 2 square becomes one token. An odd side is filled with zeros."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = LayerNorm(4 * width, _FIXED_EPS, **BLANK)
        self.reduction = Linear(4 * width, 2 * width, False, **BLANK)

    def wire(self, tape: Tape, x: Value) -> Value:
        batch, rows, cols, width = x.shape
        for axis, side in ((1, rows), (2, cols)):
            x = take(tape, x, axis, np.append(np.arange(side), -1)) if side % 2 else x
        rows, cols = (rows + 1) // 2, (cols + 1) // 2
        by_column = permute(tape, reshape(tape, x, batch, rows, 2, cols, 2, width), 0, 1, 3, 4, 2, 5)
        merged = reshape(tape, by_column, batch, rows, cols, 4 * width, axes=("batch", "rows", "cols", "width"))
        return tape.run("reduction", self.reduction, tape.run("norm", self.norm, merged))


class _Block(Block):
    """The first block of every stage but the first begins with `merge`."""

    def __init__(self, merge: _Merge | None, window: int, *parts: Module) -> None:
        super().__init__(*parts)
        self.merge, self.window = merge, window

    def wire(self, tape: Tape, x: Value, **options: Any) -> Value:
        if self.merge is not None:
            x = tape.run("merge", self.merge, x)
        return super().wire(tape, x, shifted=min(x.shape[1:3]) > self.window, **options)


class _Pool(Part):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.norm = LayerNorm(width, eps, **BLANK)

    def wire(self, tape: Tape, x: Value) -> Value:
        tokens = reshape(tape, x, x.shape[0], -1, x.shape[3], axes=("batch", "tokens", "width"))
        return tape.apply("mean", MeanOp(), tape.run("norm", self.norm, tokens), axes=("batch", "width"))


def _stages(config: Config) -> list[tuple[int, int]]:
    """The depth and the heads of each."""
    depths, heads = config.get("depths", [2, 2, 6, 2]), config.get("num_heads", [3, 6, 12, 24])
    if not (isinstance(depths, list) and isinstance(heads, list) and 0 < len(depths) <= min(len(heads), _MAX_STAGES)):
        raise CheckpointError(f"depths and num_heads must list 1 to {_MAX_STAGES} stages, got {depths} and {heads}")
    stages = [(whole_number("depths", d), whole_number("num_heads", h)) for d, h in zip(depths, heads, strict=False)]
    if max(depths) > _MAX_DEPTH:
        raise CheckpointError(f"depths must be at most {_MAX_DEPTH}, got {depths}")
    return stages


def _build(config: Config) -> Plan:
    config.require("patch_norm", True)
    # Worked out from the rest, or of other heads. "path_norm" is how the first checkpoints spell patch_norm.
    config.ignore("hidden_size", "num_layers", "stage_names", "out_features", "out_indices", "encoder_stride")
    config.ignore("path_norm", "num_hidden_layers", "tie_word_embeddings")
    config.aliases(num_attention_heads=config.get("num_heads"))
    stages, window, first_width = _stages(config), config.size("window_size", 7), config.size("embed_dim", 96)
    eps, bias = config.number("layer_norm_eps", 1e-5), config.flag("qkv_bias", True)
    ratio, activation = config.number("mlp_ratio", 4.0), config.activation("hidden_act", "gelu")
    positions, patching = config.flag("use_absolute_embeddings", False), replace(Patching.read(config, 4), fills=True)
    if not positions:
        rows, cols = ((window - 1) * 2 ** (len(stages) - 1) * side + 1 for side in patching.patch)
        patching = replace(patching, least=(rows, cols))

    ends: kit.Table = {
        "stem.projection": patching.projection("swin.embeddings.patch_embeddings.projection"),
        "stem.norm": "swin.embeddings.norm",
        "stem.position_embedding": "swin.embeddings.position_embeddings",
        "pool.norm": "swin.layernorm",
        "head": "classifier",
    }
    tensors, layers = dict(ends), list[Module]()
    swin: dict[str, Any] = {"mask_wrapped": True, "pad": True, "mask_filler": False, "relative_position_bias": True}
    for stage, (depth, heads) in enumerate(stages):
        width = first_width * 2**stage
        if stage:
            tensors[f"layers.{len(layers)}.merge"] = f"swin.encoder.layers.{stage - 1}.downsample"
        for index in range(depth):
            shift = window // 2 if index % 2 else 0
            attention = ShiftedWindowAttention(
                width, heads, (window, window), shift, bias=bias, out_bias=True, **swin, **BLANK
            )
            mlp = MLP(width, int(ratio * width), activation, gated=False, bias=True)
            merge = _Merge(width // 2) if stage and not index else None
            before, after = LayerNorm(width, eps, **BLANK), LayerNorm(width, eps, **BLANK)
            tensors |= kit.within(f"layers.{len(layers)}", f"swin.encoder.layers.{stage}.blocks.{index}", _BLOCK)
            layers.append(_Block(merge, window, before, attention, after, mlp))
    stem = _Stem(patching, first_width, positions)
    network = Encoder(stem, layers, _Pool(width, eps), width, len(config.labels()))
    return Plan(network, "image classifier", tensors, unused=_UNUSED, patching=patching)


FAMILIES = [Family(model_type="swin", architectures=("SwinForImageClassification",), build=_build)]
