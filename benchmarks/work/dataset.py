"""Explaining a file of short texts with DistilBERT. transformers has no rules, so the answer is each row's logit."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.work import Work
from benchmarks.work.models import passages

MODEL, ROWS = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", 1000


def _texts() -> list[str]:
    """Runs of 4 to 30 words, about as long as SST-2's sentences."""
    words, rng = " ".join(passages()).split(), np.random.default_rng(0)
    spans = zip(rng.integers(0, len(words) - 30, ROWS), rng.integers(4, 31, ROWS), strict=True)
    return [" ".join(words[start : start + count]) for start, count in spans]


def explain(device: str) -> Work:
    """From a file to a file."""
    from headwise_models import explain_dataset, load

    model, lines = load(MODEL, device=device), "".join(json.dumps({"prompt": text}) + "\n" for text in _texts())

    def work() -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            prompts, results = Path(folder, "prompts.jsonl"), Path(folder, "results.jsonl")
            prompts.write_text(lines)
            explain_dataset(model, prompts, results, score="logit")
            return [json.loads(line)["score"] for line in results.read_text().splitlines()]

    return work


def both_ways_transformers(batch_size: int) -> Work:
    """Input times gradient, in batches of like length. It reads and writes no file."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model = AutoModelForSequenceClassification.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    tokenizer, texts = AutoTokenizer.from_pretrained(MODEL), _texts()

    def work() -> object:
        ids, scores = tokenizer(texts).input_ids, torch.empty(ROWS)
        for rows in torch.tensor(list(map(len, ids))).argsort().split(batch_size):
            batch = tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt")
            x = model.get_input_embeddings()(batch.input_ids).requires_grad_()
            logits = model(inputs_embeds=x, attention_mask=batch.attention_mask).logits.amax(-1)
            (x * torch.autograd.grad(logits.sum(), x)[0]).sum(-1)
            scores[rows] = logits.detach()
        return scores

    return work
