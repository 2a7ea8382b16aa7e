import copy
import gc
import io
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import headwise as hw
from headwise_torch import as_torch_module, from_torch_attention
from support import perturbed, relative_error


def layer(**options):
    options = {"num_kv_heads": 2, "head_dim": 4, "use_qk_norm": True, "causal": True, "dtype": "float64", **options}
    return perturbed(hw.MultiHeadAttention(8, 6, seed=0, device="torch", **options))


def inputs(seed=0, dtype=torch.float64):
    return torch.randn(2, 5, 8, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def twins():
    """torch's own attention, and ours with the same weights."""
    torch.manual_seed(0)
    theirs = nn.MultiheadAttention(8, 2, batch_first=True, dtype=torch.float64)
    nn.init.normal_(theirs.in_proj_bias)
    return theirs, as_torch_module(from_torch_attention(theirs))


def stacked(ours, field):
    return torch.cat([field(ours.get_parameter(f"{letter}_proj.weight")) for letter in "qkv"])


def test_importing_the_package_does_not_import_torch():
    code = "import sys, headwise_torch; assert 'as_torch_module' in dir(headwise_torch) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "build",
    [
        layer,
        lambda: hw.Softmax(device="torch"),
        lambda: hw.Sequential(*[hw.Linear(8, 8, seed=0, device="torch", dtype="float64")] * 2),
    ],
)
def test_gradients_match_finite_differences(build):
    wrapper = as_torch_module(build())
    names = [name for name, _ in wrapper.named_parameters()]

    def call(x, *weights):
        return torch.func.functional_call(wrapper, dict(zip(names, weights, strict=True)), (x,))

    weights = [(1.5 * p.detach()).requires_grad_() for p in wrapper.parameters()]
    wrapper.requires_grad_(False)
    assert torch.autograd.gradcheck(call, (inputs().requires_grad_(), *weights), fast_mode=True)


def test_called_twice_before_a_backward_it_trains_like_torchs_own_layer():
    theirs, ours = twins()
    pads = torch.tensor([[False] * 5, [False, False, False, True, True]])

    def train(module, call):
        optimiser = torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)
        for step in range(3):
            optimiser.zero_grad()
            x = inputs(step).requires_grad_()
            call(call(x).tanh() + x)[~pads].square().mean().backward()
            optimiser.step()
        return x.grad

    expected = train(theirs, lambda x: theirs(x, x, x, key_padding_mask=pads)[0])
    assert relative_error(train(ours, lambda x: ours(x, padding_mask=~pads)), expected) < 1e-12
    assert relative_error(stacked(ours, lambda p: p.grad), theirs.in_proj_weight.grad) < 1e-12
    assert relative_error(stacked(ours, lambda p: p), theirs.in_proj_weight) < 1e-12
    assert relative_error(ours.headwise_module.state_dict()["out_proj.bias"], theirs.out_proj.bias) < 1e-12


def test_both_sides_see_one_set_of_parameters():
    module = layer()
    wrapper = as_torch_module(module)
    weight = wrapper.q_proj.weight
    assert list(wrapper.state_dict()) == list(module.state_dict())
    assert as_torch_module(module).q_proj.weight is weight

    perturbed(module, seed=1)
    assert np.array_equal(weight.detach(), module.state_dict()["q_proj.weight"])
    module.set_requires_grad(False, "k_proj")
    wrapper(inputs()).sum().backward()
    assert wrapper.k_proj.weight.grad is None
    assert module.q_proj.weight.grad is weight.grad

    once = weight.grad.clone()
    module.backward(torch.ones_like(module(inputs())))
    assert relative_error(weight.grad, 2 * once) < 1e-14
    module.zero_grad()
    assert weight.grad is None
    wrapper.eval()
    assert not module.q_proj.is_training


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_loads_through_a_parent(assign):
    source, target = (nn.Sequential(as_torch_module(perturbed(layer(), seed))) for seed in (1, 2))
    target.load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(target(inputs()), source(inputs()))
    assert torch.equal(target[0].headwise_module(inputs()), source(inputs()))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
def test_to_casts_both_sides(dtype, bound):
    module = layer()
    model = nn.Sequential(as_torch_module(module))
    expected = model(inputs())
    expected.sum().backward()
    model.to(dtype)
    assert module.dtype == str(dtype).removeprefix("torch.")
    found = model(inputs().to(dtype))
    found.sum().backward()
    assert found.dtype == model[0].q_proj.weight.grad.dtype == dtype
    assert relative_error(found, expected) < bound
    module.to(dtype="float64")
    assert model(inputs()).dtype == torch.float64


def test_it_can_be_emptied_onto_the_meta_device_and_filled_again():
    wrapper = as_torch_module(layer())
    state, expected = copy.deepcopy(wrapper.state_dict()), wrapper(inputs())
    wrapper.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(wrapper(inputs()), expected)


def test_copies_are_independent_even_after_a_forward_pass():
    wrapper = as_torch_module(layer())
    expected = wrapper(inputs())
    twin = copy.deepcopy(wrapper)
    torch.save(wrapper, io.BytesIO())
    assert torch.equal(twin(inputs()), expected)
    nn.init.zeros_(twin.out_proj.weight)
    assert not twin.headwise_module.state_dict()["out_proj.weight"].any()
    assert torch.equal(wrapper(inputs()), expected)


@pytest.mark.parametrize(
    "through",
    [
        lambda wrapper, x: checkpoint(wrapper, x, use_reentrant=False),
        lambda wrapper, x: checkpoint(wrapper, x, use_reentrant=True),
        lambda wrapper, x: torch.compile(nn.Sequential(wrapper), backend="eager")(x),
        lambda wrapper, x: wrapper(x).mul_(2).div_(2),
    ],
    ids=["checkpoint", "reentrant checkpoint", "compile", "in place"],
)
def test_torchs_tools_leave_the_gradients_alone(through):
    plain, other = as_torch_module(layer()), as_torch_module(layer())
    plain(inputs()).square().sum().backward()
    through(other, inputs().requires_grad_()).square().sum().backward()
    assert torch.equal(other.q_proj.weight.grad, plain.q_proj.weight.grad)


def test_under_autocast_it_computes_in_the_dtype_of_its_parameters():
    wrapper, x = as_torch_module(layer(dtype="float32")), inputs(dtype=torch.bfloat16).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        found = wrapper(x)
        found.sum().backward()
    assert torch.equal(found, wrapper(x.float()))
    assert x.grad.dtype == torch.bfloat16


def test_a_users_own_module_gives_its_gradients_to_autograd():
    class Scale(hw.Module):
        def __init__(self):
            super().__init__(device="torch", dtype="float64")
            self.factor = hw.Parameter(torch.tensor([2.0], dtype=torch.float64))

        def forward(self, x):
            self.x = x
            return x * self.factor.data

        def backward(self, grad):
            self.factor.grad = (grad * self.x).sum()[None] + (0 if self.factor.grad is None else self.factor.grad)
            return grad * self.factor.data

    wrapper = as_torch_module(Scale())
    (gradient,) = torch.autograd.grad(wrapper(wrapper(inputs())).sum(), wrapper.factor)
    assert gradient.item() == pytest.approx(4 * inputs().sum().item())
    assert wrapper.factor.grad is None


def test_relevance_follows_a_call_and_a_backward_pass_frees_it():
    module = layer()
    wrapper = as_torch_module(module)
    expected = module.propagate_relevance(module(inputs()))
    y = wrapper(inputs())
    assert torch.equal(module.propagate_relevance(y), expected)
    record = weakref.ref(module._record.tape)
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    gc.collect()
    assert record() is None
    with pytest.raises(RuntimeError, match="retain_graph"):
        y.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_it_keeps_nothing_and_can_use_a_cache(mode):
    module = layer()
    wrapper, cache = as_torch_module(module), module.new_cache()
    expected = wrapper(inputs())
    with mode():
        found = torch.cat([wrapper(part, cache=cache) for part in inputs().split(3, dim=1)], dim=1)
    assert relative_error(found, expected) < 1e-12
    assert module._record is None


def test_what_would_give_wrong_gradients_is_refused():
    wrapper = as_torch_module(layer())
    y = wrapper(inputs())
    nn.init.ones_(wrapper.q_proj.weight)
    with pytest.raises(RuntimeError, match="inplace"):
        y.sum().backward()
    x = inputs().requires_grad_()
    (gradient,) = torch.autograd.grad(wrapper(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient.sum().backward()


def test_a_module_off_torch_is_refused():
    module = layer()
    wrapper = as_torch_module(module)
    module.to("numpy")
    assert isinstance(module.q_proj.weight.data, np.ndarray)
    with pytest.raises(hw.DeviceError, match=r"\.to\('torch'\)"):
        as_torch_module(module)
    module.to("torch")
    with pytest.raises(hw.DeviceError, match="as_torch_module on it again"):
        wrapper(inputs())
    with pytest.raises(hw.ConfigError, match="got a Linear"):
        as_torch_module(nn.Linear(2, 2))
