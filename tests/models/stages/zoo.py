"""A tiny checkpoint of each kind of network."""

import numpy as np
import transformers

from models.families.test_deepseek import SIZES, build
from models.families.test_qwen3_5 import save_text
from models.families.tiny_seq2seq import save_seq2seq
from models.heads.restated import save_classifier
from tiny_models import LLAMA_SIZES, save_random, save_tiny

PICTURE = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
PICTURES = ("ViT", "Swin")
LANGUAGE = ("GPT2", "Qwen3", "GPTNeoX", "DeepseekV2", "Qwen3_5")
SEQ2SEQ = ("t5", "bart")


def save(kind, folder):
    """Returns transformers' model, in float64."""
    if kind in ("Bert", *PICTURES):
        return save_classifier(kind, folder)
    if kind in SEQ2SEQ:
        return save_seq2seq(kind, folder).double()
    if kind == "Qwen3_5":
        return save_text(folder).double()
    if kind == "DeepseekV2":
        return save_random(build, transformers.DeepseekV2Config(**SIZES), folder).double()
    if kind == "GPTNeoX":
        sizes = {name: size for name, size in LLAMA_SIZES.items() if "heads" not in name}
        return save_random(build, transformers.GPTNeoXConfig(**sizes, num_attention_heads=3), folder).double()
    return save_tiny(kind, folder, **({} if kind == "GPT2" else {"head_dim": 4})).double()
