"""Reads config.json, and sees to it that no option goes unnoticed."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from headwise._checks import one_of, positive_number, whole_number
from headwise_models._errors import CheckpointError
from headwise_models._generation_settings import KEYS as GENERATION_KEYS

_MOST_LAYERS = 1024
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# Keys about training, storage or the program that saved the file, and those that `GenerationSettings` answers for.
_HARMLESS = re.compile(
    r"_.*|.*(_token_ids?|_version|drop|dropout|dropout_prob|drop_path_rate)|summary_.*|output_(attentions|hidden_states"
    r"|past|scores)|architectures|model_type|(torch_)?dtype|use_cache|initializer_range|pretraining_tp|return_dict.*"
    r"|task_specific_params|id2label|label2id|problem_type|finetuning_task|gradient_checkpointing|tokenizer_class"
    r"|is_llama_config|transformers\.js_config|unsloth_.*|chunk_size_feed_forward|attn_implementation|do_sample"
    r"|max_(length|new_tokens|sequence_length)|num_(beam_groups|return_sequences|labels)|early_stopping"
    r"|(length|diversity)_penalty|torchscript|use_bfloat16|sbert_ce_.*|image_processor_type|"
    + "|".join(GENERATION_KEYS)
)
# Keys that change the maths wherever they are used. If one is set and the family has not read it, loading stops.
_MATHS = re.compile(
    r".*(alibi|softcap|quantiz|rope|rotary|sliding|window|expert|multiplier|scal(e|ing)|clip|norm|bias|parallel_(attn"
    r"|block|residual)|causal|bidirectional|cross_attention|encoder_decoder|pruned_heads|layer_types|chunk_size).*"
)


class Config:
    """Typed access to a config. A key that is null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def is_null(self, key: str) -> bool:
        """For the few options that null turns off, although they are on when absent."""
        return self.get(key) is None and key in self.values

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        return whole_number(key, self._needed(key, default), least)

    def layer_count(self, key: str, default: int | None = None) -> int:
        if (count := self.size(key, default)) > _MOST_LAYERS:
            raise CheckpointError(f"{key} must be at most {_MOST_LAYERS}, got {count}")
        return count

    def number(self, key: str, default: float | None = None) -> float:
        return positive_number(key, self._needed(key, default))

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise CheckpointError(f"{key} must be true or false, got {value!r}")
        return bool(value)

    def activation(self, key: str, default: str) -> str:
        return _ACTIVATIONS[one_of(key, self.get(key, default), _ACTIVATIONS)]

    def require(self, key: str, *implemented: object) -> None:
        """Refuse the checkpoint if `key` is set to anything else."""
        value = self.get(key)
        if value is not None and value not in implemented:
            raise CheckpointError(f"{key}={value!r} is not implemented; expected {' or '.join(map(repr, implemented))}")

    def ignore(self, *keys: str) -> None:
        """Mark keys as having no effect on this family's outputs."""
        self._read.update(keys)

    def rope(self, context: int) -> tuple[float, dict[str, Any], float]:
        """Theta, the scaling and the share of a head that is turned, wherever this config spells them."""
        merged: dict[str, Any] = {}
        flat = {key: self.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        for section in (flat, self.get("rope_scaling", {}), self.get("rope_parameters", {})):
            if not isinstance(section, Mapping):
                raise CheckpointError(f"rope_scaling and rope_parameters must be objects, got {section!r}")
            for spelling, value in section.items():
                key = "rope_type" if spelling == "type" else spelling
                if value is not None and merged.setdefault(key, value) != value:
                    raise CheckpointError(f"RoPE's {key} is given twice, as {merged[key]!r} and as {value!r}")
        theta = positive_number("rope_theta", merged.pop("rope_theta", 10000.0))
        share = positive_number("partial_rotary_factor", merged.pop("partial_rotary_factor", 1.0))
        original = self.get("original_max_position_embeddings", context)
        if merged.get("rope_type") in ("yarn", "llama3"):
            merged.setdefault("original_max_position_embeddings", original)
        return theta, merged, share

    def whole_rope(self, context: int) -> tuple[float, dict[str, Any]]:
        """Theta and the scaling, for a family that has no partial rotation."""
        theta, scaling, share = self.rope(context)
        if share != 1:
            raise CheckpointError(f"partial_rotary_factor={share} is not implemented for {self.get('model_type')}")
        return theta, scaling

    def refuse_quantised(self) -> None:
        if scheme := self.get("quantization_config"):
            method = scheme.get("quant_method") if isinstance(scheme, Mapping) else scheme
            raise CheckpointError(
                f"its weights are quantised (quantization_config has the method {method!r}), which is not "
                "implemented; use a copy in bfloat16, float16 or float32"
            )

    def check_all_read(self) -> None:
        """A family calls this once it has built its network, and before it touches a tensor, which may download."""
        self.refuse_quantised()
        unread = {k: v for k, v in self.values.items() if k not in self._read and not _HARMLESS.fullmatch(k)}
        for key, value in unread.items():
            # False is how an option is turned off, except for this one.
            if _MATHS.fullmatch(key) and (value is False if key == "is_causal" else bool(value)):
                raise CheckpointError(f"the option {key}={value!r} changes the maths, and is not implemented")
        if unknown := [key for key, value in unread.items() if value and key != "is_causal"]:
            warnings.warn(f"ignoring config options that this architecture does not have: {unknown}", stacklevel=2)

    def _needed(self, key: str, default: object) -> Any:
        if (value := self.get(key, default)) is None:
            raise CheckpointError(f"config.json has no {key}")
        return value
