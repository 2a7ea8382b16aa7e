"""Hard values, at the magnitudes that checkpoints hold. docs/reference/conformance.md has the measurements."""

import math

import numpy as np

from headwise_conformance._subjects import Hosts
from headwise_conformance._trial import Host, Trial

SIGNALS = {"usual": 0, "faint": -26, "strong": 20}
"""The power of two by which the signal of a reverse pass is scaled. float16 gradients go a quarter as far."""

OF_ATTENTION = ("ramp", "spike", "sink", "peaked", "high", "low", "far", "outliers", "flat")


def with_outliers(trial: Trial, x: Host, channel: float = 100.0, massive: float = 2e4) -> Host:
    """A few channels are `channel` times as large in every token, and two are `massive` in two tokens.

    Past float16, which cannot hold it, the massive value is ten times as large, as in T5's larger relatives.
    """
    x, width = x.copy(), x.shape[-1]
    x[..., 3 % width :: 97] = channel * (0.5 + x[..., 3 % width :: 97] / 4)
    tokens = x.reshape(-1, width)
    peak = massive * (1 if trial.dtype == "float16" else 10)
    tokens[0, 2 * width // 3], tokens[len(tokens) // 2, width - 1] = peak, -peak / 2
    return trial.rounded(tokens.reshape(x.shape))


def with_nan(x: Host) -> Host:
    """One token, in the middle, is NaN throughout."""
    tokens = x.reshape(-1, x.shape[-1]).copy()
    tokens[len(tokens) // 2] = np.nan
    return tokens.reshape(x.shape)


def last_token_only(signal: Host) -> Host:
    """As the signal of one prediction starts out."""
    return signal * (np.arange(signal.shape[-2]) == signal.shape[-2] - 1)[:, None] if signal.ndim > 1 else signal


def shape_attention(profile: str, hosts: Hosts, scale: float, trial: Trial) -> None:
    """Change q, k and v in place. Most profiles add an offset to each key's scores, through channel 0."""
    q, k, v = hosts["q"], hosts["k"], hosts.get("v", np.zeros((1, 1, 1, 1)))
    keys = k.shape[2]
    # The offset of each key, and the factors on it, which take turns among heads and queries.
    offsets: dict[str, tuple[Host, tuple[float, ...]]] = {
        "ramp": (np.linspace(0, 365, keys), (1, -1, 0.25)),
        "spike": (205.0 * (np.arange(keys) == 4 * keys // 5), (1, 0.125, 0.5, 0.03125, 0)),
        "sink": ((math.log(keys) + 4) * (np.arange(keys) == 0), (1, 1.5, 0.75, 3, 8)),
        "high": (np.full(keys, 120.0), (1,)),  # exp() of this overflows float32
        "low": (np.full(keys, -120.0), (1,)),
        "far": (np.full(keys, 1.8e5), (-1, 1)),
    }
    if profile in offsets:
        offset, factors = offsets[profile]
        turns = np.add.outer(np.arange(q.shape[1]), np.arange(q.shape[2])[::-1]) % len(factors)
        root = math.sqrt(abs(offset).max() / abs(scale))
        q[..., 0], k[..., 0] = root * np.take(factors, turns), offset / (scale * root)
    if profile == "sink":
        v[:, :, 0] *= 0.03
    elif profile == "peaked":
        q *= 40
    elif profile == "outliers":
        q[..., 3::29] *= 4
        k[..., 1::29] += 60
        k[:, :, keys // 3] *= 3
        q[:, :, q.shape[2] // 2] *= 47
        v[...] = with_outliers(trial, v, 3, 60)
    elif profile == "flat":  # long sums of equal terms
        q *= 0.05
        v += 20
        q[:, :, 1:2], k[:, :, keys // 2], v[:, :, v.shape[2] // 3] = 0, 0, 0  # for a kernel that divides by a norm
    for x in (q, k, v):
        x[...] = trial.rounded(x)
