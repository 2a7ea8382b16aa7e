"""Runs a model on one side for its logits and relevance at every position, and for each stage's share of the KL."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from headwise._diff.case import Case
from headwise._diff.outcome import Floats, Prediction
from headwise._diff.passes import Parts, _Tap
from headwise._diff.recording import Outcome, Recording
from headwise._diff.side import Side
from headwise._errors import UnsupportedRuleError
from headwise._op import Op, Pass, Signals, Walk
from headwise._stages import Stage
from headwise._tape import MarkOp, Tape
from headwise._tolerances import discrepancy, scale_of, tolerance
from headwise._value import Value
from headwise.plugins import DiffModel


def prediction_of(model: DiffModel, logits: Floats) -> Prediction:
    logits = np.array(logits.reshape(-1, logits.shape[-1]), order="C")
    names = [model.name_of(int(top)) for top in logits.argmax(axis=1)]
    return Prediction(logits, names, list(model.tokens), model.noun, model.independent)


class Predictor:
    """A model on one side, with the weights and input that the side would have by itself."""

    def __init__(self, case: Case, model: DiffModel, side: Side) -> None:
        self._model, self._side, self._config = model, side, case.config
        self._module, self._x = side.twin(case.module, side.dtype), side.take(case.x, side.dtype)
        for parameter in self._module.parameters():
            parameter.requires_grad = False  # their gradients are as large as the model
        self._options = {**case.options, **model.options}

    def predict(self, asked: Prediction | int) -> Prediction:
        """It explains what another prediction did; or else its own top class, at so many evenly spaced positions."""
        backend = self._side.backend
        y, record = self._module._record_call(self._x, dict(self._options))
        found, x = prediction_of(self._model, backend.to_numpy(y)), backend.to_numpy(self._x)
        count, classes = found.logits.shape
        if isinstance(asked, int):
            spread = np.linspace(count - 1, 0, min(count, asked)).round().astype(int).tolist()
            targets = {position: int(found.logits[position].argmax()) for position in spread}
        else:
            targets = {position: target for position, (target, _) in asked.relevance.items()}
        with suppress(UnsupportedRuleError):  # the relevance passes report it
            for position, target in targets.items():
                seed = np.zeros_like(found.logits)
                seed[position] = (np.arange(classes) == target) - (classes > 1) / classes  # less the mean logit
                signal = backend.from_numpy(seed.reshape(tuple(y.shape)), backend.dtype_name(backend.widen(y)))
                gradient = record.reverse(Pass.MODIFIED_GRADIENT, [signal], self._config).signals[0]
                found.relevance[position] = target, (backend.to_numpy(gradient) * x).sum(axis=-1).ravel()
        self._module._forget()
        return found

    def costs(self, recording: Recording, theirs: Prediction, own: Prediction) -> dict[str, float]:
        """Each stage's share of the symmetric KL between `theirs`, which is the recorded side's, and `own`.

        That KL is `(p' - p) . (z' - z)` for logits z and probabilities p. To first order, `z' - z` is the sum over
        stages of `dz/dy (y' - y)`, where y is what this side makes of the recorded inputs. So one backward pass from
        `p' - p` gives every stage's share.
        """
        backend, count = self._side.backend, len(theirs.logits)
        noise = tolerance("forward", "float64" if self._side.dtype == "float64" else "float32")
        scale = scale_of(own.logits[-count:])
        errors = (discrepancy(*rows, scale).error for rows in zip(theirs.logits, own.logits[-count:], strict=True))
        if not noise < max(errors) < np.inf:
            return {}  # this side's own rounding differs from run to run by as much
        seed = np.zeros_like(own.logits)
        for position in range(-count, 0):  # one at a time, since all of them in float64 are large
            pull = np.exp(theirs.log_probabilities(position)) - np.exp(own.log_probabilities(position))
            seed[position] = pull[:, 0] if own.independent else pull[0]
        seed /= np.abs(seed).max()  # so that it does not underflow in 16 bits
        total = float(np.vecdot(seed[-count:], theirs.logits - own.logits[-count:]).sum(dtype=float))
        if not total > 0:
            return {}
        meter = _ShareMeter(self._side, recording)
        y, record = self._module._record_call(self._x, dict(self._options), meter)
        record.reverse(Pass.GRADIENT, [backend.from_numpy(seed.reshape(y.shape), self._side.dtype)], self._config)
        # The recording has the last stage at the last position only, so that one's share comes from the logits.
        left = theirs.logits - backend.to_numpy(y).reshape(seed.shape)[-count:]
        meter.shares[meter.last] += float(np.vecdot(seed[-count:], left).sum(dtype=float))
        shares = {stage: share / total for stage, share in meter.shares.items() if share}
        return shares if np.isfinite(list(shares.values())).all() else {}


class _Feeder(Outcome):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._stages = recording.stages

    def hear(self, pass_name: str, stage: str, parts: Parts) -> Parts:
        recorded = self._stages.get((pass_name, stage), {})
        return {name: part for name, part in recorded.items() if name in parts and parts[name].shape == part.shape}


class _ShareMeter(_Tap):
    """Goes forward on the recorded values, and on the way back multiplies each stage's error by its gradient."""

    def __init__(self, side: Side, recording: Recording) -> None:
        super().__init__(side, "forward", _Feeder(recording))
        self.shares, self.last = defaultdict[str, float](float), ""
        self._errors = defaultdict[Op, list[Floats]](list)

    def forward(self, tape: Tape, stage: Stage, op: Op, inputs: Sequence[Value | None], output: Value) -> Value:
        own, fed = output.data, super().forward(tape, stage, op, inputs, output)
        if not isinstance(op, MarkOp):
            self._errors[op].append(tape.backend.to_numpy(fed.data) - tape.backend.to_numpy(own))
            self.last = stage.name
        return fed

    def arriving(self, walk: Walk, stage: Stage, op: Op, signals: Signals) -> None:
        for error, signal in zip(self._errors.pop(op, ()), signals, strict=False):
            if signal is not None:
                self.shares[stage.name] += float(np.multiply(walk.backend.to_numpy(signal), error, dtype=float).sum())

    def leaving(self, walk: Walk, stage: Stage, op: Op, signals: Signals) -> Signals:
        return signals
