"""What the files of sentence-transformers say. Each key is followed, known to change nothing, or refused."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple, Self

from headwise._internal.checks import one_of, whole_number
from headwise_models._checkpoints.config import implemented
from headwise_models._checkpoints.source import Source
from headwise_models._errors import CheckpointError, UnsupportedModelError

MODULES, _GENERAL = "modules.json", "config_sentence_transformers.json"
THROUGH_TEMPLATE = "sentence-transformers puts its texts through the chat template, which is not implemented"
_BODY_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")]
# Older files have a flag for each way to pool. Several are joined in this order.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": None, "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}
_PLAIN_BODY = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_PLAIN_RERANKER = {
    "transformer_task": "sequence-classification",
    "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
    "module_output_name": "scores",
}
_ON_SENTENCES = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


class Dense(NamedTuple):
    folder: str
    width: int
    bias: bool
    activation: str | None


@dataclass(frozen=True)
class SentenceSettings:
    """The defaults are what sentence-transformers does with a checkpoint that has none of its files."""

    poolings: tuple[str, ...] = ("mean",)
    include_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    truncate_dim: int | None = None
    similarity: str = "cosine"
    max_seq_length: int | None = None
    do_lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None

    @classmethod
    def read(cls, source: Source, has_head: bool) -> Self | None:
        """None without modules.json, or if that only wraps a model which `has_head`, such as a reranker."""
        if not (modules := _modules(source)):
            return None
        general, kinds = source.json(_GENERAL) or {}, [kind for kind, _ in modules]
        if has_head and kinds == ["Transformer"]:
            _only(_GENERAL, {"default_prompt_name": general.get("default_prompt_name")}, ())
            _body(source, ("max_seq_length", "unpad_inputs"), _PLAIN_RERANKER)
            return None
        middle = kinds[2 : len(kinds) - (kinds[-1] == "Normalize")]
        if kinds[:2] != ["Transformer", "Pooling"] or set(middle) - {"Dense"} or modules[0][1]:
            raise UnsupportedModelError(
                f"{MODULES} has {', '.join(kinds)}; what is implemented is a classifier by itself, or a Transformer in "
                "the top folder, Pooling, any number of Dense, and then perhaps Normalize"
            )
        pooling = _config(source, modules[1][1])
        known = (*_FLAGS, "pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension")
        _only("the Pooling module", pooling, known)
        modes = pooling.get("pooling_mode") or [mode for flag, mode in _FLAGS.items() if pooling.get(flag)] or "mean"
        modes = modes if isinstance(modes, list) else [modes]
        if kinds[-1] == "Normalize":
            _only("the Normalize module", source.json(f"{modules[-1][1] or '_'}/config.json") or {}, (), _ON_SENTENCES)
        return cls(
            tuple(implemented("pooling_mode", mode, _FLAGS.values()) for mode in modes),
            bool(pooling.get("include_prompt", True)),
            tuple(_dense(source, folder) for kind, folder in modules if kind == "Dense"),
            kinds[-1] == "Normalize",
            **_general(general),
            **_body(source, ("max_seq_length", "do_lower_case", "unpad_inputs"), _PLAIN_BODY),
        )


def _modules(source: Source) -> list[tuple[str, str]]:
    """The kind and the folder of each. Only those of sentence-transformers itself go by their short names."""
    found = []
    for module in source.json_list(MODULES):
        kind, folder = (module.get(key) if isinstance(module, Mapping) else None for key in ("type", "path"))
        is_beside = isinstance(folder, str) and PurePath(folder).name == folder and ".." not in folder
        if not (isinstance(kind, str) and is_beside):
            raise CheckpointError(f"{MODULES} must give each module a type and a folder beside it, got {module!r:.200}")
        found.append(
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else f"{kind!r}", str(folder))
        )
    return found


def _config(source: Source, folder: str) -> dict[str, Any]:
    if not folder or (values := source.json(f"{folder}/config.json")) is None:
        raise CheckpointError(f"the file {folder}/config.json is missing, although {MODULES} lists that module")
    return values


def _dense(source: Source, folder: str) -> Dense:
    values = _config(source, folder)
    _only(folder, values, ("in_features", "out_features", "bias", "activation_function"), _ON_SENTENCES)
    named = str(values.get("activation_function", "Tanh"))
    activation = implemented(
        "activation_function", named.rpartition(".")[2] if named[:6] == "torch." else named, _ACTIVATIONS
    )
    width = whole_number("out_features", values.get("out_features"))
    return Dense(folder, width, bool(values.get("bias", True)), _ACTIVATIONS[activation])


def _general(values: Mapping[str, Any]) -> dict[str, Any]:
    known = ("__version__", "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim")
    _only(_GENERAL, values, known, {"model_type": "SentenceTransformer"})
    prompts, default = values.get("prompts") or {}, values.get("default_prompt_name")
    if not isinstance(prompts, Mapping) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise CheckpointError(f"prompts in {_GENERAL} must map names to texts, got {prompts!r:.200}")
    return {
        "prompts": {name: text or "" for name, text in prompts.items()},
        "default_prompt_name": None if default is None else one_of("default_prompt_name", default, prompts),
        "similarity": str(values.get("similarity_fn_name") or "cosine").removesuffix("_product"),
        "truncate_dim": _size(values, "truncate_dim"),
    }


def _body(source: Source, known: Collection[str], usual: Mapping[str, Any]) -> dict[str, Any]:
    values = next(filter(None, map(source.json, _BODY_FILES)), {})
    if isinstance(modalities := values.get("modality_config"), Mapping) and "message" in modalities:
        raise UnsupportedModelError(f"{THROUGH_TEMPLATE} (modality_config in {_BODY_FILES[0]} has 'message')")
    _only(_BODY_FILES[0], values, known, usual)
    return {"max_seq_length": _size(values, "max_seq_length"), "do_lower_case": bool(values.get("do_lower_case"))}


def _size(values: Mapping[str, Any], key: str) -> int | None:
    return None if values.get(key) is None else whole_number(key, values[key])


def _only(where: str, values: Mapping[str, Any], known: Collection[str], usual: Mapping[str, Any] = {}) -> None:
    """Refuse any key that is set and not `known`, unless it has its `usual` value."""
    for key, value in values.items():
        if value and key not in known and value != usual.get(key):
            raise UnsupportedModelError(f"{key}={value!r:.200} in {where} is not implemented")
