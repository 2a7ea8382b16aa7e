"""What classifiers of text and of pictures share: labels, scores, and the two passes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headwise import LRPConfig
from headwise._checks import one_of
from headwise._progress import progress
from headwise._tape import Keep, Tape, Value
from headwise.backend import Array
from headwise_models._attribution import Attribution, Floats, Trace
from headwise_models._checkpoint import Checkpoint
from headwise_models._encoder import Encoder
from headwise_models._labels import label_index, read_labels
from headwise_models._model import Model
from headwise_models._scores import SCORES, Readout, Score


class Classifier(Model):
    _network: Encoder

    def __init__(self, checkpoint: Checkpoint, network: Encoder) -> None:
        super().__init__(checkpoint, network)
        self.labels = read_labels(checkpoint._config)
        self._readout = Readout(network.head, "label")

    def _label(self, name: str, label: int | str | None) -> int | None:
        return None if label is None else label_index(self.labels, name, label)

    def _logits(self, x: Array, **options: Any) -> Array:
        network = self._network
        with progress("running", len(network.layers)) as step:
            hidden = Tape(network.backend, Keep.NOTHING).run("", network, Value(x), step=step, **options)
        return self._readout.logits(hidden.data)

    def _trace(
        self, x: Array, asked: Sequence[tuple[int | None, int | None]], kind: str, config: LRPConfig, **options: Any
    ) -> tuple[list[Score], Trace, list[Floats | None] | None]:
        """Explain each row of `x` for its (target, contrast). `options` go to `Attribution`."""
        one_of("score", kind, SCORES)
        with progress("explaining", 2 * len(self._network.layers)) as step:
            run = Attribution(self._network, x, step=step, **options)
            rows = zip(self._readout.host_logits(run.output), asked, strict=True)
            scores = [self._score(logits, target, contrast, kind) for logits, (target, contrast) in rows]
            return scores, run.trace(np.stack([score.direction for score in scores]), config), run.maps

    def _score(self, logits: Floats, target: int | None, contrast: int | None, kind: str) -> Score:
        alone = len(self.labels) == 1  # one logit less its own mean is always zero
        score = self._readout.score(logits, target, contrast, "logit" if alone else kind)
        if alone or self.config.get("problem_type") == "multi_label_classification":
            return replace(score, probability=float(np.exp(-np.logaddexp(0.0, -float(logits[score.target_id])))))
        return score
