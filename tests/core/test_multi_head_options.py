"""Cross-attention, and the options of attention, in the layer: with pads, caches, training and storage."""

import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise.ops import Initializer, Keep, Observer, Pass, Tape
from support import central_differences, on, perturbed, relative_error

PLACE = {"device": "reference", "dtype": "float64"}


def layer(**options):
    return perturbed(hw.MultiHeadAttention(12, 6, num_kv_heads=2, head_dim=4, seed=0, **(PLACE | options)))


class WithDistances(hw.Module):
    def __init__(self, attention):
        super().__init__(device=attention.backend, dtype=attention.dtype)
        self.attention, self.table = attention, Initializer(self, 0, "xavier").weight(6, 9)

    def wire(self, tape, x, **options):
        return tape.run("attention", self.attention, x, relative_bias=tape.parameter(self.table), **options)


PADS = st.lists(st.lists(st.booleans(), min_size=11, max_size=11), min_size=2, max_size=2).map(np.array)
WINDOWS = st.none() | st.tuples(st.none() | st.integers(0, 4), st.none() | st.integers(0, 4))


@given(real=PADS, window=WINDOWS, causal=st.booleans(), device=st.sampled_from(["reference", "numpy", "torch"]))
def test_pads_are_not_counted_in_windows_or_distances(real, window, causal, device):
    model = WithDistances(layer(window=window, causal=causal, softcap=1.5, sinks=True, device=device))
    x, upstream = np.random.default_rng(0).normal(size=(2, 2, 11, 12))
    y = hw.to_numpy(model(on(model, np.where(real[..., None], x, np.nan)), padding_mask=real))
    d_x = hw.to_numpy(model.backward(on(model, upstream * real[..., None])))
    together = [hw.to_numpy(p.grad) for p in model.parameters()]
    model.zero_grad()
    for row in np.flatnonzero(real.any(axis=1)):
        assert relative_error(y[row, real[row]], model(on(model, x[None, row, real[row]]))[0]) < 1e-12
        assert relative_error(d_x[row, real[row]], model.backward(on(model, upstream[None, row, real[row]]))[0]) < 1e-12
    for found, parameter in zip(together, model.parameters(), strict=True):
        assert np.allclose(found, 0 if parameter.grad is None else hw.to_numpy(parameter.grad), atol=1e-11)


@given(real=PADS, window=WINDOWS, cuts=st.sets(st.integers(1, 10)), device=st.sampled_from(["reference", "numpy"]))
def test_any_split_equals_one_pass(real, window, cuts, device):
    model = WithDistances(layer(window=window, causal=True, softcap=1.5, sinks=True, device=device))
    x, cache = np.random.default_rng(0).normal(size=(2, 11, 12)), model.attention.new_cache()
    spans = pairwise([0, *sorted(cuts), 11])
    pieces = [model(x[:, a:b], padding_mask=real[:, a:b], cache=cache) for a, b in spans]
    assert relative_error(np.concatenate(pieces, axis=1), model(x, padding_mask=real)) < 1e-12


@pytest.fixture
def crossing(rng):
    real = np.array([[True] * 7, [False, True, True, False, True, False, False]])
    return rng.normal(size=(2, 5, 12)), np.where(real[..., None], rng.normal(size=(2, 7, 10)), np.nan), real


def test_cross_attention_is_torchs(device, crossing, rng):
    x, memory, real = crossing
    ours = perturbed(hw.MultiHeadAttention(12, 3, memory_dim=10, causal=True, seed=0, device=device, dtype="float64"))
    state, theirs = ours.state_dict(), torch.nn.MultiheadAttention(12, 3, kdim=10, vdim=10, batch_first=True).double()
    weights = {f"{c}_proj_weight": state[f"{c}_proj.weight"] for c in "qkv"}
    weights |= {name: w for name, w in state.items() if name.startswith("out")}
    weights["in_proj_bias"] = np.concatenate([state[f"{c}_proj.bias"] for c in "qkv"])
    theirs.load_state_dict({name: torch.from_numpy(w) for name, w in weights.items()})
    leaves, upstream = (
        [torch.tensor(np.nan_to_num(a), requires_grad=True) for a in (x, memory)],
        rng.normal(size=x.shape),
    )
    expected, maps = theirs(*leaves, leaves[1], key_padding_mask=torch.from_numpy(~real), average_attn_weights=False)
    expected.backward(torch.from_numpy(upstream))

    assert relative_error(ours(on(ours, x), memory=on(ours, memory), memory_padding_mask=real), expected) < 1e-12
    assert relative_error(ours.last_attention_weights(), maps) < 1e-12
    for found, leaf in zip(ours.backward(on(ours, upstream)), leaves, strict=True):
        assert relative_error(found, leaf.grad) < 1e-12
    assert relative_error(ours.k_proj.weight.grad, theirs.k_proj_weight.grad) < 1e-12


def test_attending_to_x_as_memory_splits_its_relevance(rng):
    module, x = layer(use_rope=False, use_qk_norm=True), rng.normal(size=(2, 5, 12))
    whole = module.propagate_relevance(y := module(x))
    module(x, memory=x)
    assert relative_error(sum(module.propagate_relevance(y)), whole) < 1e-12
    assert not module.propagate_relevance(y, hw.LRPConfig(attention="cplrp"))[0].any()


def test_a_cache_projects_the_memory_once(device, crossing, monkeypatch):
    module = layer(memory_dim=10, use_qk_norm=True, device=device)
    (x, memory), real, cache = (on(module, a) for a in crossing[:2]), crossing[2], module.new_cache()
    asking = np.array([[True] * 5, [False, True, True, False, True]])
    options = {"memory": memory, "memory_padding_mask": real}
    expected = hw.to_numpy(module(x, padding_mask=asking, **options))
    assert relative_error(expected[1, 0], module.out_proj.bias.data) == 0
    first = module(x[:, :2], padding_mask=asking[:, :2], cache=cache, **options)
    monkeypatch.setattr(module.k_proj, "wire", None)
    second = module(x[:, 2:3], cache=cache, **options)
    assert (cache.offset, cache.nbytes) == (3, 2 * 2 * 2 * 7 * 4 * 8)
    picked = cache.copy().select([1, 1, 0])
    third = module(x[:, 3:], padding_mask=asking[:, 3:], cache=cache)
    assert relative_error(np.concatenate([*map(hw.to_numpy, (first, second, third))], axis=1), expected) < 1e-12
    again = module(x[[1, 1, 0], 4:], memory=memory[[1, 1, 0]], memory_padding_mask=real[[1, 1, 0]], cache=picked)
    assert relative_error(again, expected[[1, 1, 0], 4:]) < 1e-12
    for other in ({"memory": memory + 1}, {"memory": memory[:, :6]}, {"memory_padding_mask": real | True}):
        with pytest.raises(hw.StateError, match="not the one that the cache has projected"):
            module(x, cache=cache, **other)
    assert cache.offset == 5


def test_what_does_not_go_with_a_memory_is_refused(crossing):
    x, memory, real = crossing
    decoder, own = layer(causal=True, use_cache=True), layer(memory_dim=12, use_cache=True)
    decoder(x)
    for call, message in [
        (lambda: layer(memory_dim=10)(x), "memory is missing: with memory_dim=10"),
        (lambda: own(x), "memory is missing: without causal"),
        (lambda: layer()(x, memory=memory), r"memory must have shape \(2, S, 12\)"),
        (lambda: layer()(x, memory=x.astype(np.float32)), "memory must have dtype float64"),
        (lambda: layer()(x, memory=x, memory_padding_mask=real), "memory_padding_mask must have shape"),
        (lambda: layer()(x, memory_padding_mask=real), "needs a memory"),
        (lambda: layer(window=(1, 1))(x, memory=x), "window=.* cannot apply to a memory"),
        (lambda: WithDistances(layer())(x, memory=x), "relative_bias cannot apply"),
        (lambda: decoder(x, memory=x), "holds earlier tokens"),
    ]:
        with pytest.raises(hw.HeadwiseError, match=message):
            call()
    assert (decoder.offset, own.offset) == (5, 0)


def test_keys_and_values_have_the_memorys_source(rng):
    sources = {}

    class Sources(Observer):
        def forward(self, tape, stage, op, inputs, output):
            sources[stage.name] = stage.source
            return output

    module = layer()
    tape = Tape(module.backend, observers=[Sources()])
    x, memory = (tape.input(rng.normal(size=(1, 3, 12)), ("batch", "tokens", "width"), index) for index in (1, 0))
    tape.run("", module, x, memory=memory)
    assert sources == {"q_proj": 1, "k_proj": 0, "v_proj": 0, "context": 1, "out_proj": 1}


def test_dropout_is_for_training_and_is_the_same_everywhere(device, rng):
    x, plain = rng.normal(size=(2, 6, 12)), layer()
    here, there = layer(dropout=0.4, device=device), layer(dropout=0.4)
    runs = [there(x) for _ in range(2)]
    assert not np.allclose(*runs)
    assert all(relative_error(here(on(here, x)), run) < 1e-12 for run in runs)
    assert 0.3 < np.mean(there.last_attention_weights() == 0) < 0.5
    there.set_training(False)
    assert np.array_equal(there(x), plain(x))


def test_the_reverse_passes_use_the_mask_of_their_forward(rng):
    module, (x, upstream) = layer(dropout=0.4, sinks=True), rng.normal(size=(2, 1, 3, 12))

    def loss():
        module.seed_dropout(3)
        return (module(x) * upstream).sum()

    expected = [central_differences(loss, array) for array in (x, module.sinks.data)]
    loss()
    assert relative_error(module.backward(upstream), expected[0]) < 1e-7
    assert relative_error(module.sinks.grad, expected[1]) < 1e-7


def test_a_block_that_is_run_again_drops_the_same_weights(rng):
    x, results = rng.normal(size=(1, 5, 12)), []
    for recompute in ((), (0, 1)):
        module = layer(dropout=0.5)
        tape = Tape(module.backend, Keep.MODIFIED_GRADIENT, recompute=recompute)
        source = tape.input(x)
        y = tape.block("1", 1, module, tape.block("0", 0, module, source), memory=source)
        results += [tape.reverse(Pass.MODIFIED_GRADIENT, [(y, x)], [source]).signals[0] for _ in range(2)]
    assert all(relative_error(result, results[0]) < 1e-12 for result in results)


def test_every_option_is_saved_and_copied(tmp_path, rng):
    scaling = {"rope_type": "longrope", "short_factor": [1, 2], "long_factor": [3, 4], "factor": 4}
    rope = hw.RoPE(scaling=scaling | {"original_max_position_embeddings": 4}, **PLACE)
    module = layer(window=[2, None], softcap=2, sinks=True, dropout=0.2, memory_dim=12, rope=rope)
    module.save(tmp_path / "layer.safetensors")
    x, twins = rng.normal(size=(1, 6, 12)), (hw.load_module(tmp_path / "layer.safetensors"), copy.deepcopy(module))
    for each in (module, *twins):
        each.seed_dropout(1)
    expected = module(x)
    assert all(relative_error(twin(x), expected) < 1e-12 for twin in twins)
