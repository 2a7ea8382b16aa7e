"""Each rule of `headwise_torch.relevance`, against its formula, headwise's own layers and conservation."""

import contextlib
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import headwise as hw
from headwise_torch import MultiheadAttention, Recording, from_torch_attention, relevance
from support import relative_error

RULES = ("attnlrp", "cplrp")


@pytest.fixture(autouse=True)
def _in_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def through(f, *inputs, **options):
    """The relevance of the inputs, and that of `f`'s result, for a score that weighs each element of it."""
    with torch.no_grad():
        y = f(*(x.clone() for x in inputs)).detach()
    weights = torch.linspace(-1, 2, y.numel()).reshape(y.shape)
    return relevance(lambda *xs: (f(*xs) * weights).sum(), *inputs, **options), y * weights


def tanh_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


IDENTITY = {
    **{f.__name__: f for f in (F.gelu, F.silu, F.relu, F.relu6, F.mish, F.hardswish, F.elu, F.selu, F.leaky_relu)},
    **{f.__name__: f for f in (torch.tanh, torch.square, torch.abs, torch.erf, F.softsign, F.tanhshrink, F.normalize)},
    "cube": lambda x: x**3,
    "x times x": lambda x: x * x,
    "relu squared": lambda x: F.relu(x) * F.relu(x),
    "clamp": lambda x: x.clamp(-0.5, 0.3),
    "minimum": lambda x: torch.minimum(torch.tensor(0.3), x),
    "soft cap": lambda x: 2 * (x / 2).tanh(),
    "gelu by tanh": tanh_gelu,
    "gelu twice": lambda x: tanh_gelu(tanh_gelu(x)),
    "gelu by erf": lambda x: (1.0 + torch.erf(x / math.sqrt(2))) * 0.5 * x,
    "fast gelu": lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.79788 * (1.0 + 0.044715 * x * x))),
    "quick gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu by exp": lambda x: x / (1 + torch.exp(-x)),
    "mish written out": lambda x: x * F.softplus(x).tanh(),
    "hardswish written out": lambda x: x * F.relu6(x + 3) / 6,
    "rms norm written out": rms_norm,
    "rms norm by a power": lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6) ** -0.5,
    "fused rms norm": lambda x: F.rms_norm(x, (6,), torch.arange(6.0)),
    "silu in place": lambda x: F.silu(x, inplace=True),
    "clamp in place": lambda x: x.clamp_(-0.5, 0.3),
    "gate in place": lambda x: x.mul_(x.clone().sigmoid_()),
    "tanh of a part in place": lambda x: (x[:, :2].tanh_(), x)[1],
    "tanh into a buffer": lambda x: torch.tanh(x, out=torch.empty(4, 6)),
    "by keyword": lambda x: torch.mul(other=torch.sigmoid(input=x), input=torch.tanh(input=x)),
}


@pytest.mark.parametrize("name", IDENTITY)
@pytest.mark.parametrize("attention", RULES)
def test_an_activation_or_a_norm_passes_relevance_unchanged(name, attention):
    x = torch.randn(4, 6)
    x[0, 0] = 0
    assert relative_error(*through(IDENTITY[name], x, attention=attention, residual_gamma=1.0)) < 1e-12


def test_a_bound_that_excludes_zero_is_a_constant():
    x = torch.tensor([-1.0, 0.0, 1e-9, 0.7, 3.0])
    assert relevance(lambda x: x.clamp(0.5, 2).sum(), x).tolist() == [0, 0, 0, 0.7, 0]


@pytest.mark.parametrize(
    ("product", "attnlrp", "cplrp"),
    [
        (lambda a, b: a * b, (0.5, 0.5), (0.5, 0.5)),
        (lambda a, b: F.silu(a) * b, (0.5, 0.5), (0, 1)),
        (lambda a, b: b * tanh_gelu(a), (0.5, 0.5), (0, 1)),
        (lambda a, b: rms_norm(b) * (a * a.sigmoid()), (0.5, 0.5), (0, 1)),
        (lambda a, b: F.gelu(a) * b.clamp(-1, 1), (0.5, 0.5), (0, 1)),
        (lambda a, b: (lambda both: F.silu(both[:4]) * both[4:])(torch.cat([a, b])), (0.5, 0.5), (0, 1)),
        (lambda a, b: a.sigmoid() * b, (0, 1), (0, 1)),
        (lambda a, b: F.glu(torch.cat([b, a], -1)), (0, 1), (0, 1)),
        (lambda a, b: b / a, (0, 1), (0, 1)),
        (lambda a, b: a.detach() * b, (0, 1), (0, 1)),
        (lambda a, b: a.mul_(b), (0.5, 0.5), (0.5, 0.5)),
        (lambda a, b: torch.einsum("ij,ij->ij", a, b).mul_(2), (0.5, 0.5), (0.5, 0.5)),
        (lambda a, b: torch.addcmul(torch.zeros(()), a, b, value=3), (0.5, 0.5), (0.5, 0.5)),
    ],
)
def test_the_shares_of_a_product(product, attnlrp, cplrp):
    a, b = torch.randn(2, 4, 6)
    for attention, shares in zip(RULES, (attnlrp, cplrp), strict=True):
        found, arriving = through(product, a, b, attention=attention)
        assert relative_error(torch.stack(found), torch.stack([share * arriving for share in shares])) < 1e-12


def test_a_cosine_gives_half_to_each_side():
    a, b = torch.randn(2, 1, 6)
    found = relevance(lambda a, b: F.cosine_similarity(a, b), a, b)
    assert relative_error(torch.stack(found), (a * b / a.norm() / b.norm() / 2).expand(2, 1, 6)) < 1e-12


@pytest.mark.parametrize(
    ("norm", "grouped", "axes"),
    [
        (lambda: nn.LayerNorm((4, 5)), (2, 6, 20), (2,)),
        (lambda: nn.GroupNorm(3, 6), (2, 3, 40), (2,)),
        (lambda: nn.InstanceNorm2d(6, affine=True), (2, 6, 20), (2,)),
        (lambda: nn.BatchNorm2d(6, track_running_stats=False), (2, 6, 20), (0, 2)),
    ],
)
def test_a_fused_norm_holds_its_deviation(norm, grouped, axes):
    norm, x = norm(), torch.randn(2, 6, 4, 5)
    weight, bias = (nn.init.normal_(p).view(-1, 1, 1) if p.ndim == 1 else nn.init.normal_(p) for p in norm.parameters())

    def by_hand(x):
        centered = x.view(grouped) - x.view(grouped).mean(axes, keepdim=True)
        return (centered / (centered.square().mean(axes, keepdim=True) + 1e-5).sqrt().detach()).view(x.shape) * weight

    assert relative_error(by_hand(x) + bias, norm(x)) < 1e-12
    (gradient,) = torch.autograd.grad(by_hand(x.requires_grad_()), x, torch.linspace(-1, 2, 240).view(x.shape))
    assert relative_error(through(norm, x.detach())[0], x * gradient) < 1e-12


def eager(q, k, v, bias):
    k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
    scores = q @ k.mT
    scores /= math.sqrt(4)
    scores += bias
    return scores.softmax(-1) @ v


@given(st.tuples(*[st.booleans()] * 4).filter(any), st.sampled_from(RULES), st.integers(0, 99))
def test_fused_attention_is_eager_attention_whichever_operands_are_live(live, attention, seed):
    torch.manual_seed(seed)
    operands = [torch.randn(2, heads, 5, 4) for heads in (4, 2, 2)] + [torch.randn(2, 4, 5, 5) * live[3]]
    operands[3][..., 3] = -math.inf
    results = []
    for attend in (eager, lambda *operands: F.scaled_dot_product_attention(*operands, enable_gqa=True)):
        with Recording(attention=attention) as recording:
            marked = [recording.input(i, x) if live[i] else x for i, x in enumerate(operands)]
            out = attend(*marked) + recording.input("skip", torch.zeros(()))
        results.append(recording.backward(out, operands[0].cos(), rows=2))
    for key in results[0].values:
        assert relative_error(results[1].gradients[key], results[0].gradients[key]) < 1e-12
    if live[0] or live[1]:  # or the scores hold a constant
        assert (results[0].absorbed - results[1].absorbed).abs().max() < 1e-12
    passed_on = sum(results[1].relevance(i).nan_to_num().sum((1, 2, 3)) for i in range(4) if live[i])
    if live[2] or attention == "attnlrp":
        assert relative_error(passed_on + results[1].absorbed, (out * operands[0].cos()).sum((1, 2, 3))) < 1e-12


@pytest.mark.parametrize("attention", RULES)
@pytest.mark.parametrize("kind", [nn.MultiheadAttention, MultiheadAttention])
@pytest.mark.parametrize("need_weights", [False, True])
def test_torchs_attention_layer_gets_headwises_exact_rule(attention, kind, need_weights):
    theirs, x = kind(8, 2, batch_first=True), torch.randn(2, 5, 8)
    nn.init.normal_(theirs.in_proj_bias)
    found, arriving = through(lambda x: theirs(x, x, x, need_weights=need_weights)[0], x, attention=attention)
    ours = from_torch_attention(theirs)
    ours(x)
    config = hw.LRPConfig(epsilon=1e-13, attention=attention, bias_in_denominator=True)
    assert relative_error(found, ours.propagate_relevance(arriving, config)) < 1e-8


@pytest.mark.parametrize("f", [torch.softmax, torch.log_softmax, torch.logsumexp])
def test_softmax_has_its_true_gradient_and_the_rest_is_accounted_for(f):
    x = torch.randn(2, 6)
    with Recording() as recording:
        y = f(recording.input("x", x), -1)
    result = recording.backward(y, seed := torch.randn(y.shape), rows=2)
    (gradient,) = torch.autograd.grad(f(x.requires_grad_(), -1), x, seed)
    assert relative_error(result.gradients["x"], gradient) < 1e-12
    assert relative_error(result.relevance("x").sum(1) + result.absorbed, (y * seed).view(2, -1).sum(1)) < 1e-12


# The gamma rule


def gamma_by_terms(weight, bias, x, arriving, gamma):
    terms = torch.cat([weight * x, bias[:, None]], dim=1)
    weighted = terms * (1 + gamma * (terms.sign() == terms.sum(1, keepdim=True).sign()))
    return (weighted / weighted.sum(1, keepdim=True) * arriving[:, None]).sum(0)[:-1]


@given(st.sampled_from([0.05, 0.25, 100.0]), st.sampled_from(["linear", "addmm", "matmul", "conv", "transposed"]))
def test_the_gamma_rule_counts_each_term(gamma, kind):
    linear, conv, transposed = nn.Linear(12, 5), nn.Conv2d(2, 4, 2, padding=1, groups=2), nn.ConvTranspose1d(2, 3, 2)
    f = {
        "linear": linear,
        "addmm": lambda x: torch.addmm(linear.bias, x[None], linear.weight.T),
        "matmul": lambda x: x @ linear.weight.T,
        "conv": lambda x: conv(x.view(1, 2, 2, 3)),
        "transposed": lambda x: transposed(x.view(1, 2, 6)),
    }[kind]
    x = torch.randn(12)
    found, arriving = through(lambda x: f(x).relu_(), x, gamma=gamma)
    weight, bias = torch.autograd.functional.jacobian(f, x).view(-1, 12), f(torch.zeros(12)).ravel()
    active = arriving.ravel() != 0
    assert (
        relative_error(found, gamma_by_terms(weight[active], bias[active], x, arriving.ravel()[active], gamma)) < 1e-12
    )


def test_gamma_can_be_given_by_module():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 4)), nn.Linear(4, 3)), torch.randn(6)
    found, arriving = through(model, x, gamma={model[0]: 0.5, model[0][1]: 2.0})
    steps = [(model[0][0], x, 0.5), (model[0][1], model[0][0](x), 2.0), (model[1], model[0](x), 0.0)]
    for layer, x, gamma in reversed(steps):
        arriving = gamma_by_terms(layer.weight, layer.bias, x, arriving, gamma)
    assert relative_error(found, arriving) < 1e-12


# The residual rule


def residual_sum(a, b, gamma=1.0):
    y = (a + b).detach()
    w_a, w_b = (1 + gamma * (z.sign() == y.sign()).double() for z in (a, b))
    ratio = y / (w_a * a + w_b * b).detach()
    return a * (w_a * ratio) + b * (w_b * ratio)


def add_in_place(x, *branches):
    for branch in branches:
        x += branch
    return x


@pytest.mark.parametrize(
    ("block", "by_hand"),
    [
        (lambda x, f, g: x + f(x), lambda x, f, g: residual_sum(x, f(x))),
        (lambda x, f, g: f(x) + x.view(-1).float().view(4, 6), lambda x, f, g: residual_sum(x.float().double(), f(x))),
        (lambda x, f, g: 2 * x + f(x) * 0.3, lambda x, f, g: residual_sum(2 * x, f(x) * 0.3)),
        (lambda x, f, g: torch.add(x, f(x), alpha=3), lambda x, f, g: residual_sum(x, 3 * f(x))),
        (lambda x, f, g: add_in_place(f(x), x), lambda x, f, g: residual_sum(x, f(x))),
        (lambda x, f, g: (h := x + f(x)) + g(h), lambda x, f, g: residual_sum(h := residual_sum(x, f(x)), g(h))),
        (lambda x, f, g: f(x) + g(x) + x, lambda x, f, g: residual_sum(x, f(x) + g(x))),
        (lambda x, f, g: x + f(x) + g(x), lambda x, f, g: residual_sum(x, f(x) + g(x))),
        (lambda x, f, g: g(x) + (f(x) + x), lambda x, f, g: residual_sum(x, f(x) + g(x))),
        (lambda x, f, g: sum([x, f(x), g(x), f(-x)]), lambda x, f, g: residual_sum(x, f(x) + g(x) + f(-x))),
        (lambda x, f, g: add_in_place(x, f(x), g(x)), lambda x, f, g: residual_sum(x, f(x) + g(x))),
        (lambda x, f, g: f(x) + g(f(x)), lambda x, f, g: f(x) + g(f(x))),
        (lambda x, f, g: (q := f(x)) * 0.6 + torch.cat([-q[:, 3:], q[:, :3]], 1) * 0.8, None),
        (lambda x, f, g: x + x.mean(-1, keepdim=True).expand(4, 6), None),
        (lambda x, f, g: x + f(x).detach(), None),
    ],
)
def test_residual_sums_are_found_by_their_structure(block, by_hand):
    f, g, x = nn.Linear(6, 6), nn.Linear(6, 6), torch.randn(4, 6)
    found, _ = through(lambda x: block(x, f, g), x, residual_gamma=1.0)
    (gradient,) = torch.autograd.grad(
        (by_hand or block)(x.requires_grad_(), f, g), x, torch.linspace(-1, 2, 24).view(4, 6)
    )
    assert relative_error(found, x * gradient) < 1e-6


def test_a_branch_that_reads_its_stream_only_through_held_weights_is_a_branch():
    x, memory = torch.randn(2, 1, 4, 6)
    for attend in (F.scaled_dot_product_attention, lambda q, k, v: (q @ k.mT / 6**0.5).softmax(-1) @ v):
        found, _ = through(
            lambda x, m, attend=attend: x + attend(x, m, m), x, memory, attention="cplrp", residual_gamma=1
        )
        y = residual_sum(leaf := x.clone().requires_grad_(), attend(x, memory, memory))
        assert (
            relative_error(found[0], x * torch.autograd.grad(y, leaf, torch.linspace(-1, 2, 24).view(y.shape))[0])
            < 1e-12
        )


# Generated programs


def written_through_a_view(a, b, w):
    buffer = torch.zeros(4, 6)
    top = buffer[:2]
    buffer[2:].copy_(a[2:])
    top += b[:2]
    buffer[0, :3] = a[1, 3:]
    top[1].mul_(top[1].clone().sigmoid())
    return buffer + torch.cat([top, top])


STEPS = [
    *(lambda a, b, w, f=f: f(a.clone()) for f in IDENTITY.values()),
    lambda a, b, w: a + b,
    lambda a, b, w: a - b @ w,
    lambda a, b, w: a + F.linear(a[None], w)[0].add_(b),
    lambda a, b, w: F.layer_norm(a * b, (6,), w[0]),
    lambda a, b, w: F.gelu(a) * b,
    lambda a, b, w: (a @ b.T).softmax(-1) @ a,
    lambda a, b, w: torch.baddbmm(a[None], (a @ b.T)[None], b[None], beta=0.5)[0],
    lambda a, b, w: F.scaled_dot_product_attention(a[None], b[None], b[None], is_causal=True)[0],
    lambda a, b, w: torch.where(a > b, a, b.flip(0)).masked_fill(w[:4] > 1, 0),
    lambda a, b, w: torch.maximum(a, b).cumsum(1).roll(1, 0),
    lambda a, b, w: torch.zeros_like(a).scatter(1, *a.topk(3)[::-1]).index_add_(0, torch.tensor([0, 0, 2, 3]), b),
    lambda a, b, w: F.interpolate(F.max_pool2d(F.conv2d(a[None], w[None, None, :3, :3])[None], 2), (4, 6))[0, 0],
    lambda a, b, w: torch.view_as_real(torch.view_as_complex(a.reshape(4, 3, 2).contiguous()) * (1 + 2j)).flatten(1),
    lambda a, b, w: torch.lerp(a, b, a.sigmoid()),
    lambda a, b, w: torch.stack([*a]).T.contiguous().mT.type_as(b) / b.norm(dim=0).add(1),
    written_through_a_view,
]


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=1, max_size=6),
    st.sampled_from([0.0, 1.0]),
    st.sampled_from([0.0, 0.25]),
    st.sampled_from([contextlib.nullcontext, torch.no_grad]),
)
def test_any_program_without_constants_conserves(program, residual_gamma, gamma, grad_mode):
    torch.manual_seed(len(program))
    weight, inputs = nn.Parameter(torch.randn(6, 6)), torch.randn(2, 4, 6)

    def run(*values):
        with grad_mode():
            for step, other in program:
                values = (*values, rms_norm(step(values[-1], values[other % len(values)], weight)))
        return values[-1]

    found, arriving = through(run, *inputs, attention="cplrp", residual_gamma=residual_gamma, gamma=gamma)
    assert abs(sum(found).sum() - arriving.sum()) <= 1e-8 * max(sum(found).abs().sum(), 1)
    assert weight.grad is None
