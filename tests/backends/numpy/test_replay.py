"""A recorded step is used only where it is the whole truth."""

import numpy as np
import pytest

import headwise as hw
from headwise._internal.passes import Stepper
from headwise.backend import KernelByKernel, ReferenceBackend
from headwise.ops import AddOp, MultiplyOp, Observer, Value
from headwise_models.kit import MLP
from support import perturbed, relative_error

STEPS, WIDTH = 24, 36


class Counting(ReferenceBackend):
    replayed = 0

    def replay(self, step, steps):
        runner = KernelByKernel(self, step)

        def run(*given):
            self.replayed += 1
            return runner(*given)

        return run


def attention(device, **options):
    return perturbed(hw.MultiHeadAttention(WIDTH, 6, num_kv_heads=2, causal=True, seed=0, device=device, **options))


def stepped(layer, *after, observers=(), **options):
    """Each token's output, one step at a time."""
    x = hw.asarray(np.random.default_rng(0).standard_normal((1, STEPS, WIDTH), np.float32), device=layer.backend)
    cache = layer.new_cache()

    def wiring(tape, token):
        y = tape.run("attention", layer, tape.input(token), cache=cache, **options)
        for module in after:
            y = tape.run("after", module, y)
        return y

    run = Stepper(layer.backend, wiring, STEPS, observers)
    found = [hw.to_numpy(run(x[:, :3])), *(hw.to_numpy(run(x[:, i : i + 1])) for i in range(3, STEPS))]
    assert cache.offset == STEPS
    return x, np.concatenate(found, axis=1)


OPTIONS = {
    "plain": lambda device: {},
    "window": lambda device: {"window": 5, "bias": False},
    "window of one": lambda device: {"window": 1},
    "no rope": lambda device: {"use_rope": False, "output_gate": True, "head_dim": 70},
    "part rope": lambda device: {"rope": hw.RoPE(layout="half", rotary_dim=4, device=device)},
    "norms": lambda device: {"use_qk_norm": True, "qk_norm_offset": 1.0},
    "norms across heads": lambda device: {"use_qk_norm": True, "qk_norm_axis": "all"},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("device", ["numpy", "torch", "counting"])
def test_steps_equal_one_pass(device, options):
    backend = Counting() if device == "counting" else hw.get_backend(device)
    layer = attention(backend, **options(backend))
    x, found = stepped(layer)
    assert relative_error(found, layer(x)) < 1e-5
    assert device != "counting" or backend.replayed >= STEPS // 3


@pytest.mark.parametrize("threads", [2, 7, 40])  # they divide the rows, leave some over, or outnumber those of `out`
def test_torch_shares_a_large_weight_among_its_threads(threads, monkeypatch):
    import torch

    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer = attention("torch", head_dim=1000, bias=True)
    x, found = stepped(layer)
    assert relative_error(found, layer(x)) < 1e-5


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("device", ["numpy", "torch"])
def test_so_do_the_modules_around_attention(device, gated, kind):
    layer, mlp = attention(device), perturbed(MLP(WIDTH, 50, kind, gated=gated, bias=True)).to(device)
    norm = perturbed((hw.RMSNorm if gated else hw.LayerNorm)(WIDTH, device=device))
    x, found = stepped(layer, norm, mlp)
    assert relative_error(found, mlp(norm(layer(x)))) < 1e-5


class Undeclared(hw.RMSNorm):
    """A subclass may do anything, such as count its calls."""


class HiddenConstant(hw.Module):
    replayable = True

    def wire(self, tape, x):
        return tape.apply("", AddOp(), x, Value(np.ones(WIDTH, np.float32)))


class OtherOp(hw.Module):
    replayable = True

    def wire(self, tape, x):
        return tape.apply("", MultiplyOp(holds_second=False), x, x)


@pytest.mark.parametrize("make", [lambda device: Undeclared(WIDTH, device=device), HiddenConstant, OtherOp])
def test_what_is_not_accounted_for_is_not_replayed(make):
    backend = Counting()
    layer, module = attention(backend), make(device=backend)
    x, found = stepped(layer, module)
    assert backend.replayed == 0
    assert relative_error(found, module(layer(x))) < 1e-5


LONG = {"rope_type": "longrope", "short_factor": [1, 1, 1], "long_factor": [2, 3, 4], "factor": 4}
DYNAMIC = {"rope_type": "dynamic", "factor": 4}


@pytest.mark.parametrize("options", [{"softcap": 0.5}, {"sinks": True}])
@pytest.mark.parametrize("device", ["numpy", "torch", "counting"])
def test_an_option_of_attention_is_followed_on_the_ordinary_path(device, options):
    backend = Counting() if device == "counting" else hw.get_backend(device)
    layer = attention(backend, **options)
    x, found = stepped(layer)
    assert relative_error(found, layer(x)) < 1e-5
    assert getattr(backend, "replayed", 0) == 0


@pytest.mark.parametrize("name", ["memory", "relative_bias", "dropout"])
def test_nor_are_a_memory_a_relative_bias_or_dropout_replayed(name, rng):
    backend = Counting()
    layer = attention(backend, dropout=0.5 * (name == "dropout"))
    layer.set_training(True)
    shapes = {"memory": (1, 5, WIDTH), "relative_bias": (6, 9)}
    stepped(layer, **{key: Value(rng.standard_normal(shapes[key], np.float32)) for key in shapes.keys() & {name}})
    assert backend.replayed == 0


@pytest.mark.parametrize("scaling", [LONG, DYNAMIC])
def test_a_cache_is_still_refused_once_rope_changes_its_frequencies(scaling):
    rope = hw.RoPE(scaling=scaling | {"original_max_position_embeddings": 12}, device="numpy")
    with pytest.raises(hw.StateError, match="no longer holds at 13"):
        stepped(attention("numpy", rope=rope))


def test_an_observer_sees_every_step():
    class Watching(Observer):
        count = 0

        def forward(self, tape, stage, op, inputs, output):
            self.count += stage.name == "attention.q_proj"
            return output

    backend, observer = Counting(), Watching()
    stepped(attention(backend), observers=[observer])
    assert (backend.replayed, observer.count) == (0, STEPS - 2)


def test_the_last_position_is_still_enforced():
    layer = attention("numpy", rope=hw.RoPE(max_positions=15, device="numpy"))
    with pytest.raises(hw.ShapeError, match="position 15 is past"):
        stepped(layer)
