"""Multi-head attention against torch, and its padding and cache guarantees."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from support import DEVICES, on, perturbed, relative_error


def causal_layer(device, **options):
    options = {"head_dim": 4, "num_kv_heads": 2, "causal": True, "use_qk_norm": True, **options}
    return perturbed(hw.MultiHeadAttention(8, 6, seed=0, device=device, dtype="float64", **options))


def test_output_and_weights_equal_torchs(device, rng):
    layer = perturbed(hw.MultiHeadAttention(12, 3, use_rope=False, seed=0, device=device, dtype="float64"))
    state, x = (
        {name: torch.tensor(w) for name, w in layer.state_dict().items()},
        torch.tensor(rng.normal(size=(2, 7, 12))),
    )
    peer = torch.nn.MultiheadAttention(12, 3, batch_first=True, dtype=torch.float64)
    fused = {f"in_proj_{kind}": torch.cat([state[f"{p}_proj.{kind}"] for p in "qkv"]) for kind in ("weight", "bias")}
    peer.load_state_dict(fused | {name: w for name, w in state.items() if name.startswith("out")})
    expected, weights = peer(x, x, x, average_attn_weights=False)
    assert relative_error(layer(on(layer, x)), expected) < 1e-12
    assert relative_error(layer.last_attention_weights(), weights) < 1e-12


@given(
    device=st.sampled_from(DEVICES),
    window=st.sampled_from([None, 1, 3]),
    causal=st.booleans(),
    real=st.lists(st.booleans(), min_size=1, max_size=10).filter(any),
)
def test_real_tokens_come_out_as_if_there_were_no_pads(device, window, causal, real):
    layer, real = causal_layer(device, causal=causal, window=window if causal else None), np.array(real)
    x = np.random.default_rng(0).normal(size=(2, len(real), 8))

    def passes(x, **options):
        y = layer(on(layer, x), **options)
        return [hw.to_numpy(a) for a in (y, layer.backward(on(layer, x)), layer.propagate_relevance(on(layer, x)))]

    expected = passes(x[:1, real])
    x[0, ~real] = x[1] = np.nan  # sample 1 is all padding
    found = passes(x, padding_mask=np.stack([real, real & False]))
    for padded, alone in zip(found, expected, strict=True):
        assert relative_error(padded[:1, real], alone) < 1e-7
    assert (found[0][1] == layer.state_dict()["out_proj.bias"]).all()
    assert not any(signal[1].any() or signal[0, ~real].any() for signal in found[1:])


@given(
    device=st.sampled_from(DEVICES),
    window=st.sampled_from([None, 1, 3]),
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=6),
    pad_rate=st.sampled_from([0, 0.4]),
    masked=st.booleans(),
)
def test_any_split_equals_one_pass(device, window, sizes, pad_rate, masked):
    layer, rng, length = causal_layer(device, window=window), np.random.default_rng(sizes), sum(sizes)
    x, real = on(layer, rng.normal(size=(2, length, 8))), rng.random((2, length)) >= pad_rate
    mask = rng.random((length, length)) > 0.3
    expected, cache = layer(x, padding_mask=real, mask=mask if masked else None), layer.new_cache()
    for stop, size in zip(np.cumsum(sizes).tolist(), sizes, strict=True):
        rows = slice(stop - size, stop)
        y = layer(x[:, rows], padding_mask=real[:, rows], mask=mask[rows, :stop] if masked else None, cache=cache)
        assert relative_error(y, expected[:, rows]) < 1e-12
    assert cache.offset == length
    assert cache.nbytes == min(length, window - 1 if window else length) * 2 * 2 * 2 * 4 * 8


def test_copies_and_selected_rows_go_on_independently(device, rng):
    layer = causal_layer(device)
    x, real = rng.normal(size=(2, 6, 8)), np.arange(6) >= np.array([[2], [0]])
    expected, cache = hw.to_numpy(layer(on(layer, x), padding_mask=real)), layer.new_cache()
    layer(on(layer, x[:, :4]), padding_mask=real[:, :4], cache=cache)
    rows = [1, 0, 0]
    twin = cache.copy().select(rows)
    assert relative_error(layer(on(layer, x[rows, 4:]), cache=twin), expected[rows, 4:]) < 1e-12
    assert relative_error(layer(on(layer, x[:, 4:]), cache=cache), expected[:, 4:]) < 1e-12
    assert layer.last_attention_weights().shape == (2, 6, 2, 6)


def test_the_modules_own_cache_and_what_it_refuses(device, rng):
    layer = causal_layer(device, use_cache=True, rope=hw.RoPE(max_positions=5))
    x = on(layer, rng.normal(size=(2, 5, 8)))
    expected = layer(x)
    layer.clear_cache()
    layer(x[:, :3])
    with pytest.raises(hw.ShapeError, match="batch size 2, got 1"):
        layer(x[:1, 3:])
    with pytest.raises(hw.ShapeError, match="max_positions=5"):
        layer(x)
    with pytest.raises(hw.ShapeError, match="cache must be made for"):
        layer(x, cache=causal_layer(device, window=2).new_cache())
    with pytest.raises(hw.ShapeError, match="x must have shape"):
        hw.Sequential(layer, hw.Linear(3, 3, device=device, dtype="float64"))(x[:, 3:])
    assert layer.offset == 3
    assert relative_error(layer(x[:, 3:]), expected[:, 3:]) < 1e-12


@pytest.mark.parametrize("window", [None, 16])
def test_appending_is_amortised(window):
    class Counting(hw.backend.ReferenceBackend):
        rows = 0

        def write_rows(self, buffer, start, rows):
            self.rows += rows.shape[-2]
            return super().write_rows(buffer, start, rows)

    layer = causal_layer(Counting(), use_cache=True, window=window)
    for _ in range(300):
        layer(np.ones((1, 1, 8)))
    assert 2 * 300 <= layer.backend.rows <= 2 * 3 * 300


@pytest.mark.parametrize(("axis", "expected"), [("head", [1, 1]), ("all", [0.4472, 1.3416])])
def test_qk_norm_axis_and_offset(axis, expected):
    """A weight stored as 0 with offset 1 scales by 1, so the scores are those of the plainly normalised q and k."""
    options = {"use_rope": False, "use_qk_norm": True, "qk_norm_axis": axis, "qk_norm_offset": 1.0, "scale": 0.5}
    layer = hw.MultiHeadAttention(4, 2, **options)
    assert not layer.q_norm.weight.data.any()
    layer.load_state_dict(layer.state_dict() | {"q_proj.weight": np.eye(4), "k_proj.weight": np.eye(4)})
    layer(np.float32([[[1, 1, 3, 3], [0, 0, 0, 0]]]))
    weights = layer.last_attention_weights()[0, :, 0]
    np.testing.assert_allclose(np.sqrt(np.log(weights[:, 0] / weights[:, 1])), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"d_model": 0}, "d_model must be a positive integer"),
        ({"num_heads": 2.0}, "num_heads must be a positive integer"),
        ({"num_heads": 5}, r"d_model \(12\) must be divisible by num_heads \(5\)"),
        ({"num_heads": 4}, "RoPE.*odd"),
        ({"num_heads": 6, "num_kv_heads": 4}, "num_kv_heads"),
        ({"window": 2}, "causal"),
        ({"window": 0, "causal": True}, "window"),
        ({"use_cache": True}, "causal"),
        ({"rope": hw.RoPE(rotary_dim=8)}, "rotary_dim"),
        ({"rope": hw.RoPE(), "use_rope": False}, "use_rope"),
        ({"init": "he"}, "init"),
        ({"seed": -1}, "seed"),
        ({"dtype": "float16"}, "dtype"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(hw.ConfigError, match=message):
        hw.MultiHeadAttention(**{"d_model": 12, "num_heads": 2, **options})


def test_packed_documents_come_out_as_they_would_alone(device, rng):
    layer = perturbed(hw.MultiHeadAttention(8, 2, causal=True, window=3, seed=0, device=device, dtype="float64"))
    x, document = on(layer, rng.normal(size=(1, 9, 8))), np.repeat([0, 1], [4, 5])
    y = layer(x, mask=document[:, None] == document)
    assert max(relative_error(y[:, part], layer(x[:, part])) for part in (slice(4), slice(4, 9))) < 1e-12
