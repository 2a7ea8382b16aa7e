"""Any derivative, dtype or thread gives the number that torch's own layer gives, or an error."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad, functional

import headwise as hw
from headwise_torch import MultiheadAttention, as_torch_module, from_torch_attention
from support import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated", "ignore:There is a performance drop")


def penalty(f, x, leaves):
    (gradient,) = torch.autograd.grad(f(x).sum() + x.pow(3).sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), leaves)[0]


def tangent(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos())) + forward_ad.make_dual(x, x)).tangent


SECOND_ORDER = {
    "hessian": lambda f, x, w: functional.hessian(lambda x: f(x).sum(), x),
    "hessian of a nonlinear loss": lambda f, x, w: functional.hessian(lambda x: f(x).sin().sum(), x),
    "hvp": lambda f, x, w: functional.hvp(lambda x: f(x).sum(), x, x.cos())[1],
    "jvp by double backward": lambda f, x, w: functional.jvp(f, x, x.cos())[1],
    "penalty on the input": lambda f, x, w: penalty(f, x.requires_grad_(), x),
    "penalty on a weight": lambda f, x, w: penalty(f, x.requires_grad_(), w),
}
FIRST_ORDER = {
    "jacobian": lambda f, x, w: functional.jacobian(f, x),
    "create_graph alone": lambda f, x, w: torch.autograd.grad(f(x.requires_grad_()).sum(), x, create_graph=True)[0],
}
TRANSFORMS = {
    "vectorized jacobian": lambda f, x, w: functional.jacobian(f, x, vectorize=True),
    "forward mode": lambda f, x, w: tangent(f, x),
    "func.grad": lambda f, x, w: torch.func.grad(lambda x: f(x).sum())(x),
    "func.jacrev": lambda f, x, w: torch.func.jacrev(f)(x),
    "func.jvp": lambda f, x, w: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "func.vmap": lambda f, x, w: torch.func.vmap(f)(torch.stack([x, 2 * x])),
}
DERIVATIVES = FIRST_ORDER | SECOND_ORDER | TRANSFORMS


def ways(theirs, causal):
    """Each way to run `theirs`: the function, and its output weight."""
    mask = torch.ones(3, 3, dtype=torch.bool).triu(1) if causal else None
    drop_in = MultiheadAttention(4, 2, batch_first=True, dtype=torch.float64)
    drop_in.load_state_dict(theirs.state_dict())
    drop_in.requires_grad_(theirs.out_proj.weight.requires_grad)
    wrapper, bare = (from_torch_attention(theirs, causal=causal) for _ in range(2))
    wrapper = as_torch_module(wrapper)
    return {
        "torch": (lambda x: theirs(x, x, x, attn_mask=mask)[0], theirs.out_proj.weight),
        "drop-in": (lambda x: drop_in(x, x, x, attn_mask=mask, need_weights=False)[0], drop_in.out_proj.weight),
        "wrapper": (wrapper, wrapper.out_proj.weight),
        "bare": (bare, bare.out_proj.weight.data),
    }


@pytest.mark.parametrize("name", DERIVATIVES)
@settings(max_examples=6)
@given(seed=st.integers(0, 999), causal=st.booleans(), frozen=st.booleans())
def test_a_derivative_is_torchs_or_an_error(name, seed, causal, frozen):
    torch.manual_seed(seed)
    theirs = nn.MultiheadAttention(4, 2, batch_first=True, dtype=torch.float64)
    theirs.requires_grad_(not frozen or "weight" in name)
    x, runs = torch.randn(1, 3, 4, dtype=torch.float64), ways(theirs, causal)
    f, weight = runs.pop("torch")
    expected = DERIVATIVES[name](f, x.clone(), weight)
    must_work = {"drop-in": FIRST_ORDER | SECOND_ORDER, "wrapper": FIRST_ORDER, "bare": {}}
    for way, (f, weight) in runs.items():
        try:
            found = DERIVATIVES[name](f, x.clone(), weight)
        except (RuntimeError, hw.HeadwiseError):
            if name in must_work[way]:
                raise
        else:
            assert relative_error(found, expected) < 1e-10, way


def test_the_drop_ins_second_derivative_uses_the_dropout_mask_of_its_forward_pass():
    layer = MultiheadAttention(4, 2, 0.5, dtype=torch.float64)

    def f(x, bias):
        torch.manual_seed(0)
        return layer(x, x, x, attn_mask=bias)[0]

    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 1, 4), (3, 3))]
    assert torch.autograd.gradgradcheck(f, leaves, fast_mode=True)
    fast, slow = (torch.autograd.grad(f(*leaves).sum(), leaves, create_graph=flag)[0] for flag in (False, True))
    assert relative_error(slow, fast) < 1e-12


@given(
    size=st.sampled_from([1.0, 40.0, 200.0]),
    width=st.sampled_from([8, 64, 128]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    autocast=st.booleans(),
    seed=st.integers(0, 999),
)
def test_large_16_bit_scores_give_the_weights_of_float64(size, width, dtype, autocast, seed):
    theirs = nn.MultiheadAttention(width, 1, bias=False, batch_first=True, dtype=torch.float64)
    theirs.load_state_dict({"in_proj_weight": torch.eye(width).repeat(3, 1), "out_proj.weight": torch.eye(width)})
    ours = MultiheadAttention(width, 1, bias=False, batch_first=True, dtype=torch.float32 if autocast else dtype)
    ours.load_state_dict(theirs.state_dict())
    x = size * torch.randn(1, 2, width, generator=torch.Generator().manual_seed(seed)).sign().repeat(1, 2, 1)
    with torch.autocast("cpu", dtype, enabled=autocast):
        results = ours(*[x.to(ours.in_proj_weight.dtype)] * 3)
    for found, expected in zip(results, theirs(*[x.double()] * 3), strict=True):
        assert found.dtype == dtype
        assert relative_error(found, expected) < 2 * torch.finfo(dtype).eps


def test_two_threads_train_through_one_wrapper():
    class Meeting(hw.Linear):
        def wire(self, tape, x):
            together.wait()
            y = super().wire(tape, x)
            together.wait()
            return y

    together = threading.Barrier(2, timeout=10)
    wrapper = as_torch_module(Meeting(3, 2, False, seed=0, device="torch"))
    before = copy.deepcopy(wrapper.state_dict())

    def gradient(scale):
        x = torch.full((1, 3), scale)
        return torch.autograd.grad(wrapper(x).sum(), wrapper.weight)[0]

    for _ in range(10):
        with ThreadPoolExecutor(2) as pool:
            assert [each.unique().tolist() for each in pool.map(gradient, [1.0, 2.0])] == [[1.0], [2.0]]
        assert wrapper.headwise_module.weight.tensor is wrapper.weight
    assert torch.equal(wrapper.weight, before["weight"])
    with pytest.raises(hw.ConfigError, match="DistributedDataParallel"):
        wrapper._replicate_for_data_parallel()
