"""From a network's last hidden state to its outputs. It stays off the tape: a score needs a row or two of it."""

from functools import cached_property

import numpy as np

from headwise import Linear
from headwise.backend import Array, Backend
from headwise_models._arrays import Floats, all_on_host, finite_on_host
from headwise_models._engines.base import Seed

_CHUNK = 1024  # rows of the head that are widened at a time


class OutputLayer:
    """The hidden state itself."""

    noun = "activations"

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def __call__(self, hidden: Array) -> Array:
        return hidden

    def direction(self, seed: Seed, hidden: Array, true_gradient: bool) -> Floats:
        """The signal (width,) that a seed puts on the hidden state that it was read from."""
        return seed.weights - seed.centered / len(seed.weights)


class LinearOutput(OutputLayer):
    """Logits. A `cap` c turns each logit z into `c * tanh(z / c)`, which passes relevance on by the identity rule."""

    noun = "logits"

    def __init__(self, head: Linear, cap: float | None = None) -> None:
        super().__init__(head.backend)
        self.head, self.cap = head, cap

    def __call__(self, hidden: Array) -> Array:
        logits, backend, cap = self._uncapped(hidden), self.backend, self.cap
        return logits if cap is None else backend.cast(cap * backend.xp.tanh(backend.widen(logits) / cap), logits.dtype)

    def direction(self, seed: Seed, hidden: Array, true_gradient: bool) -> Floats:
        if self.cap is None:
            direction = self._weighted_rows(seed.weights)
            return direction - self._mean_row if seed.centered else direction
        scaled = (
            finite_on_host(self.backend, self.noun, self._uncapped(hidden[None, :]))[0].astype(np.float64) / self.cap
        )
        slopes = np.divide(np.tanh(scaled), scaled, out=np.ones_like(scaled), where=scaled != 0)
        weights = seed.weights - seed.centered / len(scaled)
        return self._weighted_rows(weights * (1 - np.tanh(scaled) ** 2 if true_gradient else slopes))

    def _uncapped(self, hidden: Array) -> Array:
        weight, bias = self.head.weight.stored_for(self.backend), self.head.bias
        return self.backend.linear(hidden, weight, None if bias is None else bias.data)

    def _weighted_rows(self, weights: Floats) -> Floats:
        backend, matrix, used = self.backend, self.head.weight.stored, np.flatnonzero(weights)
        if 0 < len(used) <= 2:
            rows = all_on_host("weights", [(backend, matrix[int(index), :]) for index in used])
            return np.asarray(weights[used] @ np.stack(rows))
        total = np.zeros(matrix.shape[1])
        for start in range(0, len(weights), _CHUNK):
            if (part := weights[None, start : start + _CHUNK]).any():
                chunk = backend.widen(matrix[start : start + part.shape[1], :])
                total += backend.to_numpy(backend.from_numpy(part, backend.dtype_name(chunk)) @ chunk)[0]
        return total

    @cached_property
    def _mean_row(self) -> Floats:
        backend, weight, count = self.backend, self.head.weight.stored, self.head.out_features
        chunks = (weight[start : min(start + _CHUNK, count), :] for start in range(0, count, _CHUNK))
        return backend.to_numpy(sum(backend.xp.sum(backend.widen(chunk), axis=0) for chunk in chunks) / count)


class EmbeddingOutput(OutputLayer):
    """The pooled state, perhaps normalised, and then cut to `width`. Relevance holds its length constant."""

    noun = "embeddings"

    def __init__(self, backend: Backend, normalize: bool, width: int | None) -> None:
        super().__init__(backend)
        self._normalize, self._width = normalize, width

    def __call__(self, hidden: Array) -> Array:
        wide = self.backend.widen(hidden) / self._length(hidden)
        return wide[..., : min(self._width or wide.shape[-1], wide.shape[-1])]

    def direction(self, seed: Seed, hidden: Array, true_gradient: bool) -> Floats:
        length = self.backend.to_numpy(self._length(hidden)) if self._normalize else 1.0
        return np.asarray(np.pad(seed.weights, (0, hidden.shape[-1] - len(seed.weights))) / length)

    def _length(self, hidden: Array) -> Array:
        wide, xp = self.backend.widen(hidden), self.backend.xp
        return xp.clip(xp.sqrt(xp.sum(wide * wide, axis=-1, keepdims=True)), 1e-12, None) if self._normalize else 1.0
