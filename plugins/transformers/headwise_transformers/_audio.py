"""Sounds through transformers' feature extractors, and the way from their relevance back to time."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import FormatError, MissingFileError, to_numpy
from headwise_models import PromptError
from headwise_models.engine import MediaSegment
from headwise_transformers._images import as_arrays

Floats = NDArray[np.floating[Any]]
_MAX_SECONDS, _FRAME_SECONDS = 600, 0.01
_MAX_PEAK = 16  # a filter or a mix may overshoot 1


def audio_segment(audio: Any, extractor: Any) -> tuple[MediaSegment, dict[str, Any]]:
    """The segment, and the model's features. A sound that the extractor would cut short is refused."""
    rate, window = extractor.sampling_rate, getattr(extractor, "n_samples", None)
    samples = _samples(audio, rate, _MAX_SECONDS if window is None else window / rate)
    features = as_arrays(extractor(samples, sampling_rate=rate, return_tensors="pt"))
    to_map = partial(
        _over_time, len(samples) / (window or len(samples)), round(rate * _FRAME_SECONDS), extractor.feature_size
    )
    return MediaSegment(
        kind="audio", preview=_spectrogram(samples, rate), to_map=to_map, seconds=len(samples) / rate
    ), features


def _samples(audio: Any, rate: int, max_seconds: float) -> NDArray[np.float32]:
    """One channel, at the model's rate."""
    import soundfile
    import soxr

    def check_length(seconds: float) -> None:
        if not 2 * _FRAME_SECONDS < seconds <= max_seconds + 1 / rate:
            raise PromptError(
                f"the sound is {seconds:.2f} seconds long, and this model hears up to {max_seconds:g} at a time"
            )

    if isinstance(audio, str | os.PathLike):
        if not os.path.isfile(path := os.path.expanduser(audio)):
            raise MissingFileError(f"the sound {os.fspath(audio)!r:.200} does not exist")
        try:
            check_length(soundfile.info(path).duration)
            samples, own_rate = soundfile.read(path, dtype="float32")
        except soundfile.SoundFileError as error:
            raise FormatError(f"{path} is damaged, or is not a sound in WAV, FLAC, Ogg or MP3; convert it") from error
    else:
        pair = (audio.get("array"), audio.get("sampling_rate")) if isinstance(audio, Mapping) else audio
        if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[1], int | np.integer) and pair[1] > 0):
            raise PromptError(
                f"audio must be a path, or samples with their rate, as (samples, {rate}); got {audio!r:.80}"
            )
        samples, own_rate = to_numpy(pair[0]), int(pair[1])
        if samples.dtype.kind not in "if" or samples.ndim not in (1, 2) or not np.isfinite(samples).all():
            raise PromptError(f"the samples must be finite numbers, (frames,) or with channels; got {samples!r:.80}")
        samples = samples / -float(np.iinfo(samples.dtype).min) if samples.dtype.kind == "i" else samples
        if (peak := np.abs(samples).max(initial=0)) > _MAX_PEAK:
            raise PromptError(f"samples that are floats must lie from -1 to 1, and these reach {peak:g}; scale them")
        check_length(max(samples.shape) / own_rate)
    mono = (samples if samples.ndim == 1 else samples.mean(axis=int(np.argmin(samples.shape)))).astype(np.float32)
    return np.asarray(mono if own_rate == rate else soxr.resample(mono, own_rate, rate))


def _over_time(heard: float, hop: int, bands: int, relevance: Mapping[str, Floats]) -> Floats:
    """(frames,). `heard` is the share of the features that is not padding."""
    values = next(iter(relevance.values()))
    if values.ndim == 1:  # the samples themselves
        return np.asarray(np.add.reduceat(values, np.arange(0, len(values), hop)))
    by_frame = values.sum(axis=0 if values.shape[0] == bands else 1)
    return np.asarray(by_frame[: max(round(len(by_frame) * heard), 1)])


def _spectrogram(samples: NDArray[np.float32], rate: int) -> NDArray[np.uint8]:
    """(frequencies, frames, 3) in grey, with low frequencies at the bottom and loud ones dark, over 70 decibels."""
    size, hop = rate // 50, max(round(rate * _FRAME_SECONDS), len(samples) // 1500)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, size // 2), size)[::hop] * np.hanning(size)
    decibels = 20 * np.log10(np.abs(np.fft.rfft(frames)).T[::-1] + 1e-9)
    grey = 255 * np.clip((decibels.max() - decibels) / 70, 0, 1)
    return np.repeat(grey.astype(np.uint8)[..., None], 3, axis=2)
