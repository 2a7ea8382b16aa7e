"""T5, and T5 1.1 and Flan-T5, which gate the MLP and have a head of their own (Raffel et al. 2020)."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from headwise import Linear, MultiHeadAttention, RMSNorm
from headwise_models import kit
from headwise_models.kit import BLANK, MLP, Block, CheckpointError, Config, CrossBlock, Family, Plan, Stack, within

_CONTEXT = 16384  # relative positions set no limit of their own
_FARTHEST = 1 << 16
_UNUSED = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
_PROJECTIONS = {"q_proj": "q", "k_proj": "k", "v_proj": "v", "out_proj": "o"}


def _buckets(count: int, max_distance: int, *, causal: bool) -> NDArray[np.int64]:
    """The bucket of each distance, from -max_distance up. Half of a side's are exact; the rest grow geometrically."""
    distance, side = np.arange(-max_distance, max_distance + 1), count if causal else count // 2
    size, exact = np.maximum(-distance, 0) if causal else np.abs(distance), side // 2
    # Each step is rounded to float32, as in training, since a distance can lie exactly on a bucket's edge.
    ratio = np.maximum(size, exact).astype(np.float32) / np.float32(exact)
    grown = (
        np.log(ratio, dtype=np.float64).astype(np.float32) / np.float32(math.log(max_distance / exact)) * (side - exact)
    )
    within_side = np.where(size < exact, size, np.minimum(exact + grown.astype(np.int64), side - 1))
    return np.asarray(within_side + (0 if causal else side * (distance > 0)))


def _feed_forward(config: Config) -> tuple[str, bool]:
    """The activation, and whether it gates. transformers writes both out, and then reads those."""
    named = str(config.get("feed_forward_proj", "relu"))
    usual = "gelu_new" if named == "gated-gelu" else named.removeprefix("gated-")
    activation = Config({"feed_forward_proj": config.get("dense_act_fn", usual)}).activation("feed_forward_proj", usual)
    return activation, config.flag("is_gated_act", named.startswith("gated-"))


def _tensors(depths: tuple[int, int], gated: bool, tied: bool) -> kit.Table:
    mlp = {"down_proj": "wo", **({"gate_proj": "wi_0", "up_proj": "wi_1"} if gated else {"up_proj": "wi"})}
    # transformers 5 calls every head tied, and still uses the one in the file if there is one.
    table: dict[str, kit.Entry] = {
        "embedding": "shared.weight",
        "head.weight": ["lm_head.weight"] + ["shared.weight"] * tied,
    }
    for stack, first, depth in (("encoder", 0, depths[0]), ("decoder", depths[0], depths[1])):
        table[f"{stack}.embedding"] = f"{stack}.embed_tokens.weight"
        table[f"{stack}.relative_bias"] = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table[f"{stack}.norm"] = f"{stack}.final_layer_norm"
        cross_attention = [("cross_attention", "EncDecAttention", _PROJECTIONS)] if stack == "decoder" else []
        parts = [("attention", "SelfAttention", _PROJECTIONS), *cross_attention, ("mlp", "DenseReluDense", mlp)]
        block: dict[str, kit.Entry] = {}
        for place, (ours, theirs, inner) in enumerate(parts):
            block |= {f"{ours}_norm": f"layer.{place}.layer_norm", **within(ours, f"layer.{place}.{theirs}", inner)}
        for index in range(depth):
            table |= within(f"layers.{first + index}", f"{stack}.block.{index}", block)
    return table


def _build(config: Config) -> Plan:
    config.require("is_encoder_decoder", True)
    config.require("is_decoder", False)
    config.ignore("dropout_rate", "model_parallel")
    width, heads, vocabulary = (
        config.size("d_model", 512),
        config.size("num_heads", 8),
        config.size("vocab_size", 32128),
    )
    depth = config.layer_count("num_layers", 6)
    depths = depth, config.layer_count("num_decoder_layers", depth)
    config.aliases(
        hidden_size=width, num_attention_heads=heads, num_hidden_layers=depth, head_dim=config.get("d_kv", 64)
    )
    (activation, gated), tied = _feed_forward(config), config.flag("tie_word_embeddings", True)
    norm = partial(RMSNorm, width, config.number("layer_norm_epsilon", 1e-6), **BLANK)
    mlp = partial(MLP, width, config.size("d_ff", 2048), activation, gated=gated, bias=False)
    options = {"head_dim": config.size("d_kv", 64), "use_rope": False, "scale": 1.0, "bias": False, **BLANK}
    attention = partial(MultiHeadAttention, width, heads, **options)
    count, max_distance = (
        config.size("relative_attention_num_buckets", 32),
        config.size("relative_attention_max_distance", 128),
    )
    if not 2 <= count // 2 < max_distance <= _FARTHEST:
        raise CheckpointError(
            f"relative_attention_num_buckets ({count}) must be at least 4, and relative_attention_max_distance "
            f"({max_distance}) must be above half of it and at most {_FARTHEST}"
        )

    def stack(causal: bool, scale: float) -> Stack:
        buckets = _buckets(count, max_distance, causal=causal)
        return Stack(width, norm=norm(), relative_bias=kit.blank(count, heads), buckets=buckets, scale=scale)

    network = kit.EncoderDecoder(
        vocabulary,
        width,
        stack(False, 1.0),
        [Block(norm(), attention(), norm(), mlp()) for _ in range(depths[0])],
        stack(True, width**-0.5 if config.flag("scale_decoder_outputs", tied) else 1.0),
        [
            CrossBlock(norm(), attention(causal=True), norm(), attention(memory_dim=width), norm(), mlp())
            for _ in range(depths[1])
        ],
        Linear(width, vocabulary, False, **BLANK),
    )
    context = max(config.size("n_positions", 512), _CONTEXT)
    return Plan(network, "encoder-decoder", _tensors(depths, gated, tied), unused=_UNUSED, context_length=context)


FAMILIES = [Family(model_type="t5", architectures=("T5ForConditionalGeneration", "T5WithLMHeadModel"), build=_build)]
