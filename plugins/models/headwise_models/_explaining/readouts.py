"""Scores that are not one logit: that of a span of the text, and the similarity of two texts."""

from collections.abc import Sequence

import numpy as np

from headwise.backend import Array, Backend
from headwise_models._errors import NumericError, PromptError
from headwise_models._explaining.scores import Ask, Floats, Readout, Score, finite_on_host

LONGEST_ANSWER = 30  # in tokens, as BERT's authors had it
_RIVALS = 5


class SpanReadout(Readout):
    """Its head gives each token a start logit and an end logit. Of L tokens, a span has the id `first * L + last`.

    An ask's position is a slice of a row's real tokens. Its span is by default the best one `among` some of these.
    """

    def scores(self, output: Array, asks: Sequence[Ask], kind: str) -> list[Score]:
        backend = self._head.backend
        rows = (finite_on_host(backend, "logits", self.logits(output[ask.row, ask.position, :])) for ask in asks)
        return [self.span_score(ask, logits.astype(np.float64)) for ask, logits in zip(asks, rows, strict=True)]

    def span_score(self, ask: Ask, logits: Floats) -> Score:
        """The first token stands for no answer, so it shares in the two softmaxes."""
        length, among = len(logits), np.array(ask.among)
        firsts, lasts = np.broadcast_arrays(among[:, None], among[:, None] + np.arange(LONGEST_ANSWER))
        firsts, lasts = firsts[lasts <= among[-1]], lasts[lasts <= among[-1]]
        best = np.argsort(-(logits[firsts, 0] + logits[lasts, 1]), kind="stable")[: _RIVALS + 1]
        leaders = (firsts * length + lasts)[best].tolist()
        target_id = leaders[0] if ask.target_id is None else ask.target_id
        if target_id == ask.contrast_id:
            raise PromptError("contrast must differ from the target, but both are the same span")
        weights = np.zeros(logits.shape)
        for span, sign in ((target_id, 1), (ask.contrast_id, -1)):
            if span is not None:
                weights[divmod(span, length), (0, 1)] += sign
        shares = np.exp(logits - np.logaddexp.reduce(logits[np.union1d(among, 0)], axis=0))
        odds = {span: float(shares[divmod(span, length), (0, 1)].prod()) for span in (*leaders, target_id)}
        rivals = [(span, odds[span]) for span in leaders if span != target_id][:_RIVALS]
        kind, value = "logit" if ask.contrast_id is None else "contrast", float((weights * logits).sum())
        direction = weights @ np.stack([self._row(0), self._row(1)])
        return Score(ask, kind, value, direction, target_id, odds[target_id], leaders[0], rivals)


class SimilarityReadout(Readout):
    """It has no head: its logits are the embeddings, which may be normalised and then cut to `width`.

    Asks come in twos. Each is given half of their similarity, with the other embedding and all lengths held constant.
    """

    def __init__(self, backend: Backend, kind: str, normalize: bool, width: int | None) -> None:
        self._backend, self.noun = backend, "similarity"
        self._kind, self._normalize, self._width = kind, normalize, width

    def logits(self, hidden: Array) -> Array:
        wide, xp = self._backend.widen(hidden), self._backend.xp
        if self._normalize:
            wide = wide / xp.clip(xp.sqrt(xp.sum(wide * wide, axis=-1, keepdims=True)), 1e-12, None)
        return wide[..., : min(self._width or wide.shape[-1], wide.shape[-1])]

    def scores(self, output: Array, asks: Sequence[Ask], kind: str) -> list[Score]:
        whole = finite_on_host(self._backend, "embeddings", output[:, 0, :]).astype(np.float64)
        kept = whole * (np.arange(whole.shape[1]) < (self._width or whole.shape[1]))
        lengths = np.ones((len(whole), 1))
        if self._kind == "cosine" or self._normalize:
            lengths = np.linalg.norm(kept if self._kind == "cosine" else whole, axis=1, keepdims=True)
        if not lengths.all():
            raise NumericError("an embedding is all zeros, so it has no direction to compare")
        directions = (kept / lengths)[np.arange(len(whole)) ^ 1] / lengths / 2
        halves = (directions * whole).sum(axis=1).tolist()
        return [Score(ask, self._kind, halves[ask.row], directions[ask.row], 0, 1.0, 0) for ask in asks]
