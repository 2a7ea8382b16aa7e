"""Sinks, against transformers' GPT-OSS attention."""

import pytest
import torch
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss

import headwise as hw
from support import on, relative_error


@pytest.mark.parametrize("window", [None, 3])
def test_output_weights_and_gradients(device, window):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
    rope = {"rope_type": "default", "rope_theta": 100.0}
    config = gpt_oss.GptOssConfig(**sizes, rope_parameters=rope, attn_implementation="eager")
    theirs, x = gpt_oss.GptOssAttention(config, 0), torch.randn(2, 9, 16, requires_grad=True)
    torch.nn.init.normal_(theirs.sinks)
    behind = torch.arange(9)[:, None] - torch.arange(9)
    mask = torch.where((behind >= 0) & (behind < (window or 9)), 0.0, -torch.inf)[None, None]
    expected, weights = theirs(x, gpt_oss.GptOssRotaryEmbedding(config)(x, torch.arange(9)[None]), mask)
    expected.backward(upstream := torch.randn_like(x))

    options = {"causal": True, "window": window, "sinks": True, "rope": hw.RoPE(100.0, layout="half", device=device)}
    ours = hw.MultiHeadAttention(16, 6, num_kv_heads=2, head_dim=8, device=device, **options)
    ours.load_state_dict({name.replace("o_proj", "out_proj"): w for name, w in theirs.state_dict().items()})
    assert relative_error(ours(on(ours, x.detach())), expected) < 1e-5
    assert relative_error(ours.last_attention_weights(), weights) < 1e-5
    assert relative_error(ours.backward(on(ours, upstream)), x.grad) < 1e-5
    assert relative_error(ours.sinks.grad, theirs.sinks.grad) < 1e-5
