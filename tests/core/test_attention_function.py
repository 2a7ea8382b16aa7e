"""`functional.attention`, on the small inputs that have exposed faults in other implementations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from support import DEVICES, relative_error


def run(device, q, k, v, grad=None, **options):
    """The output, then the gradients and relevances of q, k and v."""
    q, k, v = (hw.asarray(a, device=device) for a in (q, k, v))
    options = {name: hw.asarray(a, device=device) if isinstance(a, np.ndarray) else a for name, a in options.items()}
    out, pull = hw.functional.vjp(hw.functional.attention, q, k, v, device=device, **options)
    signal = hw.asarray(np.ones(out.shape) if grad is None else grad, device=device, dtype=hw.to_numpy(out).dtype.name)
    relevance = pull.propagate_relevance(signal, hw.LRPConfig(epsilon=0.01))
    return [hw.to_numpy(a) for a in (out, *pull.backward(signal), *relevance)]


def uniform(device, query_count, values, **options):
    """With q = k = 0, each output is the mean of the visible values."""
    v = np.float64(values).reshape(1, 1, -1, 1)
    return run(device, np.zeros((1, 1, query_count, 2)), np.zeros((1, 1, len(values), 2)), v, **options)


@given(
    device=st.sampled_from(DEVICES[1:]),
    lengths=st.tuples(*[st.sampled_from([1, 2, 127, 129, 300])] * 2),
    window=st.sampled_from([None, None, 1, 10, 200]),
    flags=st.tuples(*[st.booleans()] * 3),
    value_width=st.sampled_from([1, 4, 7]),
)
def test_tuned_paths_equal_the_dense_formula(device, lengths, window, flags, value_width):
    (lq, lk), (causal, masked, biased), rng = lengths, flags, np.random.default_rng(lengths)
    shapes = [(1, 6, lq, 4), (1, 2, lk, 4), (1, 2, lk, value_width), (1, 6, lq, value_width)]
    arrays = [rng.normal(size=shape) for shape in shapes]
    options = {"causal": causal, "window": window if causal else None}
    options |= {"mask": rng.random((lq, lk)) > 0.5} if masked else {}
    options |= {"bias": rng.normal(size=(6, 1, lk))} if biased else {}
    for found, expected in zip(run(device, *arrays, **options), run("reference", *arrays, **options), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def test_grouped_heads_and_bias_equal_torchs(device, rng):
    q, k, v = (torch.tensor(rng.normal(size=(2, heads, 3, 4)), requires_grad=True) for heads in (6, 2, 2))
    bias = -np.abs(np.subtract.outer(np.arange(3.0), np.arange(3.0)))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, torch.tensor(bias), enable_gqa=True)
    expected = (out, *torch.autograd.grad(out.sum(), (q, k, v)))
    assert all(relative_error(a, b) < 1e-12 for a, b in zip(run(device, q, k, v, bias=bias), expected, strict=False))


@pytest.mark.parametrize(("lq", "lk", "expected"), [(1, 3, [2]), (2, 3, [1.5, 2]), (3, 2, [0, 1, 1.5])])
def test_causal_aligns_the_last_query_with_the_last_key(device, lq, lk, expected):
    np.testing.assert_allclose(uniform(device, lq, range(1, lk + 1), causal=True)[0].ravel(), expected)


def test_a_window_includes_the_query(device):
    np.testing.assert_allclose(uniform(device, 3, [1, 2, 4], causal=True, window=2)[0].ravel(), [1, 1.5, 3])


@pytest.mark.parametrize(("bias", "total"), [(-1e9, 1), (np.finfo(np.float64).min, 1), (-np.inf, 0)])
def test_backward_agrees_with_forward_under_a_huge_bias(device, bias, total):
    results = uniform(device, 1, [1, 1, 1, 1], bias=np.full(4, bias))
    assert (results[0].item(), results[3].sum()) == pytest.approx((total, total))
    assert all(np.isfinite(result).all() for result in results)


def test_a_query_that_sees_no_key_gives_and_passes_nothing(device, rng):
    q, k, v = rng.normal(size=(3, 2, 1, 3, 4))
    results = run(device, q, k, v, mask=np.array([True, False]).reshape(2, 1, 1, 1))
    for result, alone in zip(results, run(device, q[:1], k[:1], v[:1]), strict=True):
        assert relative_error(result[:1], alone) < 1e-12
        assert not result[1].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("length", [1, 4, 40])
def test_a_visible_nan_shows(device, operand, length):
    arrays = np.ones((3, 1, 1, length, 4))
    arrays[operand, 0, 0, -1, 0] = np.nan
    assert np.isnan(run(device, *arrays, causal=True)[0][0, 0, -1, 0])


def test_a_nan_that_no_query_sees_stays_out(device):
    q, k, v = np.ones((3, 1, 1, 3, 2))
    k[0, 0, 2] = v[0, 0, 2] = np.nan
    assert all(np.isfinite(result).all() for result in run(device, q, k, v, mask=np.array([True, True, False])))


@pytest.mark.parametrize("layout", ["step", "transposed", "stride 0"])
def test_strided_arrays(device, layout, rng):
    def view(base):
        if layout == "stride 0":
            return hw.get_backend(device).xp.broadcast_to(base[..., :3, :1], (2, 2, 3, 4))
        return base[..., :3, ::2] if layout == "step" else base[..., :3].mT

    views = [view(hw.asarray(rng.normal(size=(2, 2, 4, 8)), device=device)) for _ in range(4)]
    packed = [np.ascontiguousarray(hw.to_numpy(a)) for a in views]
    for found, expected in zip(run(device, *views), run("reference", *packed), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-9)


def test_bad_calls():
    q, attention = np.ones((1, 3, 5, 2)), hw.functional.attention
    with pytest.raises(hw.ShapeError, match=r"v must have shape \(1, 3, 5, Dv\)"):
        attention(q, q, q[:, :, :3])
    with pytest.raises(hw.ShapeError, match="multiple"):
        attention(q, q[:, :2], q[:, :2])
    with pytest.raises(hw.DeviceError, match="k must be"):
        attention(q, torch.tensor(q), q)
    with pytest.raises(hw.DTypeError, match="mask"):
        attention(q, q, q, mask=np.zeros((5, 5)))
    with pytest.raises(hw.ConfigError, match="wrt"):
        hw.functional.vjp(attention, q, q, q, wrt=("bias",))
    with pytest.raises(hw.ConfigError, match="fn must be"):
        hw.functional.vjp(np.add, q, q)


def test_the_device_is_read_off_the_arrays():
    q = torch.ones(1, 1, 2, 2, requires_grad=True)
    out = hw.functional.attention(q, q, q)
    assert isinstance(out, torch.Tensor)
    assert not out.requires_grad


@pytest.mark.parametrize(
    ("key_count", "options"),
    [
        (2, {"causal": True}),
        (3, {"causal": True, "mask": [False, True, True]}),
        (3, {"mask": [[False], [True], [True]]}),
    ],
)
def test_a_nan_in_a_query_that_sees_no_key_stays_out_of_the_reverse_passes(device, key_count, options, rng):
    q, (k, v) = rng.normal(size=(1, 2, 3, 4)), rng.normal(size=(2, 1, 2, key_count, 4))
    results = []
    for filler in (0.0, np.nan):
        q[:, :, 0] = filler
        out, pull = hw.functional.vjp(
            hw.functional.attention, *(hw.asarray(a, device=device) for a in (q, k, v)), **options
        )
        results.append([hw.to_numpy(a) for a in (out, *pull.backward(out + 1), *pull.propagate_relevance(out))])
    assert all(np.allclose(found, expected, rtol=0, atol=1e-12) for expected, found in zip(*results, strict=True))
