"""Padding and caches, for layers over (N, L, d_model)."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

import headwise as hw
from headwise_conformance._case import ALL, FULL_PRECISION, case
from headwise_conformance._checks.signals import SEEDED, noise_like, seeded
from headwise_conformance._subjects import Hosts, Layer, on_host
from headwise_conformance._trial import Host, Trial

_SPLITS = ((3, 2, 4), (1, 1, 2, 5), (1,) * 9, (9,), (5, 1, 1, 2))
_PADS = {  # 1 is a real token
    "mixed": ("0011111", "1111100", "1100101", "1111111"),
    "alone": ("0011011",),
    "empty_row": ("1101111", "0000000"),
}


def _real(rows: Sequence[str]) -> Host:
    return np.array([[digit == "1" for digit in row] for row in rows])


def _tokens(trial: Trial, layer: Layer, batch: int, length: int) -> Hosts:
    return layer.draw(trial) | {"x": trial.normal(batch, length, layer.shape[-1])}


def _one_pass(trial: Trial, layer: Layer, hosts: Hosts, x: Host) -> Host:
    return trial.reference.get(layer.run(trial.reference, hosts | {"x": x}).outputs["output"])


def padding(layer: Layer, dtypes: Sequence[str] = ALL) -> None:
    """In all three passes, real tokens come out as in the unpadded run, and pads full of NaN get nothing."""

    def check(real: Host, trial: Trial) -> None:
        hosts, reference, kept = _tokens(trial, layer, *real.shape), trial.reference, real[..., None]
        padded = hosts | {"x": np.where(kept, hosts["x"], np.nan)}
        run = layer.start(trial, layer.put(trial, padded), padding_mask=real)
        noise = noise_like(trial, run)["output"] * kept
        output, relevance = np.zeros_like(noise), np.zeros_like(hosts["x"])
        gradients = {name: np.zeros_like(host) for name, host in hosts.items()}
        for row in np.flatnonzero(real.any(axis=1)):
            tokens, signal = (row, real[row]), {"output": noise[row, real[row]][None]}
            alone = layer.run(reference, hosts | {"x": hosts["x"][tokens][None]})
            assert alone.relevance is not None
            output[tokens] = alone.outputs["output"][0]
            relevance[tokens] = alone.relevance(seeded(reference, alone, signal), SEEDED)["x"][0]
            each = alone.backward(signal)
            gradients["x"][tokens] = each.pop("x")[0]
            for name, gradient in each.items():
                gradients[name] += gradient
        assert run.relevance is not None
        trial.finite("output", run.outputs["output"])
        trial.close("output of real tokens", trial.get(run.outputs["output"]) * kept, output)
        trial.all_close("gradient of", run.backward({"output": trial.put(noise)}), gradients, "backward")
        found = run.relevance(seeded(trial, run, {"output": noise}), SEEDED)
        trial.close("relevance of x", found["x"], relevance, "relevance")

    for name, rows in _PADS.items():
        case(f"masks/{layer.name}/padding.{name}", dtypes, layer.shape[-1])(partial(check, _real(rows)))


def pads_hidden(layer: Layer, dtypes: Sequence[str] = ALL) -> None:
    """What a pad holds reaches no real token. For layers whose pads keep their places, on inputs of any rank."""

    @case(f"masks/{layer.name}/pads_hidden", dtypes, layer.size)
    def _(trial: Trial) -> None:
        hosts, reference = layer.draw(trial), trial.reference
        real = trial.rng.random(layer.shape[:-1]) < 0.7
        kept = real[..., None]
        corrupted = hosts | {"x": np.where(kept, hosts["x"], np.nan)}
        found = layer.start(trial, layer.put(trial, corrupted), padding_mask=real)
        expected = layer.start(reference, layer.put(reference, hosts), padding_mask=real)
        assert found.relevance is not None
        assert expected.relevance is not None
        noise = {"output": noise_like(trial, found)["output"] * kept}
        trial.all_close("", found.outputs, on_host(reference, expected.outputs), "forward")
        gradients = found.backward(layer.put(trial, noise))
        trial.all_close("gradient of", gradients, on_host(reference, expected.backward(noise)), "backward")
        trial.equal("gradient of pads", trial.get(gradients["x"])[~real], 0)
        truth = on_host(reference, expected.relevance(seeded(reference, expected, noise), SEEDED))
        trial.all_close("relevance of", found.relevance(seeded(trial, found, noise), SEEDED), truth, "relevance")


def caching(layer: Layer, dtypes: Sequence[str] = ALL, *, long_splits: Sequence[Sequence[int]] = ()) -> None:
    """Any split into calls equals one uncached pass, also with pads, copies, selected rows and the module's own cache.

    The layer must be causal, and its `build` must take `use_cache=`. `long_splits` adds lengths of calls to try.
    """
    width, prefix = layer.shape[-1], f"cache/{layer.name}"
    case(f"{prefix}/splits", dtypes, width)(partial(_splits, layer, _SPLITS))
    for split in long_splits:
        case(f"{prefix}/split.{'+'.join(map(str, split))}", dtypes, sum(split))(partial(_splits, layer, [split]))
    case(f"{prefix}/padded", dtypes, width)(partial(_padded_splits, layer))
    for name, check in (("own", _own_cache), ("copy", _copy), ("select", _select), ("refusals", _refusals)):
        case(f"{prefix}/{name}", [dtype for dtype in dtypes if dtype in FULL_PRECISION], width)(partial(check, layer))


def _run_in_calls(
    trial: Trial, module: Any, x: Host, split: Sequence[int], cache: Any, real: Host | None = None
) -> Host:
    parts = []
    for start, stop in pairwise(accumulate(split, initial=0)):
        mask = None if real is None else trial.put(real[:, start:stop])
        parts.append(trial.get(module(trial.put(x[:, start:stop]), cache=cache, padding_mask=mask)))
    return np.concatenate(parts, axis=1)


def _prepared(trial: Trial, layer: Layer, batch: int, length: int, **arguments: Any) -> tuple[Any, Hosts, Host]:
    hosts = _tokens(trial, layer, batch, length)
    return layer.module(trial, layer.put(trial, hosts), **arguments), hosts, _one_pass(trial, layer, hosts, hosts["x"])


def _splits(layer: Layer, splits: Sequence[Sequence[int]], trial: Trial) -> None:
    module, hosts, expected = _prepared(trial, layer, 2, sum(splits[0]))
    for split in splits:
        cache = module.new_cache()
        trial.close(
            f"output in calls of {tuple(split)}", _run_in_calls(trial, module, hosts["x"], split, cache), expected
        )
        trial.require(cache.offset == sum(split), f"offset must be {sum(split)}, got {cache.offset}")
    with hw.inference():
        trial.close(
            "output under inference()",
            _run_in_calls(trial, module, hosts["x"], splits[0], module.new_cache()),
            expected,
        )


def _padded_splits(layer: Layer, trial: Trial) -> None:
    for rows in (("001111111", "111001111", "110101011"), ("111001111",)):
        real = _real(rows)
        module, hosts, expected = _prepared(trial, layer, *real.shape)
        expected[~real] = 0
        for row, tokens in enumerate(real):
            expected[row, tokens] = _one_pass(trial, layer, hosts, hosts["x"][row, tokens][None])[0]
        x = np.where(real[..., None], hosts["x"], np.nan)
        for split in ((5, 1, 1, 2), (1, 1, 2, 5)):
            found = _run_in_calls(trial, module, x, split, module.new_cache(), real)
            trial.close(f"output of real tokens in calls of {split}", found * real[..., None], expected)


def _own_cache(layer: Layer, trial: Trial) -> None:
    module, hosts, expected = _prepared(trial, layer, 2, 7, use_cache=True)
    trial.close("output", _run_in_calls(trial, module, hosts["x"], (4, 1, 2), None), expected)
    trial.require(module.offset == 7, f"offset must be 7, got {module.offset}")
    module.clear_cache()
    trial.require(module.offset == 0, f"offset must be 0 after clear_cache(), got {module.offset}")
    trial.close("output after clear_cache()", _run_in_calls(trial, module, hosts["x"][1:], (2, 5), None), expected[1:])


def _copy(layer: Layer, trial: Trial) -> None:
    module, hosts, expected = _prepared(trial, layer, 2, 7)
    x, cache = hosts["x"], module.new_cache()
    other = np.concatenate([x[:, :4], trial.normal(*x[:, 4:].shape)], axis=1)
    _run_in_calls(trial, module, x, (4,), cache)
    branches = ("original", x, cache, expected), ("copy", other, cache.copy(), _one_pass(trial, layer, hosts, other))
    for step in range(4, 7):  # in turns, so that either would overwrite the other's entries if they shared any
        for name, tokens, each, truth in branches:
            found = _run_in_calls(trial, module, tokens[:, step:], (1,), each)
            trial.close(f"token {step} of the {name}", found, truth[:, step : step + 1], min_scale=abs(truth).max())


def _select(layer: Layer, trial: Trial) -> None:
    module, hosts, expected = _prepared(trial, layer, 3, 7)
    cache, rows = module.new_cache(), [2, 0, 0, 1]
    _run_in_calls(trial, module, hosts["x"], (4,), cache)
    before = cache.nbytes
    cache.select(rows)
    trial.require(3 * cache.nbytes == 4 * before > 0, f"nbytes went from {before} for 3 rows to {cache.nbytes} for 4")
    trial.close(
        "output of selected rows", _run_in_calls(trial, module, hosts["x"][rows, 4:], (1, 2), cache), expected[rows, 4:]
    )


def _refusals(layer: Layer, trial: Trial) -> None:
    module, hosts, expected = _prepared(trial, layer, 2, 7)
    x, cache = hosts["x"], module.new_cache()
    first = trial.put(_run_in_calls(trial, module, x, (4,), cache))
    with trial.raises(hw.StateError, "backward after a cached call"):
        module.backward(first)
    with trial.raises(hw.StateError, "relevance after a cached call"):
        module.propagate_relevance(first)
    with trial.raises(hw.ShapeError, "another batch size"):
        module(trial.put(x[:1]), cache=cache)
    with trial.raises(hw.ShapeError, "a padding mask of another length"):
        module(trial.put(x), cache=cache, padding_mask=trial.put(_real(("011", "111"))))
    with trial.raises(hw.ShapeError, "a row past the batch"):
        cache.select([2])
    trial.close("output after refused calls", _run_in_calls(trial, module, x[:, 4:], (3,), cache), expected[:, 4:])
