"""Tiny transformers models of every family, with a random head and random options."""

import dataclasses

import torch
import transformers

import headwise as hw
from headwise_models import SentenceEmbedder
from support import relative_error

_BERT = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20}
_TEXT = {"vocab_size": 64, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
_ENCODER = _BERT | _TEXT | {"max_position_embeddings": 40}
_LLAMA = _ENCODER | {"num_attention_heads": 6, "num_key_value_heads": 2}
_WINDOWS = {"head_dim": 8, "sliding_window": 4}
_GEMMA3 = _LLAMA | _WINDOWS | {"layer_types": ["sliding_attention", "full_attention"]}
_QWEN3_5 = _LLAMA | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "rms_norm_eps": 1e-3}
_QWEN3_5 |= {f"linear_{key}": 4 for key in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
_DEEPSEEK = _LLAMA | _EXPERTS | {"num_key_value_heads": 6, "first_k_dense_replace": 1, "n_routed_experts": 8}
_DEEPSEEK |= {"kv_lora_rank": 8, "q_lora_rank": 6, "qk_nope_head_dim": 4, "qk_rope_head_dim": 8, "v_head_dim": 3}
_DEEPSEEK |= {"n_group": 2, "topk_group": 1}
_BART = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
_SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_DECODER = ("ForCausalLM", "Model", "ForSequenceClassification")
_READER = ("ForSequenceClassification", "ForTokenClassification", "ForMaskedLM", "ForQuestionAnswering", "Model")
_MULTIMODAL = ("ForConditionalGeneration", "Model", "ForSequenceClassification")
# For each prefix of transformers' class names: the sizes, and how the names end.
FAMILIES = {
    "GPT2": (_TEXT | {"n_embd": 24, "n_head": 3, "n_layer": 2, "n_positions": 40}, ("LMHeadModel", *_DECODER[1:])),
    "GPTNeoX": (_ENCODER | {"hidden_size": 48}, _DECODER),
    "Llama": (_LLAMA, _DECODER),
    "Mistral": (_LLAMA | _WINDOWS, _DECODER),
    "Qwen2": (_LLAMA | {"sliding_window": 4, "max_window_layers": 1}, _DECODER),
    "Qwen3": (_LLAMA | _WINDOWS | {"max_window_layers": 1}, _DECODER),
    "Qwen3Moe": (_LLAMA | _WINDOWS | _EXPERTS | {"num_experts": 4}, _DECODER),
    "Gemma2": (_LLAMA | _WINDOWS, _DECODER),
    "Gemma3Text": (_GEMMA3, ("Gemma3ForCausalLM", *_DECODER[1:])),
    "Gemma3": (
        {"text_config": _GEMMA3, "vision_config": _SIGLIP | {"image_size": 8, "patch_size": 4}}
        | {"mm_tokens_per_image": 1},
        _MULTIMODAL,
    ),
    "Qwen3_5Text": (_QWEN3_5, ("Qwen3_5ForCausalLM", *_DECODER[1:])),
    "Qwen3_5": (
        {"text_config": _QWEN3_5}
        | {"vision_config": {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}},
        _MULTIMODAL,
    ),
    "DeepseekV2": (_DEEPSEEK, _DECODER),
    "DeepseekV3": (_DEEPSEEK, _DECODER),
    "T5": (
        _TEXT | {"d_model": 24, "d_kv": 4, "d_ff": 20, "num_layers": 2, "decoder_start_token_id": 0},
        _MULTIMODAL[:1],
    ),
    "Bart": (_TEXT | _BART | {"d_model": 24, "max_position_embeddings": 40}, _MULTIMODAL),
    "Bert": (_ENCODER, (*_READER, "ForPreTraining")),
    "DistilBert": (_TEXT | {"dim": 24, "n_layers": 2, "n_heads": 3, "hidden_dim": 20}, _READER),
    "Roberta": (_ENCODER, _READER),
    "XLMRoberta": (_ENCODER, _READER),
    "Camembert": (_ENCODER, _READER),
    "ModernBert": (_ENCODER | {"local_attention": 4, "cls_token_id": 0, "sep_token_id": 2}, _READER),
    "ViT": (_BERT | {"image_size": 8, "patch_size": 4}, ("ForImageClassification",)),
    "Swin": (
        {"image_size": 16, "patch_size": 2, "embed_dim": 6, "depths": [2, 1], "num_heads": [2, 3], "window_size": 4},
        ("ForImageClassification",),
    ),
}
_ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 8}
_ROPES = [
    {"rope_type": "default", "rope_theta": 50.0},
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 2.0, **_ORIGINAL},
    {"rope_type": "yarn", **_ORIGINAL},
    {"rope_type": "yarn", "attn_factor": 0.87, "finetuned": True, **_ORIGINAL},
    {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.0, "truncate": False, "beta_fast": 2, **_ORIGINAL},
]
_ACTIVATIONS = ["relu", "gelu", "gelu_new", "silu", "quick_gelu", "relu2"]
_CHOICES = {
    "feed_forward_proj": ["gated-gelu", "gated-silu", "gelu"],
    "classifier_pooling": ["mean"],
    "topk_method": ["group_limited_greedy"],
    "mlp_only_layers": [[0]],
    "use_bidirectional_attention": [True],
    "final_logit_softcapping": [None, 2.0],
    "attn_logit_softcapping": [None, 2.0],
    "q_lora_rank": [None],
    "sliding_window": [None, 7],
    "num_channels": [1, 2],
    "depths": [[1, 2]],
    "num_labels": [1, 3],
    "is_causal": [False],
}


def _other_values(name, value):
    if name in _CHOICES:
        return _CHOICES[name]
    if name == "rope_parameters":
        ropes = [{"rope_theta": 100.0} | rope for rope in _ROPES]
        return [dict.fromkeys(value, rope) for rope in ropes] if "full_attention" in value else ropes
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, float):
        return [0.1 if value < 0.1 else 2 * value]
    if isinstance(value, int):
        return [2 * value, (value + 1) // 2] if 0 < value < 2000 else [1]
    return _ACTIVATIONS if value in (*_ACTIVATIONS, "gelu_pytorch_tanh") else [4] if value is None else []


def options_of(family):
    """Other values for every field of the family's config, so that a field that transformers adds is tried too."""
    config = getattr(transformers, f"{family}Config")(**FAMILIES[family][0]).get_text_config()
    inherited = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    names = [f.name for f in dataclasses.fields(config) if f.name not in inherited and "token_id" not in f.name]
    found = {name: _other_values(name, getattr(config, name, None)) for name in (*names, "num_labels", "is_causal")}
    return {name: values for name, values in found.items() if values}


def build(family, head, **options):
    """No bias is zero, and no norm weight is one."""
    sizes = FAMILIES[family][0]
    if "text_config" in sizes:
        outer = {key: options[key] for key in ("num_labels", "tie_word_embeddings") if key in options}
        sizes, options = sizes | {"text_config": sizes["text_config"] | options}, outer
    config = getattr(transformers, f"{family}Config")(**sizes | options)
    config._attn_implementation = config._experts_implementation = "eager"
    torch.manual_seed(0)
    return perturb(getattr(transformers, head if head[0] in "GQ" else family + head)(config).eval())


def perturb(model, noise=0.1):
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter += noise * torch.randn_like(parameter)
    return model


def inputs_for(peer):
    config, ids = peer.config, torch.tensor([[0, 9, 7, 11, 6, 8, 30, 5, 17, 4, 21, 13, 2]])
    if peer.main_input_name == "pixel_values":
        shape = (1, config.num_channels, config.image_size, config.image_size)
        return {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(peer.dtype)}
    writes = config.is_encoder_decoder and "Classification" not in type(peer).__name__
    return {"input_ids": ids} | ({"decoder_input_ids": ids[:, :5]} if writes else {})


def their_outputs(peer):
    """The logits; or for a body, its mean state, and what its embedding gives as a head."""
    peer = peer.get_base_model() if hasattr(peer, "get_base_model") else peer
    with torch.no_grad():
        outputs = peer(**inputs_for(peer))
        if "start_logits" in outputs:
            return {"logits": torch.stack([outputs.start_logits, outputs.end_logits], -1)}
        if "last_hidden_state" not in outputs:
            return {"logits": outputs.get("logits", outputs[0])}
        logits = outputs[0] @ peer.get_input_embeddings().weight.T
    cap = getattr(peer.config.get_text_config(), "final_logit_softcapping", None)
    return {"mean": outputs[0].mean(1), "logits": cap * torch.tanh(logits / cap) if cap else logits}


def error_of(model, peer, expected):
    first, *rest = inputs_for(peer.get_base_model() if hasattr(peer, "get_base_model") else peer).values()
    if isinstance(model, SentenceEmbedder):
        return relative_error(model.embed(first.tolist()), expected["mean"])
    found = model.logits(first, **({"decoder_ids": rest[0]} if rest else {}))
    return relative_error(hw.to_numpy(found), expected["logits"])
