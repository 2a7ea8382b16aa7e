"""Trial runs that show whether a language model reads from left to right."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headwise_models import UnsupportedModelError
from headwise_models.engine import Batch
from headwise_transformers._runner import Runner


def sees_later_tokens(runner: Runner, ids: Sequence[int], **more: Any) -> bool:
    """Whether another last token changes the earlier outputs, beyond what a quantiser's rounding can."""
    first, second = (_logits(runner, [*ids[:6], last], **more) for last in ids[6:8])
    change = (first - second).abs().amax(-1)
    return bool(change[:-1].max() > _rounding(runner) * change[-1])


def depends_on_length(runner: Runner, batch: Batch) -> bool:
    """Whether one more token changes the earlier outputs, as under a hook that steers the last token."""
    ids, mask = ("input_ids", "attention_mask")
    if batch.decoder_input_ids is not None:
        ids, mask = "decoder_input_ids", "decoder_attention_mask"
    shorter = replace(batch, **{name: getattr(batch, name)[:, :-1] for name in (ids, mask)})
    with runner.borrowed(), torch.no_grad():
        whole, part = (runner(runner.tensors(each))[0].float() for each in (batch, shorter))
    return bool((whole[:-1] - part).abs().max() > _rounding(runner) * (whole[-1] - whole[-2]).abs().max())


def _rounding(runner: Runner) -> float:
    """As a share of the difference that another token makes."""
    is_exact = runner.body.dtype.itemsize >= 4 and getattr(runner.config, "quantization_config", None) is None
    return 1e-3 if is_exact else 0.1


def has_prefix_types(runner: Runner, ids: Sequence[int]) -> bool:
    """Whether token type 1 marks what is read from left to right, as in PaliGemma."""
    types = torch.tensor([[0] * 4 + [1] * 3], device=runner.device)
    return "token_type_ids" in runner.parameters and not sees_later_tokens(runner, ids, token_type_ids=types)


def check_predicts_next(runner: Runner, ids: Sequence[int]) -> None:
    """XLNet's last output is not its next token's: it generates by filling a blank."""
    given = torch.tensor([ids[:7]], device=runner.device)
    if runner.body.prepare_inputs_for_generation(given)["input_ids"].shape != given.shape:
        raise UnsupportedModelError("it reads its input both ways, and its last output is not its next token's")


def _logits(runner: Runner, ids: Sequence[int], **more: Any) -> Tensor:
    given = torch.tensor([ids], device=runner.device)
    with runner.borrowed(), torch.no_grad():
        return runner({"input_ids": given, "attention_mask": torch.ones_like(given), **more})[0].float()
