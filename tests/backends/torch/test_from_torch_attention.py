import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import headwise as hw
from headwise_torch import from_torch_attention
from support import DEVICES, on, relative_error


@given(st.integers(1, 3), st.integers(1, 5), st.booleans(), st.booleans(), st.sampled_from(DEVICES))
def test_it_computes_what_torch_does(heads, width, bias, causal, device):
    torch.manual_seed(0)
    theirs = nn.MultiheadAttention(heads * width, heads, bias=bias, batch_first=True, dtype=torch.float64)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(2, 4, heads * width, dtype=torch.float64)
    hidden = torch.ones(4, 4, dtype=torch.bool).triu(1) if causal else None
    ours = from_torch_attention(theirs, causal=causal, device=device)
    expected, weights = theirs(x, x, x, attn_mask=hidden, average_attn_weights=False)
    assert relative_error(ours(on(ours, x)), expected) < 1e-12
    assert relative_error(ours.last_attention_weights(), weights) < 1e-12


def test_weights_are_copied_with_their_dtype_and_frozen_flags():
    theirs = nn.MultiheadAttention(4, 2, dtype=torch.bfloat16)
    theirs.in_proj_bias.requires_grad_(False)
    ours = from_torch_attention(theirs)
    assert (ours.device, ours.dtype) == ("torch", "bfloat16")
    assert [name for name, p in ours.named_parameters() if not p.requires_grad] == [f"{x}_proj.bias" for x in "qkv"]
    nn.init.zeros_(theirs.in_proj_weight)
    assert ours.q_proj.weight.data.any()


@pytest.mark.parametrize("option", [{"kdim": 3}, {"vdim": 3}, {"add_bias_kv": True}, {"add_zero_attn": True}])
def test_what_it_cannot_compute_is_refused_by_name(option):
    with pytest.raises(hw.ConfigError, match=next(iter(option))):
        from_torch_attention(nn.MultiheadAttention(4, 2, **option))


@pytest.mark.parametrize("training", [False, True])
def test_dropout_is_copied_and_spreads_the_output_as_torchs_does(training):
    torch.manual_seed(0)
    theirs = nn.MultiheadAttention(4, 2, dropout=0.4, batch_first=True).train(training)
    ours, x = from_torch_attention(theirs), torch.randn(1, 5, 4).expand(4000, 5, 4)
    assert (ours.dropout, ours.is_training) == (0.4, training)
    found, expected = (y.std(0).mean().item() for y in (ours(x), theirs(x, x, x)[0]))
    assert found == pytest.approx(expected, rel=0.05, abs=1e-6)
    assert from_torch_attention(theirs, dropout=0.0).dropout == 0


def test_a_pruned_weight_is_copied_as_the_next_call_would_use_it():
    theirs, x = nn.MultiheadAttention(4, 2, batch_first=True), torch.randn(1, 5, 4)
    prune.l1_unstructured(theirs, "in_proj_weight", 0.5)
    nn.init.normal_(theirs.in_proj_weight_orig)
    assert relative_error(from_torch_attention(theirs)(x), theirs(x, x, x)[0]) < 1e-5
