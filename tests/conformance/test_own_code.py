"""A report says which of the backend's own code ran."""

import numpy as np
import pytest

import headwise as hw
import headwise_conformance as conformance
from headwise.backend import ReferenceBackend
from support import run_command

SINKS = "sizes/kernel.attention_options/sinks.yes/float32"


class Forgetful(ReferenceBackend):
    def attention(self, call, keep):
        return super().attention(call, keep)


class Declaring(ReferenceBackend):
    attention_options = ReferenceBackend.attention_options

    def attention(self, call, keep):
        return super().attention(call, keep)


def test_a_subclass_that_forgets_its_options_is_told(install):
    forgetful, declaring = (conformance.run(kind(), SINKS) for kind in (Forgetful, Declaring))
    assert (forgetful.ok, forgetful.calls, forgetful.kernels) == (True, {"attention": 0}, {"attention": "Forgetful"})
    assert (declaring.calls, declaring.warnings) == ({"attention": 2}, ())
    install(Forgetful)
    text = run_command("conformance", "trial", "-k", SINKS).stdout
    assert ["attention", "Forgetful", "0"] in [line.split() for line in text.splitlines()]
    assert "Calls with softcap, sinks, two_sided, relative_bias, dropout run on headwise's shared code" in text


def test_counting_leaves_the_backend_as_it_was_and_counts_patches_and_static_methods():
    class Static(ReferenceBackend):
        linear_backward = staticmethod(np.matmul)

    backend, before = Static(), vars(Static)["linear_backward"]
    backend.linear = patch = ReferenceBackend().linear
    report = conformance.run(backend, "sizes/kernel.linear/plain/float32")
    assert (report.ok, report.calls) == (True, {"linear": 1, "linear_backward": 2})
    assert (vars(Static)["linear_backward"], backend.linear) == (before, patch)


def test_an_error_names_the_backend_s_frame_and_not_the_library_s():
    class Careless(ReferenceBackend):
        def linear(self, x, weight, bias):
            return super().linear(np.moveaxis(x, 0, 9), weight, bias)

    (failure,) = conformance.run(Careless(), "forward/linear/float32").failures
    assert failure.message.startswith("AxisError in linear (test_own_code.py:")


def test_selection_by_kernel():
    chosen = conformance.cases(kernel="norm_backward")
    assert {case.group for case in chosen} >= {"gradient", "sizes", "values", "calls"}
    assert all("kernel." in case.name and "norm" in case.name for case in chosen)
    with pytest.raises(hw.ConfigError, match="a kernel must be"):
        conformance.cases(kernel="softmax")


def test_quick_spends_other_shapes_and_sequences_on_a_backend_s_own_kernels():
    pattern = ["calls/threads/kernel.attention/", "sizes/kernel.attention/width.576/", "errors/device"]
    assert len(conformance.run(Declaring(), pattern, quick=True).results) == 3
    assert len(conformance.run("reference", pattern, quick=True).results) == 1


def test_times_against_a_second_device():
    result = run_command("conformance", "reference", "--kernel", "write_rows", "-j", 0, "--time", "numpy")
    lines = [line.split() for line in result.stdout.splitlines()]
    assert ["row", "pass", "reference,", "ms", "numpy,", "ms", "speed-up"] in lines
    assert sum(line[:1] != [] and line[0].startswith("arrays/") for line in lines) == 1
    timings = conformance.run("numpy", "sizes/kernel.norm/plain/float32", time_against="reference").timings
    assert [timing.pass_name for timing in timings] == ["forward", "backward"]
