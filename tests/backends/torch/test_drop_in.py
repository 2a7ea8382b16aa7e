"""`headwise_torch.MultiheadAttention` in the place of torch's, and cross-attention and dropout through the bridge."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import headwise as hw
from headwise_torch import MultiheadAttention, as_torch_module, from_torch_attention
from support import relative_error

DOUBLE = {"dtype": torch.float64}
KINDS = st.sampled_from([None, "bool", "infinite", "float"])


def mask_of(kind, *shape):
    hidden = (torch.rand(shape) < 0.4) & (torch.arange(shape[-1]) > 0)
    if kind in (None, "bool"):
        return kind and hidden
    values = torch.randn(shape, **DOUBLE) if kind == "float" else torch.zeros(shape, **DOUBLE)
    return values.masked_fill(hidden, -torch.inf).requires_grad_(kind == "float")


def flags(*names):
    return st.fixed_dictionaries(dict.fromkeys(names, st.booleans()))


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@settings(max_examples=100)
@given(
    build=flags("bias", "add_bias_kv", "add_zero_attn", "batch_first"),
    call=flags("need_weights", "average_attn_weights"),
    widths=st.sampled_from([(12, 12), (5, 7)]),
    keys=st.sampled_from([4, 6]),
    batch=st.sampled_from([(), (2,)]),
    padding=KINDS,
    masking=KINDS | st.just("causal"),
    per_head=st.booleans(),
)
def test_any_call_gives_torchs_results_and_gradients(build, call, widths, keys, batch, padding, masking, per_head):
    layers = []
    for kind in (nn.MultiheadAttention, MultiheadAttention):
        torch.manual_seed(0)
        layers.append(kind(12, 3, kdim=widths[0], vdim=widths[1], **build, **DOUBLE))
    assert all(map(torch.equal, *(layer.state_dict().values() for layer in layers)))
    layers[0].load_state_dict({name: w + 0.1 * torch.randn_like(w) for name, w in layers[1].state_dict().items()})
    layers[1].load_state_dict(layers[0].state_dict())
    shapes = [
        (*batch, n, w) if build["batch_first"] else (n, *batch, w)
        for n, w in zip((4, keys, keys), (12, *widths), strict=True)
    ]
    inputs = [torch.randn(shape, **DOUBLE, requires_grad=True) for shape in shapes]
    masks = {"key_padding_mask": mask_of(padding, *batch, keys), "attn_mask": torch.ones(4, keys).triu(1).bool()}
    if masking != "causal":
        masks["attn_mask"] = mask_of(masking, *[6 if batch else 3] * per_head, 4, keys)
    leaves = inputs + [mask for mask in masks.values() if mask is not None and mask.requires_grad]

    def run(layer):
        results = [y for y in layer(*inputs, **masks, **call, is_causal=masking == "causal") if y is not None]
        return *results, *torch.autograd.grad(sum(y.sin().sum() for y in results), [*leaves, *layer.parameters()])

    for expected, found in zip(*map(run, layers), strict=True):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-11)


def swapped(model):
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, theirs in list(parent.named_children()):
            if isinstance(theirs, nn.MultiheadAttention):
                ours = MultiheadAttention(8, 2, theirs.dropout, batch_first=theirs.batch_first, **DOUBLE)
                ours.load_state_dict(theirs.state_dict())
                setattr(parent, name, ours)
    return model


@pytest.fixture
def transformer():
    torch.manual_seed(0)
    return nn.Transformer(8, 2, 2, 1, 16, dropout=0.0, batch_first=True, **DOUBLE)


PADS = torch.arange(6) >= torch.tensor([[6], [4]])


def test_a_transformer_trains_to_the_same_loss(transformer):
    source, target = torch.randn(2, 6, 8, **DOUBLE), torch.randn(2, 5, 8, **DOUBLE)
    masks = {"src_key_padding_mask": PADS, "memory_key_padding_mask": PADS}
    masks["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(5, **DOUBLE)
    curves = []
    for model in (swapped(transformer), transformer):
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9), []
        for _ in range(15):
            optimiser.zero_grad()
            losses.append((model(source, target, **masks) - target.roll(1, 1)).square().mean())
            losses[-1].backward()
            optimiser.step()
        curves.append(torch.stack(losses))
    assert relative_error(*curves) < 1e-10
    assert curves[0][-1] < curves[0][0] / 2


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("pads", [None, PADS])
def test_torchs_fused_shortcut_does_not_bypass_it(transformer, pads, monkeypatch):
    calls, attention = [], hw.functional.attention
    monkeypatch.setattr(hw.functional, "attention", lambda *a, **k: calls.append(1) or attention(*a, **k))
    x, ours = torch.randn(2, 6, 8, **DOUBLE), copy.deepcopy(swapped(transformer))
    with torch.no_grad():
        found, expected = (model.eval().encoder(x, src_key_padding_mask=pads) for model in (ours, transformer))
    assert len(calls) == 2
    assert relative_error(found, expected) < 1e-12


def test_the_weights_that_it_returns_are_those_that_dropout_left():
    layer, x = MultiheadAttention(4, 1, 0.5, bias=False, batch_first=True, **DOUBLE), torch.randn(2, 9, 4, **DOUBLE)
    out, weights = layer(x, x, x)
    assert relative_error(out, weights @ x @ layer.in_proj_weight[8:].T @ layer.out_proj.weight.T) < 1e-12
    assert 0.3 < (weights == 0).double().mean() < 0.7
    assert layer.eval()(x, x, x)[1].all()


def test_a_query_that_sees_nothing_gives_no_nan_and_autocast_works():
    layer, x = MultiheadAttention(4, 2), torch.randn(3, 2, 4)
    with torch.autocast("cpu"):
        out, weights = layer(x, x, x, torch.tensor([[True] * 3, [False] * 3]))
    (out.sum() + weights.square().sum()).backward()
    assert (out.dtype, weights[0].any(), layer.in_proj_weight.grad.isfinite().all()) == (torch.bfloat16, False, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key": torch.zeros(3, 1, 4)}, r"key must have shape \(S, 2, 4\)"),
        ({"value": torch.zeros(5, 2, 4)}, "value must have shape"),
        ({"attn_mask": torch.zeros(2, 3, 3)}, r"attn_mask must have shape \(4, 3, 3\)"),
        ({"key_padding_mask": torch.zeros(3, 2)}, "key_padding_mask must have shape"),
        ({"key_padding_mask": torch.zeros(2, 3).long()}, "boolean or floating"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        MultiheadAttention(4, 2)(**dict.fromkeys(("query", "key", "value"), torch.zeros(3, 2, 4)) | arguments)


def test_the_bridge_trains_through_a_memory():
    theirs = nn.MultiheadAttention(8, 2, kdim=5, vdim=5, batch_first=True, **DOUBLE)
    ours = as_torch_module(from_torch_attention(theirs)).requires_grad_(False)
    x, memory = torch.randn(2, 3, 8, **DOUBLE), torch.randn(2, 6, 5, **DOUBLE, requires_grad=True)
    outputs = ours(x, memory=memory, memory_padding_mask=~PADS), theirs(x, memory, memory, PADS)[0]
    assert relative_error(*(torch.autograd.grad(y.sin().sum(), memory)[0] for y in outputs)) < 1e-12
    with pytest.raises(hw.StateError, match="bare headwise module"):
        (ours.headwise_module(x, memory=memory) * memory.sum()).sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("bridged", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(reentrant, bridged):
    ours = as_torch_module(hw.MultiHeadAttention(8, 2, dropout=0.5, seed=0, device="torch"))
    drop_in, x, gradients = MultiheadAttention(8, 2, 0.5), torch.randn(2, 5, 8), []

    def block(x):
        return (ours(x) if bridged else drop_in(x, x, x, need_weights=False)[0]).sin()

    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        run(leaf := x.clone().requires_grad_()).sum().backward()
        gradients.append(leaf.grad)
    assert torch.equal(*gradients)
