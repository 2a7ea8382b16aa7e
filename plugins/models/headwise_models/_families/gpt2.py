"""GPT-2."""

from headwise import Backend, LayerNorm, MultiHeadAttention
from headwise._checks import divides
from headwise_models._blocks import BLANK, MLP, Block
from headwise_models._checkpoint import Checkpoint, Family, Stored
from headwise_models._decoder import Decoder
from headwise_models._language_model import LanguageModel

_NAMES = {
    "attention_norm": "ln_1",
    "attention.out_proj": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up_proj": "mlp.c_fc",
    "mlp.down_proj": "mlp.c_proj",
}
_FUSED = ("attention.q_proj", "attention.k_proj", "attention.v_proj")  # side by side in attn.c_attn


def _load(checkpoint: Checkpoint, backend: Backend, dtype: str) -> LanguageModel:
    config = checkpoint._config
    config.require("add_cross_attention", False)
    config.ignore("is_decoder", "n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn")
    width, heads, context = config.size("n_embd", 768), config.size("n_head", 12), config.size("n_positions", 1024)
    eps, tied = config.number("layer_norm_epsilon", 1e-5), config.flag("tie_word_embeddings", True)
    hidden, activation = config.size("n_inner", 4 * width), config.activation("activation_function", "gelu_new")
    scale = divides("n_head", heads, "n_embd", width) ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)
    layers = [
        Block(
            LayerNorm(width, eps, **BLANK),
            MultiHeadAttention(
                width, heads, use_rope=False, causal=True, scale=scale / (depth if by_depth else 1), **BLANK
            ),
            LayerNorm(width, eps, **BLANK),
            MLP(width, hidden, activation, gated=False, bias=True),
        )
        for depth in range(1, config.layer_count("n_layer", 12) + 1)
    ]
    vocabulary = config.size("vocab_size", 50257)
    network = Decoder(vocabulary, width, layers, LayerNorm(width, eps, **BLANK), tied=tied, positions=context)
    config.check_all_read()

    prefix, shapes = checkpoint._prefix("transformer."), {n: p.data.shape for n, p in network.named_parameters()}
    embedding = f"{prefix}wte.weight"
    outer = {
        "embedding": checkpoint._tied_embedding(embedding, "lm_head.weight") if tied else embedding,
        "position_embedding": f"{prefix}wpe.weight",
        "norm.weight": f"{prefix}ln_f.weight",
        "norm.bias": f"{prefix}ln_f.bias",
        "head.weight": "lm_head.weight",
    }

    def locate(name: str) -> str | Stored:
        if name in outer:
            return outer[name]
        _, index, *path, kind = name.split(".")
        part, shape = ".".join(path), shapes[name][::-1]  # GPT-2 stores weights as (in, out)
        if part not in _FUSED:
            return Stored(f"{prefix}h.{index}.{_NAMES[part]}.{kind}", shape, lambda tensor: tensor.T)
        start = _FUSED.index(part) * width
        fused = f"{prefix}h.{index}.attn.c_attn.{kind}"
        return Stored(fused, (*shape[:-1], 3 * width), lambda tensor: tensor.T[start : start + width])

    checkpoint._fill(network, locate, r".*\.attn\.(masked_)?bias|lm_head\.weight", backend, dtype)
    return LanguageModel(checkpoint, network, context)


FAMILIES = [Family(model_type="gpt2", architectures=("GPT2LMHeadModel", "GPT2Model"), load=_load)]
