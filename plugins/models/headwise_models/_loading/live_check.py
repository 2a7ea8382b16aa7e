"""Compares a loaded model with the object in memory that it was copied from, on a short pass of each.

An object can differ from its weights and config in any way: another activation, another scale, a rewritten buffer.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import to_numpy
from headwise_models._checkpoints.opening import is_sentence_transformer
from headwise_models._errors import UnsupportedModelError
from headwise_models._family import Plan

_ROWS, _TOKENS = 2, 24
# The largest difference allowed, as a share of the largest output. Rounding gives up to 1e-5 on real models.
_TOLERANCE = 1e-4
_TOLERANCE_OFF_CPU = 5e-3  # a GPU may multiply in TF32
_TOLERANCE_16_BIT_BUFFERS = 3e-2  # `.bfloat16()` also rounds RoPE's frequencies, which are no weights
_KNOWN_CODE = ("torch.", "transformers.", "accelerate.", "peft.", "sentence_transformers.")
_KERNEL_SETTINGS = ("_attn_implementation_internal", "_experts_implementation_internal")
_STANDARD_KERNELS = ("sdpa", "flash_attention", "flex_attention", "kernels-community/", "grouped_mm", "batched_mm")


def refuse_custom_code(original: Any) -> None:
    """Such code may act on some inputs alone, so no trial pass can clear it."""
    for path, module in original.named_modules():
        for name in _KERNEL_SETTINGS:
            kernel = getattr(getattr(module, "config", None), name, None)
            if isinstance(kernel, str) and not kernel.startswith(("auto", "eager", *_STANDARD_KERNELS)):
                raise UnsupportedModelError(f"it runs on {kernel!r}, a function that is not transformers' own")
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        for what, code in [("a forward method", module.forward), *(("a hook", hook) for hook in hooks)]:
            if not str(getattr(getattr(code, "func", code), "__module__", "")).startswith(_KNOWN_CODE):
                raise UnsupportedModelError(
                    f"{path or 'it'} has {what} that is not transformers' own, and only weights and config are read; "
                    "take it off, and steer with edit= instead"
                )


def check_agrees(model: Any, plan: Plan, original: Any) -> None:
    """`model` is what `load` made of `original`, in float32 or float64."""
    rng, ours, theirs = np.random.default_rng(0), [], []
    for _ in range(_ROWS):
        inputs = _inputs(model, plan, rng)
        ours.append(_our_output(model, plan, inputs))
        try:
            with _in_float32(original):
                theirs.append(_their_output(original, plan, inputs))
        except Exception as error:
            raise UnsupportedModelError(f"its own forward pass fails ({type(error).__name__}: {error})") from error
    found, expected = np.stack(ours), np.stack(theirs)
    tolerance = _TOLERANCE if next(original.parameters()).device.type == "cpu" else _TOLERANCE_OFF_CPU
    if any(buffer.element_size() == 2 for buffer in original.buffers()):
        tolerance = _TOLERANCE_16_BIT_BUFFERS
    gap = np.abs(found - expected).max() if found.shape == expected.shape else np.inf
    if gap > tolerance * np.abs(expected).max():
        raise UnsupportedModelError(
            f"its outputs are up to {gap:.3g} away from what its weights and config give, so it has been changed in "
            "a way that they do not record, such as a module or an attribute that was replaced"
        )


def _inputs(model: Any, plan: Plan, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
    if plan.patching is not None:
        return {"pixel_values": rng.normal(size=(1, plan.patching.channels, *plan.patching.image)).astype(np.float32)}
    ids = rng.integers(model.vocab_size, size=(1, min(_TOKENS, model.context_length)))
    if plan.task == "encoder-decoder":
        return {"input_ids": ids, "decoder_input_ids": ids}
    if model.config.get("is_encoder_decoder"):  # BART's classifier reads its text there
        ids[0, -1] = model.config["eos_token_id"]
    return {"input_ids": ids}


def _our_output(model: Any, plan: Plan, inputs: dict[str, NDArray[Any]]) -> NDArray[Any]:
    first, *rest = inputs.values()
    if plan.task == "sentence embedder":
        return to_numpy(model.embed(first.tolist()))
    options = {"decoder_ids": rest[0]} if rest else {"token_type_ids": 0 * first} if plan.token_types > 1 else {}
    return to_numpy(model.logits(first, **options))


def _their_output(original: Any, plan: Plan, inputs: dict[str, NDArray[Any]]) -> NDArray[Any]:
    torch, weight = sys.modules["torch"], next(original.parameters())
    given = {name: torch.tensor(value, device=weight.device) for name, value in inputs.items()}
    given = {name: value.to(weight.dtype) if value.is_floating_point() else value for name, value in given.items()}
    given |= {"attention_mask": torch.ones_like(given["input_ids"])} if "input_ids" in given else {}
    if is_sentence_transformer(original) and plan.sentences is not None:
        output = original(given)["sentence_embedding"][:, : plan.sentences.truncate_dim]
    else:
        original = original[0].auto_model if is_sentence_transformer(original) else original
        original = original.get_base_model() if hasattr(original, "get_base_model") else original
        outputs = (original if plan.sentences is None else original.base_model)(**given, return_dict=True)
        output = outputs.get("logits", outputs[0])  # a router's loss may come first
        if plan.sentences is not None:
            output = output[:, -1] if plan.sentences.poolings == ("lasttoken",) else output.mean(1)
        elif "start_logits" in outputs:
            output = torch.stack([outputs["start_logits"], outputs["end_logits"]], -1)
        elif "last_hidden_state" in outputs:  # a body, whose embedding serves as its head
            output, cap = output @ original.get_input_embeddings().weight.T, plan.network.logit_cap
            output = output if cap is None else cap * torch.tanh(output / cap)
    array: NDArray[Any] = output.cpu().numpy()
    return array


@contextmanager
def _in_float32(original: Any) -> Iterator[None]:
    """For inference, with eager kernels, and each 16-bit weight widened as it is used. The object is then restored.

    In 16 bits, its rounding would hide a change. The faster kernels leave out some options, such as a cap on scores.
    """
    torch = sys.modules["torch"]
    narrow = (torch.bfloat16, torch.float16)

    def widened(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(widened, value))
        if isinstance(value, torch.Tensor):
            return value.float() if value.dtype in narrow else value
        return torch.float32 if isinstance(value, torch.dtype) and value in narrow else value

    class Widening(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined, misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return function(*widened(args), **{name: widened(value) for name, value in (kwargs or {}).items()})

    with ExitStack() as undo:
        for module in original.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training, config = False, getattr(module, "config", None)
            for name in _KERNEL_SETTINGS:
                if str(kernel := getattr(config, name, "")).startswith(_STANDARD_KERNELS):
                    undo.callback(setattr, config, name, kernel)
                    setattr(config, name, "eager")
        with torch.no_grad(), Widening():
            yield
