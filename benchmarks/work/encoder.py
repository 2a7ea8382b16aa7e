"""Explaining the word at a mask with ModernBERT-base. transformers has no rules, so the answer is the logit."""

import numpy as np

from benchmarks.work import Work

MODEL = "answerdotai/ModernBERT-base"
_CLS, _SEP, _MASK = 50281, 50282, 50284


def _ids(length: int) -> list[int]:
    ids = np.random.default_rng(0).integers(100, 20_000, length)
    ids[[0, length // 2, -1]] = _CLS, _MASK, _SEP
    return [int(token) for token in ids]


def explain(device: str, length: int, recompute: bool = False) -> Work:
    from headwise_models import load

    model = load(MODEL, device=device)
    model.explain(_ids(8))
    return lambda: model.explain(_ids(length), score="logit", recompute=recompute).score


def both_ways_transformers(length: int) -> Work:
    """The head reads the mask alone, and the gradient goes to the embeddings alone. Eager attention needs 18 GB."""
    import torch
    from transformers import AutoModelForMaskedLM

    model = AutoModelForMaskedLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa")
    model.requires_grad_(False)

    def work(count: int = length) -> float:
        x = model.get_input_embeddings()(torch.tensor([_ids(count)])).requires_grad_()
        logit = model.decoder(model.head(model.model(inputs_embeds=x).last_hidden_state[0, count // 2])).max()
        torch.autograd.grad(logit, x)
        return float(logit.detach())

    work(8)
    return work
