"""Reads config.json, and sees to it that no option goes unnoticed."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from headwise import RoPE
from headwise._internal.checks import one_of, positive_number, whole_number
from headwise_models._checkpoints.generation_settings import KEYS as GENERATION_KEYS
from headwise_models._errors import CheckpointError, UnsupportedModelError

_MAX_LAYERS, _MAX_LABELS = 1024, 1_000_000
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
    r"|(length|diversity)_penalty|torchscript|use_bfloat16|sbert_ce_.*|image_processor_type|mtp_.*"
    r"|init_std|initializer_factor|distributed_config|embedding_size|" + "|".join(GENERATION_KEYS)
)
# Keys that change the maths wherever they are used. If one is set and the family has not read it, loading stops.
_MATHS = re.compile(
    r".*(alibi|softcap|quantiz|rope|rotary|sliding|window|expert|multiplier|scal(e|ing)|clip|norm|bias|parallel_(attn"
    r"|block|residual)|causal|bidirectional|cross_attention|encoder_decoder|pruned_heads|layer_types|chunk_size).*"
    r"|head_dim|per_layer_config|transformers_weights|configuration_files|fusion_config|unpadded_vocab_size"
)
# Other programs' keys of a RoPE scaling, which transformers does not read.
_UNREAD_SCALING_KEYS = ("attn_factor", "extrapolation_factor", "finetuned")


def implemented(name: str, value: object, options: Collection[str]) -> str:
    """`value`, if it is one of `options`. Another text may be a sound option that is not implemented."""
    if isinstance(value, str) and value not in options:
        raise UnsupportedModelError(f"{name}={value!r:.200} is not implemented; expected one of {', '.join(options)}")
    return one_of(name, value, options)


class Config:
    """Typed access to a config. A key that is null counts as absent. A size or a number with no default is required."""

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
        if (count := self.size(key, default)) > _MAX_LAYERS:
            raise CheckpointError(f"{key} must be at most {_MAX_LAYERS}, got {count}")
        return count

    def number(self, key: str, default: float | None = None) -> float:
        return positive_number(key, self._needed(key, default))

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise CheckpointError(f"{key} must be true or false, got {value!r}")
        return bool(value)

    def activation(self, key: str, default: str) -> str:
        return _ACTIVATIONS[self.choice(key, default, _ACTIVATIONS)]

    def choice(self, key: str, default: str, options: Collection[str]) -> str:
        return implemented(key, self.get(key, default), options)

    def require(self, key: str, *values: object) -> None:
        """Refuse the checkpoint if `key` is set to anything else."""
        value = self.get(key)
        if value is not None and value not in values:
            raise UnsupportedModelError(
                f"{key}={value!r} is not implemented; expected {' or '.join(map(repr, values))}"
            )

    def aliases(self, **values: object) -> None:
        """Refuse the checkpoint if one of these keys, which are transformers' other names for some, disagrees."""
        for key, value in values.items():
            self.require(key, value)

    def ignore(self, *keys: str) -> None:
        """Mark keys as having no effect on this family's outputs."""
        self._read.update(keys)

    def descend(self, section: str, *others: str) -> None:
        """Go on with the model under the key `section`, and leave out those under `others`. Outer keys still count."""
        if not isinstance(inner := self.values.get(section), Mapping):
            raise CheckpointError(f"{section} must be an object, got {inner!r}")
        outer = {k: v for k, v in self.values.items() if k not in (section, *others) and v is not None}
        self.values = {**inner, **outer}

    def kinds(self, key: str, default: list[str], known: Sequence[str]) -> list[str]:
        """A list such as layer_types, as long as `default`."""
        kinds = self.get(key, default)
        if not isinstance(kinds, list) or len(kinds) != len(default):
            raise CheckpointError(f"{key} must be {len(default)} of {' or '.join(known)}, got {kinds!r}")
        return [implemented(key, kind, known) for kind in kinds]

    def labels(self) -> tuple[str, ...]:
        """A config that names no labels has "LABEL_0", "LABEL_1" and so on."""
        named, count = self.get("id2label"), self.size("num_labels", 2)
        if named is None:
            if count > _MAX_LABELS:
                raise CheckpointError(f"num_labels must be at most {_MAX_LABELS}, got {count}")
            return tuple(f"LABEL_{index}" for index in range(count))
        if not isinstance(named, Mapping) or not named or named.keys() != set(map(str, range(len(named)))):
            raise CheckpointError('id2label must name every label from "0" up, with no gaps')
        return tuple(str(named[str(index)]) for index in range(len(named)))

    def rope(
        self,
        context: int,
        *,
        layout: str = "half",
        theta: float = 10000.0,
        head_dim: int | None = None,
        rotary_fraction: float = 1.0,
        ignored: Sequence[str] = (),
    ) -> tuple[RoPE, int]:
        """The rotation, wherever this config spells it, and the context length that its scaling allows.

        Args:
            context: the length that the config declares.
            theta, rotary_fraction: the family's defaults for rope_theta and partial_rotary_factor.
            head_dim: give it if the family can rotate only a share of each head. Without it, a share is refused.
            ignored: keys of the scaling that change nothing for this family.
        """
        merged: dict[str, Any] = {}
        flat = {key: self.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        for section in (flat, self.get("rope_scaling", {}), self.get("rope_parameters", {})):
            if not isinstance(section, Mapping):
                raise CheckpointError(f"rope_scaling and rope_parameters must be objects, got {section!r}")
            for spelling, value in section.items():
                key = "rope_type" if spelling == "type" else spelling
                if value is not None and merged.setdefault(key, value) != value:
                    raise CheckpointError(f"RoPE's {key} is given twice, as {merged[key]!r} and as {value!r}")
        theta = positive_number("rope_theta", merged.pop("rope_theta", theta))
        share = positive_number("partial_rotary_factor", merged.pop("partial_rotary_factor", rotary_fraction))
        if share != 1 and head_dim is None:
            raise UnsupportedModelError(
                f"partial_rotary_factor={share} is not implemented for {self.get('model_type')}"
            )
        original = self.get("original_max_position_embeddings", context)
        if merged.get("rope_type") in ("yarn", "llama3", "longrope"):
            original = merged.setdefault("original_max_position_embeddings", original)
        if merged.get("rope_type") == "longrope":
            merged.setdefault("factor", context / positive_number("original_max_position_embeddings", original))
        if merged.get("rope_type") == "dynamic":  # it starts at the declared length, whatever else is stated
            merged["original_max_position_embeddings"] = context
        scaling = {key: value for key, value in merged.items() if key not in (*ignored, *_UNREAD_SCALING_KEYS)}
        rotary_dim = None if head_dim is None else int(head_dim * share)
        if rotary_dim is not None and rotary_dim % 2:
            raise UnsupportedModelError(f"a rotation of an odd number of channels ({rotary_dim}) is not implemented")
        rope = RoPE(theta, layout=layout, rotary_dim=rotary_dim, scaling=scaling, device="reference")
        if scaling.get("rope_type") in ("yarn", "dynamic"):  # often switched on with the old max_position_embeddings
            context = max(context, int(scaling["factor"] * scaling["original_max_position_embeddings"]))
        return rope, context

    def refuse_quantised(self) -> None:
        if scheme := self.get("quantization_config"):
            method = scheme.get("quant_method") if isinstance(scheme, Mapping) else scheme
            raise UnsupportedModelError(
                f"its weights are quantised (quantization_config has the method {method!r}), which is not "
                "implemented; use a copy in bfloat16, float16 or float32"
            )

    def _refuse_custom_code(self) -> None:
        if "auto_map" not in self._read and (code := self.get("auto_map")):
            raise UnsupportedModelError(
                f"its config names code of its own (auto_map={code!r:.200}), which may compute something other than "
                f"{self.values.get('model_type')} does, and is never run; if it computes the same, take auto_map out "
                "of config.json, or load it with transformers' own class and give that model"
            )

    def check_all_read(self) -> None:
        """For when a family has built its network, and before a tensor is touched, which may download."""
        self.refuse_quantised()  # again, since the family may have descended
        self._refuse_custom_code()
        unread = {k: v for k, v in self.values.items() if k not in self._read and not _HARMLESS.fullmatch(k)}
        for key, value in unread.items():
            # False is how an option is rotary_dim off, except for this one.
            if _MATHS.fullmatch(key) and (value is False if key == "is_causal" else bool(value)):
                raise UnsupportedModelError(f"the option {key}={value!r} changes the maths, and is not implemented")
        if unknown := [key for key, value in unread.items() if value and key != "is_causal"]:
            warnings.warn(f"ignoring config options that this architecture does not have: {unknown}", stacklevel=2)

    def _needed(self, key: str, default: object) -> Any:
        if (value := self.get(key, default)) is None:
            raise CheckpointError(f"config.json has no {key}")
        return value
