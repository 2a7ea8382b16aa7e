"""The values that kernels take and return."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

if TYPE_CHECKING:
    from headwise.backend._arrays import ArrayLibrary

Array: TypeAlias = Any
"""A backend's own array."""


def select(array: Array | None, *parts: slice) -> Array | None:
    """Slice the leading axes of an array that may be absent, leaving alone the axes that broadcast."""
    if array is None:
        return None
    return array[(*(slice(None) if size == 1 else part for size, part in zip(array.shape, parts, strict=False)), ...)]


@dataclass(frozen=True)
class Visibility:
    """Which keys each query sees. Query i of sample n sees key j when all of these hold, with `p = i + Lk - Lq`:

    - `j <= p`, if `causal`;
    - `j > p - window`, if there is a `window`;
    - `mask[n, h, i, j]`, a boolean 4-D array that broadcasts to the scores;
    - `key_mask[n, j]`, boolean (N, Lk): false at pads;
    - `j >= first_key[n, i]`, int64 (N, Lq): where a window that skips pads starts, or Lk for a pad query.

    Apart from a caller's own `mask`, nothing here has the size of the scores.
    """

    causal: bool = False
    window: int | None = None
    mask: Array | None = None
    key_mask: Array | None = None
    first_key: Array | None = None

    @property
    def is_banded(self) -> bool:
        """Whether `causal` and `window` say it all."""
        return self.mask is None and self.key_mask is None and self.first_key is None

    def key_range(self, rows: range, query_count: int, key_count: int) -> range:
        """The keys outside which the queries `rows` see nothing."""
        shift = key_count - query_count
        stop = max(rows.stop + shift, 0) if self.causal else key_count
        return range(0 if self.window is None else max(rows.start + shift - self.window + 1, 0), stop)

    def tile(self, backend: ArrayLibrary, rows: range, keys: range, shift: int) -> Array | None:
        """A boolean array that broadcasts to (N, H, rows, keys), or None if all is visible. `shift` is Lk - Lq."""
        row_slice, key_slice = slice(rows.start, rows.stop), slice(keys.start, keys.stop)
        ahead = self.causal and keys.stop - 1 > rows.start + shift
        behind = self.window is not None and keys.start <= rows.stop - 1 + shift - self.window
        if self.is_banded and not ahead and not behind:
            return None
        key = backend.arange(keys.start, keys.stop)[None, None, None, :]
        own = backend.arange(rows.start + shift, rows.stop + shift)[None, None, :, None]
        terms = []
        if ahead:
            terms.append(key <= own)
        if behind:
            terms.append(key > own - self.window)
        if self.mask is not None:
            terms.append(select(self.mask, slice(None), slice(None), row_slice, key_slice))
        if self.key_mask is not None:
            terms.append(self.key_mask[:, None, None, key_slice])
        if self.first_key is not None:
            terms.append(key >= self.first_key[:, None, row_slice, None])
        visible = terms[0]
        for term in terms[1:]:
            visible = visible & term
        return visible


@dataclass(frozen=True)
class AttentionCall:
    """The operands of `softmax(scale * q k^T + bias) v`. Arrays may have any strides, and must not be written to.

    Query head h reads key/value head `h // (H / Hkv)`.
    """

    q: Array  # (N, H, Lq, D)
    k: Array  # (N, Hkv, Lk, D)
    v: Array  # (N, Hkv, Lk, Dv)
    scale: float
    visibility: Visibility = Visibility()
    bias: Array | None = None  # 4-D, broadcasts to (N, H, Lq, Lk); may hold -inf

    @property
    def is_decoding_step(self) -> bool:
        """Whether there is one query for each head, which sees every key, and no bias."""
        seen = self.visibility
        sees_all = seen.is_banded and (seen.window is None or seen.window >= self.k.shape[2])
        return bool(self.q.shape[2] == 1 and sees_all and self.bias is None)

    def query_heads(self, kv_heads: slice) -> slice:
        """The query heads that read `kv_heads`."""
        group = self.q.shape[1] // self.k.shape[1]
        return slice(kv_heads.start * group, kv_heads.stop * group)

    def part(self, samples: slice, kv_heads: slice) -> AttentionCall:
        """The same call on some samples and key/value heads. Nothing is copied."""
        heads, seen = self.query_heads(kv_heads), self.visibility
        if not seen.is_banded:
            seen = replace(
                seen,
                mask=select(seen.mask, samples, heads),
                key_mask=select(seen.key_mask, samples),
                first_key=select(seen.first_key, samples),
            )
        k, v = self.k[samples, kv_heads, ...], self.v[samples, kv_heads, ...]
        return AttentionCall(self.q[samples, heads, ...], k, v, self.scale, seen, select(self.bias, samples, heads))


class AttentionSignals(NamedTuple):
    """Gradients or relevance, each in the shape of its operand. `bias` is None unless it was asked for."""

    q: Array
    k: Array
    v: Array
    bias: Array | None = None
