"""Token types, by which BERT tells the two texts of a pair apart."""

import warnings
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from headwise import to_numpy
from headwise_models._arrays import Flags, Integers
from headwise_models._errors import PromptError
from headwise_models._text.tokenizer import Tokenizer, Tokens


@dataclass(frozen=True)
class TokenTypes:
    """Of `count` types, a token has the first up to and including the first `separator`, and the `second` after it."""

    count: int
    separator: int | None = None
    second: int = 0

    @classmethod
    def of(cls, count: int, tokenizer: Tokenizer | None, sep_token_id: object) -> Self:
        if count < 2:
            return cls(1)
        separator = sep_token_id if isinstance(sep_token_id, int) else None
        if tokenizer is None:
            return cls(count, separator, 1)
        pair = tokenizer.backend_tokenizer.encode("", "")  # only what goes around two texts
        if pair.ids and pair.ids[-1] in pair.ids[:-1]:  # it ends both texts
            separator = pair.ids[-1]
        elif (named := tokenizer.special_token_id("sep_token")) is not None:
            separator = named
        # transformers' generic tokenizer gives types only if its config asks for them.
        is_generic = tokenizer.config.get("tokenizer_class") in ("TokenizersBackend", "PreTrainedTokenizerFast")
        inputs = tokenizer.config.get("model_input_names", () if is_generic else None)
        has_types = inputs is None or "token_type_ids" in inputs
        return cls(count, separator, min(max(pair.type_ids, default=1), count - 1) if has_types else 0)

    def added_to(self, tokens: Tokens, given: Any) -> Tokens:
        """A prompt with its types: the caller's, or else those of its pair, or else those that its ids show."""
        ids, is_text = np.array([tokens.ids]), tokens.is_template is not None
        if given is None and tokens.segments is not None:
            given = np.minimum(tokens.types or 0, self.second)
        elif given is None and is_text and self.second and self.separator in ids[0, ~np.array(tokens.is_template)]:
            raise PromptError(
                "the prompt has a separator token in it, and models are tuned both ways on such a text. For two token "
                "types, give the second text as pair= (--pair); for one, add token_type_ids=0 (--token-type-ids 0)"
            )
        types = self.for_ids(ids, np.ones(ids.shape, bool), given if np.ndim(given) == 0 else to_numpy(given)[None])
        return tokens._replace(types=None if types is None else types[0].tolist())

    def for_ids(self, ids: Integers, mask: Flags, given: Any) -> Integers | None:
        """(N, L) ids -> (N, L) types, or None if the model has only one. A pad separates nothing, whatever its id."""
        if given is not None:
            checked = self._checked(to_numpy(given), ids.shape)
            return checked if self.count > 1 else None
        if self.count < 2:
            return None
        if self.separator is None and self.second and any(map(_ends_twice, ids, mask)):
            warnings.warn(
                "this checkpoint does not say which token separates a pair, so every token has the first type, as in "
                "transformers; if the prompt is a pair, give token_type_ids, or set sep_token_id in config.json",
                stacklevel=2,
            )
        separates = (ids == self.separator) & mask
        return np.where((np.cumsum(separates, axis=1) > separates) & mask, self.second, 0)

    def _checked(self, types: Integers, shape: tuple[int, ...]) -> Integers:
        if types.dtype.kind not in "iu" or types.shape not in ((), shape):
            raise PromptError(
                f"token_type_ids must be integers of shape {shape}, got {types.dtype} of shape {types.shape}"
            )
        if (outside := types[(types < 0) | (types >= self.count)]).size:
            raise PromptError(f"token_type_ids has {outside[0]}, but this model's types are 0 to {self.count - 1}")
        return np.broadcast_to(types, shape).astype(np.int64)


def _ends_twice(ids: Integers, mask: Flags) -> bool:
    """Whether a row's last token also comes earlier, as a pair's does."""
    return bool(np.isin(ids[mask][-1:], ids[mask][:-1]).any())
