"""Single kernels and layers, and the same work in torch and transformers."""

from typing import Any

import numpy as np

from benchmarks.work import Work, normal

_CACHED, _WINDOW, _CAP = 4096, 256, 50.0


def _native(device: str, arrays: list[Any]) -> list[Any]:
    import headwise as hw

    return [hw.asarray(array, device=device) for array in arrays]


def _leaves(arrays: list[Any]) -> list[Any]:
    import torch

    return [torch.from_numpy(array).requires_grad_() for array in arrays]


def _qkv_and_grad(length: int, width: int = 64) -> list[Any]:
    return [normal(1, 8, length, width, seed=seed) for seed in range(4)]


def attention(device: str, part: str) -> Work:
    """`part` is "both ways", "backward" or "relevance"."""
    from headwise import functional

    q, k, v, grad = _native(device, _qkv_and_grad(2048))

    def forward() -> Any:
        return functional.vjp(functional.attention, q, k, v, causal=True, device=device)

    if part == "both ways":
        return lambda: forward()[1].backward(grad)[1]
    out, pull = forward()
    signal, reverse = (grad, pull.backward) if part == "backward" else (grad * out, pull.propagate_relevance)
    return lambda: reverse(signal) and None


def attention_sdpa() -> Work:
    import torch

    q, k, v, grad = _leaves(_qkv_and_grad(2048))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    return lambda: torch.autograd.grad(sdpa(q, k, v, is_causal=True), (q, k, v), grad)[1]


def softcap(device: str) -> Work:
    from headwise import functional

    q, k, v, grad = _native(device, _qkv_and_grad(2048))
    options: dict[str, Any] = {"causal": True, "softcap": _CAP, "device": device}
    return lambda: functional.vjp(functional.attention, q, k, v, **options)[1].backward(grad)[1]


def softcap_dense(compiled: bool) -> Work:
    """FlexAttention is no peer here, since it has no backward pass on the CPU."""
    import torch

    q, k, v, grad = _leaves(_qkv_and_grad(2048))
    later = torch.full((2048, 2048), -torch.inf).triu(1)

    def formula(q: Any, k: Any, v: Any) -> Any:
        return torch.add(later, torch.tanh(q * (0.125 / _CAP) @ k.mT), alpha=_CAP).softmax(-1) @ v

    run = torch.compile(formula) if compiled else formula
    return lambda: torch.autograd.grad(run(q, k, v), (q, k, v), grad)[1]


def window(device: str) -> Work:
    from headwise import functional

    q, k, v, _ = _native(device, _qkv_and_grad(8192))
    return lambda: functional.attention(q, k, v, causal=True, window=_WINDOW, device=device)


def window_flex(block: int) -> Work:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def visible(sample: Any, head: Any, query: Any, key: Any) -> Any:
        return (key <= query) & (key > query - _WINDOW)

    q, k, v, _ = map(torch.from_numpy, _qkv_and_grad(8192))
    mask, compiled = create_block_mask(visible, None, None, 8192, 8192, "cpu", block), torch.compile(flex_attention)
    return lambda: compiled(q, k, v, block_mask=mask)


def _latent_layer(device: str) -> Any:
    import headwise as hw

    options: dict[str, Any] = {"rope_dim": 64, "head_dim": 128, "out_proj": True, "latent_norm": True}
    return hw.MLA(2048, 512, 16, causal=True, use_cache=True, seed=0, device=device, **options)


def latent_step(device: str) -> Work:
    """Each call adds one token to the cache, here and in the peer."""
    import headwise as hw

    layer, (past, token) = (
        _latent_layer(device),
        _native(device, [normal(1, _CACHED, 2048), normal(1, 1, 2048, seed=1)]),
    )
    step = hw.inference()(layer)
    step(past)
    return lambda: step(token)


def latent_step_transformers(implementation: str) -> Work:
    import torch
    from transformers import DeepseekV3Config, DynamicCache
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding

    heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
    config = DeepseekV3Config(hidden_size=2048, q_lora_rank=None, max_position_embeddings=8192, **heads)
    config._attn_implementation = implementation
    layer, rotary, cache = DeepseekV3Attention(config, 0).eval(), DeepseekV3RotaryEmbedding(config), DynamicCache()
    ours = {name.removesuffix(".weight"): w for name, w in _latent_layer("reference").state_dict().items()}
    by_head = [ours[name].reshape(16, 128, 512) for name in ("k_up_proj", "v_up_proj")]
    theirs = {
        "q_proj": ours["q_proj"],
        "kv_a_proj_with_mqa": np.concatenate([ours["kv_down_proj"], ours["k_rope_proj"]]),
        "kv_a_layernorm": ours["kv_norm"],
        "kv_b_proj": np.concatenate(by_head, axis=1).reshape(-1, 512),
        "o_proj": ours["out_proj"],
    }
    layer.load_state_dict({f"{name}.weight": torch.from_numpy(w) for name, w in theirs.items()})

    def step(x: Any) -> Any:
        with torch.inference_mode():
            positions = cache.get_seq_length() + torch.arange(x.shape[1])[None]
            return layer(x, rotary(x, positions), None, cache)[0]

    step(torch.from_numpy(normal(1, _CACHED, 2048)))
    token = torch.from_numpy(normal(1, 1, 2048, seed=1))
    return lambda: step(token)


def _delta_operands() -> list[Any]:
    """q, k, v, log_alpha, beta and the output's gradient."""
    q, k, v, grad = _qkv_and_grad(4096, 128)
    gates = np.random.default_rng(4).random((2, 1, 8, 4096), np.float32)
    return [q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, -0.1 * gates[0], gates[1], grad]


def delta_rule(device: str, both_ways: bool) -> Work:
    from headwise import functional

    *operands, grad = _native(device, _delta_operands())
    rule, options = functional.gated_delta_rule, {"scale": 128**-0.5, "device": device}
    if both_ways:
        return lambda: functional.vjp(rule, *operands, **options)[1].backward((grad, None))[1]
    return lambda: rule(*operands, **options)[0]


def delta_rule_transformers(chunk: int, both_ways: bool) -> Work:
    import torch
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    *operands, grad = _leaves([np.ascontiguousarray(array.swapaxes(1, 2)) for array in _delta_operands()])

    def work() -> Any:
        with torch.set_grad_enabled(both_ways):
            out, _ = torch_chunk_gated_delta_rule(*operands, chunk_size=chunk)
            return (torch.autograd.grad(out, operands, grad)[1] if both_ways else out).transpose(1, 2)

    return work
