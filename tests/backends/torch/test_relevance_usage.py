"""`relevance` and `Recording` beside the rest of torch: checkpoints, Functions, threads, dtypes, and refusals."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective_contexts
from torch.utils.flop_counter import FlopCounterMode

import headwise as hw
from headwise_torch import Recording, as_torch_module, register_rule, relevance
from support import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated", "ignore:enable_nested_tensor")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def encoder(layers=3, bias=True, **options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, bias=bias, **options)
    model = nn.TransformerEncoder(layer, layers).double().eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model


def tokens(length=5):
    return torch.randn(2, length, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def score(f):
    return lambda x: f(x)[:, -1, :3].sum()


def plain(function, *args):
    return function(*args)


CHECKPOINTS = [partial(checkpoint, use_reentrant=False), partial(checkpoint, use_reentrant=True)]


def in_blocks(model, wrap):
    def run(x):
        for layer in model.layers:
            x = wrap(layer, x)
        return x

    return run


# torch's own models


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_transformer_encoder_never_takes_its_fast_path_and_stays_fused(frozen, mode):
    model, pads = encoder().requires_grad_(not frozen), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = relevance(lambda x: in_blocks(model, plain)(x)[0, 0, 0], tokens()[1:, :3])
    with mode(), profile() as trace:
        found = relevance(mode()(lambda x: model(x, src_key_padding_mask=pads)[1, 0, 0]), tokens())
    assert relative_error(found[1:, :3], expected) < 1e-12
    assert not found[0].any()
    assert not found[1, 3:].any()
    assert "aten::_scaled_dot_product_flash_attention_for_cpu_backward" in {event.name for event in trace.events()}


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args, kwargs=None):
        self.count += func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("wrap", [plain, *CHECKPOINTS])
def test_the_model_is_left_as_it_was_and_no_weight_gradient_is_computed(wrap):
    model, x = encoder(), tokens().requires_grad_()
    model.layers[0].requires_grad_(False)
    before = copy.deepcopy(model)
    with Products() as products:
        relevance(score(in_blocks(model, wrap)), x * 1)
    assert products.count <= 3 * 4 * (2 if wrap is plain else 3)
    for ours, theirs in zip(model.parameters(), before.parameters(), strict=True):
        assert (ours.grad, ours.requires_grad, torch.equal(ours, theirs)) == (None, theirs.requires_grad, True)
    assert x.grad is None
    gradients = [torch.autograd.grad(score(each)(x), x)[0] for each in (model, before)]
    assert torch.equal(*gradients)


def test_other_modes_and_saved_tensor_hooks_change_nothing():
    model = encoder()
    expected, selective = relevance(score(model), tokens()), partial(selective_contexts, [torch.ops.aten.addmm.default])
    for context in (torch.device("cpu"), FlopCounterMode(display=False), torch.autograd.graph.save_on_cpu()):
        with context:
            assert relative_error(relevance(score(model), tokens()), expected) < 1e-12
    for wrap in CHECKPOINTS:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            assert relative_error(relevance(score(in_blocks(model, wrap)), tokens()), expected) < 1e-12
    wrap = partial(CHECKPOINTS[0], context_fn=selective)
    assert relative_error(relevance(score(in_blocks(model, wrap)), tokens()), expected) < 1e-12


def test_a_buffer_that_the_model_writes_to_is_not_left_in_the_graph():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(3))

        @torch.no_grad()
        def forward(self, x):
            self.last[:2] = x
            return self.last.sum()

    model = Cache()
    assert relevance(model, torch.tensor([1.0, 2.0])).tolist() == [1, 2]
    assert not model.last.requires_grad


def test_batch_norm_in_training_mode_is_refused_before_it_changes_anything():
    model = nn.Sequential(nn.BatchNorm1d(5)).double()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(hw.UnsupportedRuleError, match=r"BatchNorm1d \(at 0\).*model\.eval\(\)"):
        relevance(score(model), tokens())
    assert all(map(torch.equal, model.state_dict().values(), before.values()))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 0.02), (torch.bfloat16, 0.15)])
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits(dtype, bound, autocast):
    model, options = encoder(1, norm_first=True), {"residual_gamma": 1.0, "gamma": 0.25}
    expected = relevance(score(model), tokens(), **options)
    model.to(torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        found = relevance(score(model), tokens().to(torch.float32 if autocast else dtype), **options)
    assert found.dtype == torch.float32
    assert relative_error(found.sum(-1), expected.sum(-1)) < bound


def test_threads_with_other_rules_and_plain_autograd_share_a_model():
    model, together = encoder(), threading.Barrier(3, timeout=20)

    def work(attention):
        if attention is None:
            return torch.autograd.grad(score(model)(x := tokens().requires_grad_()), x)[0]
        return relevance(score(model), tokens(), attention=attention)

    expected = [*map(work, rules := ("attnlrp", "cplrp", None))]
    model.layers[1].register_forward_hook(lambda module, args, y: (together.wait(), y)[1])
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(work, rules), expected))


@pytest.mark.large
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_compiled_model_runs_under_the_rules():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)).double()
    compiled = torch.compile(model, backend="aot_eager")
    compiled(tokens())
    assert relative_error(relevance(score(compiled), tokens()), relevance(score(model), tokens())) < 1e-12


# Checkpoints


@pytest.mark.parametrize("wrap", CHECKPOINTS)
@pytest.mark.parametrize("options", [{}, {"attention": "cplrp"}, {"residual_gamma": 1.0, "gamma": 0.25}])
def test_a_checkpoint_changes_nothing(wrap, options):
    model, linear = encoder(), nn.Linear(8, 8).double()

    def run(wrap, x):
        early, bias = x.tanh(), torch.ones(8, dtype=x.dtype)
        x = wrap(lambda x: in_blocks(model, wrap)(x), x)  # nested
        x = x + wrap(lambda x: linear(x * early), x)  # it reads a live value that is no argument
        x, gate, bias, same = wrap(
            lambda x, w, b, e: (F.linear(x, w), x.sigmoid(), b, e), x, linear.weight, bias, early
        )
        return wrap(Cube.apply, wrap(lambda *both: both[0] * both[1], x, gate) * bias + same)

    found, expected = (relevance(score(partial(run, each)), tokens(), **options) for each in (wrap, plain))
    assert relative_error(found, expected) < 1e-12
    assert linear.weight.grad is None


@pytest.mark.parametrize("wrap", [plain, *CHECKPOINTS])
def test_a_checkpoint_frees_its_activations_and_so_does_the_end(wrap):
    model, seen = encoder(), []
    for layer in model.layers:
        layer.linear1.register_forward_hook(lambda module, args, y: seen.append(weakref.ref(y.untyped_storage())))
    gc.disable()
    try:
        with Recording() as recording:
            y = score(in_blocks(model, wrap))(recording.input("x", tokens()))
        assert [each() is None for each in seen] == [wrap is not plain] * 3
        recording.backward(y)
        del recording, y
        assert all(each() is None for each in seen)
    finally:
        gc.enable()


# Recording


@pytest.mark.parametrize("wrap", [plain, *CHECKPOINTS])
def test_hooks_mark_inputs_and_keep_values_for_several_reverse_passes(wrap):
    model, embedding, ids = encoder(bias=False), nn.Embedding(9, 8).double(), torch.randint(9, (2, 5))
    recording = Recording(residual_gamma=1.0)
    embedding.register_forward_hook(lambda module, args, y: recording.input("tokens", y))
    for index, layer in enumerate(model.layers):
        layer.register_forward_hook(lambda module, args, y, index=index: recording.keep(index, y))
    with recording:
        y = in_blocks(model, wrap)(embedding(ids).mul_(3))
    assert torch.equal(recording.values["tokens"], embedding(ids))
    for seed in torch.randn(2, *y.shape, dtype=y.dtype):
        result = recording.backward(y, seed, rows=2)
        rest = [(result.relevance("tokens"), model.layers, embedding(ids) * 3)]
        rest += [(result.relevance(i), model.layers[i + 1 :], recording.values[i]) for i in range(3)]
        for found, layers, x in rest:
            fn = partial(lambda layers, seed, x: (nn.Sequential(*layers)(x) * seed).sum(), layers, seed)
            assert relative_error(found, relevance(fn, x, residual_gamma=1.0)) < 1e-12
        assert relative_error(result.relevance("tokens").sum((1, 2)) + result.absorbed, (y * seed).sum((1, 2))) < 1e-10


def test_several_outputs_add_up_and_an_unreached_value_gets_zeros():
    with Recording() as recording:
        x, unused = recording.input("x", torch.tensor([1.0, 2.0])), recording.input("unused", torch.ones(3))
        recording.keep("constant", torch.ones(1))
        outputs = [x.tanh(), 3 * x, unused.exp()]
    result = recording.backward([*outputs, outputs[1][0]], [torch.ones(2), torch.ones(2), torch.ones(3), None])
    assert relative_error(result.relevance("x"), torch.tensor([1.0, 2.0]).tanh() + 6) < 1e-6
    assert (result.gradients["unused"].tolist(), result.gradients["constant"].tolist()) == ([0] * 3, [0])


def test_misuse_is_named():
    x = torch.ones(2)
    for call, error, message in [
        (lambda: relevance(torch.sum), hw.ConfigError, "at least one input"),
        (lambda: relevance(torch.sum, x.long()), hw.DTypeError, "take the embeddings"),
        (lambda: relevance(torch.tanh, x), hw.ShapeError, r"one element.*\(2,\)"),
        (lambda: relevance(lambda x: x.sum().item(), x), hw.ShapeError, "got a float"),
        (lambda: relevance(lambda x: x.sum().sigmoid(), x), hw.StateError, "Explain a logit"),
        (lambda: relevance(torch.sum, x, attention="lrp"), hw.ConfigError, "cplrp"),
        (lambda: relevance(torch.sum, x, residual_gamma=-1), hw.ConfigError, "residual_gamma"),
        (lambda: relevance(torch.sum, x, gamma={"mlp": 1}), hw.ConfigError, "torch modules"),
        (lambda: relevance(lambda x: relevance(torch.sum, x), x), hw.StateError, "inside another"),
        (lambda: Recording().backward(x.sum()), hw.StateError, "until its block has ended"),
        (lambda: register_rule(torch.floor, "identity"), hw.ConfigError, "elementwise"),
        (lambda: register_rule(nn.GELU, "held"), hw.ConfigError, "module class's forward"),
    ]:
        with pytest.raises(error, match=message):
            call()
    with Recording() as recording:
        y = recording.input("x", torch.ones(3, 2)).softmax(-1)
        with pytest.raises(hw.ConfigError, match="in use"):
            recording.keep("x", y)
    for arguments, options, error, message in [
        ((y,), {}, hw.ShapeError, r"shape \(3, 2\), got None"),
        ((y, y), {"rows": 2}, hw.ShapeError, "into 2 rows"),
        ((y.sum(),), {}, hw.UnsupportedRuleError, "outside the Recording"),
    ]:
        with pytest.raises(error, match=message):
            recording.backward(*arguments, **options)
    recording.backward(y, y, retain_graph=False)
    with pytest.raises(hw.StateError, match="retain_graph=False"):
        recording.backward(y, y)


# Custom Functions, and what has no rule


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * x).mul_(x)

    @staticmethod
    def backward(ctx, grad):
        raise AssertionError("a Function's own backward gives the true gradient")


class MaskedSoftmax(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.softmax(0).masked_fill_(x < 0, 0))


class Reversal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


class InNumpy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, weight: torch.from_numpy(x.detach().numpy() * weight.detach().numpy()) + x)
    backward = staticmethod(lambda ctx, grad: (3 * grad, grad))


@torch.library.custom_op("headwise_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def doubled(x):
    return x * 2


def in_another_thread(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(F.gelu, x).result()


TWO = nn.Parameter(torch.full((5,), 2.0))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_the_rules_follow_a_functions_forward(mode):
    x = torch.randn(5)
    found = relevance(mode()(lambda x: Cube.apply(Reversal.apply(Cube.apply(x))).sum()), x)
    assert relative_error(found, x**9) < 1e-6
    found = relevance(mode()(lambda x: MaskedSoftmax.apply(x).sum()), x)
    assert relative_error(found, x * torch.func.grad(lambda x: x.softmax(0)[x >= 0].sum())(x)) < 1e-6


@pytest.mark.parametrize("wrap", [plain, *CHECKPOINTS])
@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda: lambda x: x.cumprod(0), "cumprod"),
        (lambda: lambda x: x.clone().floor_(), "floor"),
        (lambda: lambda x: x.abs() ** x, "pow of two values"),
        (lambda: lambda x: F.layer_norm(x, (5,), x), "layer_norm with a weight"),
        (lambda: lambda x: torch.ones(5).scatter_reduce(0, torch.arange(5), x, "prod"), "by a product"),
        (lambda: triple, "headwise_tests::triple"),
        (lambda: lambda x: InNumpy.apply(x, TWO), "autograd.Function InNumpy"),
        (lambda: lambda x: torch.autograd.grad(x.square().sum(), x)[0], "gradient that is taken inside"),
        (lambda: lambda x: torch.jit.script(doubled)(x) + x, "TorchScript"),
        (lambda: lambda x: in_another_thread(x) + x, "other threads"),
    ],
)
def test_an_operation_without_a_rule_is_named_with_its_module(function, name, wrap):
    model = nn.Sequential(nn.Identity(), nn.Sequential(Calls(function())))
    with pytest.raises(hw.UnsupportedRuleError, match=name) as caught:
        relevance(lambda x: wrap(model, x).sum(), torch.randn(5))
    assert "Calls (at 1.0)" in str(caught.value)


def test_an_operation_that_does_not_lead_to_the_score_needs_no_rule():
    x = torch.randn(5)
    found = relevance(lambda x: (x.cumprod(0), x * x.floor().sigmoid())[1].sum(), x)
    assert torch.equal(found, x * x.floor().sigmoid())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_headwise_module_is_refused(mode, wrapped):
    layer = hw.Linear(5, 5, device="torch")
    layer = as_torch_module(layer) if wrapped else layer
    with pytest.raises(hw.UnsupportedRuleError, match="propagate_relevance"):
        relevance(mode()(lambda x: (layer(x) + x).sum()), torch.randn(5))


def shifted(x, by):
    return x.sin() + by


@pytest.mark.parametrize("wrap", [plain, *CHECKPOINTS])
@pytest.mark.parametrize(
    ("operation", "rule", "f", "expected"),
    [
        (torch.floor, "elementwise", lambda x: x.floor(), torch.floor),
        (torch.floor, "held", lambda x: torch.floor(x) * x, lambda x: x.floor() * x),
        (F.gelu, "linear", F.gelu, lambda x: x * torch.func.grad(lambda x: F.gelu(x).sum())(x)),
        (F.silu, "held", lambda x: F.silu(x) + x, lambda x: x),
        (torch.ops.headwise_tests.triple, lambda call, grad: 3 * grad, triple, lambda x: 3 * x),
        (triple, "elementwise", triple, lambda x: 3 * x),
        (torch.atan2, "product", lambda x: torch.atan2(x, x.flip(0).detach()) * 0 + x, lambda x: x),
        (InNumpy, "linear", lambda x: InNumpy.apply(x, TWO), lambda x: 3 * x),
        (InNumpy.apply, "elementwise", lambda x: InNumpy.apply(x, TWO), lambda x: 3 * x),
        (Cube, "held", lambda x: Cube.apply(x) * x, lambda x: x**4),
        (shifted, "elementwise", lambda x: shifted(x, by=2), lambda x: x.sin() + 2),
        (shifted, lambda call, grad: [grad * call.args[1]], lambda x: shifted(x, 7), lambda x: 7 * x),
        (Calls.forward, "elementwise", Calls(lambda x: x.exp()), torch.exp),
    ],
)
def test_a_user_gives_a_rule_and_takes_it_back(operation, rule, f, expected, wrap):
    x = 2 * torch.randn(5)
    with register_rule(operation, rule):
        found = relevance(lambda x: wrap(lambda x: f(x) * 1, x).sum(), x)
    assert relative_error(found, expected(x)) < 1e-6
    assert TWO.grad is None
    with pytest.raises(hw.UnsupportedRuleError):
        relevance(lambda x: x.floor().sum(), x)
    assert relative_error(relevance(lambda x: shifted(F.gelu(x), 1).sum(), x), F.gelu(x).sin()) < 1e-6
