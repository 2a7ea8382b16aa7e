"""The delta rule, its layer and the Qwen3.5 model in torch, sharing no code with headwise.

`rule` is None for the true function. For "attnlrp" or "cplrp" the values are the same, but parts are detached so that
input x autograd's gradient is relevance.
"""

import torch
from torch.nn import functional


def share(x, part):
    """x, through which only `part` of the gradient flows."""
    return part * x + (1 - part) * x.detach()


def held(x, rule):
    return x if rule is None else x.detach()


def delta_rule(q, k, v, log_alpha, beta, state, scale=1.0, decay_first=True, rule=None):
    written, outputs = k, []
    if rule == "attnlrp":
        q, written, v = share(q, 0.25), share(k, 0.25), share(v, 0.5)
    elif rule == "cplrp":
        q, written = q.detach(), k.detach()
    k, alpha, beta = held(k, rule), held(log_alpha, rule).exp(), held(beta, rule)
    for t in range(q.shape[2]):
        a, b = alpha[:, :, t, None, None], beta[:, :, t, None, None]
        erased = torch.einsum("nhi,nhj,nhjv->nhiv", k[:, :, t], k[:, :, t], a * state if decay_first else state)
        state = a * state - b * erased + b * torch.einsum("nhi,nhv->nhiv", written[:, :, t], v[:, :, t])
        outputs.append(scale * torch.einsum("nhi,nhiv->nhv", q[:, :, t], state))
    return torch.stack(outputs, dim=2), state


def delta_rule_relevance(arrays, on_output, on_state, rule, epsilon, **options):
    """The relevance of q, k, v and the initial state, from the table of shares."""
    q, k, v, log_alpha, beta, state = (torch.tensor(a, requires_grad=True) for a in arrays)
    results = delta_rule(q, k, v, log_alpha, beta, state, rule="held", **options)
    table = [(1 / 4, 1 / 4, 1 / 2, 3 / 4), (0, 1 / 2, 1 / 2, 1)] if rule == "attnlrp" else [(0, 0, 1, 1)] * 2
    operands = (q, k, v, state)
    totals = [torch.zeros_like(operand) for operand in operands]
    for result, relevance, shares in zip(results, (on_output, on_state), table, strict=True):
        if relevance is not None:
            signal = torch.tensor(relevance) / torch.where(result >= 0, result + epsilon, result - epsilon)
            grads = torch.autograd.grad(result, operands, signal.detach(), retain_graph=True, materialize_grads=True)
            for total, operand, grad, part in zip(totals, operands, grads, shares, strict=True):
                total += part * operand.detach() * grad
    return totals


def silu(x, rule):
    return x * held(torch.sigmoid(x), rule)


def gated(gate, x, rule):
    if rule == "cplrp":
        return gate.detach() * x
    return gate * x if rule is None else share(gate * x, 0.5)


def rms(x, eps, rule):
    return x * held(torch.rsqrt(x.square().mean(-1, keepdim=True) + eps), rule)


def heads(x, width):
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def delta_layer(x, w, key_dim, value_dim, rule=None, *, normalize_queries=False, norm_eps=1e-6, **options):
    """`w` has the module's parameters by name. Which ones are there decides the layer's other options."""

    def project(name, inputs=x):
        return functional.linear(inputs, w[f"{name}_proj.weight"], w.get(f"{name}_proj.bias"))

    def mixed(name):
        if (filters := w.get(f"{name}_conv.weight")) is None:
            return project(name)
        padded = functional.pad(project(name).mT, (filters.shape[1] - 1, 0))
        return silu(functional.conv1d(padded, filters[:, None], groups=len(filters)).mT, rule)

    def unit(y):
        return y * held(torch.rsqrt(y.square().sum(-1, keepdim=True) + 1e-6), rule)

    q, k, v = heads(mixed("q"), key_dim), unit(heads(mixed("k"), key_dim)), heads(mixed("v"), value_dim)
    q, k = (y.repeat_interleave(v.shape[1] // k.shape[1], dim=1) for y in (unit(q) if normalize_queries else q, k))
    if "log_rate" in w:
        log_alpha = -w["log_rate"].exp() * functional.softplus(project("alpha") + w["step_bias"], threshold=100)
    else:
        log_alpha = functional.logsigmoid(project("alpha"))
    start = x.new_zeros(*v.shape[:2], key_dim, value_dim)
    out, _ = delta_rule(q, k, v, log_alpha.mT, project("beta").sigmoid().mT, start, rule=rule, **options)
    if "out_norm.weight" in w:
        out = gated(
            heads(silu(project("gate"), rule), value_dim), rms(out, norm_eps, rule) * w["out_norm.weight"], rule
        )
    return project("out", out.transpose(1, 2).flatten(2))


def qwen_logits(x, weights, config, rule):
    """From token embeddings, with the tensors of a Qwen3_5ForCausalLM."""

    def norm(y, weight):
        return rms(y, config.rms_norm_eps, rule) * (1 + weight)

    for index, kind in enumerate(config.layer_types):
        w = _under(weights, f"model.layers.{index}.")
        y = norm(x, w["input_layernorm.weight"])
        if kind == "linear_attention":
            x = x + _qwen_delta(y, _under(w, "linear_attn."), config, rule)
        else:
            x = x + _qwen_attention(y, _under(w, "self_attn."), config, norm, rule)
        y = norm(x, w["post_attention_layernorm.weight"])
        hidden = gated(silu(y @ w["mlp.gate_proj.weight"].T, rule), y @ w["mlp.up_proj.weight"].T, rule)
        x = x + hidden @ w["mlp.down_proj.weight"].T
    return norm(x, weights["model.norm.weight"]) @ weights["lm_head.weight"].T


def _under(weights, prefix):
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def _qwen_delta(x, w, config, rule):
    key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
    sizes = [config.linear_num_key_heads * key_dim] * 2 + [config.linear_num_value_heads * value_dim]
    named = {
        "alpha_proj.weight": w["in_proj_a.weight"],
        "beta_proj.weight": w["in_proj_b.weight"],
        "gate_proj.weight": w["in_proj_z.weight"],
        "out_proj.weight": w["out_proj.weight"],
        "out_norm.weight": w["norm.weight"],
        "log_rate": w["A_log"],
        "step_bias": w["dt_bias"],
    }
    for name, rows, filters in zip(
        "qkv", w["in_proj_qkv.weight"].split(sizes), w["conv1d.weight"].split(sizes), strict=True
    ):
        named |= {f"{name}_proj.weight": rows, f"{name}_conv.weight": filters[:, 0]}
    options = {"normalize_queries": True, "norm_eps": config.rms_norm_eps, "scale": key_dim**-0.5}
    return delta_layer(x, named, key_dim, value_dim, rule, **options)


def _qwen_attention(x, w, config, norm, rule):
    width, length, rope = config.head_dim, x.shape[1], config.rope_parameters
    pairs = int(width * rope["partial_rotary_factor"]) // 2
    angles = torch.outer(torch.arange(length).double(), rope["rope_theta"] ** -(torch.arange(pairs).double() / pairs))

    def turn(y):
        turned = torch.complex(y[..., :pairs], y[..., pairs : 2 * pairs]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, y[..., 2 * pairs :]], dim=-1)

    q, gate = heads(x @ w["q_proj.weight"].T, 2 * width).split(width, dim=-1)
    k, v = (heads(x @ w[f"{name}_proj.weight"].T, width) for name in "kv")
    q, k = turn(norm(q, w["q_norm.weight"])), turn(norm(k, w["k_norm.weight"]))
    k, v = (y.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for y in (k, v))
    scores = q @ k.mT / width**0.5
    scores = share(scores, 0.5) if rule == "attnlrp" else scores
    weights = scores.masked_fill(torch.ones(length, length).triu(1).bool(), -torch.inf).softmax(-1)
    context = share(weights @ v, 0.5) if rule == "attnlrp" else held(weights, rule) @ v
    opening = gate.sigmoid() if rule is None else gate.sigmoid().detach()
    return (opening * context).transpose(1, 2).flatten(2) @ w["o_proj.weight"].T
