"""GPT-NeoX, which Pythia is built on: a parallel residual, and a rotation of only a part of each head."""

from functools import partial

from headwise import LayerNorm, MultiHeadAttention
from headwise._internal.checks import divides
from headwise_models.kit import BLANK, MLP, Block, Config, Decoder, Family, Plan, Stored, Table, within

_UNUSED = r".*\.attention\.((masked_)?bias|rotary_emb\.inv_freq)"


class _ParallelBlock(Block):
    parallel = True


def _tensors(heads: int) -> Table:
    fused = partial(Stored, "attention.query_key_value", of=3, groups=heads)  # each head's q, k and v in turn
    block: Table = {
        "attention_norm": "input_layernorm",
        **{f"attention.{x}_proj": fused(part) for part, x in enumerate("qkv")},
        "attention.out_proj": "attention.dense",
        "mlp_norm": "post_attention_layernorm",
        "mlp.up_proj": "mlp.dense_h_to_4h",
        "mlp.down_proj": "mlp.dense_4h_to_h",
    }
    return {
        "embedding": "gpt_neox.embed_in.weight",
        **within("layers.*", "gpt_neox.layers.*", block),
        "norm": "gpt_neox.final_layer_norm",
        "head": ["embed_out", "lm_head"],
    }


def _build(config: Config) -> Plan:
    config.ignore("is_decoder")
    width, heads = config.size("hidden_size", 6144), config.size("num_attention_heads", 64)
    theta, share = config.number("rotary_emb_base", 10000.0), config.number("rotary_pct", 0.25)
    config.require("rope_theta", theta)  # at the top of a config, transformers reads only the older spelling
    rope, context = config.rope(
        config.size("max_position_embeddings", 2048),
        head_dim=divides("num_attention_heads", heads, "hidden_size", width),
        theta=theta,
        rotary_fraction=share,
    )
    hidden, activation = config.size("intermediate_size", 24576), config.activation("hidden_act", "gelu")
    norm = partial(LayerNorm, width, config.number("layer_norm_eps", 1e-5), **BLANK)
    block = _ParallelBlock if config.flag("use_parallel_residual", True) else Block
    layers = [
        block(
            norm(),
            MultiHeadAttention(width, heads, causal=True, rope=rope, bias=config.flag("attention_bias", True), **BLANK),
            norm(),
            MLP(width, hidden, activation, gated=False, bias=True),
        )
        for _ in range(config.layer_count("num_hidden_layers", 44))
    ]
    tied = config.flag("tie_word_embeddings", False)
    network = Decoder(config.size("vocab_size", 50432), width, layers, norm(), tied=tied)
    tensors = _tensors(heads)
    return Plan(network, "language model", tensors, prefixes=["gpt_neox."], unused=_UNUSED, context_length=context)


FAMILIES = [
    Family(
        model_type="gpt_neox",
        architectures=("GPTNeoXForCausalLM", "GPTNeoXModel", "GPTNeoXForSequenceClassification"),
        build=_build,
    )
]
