"""The Vision Transformer, as an image classifier."""

import math

import numpy as np

from headwise import Backend, LayerNorm, Linear, MultiHeadAttention, Parameter
from headwise._ops.elementwise import AddOp
from headwise._ops.layout import concat, reshape
from headwise._tape import Tape, Value
from headwise_models._blocks import BLANK, MLP, Block, Part
from headwise_models._checkpoint import Checkpoint, Family, Stored
from headwise_models._encoder import Encoder, fill_encoder, first_token
from headwise_models._image_classifier import ImageClassifier
from headwise_models._labels import read_labels
from headwise_models._patches import Patching

_INNER = {
    "attention_norm": "layernorm_before",
    "attention.q_proj": "attention.attention.query|attention.q_proj",
    "attention.k_proj": "attention.attention.key|attention.k_proj",
    "attention.v_proj": "attention.attention.value|attention.v_proj",
    "attention.out_proj": "attention.output.dense|attention.o_proj",
    "mlp_norm": "layernorm_after",
    "mlp.up_proj": "intermediate.dense|mlp.fc1",
    "mlp.down_proj": "output.dense|mlp.fc2",
}
_UNUSED = r"vit\.(pooler\..*|embeddings\.mask_token)"


class _Stem(Part):
    """Patches (N, rows, cols, *) -> tokens (N, 1 + rows * cols, width), of which the first is the class token."""

    def __init__(self, patching: Patching, width: int) -> None:
        super().__init__()
        self.projection = Linear(patching.width, width, **BLANK)
        self.class_token = Parameter(np.zeros((1, 1, width), np.float32))
        tokens = 1 + math.prod(patching.grid(patching.image))
        self.position_embedding = Parameter(np.zeros((1, tokens, width), np.float32))

    def _wire(self, tape: Tape, x: Value) -> Value:
        batch, width = x.shape[0], self.projection.out_features
        patches = reshape(tape, tape.run("projection", self.projection, x), batch, -1, width)
        first = Value(tape.backend.xp.broadcast_to(self.class_token.data, (batch, 1, width)))
        return tape.apply("positions", AddOp(), concat(tape, 1, first, patches), Value(self.position_embedding.data))


class _Pool(Part):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.norm = LayerNorm(width, eps, **BLANK)

    def _wire(self, tape: Tape, x: Value) -> Value:
        return tape.run("norm", self.norm, first_token(tape, x))


def _load(checkpoint: Checkpoint, backend: Backend, dtype: str) -> ImageClassifier:
    config = checkpoint._config
    config.ignore("encoder_stride", "pooler_act", "pooler_output_size")  # of other heads
    patching = Patching.read(config, 16)
    width, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    hidden, activation = config.size("intermediate_size", 3072), config.activation("hidden_act", "gelu")
    eps, bias = config.number("layer_norm_eps", 1e-12), config.flag("qkv_bias", True)
    layers = [
        Block(
            LayerNorm(width, eps, **BLANK),
            MultiHeadAttention(width, heads, use_rope=False, bias=bias, out_bias=True, **BLANK),
            LayerNorm(width, eps, **BLANK),
            MLP(width, hidden, activation, gated=False, bias=True),
        )
        for _ in range(config.layer_count("num_hidden_layers", 12))
    ]
    network = Encoder(_Stem(patching, width), layers, _Pool(width, eps), width, len(read_labels(config)))
    config.check_all_read()

    projection = "vit.embeddings.patch_embeddings.projection"
    outer: dict[str, str | Stored] = {
        "stem.projection": projection,
        "stem.projection.weight": patching.projection(f"{projection}.weight", width),
        "stem.class_token": "vit.embeddings.cls_token",
        "stem.position_embedding": "vit.embeddings.position_embeddings",
        "pool.norm": "vit.layernorm",
    }
    blocks = [f"vit.encoder.layer.{index}|vit.layers.{index}" for index in range(len(layers))]
    fill_encoder(checkpoint, network, backend, dtype, outer=outer, blocks=blocks, inner=_INNER, unused=_UNUSED)
    return ImageClassifier(checkpoint, network, patching)


FAMILIES = [Family(model_type="vit", architectures=("ViTForImageClassification",), load=_load)]
