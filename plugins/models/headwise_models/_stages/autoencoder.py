"""Sparse autoencoders and transcoders, as modules for `Apply`."""

import os
from collections.abc import Mapping
from copy import copy
from pathlib import PurePosixPath
from typing import Any, Self

import numpy as np

from headwise import ConfigError, Module, Parameter, ShapeError
from headwise._internal.checks import has_shape
from headwise._internal.services import PathLike
from headwise.backend import Array, Backend
from headwise.ops import NormOp, Op, Signals, Tape, Value, Walk, reshape
from headwise_models._checkpoints.opening import loading
from headwise_models._checkpoints.source import Source
from headwise_models._checkpoints.tensor_file import TensorFile, open_tensors, widened
from headwise_models._errors import CheckpointError, ModelNotFoundError, UnsupportedModelError
from headwise_models._stages.catalog import Catalog
from headwise_models._stages.sae_config import SAEConfig, parse

_LAYER_NORM_EPS = 1e-5  # SAELens adds it to the standard deviation


class SparseAutoencoder(Module):
    """`Apply(sae.stage, sae)` routes a stage through its features, which are then the stage `sae.features_stage`.

    The reconstruction error of the unedited features is added back as a constant. So the model's output does not change
    unless a feature is edited, and the error's relevance is in `account.edits`. A scale by which the input is
    normalised is a constant too.

    Args:
        config: the values of SAELens's cfg.json. The weights start as zeros, under SAELens's names and in its shapes.

    Attributes:
        config: those values, with the metadata among them, such as `model_name` and `prepend_bos`.
        stage: where it belongs, or None if the config names no hook.
        input_stage: the earlier stage that a transcoder reads.
    """

    W_enc: Parameter
    b_enc: Parameter
    W_dec: Parameter
    b_dec: Parameter
    threshold: Parameter | None = None
    W_skip: Parameter | None = None

    def __init__(
        self, config: Mapping[str, Any], *, device: Any = None, dtype: str = "float32", **changes: Any
    ) -> None:
        super().__init__(device=device, dtype=dtype)
        self._settings = settings = parse(config, changes)
        reads, writes = settings.reads, settings.writes
        self.config, self.stage = settings.values, writes and writes.stage
        self.input_stage = reads.stage if reads and reads != writes else None
        self._centers = bool(settings.centered and reads and reads.kind == "stream")
        self._norm: tuple[float, bool] | None = None
        for name, shape in settings.shapes.items():
            zeros = self.backend.zeros(shape, self.backend.dtype(self.dtype))
            setattr(self, name, Parameter(zeros, requires_grad=False))

    @classmethod
    def load(
        cls,
        name: PathLike,
        subfolder: str = "",
        *,
        revision: str | None = None,
        device: Any = None,
        dtype: str = "float32",
        **changes: Any,
    ) -> Self:
        """Open the cfg.json and sae_weights.safetensors that SAELens saved in a folder, or in a repository on the hub.

        Args:
            subfolder: where they are in it, if it holds many.
            changes: settings in place of the file's, such as `center_writing_weights=True`. None takes one out.
        """
        config_file = str((folder := PurePosixPath(os.fspath(subfolder))) / "cfg.json")
        try:
            source = Source(name, revision, [config_file])
        except ModelNotFoundError as error:
            raise ModelNotFoundError(
                f"{error}. SAELens saves cfg.json and sae_weights.safetensors; among many such, name one's subfolder"
            ) from error
        stored = source.json(config_file) or {}
        with loading(str(PurePosixPath(source.name, folder))):
            settings = parse(stored, changes)
            state = _tensors(open_tensors(source, str(folder / "sae_weights.safetensors")), settings)
        sae = cls(stored, device=device, dtype=dtype, **changes)
        for key in list(state):
            getattr(sae, key).data = sae.backend.from_numpy(state.pop(key), sae.dtype)
        return sae

    @property
    def features_stage(self) -> str:
        """The name of its features, (N, L, d_sae), when it is applied at `stage`."""
        if self.stage is None:
            raise ConfigError("this autoencoder names no hook; its features are '<the stage of its Apply>.features'")
        return f"{self.stage}.features"

    def __repr__(self) -> str:
        own, place = self._settings, f" at {self.stage!r}" if self.stage else ""
        return f"<SparseAutoencoder {own.architecture}{place}: {own.d_sae:,} features, on {self.device!r}>"

    def wire(self, tape: Tape, x: Value, *, memory: Value | None = None) -> Value:
        settings = self._settings
        if (memory is None) != (self.input_stage is None):
            raise ConfigError("a transcoder takes the stage that it reads as memory, and an autoencoder takes none")
        target = _joined_heads(tape, x, settings.d_out)
        source = target if memory is None else _joined_heads(tape, memory, settings.d_in)
        has_shape("x", target.shape, "...", settings.d_out)
        has_shape("memory", source.shape, *target.shape[:-1], settings.d_in)
        if self._centers:
            source = tape.apply(None, _Center(), source)
        if self._norm is not None:
            ones = Value(tape.backend.xp.ones_like(self.W_enc.data[:, 0]))
            source = tape.apply(None, NormOp(*self._norm), source, ones, None)
        features = tape.apply("features", encode := _Encode(self, settings), source)
        reconstruction = tape.apply("reconstruction", decode := _Decode(self, settings, encode), features, source)
        unedited = (
            decode.output if features.data is encode.output else decode.of(tape.backend, encode.output, source.data)
        )
        y = tape.apply(None, _AddError(target.data, unedited), reconstruction)
        return y if y.shape == x.shape else reshape(tape, y, *x.shape)

    def _fitted(self, catalog: Catalog) -> Self:
        """A copy with the same weights, that reads what TransformerLens would have shown it of this model."""
        fitted, settings = copy(self), self._settings
        if (hook := settings.reads) is None:
            return self
        norms = [entry.norm for name, entry in catalog.entries.items() if name.endswith(".mlp_norm") and entry.norm]
        if hook.kind in ("stream", "norm input"):
            if settings.centered is None and not norms:
                raise ConfigError(
                    "this autoencoder was trained on a centered stream if its model has LayerNorm, and the model's "
                    "stages do not say; load it with center_writing_weights=True or False"
                )
            fitted._centers = settings.centered is not False and (not norms or norms[0][1])
        if hook.kind == "heads" and f"layers.{hook.layer}.attention.gate" in catalog.entries:
            raise ConfigError(
                f"in this model, {hook.name} comes after a gate; load the autoencoder with hook_name=None, and apply "
                f"it at 'layers.{hook.layer}.attention.gate'"
            )
        if hook.kind in ("norm input", "normalized"):
            if (norm := catalog.entries.get(hook.stage)) is None or norm.norm is None:
                raise ConfigError(f"{hook.name} lies inside the norm {hook.stage!r}, which this model does not show")
            is_old_hook = hook.kind == "normalized" and self.config.get("model_class_name") == "HookedTransformer"
            if is_old_hook and norm.norm[1] and not settings.fold_ln:
                raise ConfigError(
                    f"in a LayerNorm, {hook.name} has the norm's weight before TransformerLens 3, and lacks it since; "
                    f"load with hook_name='blocks.{hook.layer}.mlp.hook_in' for the first, or fold_ln=True"
                )
            before = f"layers.{hook.layer - 1}.output" if hook.layer else "input"  # which a parallel block's MLP reads
            middle = f"layers.{hook.layer}.attention_residual"
            fitted.input_stage = middle if middle in catalog.entries else before
            fitted._norm = norm.norm if hook.kind == "normalized" else None
        return fitted


def _tensors(file: TensorFile, settings: SAEConfig) -> dict[str, Any]:
    """Checked, and by the names that SAELens has today."""
    state = {name: widened(file.stored(name)) for name in file.names}
    if "log_threshold" in state:
        state["threshold"] = np.exp(state.pop("log_threshold"))
    if "scaling_factor" in state and np.allclose(state["scaling_factor"], 1):
        del state["scaling_factor"]
    if extra := sorted(state.keys() - settings.shapes.keys()):
        raise UnsupportedModelError(
            f"the tensor {extra[0]!r:.80} has no place in a {settings.architecture} autoencoder"
        )
    for name, shape in settings.shapes.items():
        if name not in state or state[name].shape != shape:
            found = state[name].shape if name in state else "missing"
            raise CheckpointError(f"by cfg.json, {name} has the shape {shape}, but it is {found}")
        if np.isnan(state[name]).any() or (name != "threshold" and np.isinf(state[name]).any()):
            raise CheckpointError(f"{name} holds NaN or infinity")
    return state


def _joined_heads(tape: Tape, x: Value, width: int) -> Value:
    if len(x.shape) != 4 or x.shape[3] == width:
        return x
    if x.shape[2] * x.shape[3] != width:
        raise ShapeError(f"{x.shape[2]} heads of {x.shape[3]} do not make the autoencoder's width of {width}")
    return reshape(tape, x, *x.shape[:2], width, axes=("batch", "tokens", "width"))


def _mean(backend: Backend, x: Array) -> Array:
    return backend.xp.mean(x, axis=-1, keepdims=True)


class _Center(Op):
    linear = True

    def forward(self, tape: Tape, x: Array) -> Array:
        return x - _mean(tape.backend, x)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (grad - _mean(walk.backend, grad),)


class _Encode(Op):
    """With its scales and its choice of features held, it is affine. SAELens's weights are (in, out)."""

    linear = True

    def __init__(self, sae: SparseAutoencoder, settings: SAEConfig) -> None:
        self._sae, self._settings = sae, settings
        self.centers = settings.normalize_activations == "layer_norm"

    def forward(self, tape: Tape, x: Array) -> Array:
        backend, xp, sae, settings = tape.backend, tape.backend.xp, self._sae, self._settings
        wide = backend.widen(x)
        wide = wide - _mean(backend, wide) if self.centers else wide
        self._divisor, self.output_scale = self._scales(backend, wide)
        wide = wide / self._divisor - (backend.widen(sae.b_dec.data) if settings.apply_b_dec_to_input else 0.0)
        before = backend.linear_backward(wide, backend.widen(sae.W_enc.data)) + backend.widen(sae.b_enc.data)
        self.norms = None
        if settings.rescale_acts_by_decoder_norm:
            self.norms = xp.linalg.vector_norm(backend.widen(sae.W_dec.data), axis=1)
            before = before * self.norms
        self._active = before > 0
        if sae.threshold is not None:
            self._active &= before > backend.widen(sae.threshold.data)
        if settings.k is not None:
            self._active &= _top_k(backend, before, settings.k)
        self.output = backend.cast(xp.where(self._active, before, 0.0), x.dtype)
        return self.output

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        backend, signal = walk.backend, walk.backend.xp.where(self._active, walk.backend.widen(grad), 0.0)
        signal = signal if self.norms is None else signal * self.norms
        signal = backend.linear(signal, backend.widen(self._sae.W_enc.data), None) / self._divisor
        return (backend.cast(signal - _mean(backend, signal) if self.centers else signal, grad.dtype),)

    def _scales(self, backend: Backend, x: Array) -> tuple[Array, Array]:
        """What the input is divided by, and what the reconstruction is multiplied by."""
        xp, settings = backend.xp, self._settings
        if self.centers:
            deviation = xp.std(x, axis=-1, correction=1, keepdims=True)
            return deviation + _LAYER_NORM_EPS, deviation
        if settings.normalize_activations == "constant_norm_rescale":
            size = xp.sqrt(_mean(backend, x * x))
            return (xp.where(size == 0, 1.0, size),) * 2
        return (1 / settings.norm_scaling_factor,) * 2


def _top_k(backend: Backend, x: Array, k: int) -> Array:
    """Among equals, the first wins."""
    xp = backend.xp
    least = xp.sort(x, axis=-1, stable=False)[..., x.shape[-1] - k, None]
    above, tied = x > least, x == least
    room = k - xp.sum(xp.astype(above, xp.int32), axis=-1, keepdims=True)
    return above | (tied & (xp.cumulative_sum(xp.astype(tied, xp.int32), axis=-1) <= room))


class _Decode(Op):
    """Takes the features, and what they were made from. A transcoder's output is not scaled back."""

    linear = True

    def __init__(self, sae: SparseAutoencoder, settings: SAEConfig, encode: _Encode) -> None:
        self._sae, self._adds_mean = sae, encode.centers and not settings.is_transcoder
        self._scale, self._norms = 1.0 if settings.is_transcoder else encode.output_scale, encode.norms
        if encode.norms is not None:
            self._norms = sae.backend.xp.where(encode.norms == 0, 1.0, encode.norms)

    def forward(self, tape: Tape, features: Array, source: Array) -> Array:
        self.output = self.of(tape.backend, features, source)
        return self.output

    def of(self, backend: Backend, features: Array, source: Array) -> Array:
        sae, widen = self._sae, backend.widen
        wide = widen(features) if self._norms is None else widen(features) / self._norms
        y = (backend.linear_backward(wide, widen(sae.W_dec.data)) + widen(sae.b_dec.data)) * self._scale
        if sae.W_skip is not None:
            y = y + backend.linear(widen(source), widen(sae.W_skip.data), None)
        return backend.cast(y + _mean(backend, widen(source)) if self._adds_mean else y, features.dtype)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        backend, sae, wide = walk.backend, self._sae, walk.backend.widen(grad)
        on_features = backend.linear(wide * self._scale, backend.widen(sae.W_dec.data), None)
        on_source = backend.xp.broadcast_to(_mean(backend, wide), wide.shape) if self._adds_mean else None
        if sae.W_skip is not None:
            on_source = backend.linear_backward(wide, backend.widen(sae.W_skip.data))
        signals = on_features if self._norms is None else on_features / self._norms, on_source
        return tuple(None if signal is None else backend.cast(signal, grad.dtype) for signal in signals)


class _AddError(Op):
    """`reconstruction + (target - unedited)`, in an order that gives `target` exactly if nothing was edited."""

    linear = True

    def __init__(self, target: Array, unedited: Array) -> None:
        self._target, self._unedited = target, unedited

    def forward(self, tape: Tape, reconstruction: Array) -> Array:
        return self._target + (reconstruction - self._unedited)

    def gradient(self, walk: Walk, grad: Array) -> Signals:
        return (grad,)
