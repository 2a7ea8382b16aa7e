"""Swin (Liu et al. 2021), as an image classifier. Hidden states are grids, (N, rows, cols, width)."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from headwise import Backend, LayerNorm, Linear, Module, Parameter, ShiftedWindowAttention
from headwise._checks import whole_number
from headwise._modules.windows import Partition, Window
from headwise._ops.elementwise import AddOp
from headwise._ops.layout import permute, reshape
from headwise._ops.mean import MeanOp
from headwise._tape import Tape, Value
from headwise_models._blocks import BLANK, MLP, Block, Part
from headwise_models._checkpoint import Checkpoint, Family, Stored
from headwise_models._config import Config
from headwise_models._encoder import Encoder, fill_encoder
from headwise_models._errors import CheckpointError
from headwise_models._image_classifier import ImageClassifier
from headwise_models._labels import read_labels
from headwise_models._patches import Patching

_TABLE = "relative_position_bias_table"
_INNER = {
    "attention_norm": "layernorm_before",
    "attention.q_proj": "attention.self.query|attention.q_proj",
    "attention.k_proj": "attention.self.key|attention.k_proj",
    "attention.v_proj": "attention.self.value|attention.v_proj",
    "attention.out_proj": "attention.output.dense|attention.o_proj",
    "attention.position_bias": f"attention.self.{_TABLE}|attention.relative_position_bias.{_TABLE}",
    "mlp_norm": "layernorm_after",
    "mlp.up_proj": "intermediate.dense|mlp.fc1",
    "mlp.down_proj": "output.dense|mlp.fc2",
}
_UNUSED = r".*\.relative_position_index|swin\.embeddings\.mask_token"
_FIXED_EPS = 1e-5  # of the norms in the stem and between stages, which do not follow layer_norm_eps
_MOST_STAGES, _MOST_DEPTH = 8, 128


class _Stem(Part):
    def __init__(self, patching: Patching, width: int, positions: bool) -> None:
        super().__init__()
        self.projection = Linear(patching.width, width, **BLANK)
        self.norm = LayerNorm(width, _FIXED_EPS, **BLANK)
        tokens = math.prod(patching.grid(patching.image))
        self.position_embedding = Parameter(np.zeros((1, tokens, width), np.float32)) if positions else None

    def _wire(self, tape: Tape, x: Value) -> Value:
        x = tape.run("norm", self.norm, tape.run("projection", self.projection, x))
        if self.position_embedding is None:
            return x
        positions = tape.backend.xp.reshape(self.position_embedding.data, x.shape[1:])
        return tape.apply("positions", AddOp(), x, Value(positions))


class _Merge(Part):
    """Halves the grid and doubles the width: each 2 x 2 square becomes one token. An odd side is filled with zeros."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = LayerNorm(4 * width, _FIXED_EPS, **BLANK)
        self.reduction = Linear(4 * width, 2 * width, False, **BLANK)

    def _wire(self, tape: Tape, x: Value) -> Value:
        batch, rows, cols, width = x.shape
        squares = Partition(Window((2, 2), (0, 0)), batch, (rows, cols), pad=True).split(tape, x)
        by_column = permute(tape, reshape(tape, squares, -1, 2, 2, width), 0, 2, 1, 3)
        merged = reshape(tape, by_column, batch, (rows + 1) // 2, (cols + 1) // 2, 4 * width)
        return tape.run("reduction", self.reduction, tape.run("norm", self.norm, merged))


class _Block(Block):
    """The first block of every stage but the first begins with `merge`."""

    def __init__(self, merge: _Merge | None, window: int, *parts: Module) -> None:
        super().__init__(*parts)
        self.merge, self.window = merge, window

    def _wire(self, tape: Tape, x: Value, **options: Any) -> Value:
        if self.merge is not None:
            x = tape.run("merge", self.merge, x)
        return super()._wire(tape, x, shifted=min(x.shape[1:3]) > self.window, **options)


class _Pool(Part):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.norm = LayerNorm(width, eps, **BLANK)

    def _wire(self, tape: Tape, x: Value) -> Value:
        tokens = reshape(tape, x, x.shape[0], -1, x.shape[3])
        return tape.apply("mean", MeanOp(), tape.run("norm", self.norm, tokens))


def _stages(config: Config) -> list[tuple[int, int]]:
    """The depth and the heads of each."""
    depths, heads = config.get("depths", [2, 2, 6, 2]), config.get("num_heads", [3, 6, 12, 24])
    if not (isinstance(depths, list) and isinstance(heads, list) and 0 < len(depths) <= min(len(heads), _MOST_STAGES)):
        raise CheckpointError(f"depths and num_heads must list 1 to {_MOST_STAGES} stages, got {depths} and {heads}")
    stages = [(whole_number("depths", d), whole_number("num_heads", h)) for d, h in zip(depths, heads, strict=False)]
    if max(depths) > _MOST_DEPTH:
        raise CheckpointError(f"depths must be at most {_MOST_DEPTH}, got {depths}")
    return stages


def _load(checkpoint: Checkpoint, backend: Backend, dtype: str) -> ImageClassifier:
    config = checkpoint._config
    config.require("patch_norm", True)
    # Worked out from the rest, or of other heads. "path_norm" is how the first checkpoints spell patch_norm.
    config.ignore("hidden_size", "num_layers", "stage_names", "out_features", "out_indices", "encoder_stride")
    config.ignore("path_norm")
    stages, window, first_width = _stages(config), config.size("window_size", 7), config.size("embed_dim", 96)
    eps, bias = config.number("layer_norm_eps", 1e-5), config.flag("qkv_bias", True)
    ratio, activation = config.number("mlp_ratio", 4.0), config.activation("hidden_act", "gelu")
    positions, patching = config.flag("use_absolute_embeddings", False), replace(Patching.read(config, 4), fills=True)
    if not positions:
        rows, cols = ((window - 1) * 2 ** (len(stages) - 1) * side + 1 for side in patching.patch)
        patching = replace(patching, least=(rows, cols))

    projection = "swin.embeddings.patch_embeddings.projection"
    outer: dict[str, str | Stored] = {
        "stem.projection": projection,
        "stem.projection.weight": patching.projection(f"{projection}.weight", first_width),
        "stem.norm": "swin.embeddings.norm",
        "stem.position_embedding": "swin.embeddings.position_embeddings",
        "pool.norm": "swin.layernorm",
    }
    layers, blocks = list[Module](), list[str]()
    swin: dict[str, Any] = {"mask_wrapped": True, "pad": True, "mask_filler": False, "relative_position_bias": True}
    for stage, (depth, heads) in enumerate(stages):
        width = first_width * 2**stage
        for part in ("norm", "reduction") if stage else ():
            outer[f"layers.{len(layers)}.merge.{part}"] = f"swin.encoder.layers.{stage - 1}.downsample.{part}"
        for index in range(depth):
            shift = window // 2 if index % 2 else 0
            attention = ShiftedWindowAttention(
                width, heads, (window, window), shift, bias=bias, out_bias=True, **swin, **BLANK
            )
            mlp = MLP(width, int(ratio * width), activation, gated=False, bias=True)
            merge = _Merge(width // 2) if stage and not index else None
            before, after = LayerNorm(width, eps, **BLANK), LayerNorm(width, eps, **BLANK)
            layers.append(_Block(merge, window, before, attention, after, mlp))
            blocks.append(f"swin.encoder.layers.{stage}.blocks.{index}")
    stem = _Stem(patching, first_width, positions)
    network = Encoder(stem, layers, _Pool(width, eps), width, len(read_labels(config)))
    config.check_all_read()

    fill_encoder(checkpoint, network, backend, dtype, outer=outer, blocks=blocks, inner=_INNER, unused=_UNUSED)
    return ImageClassifier(checkpoint, network, patching)


FAMILIES = [Family(model_type="swin", architectures=("SwinForImageClassification",), load=_load)]
