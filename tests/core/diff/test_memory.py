"""A diff holds one stage at a time, and a model's weights once."""

import tracemalloc

import numpy as np
import pytest

import headwise as hw
from headwise.backend import ReferenceBackend


class Skewed(ReferenceBackend):
    name = "skewed"

    def rope(self, x, cos, sin, interleaved):
        return super().rope(x, cos, 0.999 * sin, interleaved)


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_stages_on_disk_give_the_same_diff_and_the_same_trace(monkeypatch, tmp_path):
    def results(name):
        hw.save_trace("reference", tmp_path / name, cases=["grouped"])
        return hw.diff("reference", Skewed(), cases=["grouped"]), hw.diff(tmp_path / name, Skewed()).stages

    in_memory = results("one.safetensors")
    monkeypatch.setattr("headwise._diff.spill._MAX_BYTES_IN_MEMORY", 1000)
    assert results("other.safetensors") == in_memory
    assert not in_memory[0].ok


def test_memory_does_not_grow_with_the_recorded_passes(monkeypatch):
    monkeypatch.setattr("headwise._diff.spill._MAX_BYTES_IN_MEMORY", 0)
    stack = hw.Sequential(*(hw.Linear(64, 64, seed=n, device="reference") for n in range(40)))
    x = np.random.default_rng(0).normal(size=(1, 512, 64))
    one_pass = 40 * x.size * 4
    assert peak_of(lambda: hw.diff("reference", "reference", stack, x)) < 1.6 * one_pass


def test_a_large_weight_is_neither_copied_nor_left_open_to_a_kernel():
    class Scaling(ReferenceBackend):
        def linear(self, x, weight, bias):
            weight *= 2
            return super().linear(x, weight, bias)

    layer, x = hw.Linear(1024, 1024, seed=0, device="reference"), np.ones((1, 1024))
    before = layer.state_dict()["weight"].copy()
    assert peak_of(lambda: hw.diff("reference", "reference", layer, x, passes=["forward"])) < before.nbytes / 2
    assert "read-only" in hw.diff("reference", Scaling(), layer, x).failures[0]
    assert np.array_equal(layer.state_dict()["weight"], before)


def test_a_full_disk_is_not_blamed_on_a_side(monkeypatch, tmp_path):
    monkeypatch.setattr("headwise._diff.spill._MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(hw.FileError, match="set TMPDIR"):
        hw.diff("reference", "reference", cases=["grouped"])
