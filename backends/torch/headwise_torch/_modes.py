"""torch's process-wide switches, held at the settings that the backend's contract needs, and its mode stack."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_Undo = list[Callable[[], None]]
_cuda: Any = torch.backends.cuda
_MATMUL_BACKENDS: tuple[Any, ...] = (_cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
_FULL_PRECISION = frozenset({"none", "ieee"})
_REDUCTIONS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")


class _StrictFlags:
    """A context that threads may nest and overlap: the first in sets the switches, and the last out puts them back."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._undo: _Undo = []
        self.was_loose = False  # whether the precision of float32 matmuls has ever had to be raised

    def __enter__(self) -> None:
        _untraced(self._take)()

    def __exit__(self, *_: object) -> None:
        _untraced(self._release)()

    def _take(self) -> None:
        with self._lock:
            if not self._holders:
                for change in (_accumulate_in_float32, _disable_tf32, _disable_cudnn_attention):
                    change(self._undo)
            self._holders += 1

    def _release(self) -> None:
        with self._lock:
            self._holders -= 1
            while self._undo and not self._holders:
                self._undo.pop()()


def _untraced(function: Callable[[], None]) -> Any:
    """`torch.compile` fails if a switch moves while it traces. As a decorator, `disable` would import the compiler."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function  # type: ignore[no-untyped-call]


def _accumulate_in_float32(undo: _Undo) -> None:
    """By default cuBLAS may round the partial sums of a 16-bit matmul to 16 bits."""
    matmul = _cuda.matmul
    for name in (*_REDUCTIONS, "allow_fp16_accumulation"):
        if getattr(matmul, name):
            undo.append(partial(setattr, matmul, name, True))
            setattr(matmul, name, False)


def _disable_tf32(undo: _Undo) -> None:
    """No TF32 or bfloat16 in a float32 matmul. torch has an older switch for it too, and raises if they disagree."""
    before = [matmul.fp32_precision for matmul in _MATMUL_BACKENDS]
    if not _FULL_PRECISION.issuperset(before):
        _STRICT.was_loose = True
        for matmul, precision in zip(_MATMUL_BACKENDS, before, strict=True):
            undo.append(partial(_restore_precision, matmul, precision))
            matmul.fp32_precision = "ieee"
        undo.append(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
        torch.set_float32_matmul_precision("highest")


def _restore_precision(matmul: Any, precision: str) -> None:
    matmul.fp32_precision = "none"  # a setting that was inherited from `torch.backends` stays inherited
    if matmul.fp32_precision != precision:
        matmul.fp32_precision = precision


def _disable_cudnn_attention(undo: _Undo) -> None:
    """torch prefers it on an H100. It hides keys with a finite score, and builds a plan for each new length."""
    if _cuda.cudnn_sdp_enabled():
        undo.append(partial(_cuda.enable_cudnn_sdp, True))
        _cuda.enable_cudnn_sdp(False)


_STRICT, _UNCHANGED = _StrictFlags(), nullcontext()


def strict_on(device_type: str) -> AbstractContextManager[object]:
    """Only one switch bears on the CPU, and to set them all costs more than a small operation does."""
    if device_type == "cpu" and not torch.compiler.is_compiling():
        is_strict = _MATMUL_BACKENDS[1].fp32_precision in _FULL_PRECISION
        if is_strict and not _STRICT.was_loose:  # or it may be strict only until another thread leaves
            return _UNCHANGED
    return _STRICT


class RelevanceMode(TorchFunctionMode):
    """The mode under which `headwise_torch.relevance` runs a function."""


def relevance_mode() -> RelevanceMode | None:
    """The one that sees this thread's torch calls now."""
    if not torch._C._is_torch_function_mode_enabled():
        return None
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return next((mode for mode in modes if isinstance(mode, RelevanceMode)), None)
