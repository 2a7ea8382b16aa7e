"""Latent attention and DeepSeek's network in float64 torch, under rules that autograd carries out.

Nothing here comes from headwise. `Gradient` differentiates, `GradientForm` holds the right things constant, and
`Exact` makes autograd carry relevance itself, with every denominator.
"""

import math

import torch


class Gradient:
    def __init__(self, attention="attnlrp"):
        self.holds_gates = attention == "cplrp"

    def linear(self, f, *terms):
        return f(*terms)

    def product(self, f, a, b):
        return f(a, b)

    def gated(self, f, gate, value):
        return self.linear(lambda v: f(gate.detach(), v), value) if self.holds_gates else self.product(f, gate, value)

    def pointwise(self, f, x):
        return f(x)

    def softmax(self, x, visible):
        return x.masked_fill(~visible, -math.inf).softmax(-1)

    def constant(self, x):
        return x

    def scaled(self, x, factor):
        return x * factor

    def project(self, x, weight, bias=None):
        return self.linear(lambda x: torch.nn.functional.linear(x, weight, bias), x)

    def norm(self, x, weight, eps=1e-6):
        return self.scaled(x, weight * self.constant((x.square().mean(-1, keepdim=True) + eps) ** -0.5))

    def turn(self, x, angles, magnitude=1.0):
        turns = torch.polar(torch.full_like(angles, magnitude), angles)
        return self.linear(
            lambda x: torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns).flatten(-2), x
        )

    def attend(self, q, k, v, scale, visible):
        scores = self.scaled(self.product(lambda q, k: q @ k.mT, q, k), scale)
        return self.gated(torch.matmul, self.softmax(scores, visible), v)

    def pull(self, x, y, direction):
        """What arrives on x from the score `sum(y * direction)`."""
        return torch.autograd.grad(y, x, direction)[0]


class GradientForm(Gradient):
    def product(self, f, a, b):
        y = f(a, b)
        return (y + y.detach()) / 2

    def pointwise(self, f, x):
        return x * (f(x) / x).detach()

    def constant(self, x):
        return x.detach()

    def pull(self, x, y, direction):
        return x.detach() * super().pull(x, y, direction)


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, rule, *inputs):
        ctx.rule = rule
        return y.clone()

    @staticmethod
    def backward(ctx, relevance):
        return None, None, *ctx.rule(relevance)


class Exact(GradientForm):
    """Biases count in the denominators."""

    def __init__(self, attention, epsilon):
        super().__init__(attention)
        self.epsilon = epsilon

    def linear(self, f, *terms, factors=1):
        y, vjp = torch.func.vjp(f, *(term.detach() for term in terms))
        denominator = factors * y + self.epsilon * (1 - 2 * (y < 0).double())

        def rule(relevance):
            return [term.detach() * d for term, d in zip(terms, vjp(relevance / denominator), strict=True)]

        return _Carry.apply(y.detach(), rule, *terms)

    def product(self, f, a, b):
        return self.linear(f, a, b, factors=2)

    def gated(self, f, gate, value):
        if f is not torch.mul:
            return super().gated(f, gate, value)
        share, y = 0.0 if self.holds_gates else 0.5, (gate * value).detach()
        return _Carry.apply(y, lambda r: [(share * r).sum_to_size(gate.shape), (1 - share) * r], gate, value)

    def pointwise(self, f, x):
        return _Carry.apply(f(x).detach(), lambda r: [r], x)

    def scaled(self, x, factor):
        return self.pointwise(lambda x: x * factor, x)

    def softmax(self, x, visible):
        s = super().softmax(x.detach(), visible)
        return _Carry.apply(s, lambda r: [x.detach() * visible * (r - s * r.sum(-1, keepdim=True))], x)

    def pull(self, x, y, direction):
        return Gradient.pull(self, x, y, direction * y.detach())


def _heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def _with_rotary(rules, q, k, rotary_key, turn):
    plain = k.shape[-1]
    q = torch.cat([q[..., :plain], rules.turn(q[..., plain:], *turn)], -1)
    return q, torch.cat([k, rules.turn(rotary_key, *turn)[:, None].expand(-1, k.shape[1], -1, -1)], -1)


def _lower_triangle(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril()


def latent_layer(rules, weights, x, heads, causal):
    """MLA or EG-MLA, from headwise's names for the weights. It has the options that they show."""

    def step(name, x):
        if f"{name}.0.weight" in weights:
            groups = sum(key.startswith(name) for key in weights)
            return torch.cat([step(f"{name}.{group}", x) for group in range(groups)], -1)
        if (weight := weights.get(f"{name}.weight")) is None:
            return x
        return rules.norm(x, weight) if weight.ndim == 1 else rules.project(x, weight, weights.get(f"{name}.bias"))

    q = _heads(step("q_proj", step("q_norm", step("q_down_proj", x))), heads)
    latent = step("kv_norm", step("kv_down_proj", x))
    k, v = _heads(step("k_up_proj", latent), heads), _heads(step("v_up_proj", latent), heads)
    if width := q.shape[-1] - k.shape[-1]:
        angles = torch.arange(x.shape[1]).double()[:, None] * 1e4 ** (-torch.arange(0, width, 2).double() / width)
        q, k = _with_rotary(rules, q, k, step("k_rope_proj", x), [angles])
    context = rules.attend(q, k, v, q.shape[-1] ** -0.5, _lower_triangle(x) | (not causal))
    return step("out_proj", context.transpose(1, 2).flatten(2))


def deepseek(rules, model, x):
    """The normed hidden states of a transformers model, which gives its weights, angles and choice of experts."""
    rotary = model.model.rotary_emb
    turn = torch.arange(x.shape[1]).double()[:, None] * rotary.inv_freq.double(), rotary.attention_scaling
    for layer in model.model.layers:
        mixed = _attention(rules, layer.self_attn, rules.norm(x, layer.input_layernorm.weight), turn)
        x = rules.linear(torch.add, x, mixed)
        feed = _experts if hasattr(layer.mlp, "experts") else _dense
        x = rules.linear(torch.add, x, feed(rules, layer.mlp, rules.norm(x, layer.post_attention_layernorm.weight)))
    return rules.norm(x, model.model.norm.weight)


def _attention(rules, layer, x, turn):
    def project(linear, x):
        return rules.project(x, linear.weight, linear.bias)

    if layer.q_proj is None:
        q = project(layer.q_b_proj, rules.norm(project(layer.q_a_proj, x), layer.q_a_layernorm.weight))
    else:
        q = project(layer.q_proj, x)
    latent, rotary_key = project(layer.kv_a_proj_with_mqa, x).tensor_split([layer.kv_lora_rank], -1)
    both = _heads(project(layer.kv_b_proj, rules.norm(latent, layer.kv_a_layernorm.weight)), layer.num_heads)
    k, v = both.tensor_split([layer.qk_nope_head_dim], -1)
    q, k = _with_rotary(rules, _heads(q, layer.num_heads), k, rotary_key, turn)
    return project(layer.o_proj, rules.attend(q, k, v, layer.scaling, _lower_triangle(x)).transpose(1, 2).flatten(2))


def _swiglu(rules, x, gate, up, down):
    opened = rules.pointwise(torch.nn.functional.silu, rules.project(x, gate))
    return rules.project(rules.gated(torch.mul, opened, rules.project(x, up)), down)


def _dense(rules, mlp, x):
    return _swiglu(rules, x, mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight)


def _experts(rules, layer, x):
    """Every expert runs on every token, and the chosen ones are picked out afterwards."""
    router, chosen = layer.gate, layer.gate(x.detach())[2][None]
    logits = rules.project(x, router.weight)
    if is_sigmoid := hasattr(router, "e_score_correction_bias"):
        weights = rules.pointwise(torch.sigmoid, logits).gather(-1, chosen)
        if router.norm_topk_prob:
            weights = rules.scaled(weights, 1 / rules.constant(weights.sum(-1, keepdim=True)))
    else:
        weights = rules.softmax(logits, torch.tensor(True)).gather(-1, chosen)
    pairs = zip(layer.experts.gate_up_proj, layer.experts.down_proj, strict=True)
    outputs = torch.stack([_swiglu(rules, x, *gate_up.chunk(2), down) for gate_up, down in pairs], 2)
    weights = rules.scaled(weights, router.routed_scaling_factor)
    picked, weights = outputs.take_along_dim(chosen[..., None], 2), weights[..., None]
    terms = rules.scaled(picked, rules.constant(weights)) if is_sigmoid else rules.gated(torch.mul, weights, picked)
    return rules.linear(torch.add, rules.linear(lambda t: t.sum(2), terms), _dense(rules, layer.shared_experts, x))
