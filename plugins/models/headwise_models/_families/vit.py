"""The Vision Transformer, as an image classifier."""

import math

from headwise import LayerNorm, Linear, MultiHeadAttention
from headwise.ops import AddOp, Role, Tape, Value, concat, reshape
from headwise_models import kit
from headwise_models.kit import BLANK, MLP, Block, Config, Encoder, Family, Part, Patching, Plan, blank, first_token

_BLOCK: kit.Table = {
    "attention_norm": "layernorm_before",
    "attention.q_proj": ["attention.attention.query", "attention.q_proj"],
    "attention.k_proj": ["attention.attention.key", "attention.k_proj"],
    "attention.v_proj": ["attention.attention.value", "attention.v_proj"],
    "attention.out_proj": ["attention.output.dense", "attention.o_proj"],
    "mlp_norm": "layernorm_after",
    "mlp.up_proj": ["intermediate.dense", "mlp.fc1"],
    "mlp.down_proj": ["output.dense", "mlp.fc2"],
}
_UNUSED = r"vit\.(pooler\..*|embeddings\.mask_token)"


class _Stem(Part):
    """Patches (N, rows, cols, *) -> tokens (N, 1 + rows * cols, width), of which the first is the class token."""

    def __init__(self, patching: Patching, width: int) -> None:
        super().__init__()
        self.projection = Linear(patching.width, width, **BLANK)
        self.class_token = blank(1, 1, width)
        tokens = 1 + math.prod(patching.grid(patching.image))
        self.position_embedding = blank(1, tokens, width)

    def wire(self, tape: Tape, x: Value) -> Value:
        batch, width = x.shape[0], self.projection.out_features
        projected = tape.run("projection", self.projection, x)
        patches = reshape(tape, projected, batch, -1, width, axes=("batch", "tokens", "width"))
        tokens = concat(tape, 1, Value(tape.backend.xp.broadcast_to(self.class_token.data, (batch, 1, width))), patches)
        return tape.apply("positions", AddOp(), tokens, Value(self.position_embedding.data), role=Role.POSITIONS)


class _Pool(Part):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.norm = LayerNorm(width, eps, **BLANK)

    def wire(self, tape: Tape, x: Value) -> Value:
        return tape.run("norm", self.norm, first_token(tape, x))


def _build(config: Config) -> Plan:
    config.ignore("encoder_stride", "pooler_act", "pooler_output_size", "tie_word_embeddings")  # of other heads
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
    network = Encoder(_Stem(patching, width), layers, _Pool(width, eps), width, len(config.labels()))
    tensors: kit.Table = {
        "stem.projection": patching.projection("vit.embeddings.patch_embeddings.projection"),
        "stem.class_token": "vit.embeddings.cls_token",
        "stem.position_embedding": "vit.embeddings.position_embeddings",
        **kit.within("layers.*", ["vit.encoder.layer.*", "vit.layers.*"], _BLOCK),
        "pool.norm": "vit.layernorm",
        "head": "classifier",
    }
    return Plan(network, "image classifier", tensors, unused=_UNUSED, patching=patching)


FAMILIES = [Family(model_type="vit", architectures=("ViTForImageClassification",), build=_build)]
