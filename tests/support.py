"""What many tests share."""

import copy
import json
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import headwise as hw
from headwise._cli.main import build

ROOT = Path(__file__).parent.parent
DEVICES = ("reference", "numpy", "torch")


def figures(name):
    return json.loads((ROOT / "tests" / "data" / f"{name}.json").read_text(encoding="utf-8"))


def on(module, array):
    """Host data on a module's device, in its dtype."""
    return hw.asarray(array, device=module.backend, dtype=module.dtype)


def relative_error(found, expected):
    """The largest difference, as a share of the largest expected value. NaN gives NaN, which fails any bound."""
    found, expected = hw.to_numpy(found).astype(np.float64), hw.to_numpy(expected).astype(np.float64)
    assert found.shape == expected.shape
    return np.abs(found - expected).max() / (np.abs(expected).max() or 1.0)


ROUNDING_MULTIPLE = 8


def float32_check(peer, run):
    """A function that asserts that a float32 result equals `run(peer)`, but for rounding. `peer` is a torch module.

    How two float32 results differ depends on the CPU. So both are held to the peer's float64 result, and ours may be
    off by ROUNDING_MULTIPLE times as much as the peer's own. That counts as at least 4 ulp, since it can be lucky.
    """
    import torch

    wide = copy.deepcopy(peer).double()
    if hasattr(wide, "set_experts_implementation"):  # the others have no float64
        wide.set_experts_implementation("eager")
    with torch.no_grad():
        exact = run(wide)
        bound = ROUNDING_MULTIPLE * max(relative_error(run(peer), exact), 4 * np.finfo(np.float32).eps)

    def check(found):
        error = relative_error(found, exact)
        assert error < bound, f"{error:.2e} from float64, where the bound is {bound:.2e}"

    return check


def logits_check(peer, ids, **inputs):
    """`float32_check` for the logits of a transformers model."""
    import torch

    inputs = {name: torch.as_tensor(value) for name, value in {"input_ids": ids, **inputs}.items()}
    return float32_check(peer, lambda model: model(**inputs).logits)


def perturbed(module, seed=0):
    """Move every parameter, so that no bias is zero and no norm weight is one."""
    rng = np.random.default_rng(seed)
    module.load_state_dict({name: w + 0.2 * rng.normal(size=w.shape) for name, w in module.state_dict().items()})
    return module


def central_differences(loss, array, step=1e-5):
    """The gradient of `loss()` with respect to `array`, which is changed in place and put back."""
    gradient = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        kept = array[index]
        array[index] = kept + step
        above = loss()
        array[index] = kept - step
        below = loss()
        array[index] = kept
        gradient[index] = (above - below) / (2 * step)
    return gradient


def cached_logits(model, ids, caches, **options):
    """One call of a native language model, which goes on from `caches`."""
    network = model.pipeline.engine.network
    with hw.inference():
        return hw.to_numpy(network.head(network(network.embed(ids), caches=caches, **options)))


def run_command(*arguments, **options):
    """Run `headwise` in this process. The result has `exit_code`, `stdout` and `stderr`."""
    return CliRunner().invoke(build(), [str(argument) for argument in arguments], catch_exceptions=False, **options)
