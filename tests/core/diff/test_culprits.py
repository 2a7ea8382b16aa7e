"""The diff blames the stage that holds a fault, and no other; and it blames nothing where there is none."""

import math
from contextlib import contextmanager
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import headwise as hw
import headwise_conformance
from headwise.backend import ReferenceBackend
from support import perturbed
from wrong_backends import wrong_backends

WRONG = {name: record for name, record in wrong_backends().items() if record.stage}
MULTI_HEAD = ["attention", "grouped", "window", "padded", "masked", "head_masks"]
QUICK = ["attention", "grouped", "padded", "feed_forward", "mla", "delta"]


def layer():
    options = {"num_kv_heads": 2, "causal": True, "use_qk_norm": True, "output_gate": True, "seed": 0}
    return perturbed(hw.MultiHeadAttention(24, 6, device="reference", **options))


def blamed(result):
    return {(stage.pass_name, stage.stage.rpartition(".")[2]) for stage in result.stages if not stage.ok}


def test_there_are_ten_wrong_backends_with_a_known_stage():
    assert len(WRONG) >= 10


@pytest.mark.parametrize("name", WRONG)
def test_the_stage_of_a_wrong_backend_is_named(name):
    result = hw.diff("reference:float64", (WRONG[name].backend(), "float64"), cases=MULTI_HEAD)
    assert result.culprit is not None, result
    assert result.culprit.stage.endswith(WRONG[name].stage), result


class SlowRope(ReferenceBackend):
    def rope(self, x, cos, sin, interleaved):
        return super().rope(x, cos, sin * 0.999, interleaved)

    def rope_backward(self, grad, cos, sin, interleaved):
        return super().rope(grad, cos, -sin, interleaved)


class UnmaskedAfterThePrompt(ReferenceBackend):
    def attention(self, call, keep):
        seen = replace(call.visibility, causal=call.visibility.causal and call.q.shape[2] == call.k.shape[2])
        return super().attention(replace(call, visibility=seen), keep)


class ValueGradientDoubled(ReferenceBackend):
    def attention_backward(self, *arguments):
        signals = super().attention_backward(*arguments)
        return signals._replace(v=2 * signals.v)


class ValueRelevanceDoubled(ReferenceBackend):
    def attention_relevance(self, *arguments):
        signals = super().attention_relevance(*arguments)
        return signals._replace(v=2 * signals.v)


class NormWeightGradientShifted(ReferenceBackend):
    def norm_weight_backward(self, *arguments):
        return np.roll(super().norm_weight_backward(*arguments), 1)


@pytest.mark.parametrize("wrong_side", [0, 1])
@pytest.mark.parametrize(
    ("backend", "expected", "part"),
    [
        (SlowRope, set(product(("forward", "inference", "decode"), ("rope_q", "rope_k"))), "output"),
        (UnmaskedAfterThePrompt, {("decode", "context")}, "tokens 6-10: output"),
        (ValueGradientDoubled, {("backward", "context"), ("relevance_gradient", "context")}, "v"),
        (ValueRelevanceDoubled, {("relevance", "context")}, "v"),
        (NormWeightGradientShifted, {("backward", "q_norm"), ("backward", "k_norm")}, "weight.grad"),
    ],
)
def test_only_the_stages_with_the_fault_are_blamed(backend, expected, part, wrong_side, rng):
    sides = ["numpy"]
    sides.insert(wrong_side, backend())
    result = hw.diff(*sides, hw.Sequential(layer(), layer()), rng.normal(size=(2, 13, 24)))
    assert blamed(result) == expected
    assert not result.ok
    assert part in (None, result.culprit.part)


def test_a_fault_spreads_in_the_propagated_error_alone(rng):
    module, x = layer(), rng.normal(size=(2, 9, 24)).astype(np.float32)
    result = hw.diff("reference", SlowRope(), module, x)
    last = next(stage for stage in result.stages if stage.stage == "(output)")
    right, wrong = module(x), layer().to(SlowRope())(x)
    assert last.isolated == 0
    assert last.propagated == pytest.approx(np.abs(right - wrong).max() / np.abs([right, wrong]).max(), rel=1e-5)
    assert last.propagated > last.tolerance


def test_a_fault_in_one_layer_of_many_is_found(rng):
    class WrongWindow(ReferenceBackend):
        def attention(self, call, keep):
            window = call.visibility.window and call.visibility.window + 1
            return super().attention(replace(call, visibility=replace(call.visibility, window=window)), keep)

    layers = [hw.MultiHeadAttention(8, 2, causal=True, window=3 if n == 2 else None, seed=n) for n in range(4)]
    result = hw.diff("numpy", WrongWindow(), hw.Sequential(*layers), rng.normal(size=(1, 7, 8)))
    assert {stage.stage for stage in result.stages if not stage.ok} == {"2.context"}
    assert "part at 2.context (output), in the forward pass" in str(result)


def test_one_wrong_element_of_a_large_weight_gradient_is_found(rng):
    class OneOff(ReferenceBackend):
        def linear_weight_backward(self, grad, x):
            gradient = super().linear_weight_backward(grad, x)
            gradient[-1, -1] += 0.01 * np.abs(gradient).max()
            return gradient

    result = hw.diff("reference", OneOff(), hw.Linear(300, 400, seed=0), rng.normal(size=(5, 300)))
    assert (result.culprit.pass_name, result.culprit.part) == ("backward", "weight.grad")


def test_a_fault_in_the_recurrent_state_shows_in_decoding():
    class ForgetsItsState(ReferenceBackend):
        def delta_rule(self, call, keep):
            return super().delta_rule(replace(call, state=np.zeros_like(call.state)), keep)

    assert blamed(hw.diff("reference", ForgetsItsState(), cases=["delta"])) == {("decode", "context")}


@pytest.mark.parametrize(
    ("name", "case", "pass_name"),
    [
        ("BiasReadAsMask", "shifted_window", "inference"),
        ("DecodeIgnoresPads", "head_masks", "decode"),
        ("MaskReplacesCausal", "head_masks", "forward"),
        ("SplitDecodeDropsItsTail", "long", "decode"),
        ("CpLrpHalvesTheValues", "cplrp", "relevance"),
    ],
)
def test_a_fault_on_a_rare_path_of_attention_is_found(name, case, pass_name):
    culprit = hw.diff("numpy", wrong_backends()[name].backend(), cases=case, passes=pass_name).culprit
    assert (culprit.pass_name, culprit.stage) == (pass_name, "context")


def test_results_far_apart_are_no_agreement_though_no_stage_is_to_blame():
    result = hw.diff("reference", wrong_backends()["OutputBufferReused"].backend(), cases="attention")
    assert (result.ok, result.culprit) == (False, None)
    assert "no stage differs in isolation, yet the sides part from rope_q on" in str(result)


def test_a_fault_is_found_in_16_bits():
    class Unscaled(type(hw.get_backend("torch"))):
        def attention(self, call, keep):
            return super().attention(replace(call, scale=1.0), False)

    result = hw.diff("numpy", (Unscaled(), "bfloat16"), cases=["grouped"])
    assert (result.culprit.pass_name, {stage for _, stage in blamed(result)}) == ("forward", {"context"})


@pytest.mark.parametrize("spoil", [lambda y: y * np.nan, lambda y: y[..., :-1], lambda y: y * np.inf])
def test_nan_and_a_wrong_shape_are_infinite_errors(spoil, rng):
    class Spoilt(ReferenceBackend):
        def norm(self, *arguments):
            y, inverse_std = super().norm(*arguments)
            return spoil(y), inverse_std

    module = hw.Sequential(hw.Linear(4, 4, seed=0), hw.RMSNorm(4), hw.Linear(4, 4, seed=1))
    for sides in (("reference", Spoilt()), (Spoilt(), "reference")):
        culprit = hw.diff(*sides, module, rng.normal(size=(3, 4))).culprit
        assert (culprit.stage, culprit.isolated) == ("1", math.inf)


@pytest.mark.parametrize("wrong_side", [0, 1])
def test_a_side_that_raises_fails_that_pass_and_the_rest_goes_on(wrong_side, rng):
    class Unfinished(ReferenceBackend):
        def attention_relevance(self, *arguments):
            raise NotImplementedError("next week")

    sides = ["reference"]
    sides.insert(wrong_side, Unfinished())
    result = hw.diff(*sides, layer(), rng.normal(size=(1, 5, 24)))
    (failure,) = result.failures
    assert "relevance pass" in failure
    assert "in the stage context: NotImplementedError: next week" in failure
    assert (result.ok, result.culprit) == (False, None)
    assert result.stages[-1].pass_name == "decode"


def test_a_kernel_that_writes_to_its_input_spoils_nothing_of_the_callers(rng):
    class Scribbles(ReferenceBackend):
        def linear(self, x, weight, bias):
            weight *= 2
            return super().linear(x, weight, bias)

    module = layer()
    before = module.state_dict()
    assert hw.diff(Scribbles(), "reference", module, rng.normal(size=(1, 5, 24))).culprit.stage == "q_proj"
    assert all(np.array_equal(before[name], after) for name, after in module.state_dict().items())


@pytest.mark.parametrize(
    ("a", "b", "cases"),
    [
        ("reference", "numpy", QUICK),
        ("numpy", "torch", None),
        ("torch:float64", "numpy:float64", None),
        ("numpy:float64", "numpy", ["grouped", "feed_forward", "delta"]),
    ],
)
def test_sound_backends_agree(a, b, cases):
    result = hw.diff(a, b, cases=cases)
    assert result.ok, result
    assert any(stage.isolated for stage in result.stages)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_cost_each_stage_a_few_roundings_whichever_side_they_are_on(dtype):
    one, other = hw.diff("numpy", f"torch:{dtype}", cases=QUICK), hw.diff(f"torch:{dtype}", "numpy", cases=QUICK)
    assert one.ok, one
    assert one.stages == other.stages
    half_step = {"bfloat16": 2**-8, "float16": 2**-11}[dtype]
    assert half_step / 2 < max(stage.isolated for stage in one.stages if stage.pass_name == "forward") < 3 * half_step


def test_a_fault_that_shows_only_in_a_long_generation_is_located():
    class Hasty(ReferenceBackend):
        name = "hasty"
        factor = 1.0

        @contextmanager
        def decoding(self, steps):
            self.factor = 1.001 if steps > 100 else 1.0
            yield
            self.factor = 1.0

        def linear(self, x, weight, bias):
            return self.factor * super().linear(x, weight, bias)

    culprit = hw.diff("reference", Hasty(), cases=["grouped"]).culprit
    assert (culprit.pass_name, culprit.stage) == ("decode", "q_proj")
    assert not headwise_conformance.run(Hasty(), "sizes/kernel.linear/tokens.1/float32").ok


def test_the_built_in_cases_reach_every_kernel():
    kernels = {name for name in vars(hw.Backend) if not name.startswith("_")}
    kernels -= {"guard", "adopt", "attention_weights", "attention_options", "narrow_dtypes", "takes_narrow", "replay"}
    kernels -= {"fused_linear", "fused_linear_backward"}  # a diff sees each projection as a stage
    kernels |= {"delta_rule", "delta_rule_step", "delta_rule_backward", "write_rows", "erf"}
    used = set()

    class Watched(ReferenceBackend):
        def __getattribute__(self, name):
            used.add(name)
            return super().__getattribute__(name)

    assert hw.diff("numpy", Watched(), cases=[*QUICK, "cplrp"]).ok
    assert kernels <= used


@settings(max_examples=15)
@given(
    length=st.integers(1, 20),
    kv_heads=st.sampled_from([1, 2, 6]),
    window=st.none() | st.integers(1, 5),
    use_rope=st.booleans(),
    padded=st.booleans(),
    size=st.sampled_from([1e-3, 1.0, 3.0]),
)
def test_sound_backends_agree_on_any_layer(length, kv_heads, window, use_rope, padded, size):
    """One key makes the gradients of q and k zero, and no RoPE that of k's bias. What is left of them is rounding."""
    rng = np.random.default_rng(length)
    module = hw.MultiHeadAttention(24, 6, num_kv_heads=kv_heads, causal=True, window=window, use_rope=use_rope, seed=0)
    options = {"padding_mask": rng.random((2, length)) < 0.7} if padded else {}
    result = hw.diff("reference", "torch", perturbed(module), size * rng.normal(size=(2, length, 24)), options=options)
    assert result.ok, result
