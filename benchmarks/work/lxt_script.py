"""A minimal LXT program at its best settings: frozen weights, SDPA and last-position logits.

It runs in an environment of its own, as `python -m benchmarks.work.lxt_script MODEL TEXT`.
"""

import json
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.models.llama import modeling_llama


def load(name: str) -> Any:
    # LXT imports torchvision for its ViT rules, which text does not need.
    stub = sys.modules["lxt.efficient.models.vit_torch"] = ModuleType("vit_torch")
    vars(stub).update(vision_transformer=stub, cp_LRP=SimpleNamespace())
    from lxt.efficient import monkey_patch

    monkey_patch(modeling_llama)
    model = modeling_llama.LlamaForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="sdpa")
    return model.eval().requires_grad_(False)


def explain(model: Any, ids: list[int]) -> list[float]:
    embeddings = model.get_input_embeddings()(torch.tensor([ids])).requires_grad_()
    model(inputs_embeds=embeddings, use_cache=False, logits_to_keep=1).logits.max().backward()
    relevance: list[float] = (embeddings * embeddings.grad).sum(-1)[0].tolist()
    return relevance


if __name__ == "__main__":
    name, text = sys.argv[1:]
    print(json.dumps({"relevance": explain(load(name), AutoTokenizer.from_pretrained(name)(text).input_ids)}))
