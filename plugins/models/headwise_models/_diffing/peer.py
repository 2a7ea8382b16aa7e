"""transformers as a side of `headwise.diff`. It is imported only once somebody runs that side."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from typing import Any

from numpy.typing import NDArray

from headwise import BackendUnavailableError, ConfigError
from headwise._internal.checks import one_of
from headwise.plugins import DiffModel, DiffPeer
from headwise_models._diffing.adapter import DiffCall, is_transformers_model
from headwise_models._diffing.stage_map import Heard, StageMap
from headwise_models._errors import CheckpointError
from headwise_models._inputs import Batch

_DTYPES = ("bfloat16", "float16", "float32")  # in float64, its norms, RoPE and softmax still work in float32
_AUTO_CLASSES = {
    "language model": "AutoModelForCausalLM",
    "text classifier": "AutoModelForSequenceClassification",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
    "token classifier": "AutoModelForTokenClassification",
    "masked language model": "AutoModelForMaskedLM",
    "image classifier": "AutoModelForImageClassification",
}


def as_peer(given: Any) -> DiffPeer | None:
    """From "transformers", with an optional dtype after a colon, or from a model of that library."""
    if is_transformers_model(given):
        subject, theirs = given, given.get_base_model() if hasattr(given, "get_base_model") else given
        dtype = str(theirs.dtype).removeprefix("torch.")
    elif isinstance(given, str) and (parts := given.strip().lower().partition(":"))[0] == "transformers":
        subject, theirs, dtype = None, None, parts[2] or "float32"
    else:
        return None
    dtype = one_of("the dtype of transformers", dtype, _DTYPES)
    return DiffPeer(name="transformers", dtype=dtype, run=partial(_run, theirs, dtype), subject=subject)


def _run(theirs: Any, dtype: str, model: DiffModel) -> tuple[dict[str, NDArray[Any]], NDArray[Any]]:
    call = model.source
    if not isinstance(call, DiffCall):
        raise ConfigError("transformers can be a side only for a model of headwise_models")
    theirs = _loaded(call, dtype) if theirs is None else theirs
    stages = StageMap(call.engine.plan, call.module, call.x, dict(theirs.named_modules()))
    heard, logits = _listen(theirs, call, stages.wanted)
    if logits.shape[-1] != call.engine.network.head.out_features:
        raise ConfigError(
            f"the sides do not belong together: {call.pipeline.name} does not have {logits.shape[-1]} logits"
        )
    return stages.translate(heard, logits), logits


def _loaded(call: DiffCall, dtype: str) -> Any:
    if (source := call.engine.source) is None or not source.is_whole:
        raise ConfigError(
            f"transformers cannot load {call.pipeline.name} from files, since it is in memory or has an adapter; give "
            "the transformers or PEFT model itself as the side"
        )
    auto = _AUTO_CLASSES[one_of("the task of a model that transformers runs", call.pipeline.task, _AUTO_CLASSES)]
    try:
        import_module("torch")
        transformers = import_module("transformers")
    except ImportError as error:
        raise BackendUnavailableError(f"this side needs `pip install transformers torch`: {error}") from error
    # Its faster kernels leave out some options, such as a cap on the scores, and refuse some sizes.
    options: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
    options |= {"use_safetensors": True, "trust_remote_code": False}
    try:
        return getattr(transformers, auto).from_pretrained(source.folder, dtype=dtype, **options)
    except Exception as error:
        raise CheckpointError(f"transformers cannot load {call.pipeline.name}: {error}") from error


def _listen(theirs: Any, call: DiffCall, names: Collection[str]) -> tuple[dict[str, Heard], NDArray[Any]]:
    """Run `theirs` once, and leave it as it was. A module counts if it was called once, from one tensor to another."""
    torch, calls = import_module("torch"), defaultdict[str, list[Heard | None]](list)

    def host(tensor: Any) -> NDArray[Any]:
        array: NDArray[Any] = tensor.to("cpu", torch.float32, copy=True).numpy()
        return array

    def hear(name: str, module: Any, arguments: tuple[Any, ...], output: Any) -> None:
        plain = len(arguments) == 1 and torch.is_tensor(arguments[0]) and torch.is_tensor(output)
        calls[name].append(Heard(host(arguments[0]), host(output)) if plain else None)

    batch = Batch.of([call.model_input])
    ids = {key: getattr(batch, key) for key in ("input_ids", "token_type_ids", "decoder_input_ids")}
    inputs = {key: torch.tensor(rows, device=theirs.device) for key, rows in ids.items() if rows is not None}
    inputs |= {key: torch.tensor(array).to(theirs.device, theirs.dtype) for key, array in batch.features.items()}
    with ExitStack() as undo, torch.no_grad():
        for name, module in theirs.named_modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            if name in names:
                undo.callback(module.register_forward_hook(partial(hear, name)).remove)
        try:
            logits = getattr(theirs(**inputs, return_dict=True), "logits", None)
        except Exception as error:
            raise ConfigError(f"transformers cannot run this input: {type(error).__name__}: {error}") from error
    if logits is None:
        raise ConfigError(f"a {type(theirs).__name__} gives no logits; use the class that has the model's head")
    return {name: first for name, (first, *more) in calls.items() if first and not more}, host(logits)
