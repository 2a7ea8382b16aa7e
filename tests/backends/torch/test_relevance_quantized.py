"""A quantized linear layer is explained as the plain layer that has its dequantized weight."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from headwise_torch import relevance
from support import relative_error

pytestmark = pytest.mark.filterwarnings("ignore")


class Gelu(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: nn.functional.gelu(x))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(Gelu.apply(self.up(x)))


def check(quantized, plain, bound, wrap=lambda f, x: f(x), **options):
    x = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(1))
    found, expected = (relevance(lambda x, m=m: wrap(m, x)[..., :9].sum(), x, **options) for m in (quantized, plain))
    assert relative_error(found[..., 9:], expected[..., 9:]) < bound
    assert all(parameter.grad is None for parameter in quantized.parameters())


class Rounded(torch.Tensor):
    """Its linear layer rounds the input, as dynamic quantization does, so autograd finds no gradient."""

    def dequantize(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is nn.functional.linear:
            return func((args[0] * 2**16).int() / 2**16, args[1].dequantize(), *args[2:])
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("gamma", [0.0, 0.25])
def test_a_weight_of_a_tensor_subclass(gamma):
    plain, model = Mlp(), Mlp()
    for layer in (model.up, model.down):
        layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Rounded), requires_grad=False)
    check(model, plain, 1e-3, gamma=gamma)


@pytest.mark.large
@pytest.mark.parametrize("name", ["Int8WeightOnlyConfig", "Int8DynamicActivationInt8WeightConfig"])
@pytest.mark.parametrize("gamma", [0.0, 0.25])
def test_torchao(name, gamma):
    quantization = pytest.importorskip("torchao.quantization")
    plain, model = Mlp(), Mlp()
    quantization.quantize_(model, getattr(quantization, name)())
    for ours, theirs in ((plain.up, model.up), (plain.down, model.down)):
        ours.weight.data = theirs.weight.dequantize()
    check(model, plain, 0.02 if "Dynamic" in name else 1e-5, gamma=gamma)


@pytest.mark.large
@pytest.mark.parametrize("kind", ["nf4", "int8", "int8 with outliers"])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_bitsandbytes(kind, training, reentrant):
    bnb = pytest.importorskip("bitsandbytes")
    plain, model = Mlp(), Mlp()
    for name, layer in plain.named_children():
        if kind == "nf4":
            quantized = bnb.nn.Linear4bit(*layer.weight.shape[::-1], compute_dtype=torch.float32, quant_type="nf4")
        else:
            threshold = 2.0 * ("outliers" in kind)
            quantized = bnb.nn.Linear8bitLt(*layer.weight.shape[::-1], has_fp16_weights=False, threshold=threshold)
        quantized.load_state_dict(copy.deepcopy(layer.state_dict()))
        setattr(model, name, quantized.to("cpu"))
        weight = quantized.weight
        if kind == "nf4":
            layer.weight.data = bnb.functional.dequantize_4bit(weight.data, weight.quant_state).float()
        else:
            layer.weight.data = weight.data * weight.SCB[:, None] / 127
    wrap = {} if reentrant is None else {"wrap": partial(checkpoint, use_reentrant=reentrant)}
    check(model.train(training), plain, 1e-4 if kind == "nf4" else 0.02, **wrap)
    if kind == "nf4":
        check(model, plain, 1e-3, gamma=0.25, **wrap)
