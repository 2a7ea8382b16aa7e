"""Writes inputs and reads results, in the current folder."""

import json
from pathlib import Path

import numpy as np


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def write_prompts(count, name="in.jsonl"):
    """Prompts of 1 to 60 tokens, in no order of length."""
    rng = np.random.default_rng(0)
    prompts = ["".join(rng.choice(list("abcdefgh"), rng.integers(1, 61))) for _ in range(count)]
    write(name, "".join(json.dumps({"id": index, "prompt": prompt}) + "\n" for index, prompt in enumerate(prompts)))
    return prompts


def results(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]
