"""Shifted windows against dense attention whose mask is worked out pair by pair, with no roll and no partition."""

import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise.functional import attention, vjp, windowed_attention
from support import DEVICES, central_differences, on, perturbed, relative_error

EXACT = 1e-10  # float64, on two routes to one formula
CONFIGS = [hw.LRPConfig(epsilon=1e-3), hw.LRPConfig(epsilon=1.0), hw.LRPConfig(epsilon=1e-3, attention="cplrp")]


def pairs(grid, size, shift, mask_wrapped):
    """For each query and key of a grid: whether they meet, and the row of their offset in the bias table."""
    tokens = list(itertools.product(*map(range, grid)))
    meet, row = np.ones((len(tokens),) * 2, bool), np.zeros((len(tokens),) * 2, int)
    for (i, query), (j, key) in itertools.product(enumerate(tokens), repeat=2):
        for a, b, length, side, step in zip(query, key, grid, size, shift, strict=True):
            a, b = a - step, b - step
            if not mask_wrapped:
                filled = length + -length % side
                a, b = a % filled, b % filled
            meet[i, j] &= a // side == b // side
            row[i, j] = row[i, j] * (2 * side - 1) + a % side - b % side + side - 1
    return meet, row


@st.composite
def layouts(draw, axes):
    size = tuple(draw(st.integers(1, 5)) for _ in range(axes))
    shift = tuple(draw(st.integers(0, side - 1)) for side in size)
    grid = tuple(draw(st.integers(1, 12 // axes)) for _ in size)
    return grid, size, shift, draw(st.booleans())


def layer(size, shift, device="reference", **options):
    size, shift = (x[0] if len(x) == 1 else x for x in (size, shift))
    options = {"pad": True, "relative_position_bias": True, "head_dim": 2, "num_kv_heads": 2, "seed": 0} | options
    return perturbed(hw.ShiftedWindowAttention(5, 6, size, shift, device=device, dtype="float64", **options))


@given(layouts(1), st.sampled_from(DEVICES), st.booleans())
def test_function_equals_masked_dense_attention_in_all_three_passes(layout, device, padded):
    (length,), (size,), (shift,), mask_wrapped = layout
    rng = np.random.default_rng(length)
    shapes = [(2, 6, length, 3), (2, 2, length, 3), (2, 2, length, 4), (2, 6, length, 4)]
    *host, seed = (rng.normal(size=shape) for shape in shapes)
    real = rng.random((2, length)) < (0.7 if padded else 1)
    mask = pairs(*layout)[0] & real[:, None, :, None] & real[:, None, None, :]
    expected, dense = vjp(attention, *host, mask=mask, scale=0.4, device="reference")

    *arrays, signal = (hw.asarray(x, device=device, dtype="float64") for x in (*host, seed))
    options = {"mask_wrapped": mask_wrapped, "pad": True, "padding_mask": real, "scale": 0.4, "device": device}
    out, pull = vjp(windowed_attention, *arrays, size, shift, **options)
    found, wanted = [out, *pull.backward(signal)], [expected, *dense.backward(seed)]
    for config in CONFIGS:
        found += pull.propagate_relevance(signal, config)
        wanted += dense.propagate_relevance(seed, config)
    for a, b in zip(found, wanted, strict=True):
        np.testing.assert_allclose(hw.to_numpy(a), b, rtol=1e-8, atol=EXACT)


def torch_layer(weights, x, real, meet, row):
    """The module on (N, tokens, width)."""

    def project(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    q, k, v = (project(f"{n}_proj", x).unflatten(-1, (-1, 2)).transpose(1, 2) for n in "qkv")
    k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
    scores = q @ k.mT / 2**0.5 + weights["position_bias"][row].permute(2, 0, 1)
    visible = torch.tensor(meet & real[:, None, None, :] | np.eye(len(meet), dtype=bool))
    context = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v
    return project("out_proj", context.transpose(1, 2).flatten(2) * torch.tensor(real)[..., None])


@given(layouts(1) | layouts(2), st.sampled_from(DEVICES), st.booleans())
def test_module_equals_torch_autograd(layout, device, padded):
    grid, size, shift, mask_wrapped = layout
    rng = np.random.default_rng(sum(grid))
    module = layer(size, shift, device, mask_wrapped=mask_wrapped)
    (x, grad), real = rng.normal(size=(2, 2, *grid, 5)), rng.random((2, *grid)) < (0.7 if padded else 1)
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in module.state_dict().items()}
    leaf = torch.tensor(x, requires_grad=True)
    expected = torch_layer(weights, leaf.reshape(2, -1, 5), real.reshape(2, -1), *pairs(*layout)).reshape(x.shape)
    expected.backward(torch.tensor(grad))

    found = [module(on(module, x), padding_mask=real), module.backward(on(module, grad))]
    found += [parameter.grad for parameter in module.parameters()]
    for a, b in zip(found, [expected.detach(), leaf.grad, *(w.grad for w in weights.values())], strict=True):
        np.testing.assert_allclose(hw.to_numpy(a), b.numpy(), atol=EXACT)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("mask_wrapped", [False, True])
def test_module_relevance_equals_that_of_its_steps_on_the_dense_form(device, rng, config, mask_wrapped):
    layout = (4, 5), (4, 3), (2, 1), mask_wrapped
    module = layer(*layout[1:3], device, mask_wrapped=mask_wrapped)
    x, seed = rng.normal(size=(2, 2, 20, 5))
    module(on(module, x.reshape(2, 4, 5, 5)))
    found = module.propagate_relevance(on(module, seed.reshape(2, 4, 5, 5)), config)

    w, (meet, row) = module.state_dict(), pairs(*layout)

    def epsilon_rule(name, x, relevance):
        z = x @ w[f"{name}.weight"].T
        return x * ((relevance / (z + np.where(z < 0, -config.epsilon, config.epsilon))) @ w[f"{name}.weight"])

    def split(x):
        return x.reshape(2, 20, -1, 2).swapaxes(1, 2)

    def merge(x):
        return x.swapaxes(1, 2).reshape(2, 20, -1)

    heads = [split(x @ w[f"{n}_proj.weight"].T + w[f"{n}_proj.bias"]) for n in "qkv"]
    context, pull = vjp(attention, *heads, mask=meet, bias=w["position_bias"][row].transpose(2, 0, 1))
    shares = pull.propagate_relevance(split(epsilon_rule("out_proj", merge(context), seed)), config)
    expected = sum(epsilon_rule(f"{n}_proj", x, merge(share)) for n, share in zip("qkv", shares, strict=True))
    assert relative_error(found, expected.reshape(2, 4, 5, 5)) < EXACT


def test_gradients_equal_finite_differences(rng):
    module = layer((2, 3), (1, 2), mask_wrapped=True, mask_filler=False)
    x, grad = rng.normal(size=(2, 1, 3, 4, 5))
    module(x)
    found = [module.backward(grad), *(parameter.grad for parameter in module.parameters())]
    for gradient, array in zip(found, [x, *(parameter.data for parameter in module.parameters())], strict=True):
        np.testing.assert_allclose(gradient, central_differences(lambda: (module(x) * grad).sum(), array), atol=1e-7)


def test_visible_filler_is_tokens_of_zeros(device, rng):
    module, x = layer((4, 3), (2, 1), device, mask_wrapped=True, mask_filler=False), rng.normal(size=(2, 5, 4, 5))
    filled = module(on(module, np.pad(x, [(0, 0), (0, 3), (0, 2), (0, 0)])))
    assert relative_error(module(on(module, x)), filled[:, :5, :4]) < EXACT


def test_cplrp_conserves_without_biases(device, rng):
    module = layer((4, 3), (2, 1), device, bias=False, mask_wrapped=True)
    out = module(on(module, rng.normal(size=(2, 5, 4, 5))))
    relevance = module.propagate_relevance(out, hw.LRPConfig(epsilon=1e-12, attention="cplrp"))
    np.testing.assert_allclose(hw.to_numpy(relevance).sum((1, 2, 3)), hw.to_numpy(out).sum((1, 2, 3)), rtol=1e-8)


def seen(length, device, **options):
    """The keys that each query sees, read off one-hot values."""
    zeros, values = (hw.asarray(x[None, None], device=device) for x in (np.zeros((length, length)), np.eye(length)))
    out = hw.to_numpy(windowed_attention(zeros, zeros, values, 4, 2, device=device, **options))
    return [np.flatnonzero(row).tolist() for row in out[0, 0]]


def test_the_seam_mixes_the_ends_unless_it_is_masked(device):
    assert seen(8, device) == [[0, 1, 6, 7]] * 2 + [[2, 3, 4, 5]] * 4 + [[0, 1, 6, 7]] * 2
    assert seen(8, device, mask_wrapped=True) == [[0, 1]] * 2 + [[2, 3, 4, 5]] * 4 + [[6, 7]] * 2


@pytest.mark.parametrize("length", [3, 4, 5])
def test_odd_sizes_are_filled_before_the_roll(device, length):
    rest = list(range(2, length))
    assert seen(length, device, pad=True, mask_wrapped=True) == [[0, 1]] * 2 + [rest] * len(rest)


def test_a_small_grid_does_not_change_the_module(device, rng):
    module = layer((4, 4), (2, 2), device, mask_wrapped=True)
    x = on(module, rng.normal(size=(1, 5, 5, 5)))
    before = module(x)
    for side in (4, 3):
        module(x[:, :side, :side])
    assert (module.window_size, module.shift) == ((4, 4), (2, 2))
    assert relative_error(module(x), before) == 0


def test_what_pads_hold_reaches_nothing(device, rng):
    module, x = layer((4,), (1,), device), rng.normal(size=(3, 7, 5))
    real = np.array([[0, 0, 1, 1, 0, 1, 1], [0] * 7, [1] * 7], bool)

    def passes(held):
        module.zero_grad()
        out = module(on(module, np.where(real[..., None], x, held)), padding_mask=real)
        results = [out, module.backward(out), module.propagate_relevance(out), *(p.grad for p in module.parameters())]
        return [hw.to_numpy(result) for result in results]

    clean = passes(1.0)
    for a, b in zip(passes(np.nan), clean, strict=True):
        assert relative_error(a, b) == 0
    assert (clean[0][~real] == module.state_dict()["out_proj.bias"]).all()
    assert not clean[1][~real].any()
    assert not clean[2][~real].any()


def test_nan_shows_in_its_own_window_and_not_from_a_pad(device, rng):
    q, k, v = rng.normal(size=(3, 1, 1, 8, 2))
    k[0, 0, 3] = q[0, 0, 7] = k[0, 0, 7] = v[0, 0, 7] = np.nan
    arrays = [hw.asarray(x, device=device) for x in (q, k, v)]
    out = windowed_attention(*arrays, 4, 2, padding_mask=[[True] * 7 + [False]], device=device)
    assert np.isnan(hw.to_numpy(out)[0, 0, :, 0]).tolist() == [False] * 2 + [True] * 4 + [False] * 2


def test_zero_inputs_give_zero_relevance(device):
    module = hw.ShiftedWindowAttention(4, 2, 4, 1, pad=True, mask_wrapped=True, bias=False, device=device)
    out = module(on(module, np.zeros((1, 6, 4))))
    assert not hw.to_numpy(module.propagate_relevance(out + 1)).any()


@pytest.mark.parametrize("size", [127, 128, 129])
def test_windows_on_both_sides_of_a_tile_and_strided_arrays(device, rng, size):
    length = 2 * size + 1
    q, k, v, grad = rng.normal(size=(4, 1, 2, length, 3))
    window = (np.arange(length) - 5) // size
    expected, dense = vjp(attention, q, k, v, mask=window[:, None] == window, device="reference")
    *views, signal = (
        hw.asarray(np.repeat(x, 2, 2).swapaxes(2, 3).copy(), device=device, dtype="float64").swapaxes(2, 3)[:, :, ::2]
        for x in (q, k, v, grad)
    )
    out, pull = vjp(windowed_attention, *views, size, 5, pad=True, mask_wrapped=True, device=device)
    for a, b in zip([out, *pull.backward(signal)], [expected, *dense.backward(grad)], strict=True):
        assert relative_error(a, b) < EXACT


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 1e-2), ("bfloat16", 5e-2)])
def test_half_precision(rng, dtype, bound):
    module, x = layer((2, 3), (1, 1), "torch", mask_wrapped=True), rng.normal(size=(2, 3, 4, 5))
    out = module(on(module, x))
    expected = [out, module.backward(out), module.position_bias.grad]
    module.to(dtype=dtype).zero_grad()
    out = module(on(module, x))
    for a, b in zip([out, module.backward(out), module.position_bias.grad], expected, strict=True):
        assert a.dtype == getattr(torch, dtype)
        assert relative_error(a, b) < bound
    assert module.propagate_relevance(out).dtype == torch.float32


def test_attention_weights_are_by_window(device, rng):
    module = layer((4,), (2,), device, mask_wrapped=True)
    with pytest.raises(hw.StateError):
        module.last_attention_weights()
    module(on(module, rng.normal(size=(3, 8, 5))))
    weights = hw.to_numpy(module.last_attention_weights())
    assert weights.shape == (3, 6, 2, 4, 4)
    np.testing.assert_allclose(weights.sum(-1), 1)
    assert weights[:, :, 0].all()
    assert not weights[:, :, 1, :2, 2:].any()


@pytest.mark.parametrize(("size", "shift"), [((4,), (1,)), ((2, 3), (1, 2))])
def test_saved_module_loads_as_it_was(device, rng, tmp_path, size, shift):
    module, x = layer(size, shift, mask_wrapped=True), rng.normal(size=(2, *[8] * len(size), 5))
    module.save(tmp_path / "layer.safetensors")
    loaded = hw.load_module(tmp_path / "layer.safetensors", device=device)
    assert (loaded.window_size, loaded.shift) == (module.window_size, module.shift)
    assert relative_error(loaded(on(loaded, x)), module(x)) < EXACT


def test_sequential_hands_on_the_padding_mask(rng):
    first, second = layer((2, 2), (0, 0)), layer((2, 2), (1, 1))
    x, real = rng.normal(size=(2, 3, 4, 5)), rng.random((2, 3, 4)) < 0.7
    expected = second(first(x, padding_mask=real), padding_mask=real)
    assert relative_error(hw.Sequential(first, second)(x, padding_mask=real), expected) == 0


@pytest.mark.parametrize("device", ["reference", "numpy"])
def test_memory_is_linear_in_length(device, rng):
    def peak(length):
        module, x = layer((16,), (5,), device, mask_wrapped=True), rng.normal(size=(1, length, 5))
        tracemalloc.start()
        out = module(x)
        module.backward(out), module.propagate_relevance(out)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(5000) < 12 * peak(500)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((10, 3, 4), r"d_model \(10\) must be divisible by num_heads \(3\)"),
        ((8, 2, 0), "window_size must be a positive integer, got 0"),
        ((8, 2, 2.5), "window_size must be a positive integer"),
        ((8, 2, (2, 2, 2)), "window_size must be an integer or a pair"),
        ((8, 2, 4, 4), r"shift must be less than window_size \(4\), got 4"),
        ((8, 2, 4, -1), "shift must be an integer of at least 0, got -1"),
        ((8, 2, (4, 2), 2), "shift must be less than window_size"),
        ((8, 2, 4, (1, 1)), "shift must be an integer, or a pair if window_size is one"),
    ],
)
def test_bad_sizes_are_refused_by_name(arguments, message):
    with pytest.raises(hw.ConfigError, match=message):
        hw.ShiftedWindowAttention(*arguments)


def test_bad_inputs_are_refused_and_change_nothing():
    module, x = hw.ShiftedWindowAttention(8, 2, (2, 3)), np.ones((1, 4, 3, 8), np.float32)
    out = module(x)
    with pytest.raises(hw.ShapeError, match=r"the grid \(3, 3\) must be a multiple of window_size \(2, 3\).*pad=True"):
        module(x[:, :3])
    with pytest.raises(hw.ShapeError, match=r"\(N, rows, cols, 8\)"):
        module(x[0])
    with pytest.raises(hw.ShapeError, match=r"padding_mask must have shape \(1, 4, 3\)"):
        module(x, padding_mask=np.ones((1, 12), bool))
    assert module.backward(out).shape == x.shape
    with pytest.raises(hw.ShapeError, match="the length 3 must be a multiple of window_size 2"):
        windowed_attention(x, x, x, 2)
    with pytest.raises(hw.ShapeError, match="k must have shape"):
        windowed_attention(x, x[:, :, :2], x[:, :, :2], 1)
    with pytest.raises(hw.ShapeError, match="v must have shape"):
        windowed_attention(x, x, x[:, :, :2], 1)
    with pytest.raises(hw.ConfigError, match="window_size must be a positive integer"):
        windowed_attention(x, x, x, (3, 3))
