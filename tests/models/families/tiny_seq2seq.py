"""Tiny random encoder-decoders, made and saved by transformers."""

import torch
import transformers

from tiny_models import save_byte_tokenizer, save_random

T5_SIZES = {"vocab_size": 256, "d_model": 20, "d_kv": 6, "d_ff": 28, "num_heads": 3, "num_layers": 2}
T5_SIZES |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 11, "decoder_start_token_id": 0}
BART_SIZES = {"vocab_size": 256, "d_model": 24, "max_position_embeddings": 40, "encoder_layers": 2, "decoder_layers": 3}
BART_SIZES |= {"encoder_attention_heads": 3, "decoder_attention_heads": 2, "encoder_ffn_dim": 20, "decoder_ffn_dim": 28}
CASES = {
    "t5": ("T5", {}),
    "flan": ("T5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3}),
    "bart": ("Bart", {"scale_embedding": True}),
}


def save_seq2seq(case, folder, head="ConditionalGeneration", **more):
    family, options = CASES[case]
    config = getattr(transformers, f"{family}Config")(**{"T5": T5_SIZES, "Bart": BART_SIZES}[family] | options | more)
    model = save_random(getattr(transformers, f"{family}For{head}"), config, folder)
    if case == "flan":
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
        model.generation_config.update(forced_bos_token_id=0, forced_eos_token_id=None)
    model.save_pretrained(folder)
    save_byte_tokenizer(folder)
    return type(model).from_pretrained(folder, attn_implementation="eager")
