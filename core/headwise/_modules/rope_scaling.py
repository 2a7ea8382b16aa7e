"""RoPE's frequencies, and the schemes that stretch them for longer contexts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise._checks import finite_number, one_of, positive_number
from headwise._errors import ConfigError, StateError

_ORIGINAL = "original_max_position_embeddings"
_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL),
    "yarn": ("factor", _ORIGINAL),
    "dynamic": ("factor", _ORIGINAL),
    "longrope": ("short_factor", "long_factor", _ORIGINAL),
}
_OPTIONAL = {
    "yarn": ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    "longrope": ("attention_factor", "factor"),
}


class _NotImplemented(ConfigError, NotImplementedError):
    """A scaling that may well be sound."""


def yarn_gain(factor: float, mscale: float = 1.0) -> float:
    """YaRN's correction of the attention temperature (Peng et al. 2023, Eq. 22)."""
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def _factors(name: str, given: object) -> list[float]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise ConfigError(f"{name} must be a list with a number for each pair of channels, got {given!r}")
    return [positive_number(f"each {name}", factor) for factor in given]


class Scaling:
    """A checked scaling, from a mapping with the keys of a checkpoint's `rope_scaling`."""

    def __init__(self, scaling: Mapping[str, Any] | None) -> None:
        if scaling is not None and not isinstance(scaling, Mapping):
            raise ConfigError(f"scaling must be a mapping like {{'rope_type': 'linear', 'factor': 2}}, got {scaling!r}")
        given = {key: value for key, value in (scaling or {}).items() if value is not None}
        kinds = [given.pop(key) for key in ("rope_type", "type") if key in given] or [None if given else "default"]
        if kinds[0] != kinds[-1]:
            raise ConfigError(f"RoPE scaling has two types: rope_type is {kinds[0]!r} and type is {kinds[1]!r}")
        if isinstance(kinds[0], str) and kinds[0] not in _REQUIRED:
            raise _NotImplemented(f"RoPE scaling's rope_type must be one of {', '.join(_REQUIRED)}, got {kinds[0]!r}")
        self.kind = one_of("RoPE scaling's rope_type", kinds[0], _REQUIRED)
        required = _REQUIRED[self.kind]
        if missing := [key for key in required if key not in given]:
            raise ConfigError(f"{self.kind} RoPE scaling needs {', '.join(missing)}")
        # The original context is a plain fact about a checkpoint, whether or not its scheme reads it.
        allowed = {*required, _ORIGINAL, *_OPTIONAL.get(self.kind, ())}
        if unknown := [str(key) for key in given if key not in allowed]:
            raise _NotImplemented(f"{self.kind} RoPE scaling does not implement {', '.join(unknown)}")
        self._truncate = bool(given.pop("truncate", True))
        self._by_pair = {key: _factors(key, given.pop(key)) for key in ("short_factor", "long_factor") if key in given}
        if self.kind == "longrope" and not given.keys() & {"factor", "attention_factor"}:
            raise ConfigError("longrope RoPE scaling needs attention_factor, or factor: the context over the original")
        self._values = {
            key: (finite_number if key.startswith("mscale") else positive_number)(key, value)
            for key, value in given.items()
        }
        if self.kind == "llama3" and given["high_freq_factor"] <= given["low_freq_factor"]:
            raise ConfigError(f"llama3 RoPE scaling needs high_freq_factor above low_freq_factor, got {dict(given)}")

    @property
    def is_steady(self) -> bool:
        """Whether the frequencies are the same at every length."""
        return self.kind not in ("dynamic", "longrope")

    @property
    def magnitude(self) -> float:
        """What cos and sin are multiplied by."""
        values = self._values
        if "attention_factor" in values:
            return values["attention_factor"]
        if self.kind == "longrope":
            return math.sqrt(1 + math.log(max(values["factor"], 1), max(values[_ORIGINAL], 2)))
        if self.kind != "yarn":
            return 1.0
        if values.get("mscale") and values.get("mscale_all_dim"):
            return yarn_gain(values["factor"], values["mscale"]) / yarn_gain(values["factor"], values["mscale_all_dim"])
        return yarn_gain(values["factor"])

    def check_width(self, width: int) -> None:
        for key, factors in self._by_pair.items():
            if len(factors) != width // 2:
                raise ConfigError(f"{key} must have a number for each of RoPE's {width // 2} pairs, got {len(factors)}")

    def check_continues(self, seen: Any, positions: NDArray[np.int64]) -> None:
        """Refuse `positions` if they would change the frequencies of the `seen` cached tokens of each row."""
        if self.kind not in ("dynamic", "longrope"):
            return
        original, length = self._values[_ORIGINAL], positions.max(axis=-1, keepdims=True) + 1
        changes = (length > original) & (length > seen if self.kind == "dynamic" else seen <= original)
        if np.any(changes & (seen > 0)):
            raise StateError(
                f"{self.kind} RoPE scaling changes its frequencies past {original:.0f} tokens, so the cache no longer "
                f"holds at {length.max()}; run the whole sequence again, without a cache or with a new one"
            )

    def frequencies(self, theta: float, width: int, length: Any = 1) -> NDArray[np.float64]:
        """The angle per position of each of the `width / 2` pairs. `length`, the sequence's, broadcasts with them."""
        pair = np.arange(width // 2, dtype=np.float64)
        plain: NDArray[np.float64] = theta ** (-2 * pair / width)
        if self.kind == "default":
            return plain
        values = self._values
        if self.kind == "dynamic":  # theta grows so that the last pair is slowed by `stretch`
            stretch = 1 + values["factor"] * np.maximum(length / values[_ORIGINAL] - 1, 0)
            return np.asarray(plain / stretch ** (2 * pair / max(width - 2, 1)))
        if self.kind == "longrope":
            by_pair = self._by_pair
            return plain / np.where(length > values[_ORIGINAL], by_pair["long_factor"], by_pair["short_factor"])
        slowed = np.ones_like(plain)  # how far each pair goes from its plain frequency to that over the factor
        if self.kind == "llama3":
            rotations, high = values[_ORIGINAL] * plain / math.tau, values["high_freq_factor"]
            slowed = np.clip((high - rotations) / (high - values["low_freq_factor"]), 0, 1)
        elif self.kind == "yarn":
            first, last = (
                width / 2 * math.log(values[_ORIGINAL] / (count * math.tau), theta)  # the pair that rotates so often
                for count in (values.get("beta_fast", 32), values.get("beta_slow", 1))
            )
            if self._truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, width - 1)
            slowed = np.clip((pair - first) / ((last - first) or 0.001), 0, 1)
        return plain * (1 - slowed + slowed / values["factor"])
