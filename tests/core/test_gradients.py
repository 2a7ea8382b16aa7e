"""Every gradient against central differences, which are taken once, on the reference device."""

import numpy as np
import pytest

import headwise as hw
from support import DEVICES, central_differences, on, perturbed

F64 = {"device": "reference", "dtype": "float64"}
PADS = np.array([[0, 1, 1, 0, 1], [1, 1, 1, 1, 0]], bool)
MASK = np.random.default_rng(1).random((2, 1, 5, 5)) > 0.4
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}


def attention(heads=2, **options):
    return lambda: hw.MultiHeadAttention(4, heads, **{"head_dim": 4, "seed": 0, **options, **F64})


def used_twice():
    layer = attention(causal=True)()
    return hw.Sequential(layer, hw.RMSNorm(4, **F64), layer)


CASES = {
    "linear": (lambda: hw.Linear(4, 3, seed=0, **F64), {}),
    "rms_norm": (lambda: hw.RMSNorm(4, offset=1.0, **F64), {}),
    "layer_norm": (lambda: hw.LayerNorm(4, **F64), {}),
    "softmax": (lambda: hw.Softmax(**F64), {}),
    "rope": (lambda: hw.RoPE(layout="half", **F64), {"offset": 3}),
    "used_twice": (used_twice, {"padding_mask": PADS}),
    "default": (attention(head_dim=None), {}),
    "no_rope_no_bias": (attention(use_rope=False, bias=False), {}),
    "grouped": (attention(6, num_kv_heads=2, out_bias=False), {}),
    "partial_yarn": (attention(head_dim=6, rope=hw.RoPE(50.0, layout="half", rotary_dim=4, scaling=YARN)), {}),
    "qk_norm": (attention(use_qk_norm=True), {}),
    "qk_norm_across_heads": (attention(use_qk_norm=True, qk_norm_axis="all", qk_norm_offset=1.0), {}),
    "causal_scaled": (attention(causal=True, scale=0.9), {}),
    "window": (attention(causal=True, window=2), {}),
    "window_and_pads": (attention(causal=True, window=2), {"padding_mask": PADS}),
    "mask_and_pads": (attention(), {"padding_mask": PADS, "mask": MASK}),
    "output_gate": (attention(output_gate=True), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_module_gradients(case, rng):
    build, options = CASES[case]
    module, x = perturbed(build()), rng.normal(size=(2, 5, 4))
    upstream = rng.normal(size=module(x, **options).shape)

    def loss():
        with hw.inference():
            return (module(x, **options) * upstream).sum()

    expected_input = central_differences(loss, x)
    expected = {name: central_differences(loss, p.data) for name, p in module.named_parameters()}
    for device in DEVICES:
        module.to(device).zero_grad()
        module(on(module, x), **options)
        np.testing.assert_allclose(hw.to_numpy(module.backward(on(module, upstream))), expected_input, atol=1e-7)
        for name, parameter in module.named_parameters():
            np.testing.assert_allclose(hw.to_numpy(parameter.grad), expected[name], atol=1e-7, err_msg=name)


@pytest.mark.parametrize("bias_shape", [(3, 4), (6, 1, 4), (2, 6, 3, 4)])
def test_function_gradients(device, bias_shape, rng):
    arrays = [rng.normal(size=shape) for shape in [(2, 6, 3, 2), (2, 2, 4, 2), (2, 2, 4, 3), bias_shape]]
    upstream = rng.normal(size=(2, 6, 3, 3))

    def loss():
        return (hw.functional.attention(*arrays[:3], bias=arrays[3], causal=True, device="reference") * upstream).sum()

    q, k, v, bias, grad = (hw.asarray(a, device=device) for a in (*arrays, upstream))
    _, pull = hw.functional.vjp(hw.functional.attention, q, k, v, bias=bias, causal=True, device=device, wrt=("bias",))
    for found, array in zip(pull.backward(grad), arrays, strict=True):
        np.testing.assert_allclose(hw.to_numpy(found), central_differences(loss, array), atol=1e-7)
