"""What conformance does not reach at the sizes that the shim can run."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import headwise as hw
from headwise._tolerances import tolerance
from headwise.backend import AttentionCall, Visibility
from support import relative_error

F = hw.functional


def pair(rng, dtype, *shapes):
    """The same numbers on `cupy` and, in float64, on the host."""
    arrays = [hw.asarray(rng.normal(size=shape), device="cupy", dtype=dtype) for shape in shapes]
    return arrays, [hw.to_numpy(array).astype(np.float64) for array in arrays]


def three_passes(arrays, signal, device, **options):
    out, pull = F.vjp(F.attention, *arrays, device=device, **options)
    backend = hw.get_backend(device)
    relevance = backend.widen(out) * backend.widen(signal)
    return {"forward": [out], "backward": pull.backward(signal), "relevance": pull.propagate_relevance(relevance)}


def check_attention(rng, device, dtype, shapes, **options):
    (*ours, signal), (*host, host_signal) = pair(rng, dtype, *shapes, (*shapes[0][:3], shapes[2][3]))
    expected = three_passes(host, host_signal, "reference", **options)
    for name, arrays in three_passes(ours, signal, device, **options).items():
        for found, right in zip(arrays, expected[name], strict=True):
            assert np.abs(hw.to_numpy(found) - right).max() <= tolerance(name, dtype) * max(np.abs(right).max(), 1)


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), dtype=st.sampled_from(["float32", "float64", "bfloat16"]), causal=st.booleans())
def test_attention_of_any_shape(machine, data, dtype, causal):
    queries, keys, width, value_width = (data.draw(st.integers(1, most)) for most in (140, 140, 17, 17))
    width, value_width = (size * data.draw(st.sampled_from([1, 8])) for size in (width, value_width))
    window = data.draw(st.none() | (st.integers(1, 150) if causal else st.tuples(*[st.integers(0, 80)] * 2)))
    shapes = (1, 2, queries, width), (1, 1, keys, width), (1, 1, keys, value_width)
    check_attention(np.random.default_rng(0), "cupy:tensor-cores", dtype, shapes, causal=causal, window=window)


@pytest.mark.parametrize(("dtype", "width"), [("bfloat16", 128), ("float16", 64)])
def test_tensor_cores_over_several_blocks_with_unmasked_tiles(machine, rng, dtype, width):
    shapes = (1, 2, 200, width), (1, 1, 270, width), (1, 1, 270, width)
    check_attention(rng, "cupy:tensor-cores", dtype, shapes, causal=True, window=230)
    # Relevance does not fit float16's range, so there it takes the plain kernel.
    expected = {"mma_backward": 6} if dtype == "bfloat16" else {"mma_backward": 3, "attention_backward": 3}
    assert machine.launches == {"mma_forward": 1, "attention_signal": 2, **expected}


def test_options_reach_the_fused_kernels(machine, rng):
    shapes = [(1, 2, 20, 64)] * 3
    (*ours, sinks), (*host, host_sinks) = pair(rng, "bfloat16", *shapes, (2,))
    out, pull = F.vjp(F.attention, *ours, sinks=sinks, window=(3, 2), wrt="sinks", device="cupy:tensor-cores")
    right, truth = F.vjp(F.attention, *host, sinks=host_sinks, window=(3, 2), wrt="sinks", device="reference")
    for found, expected in zip((out, *pull.backward(ours[0])), (right, *truth.backward(host[0])), strict=True):
        assert relative_error(found, expected) < tolerance("backward", "bfloat16")
    check_attention(rng, "cupy:tensor-cores", "bfloat16", shapes, softcap=1.0)
    launches = {"mma_forward": 1, "mma_backward": 3, "attention_forward": 1, "attention_backward": 6}
    assert machine.launches == {"attention_signal": 3, **launches}


def test_tensor_cores_are_opt_in(machine, rng):
    check_attention(rng, "cupy", "bfloat16", [(1, 1, 20, 64)] * 3)
    assert machine.launches == {"attention_forward": 1, "attention_signal": 2, "attention_backward": 6}


@pytest.mark.parametrize("warp", [32, 64])
@pytest.mark.parametrize("dtype", ["float64", "bfloat16"])
def test_latent_decode_reads_values_out_of_the_keys(machine, rng, dtype, warp):
    machine.warp = warp
    (q, k), (host_q, host_k) = pair(rng, dtype, (2, 10, 1, 576), (2, 1, 530, 576))
    found = F.attention(q, k, k[..., :512], causal=True)
    expected = F.attention(host_q, host_k, host_k[..., :512], causal=True, device="reference")
    assert relative_error(found, expected) < tolerance("forward", dtype)
    assert machine.launches == {"attention_decode": 1, "attention_merge": 1}


def test_decode_with_splits_that_are_wholly_hidden(machine, rng):
    arrays, host = pair(rng, "float64", (2, 6, 3, 8), (2, 2, 900, 8), (2, 2, 900, 5))
    mask = np.ones((2, 1, 3, 900), bool)
    mask[0, ..., :600] = mask[1, :, 1] = False
    options = {"causal": True, "window": 700, "mask": mask}
    assert relative_error(F.attention(*arrays, **options), F.attention(*host, device="reference", **options)) < 1e-12


@pytest.mark.parametrize("warp", [32, 64])
@pytest.mark.parametrize(
    ("dtype", "key_width", "length"), [("float32", 140, 70), ("float64", 37, 70), ("float64", 37, 1)]
)
def test_delta_rule_wider_than_a_slab(machine, rng, dtype, key_width, length, warp):
    machine.warp = warp
    q, k = rng.normal(size=(2, 1, 2, length, key_width)) / key_width**0.5
    v, signal = rng.normal(size=(2, 1, 2, length, 35))
    gates, state = rng.uniform(size=(2, 1, 2, length)), rng.normal(size=(1, 2, key_width, 35))

    def run(device, dtype):
        *arrays, first, grad = (
            hw.asarray(a, device=device, dtype=dtype) for a in (q, k, v, -gates[0], gates[1], state, signal)
        )
        outputs, pull = F.vjp(F.gated_delta_rule, *arrays, initial_state=first, wrt=("initial_state",), device=device)
        return *outputs, *pull.backward((grad, first))

    for found, expected in zip(run("cupy", dtype), run("reference", "float64"), strict=True):
        assert relative_error(found, expected) < tolerance("backward", dtype)
    assert set(machine.launches) == {"delta_step" if length == 1 else "delta_scan"}


@pytest.mark.parametrize("warp", [32, 64])
@pytest.mark.parametrize("width", [500, 1000, 4100])
def test_norms_that_span_several_warps(machine, rng, width, warp):
    machine.warp = warp
    arrays, host = pair(rng, "float64", (5, width), (width,), (width,), (5, width))

    def run(backend, x, weight, bias, grad):
        y, inverse_std = backend.norm(x, weight, bias, 1e-6, True)
        return y, backend.norm_backward(grad, x, weight, inverse_std, True)

    for found, expected in zip(
        run(hw.get_backend("cupy"), *arrays), run(hw.get_backend("reference"), *host), strict=True
    ):
        assert relative_error(found, expected) < 1e-12


def test_more_than_four_axes(machine, rng):
    arrays, host = pair(rng, "float64", (2, 3, 2, 2, 5, 7), (7,), (2, 1, 1, 1, 5, 2))

    def run(backend, x, weight, table):
        x = x.transpose(0, 1, 3, 2, 4, 5)
        return *backend.norm(x, weight, None, 1e-6, False), backend.rope(x, table, -table, False), backend.erf(x)

    for found, expected in zip(
        run(hw.get_backend("cupy"), *arrays), run(hw.get_backend("reference"), *host), strict=True
    ):
        assert relative_error(found, expected) < 1e-12


def test_a_grid_that_takes_several_launches(machine, rng):
    hw.get_backend("cupy")._most_blocks = 3
    check_attention(rng, "cupy", "float32", [(2, 4, 9, 8)] * 3)
    assert machine.launches["attention_forward"] == 3


@pytest.mark.parametrize(("device", "keep"), [("cupy", True), ("cupy", False), ("cupy:tensor-cores", True)])
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_past_32_bits(machine, rng, tmp_path, device, keep, axis):
    backend, shape = hw.get_backend(device), (2, 2, 2, 8)
    (near,), _ = pair(rng, "float16", shape)
    strides = [2**33 + 4096 if each == axis else step for each, step in enumerate(near.strides)]
    sparse = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=2**33 + 8192)  # only two pages are ever touched
    far = type(near)(np.ndarray(shape, np.float16, sparse, strides=strides), near.device)
    far[...] = near

    def run(x):
        call = AttentionCall(x, x, x, 0.3, Visibility(causal=True))
        out, saved = backend.attention(call, keep)
        signals = backend.attention_backward(x, call, out, saved, False)[:3] if keep else ()
        others = backend.norm(x, near[0, 0, 0], None, 1e-6, True)[0], backend.gated_activation(x, x, "silu")
        return [hw.to_numpy(a) for a in (out, *signals, *others, backend.rope(x, x[..., :4], x[..., 4:], True))]

    np.testing.assert_array_equal(run(far), run(near))
