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


def load(name: str, dtype: str = "float32") -> Any:
    # LXT imports torchvision for its ViT rules, which text does not need.
    stub = sys.modules["lxt.efficient.models.vit_torch"] = ModuleType("vit_torch")
    vars(stub).update(vision_transformer=stub, cp_LRP=SimpleNamespace())
    from lxt.efficient import monkey_patch

    monkey_patch(modeling_llama)
    model = modeling_llama.LlamaForCausalLM.from_pretrained(
        name, dtype=getattr(torch, dtype), attn_implementation="sdpa"
    )
    return model.eval().requires_grad_(False)


def explain(model: Any, ids: list[int], target: int | None = None) -> list[float]:
    embeddings = model.get_input_embeddings()(torch.tensor([ids])).requires_grad_()
    logits = model(inputs_embeds=embeddings, use_cache=False, logits_to_keep=1).logits
    (logits.max() if target is None else logits[0, 0, target]).backward()
    relevance: list[float] = (embeddings * embeddings.grad).float().sum(-1)[0].tolist()
    return relevance


if __name__ == "__main__":
    name, text = sys.argv[1:]
    print(json.dumps({"relevance": explain(load(name), AutoTokenizer.from_pretrained(name)(text).input_ids)}))
