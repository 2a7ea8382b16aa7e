"""The settings of one generation: the checkpoint's, under the caller's. Their names are those of transformers.

The caller alone says how long it is, and whether it samples. A checkpoint's settings are checked only when a
generation would use them, so one that is refused here never keeps a model from loading.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from headwise import ConfigError
from headwise._internal.checks import check_bools, finite_number, positive_number, whole_number
from headwise_models._checkpoints.source import Source
from headwise_models._errors import CheckpointError


def _share(name: str, value: object) -> float:
    if not 0 <= (number := finite_number(name, value)) <= 1:
        raise ConfigError(f"{name} must be from 0 to 1, got {value!r}")
    return number


def _positive_share(name: str, value: object) -> float:
    return _share(name, positive_number(name, value))


def _not_negative(name: str, value: object) -> float:
    if (number := finite_number(name, value)) < 0:
        raise ConfigError(f"{name} must not be negative, got {value!r}")
    return number


def _listed(name: str, value: object, length: int | None = None) -> list[Any]:
    if not isinstance(value, list | tuple) or length not in (None, len(value)):
        raise ConfigError(f"{name} must be a list{f' of {length} entries' if length else ''}, got {value!r:.200}")
    return list(value)


def _ids(name: str, value: object) -> list[int]:
    """One id, or a list of them."""
    return [_count(name, token) for token in (value if isinstance(value, list | tuple) else [value])]


def _sequence(name: str, value: object) -> tuple[int, ...]:
    if not (ids := _ids(name, _listed(f"each sequence of {name}", value))):
        raise ConfigError(f"{name} has an empty sequence")
    return tuple(ids)


def _sequences(name: str, value: object) -> list[tuple[int, ...]]:
    return [_sequence(name, ids) for ids in _listed(name, value)]


def _biases(name: str, value: object) -> dict[tuple[int, ...], float]:
    pairs = value.items() if isinstance(value, Mapping) else _listed(name, value)
    return {
        _sequence(name, ids): bias if bias == float("-inf") else finite_number(name, bias)
        for ids, bias in (_listed(f"each entry of {name}", pair, 2) for pair in pairs)
    }


def _decay(name: str, value: object) -> tuple[int, float]:
    start, factor = _listed(name, value, 2)
    return _count(name, start), positive_number(name, factor)


def _strings(name: str, value: object) -> list[str]:
    strings = [value] if isinstance(value, str) else _listed(name, value)
    if not all(isinstance(text, str) and text for text in strings):
        raise ConfigError(f"{name} must be texts that are not empty, got {value!r:.200}")
    return strings


def _early_stopping(name: str, value: object) -> object:
    if not isinstance(value, bool) and value != "never":
        raise ConfigError(f"{name} must be true, false or 'never', got {value!r:.200}")
    return value


def _beam_count(name: str, value: object) -> int:
    if (count := whole_number(name, value)) > _MAX_BEAMS:
        raise ConfigError(f"{name} must be at most {_MAX_BEAMS}, got {value!r}")
    return count


_MAX_BEAMS = 256
_count = partial(whole_number, least=0)
_Check = Callable[[str, Any], Any]
_ALWAYS: dict[str, _Check] = {
    "sequence_bias": _biases,
    "repetition_penalty": positive_number,
    "encoder_repetition_penalty": positive_number,
    "no_repeat_ngram_size": _count,
    "encoder_no_repeat_ngram_size": _count,
    "bad_words_ids": _sequences,
    "min_length": _count,
    "min_new_tokens": _count,
    "forced_bos_token_id": _ids,
    "forced_eos_token_id": _ids,
    "exponential_decay_length_penalty": _decay,
    "suppress_tokens": _ids,
    "begin_suppress_tokens": _ids,
    "eos_token_id": _ids,
    "stop_strings": _strings,
    "max_time": _not_negative,
    "num_beams": _beam_count,
    "length_penalty": finite_number,
    "early_stopping": _early_stopping,
    "renormalize_logits": lambda _, value: bool(value),
}
_SAMPLING: dict[str, _Check] = {
    "temperature": _not_negative,
    "top_k": whole_number,
    "top_p": _positive_share,
    "top_h": _positive_share,
    "min_p": _share,
    "typical_p": _positive_share,
    "epsilon_cutoff": _share,
    "eta_cutoff": _share,
}
# What is not implemented, and the value besides null that turns each off.
_REFUSED: dict[str, object] = {
    "num_beam_groups": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "token_healing": False,
    "is_assistant": False,
    **dict.fromkeys(("dola_layers", "force_words_ids", "constraints", "watermarking_config")),
    **dict.fromkeys(("assistant_ensemble_weight", "cache_implementation")),
}
_FORCES_BOS = "force_bos_token_to_be_generated"
KEYS = (*_ALWAYS, *_SAMPLING, *_REFUSED, _FORCES_BOS, "remove_invalid_values")


class GenerationSettings:
    """Those of generation_config.json or, in a checkpoint that has no such file, of config.json.

    Attributes:
        eos_token_ids: the tokens that end a text.
    """

    def __init__(self, source: Source | None, config: Mapping[str, Any], vocabulary: int, has_tokenizer: bool) -> None:
        stored = source.json("generation_config.json") if source else None
        self._origin = f"{'config.json' if stored is None else 'generation_config.json'} of {source and source.name}"
        self._vocabulary, self._has_tokenizer = vocabulary, has_tokenizer
        values = config if stored is None else stored
        self._values = {key: values[key] for key in (*_ALWAYS, *_SAMPLING, *_REFUSED) if values.get(key) is not None}
        if values.get(_FORCES_BOS) and (stored is None or stored.get("_from_model_config")):
            self._values["forced_bos_token_id"] = values.get("bos_token_id")
        self._decoder_starts = [values.get("decoder_start_token_id"), values.get("bos_token_id")]
        self._decoder_starts.append(config.get("decoder_start_token_id"))
        if self._values.get("top_k") in (0, -1):  # either means no limit
            self._values["top_k"] = vocabulary
        eos = self._values.pop("eos_token_id", config.get("eos_token_id"))
        self.eos_token_ids = () if eos is None else tuple(eos) if isinstance(eos, list) else (eos,)
        if not all(isinstance(token, int) for token in self.eos_token_ids):
            raise CheckpointError(f"eos_token_id must be an id or a list of ids, got {eos!r}")

    def decoder_prompt(self) -> list[int]:
        """The token with which a decoder starts after an encoder, and then the one that is forced, if any."""
        if (start := next((token for token in self._decoder_starts if token is not None), None)) is None:
            raise CheckpointError("neither generation_config.json nor config.json has a decoder_start_token_id")
        if _count("decoder_start_token_id", start) >= self._vocabulary:
            raise CheckpointError(f"decoder_start_token_id is {start}, outside the vocabulary of {self._vocabulary}")
        forced = self._values.get("forced_bos_token_id")
        return [start, *([] if forced is None else self._checked("forced_bos_token_id", forced, False)[:1])]

    def under(self, asked: Mapping[str, Any]) -> dict[str, Any]:
        """The checked settings that are in force. "temperature" is 0 for a greedy generation.

        Args:
            asked: the caller's. None turns a setting off, and `do_sample` or any sampling setting asks for sampling.
        """
        asked = dict(asked)
        check_bools(do_sample=(samples := asked.pop("do_sample", None)))
        if unknown := [key for key in asked if key not in _ALWAYS | _SAMPLING and key not in _REFUSED]:
            raise ConfigError(f"{unknown[0]} is not a setting; they are do_sample, {', '.join(_SAMPLING | _ALWAYS)}")
        if samples is None and not asked.get("penalty_alpha"):  # whose top_k is for a greedy search
            samples = any(asked.get(key) is not None for key in _SAMPLING)
        samples, merged = samples and asked.get("temperature") != 0, self._values | asked
        if samples or merged.get("top_k") == 1:  # it picks among the top_k in a greedy search
            merged.pop("penalty_alpha", None)
        settings = {}
        for key, value in merged.items():
            if value is None or (key in _SAMPLING and not samples and key not in asked):
                continue
            try:
                settings[key] = self._checked(key, value, key in asked)
            except ConfigError as error:
                if key in asked:
                    raise
                way_out = f"pass {key}=None (--setting {key}=none) to generate without it"
                way_out = f"give your own {key}" if key in _SAMPLING else way_out
                raise CheckpointError(f"in {self._origin}, {error}; {way_out}") from None
        if samples and settings.get("num_beams", 1) > 1:
            raise ConfigError(
                f"sampling among num_beams={settings['num_beams']} beams is not implemented; pass num_beams=1 "
                "(--setting num_beams=1) to sample one sequence"
            )
        return settings | {"temperature": settings.get("temperature", 1.0) if samples else 0.0}

    def _checked(self, key: str, value: Any, is_asked: bool) -> Any:
        if key in _REFUSED:
            if value == "quantized" if key == "cache_implementation" else value != _REFUSED[key]:
                raise ConfigError(f"{key}={value!r:.200} is not implemented")
            return None
        if key == "temperature" and not is_asked:  # 0 would undo the caller's wish to sample
            return positive_number(key, value)
        checked = (_ALWAYS | _SAMPLING)[key](key, value)
        if key == "stop_strings" and checked and not self._has_tokenizer:
            raise ConfigError("stop_strings needs a tokenizer, and this checkpoint has none")
        if key in ("sequence_bias", "bad_words_ids", "forced_bos_token_id", "forced_eos_token_id"):
            highest = max((max(ids) if isinstance(ids, tuple) else ids for ids in checked), default=0)
            if highest >= self._vocabulary:
                raise ConfigError(f"{key} has the id {highest}, outside the vocabulary (0 to {self._vocabulary - 1})")
        return checked
