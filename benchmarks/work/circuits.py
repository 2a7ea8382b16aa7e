"""Circuits in GPT-2, on 32 indirect-object prompts of 14 tokens."""

from typing import Any

import numpy as np

from benchmarks.indirect_objects import rows
from benchmarks.work import Work
from benchmarks.work.models import folder

MODEL = "openai-community/gpt2"
_ROWS, _LAYERS, _HEADS, _HEAD_WIDTH = 32, 12, 12, 64


def attribute(device: str, of: str, method: str, corruption: str = "swap") -> Work:
    from headwise_models import Task, load

    model, task = load(MODEL, device=device), Task(*rows(_ROWS, 1, corruption))
    model.run(task.clean[0])
    return lambda: list(model.attribute(task, of=of, method=method).values())


def explain_batch(device: str) -> Work:
    from headwise_models import load

    model, (clean, _, targets, contrasts) = load(MODEL, device=device), rows(_ROWS, 1)
    model.run(clean[0])
    return lambda: [e.score for e in model.explain_batch(clean, targets=targets, contrasts=contrasts)]


def _tensors(corruption: str) -> list[Any]:
    """The ids of the prompts, (N, L), and of the targets and contrasts, (N, 1)."""
    import torch
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{folder(MODEL)}/tokenizer.json")
    return [torch.tensor([tokenizer.encode(text).ids for text in column]) for column in rows(_ROWS, 1, corruption)]


def patch_transformers(corruption: str, nodes: int = 157) -> Work:
    """One batched run for each node, with a hook. Only the last token goes through the vocabulary."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder(MODEL), dtype=torch.float32, attn_implementation="sdpa")
    (clean, corrupt, targets, contrasts), body, kept = _tensors(corruption), model.transformer, {}
    places = [(body.drop, slice(None))]  # a module whose input is patched, and in which columns
    for block in body.h:
        places += [(block.attn.c_proj, slice(h * _HEAD_WIDTH, (h + 1) * _HEAD_WIDTH)) for h in range(_HEADS)]
        places.append((block.mlp.c_proj, slice(None)))

    def metric(ids: Any, modules: Any, hook: Any) -> float:
        handles = [module.register_forward_pre_hook(hook) for module in modules]
        logits = model(ids, logits_to_keep=1, use_cache=False).logits[:, -1]
        for handle in handles:
            handle.remove()
        return (logits.gather(1, targets) - logits.gather(1, contrasts)).mean().item()

    def patched(module: Any, columns: slice) -> float:
        def patch(_: Any, inputs: Any) -> None:
            inputs[0][..., columns] = kept[module][..., columns]

        return metric(clean, [module], patch)

    @torch.inference_mode()
    def work() -> object:
        metric(corrupt, dict(places), lambda module, inputs: kept.update({module: inputs[0]}))
        return metric(clean, [], None) - np.array([patched(*place) for place in places[:nodes]])

    return work


def _bridge() -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(MODEL, device="cpu").eval()
    model(_tensors("swap")[0][:1])
    return model


def edges_transformer_lens() -> Work:
    """Its own `attribution_patch`, which runs one row at a time and scores each position apart."""
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    model, (clean, corrupt, targets, contrasts) = _bridge(), _tensors("swap")

    def work() -> None:
        for row in range(_ROWS):

            def metric(logits: Any, row: int = row) -> Any:
                return logits[0, -1, targets[row, 0]] - logits[0, -1, contrasts[row, 0]]

            attribution_patch(
                model, corrupt[row : row + 1], clean[row : row + 1], metric, EdgeAttributionConfig("edge")
            )

    return work


def edges_transformer_lens_hooks(batch: int) -> Work:
    """Edge attribution patching as EAP-IG does it: hooks fill a table of changes, and a matmul scores each reader."""
    import torch

    model, tensors = _bridge().requires_grad_(False), _tensors("swap")
    model.set_use_attn_result(True)
    model.set_use_split_qkv_input(True)
    model.set_use_hook_mlp_in(True)
    writers, readers = {"blocks.0.hook_resid_pre": 0}, {}  # a hook's first writer, and how many writers a hook reads
    for layer in range(_LAYERS):
        block, first = f"blocks.{layer}", 1 + layer * (_HEADS + 1)
        writers |= {f"{block}.attn.hook_result": first, f"{block}.hook_mlp_out": first + _HEADS}
        readers |= {f"{block}.hook_{side}_input": first for side in "qkv"} | {f"{block}.hook_mlp_in": first + _HEADS}
    readers[f"blocks.{_LAYERS - 1}.hook_resid_post"] = count = 1 + _LAYERS * (_HEADS + 1)

    def by_part(x: Any) -> Any:
        return x.detach().reshape(*x.shape[:2], -1, x.shape[-1]).movedim(2, 0)

    def scores(clean: Any, corrupt: Any, targets: Any, contrasts: Any) -> Any:
        changes, found = torch.zeros(count, *clean.shape, _HEADS * _HEAD_WIDTH), {}

        def enter(name: str, sign: int) -> Any:
            def hook(x: Any, hook: Any) -> Any:
                changes[writers[name] :][: len(by_part(x))].add_(by_part(x), alpha=sign)
                return x.requires_grad_() if sign > 0 and not writers[name] else None

            return name, hook

        def score(name: str) -> Any:
            def hook(gradient: Any, hook: Any) -> None:
                found[name] = by_part(gradient).flatten(1) @ changes[: readers[name]].flatten(1).T

            return name, hook

        with torch.no_grad(), model.hooks(fwd_hooks=[enter(name, -1) for name in writers]):
            model(corrupt, logits_to_keep=1)
        with model.hooks(fwd_hooks=[enter(name, 1) for name in writers], bwd_hooks=list(map(score, readers))):
            logits = model(clean, logits_to_keep=1)[:, -1]
            (logits.gather(1, targets) - logits.gather(1, contrasts)).sum().backward()
        parts = [found[name] for name in readers]
        steps = ([torch.stack(parts[i : i + 3], 1), parts[i + 3]] for i in range(0, 4 * _LAYERS, 4))
        return torch.cat([part.flatten() for step in (*steps, parts[-1:]) for part in step])

    return lambda: sum(scores(*some) for some in zip(*(x.split(batch) for x in tensors), strict=True)) / _ROWS
