"""Tiny classifiers, and the relevance rules restated as hooks on transformers' own models."""

import contextlib

import torch
import transformers
from torch import nn
from torch.nn import functional

from tiny_models import save_random

LABELS = ("Sad", "so-so", "happy, glad", "Größe")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "film", "was", "good", "bad", "##ly", "cafe", "東", "!"]
_SIZES = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20}
_TEXT = {"vocab_size": 20, "max_position_embeddings": 16}
_CONFIGS = {
    "Bert": _SIZES | _TEXT,
    "DistilBert": {"dim": 12, "n_layers": 2, "n_heads": 3, "hidden_dim": 20} | _TEXT,
    "ViT": _SIZES | {"image_size": (13, 8), "patch_size": (4, 2)},
    # Grids of 11 x 9, 6 x 5 and 3 x 3: filler in windows and in merges, and a last stage that one window spans.
    "Swin": {
        "image_size": (22, 18),
        "patch_size": 2,
        "embed_dim": 6,
        "depths": [2, 2, 2],
        "num_heads": [2, 3, 4],
        "window_size": 3,
        "layer_norm_eps": 1e-3,
    },
}
_TANH_EPSILON = 1e-10  # stabilises tanh(x) / x
_SHARES = {"q": 0.25, "k": 0.25, "v": 0.5}
_PROJECTIONS = {
    name: role[0] for role in ("query", "key", "value") for name in (role, f"{role[0]}_proj", f"{role[0]}_lin")
}


def save_classifier(family, folder, *, labels=LABELS, new_names=False, **options):
    """Save a random classifier with what reads its inputs, and return it in float64."""
    config = getattr(transformers, f"{family}Config")(id2label=dict(enumerate(labels)), **_CONFIGS[family] | options)
    is_text = "Bert" in family
    kind = getattr(transformers, f"{family}For{'Sequence' if is_text else 'Image'}Classification")
    model = save_random(kind, config, folder, save_original_format=not new_names)
    if is_text:
        (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", encoding="utf-8")
    else:
        size = dict(zip(("height", "width"), config.image_size, strict=True))
        each = {
            "image_mean": [0.4, 0.5, 0.6][: config.num_channels],
            "image_std": [0.3, 0.2, 0.25][: config.num_channels],
        }
        transformers.ViTImageProcessorPil(size=size, **each).save_pretrained(folder)
    return model.double()


def _as(value, path):
    """`value`, with the gradient of `path` times the constant `value / path`."""
    return path * (value / torch.where(path == 0, 1.0, path)).detach()


def _layer_norm(module, inputs, output):
    centred = inputs[0] - inputs[0].mean(-1, keepdim=True)
    return (
        centred / (centred.square().mean(-1, keepdim=True) + module.eps).sqrt().detach() * module.weight + module.bias
    )


def _gamma(gamma):
    def hook(module, inputs, z):
        def apply(x, weight, bias=None):
            if isinstance(module, nn.Conv2d):
                return functional.conv2d(x, weight, bias, module.stride)
            return functional.linear(x, weight, bias)

        x, weight, bias = inputs[0], module.weight, None if module.bias is None else module.bias.relu()
        positive = apply(x.relu(), weight.relu(), bias) + apply((-x).relu(), (-weight).relu())
        return _as(z, z + gamma * torch.where(z > 0, positive, z - positive))

    return hook


@contextlib.contextmanager
def rules(model, attention="attnlrp", gamma=0.0):
    """While this lasts, input x gradient is relevance."""
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            found = []
            if isinstance(module, nn.LayerNorm):
                found.append(_layer_norm)
            if isinstance(module, nn.Tanh):
                found.append(lambda module, inputs, output: _as(output, inputs[0] + _TANH_EPSILON * inputs[0].sign()))
            if "GELU" in type(module).__name__:
                found.append(lambda module, inputs, output: _as(output, inputs[0]))
            if gamma and isinstance(module, nn.Linear | nn.Conv2d) and name != "classifier":
                found.append(_gamma(gamma))
            if role := _PROJECTIONS.get(name.rpartition(".")[2]):
                share = _SHARES[role] if attention == "attnlrp" else float(role == "v")
                found.append(lambda module, inputs, y, share=share: y * share + (y * (1 - share)).detach())
            for hook in found:
                hooks.enter_context(module.register_forward_hook(hook))
        yield


def relevance(model, given, target, contrast=None, **options):
    """The score and the relevance of each token or pixel, for one row of ids or one picture's pixels."""
    given = torch.as_tensor(given)
    is_text = not given.is_floating_point()
    x = (model.get_input_embeddings()(given[None]) if is_text else given.to(model.dtype)).detach().requires_grad_()
    with rules(model, **options):
        logits = model(**{"inputs_embeds" if is_text else "pixel_values": x}).logits[0]
        score = logits[target] - (logits.mean() if contrast is None else logits[contrast])
        (gradient,) = torch.autograd.grad(score, x)
    return score.item(), (x * gradient)[0].sum(-1 if is_text else 0).detach().numpy()


def by_patch(pixels, explanation):
    """Add up a map of pixels over the patches of an explanation."""
    high, wide = explanation.patch_size
    rows, cols = explanation.relevance.shape
    return [
        [pixels[r * high : (r + 1) * high, c * wide : (c + 1) * wide].sum() for c in range(cols)] for r in range(rows)
    ]
