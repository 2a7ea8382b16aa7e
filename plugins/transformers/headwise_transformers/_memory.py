"""An estimate, from a config, of the memory that a pass takes."""

from math import prod
from typing import Any

from headwise_models.engine import ExplainOptions, ModelInput
from headwise_transformers._runner import Runner

_PER_PIXEL = 250  # numbers that a convolutional network keeps for each one of its input


def memory_needed(runner: Runner, model_input: ModelInput, options: ExplainOptions | None, last: int | None) -> int:
    config, length = runner.config, len(model_input)
    text = config.get_text_config(decoder=True) if length else None
    numbers = 0 if text is None else _stack(text, length, length, options, 0) * (1 + config.is_encoder_decoder)
    if text is not None and runner.task in ("language model", "encoder-decoder", "masked language model"):
        numbers += 3 * _size(text, "vocab_size") * min(last or length, length)
    tower = next(filter(None, (getattr(config, name, None) for name in ("vision_config", "encoder"))), config)
    for name, array in model_input.features.items():
        if name in ("pixel_values", "input_features", "input_values"):
            numbers += _of_features(tower, name, tuple(array.shape), options)
    return numbers * int(runner.body.dtype.itemsize)


def _of_features(config: Any, name: str, shape: tuple[int, ...], options: ExplainOptions | None) -> int:
    patch, gamma = _size(config, "patch_size"), 0.0 if options is None else options.gamma
    if name != "pixel_values":
        count = max(shape) // (2 if name == "input_features" else 320)
        return _stack(config, count, count, options, gamma)
    if not patch or not _size(config, "hidden_size"):
        return prod(shape) * (_PER_PIXEL if options else _PER_PIXEL // 8)
    count = prod(shape) // (3 * patch**2) // (8 if getattr(config, "depths", None) else 1)  # later stages merge patches
    return _stack(config, count, min(count, prod(shape[-2:]) // patch**2), options, gamma) + 6 * prod(shape)


def _stack(config: Any, tokens: int, keys: int, options: ExplainOptions | None, gamma: float) -> int:
    width, layers = (
        _size(config, "hidden_size", "d_model") or 1024,
        _size(config, "num_hidden_layers", "num_layers") or 12,
    )
    inner = _size(config, "moe_intermediate_size") * (2 + _size(config, "num_experts_per_tok"))
    inner = inner or _size(config, "intermediate_size", "ffn_dim", "encoder_ffn_dim", "d_ff", "n_inner") or 4 * width
    scores: int = 3 * _size(config, "num_attention_heads") * keys * (config._attn_implementation == "eager")
    block = tokens * (8 * width + (4 if gamma else 3) * inner + scores)
    if options is None:
        return 2 * block
    return 3 * block + 3 * layers * tokens * width if options.recompute else (layers + 1) * block


def _size(config: Any, *names: str) -> int:
    """The first of them that the config has, or 0."""
    for name in names:
        value = vars(config).get(config.attribute_map.get(name, name))
        value = max(value, default=0) if isinstance(value, list | tuple) else value
        if isinstance(value, int) and value > 0:
            return value
    return 0
