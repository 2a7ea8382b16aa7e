"""`check_module`: our layers pass, and each kind of slip in a user's layer fails its own check."""

import numpy as np
import pytest

import headwise as hw
from headwise import ops
from headwise_conformance import check_module
from support import perturbed

X = np.random.default_rng(0).normal(size=(2, 6, 8))
REAL = np.array([[True] * 6, [False, True, True, False, True, True]])


def verdicts(report):
    return {result.group: result.status for result in report.results}


class Scaled(hw.Module):
    """A layer with passes of its own."""

    def __init__(self, gradient=1.0, weight_gradient=1.0, relevance=1.0, **place):
        super().__init__(**place)
        self.factors = gradient, weight_gradient, relevance
        self.gain = hw.Parameter(hw.asarray(np.linspace(1, 2, 8), device=self.backend, dtype=self.dtype))

    def forward(self, x):
        self.x = x
        return x * self.gain.data

    def backward(self, grad):
        own = self.factors[1] * (grad * self.x).sum(axis=(0, 1))
        self.gain.grad = own if self.gain.grad is None else self.gain.grad + own
        return self.factors[0] * grad * self.gain.data

    def propagate_relevance(self, relevance, config=None):
        return self.factors[2] * relevance


class CubeOp(ops.Op):
    def forward(self, tape, x):
        self.x = x
        return x**3

    def gradient(self, walk, grad):
        return (3 * self.x**2 * grad,)

    def relevance(self, walk, relevance):
        return (relevance,)


class LeakyCubeOp(CubeOp):
    def relevance(self, walk, relevance):
        return (0.9 * relevance,)


class TwoFacedCubeOp(CubeOp):
    modified_gradient = CubeOp.gradient


class CentreOp(ops.Op):
    """Over the batch, where it should be over the channels."""

    linear = True

    def forward(self, tape, x):
        return x - x.mean(axis=0, keepdims=True) / 2

    def gradient(self, walk, grad):
        return (self.forward(None, grad),)


class Block(hw.Module):
    def __init__(self, op=CubeOp, passes_cache=True):
        super().__init__()
        self.op, self.passes_cache = op, passes_cache
        self.attention = perturbed(hw.MultiHeadAttention(8, 2, causal=True, seed=0))

    def new_cache(self):
        return self.attention.new_cache()

    def wire(self, tape, x, cache=None):
        mixed = tape.run("attention", self.attention, x, cache=cache if self.passes_cache else None)
        return tape.apply("sum", ops.AddOp(), x, tape.apply("own", self.op(), mixed))


@pytest.mark.parametrize(
    ("build", "options", "cache"),
    [
        (lambda **p: hw.MultiHeadAttention(8, 2, causal=True, use_cache=True, **p), {"padding_mask": REAL}, "passed"),
        (lambda **p: hw.MultiHeadAttention(8, 2, use_qk_norm=True, **p), {"mask": np.tri(6) > 0}, "unsupported"),
        (lambda **p: hw.MLA(8, 5, 2, causal=True, rope_dim=4, **p), {}, "passed"),
        (lambda **p: hw.GatedDeltaNet(8, 4, 4, conv_size=3, **p), {}, "passed"),
        (lambda **p: hw.Sequential(hw.LayerNorm(8, **p), hw.Linear(8, 3, **p), hw.Softmax(**p)), {}, "unsupported"),
        (Scaled, {}, "unsupported"),
    ],
)
def test_a_right_layer_passes_and_is_left_as_it_was(device, build, options, cache):
    module = perturbed(build(device=device))
    before = module.state_dict()
    report = check_module(module, X, **options)
    assert verdicts(report) == {"gradient": "passed", "relevance": "passed", "cache": cache, "batch": "passed"}, report
    assert (module.dtype, module.is_training) == ("float32", True)
    assert all(p.grad is None and (hw.to_numpy(p.data) == before[name]).all() for name, p in module.named_parameters())


@pytest.mark.parametrize(
    ("module", "check", "message"),
    [
        (Scaled(gradient=2), "gradient", "gradient of x"),
        (Scaled(weight_gradient=1.001), "gradient", "gradient of gain"),
        (hw.Sequential(hw.Linear(8, 8), Scaled(gradient=2)), "gradient", "gradient of x"),
        (Scaled(relevance=2), "relevance", "100.00% of the relevance is made up"),
        (Block(LeakyCubeOp), "relevance", "is lost, most of it at own"),
        (Block(TwoFacedCubeOp), "relevance", "in gradient form"),
        (Block(passes_cache=False), "cache", "calls that end at tokens 5, 6"),
        (Block(CentreOp), "batch", "for sample 0 in the batch"),
    ],
)
@pytest.mark.parametrize("x", [X, X[:1]], ids=["two samples", "one"])
def test_a_slip_fails_its_own_check(module, check, message, x):
    report = check_module(module, x)
    assert [failure.group for failure in report.failures] == [check]
    assert message in str(report)


def test_each_input_is_checked_and_a_meant_loss_is_only_reported():
    report = check_module(Block(LeakyCubeOp), X, X[:1, :3].tolist(), conserves=False)
    assert report.counts["passed"] == 8
    assert "of the relevance is lost" in report.results[1].message


def test_a_layer_that_raises_fails_with_its_own_error():
    assert "ShapeError" in check_module(hw.Linear(3, 3), X).failures[0].message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((len, X), "must be a headwise Module"),
        ((Scaled(),), "needs an example input"),
        ((Scaled(), X * np.nan), "finite real numbers"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(hw.ConfigError, match=message):
        check_module(*arguments)
