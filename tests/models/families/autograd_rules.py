"""The relevance rules of the model families, restated as hooks on transformers' own models."""

import contextlib
from functools import partial

import torch
from torch import nn

_ROLES = {name: name[0] for x in "qkv" for name in (x, f"{x}_proj", f"{x}_lin")}
_ROLES |= {name: name[0] for name in ("query", "key", "value")}
_SHARES = {"attnlrp": {"q": 0.25, "k": 0.25, "v": 0.5}, "cplrp": {"q": 0.0, "k": 0.0, "v": 1.0}}
_GATE_SHARES = {"attnlrp": (0.5, 0.5), "cplrp": (0.0, 1.0)}


def identity_rule(value, x):
    """`value`, with the gradient of `x` times the constant `value / x`."""
    return x * (value / torch.where(x == 0, 1.0, x)).detach()


def share_of(y, share):
    return y * share + (y * (1 - share)).detach()


def _layer_norm(module, inputs, output):
    centred = inputs[0] - inputs[0].mean(-1, keepdim=True)
    spread = (centred.square().mean(-1, keepdim=True) + module.eps).sqrt().detach()
    return centred / spread * module.weight + (0 if module.bias is None else module.bias)


def _identity(module, inputs, output):
    return identity_rule(output, inputs[0])


def _experts(attention, module, inputs, output):
    """Every expert runs on every token. The sum that normalises the chosen weights is a constant."""
    x, (gate, up), experts = inputs[0], _GATE_SHARES[attention], module.experts
    scores = (x @ module.gate.weight.T).softmax(-1)
    weights = scores * (scores >= scores.topk(module.gate.top_k).values[..., -1:])
    weights = weights / weights.sum(-1, keepdim=True).detach() if module.gate.norm_topk_prob else weights
    gates, ups = torch.einsum("nld,ehd->nleh", x, experts.gate_up_proj).chunk(2, -1)
    hidden = share_of(identity_rule(nn.functional.silu(gates), gates), gate) * share_of(ups, up)
    outputs = torch.einsum("nleh,edh->nled", hidden, experts.down_proj)
    mixed = (share_of(weights, gate)[..., None] * share_of(outputs, up)).sum(2)
    torch.testing.assert_close(mixed, output, atol=1e-4, rtol=1e-4)
    return mixed


def hook_for(name, module, attention):
    kind, last, (gate, up) = type(module).__name__, name.rpartition(".")[2], _GATE_SHARES[attention]
    if isinstance(module, nn.LayerNorm):
        return _layer_norm
    if kind.endswith("SparseMoeBlock"):
        return partial(_experts, attention)
    if any(part in kind for part in ("RMSNorm", "T5LayerNorm", "GELU", "SiLU")):
        return _identity
    qkv = tuple(_SHARES[attention].values())
    if parts := {"Wqkv": qkv, "c_attn": qkv, "Wi": (gate, up)}.get(last):  # several projections in one
        return lambda module, inputs, y: torch.cat(list(map(share_of, y.chunk(len(parts), -1), parts)), -1)
    share = _SHARES[attention][_ROLES[last]] if last in _ROLES else None
    share = {"wi_0": gate, "gate_proj": gate, "wi_1": up, "up_proj": up}.get(last, share)
    return None if share is None else lambda module, inputs, y: share_of(y, share)


@contextlib.contextmanager
def rules(model, attention="attnlrp"):
    """While this lasts, input x gradient is relevance. Any call of `torch.tanh` has the identity rule."""
    tanh = torch.tanh
    with contextlib.ExitStack() as undo:
        for name, module in model.named_modules():
            if hook := hook_for(name, module, attention):
                undo.enter_context(module.register_forward_hook(hook))
        undo.callback(setattr, torch, "tanh", tanh)
        torch.tanh = lambda x: identity_rule(tanh(x), x)
        yield


def relevance(model, score_of, attention="attnlrp", **ids):
    """The score, and the relevance of every token that the model embeds, in the order in which it embeds them."""
    embedded = []

    def keep(module, inputs, output):
        embedded.append(output.detach().requires_grad_())
        return embedded[-1]

    with rules(model, attention), contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith("embed_tokens"):
                hooks.enter_context(module.register_forward_hook(keep))
        score = score_of(model(**{name: torch.tensor([row]) for name, row in ids.items()}, use_cache=False).logits[0])
        gradients = torch.autograd.grad(score, embedded)
    return score.item(), torch.cat([(x * g)[0].sum(-1) for x, g in zip(embedded, gradients, strict=True)]).detach()


def centered(*targets):
    """The sum of the centred logits of the final tokens."""
    return lambda logits: sum(row[t] - row.mean() for row, t in zip(logits[-len(targets) :], targets, strict=True))
