"""The settings of a sparse autoencoder as SAELens saves them, with TransformerLens's hooks as our stages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from headwise import ConfigError
from headwise_models._checkpoints.config import Config, implemented
from headwise_models._errors import CheckpointError, UnsupportedModelError

_ARCHITECTURES = (
    *("standard", "jumprelu", "topk"),
    *(f"{kind}{skip}transcoder" for kind in ("", "jumprelu_", "topk_") for skip in ("", "skip_")),
)
_NORMALIZATIONS = ("none", "constant_norm_rescale", "layer_norm", "expected_average_only_in")
# What TransformerLens can do to a model's weights as it loads them.
_PROCESSING = ("fold_ln", "center_writing_weights", "fold_value_biases", "refactor_factored_attn_matrices")
_OLD_NAMES = {
    "hook_point": "hook_name",
    "hook_point_head_index": "hook_head_index",
    "activation_fn_str": "activation_fn",
}
_FOLLOWED = (
    *("architecture", "d_in", "d_sae", "d_out", "k", "apply_b_dec_to_input", "rescale_acts_by_decoder_norm"),
    *("normalize_activations", "norm_scaling_factor", "reshape_activations", "activation_fn", "activation_fn_kwargs"),
    *("hook_name", "hook_name_out", "hook_head_index", "hook_head_index_out", "finetuning_scaling_factor"),
    "model_class_name",
    *_PROCESSING,
)
_OF_TRAINING = re.compile(
    r"metadata|dtype|device|decoder_init_norm|lp_norm|target_l0|use_sparse_activations|jumprelu_.*|.*_coefficient"
    r"|.*_warm_up_steps"
)
_BLOCK_HOOK = re.compile(r"blocks\.(\d{1,9})\.(.*)")
_MODULE_HOOK = re.compile(r"(?:\w+\.)*(?:layers|h)\.(\d{1,9})(\.mlp)?")  # SAELens also trains on transformers' modules
_STAGES = {
    "hook_resid_mid": "layers.{}.attention_residual",
    "hook_resid_post": "layers.{}.output",
    "hook_out": "layers.{}.output",
    "hook_attn_out": "a{}",
    "hook_mlp_out": "m{}",
    "attn.hook_out": "layers.{}.attention.out_proj",
    "attn.hook_z": "layers.{}.attention.context",
    "mlp.hook_in": "layers.{}.mlp_norm",
    "mlp.hook_post": "layers.{}.mlp.activation",
    "mlp.hook_out": "layers.{}.mlp.down_proj",
    "ln2.hook_out": "layers.{}.mlp_norm",
    "ln2.hook_normalized": "layers.{}.mlp_norm",
    "hook_mlp_in": "layers.{}.mlp_norm",
}


class Hook(NamedTuple):
    """Attributes:
    kind: "stream" for the residual stream and what is written to it, "heads", or "plain". The two that lie inside the
        norm which `stage` names are "norm input", and "normalized" for what its weight multiplies.
    """

    name: str
    stage: str
    layer: int
    kind: str


@dataclass(frozen=True, kw_only=True)
class SAEConfig:
    """Attributes:
    values: cfg.json, with its metadata at the top level and the caller's changes.
    reads, writes: None if the file does not say. They differ for a transcoder.
    centered: whether TransformerLens centered the stream, which it does only in a model with LayerNorm. None if that
        was its default, and the file does not say so itself.
    """

    values: dict[str, Any]
    architecture: str
    d_in: int
    d_sae: int
    d_out: int
    k: int | None
    apply_b_dec_to_input: bool
    rescale_acts_by_decoder_norm: bool
    normalize_activations: str
    norm_scaling_factor: float
    reads: Hook | None
    writes: Hook | None
    centered: bool | None
    fold_ln: bool

    @property
    def is_transcoder(self) -> bool:
        return self.architecture.endswith("transcoder")

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of its tensors."""
        shapes = {"W_enc": (self.d_in, self.d_sae), "b_enc": (self.d_sae,)}
        shapes |= {"W_dec": (self.d_sae, self.d_out), "b_dec": (self.d_out,)}
        shapes |= {"threshold": (self.d_sae,)} if "jumprelu" in self.architecture else {}
        return shapes | ({"W_skip": (self.d_out, self.d_in)} if "skip" in self.architecture else {})


def parse(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> SAEConfig:
    """`changes` take the place of the file's settings, and None takes one out."""
    config = Config(values := _flattened(stored, changes))
    config.require("finetuning_scaling_factor", False)
    config.choice("reshape_activations", "none", ("none", "hook_z"))  # heads are joined wherever a stage has them
    architecture, k = config.choice("architecture", "standard", _ARCHITECTURES), config.get("k")
    if config.choice("activation_fn", "relu", ("relu", "topk")) == "topk":  # the spelling before SAELens 6
        (options := Config(_mapping(config, "activation_fn_kwargs"))).require("signed", False)
        implemented("architecture", architecture, ("standard", "topk"))
        architecture, k = "topk", k or options.get("k")
    is_transcoder, is_top_k, d_in = architecture.endswith("transcoder"), "topk" in architecture, config.size("d_in")
    if is_top_k and (k := Config({"k": k}).size("k")) > config.size("d_sae"):
        raise CheckpointError(f"k is {k}, but there are only {config.size('d_sae')} features")
    if is_transcoder:
        config.require("apply_b_dec_to_input", False)
    if isinstance(normalization := config.get("normalize_activations", "none"), bool):
        normalization = "expected_average_only_in" if normalization else "none"
    is_scaled = implemented("normalize_activations", normalization, _NORMALIZATIONS) == "expected_average_only_in"
    if is_scaled != (config.get("norm_scaling_factor") is not None) or (is_scaled and is_transcoder):
        raise UnsupportedModelError(
            "an autoencoder with normalize_activations='expected_average_only_in', and no other, needs a factor that "
            "its files do not hold; give it as norm_scaling_factor="
        )
    # Until version 3.21, SAELens trained on a model with TransformerLens's default processing, and did not record it.
    version = re.match(r"\d{1,9}", str(config.get("sae_lens_training_version")))
    is_old = "hook_point" in stored or (version is not None and int(version[0]) < 4)
    by_default = is_old and not config.get("model_from_pretrained_kwargs") and "metadata" not in stored
    reads, writes = _hooks(config, is_transcoder, by_default)
    is_implied = by_default and config.get("center_writing_weights") is None
    return SAEConfig(
        values=values,
        architecture=architecture,
        d_in=d_in,
        d_sae=config.size("d_sae"),
        d_out=config.size("d_out") if is_transcoder else d_in,
        k=k if is_top_k else None,
        apply_b_dec_to_input=config.flag("apply_b_dec_to_input", not is_transcoder),
        rescale_acts_by_decoder_norm=is_top_k and config.flag("rescale_acts_by_decoder_norm", False),
        normalize_activations=normalization,
        norm_scaling_factor=config.number("norm_scaling_factor", 1.0),
        reads=reads,
        writes=writes,
        centered=None if is_implied else config.flag("center_writing_weights", False),
        fold_ln=config.flag("fold_ln", by_default),
    )


def _flattened(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    own = {_OLD_NAMES.get(key, key): value for key, value in stored.items()}
    values = {**_mapping(Config(own), "metadata"), **own}
    values |= {k: v for k, v in _mapping(Config(values), "model_from_pretrained_kwargs").items() if k in _PROCESSING}
    if unknown := [key for key in changes if key not in values and key not in _FOLLOWED]:
        raise ConfigError(f"{unknown[0]} is no setting of an autoencoder; they are {', '.join(_FOLLOWED)}")
    values |= changes
    for key in own if "metadata" in own else ():  # an older file has all the settings of its training run
        if values[key] is not None and key not in _FOLLOWED and not _OF_TRAINING.fullmatch(key):
            implemented("architecture", values.get("architecture", "standard"), _ARCHITECTURES)
            raise UnsupportedModelError(
                f"the setting {key!r:.80} is not implemented; if it changes no output, pass it to load as None"
            )
    return {key: value for key, value in values.items() if key != "metadata"}


def _mapping(config: Config, key: str) -> Mapping[str, Any]:
    if not isinstance(value := config.get(key, {}), Mapping):
        raise CheckpointError(f"{key} must be an object, got {value!r:.80}")
    return value


def _hooks(config: Config, is_transcoder: bool, by_default: bool) -> tuple[Hook | None, Hook | None]:
    fold_ln = config.flag("fold_ln", by_default)
    reads, writes = (_hook(config, suffix, fold_ln) for suffix in ("", "_out"))
    if is_transcoder and reads is None:
        raise CheckpointError("a transcoder must say what it reads; give hook_name=")
    if reads and not writes:
        writes = Hook(reads.name, f"m{reads.layer}", reads.layer, "stream") if is_transcoder else reads
    if writes and writes.kind in ("norm input", "normalized"):
        raise UnsupportedModelError(f"{writes.name!r} lies inside a norm, so only a transcoder's input can be there")
    if any(hook and hook.kind == "heads" for hook in (reads, writes)):
        config.require("refactor_factored_attn_matrices", False)
        if config.flag("fold_value_biases", by_default):
            raise UnsupportedModelError(
                "fold_value_biases moves hook_z, and is not implemented; for a model whose values have no bias, and "
                "whose norms have none, pass fold_value_biases=False"
            )
    return reads, writes


def _hook(config: Config, suffix: str, fold_ln: bool) -> Hook | None:
    if (name := config.get(f"hook_name{suffix}")) is None:
        return None
    layer, part = 0, str(name)
    if found := _BLOCK_HOOK.fullmatch(part):
        layer, part = int(found[1]), found[2]
    elif found := _MODULE_HOOK.fullmatch(part):
        layer, part = int(found[1]), "mlp.hook_out" if found[2] else "hook_out"
    if part != "attn.hook_z":
        config.require(f"hook_head_index{suffix}", None)
    elif config.get(key := f"hook_head_index{suffix}") is not None:
        return Hook(name, f"a{layer}.h{config.size(key, least=0)}", layer, "heads")
    if name == "hook_embed":
        return Hook(name, "embedding", 0, "stream")
    if found and part in ("hook_resid_pre", "hook_in"):
        return Hook(name, f"layers.{layer - 1}.output" if layer else "input", layer, "stream")
    if not found or part not in _STAGES:
        raise UnsupportedModelError(
            f"hook_name{suffix}={name!r:.80} is not implemented; those of a block are hook_resid_pre, "
            f"{', '.join(_STAGES)}. To choose a stage yourself, pass hook_name{suffix}=None"
        )
    kind = {"attn.hook_z": "heads", "mlp.hook_post": "plain", "hook_mlp_in": "norm input"}.get(part, "stream")
    if part in ("mlp.hook_in", "ln2.hook_out", "ln2.hook_normalized"):
        kind = "normalized" if fold_ln or part == "ln2.hook_normalized" else "plain"
    return Hook(name, _STAGES[part].format(layer), layer, kind)
