"""From a hub name, a folder or a GGUF file to an object of transformers, PEFT or sentence-transformers."""

import json
import os
from collections.abc import Collection
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.utils.hub import cached_file

from headwise import ConfigError, HeadwiseError, get_backend
from headwise_models import CheckpointError, ModelNotFoundError, UnsupportedModelError
from headwise_models.engine import LoadRequest

OPTIONS = ("trust_remote_code", "processor_kwargs")
LOADING_OPTIONS = (
    "device_map",
    "max_memory",
    "offload_folder",
    "quantization_config",
    "gguf_file",
    "attn_implementation",
)
_BY_ADAPTERS_TASK = {
    "CAUSAL_LM": None,
    "SEQ_2_SEQ_LM": None,
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_PICKLE = "its weights are not in safetensors, and a pickle, which can run code, is never opened"


def is_name(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def torch_device(asked: Any) -> torch.device | None:
    """None where none is asked for. Another backend is refused, since this engine has only torch."""
    if not (asked := asked or os.environ.get("HEADWISE_DEVICE", "").strip()):
        return None
    name = get_backend(asked).name
    if name.startswith("torch"):
        return torch.device(name.partition(":")[2] or "cpu")
    if str(asked).strip().lower().partition(":")[0] not in ("cpu", "auto", "cuda", "hip", "rocm"):
        raise UnsupportedModelError(f"it runs on torch, and the device {asked!r} was asked for; give device='torch'")
    return torch.device(f"cuda:{name.partition(':')[2] or 0}" if name.startswith("cupy") else "cpu")


class Files:
    """A checkpoint's, wherever they are. `options` are what every `from_pretrained` of it takes."""

    def __init__(self, name: Any, revision: str | None, trust_remote_code: bool, gguf_file: str | None = None) -> None:
        path = Path(os.path.expanduser(self_name := os.fspath(name)))
        if path.suffix.lower() == ".gguf" and gguf_file is None:
            if not path.is_file():
                raise ModelNotFoundError(
                    f"{self_name} does not exist; for a file on the hub, give its repository and gguf_file="
                )
            path, gguf_file = path.parent, path.name
        self.name, self.location = self_name, str(path.absolute()) if path.is_dir() else self_name
        self.options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        self.options |= {key: value for key, value in (("revision", revision), ("gguf_file", gguf_file)) if value}

    def file(self, name: str) -> str | None:
        found: str | None = cached_file(
            self.location,
            name,
            revision=self.options.get("revision"),
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return found

    def json(self, name: str) -> Any:
        return None if (path := self.file(name)) is None else json.loads(Path(path).read_bytes())

    def has_any(self, *names: str) -> bool:
        return any(map(self.file, names))


def open_model(request: LoadRequest) -> tuple[Any, list[Files]]:
    """The object, and the files that its tokenizer may be in, the likeliest first."""
    trusts, model = bool(request.options.get("trust_remote_code")), request.model
    files = Files(model, request.revision, trusts, request.options.get("gguf_file"))
    try:
        if (
            "gguf_file" not in files.options
            and files.file("modules.json")
            and {"sentence embedder", "text classifier"} & {*request.tasks}
        ):
            return _sentence_model(files, request), [files]
        if "gguf_file" not in files.options and (adapter := files.json("adapter_config.json")):
            return _adapted(files, adapter, request)
        if request.base is not None:
            raise ConfigError(f"base goes with the files of an adapter, and {files.name} has no adapter_config.json")
        return _pretrained(files, request), [files]
    except HeadwiseError:
        raise
    except (OSError, SafetensorError, json.JSONDecodeError) as error:
        raise CheckpointError(f"cannot load {files.name}: {error}") from error
    except (ImportError, KeyError, NotImplementedError, RuntimeError, ValueError) as error:
        raise UnsupportedModelError(f"transformers cannot load {files.name}: {error!s:.600}") from error


def _loading_options(files: Files, request: LoadRequest, config: Any = None) -> dict[str, Any]:
    options = {key: value for key, value in request.options.items() if key in LOADING_OPTIONS and key != "gguf_file"}
    if (device := torch_device(request.device)) is not None and "device_map" not in options and device.type != "cpu":
        options["device_map"] = device
    if request.dtype is not None and not isinstance(getattr(torch, request.dtype, None), torch.dtype):
        raise ConfigError(f"dtype must be float32, float64, float16 or bfloat16, got {request.dtype!r}")
    is_quantised = getattr(config, "quantization_config", None) is not None
    options["dtype"] = "auto" if is_quantised and request.dtype is None else getattr(torch, request.dtype or "float32")
    if config is not None and getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options.setdefault("attn_implementation", "eager")  # the fused kernel leaves the cap out
    return options | ({} if "gguf_file" in files.options else {"use_safetensors": True})


def _pretrained(
    files: Files, request: LoadRequest, auto: str | None = None, supplied: Collection[str] = (), **settings: Any
) -> Any:
    """`supplied` are the modules whose weights an adapter brings. Any other weight that is missing is an error."""
    stored = {} if "gguf_file" in files.options else files.json("config.json") or {}
    if stored.get("auto_map") and not files.options["trust_remote_code"]:
        raise UnsupportedModelError(
            f"{files.name} names code of its own (auto_map). "
            "If you have read it, load with trust_remote_code=True (--trust-remote-code)"
        )
    if "gguf_file" not in files.options and not files.has_any("model.safetensors.index.json", "model.safetensors"):
        raise CheckpointError(f"cannot load {files.name}: {_PICKLE}")
    config = transformers.AutoConfig.from_pretrained(files.location, **files.options, **settings)
    own = [name for name in stored.get("auto_map", ()) if name.startswith("AutoModel")]
    named = auto or max(own, key=len, default=None) or next(iter(config.architectures or ()), "AutoModelForCausalLM")
    if not hasattr(transformers, named):
        raise UnsupportedModelError(f"transformers {transformers.__version__} has no {named}")
    options = files.options | _loading_options(files, request, config)
    if not named.startswith("Auto"):
        options.pop("trust_remote_code")
    model, report = getattr(transformers, named).from_pretrained(
        files.location, config=config, output_loading_info=True, ignore_mismatched_sizes=bool(supplied), **options
    )
    absent = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    unused = {"masked_spec_embed", *["pooler"] * named.endswith("Model")}  # the first serves training alone
    if missing := sorted(key for key in absent if not {*supplied, *unused} & {*key.split(".")}):
        raise CheckpointError(f"{files.name} lacks weights that a {type(model).__name__} needs, such as {missing[0]}")
    return model


def _adapted(files: Files, adapter: dict[str, Any], request: LoadRequest) -> tuple[Any, list[Files]]:
    peft, trusts = _library("peft"), files.options["trust_remote_code"]
    if (weights := files.file("adapter_model.safetensors")) is None:
        raise CheckpointError(f"cannot load {files.name}: {_PICKLE}")
    if (base := request.base or adapter.get("base_model_name_or_path")) is None:
        raise CheckpointError(f"{files.name} is an adapter that does not name its base, so give it as base= or --base")
    if not is_name(base):
        raise UnsupportedModelError(
            "an adapter would change the base in memory; give PeftModel.from_pretrained(base, adapter)"
        )
    base_files = Files(base, None if request.base else adapter.get("revision"), trusts)
    if base_files.file("adapter_config.json"):
        raise UnsupportedModelError(f"its base {base_files.name} has an adapter too; give the PEFT model itself")
    auto, saved = _BY_ADAPTERS_TASK.get(adapter.get("task_type") or ""), [*(adapter.get("modules_to_save") or ())]
    auto = auto or (adapter.get("auto_mapping") or {}).get("base_model_class")
    settings = {
        key: value
        for key, value in (files.json("config.json") or {}).items()
        if key in ("id2label", "problem_type", "pad_token_id")
    }
    with safe_open(weights, "np") as tensors:
        heads = [
            tensors.get_slice(name).get_shape()[0]
            for name in tensors.offset_keys()
            if name.endswith(("classifier.weight", "score.weight", "out_proj.weight"))
            and "lora" not in name
            and ".pre_" not in name
        ]
    if heads and str(adapter.get("task_type")).endswith("_CLS") and "id2label" not in settings:
        stored = (base_files.json("config.json") or {}).get("id2label") or {0: "", 1: ""}
        settings |= {} if len(stored) == heads[-1] else {"num_labels": heads[-1]}
    model = _pretrained(base_files, request, auto, [*saved, *["pre_classifier"] * ("classifier" in saved)], **settings)
    return peft.PeftModel.from_pretrained(model, files.location, revision=files.options.get("revision")).eval(), [
        files,
        base_files,
    ]


def _sentence_model(files: Files, request: LoadRequest) -> Any:
    library = _library("sentence_transformers")
    for folder in (module.get("path") for module in files.json("modules.json")):
        if not files.has_any(
            *(
                os.path.join(folder, name)
                for name in ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
            )
        ) and files.has_any(*(os.path.join(folder, name) for name in ("pytorch_model.bin", "adapter_model.bin"))):
            raise CheckpointError(f"cannot load {files.name}: {_PICKLE}")
    kind = (files.json("config_sentence_transformers.json") or {}).get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise UnsupportedModelError(f"a {kind} of sentence-transformers is not implemented")
    options = _loading_options(files, request)
    device = str(options.pop("device_map", "cpu")) if "device_map" not in request.options else None
    return getattr(library, kind)(files.location, device=device, model_kwargs=options, **files.options).eval()


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UnsupportedModelError(f"it needs `pip install {name.replace('_', '-')}`: {error}") from error
