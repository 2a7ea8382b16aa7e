"""`GatedDeltaNet`."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from core.delta import restated
from headwise._tape import Tape
from support import DEVICES, on, perturbed, relative_error

QWEN = {
    "num_heads": 6,
    "num_key_heads": 2,
    "conv_size": 4,
    "decay": "softplus",
    "normalize_queries": True,
    "scale": 0.4,
    "gated_norm": True,
    "norm_eps": 1e-3,
}
OPTIONS = {"plain": {}, "decay last": {"num_heads": 3, "decay_first": False, "bias": True}, "qwen": QWEN}
every_kind = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def build(device="numpy", **options):
    return perturbed(hw.GatedDeltaNet(8, 5, 3, seed=0, device=device, dtype="float64", **options))


def restatement(layer, x, options, rule=None):
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in layer.state_dict().items()}
    chosen = {key: options[key] for key in options.keys() & {"decay_first", "normalize_queries", "scale", "norm_eps"}}
    x = torch.tensor(x, requires_grad=True)
    return x, weights, restated.delta_layer(x, weights, 5, 3, rule, **chosen)


@every_kind
def test_values_and_gradients_equal_autograd(device, rng, options):
    layer, (x, grad) = build(device, **options), rng.normal(size=(2, 2, 35, 8))
    leaf, weights, expected = restatement(layer, x, options)
    expected.backward(torch.tensor(grad))
    assert relative_error(layer(on(layer, x)), expected.detach()) < 1e-12
    assert relative_error(layer.backward(on(layer, grad)), leaf.grad) < 1e-11
    for name, parameter in layer.named_parameters():
        assert relative_error(parameter.grad, weights[name].grad) < 1e-11, name


@every_kind
@pytest.mark.parametrize("rule", ["attnlrp", "cplrp"])
def test_relevance_equals_a_torch_restatement(device, rng, options, rule):
    layer, (x, grad) = build(device, **options), rng.normal(size=(2, 2, 35, 8))
    leaf, _, output = restatement(layer, x, options, rule)
    output.backward(torch.tensor(grad))
    config = hw.LRPConfig(epsilon=1e-14, attention=rule, bias_in_denominator=True)
    found = layer.propagate_relevance(layer(on(layer, x)) * on(layer, grad), config)
    assert relative_error(found, (leaf * leaf.grad).detach()) < 1e-8
    assert all(parameter.grad is None for parameter in layer.parameters())


@given(
    seed=st.integers(0, 1000),
    device=st.sampled_from(DEVICES),
    conv_size=st.sampled_from([None, 1, 2, 4, 7]),
    batch=st.integers(1, 3),
    calls=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    real_share=st.sampled_from([0.3, 0.7, 1.0]),
)
def test_any_split_with_any_padding_equals_the_unpadded_pass(seed, device, conv_size, batch, calls, real_share):
    rng, layer = np.random.default_rng(seed), build(device, **QWEN | {"conv_size": conv_size})
    real = rng.random((batch, sum(calls))) < real_share
    x = on(layer, np.where(real[..., None], rng.normal(size=(*real.shape, 8)), np.nan))
    cache, bounds = layer.new_cache(), pairwise(np.cumsum([0, *calls]))
    parts = [hw.to_numpy(layer(x[:, a:b], padding_mask=real[:, a:b], cache=cache)) for a, b in bounds]
    found = np.concatenate(parts, axis=1)
    assert not found[~real].any()
    for row in np.flatnonzero(real.any(axis=1)):
        alone = layer(on(layer, hw.to_numpy(x)[row, real[row]][None]))
        assert relative_error(found[row, real[row]], alone[0]) < 1e-11


@pytest.mark.parametrize("mask", [[0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1], [1, 1, 1, 0, 0], [0, 0]])
def test_pads_of_a_single_sample_change_neither_state(device, rng, mask):
    layer, real = build(device, **QWEN), np.array([mask], bool)
    x, step, padded, plain = (
        rng.normal(size=(1, len(mask), 8)),
        rng.normal(size=(1, 1, 8)),
        layer.new_cache(),
        layer.new_cache(),
    )
    layer(on(layer, x), padding_mask=real, cache=padded)
    if real.any():
        layer(on(layer, x[:, real[0]]), cache=plain)
    assert relative_error(layer(on(layer, step), cache=padded), layer(on(layer, step), cache=plain)) < 1e-12


def test_document_numbers_are_not_taken_for_a_mask(rng):
    with pytest.raises(hw.DTypeError, match="padding_mask must have dtype bool"):
        build()(rng.normal(size=(1, 4, 8)), padding_mask=[[1, 1, 2, 2]])


def test_decoding_is_one_step_on_a_cache_of_constant_size(rng, monkeypatch):
    layer, steps = build(**QWEN), []
    cache, step = layer.new_cache(), layer.backend.delta_rule_step
    assert cache.nbytes == 0
    layer(rng.normal(size=(1, 300, 8)), cache=cache)
    monkeypatch.setattr(layer.backend, "delta_rule_step", lambda *operands: steps.append(1) or step(*operands))
    layer(rng.normal(size=(1, 1, 8)), cache=cache)
    assert (len(steps), cache.offset, cache.nbytes) == (1, 301, 8 * (6 * 5 * 3 + 3 * (10 + 10 + 18)))


def test_the_cache_does_not_keep_a_long_prompt_alive(rng):
    layer = build(**QWEN)
    cache = layer.new_cache()
    layer(rng.normal(size=(1, 300, 8)), cache=cache)
    assert sum((array if array.base is None else array.base).nbytes for array in cache._live()) == cache.nbytes


def test_a_call_that_fails_leaves_the_cache_alone(rng, monkeypatch):
    layer, x = build(**QWEN), rng.normal(size=(1, 6, 8))
    cache = layer.new_cache()
    layer(x[:, :3], cache=cache)
    with monkeypatch.context() as patch:
        patch.setattr(layer.out_proj, "in_features", 1)
        with pytest.raises(hw.ShapeError):
            layer(x[:, 3:], cache=cache)
    assert relative_error(layer(x[:, 3:], cache=cache), layer(x)[:, 3:]) < 1e-12


@pytest.mark.parametrize(
    "other",
    [
        lambda: build(**QWEN | {"conv_size": 3}),
        lambda: build(**QWEN | {"num_heads": 4}),
        lambda: hw.MultiHeadAttention(8, 2, causal=True, dtype="float64"),
    ],
)
def test_the_cache_of_another_layer_is_refused(rng, other):
    with pytest.raises(hw.ShapeError, match="cache must be made for a layer with"):
        build(**QWEN)(rng.normal(size=(1, 2, 8)), cache=other().new_cache())


@every_kind
def test_last_gives_the_final_outputs(rng, options):
    layer, x, real = build(**options), rng.normal(size=(2, 9, 8)), rng.random((2, 9)) < 0.7
    tape = Tape(layer.backend)
    found = tape.run("", layer, tape.input(x), padding_mask=real, last=3)
    assert relative_error(found.data, layer(x, padding_mask=real)[:, -3:]) < 1e-13


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("decay", ["sigmoid", "softplus"])
def test_saturated_gates_stay_finite(device, rng, decay):
    layer = build(device, **QWEN | {"decay": decay}).to(dtype="float32")
    y = layer(on(layer, 1e4 * rng.normal(size=(2, 70, 8))))
    results = [y, layer.backward(y), layer.propagate_relevance(y), *(p.grad for p in layer.parameters())]
    assert all(np.isfinite(hw.to_numpy(result)).all() for result in results)


@pytest.mark.parametrize("prefix", ["q_conv", "log_rate", "alpha_proj", "v_proj"])
def test_a_frozen_part_leaves_the_input_gradient_alone(rng, prefix):
    layer, x = build(**QWEN), rng.normal(size=(2, 5, 8))
    expected = layer.backward(layer(x))
    layer.zero_grad()
    layer.set_requires_grad(False, prefix)
    assert relative_error(layer.backward(layer(x)), expected) == 0
    assert all((p.grad is None) == name.startswith(prefix) for name, p in layer.named_parameters())


@every_kind
def test_saved_and_loaded_on_another_device(tmp_path, rng, options):
    layer, x = build(**options), rng.normal(size=(2, 5, 8))
    layer.save(tmp_path / "layer.safetensors")
    loaded = hw.load_module(tmp_path / "layer.safetensors", device="torch")
    assert relative_error(loaded(on(loaded, x)), layer(x)) < 1e-12


def test_parameters_and_kind():
    layer = hw.GatedDeltaNet(8, 5, 3, num_heads=2)
    assert {name: p.data.shape for name, p in layer.named_parameters()} == {
        "q_proj.weight": (10, 8),
        "k_proj.weight": (10, 8),
        "v_proj.weight": (6, 8),
        "alpha_proj.weight": (2, 8),
        "beta_proj.weight": (2, 8),
        "out_proj.weight": (8, 6),
    }
    assert layer.op_type is hw.OpType.RECURRENT
    assert [layer.supports_lrp_rule(rule) for rule in ("epsilon", "gamma")] == [True, False]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_filters_start_with_the_xavier_bound_of_one_channel(dtype):
    layer = hw.GatedDeltaNet(8, 64, 64, conv_size=5, seed=0, device="torch", dtype=dtype)
    assert 0.95 < np.abs(layer.state_dict()["v_conv.weight"]).max() <= 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key_dim": 0}, "key_dim must be a positive integer"),
        ({"value_dim": 2.0}, "value_dim must be a positive integer"),
        ({"num_heads": 6, "num_key_heads": 4}, r"num_heads \(6\) must be divisible by num_key_heads \(4\)"),
        ({"conv_size": 0}, "conv_size must be a positive integer"),
        ({"conv_activation": "swish"}, "conv_activation must be one of"),
        ({"decay": "exp"}, "decay must be one of"),
        ({"scale": np.inf}, "scale must be a finite number"),
        ({"norm_eps": 0}, "norm_eps must be positive"),
    ],
)
def test_bad_options_are_refused_by_name(options, cause):
    with pytest.raises(hw.ConfigError, match=cause):
        hw.GatedDeltaNet(**{"d_model": 8, "key_dim": 4, "value_dim": 4} | options)
