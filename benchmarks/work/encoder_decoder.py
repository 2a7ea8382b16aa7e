"""Explaining the first token that Flan-T5-small writes. transformers has no rules, so the answer is the logit."""

import numpy as np

from benchmarks.work import Work

MODEL = "google/flan-t5-small"


def _source(length: int) -> list[int]:
    return [*np.random.default_rng(0).integers(100, 20_000, length - 1).tolist(), 1]


def explain(device: str, length: int) -> Work:
    from headwise_models import load

    model, source = load(MODEL, device=device), _source(length)
    return lambda: model.explain(source, score="logit").score


def both_ways_transformers(attention: str, length: int) -> Work:
    """The gradient goes to the embeddings alone."""
    import torch
    from transformers import AutoModelForSeq2SeqLM

    model = AutoModelForSeq2SeqLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation=attention)
    model.requires_grad_(False)
    ids = torch.tensor([_source(length)]), torch.tensor([[model.config.decoder_start_token_id]])

    def work() -> float:
        x, y = (model.get_input_embeddings()(each).requires_grad_() for each in ids)
        logit = model(inputs_embeds=x, decoder_inputs_embeds=y, use_cache=False).logits[0, -1].max()
        torch.autograd.grad(logit, [x, y])
        return float(logit.detach())

    return work
