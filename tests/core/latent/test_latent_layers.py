"""MLA and EG-MLA."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from core.latent import restated
from support import DEVICES, central_differences, on, perturbed, relative_error

WHOLE = {"rope_dim": 4, "head_dim": 5, "value_dim": 3, "d_query_latent": 7, "latent_norm": True, "out_proj": True}
KINDS = {
    "plain": (hw.MLA, (12, 5, 3), {}),
    "whole": (hw.MLA, (12, 6, 3), {**WHOLE, "bias": True}),
    "groups": (hw.EGMLA, (12, 5, 3, 2), {}),
    "whole groups": (hw.EGMLA, (12, 6, 2, 3), WHOLE),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def make(kind, device="reference", **options):
    cls, sizes, fixed = KINDS[kind]
    return perturbed(cls(*sizes, **{"causal": True, "dtype": "float64", "seed": 0, **fixed, **options}, device=device))


def restate(module, rules, x):
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in module.state_dict().items()}
    x = torch.tensor(x, requires_grad=True)
    return weights, x, restated.latent_layer(rules, weights, x, module.num_heads, module.causal)


def in_calls(module, x, cuts, real=None, mask=None):
    cache, outputs = module.new_cache(), []
    for start, stop in zip([0, *cuts], [*cuts, x.shape[1]], strict=True):
        padding_mask = None if real is None else real[:, start:stop]
        visible = None if mask is None else mask[..., start:stop, :stop]
        outputs.append(module(on(module, x[:, start:stop]), padding_mask=padding_mask, mask=visible, cache=cache))
    return np.concatenate([hw.to_numpy(y) for y in outputs], axis=1)


def test_parameters_have_their_promised_names_and_shapes():
    def shapes(module):
        return {name: p.data.shape for name, p in module.named_parameters()}

    first = {"q_proj.weight": (12, 12), "kv_down_proj.weight": (5, 12)}
    assert shapes(make("plain")) == first | {"k_up_proj.weight": (12, 5), "v_up_proj.weight": (12, 5)}
    assert shapes(make("groups")) == first | {f"{x}_up_proj.{g}.weight": (4, 5) for x in "kv" for g in range(3)}
    assert make("groups").op_type is hw.OpType.ATTENTION


@every_kind
@pytest.mark.parametrize("causal", [False, True])
def test_output_and_gradients_equal_autograd(kind, causal, device, rng):
    module, (x, grad) = make(kind, device, causal=causal), rng.normal(size=(2, 2, 7, 12))
    weights, leaf, expected = restate(module, restated.Gradient(), x)
    expected.backward(torch.tensor(grad))
    assert relative_error(module(on(module, x)), expected) < 1e-12
    assert relative_error(module.backward(on(module, grad)), leaf.grad) < 1e-12
    for name, parameter in module.named_parameters():
        assert relative_error(parameter.grad, weights[name].grad) < 1e-11, name


def test_padded_gradients_equal_finite_differences(rng):
    module, (x, grad) = make("whole groups"), rng.normal(size=(2, 2, 4, 12))
    real = np.array([[0, 1, 1, 1], [1, 0, 1, 0]], bool)
    module(x, padding_mask=real)
    d_x, weight = module.backward(grad), module.k_up_proj[1].weight
    for found, array in [(d_x, x), (weight.grad, weight.data)]:
        expected = central_differences(lambda: np.sum(module(x, padding_mask=real) * grad), array)
        assert relative_error(found, expected) < 1e-7


@every_kind
@pytest.mark.parametrize("epsilon", [1e-6, 1.0])
def test_relevance_equals_the_restated_rules(kind, epsilon, device, rng):
    module, (x, direction) = make(kind, device), rng.normal(size=(2, 2, 7, 12))
    seed = module(on(module, x)) * on(module, direction)
    for attention in ("attnlrp", "cplrp", "attnlrp"):
        rules = restated.Exact(attention, epsilon)
        _, leaf, y = restate(module, rules, x)
        config = hw.LRPConfig(epsilon=epsilon, attention=attention, bias_in_denominator=True)
        expected = rules.pull(leaf, y, torch.tensor(direction))
        assert relative_error(module.propagate_relevance(seed, config), expected) < 1e-9
    assert all(parameter.grad is None for parameter in module.parameters())


@every_kind
def test_cplrp_conserves_without_biases(kind, rng):
    module = make(kind, bias=False)
    y = module(rng.normal(size=(2, 7, 12)))
    found = module.propagate_relevance(y, hw.LRPConfig(attention="cplrp", epsilon=1e-12))
    assert found.sum() == pytest.approx(y.sum(), rel=1e-8)


def test_zeros_give_finite_relevance(device):
    module = make("plain", device)
    y = module(on(module, np.zeros((1, 3, 12))))
    assert not hw.to_numpy(module.propagate_relevance(y + 1)).any()


def test_groups_are_one_layer_held_in_pieces(rng):
    grouped, whole, x = make("groups"), hw.MLA(12, 5, 6, causal=True, dtype="float64"), rng.normal(size=(2, 7, 12))
    state = grouped.state_dict()
    for name in ("k_up_proj", "v_up_proj"):
        state[f"{name}.weight"] = np.concatenate([state.pop(f"{name}.{group}.weight") for group in range(3)])
    whole.load_state_dict(state)
    assert relative_error(grouped(x), whole(x)) < 1e-13


@given(st.sampled_from(list(KINDS)), st.sampled_from(DEVICES), st.sets(st.integers(1, 8)), st.integers(0, 999))
def test_any_split_equals_one_pass_with_pads_and_masks(kind, device, cuts, seed):
    module, rng = make(kind, device), np.random.default_rng(seed)
    x = rng.normal(size=(2, 9, 12))
    real = rng.random((2, 9)) < 0.7 if seed % 2 else None
    mask = [None, rng.random((9, 9)) < 0.7, rng.random((2, module.num_heads, 9, 9)) < 0.7][seed % 3]
    expected, weights = module(on(module, x), padding_mask=real, mask=mask), module.last_attention_weights()
    assert relative_error(in_calls(module, x, sorted(cuts), real, mask), expected) < 1e-12
    assert relative_error(module.last_attention_weights(), weights[:, :, max(cuts, default=0) :]) < 1e-12


@pytest.mark.parametrize("length", [127, 129, 260])
def test_long_continuations_cross_tiles(length, device, rng):
    module, x = make("whole", device), rng.normal(size=(1, length + 4, 12))
    assert relative_error(in_calls(module, x, [3, length + 3]), restate(module, restated.Gradient(), x)[2]) < 1e-12


@every_kind
def test_real_tokens_come_out_as_if_unpadded_whatever_the_pads_hold(kind, device, rng):
    module, x = make(kind, device), rng.normal(size=(4, 6, 12))
    real = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1], [1, 1, 1, 0, 0, 1], [0] * 6], bool)
    x[~real] = np.nan
    stepped = in_calls(module, x, [4, 5], real)
    y = module(on(module, x), padding_mask=real)
    signals = [hw.to_numpy(reverse(y)) for reverse in (module.backward, module.propagate_relevance)]
    assert all(np.isfinite(hw.to_numpy(parameter.grad)).all() for parameter in module.parameters())
    assert not any(signal[~real].any() for signal in signals)
    assert (hw.to_numpy(y)[~real] == module.state_dict().get("out_proj.bias", 0)).all()
    for row, kept in enumerate(real[:3]):
        alone = module(on(module, x[row, kept][None]))
        expected = [alone, alone, module.backward(alone), module.propagate_relevance(alone)]
        for found, own in zip([stepped, hw.to_numpy(y), *signals], expected, strict=True):
            assert relative_error(found[row, kept], own[0]) < 1e-9


@every_kind
def test_the_cache_holds_only_the_latent_and_the_rotary_key(kind, device, rng):
    module = make(kind, device, dtype="float32")
    cache = module.new_cache()
    for length in (5, 1, 30):
        module(on(module, rng.normal(size=(2, length, 12))), cache=cache)
        assert cache.nbytes == 2 * cache.offset * (module.d_latent + module.rope_dim) * 4


def test_unused_capacity_never_reaches_the_output(device, rng):
    module, x = make("whole", device), rng.normal(size=(1, 3, 12))
    cache = module.new_cache()
    module(on(module, x[:, :2]), cache=cache)
    cache._arrays[0][:, :, 2:] = math.nan
    assert relative_error(module(on(module, x[:, 2:]), cache=cache), module(on(module, x))[:, 2:]) < 1e-12


def test_a_step_copies_neither_the_cache_nor_a_weight(rng):
    module = hw.EGMLA(512, 256, 2, 2, causal=True, rope_dim=8, use_cache=True, device="numpy")
    x = on(module, rng.normal(size=(2, 513, 512)))
    with hw.inference():
        module(x[:, :512])
        tracemalloc.start()
        module(x[:, 512:])
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < module.k_up_proj[0].weight.data.nbytes < module._own_cache.nbytes


def test_decoding_reads_the_weights_as_they_are_now(rng):
    module, x = make("whole"), rng.normal(size=(1, 4, 12))
    in_calls(module, x, [3])
    module.k_up_proj.weight.data *= 2
    module.v_up_proj.weight.data = module.v_up_proj.weight.data + 1
    assert relative_error(in_calls(module, x, [3]), module(x)) < 1e-12


def test_a_swapped_up_projection_still_decodes_but_names_its_missing_rule(rng):
    class Squashed(hw.Linear):
        def forward(self, x):
            return np.tanh(x @ self.weight.data.T)

    module, x = make("plain"), rng.normal(size=(1, 4, 12))
    module.v_up_proj = Squashed(5, 12, device="reference", dtype="float64")
    stepped, y = in_calls(module, x, [2, 3]), module(x)
    assert relative_error(stepped, y) < 1e-12
    with pytest.raises(hw.UnsupportedRuleError, match=r"Squashed \(at v_up_proj\)"):
        module.propagate_relevance(y)


def test_caches_copy_select_and_clear(device, rng):
    module, x = make("whole", device, use_cache=True), rng.normal(size=(2, 5, 12))
    expected, cache = hw.to_numpy(module(on(module, x))), module.new_cache()
    module(on(module, x[:, :4]), cache=cache)
    rows = [1, 1, 0]
    assert relative_error(module(on(module, x[rows, 4:]), cache=cache.copy().select(rows)), expected[rows, 4:]) < 1e-12
    assert (cache.offset, module.offset) == (4, 5)
    module.clear_cache()
    assert module.offset == 0


def test_a_refused_call_leaves_the_cache_as_it_was(rng):
    module, x = make("whole", rope=hw.RoPE(max_positions=4)), rng.normal(size=(2, 5, 12))
    cache = module.new_cache()
    y = module(x[:, :3], cache=cache)
    with pytest.raises(hw.StateError, match="used a cache"):
        module.backward(y)
    with pytest.raises(hw.ShapeError, match="max_positions"):
        module(x[:, 3:], cache=cache)
    with pytest.raises(hw.ShapeError, match="batch size 2"):
        module(x[:1, 3:4], cache=cache)
    for other in (make("plain"), hw.MultiHeadAttention(12, 3, causal=True, device="reference", dtype="float64")):
        with pytest.raises(hw.ShapeError, match="cache must be made for a layer with"):
            other(x[:, 3:4], cache=cache)
    assert relative_error(module(x[:, 3:4], cache=cache), module(x[:, :4])[:, 3:]) < 1e-12


def test_the_default_scale_has_the_squared_gain_of_yarn():
    yarn = {"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1}

    def scale(scaling, **options):
        rope = hw.RoPE(scaling=scaling)
        return hw.MLA(6, 6, 2, head_dim=4, rope_dim=2, value_dim=3, rope=rope, **options).scale

    assert scale({**yarn, "mscale_all_dim": 0.707}) == pytest.approx(0.6490, abs=5e-5)
    assert scale(yarn) == scale(None) == pytest.approx(6**-0.5)
    assert scale({**yarn, "mscale_all_dim": 0.707}, scale=0.5) == 0.5


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 5e-3), ("bfloat16", 4e-2)])
def test_sixteen_bits_decode(dtype, bound, rng):
    module, x = make("whole groups", "torch", dtype=dtype), rng.normal(size=(2, 6, 12))
    assert relative_error(in_calls(module, x, [3, 4]), make("whole groups")(x)) < bound


@every_kind
def test_a_saved_layer_loads_as_it_was(kind, device, tmp_path, rng):
    rope = {"rope": hw.RoPE(500.0, layout="half")} if "whole" in kind else {}
    module, x = make(kind, **rope), rng.normal(size=(1, 5, 12))
    module.save(tmp_path / "layer.safetensors")
    loaded = hw.load_module(tmp_path / "layer.safetensors", device=device)
    assert type(loaded) is type(module)
    assert relative_error(in_calls(loaded, x, [3]), module(x)) < 1e-12


@pytest.mark.parametrize(
    ("cls", "sizes", "options", "message"),
    [
        (hw.MLA, (12, 5, 5), {}, r"d_model \(12\) must be divisible by num_heads \(5\)"),
        (hw.MLA, (12, 0, 3), {}, "d_latent must be a positive integer"),
        (hw.MLA, (12, 5, 3), {"rope_dim": 3}, "RoPE .* rope_dim is odd"),
        (hw.MLA, (12, 5, 3), {"rope_dim": -2}, "rope_dim must be an integer of at least 0"),
        (hw.MLA, (12, 5, 3), {"rope": hw.RoPE()}, "needs rope_dim above 0"),
        (hw.MLA, (12, 5, 3), {"value_dim": 3}, "unless out_proj=True"),
        (hw.MLA, (12, 5, 3), {"d_query_latent": 0}, "d_query_latent"),
        (hw.MLA, (12, 5, 3), {"use_cache": True}, "needs causal=True"),
        (hw.EGMLA, (12, 5, 5, 1), {}, r"d_model \(12\) must be divisible by num_groups \(5\)"),
        (hw.EGMLA, (12, 5, 3, 3), {}, r"must be divisible by heads_per_group \(3\)"),
        (hw.EGMLA, (12, 5, 0, 3), {}, "num_groups must be a positive integer"),
    ],
)
def test_bad_sizes_are_refused_by_name(cls, sizes, options, message):
    with pytest.raises(hw.ConfigError, match=message):
        cls(*sizes, **options)
