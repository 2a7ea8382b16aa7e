"""transformers' own models with hooks at our stages, and their relevance by headwise_torch."""

import re
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch

from headwise_torch import Recording

_BLOCK = re.compile(r".*\.(h|layers?|blocks?)\.\d+")
_PARTS = {  # within a block
    "attention.context": r"(attn|attention|0\.SelfAttention)\.(c_proj|o_proj|out_proj|o|dense|output\.dense)",
    "mlp.activation": r"(mlp\.(c_proj|down_proj|dense_4h_to_h|fc2)|^fc2|^output\.dense|DenseReluDense\.wo)",
}
_EMBEDDINGS = ("wte", "embed_tokens", "embed_in", "word_embeddings")


class Found(NamedTuple):
    logits: np.ndarray
    score: float
    relevance: np.ndarray  # of each token, or of each pixel
    values: dict
    on_stages: dict


def blocks_of(peer):
    found = {name: module for name, module in peer.named_modules() if _BLOCK.fullmatch(name)}
    inner = {name: module for name, module in found.items() if "swin" not in name or "blocks" in name}
    return [module for name, module in inner.items() if not any(name.startswith(f"{other}.") for other in inner)]


def hook(peer, stage, function):
    """`function` gets the stage with its heads side by side, and returns what takes its place."""
    _, layer, name = stage.split(".", 2)
    block = blocks_of(peer)[int(layer)]
    if name == "output":
        return block.register_forward_hook(
            lambda _, x, y: (function(y[0]), *y[1:]) if isinstance(y, tuple) else function(y)
        )
    if name == "mlp.down_proj":
        return part(block, "mlp.activation").register_forward_hook(lambda _, x, y: function(y))
    return part(block, name).register_forward_pre_hook(lambda _, x: (function(x[0]),))


def part(block, stage):
    return next(module for name, module in block.named_modules() if re.search(f"{_PARTS[stage]}$", name))


def run(model, peer, prompt, score, read=(), edits=(), answer=(), **options):
    """Explain `score(logits, values)`. `edits` are pairs of a stage and a function, and a read sees what they made."""
    recording, values, inputs = Recording(**options), {}, []

    def keep(stage):
        return lambda x: values.setdefault(stage, recording.keep(stage, x))

    def mark(x):
        inputs.append(len(inputs))
        return recording.input(inputs[-1], x)

    with ExitStack() as hooks:
        for stage, function in (*edits, *((stage, keep(stage)) for stage in read)):
            hooks.enter_context(hook(peer, stage, function))
        for module in {m for name, m in peer.named_modules(remove_duplicate=False) if name.endswith(_EMBEDDINGS)}:
            hooks.enter_context(module.register_forward_hook(lambda _, x, y: mark(y)))
        with recording:
            if isinstance(prompt, np.ndarray):
                given = {"pixel_values": mark(torch.as_tensor(model.preprocess(prompt)))}
            elif peer.config.is_encoder_decoder:
                written = [*model.pipeline.process(prompt).decoder_input_ids, *answer]
                given = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": torch.tensor([written])}
            else:
                given = {"input_ids": torch.tensor([[*prompt, *answer]])}
                if types := model.pipeline.process(prompt).tokens.types:
                    given["token_type_ids"] = torch.tensor([types])
            logits = peer(**given, **({"use_cache": False} if peer.can_generate() else {})).logits[0]
            total = score(logits, {stage: x[0] for stage, x in values.items()})
    result = recording.backward(total)
    on_inputs = [result.relevance(key)[0] for key in inputs]
    return Found(
        logits.detach().numpy(),
        total.item(),
        (on_inputs[0].sum(0) if "pixel_values" in given else torch.cat([x.sum(-1) for x in on_inputs])).numpy(),
        {stage: x[0].detach().numpy() for stage, x in values.items()},
        {stage: result.relevance(stage)[0].numpy() for stage in values},
    )


def logit(index):
    return lambda logits, _: logits.reshape(-1, logits.shape[-1])[-1, index]


def like(ours, relevance):
    """Pixels are summed over each patch."""
    if relevance.ndim == 1:
        return relevance
    (rows, cols), (high, wide) = ours.relevance.shape, np.broadcast_to(ours.patch_size, 2)
    return relevance[: rows * high, : cols * wide].reshape(rows, high, cols, wide).sum(axis=(1, 3))
