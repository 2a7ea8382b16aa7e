"""Whatever torch would leave untrained, or never call, works or raises."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize, prune

import headwise as hw
from headwise_torch import as_torch_module, from_torch_attention
from support import relative_error


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def source():
    return nn.MultiheadAttention(8, 2, batch_first=True)


def inputs(tracked=False):
    return torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(1)).requires_grad_(tracked)


class Model(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.a, self.head = attention, nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.a(x))

    def loss(self, x):
        return self.head(x + self.a(x)).sum()


class Update(nn.Module):
    """LoRA's term."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(8, 2) / 9)

    def forward(self, weight):
        return weight + self.up @ self.down


class Adapted(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


# Bare modules and functions


@pytest.mark.parametrize("loss", [lambda model: model(inputs()).sum(), lambda model: model.loss(inputs())])
@pytest.mark.parametrize(
    "build",
    [
        lambda: from_torch_attention(source()),
        lambda: hw.MLA(8, 4, 2, device="torch"),
        lambda: hw.GatedDeltaNet(8, 4, 4, device="torch"),
        lambda: hw.Sequential(hw.LayerNorm(8, device="torch"), hw.Softmax(device="torch")),
    ],
)
def test_a_bare_module_in_a_torch_model_says_how_to_wrap_it(build, loss):
    layer = build()
    with pytest.raises(hw.StateError, match=r"as_torch_module\(module\)"):
        loss(Model(layer)).backward()
    model, before = Model(as_torch_module(layer)), layer.state_dict()
    loss(model).square().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert any((weight != before[name]).any() for name, weight in layer.state_dict().items())


class Doubled(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: 2 * x)


def into_a_buffer(y, x):
    buffer = torch.zeros(y.shape)
    buffer[0] = y[0]
    return buffer * x


def in_place(y, x):
    total = x * 1
    total += y
    return total


@pytest.mark.parametrize(
    "onward",
    [
        lambda y, x: y,
        lambda y, x: x + y,
        lambda y, x: y.double().tanh().mT.chunk(2)[1].sum() * x,
        lambda y, x: torch.cat([x, y]),
        lambda y, x: torch.add(x, other=y),
        lambda y, x: y.max(-1).values * x.sum(),
        lambda y, x: torch.zeros(y.shape).add_(y) * x,
        lambda y, x: hw.Softmax(device="torch")(y) * x,
        lambda y, x: x + source()(y, y, y)[0],
        lambda y, x: x + wrapped()(y),
        lambda y, x: x + Doubled.apply(y),
        into_a_buffer,
        in_place,
    ],
)
@pytest.mark.parametrize("reverse", [lambda loss, x: loss.backward(), torch.autograd.grad])
def test_a_gradient_that_would_stop_at_one_is_refused(onward, reverse):
    x = inputs(tracked=True)
    loss = onward(hw.Softmax(device="torch")(x), x).sum()
    with pytest.raises(hw.StateError, match="outside autograd"):
        reverse(loss, x)


def traced(x):
    graph = hw.Graph()
    return hw.Linear(8, 8, device="torch").forward_traced(x, graph.input(x), graph)[0]


def tracked_weight(x):
    layer = hw.Linear(8, 8, device="torch")
    layer.weight.data.requires_grad_()
    return layer(x.detach())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: hw.functional.attention(*[x.detach()[None]] * 2, x[None]),
        lambda x: hw.functional.attention(*[x.detach()[None]] * 3, bias=x[0, :, :5]),
        lambda x: hw.functional.gated_delta_rule(*[x[None]] * 3, -torch.ones(1, 2, 5), torch.ones(1, 2, 5))[1],
        traced,
        tracked_weight,
    ],
)
def test_so_is_one_through_any_other_call(call):
    x = inputs(tracked=True)
    with pytest.raises(hw.StateError, match="outside autograd"):
        (call(x).sum() + x.sum()).backward()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_forward_mode_derivative_is_refused():
    with forward_ad.dual_level(), pytest.raises(hw.StateError, match="forward-mode"):
        from_torch_attention(source())(forward_ad.make_dual(inputs(), inputs()))


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_a_bare_module_still_runs_in_compiled_code():
    layer = hw.Linear(8, 8, device="torch")
    assert relative_error(torch.compile(lambda x: layer(x) + 1, backend="eager")(inputs()), layer(inputs()) + 1) < 1e-6


def test_the_output_is_still_an_untracked_tensor():
    theirs, x = source(), inputs(tracked=True)
    y, expected = from_torch_attention(theirs)(x), theirs(x, x, x)[0]
    torch.testing.assert_close(y, expected)
    assert not y.requires_grad
    assert relative_error((y * 2).numpy(), 2 * expected) < 1e-5
    assert repr(y).startswith("tensor(")
    assert f"{y.sum():.2f}" == f"{expected.sum():.2f}"
    torch.save(y, file := io.BytesIO())
    for plain in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(y), y.detach(), y.data, torch.detach(y)):
        assert type(plain) is torch.Tensor
        assert torch.equal(plain, y)


@pytest.mark.parametrize("leaf", [lambda y: y.detach().requires_grad_(), lambda y: y.requires_grad_()])
def test_gradients_can_be_carried_across_by_hand(leaf):
    theirs, x = source(), inputs(tracked=True)
    ours = from_torch_attention(theirs)
    y = leaf(ours(x.tanh()))
    y.square().sum().backward()
    x.tanh().backward(ours.backward(y.grad))
    (expected,) = torch.autograd.grad(theirs(*[x.tanh()] * 3)[0].square().sum(), x)
    assert relative_error(x.grad, expected) < 1e-5


def test_a_gradient_that_is_meant_to_stop_may():
    layer, head, x = from_torch_attention(source()), nn.Linear(8, 1), inputs(tracked=True)
    y = layer(x)
    outputs = [layer(inputs()), y.detach(), torch.ones_like(y), (y > 0).float()]
    for mode in (torch.no_grad, hw.inference):
        with mode():
            outputs.append(layer(x))
    layer.set_requires_grad(False)
    Model(layer)(inputs()).sum().backward()
    for output in outputs:
        assert type(output) is torch.Tensor
        head(output).sum().backward()
    assert x.grad is None


# The wrapper's sub-modules


def wrapped(**options):
    return as_torch_module(hw.MultiHeadAttention(8, 2, device="torch", **options))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: setattr(w, "q_proj", Adapted(8, 8)), "q_proj was replaced by a Adapted"),
        (lambda w: setattr(w, "q_proj", nn.Sequential(w.q_proj, nn.Tanh())), "register_parametrization"),
        (lambda w: w.add_module("v_proj", nn.Identity()), "v_proj was replaced"),
        (lambda w: setattr(w.q_proj, "forward", torch.tanh), "q_proj was replaced"),
        (lambda w: setattr(w, "rope", nn.Identity()), "rope was"),
        (lambda w: setattr(w, "q_norm", nn.RMSNorm(4)), "q_norm was added"),
        (lambda w: setattr(w, "out_proj", nn.Linear(8, 8)), "out_proj.bias was added"),
        (lambda w: setattr(w, "k_proj", nn.Linear(8, 8, bias=False)), "k_proj.bias was taken"),
        (lambda w: delattr(w, "k_proj"), "k_proj was taken"),
        (lambda w: w.q_proj.register_forward_hook(print), "q_proj has a hook"),
        (lambda w: w.q_proj.register_full_backward_hook(print), "q_proj has a hook"),
        (lambda w: prune.l1_unstructured(w.q_proj, "weight", 0.5), "q_proj has a hook"),
        (lambda w: setattr(w.headwise_module, "q_proj", hw.Linear(8, 8, device="torch")), "wrap it again"),
    ],
)
def test_a_change_that_would_be_ignored_is_refused(change, message):
    wrapper = wrapped(out_bias=False)
    change(wrapper)
    with pytest.raises(hw.ConfigError, match=message):
        wrapper(inputs())


def test_deeper_sub_modules_are_checked_too():
    wrapper = as_torch_module(hw.Sequential(hw.RMSNorm(8, device="torch"), hw.EGMLA(8, 4, 2, 1, device="torch")))
    hook = wrapper.get_submodule("1.k_up_proj.1").register_forward_pre_hook(print)
    with pytest.raises(hw.ConfigError, match=r"1\.k_up_proj\.1 has a hook"):
        wrapper(inputs())
    hook.remove()
    wrapper.register_forward_hook(lambda module, args, y: y * 0)
    assert not wrapper(inputs()).any()


def test_lora_as_a_parametrization_trains_as_in_torch_and_merges():
    theirs, update = source(), Update()
    ours = as_torch_module(from_torch_attention(theirs))
    for module, call in ((theirs, lambda x: theirs(x, x, x)[0]), (ours, ours)):
        module.requires_grad_(False)
        parametrize.register_parametrization(module.out_proj, "weight", copy.deepcopy(update))
        call(inputs()).square().sum().backward()
        torch.optim.SGD(module.parameters(), lr=0.01).step()
    assert relative_error(ours.out_proj.weight, theirs.out_proj.weight) < 1e-5
    assert relative_error(ours.out_proj.weight, update(ours.out_proj.parametrizations.weight.original)) > 1e-2
    expected = ours(inputs())
    assert relative_error(from_torch_attention(theirs)(inputs()), expected) < 1e-5
    assert ours.headwise_module.propagate_relevance(expected).isfinite().all()
    assert relative_error(copy.deepcopy(ours).double()(inputs().double()), expected) < 1e-5
    for without_the_update in (ours.headwise_module.state_dict, lambda: ours.headwise_module(inputs())):
        with pytest.raises(hw.StateError, match="remove_parametrizations"):
            without_the_update()
    parametrize.remove_parametrizations(ours.out_proj, "weight")
    assert relative_error(ours.headwise_module(inputs()), expected) < 1e-6


def unnormed(wrapper):
    parametrizations.weight_norm(wrapper.q_proj)
    nn.init.ones_(wrapper.q_proj.parametrizations.weight.original0)
    parametrize.remove_parametrizations(wrapper.q_proj, "weight")


@pytest.mark.parametrize(
    "change",
    [
        lambda w: setattr(w, "q_proj", nn.Linear(8, 8)),
        lambda w: setattr(w.q_proj, "weight", nn.Parameter(torch.eye(8))),
        lambda w: setattr(w.q_proj, "weight", w.k_proj.weight),
        unnormed,
    ],
)
def test_new_weights_reach_both_sides(change):
    wrapper = wrapped()
    before = wrapper(inputs())
    change(wrapper)
    assert torch.equal(wrapper.headwise_module(inputs()), wrapper(inputs()))
    assert not torch.equal(wrapper(inputs()), before)


def test_an_adapter_on_the_source_is_not_left_out_silently():
    theirs = source()
    theirs.register_forward_hook(print)
    with pytest.raises(hw.ConfigError, match="forward hook"):
        from_torch_attention(theirs)
    theirs.forward = print
    with pytest.raises(hw.ConfigError, match="forward of its own"):
        from_torch_attention(theirs)
    theirs.q_lora = Update()
    with pytest.raises(hw.ConfigError, match=r"q_lora\.down"):
        from_torch_attention(theirs)


# Seeds


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: hw.Linear(3, 2, **options),
        lambda **options: hw.MultiHeadAttention(8, 2, init="normal", **options),
        lambda **options: hw.GatedDeltaNet(8, 4, 4, conv_size=2, **options),
        lambda **options: hw.ShiftedWindowAttention(8, 2, 2, **options),
    ],
)
def test_manual_seed_decides_the_weights_unless_a_seed_is_given(build):
    def weights(torch_seed=None, device="torch", **options):
        if torch_seed is not None:
            torch.manual_seed(torch_seed)
        return np.concatenate([w.ravel() for w in build(device=device, **options).state_dict().values()])

    first, second = weights(5), weights()
    assert np.array_equal(weights(5), first)
    assert not np.array_equal(second, first)
    assert not np.array_equal(weights(6), first)
    state = torch.get_rng_state()
    assert np.array_equal(weights(seed=3), weights(device="numpy", seed=3))
    assert torch.equal(torch.get_rng_state(), state)
