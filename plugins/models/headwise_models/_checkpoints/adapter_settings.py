"""What adapter_config.json says. Each key is followed, known to change nothing, or refused."""

import math
import re
from collections.abc import Mapping
from typing import Any

from headwise._internal.checks import finite_number
from headwise_models._checkpoints.config import implemented
from headwise_models._errors import CheckpointError, UnsupportedModelError

# How the name of the architecture ends, for each task_type.
_TASKS = {
    "CAUSAL_LM": ("ForCausalLM", "LMHeadModel"),
    "SEQ_2_SEQ_LM": ("ForConditionalGeneration",),
    "SEQ_CLS": ("ForSequenceClassification",),
    "TOKEN_CLS": ("ForTokenClassification",),
    "QUESTION_ANS": ("ForQuestionAnswering",),
    "FEATURE_EXTRACTION": ("Model",),
}
_FOLLOWED = (
    "peft_type task_type auto_mapping base_model_name_or_path revision r lora_alpha rank_pattern alpha_pattern "
    "use_rslora init_lora_weights ensure_weight_tying use_dora _scales"
)
# The tensors that were saved, and the family's table, already tell these.
_EVIDENT = (
    "target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias lora_bias fan_in_fan_out"
)
_TRAINING = (
    "lora_dropout inference_mode peft_version runtime_config megatron_core qalora_group_size eva_config velora_config "
    "loftq_config corda_config astra_config lora_ga_config"
)
_KNOWN = f"{_FOLLOWED} {_EVIDENT} {_TRAINING}".split()
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others also rewrite the base's weights


class AdapterSettings:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        if (kind := values.get("peft_type")) != "LORA":
            raise UnsupportedModelError(f"the adapter's peft_type is {kind!r}, and only 'LORA' is implemented")
        if (start := values.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise UnsupportedModelError(
                f"the adapter's init_lora_weights={start!r} changes the base's own weights, which is not implemented; "
                "have PEFT convert it to a plain LoRA, or merge it"
            )
        for key, value in values.items():
            if value and key not in _KNOWN:
                raise UnsupportedModelError(
                    f"the adapter's option {key}={value!r:.200} is not implemented; merge it with PEFT"
                )

    @property
    def architecture_endings(self) -> tuple[str, ...]:
        """Empty if the adapter does not say what it was trained on."""
        if (task := self.values.get("task_type")) is not None:
            return _TASKS[implemented("the adapter's task_type", task, _TASKS)]
        named = self._mapping("auto_mapping").get("base_model_class")
        return (str(named),) if named else ()

    def trains_whole(self, module: str) -> bool:
        """Whether PEFT runs a trained copy of this module in its place."""
        return module.endswith(tuple(map(str, self.values.get("modules_to_save") or ())))

    def covers_every_layer(self, module: str) -> bool:
        """Whether the modules that are like this one must be adapted in all layers."""
        targets, values = self.values.get("target_modules"), self.values
        if values.get("exclude_modules") or values.get("layers_to_transform") is not None or isinstance(targets, str):
            return False
        return any(module.endswith(f".{target}") and not re.search(r"\d", str(target)) for target in targets or ())

    def scale(self, module: str, rank: int) -> float:
        """The factor of B A for a module, whose tensors have this `rank`."""
        if (known := self._mapping("_scales").get(module)) is not None:
            return float(known)
        module = module.removeprefix("base_model.model.")
        if (stated := self._for(module, "rank_pattern", "r")) != rank:
            raise CheckpointError(
                f"adapter_config.json gives {module} the rank {stated!r}, but its tensors have {rank}"
            )
        alpha = finite_number("lora_alpha", self._for(module, "alpha_pattern", "lora_alpha"))
        return alpha / (math.sqrt(rank) if self.values.get("use_rslora") else rank)

    def _for(self, module: str, patterns: str, usual: str) -> Any:
        for pattern, value in self._mapping(patterns).items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
            except re.error as error:
                raise CheckpointError(f"{patterns} has {pattern!r}, which is not a pattern: {error}") from None
        return self.values.get(usual, 8)

    def _mapping(self, key: str) -> Mapping[str, Any]:
        if not isinstance(value := self.values.get(key) or {}, Mapping):
            raise CheckpointError(f"the adapter's {key} must be an object, got {value!r:.200}")
        return value
