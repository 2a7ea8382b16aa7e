"""The results of forward passes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from headwise import ConfigError
from headwise_models._arrays import Flags, Floats, Integers, left_padded
from headwise_models._inputs import ModelInput

TokenAxes: TypeAlias = Mapping[str, Mapping[int, int]]  # for each stage, the source of the tokens on each such axis


@dataclass(frozen=True, kw_only=True, eq=False)
class RunResult:
    """What `run` returns. `result[name]` is a stage that was read, with its tokens on axis 1 and zeros at pads.

    Attributes:
        logits: (N, vocabulary) at the last token, (N, labels), or (N, L, labels) if each token has its own.
        stages: those that were read, by name, in the order of the run.
        token_ids, padding_mask, tokens: (N, L), padded on the left as the stages are. The mask is true for real tokens,
            and a pad's text is empty. They are the source's in an encoder-decoder, and None for an image or a sound.
    """

    logits: Floats = field(repr=False)
    stages: Mapping[str, Floats] = field(repr=False)
    token_ids: Integers | None = None
    padding_mask: Flags | None = field(default=None, repr=False)
    tokens: list[list[str]] | None = field(default=None, repr=False)
    _token_axes: TokenAxes = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, inputs: Sequence[ModelInput], logits: Floats, stages: Mapping[str, Floats], axes: TokenAxes) -> Self:
        if not inputs[0].input_ids:
            return cls(logits=logits, stages=stages, _token_axes=axes)
        ids, mask = left_padded([each.input_ids for each in inputs])
        texts = [[""] * (ids.shape[1] - len(x.input_ids)) + x.tokens.texts[: len(x.input_ids)] for x in inputs]
        return cls(logits=logits, stages=stages, token_ids=ids, padding_mask=mask, tokens=texts, _token_axes=axes)

    def mean(self, name: str) -> Floats:
        """A stage's mean over all rows and all their real tokens, as a value for `Set`."""
        x, axes = self[name], self._token_axes[name]
        if len(axes) > 1:
            raise ConfigError(f"{name!r} has an axis of queries and one of keys, so it has no mean over tokens")
        if axes.get(1) == 0 and self.padding_mask is not None:
            return np.asarray(x[self.padding_mask].mean(axis=0, dtype=np.float64), x.dtype)
        return np.asarray(x.mean(axis=(0, *axes), dtype=np.float64), x.dtype)

    def __getitem__(self, name: str) -> Floats:
        if name not in self.stages:
            raise _NotReadError(f"{name!r} was not read: name it in read=. This run has {list(self.stages)!r:.300}")
        return self.stages[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stages)


class _NotReadError(ConfigError, KeyError):
    __str__ = Exception.__str__  # a KeyError would put its message in quotes


class LensLayer(NamedTuple):
    """The likeliest tokens or labels if the model ended after `layer`, likeliest first, and all of its logits."""

    layer: int
    tokens: list[str]
    ids: list[int]
    probabilities: list[float]
    logits: Floats

    def __repr__(self) -> str:
        shares = [f" {share:.1%}" for share in self.probabilities] or [""] * len(self.tokens)
        return f"<layer {self.layer}: {', '.join(f'{t!r}{s}' for t, s in zip(self.tokens, shares, strict=True))}>"


class Lens(list[LensLayer]):
    """What `lens` returns. It prints a line for each run of layers that agree on the likeliest."""

    def __repr__(self) -> str:
        lines = []
        for token, (first, *rest) in ((key, list(run)) for key, run in groupby(self, lambda each: each.tokens[0])):
            last = (rest or [first])[-1]
            layers = f"layers {first.layer} to {last.layer}" if rest else f"layer {first.layer}"
            lines.append(f"{layers}: {token!r}" + "".join(f" {share:.1%}" for share in last.probabilities[:1]))
        return "\n".join(lines)


@dataclass(frozen=True)
class Generation:
    """The new text and the new ids. An end-of-text token that stopped it is in `token_ids` alone."""

    text: str
    token_ids: list[int]


class HeadWeights(NamedTuple):
    """A layer's projections by head: `q`, `k` and `v` are (H, width, D), and `o` is (H, D, width).

    Query heads that share a key and a value each have a copy. Biases and norms are not folded in.
    """

    q: Floats
    k: Floats
    v: Floats
    o: Floats

    @classmethod
    def from_projections(cls, q: Floats, k: Floats, v: Floats, o: Floats, heads: int) -> Self:
        """From weights that are (out, in), as torch's `Linear` holds them."""
        by_head = [x.reshape(len(k) * heads // len(q) if x is not q else heads, -1, x.shape[1]) for x in (q, k, v)]
        q, k, v = (np.repeat(x, heads // len(x), axis=0).transpose(0, 2, 1) for x in by_head)
        return cls(q, k, v, o.reshape(len(o), heads, -1).transpose(1, 2, 0))


class Answer(str):
    """The text of a span, `context[start:end]`.

    Attributes:
        score: its start logit plus its end logit.
        no_answer_score: the same for the first token. A model that was taught to abstain does so by a higher one.
        probability: that of its start times that of its end, among the context's tokens and that first one.
    """

    start: int
    end: int
    score: float
    no_answer_score: float
    probability: float

    @property
    def text(self) -> str:
        return str(self)


class Tag(NamedTuple):
    """A word's likeliest label, which is that of its first token. `at` is the index of that token."""

    word: str
    label: str
    probability: float
    at: int
