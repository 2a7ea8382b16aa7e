"""Token types, by which BERT tells the two texts of a pair apart."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from headwise import to_numpy
from headwise_models._errors import PromptError
from headwise_models._text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Segments:
    """Of `count` types, a token has the first up to and including the first `separator`, and the `second` after it."""

    count: int
    separator: int | None
    second: int

    @classmethod
    def of(cls, count: int, tokenizer: Tokenizer | None, config_separator: object) -> Self | None:
        """None for a model that has only one type, or none."""
        if count < 2:
            return None
        separator = config_separator if isinstance(config_separator, int) else None
        if tokenizer is None:
            return cls(count, separator, 1)
        pair = tokenizer.backend_tokenizer.encode("", "")  # only what goes around two texts
        if pair.ids and pair.ids[-1] in pair.ids[:-1]:  # it ends both texts
            separator = pair.ids[-1]
        elif (named := tokenizer.special_token_id("sep_token")) is not None:
            separator = named
        inputs = tokenizer.config.get("model_input_names")
        has_types = inputs is None or "token_type_ids" in inputs
        return cls(count, separator, min(max(pair.type_ids, default=1), count - 1) if has_types else 0)

    def types(self, ids: NDArray[np.int64], real: NDArray[np.bool_] | bool = True) -> NDArray[np.int64]:
        """(N, L) ids -> (N, L) types. A pad separates nothing, whatever its id."""
        real = np.broadcast_to(real, ids.shape)
        if self.separator is None and self.second and any(map(_ends_twice, ids, real)):
            warnings.warn(
                "this checkpoint does not say which token separates a pair, so every token has the first type; if "
                "the prompt is a pair, copy in the tokenizer, or set sep_token_id in config.json",
                stacklevel=2,
            )
        separates = (ids == self.separator) & real
        return np.where((np.cumsum(separates, axis=1) > separates) & real, self.second, 0)

    def of_prompt(self, ids: Sequence[int]) -> list[int]:
        return list(self.types(np.array([ids]))[0].tolist())


def _ends_twice(ids: NDArray[np.int64], real: NDArray[np.bool_]) -> bool:
    """Whether a row's last token also comes earlier, as a pair's does."""
    return bool(np.isin(ids[real][-1:], ids[real][:-1]).any())


def checked_types(types: Any, shape: tuple[int, ...], segments: Segments | None) -> NDArray[np.int64]:
    """A caller's own `token_type_ids`."""
    host, count = to_numpy(types), 1 if segments is None else segments.count
    if host.dtype.kind not in "iu" or host.shape != shape:
        raise PromptError(f"token_type_ids must be integers of shape {shape}, got {host.dtype} of shape {host.shape}")
    if (outside := host[(host < 0) | (host >= count)]).size:
        raise PromptError(f"token_type_ids has {outside[0]}, but this model's types are 0 to {count - 1}")
    return host.astype(np.int64)
