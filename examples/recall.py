"""Train each attention layer to recall a value by its key, and see whether relevance finds the token that held it.

Each context token is a key with a value, and no key comes twice. The last token is one of those keys alone, and the
answer is its value. Training uses headwise's own backward pass.
"""

import argparse
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import headwise as hw
from headwise_models import from_module

KEYS, VALUES, LENGTH, WIDTH, BATCH = 32, 16, 24, 48, 32
WINDOW, SHIFT = 12, 6


def slowly_forgetting_delta_net(**options: Any) -> hw.Module:
    """With its decay gate near one half, as it starts, the layer keeps too little of the context to learn from."""
    layer = hw.GatedDeltaNet(WIDTH, 32, 16, num_heads=2, bias=True, **options)
    dict(layer.named_parameters())["alpha_proj.bias"].data += 6  # sigmoid(6) = 0.9975
    return layer


LAYERS: dict[str, Callable[..., hw.Module]] = {
    "MultiHeadAttention": partial(hw.MultiHeadAttention, WIDTH, 2, causal=True),
    "MLA": partial(hw.MLA, WIDTH, 32, 2, causal=True),
    "EGMLA": partial(hw.EGMLA, WIDTH, 32, 2, 2, causal=True),
    "ShiftedWindowAttention": partial(hw.ShiftedWindowAttention, WIDTH, 2, WINDOW, SHIFT),
    "GatedDeltaNet": slowly_forgetting_delta_net,
}
METHODS: dict[str, dict[str, Any]] = {
    "AttnLRP": {},
    "gradient x input": {"rules": {"*": hw.ops.TrueGradient()}},
    "CP-LRP": {"attention": "cplrp"},
}

Floats = NDArray[np.float32]


class Cases(NamedTuple):
    x: Floats  # (N, LENGTH, KEYS + VALUES): a one-hot key beside a one-hot value
    answers: NDArray[np.int64]
    planted: NDArray[np.int64]  # the place of the token that holds the answer


def draw(rng: np.random.Generator, count: int, layer: str) -> Cases:
    places = np.arange(LENGTH - 1)
    if layer == "ShiftedWindowAttention":  # the last token sees only the window at the seam
        places = places[(places < SHIFT) | (places >= LENGTH - WINDOW + SHIFT)]
    rows, planted = np.arange(count), rng.choice(places, count)
    keys = rng.permuted(np.tile(np.arange(KEYS), (count, 1)), axis=1)[:, :LENGTH]
    values = rng.integers(VALUES, size=(count, LENGTH))
    keys[:, -1] = keys[rows, planted]
    x = np.concatenate([np.eye(KEYS, dtype=np.float32)[keys], np.eye(VALUES, dtype=np.float32)[values]], axis=2)
    x[:, -1, KEYS:] = 0
    return Cases(x, values[rows, planted], planted)


def last_logits(model: hw.Module, cases: Cases) -> Floats:
    return hw.to_numpy(model(hw.asarray(cases.x, device=model.device)))[:, -1]


def on_last_token(model: hw.Module, signal: NDArray[np.floating]) -> object:
    """(N, VALUES) -> a signal for the model's whole output."""
    whole = np.zeros((len(signal), LENGTH, VALUES), np.float32)
    whole[:, -1] = signal
    return hw.asarray(whole, device=model.device)


def train(model: hw.Module, layer: str, rng: np.random.Generator, steps: int) -> None:
    """Adam on the cross-entropy of the last token, with fresh cases at every step."""
    moments = dict.fromkeys(model.parameters(), (0.0, 0.0))
    for step in range(1, steps + 1):
        cases = draw(rng, BATCH, layer)
        logits = last_logits(model, cases)
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        error = odds / odds.sum(axis=1, keepdims=True) - np.eye(VALUES)[cases.answers]
        model.zero_grad()
        model.backward(on_last_token(model, error / BATCH))
        rate = 0.01 * min(1.0, 3 * (1 - step / (steps + 1)))
        for parameter, (mean, square) in moments.items():
            grad: Any = parameter.grad
            mean, square = 0.9 * mean + 0.1 * grad, 0.99 * square + 0.01 * grad**2
            moments[parameter] = mean, square
            parameter.data -= rate * mean / (1 - 0.9**step) / ((square / (1 - 0.99**step)) ** 0.5 + 1e-8)


def evaluate(model: hw.Module, cases: Cases) -> dict[str, float | None]:
    """The accuracy, and how often each method ranks the planted token first when the answer is right."""
    right, explainable = last_logits(model, cases).argmax(axis=1) == cases.answers, from_module(model)
    shares: dict[str, float | None] = {"accuracy": float(right.mean())}
    for method, options in METHODS.items():
        best = [e.relevance[:-1].argmax() for e in explainable.explain_batch(list(cases.x[right]), **options)]
        shares[method] = float(np.mean(best == cases.planted[right])) if best else None
    return shares


def run(layer: str, steps: int, seed: int, device: str | None) -> dict[str, float | None]:
    model = hw.Sequential(
        hw.Linear(KEYS + VALUES, WIDTH, bias=False, seed=3 * seed, device=device),
        LAYERS[layer](seed=3 * seed + 1, device=device),
        hw.Linear(WIDTH, VALUES, bias=False, seed=3 * seed + 2, device=device),
    )
    rng = np.random.default_rng(seed)
    unseen = draw(rng, 1000, layer)
    train(model, layer, rng, steps)
    return evaluate(model, unseen)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layer", action="append", choices=LAYERS, help="may be repeated; by default all five")
    parser.add_argument("--steps", type=int, default=800, help="training steps for each layer (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", help="such as numpy, torch or cuda")
    parser.add_argument("--json", action="store_true", help="print shares from 0 to 1, as one JSON object")
    options = parser.parse_args(arguments)
    if min(options.steps, options.seed) < 0:
        parser.error("--steps and --seed must not be negative")

    results = {}
    for layer in options.layer or LAYERS:
        print(f"training {layer}", file=sys.stderr)
        try:
            results[layer] = run(layer, options.steps, options.seed, options.device)
        except hw.HeadwiseError as error:
            parser.error(str(error))
    if options.json:
        print(json.dumps(results))
        return
    print(f"{'layer':<22}" + "".join(f"{column:>18}" for column in next(iter(results.values()))))
    for layer, shares in results.items():
        print(f"{layer:<22}" + "".join(f"{'-' if s is None else f'{s:.1%}':>18}" for s in shares.values()))


if __name__ == "__main__":
    main()
