"""Questions about the inside of GPT-2: causal tracing, and a neuron's explanation."""

from typing import Any

import numpy as np

from benchmarks.work import Work
from benchmarks.work.circuits import MODEL
from benchmarks.work.models import folder

# They have 15 tokens each, and differ from the first on, so that no position can be left out.
_CLEAN = "Paris is known all over the world and is the capital of the country of"
_CORRUPT = _CLEAN.replace("Paris", "London")
_TARGET, _CONTRAST = " France", " England"


def trace(device: str) -> Work:
    from headwise_models import Task, load

    model, task = load(MODEL, device=device), Task([_CLEAN], [_CORRUPT], [_TARGET], [_CONTRAST])
    model.run(_CLEAN)
    return lambda: np.ravel(list(model.attribute(task, of="layers", by_token=True).values()))


def trace_transformers(layers_per_batch: int) -> Work:
    """A row for each layer and position. Only the last token goes through the vocabulary."""
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder(MODEL), dtype=torch.float32, attn_implementation="sdpa")
    tokenizer, blocks, kept = Tokenizer.from_file(f"{folder(MODEL)}/tokenizer.json"), model.transformer.h, {}
    clean, corrupt, (target,), (contrast,) = (tokenizer.encode(x).ids for x in (_CLEAN, _CORRUPT, _TARGET, _CONTRAST))
    positions = torch.arange(len(clean))
    assert len(clean) == 15

    def metric(rows: Any, modules: Any, hook: Any) -> Any:
        handles = [module.register_forward_hook(hook) for module in modules]
        logits = model(torch.tensor(rows), logits_to_keep=1, use_cache=False).logits[:, -1]
        for handle in handles:
            handle.remove()
        return logits[:, target] - logits[:, contrast]

    def patched(some: list[Any]) -> Any:
        def patch(block: Any, _: Any, output: Any) -> None:
            output[some.index(block) * len(clean) + positions, positions] = kept[block][0]

        return metric([clean] * len(clean) * len(some), some, patch)

    @torch.inference_mode()
    def work() -> object:
        whole = metric([corrupt, clean], blocks, lambda block, _, output: kept.update({block: output}))[1]
        starts = range(0, len(blocks), layers_per_batch)
        return whole - torch.cat([patched(list(blocks[start : start + layers_per_batch])) for start in starts])

    return work


def explain(device: str, length: int, neuron: str | None) -> Work:
    from headwise_models import Activation, load

    model, ids = load(MODEL, device=device), np.random.default_rng(0).integers(100, 20_000, length).tolist()
    model.explain(ids[:8])
    return lambda: model.explain(ids, target=neuron and Activation(neuron)).relevance
