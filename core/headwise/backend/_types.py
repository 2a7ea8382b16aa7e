"""The values that kernels take and return."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from headwise.backend._dropout import Dropout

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
    - `j >= first_key[n, i]`, int64 (N, Lq): where a window that skips pads starts, or Lk for a pad query;
    - `j <= p + ahead`, the far side of a two-sided window;
    - `j <= last_key[n, i]`, int64 (N, Lq): where such a window ends if it skips pads.

    Apart from a caller's own `mask`, nothing here has the size of the scores.
    """

    causal: bool = False
    window: int | None = None
    mask: Array | None = None
    key_mask: Array | None = None
    first_key: Array | None = None
    ahead: int | None = None
    last_key: Array | None = None

    @property
    def is_banded(self) -> bool:
        """Whether `causal`, `window` and `ahead` say it all."""
        return self.mask is None and self.key_mask is None and self.first_key is None and self.last_key is None

    @property
    def reach(self) -> int | None:
        """How many keys after its own a query may see, or None for all."""
        return 0 if self.causal else self.ahead

    @property
    def width(self) -> int | None:
        """The most keys that a query may see, or None if one side is open."""
        return None if self.window is None or self.reach is None else self.window + self.reach

    def key_range(self, rows: range, query_count: int, key_count: int) -> range:
        """The keys outside which the queries `rows` see nothing."""
        shift = key_count - query_count
        stop = key_count if self.reach is None else min(max(rows.stop + shift + self.reach, 0), key_count)
        return range(0 if self.window is None else max(rows.start + shift - self.window + 1, 0), stop)

    def tile(self, backend: ArrayLibrary, rows: range, keys: range, shift: int) -> Array | None:
        """A boolean array that broadcasts to (N, H, rows, keys), or None if all is visible. `shift` is Lk - Lq."""
        row_slice, key_slice = slice(rows.start, rows.stop), slice(keys.start, keys.stop)
        ahead = self.reach is not None and keys.stop - 1 > rows.start + shift + self.reach
        behind = self.window is not None and keys.start <= rows.stop - 1 + shift - self.window
        if self.is_banded and not ahead and not behind:
            return None
        key = backend.arange(keys.start, keys.stop)[None, None, None, :]
        own = backend.arange(rows.start + shift, rows.stop + shift)[None, None, :, None]
        terms = []
        if ahead:
            terms.append(key <= own + self.reach)
        if behind:
            terms.append(key > own - self.window)
        if self.mask is not None:
            terms.append(select(self.mask, slice(None), slice(None), row_slice, key_slice))
        if self.key_mask is not None:
            terms.append(self.key_mask[:, None, None, key_slice])
        if self.first_key is not None:
            terms.append(key >= self.first_key[:, None, row_slice, None])
        if self.last_key is not None:
            terms.append(key <= self.last_key[:, None, row_slice, None])
        visible = terms[0]
        for term in terms[1:]:
            visible = visible & term
        return visible


@dataclass(frozen=True)
class AttentionCall:
    """The operands of `softmax(scale * q k^T + bias) v`. Arrays may have any strides, and must not be written to.

    Query head h reads key/value head `h // (H / Hkv)`. The fields after `bias` belong to `options`, and are set only
    for kernels that declare them.
    """

    q: Array  # (N, H, Lq, D)
    k: Array  # (N, Hkv, Lk, D)
    v: Array  # (N, Hkv, Lk, Dv)
    scale: float
    visibility: Visibility = Visibility()
    bias: Array | None = None  # 4-D, broadcasts to (N, H, Lq, Lk); may hold -inf
    softcap: float | None = None  # the scaled score s becomes `softcap * tanh(s / softcap)`, before any bias
    sinks: Array | None = None  # (H,): one more score in each softmax, which has no value
    dropout: Dropout | None = None
    relative_bias: Array | None = None  # (H, Lq + Lk - 1): with p as in `Visibility`, key j gets column j - p + Lk - 1
    positions: Array | None = None  # int64 (N, Lk): `positions[n, j] - positions[n, p]` then stands for j - p there
    modified: bool = False  # in `attention_backward`, `tanh(x) / x` stands for the slope of the soft cap
    precise_output: bool = True  # false if no rule will divide by the output, so that 16-bit weights will do

    @property
    def options(self) -> frozenset[str]:
        """Which of "softcap", "sinks", "two_sided", "relative_bias" and "dropout" the call uses."""
        seen = self.visibility
        used = [name for name in ("softcap", "sinks", "relative_bias", "dropout") if getattr(self, name) is not None]
        if seen.ahead is not None or seen.last_key is not None or (seen.window is not None and not seen.causal):
            used.append("two_sided")
        return frozenset(used)

    @property
    def is_decoding_step(self) -> bool:
        """Whether there is one query for each head, which sees every key, and no bias or option."""
        seen = self.visibility
        sees_all = seen.is_banded and (seen.window is None or seen.window >= self.k.shape[2])
        return bool(self.q.shape[2] == 1 and sees_all and self.bias is None and not self.options)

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
                last_key=select(seen.last_key, samples),
            )
        dropout = self.dropout and replace(
            self.dropout,
            first_sample=self.dropout.first_sample + (samples.start or 0),
            first_head=self.dropout.first_head + heads.start,
        )
        return replace(
            self,
            q=self.q[samples, heads, ...],
            k=self.k[samples, kv_heads, ...],
            v=self.v[samples, kv_heads, ...],
            visibility=seen,
            bias=select(self.bias, samples, heads),
            sinks=select(self.sinks, heads),
            dropout=dropout,
            relative_bias=select(self.relative_bias, heads),
            positions=select(self.positions, samples),
        )


class AttentionSignals(NamedTuple):
    """Gradients or relevance, each in the shape of its operand. The two biases' are None unless they were asked for."""

    q: Array
    k: Array
    v: Array
    bias: Array | None = None
    sinks: Array | None = None
    relative_bias: Array | None = None

    def cast(self, backend: ArrayLibrary, dtype: Any) -> AttentionSignals:
        return AttentionSignals._make(None if signal is None else backend.cast(signal, dtype) for signal in self)
