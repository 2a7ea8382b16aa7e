"""A tiny random model of each of transformers' causal architectures, made by shrinking its default config."""

import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ARCHITECTURES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 96
FIRST_PLAIN_TOKEN = 32  # special tokens lie below it
# These add a constant, or a held value, that is no bias. Its share is counted.
ADDS_CONSTANTS = {
    "ctrl": "sinusoidal positions",
    "xglm": "sinusoidal positions",
    "prophetnet": "an embedding for each of its streams",
    "gpt_oss": "(up + 1) * gate",
    "minimax_m3_vl_text": "(up + 1) * gate",
    "inkling2_text": "a static filter, added to the dynamic one",
    "inkling2_loop_text": "a static filter, added to the dynamic one",
    "kolibri1_1": "the rounding error of its keys and values",
    "gemma3n_text": "a threshold from the deviation, and 1 added to AltUp's coefficients",
}
_MAX_PARAMETERS = 20_000_000
_LAYERS = 4

# A config's integer, by its key. A default that is smaller stays.
_SIZES = {
    r"(decoder_|unpadded_|audio_|shape_|pronunciation_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"codebook_size": 64,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": VOCABULARY,
    r"hidden_size(_global)?|d_model|n_embd|emb_dim|(input_|output_)?embedding_(size|dim)|word_embed_proj_dim": 32,
    r"lru_width|out_hidden_size|ple_embed_dim|backbone_hidden_size|attention_hidden_size|.*_embed_dim": 32,
    r".*intermediate_size(_mlp)?|.*ffn_dim|.*ffn_hidden_size|d_ff|dff|dim_ff|d_inner|feed_forward_size|mlp_dim": 48,
    r"(num_|swa_num_|(num_)?(en|de)coder_)?attention_heads|num_heads|n_heads?|num_query_groups": 4,
    r"(swa_)?num_key_value_heads|num_kv_heads|linear_num_(key_|value_)?heads|index(er)?_(n|num)_heads": 4,
    r"(swa_|global_|v_|qk_nope_|qk_rope_|attention_|linear_|linear_key_|linear_value_)?head_dim": 8,
    r"d_kv|d_head|dim_head|kv_channels|attention_head_size|query_pre_attn_scalar|rotary_dim": 8,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input|index(er)?_head_dim|router_hidden_size|hc_lowrank": 16,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|o_groups": 2,
    r"n_groups?|num_expert_group|topk_group|mamba_n_?groups|first_k_dense_replace|num_dense_layers": 1,
    r"mamba_d_state|(ssm_)?state_size|time_step_rank|mamba_dt_rank|(mamba_)?chunk_size|adapter_rank|laurel_rank": 8,
    r"mamba_(d_head|head_?dim|n_heads|num_heads)|n_mamba_heads": 8,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions|context_length": 256,
    r"depth|num_blocks|conf_num_hidden_layers|num_global_layers": 2,
}
_DEPTHS = r"num_hidden_layers|num_layers|n_layers?|(num_)?(en|de)coder_layers"
_DERIVED = ("qk_head_dim", "model_type", "transformers_version", "_name_or_path")

# What the table cannot know. The keys of a model with several parts go to its text config.
_HEADS = {"head_dim": 8, "num_key_value_heads": 2}
_GEMMA4 = {"per_layer_config": {}}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 4}
_OWN = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "layer_types": None},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    **dict.fromkeys(("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"), _GEMMA4),
    **dict.fromkeys(("hunyuan_v1_dense", "hunyuan_v1_moe", "mimo_v2_flash", "ministral", "nemotron"), _HEADS),
    "kolibri1_1": {"index_layers": None, "kv_source_layers": None, "head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "moshi": {"audio_vocab_size": 64},
    **{name: _INDEXER | {"indexer_compress_ratio": 2} for name in ("qwen4_exp", "qwen4_exp_text")},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"attention_hidden_size": 64, "hybrid_layer_ids": [2]},
}


class NotBuiltError(Exception):
    """The architecture's default config does not shrink to a model that runs."""


def tiny_config(architecture, **options):
    default = transformers.AutoConfig.for_model(architecture)
    settings = _shrunk(default.to_dict())
    settings.get("text_config", settings).update(_OWN.get(architecture, {}) | options)
    return type(default)(**{key: value for key, value in settings.items() if key not in _DERIVED})


def tiny_model(architecture, *, biases=True, seed=0, attn_implementation=None, **options):
    """In float32 and in eval mode. No weight is zero or one. With `biases=False`, every bias is zero."""
    try:
        config = tiny_config(architecture, **options)
        chosen = {"attn_implementation": attn_implementation} if attn_implementation else {}
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(config, **chosen).num_parameters()
        if size > _MAX_PARAMETERS:
            raise NotBuiltError(f"it still has {size:,} parameters")
        torch.manual_seed(seed)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **chosen).eval()
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                parameter += 0.1 * torch.randn_like(parameter)
                if not biases and "bias" in name.rpartition(".")[2]:
                    parameter.zero_()
            finite = model(input_ids=tiny_ids(), use_cache=False).logits.isfinite().all()
    except Exception as error:
        raise NotBuiltError(f"{architecture}: {type(error).__name__}: {error}") from error
    if not finite:
        raise NotBuiltError(f"{architecture}: its logits are not finite")
    return model


def tiny_ids(length=9, rows=1, seed=0):
    return torch.randint(FIRST_PLAIN_TOKEN, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def _shrunk(settings):
    depth = next((value for key, value in settings.items() if re.fullmatch(_DEPTHS, key) and value), None)
    by_layer = [key for key, value in settings.items() if isinstance(value, list) and len(value) == depth]
    kept = _layers_of_each_kind([settings[key] for key in by_layer], depth) if depth else []
    specials = iter(range(3, FIRST_PLAIN_TOKEN))
    result = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("config") and key != "per_layer_config":
            value = _shrunk(value)
        elif key in by_layer:
            value = [_size(key, value[index]) for index in kept]
        elif re.fullmatch(_DEPTHS, key) and value:
            value = len(kept)
        elif key == "is_decoder":  # or BERT and its like attend both ways
            value = True
        elif key.endswith(("_token_id", "_token_index")) and value not in (None, 0, 1, 2):
            value = next(specials)
        result[key] = _size(key, value)
    return result


def _size(key, value):
    sizes = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key))
    return min(value, next(sizes, value)) if type(value) is int else value


def _layers_of_each_kind(lists, depth):
    """The first layer of each kind, the last layer, and early ones to make up the number."""
    firsts = {repr([each[index] for each in lists]): index for index in reversed(range(depth))}
    kept = {*sorted(firsts.values())[: _LAYERS + 1], depth - 1}
    spare = [index for index in range(depth) if index not in kept]
    return sorted([*kept, *spare[: max(0, _LAYERS - len(kept))]])
