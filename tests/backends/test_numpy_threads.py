import multiprocessing
import tracemalloc

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import headwise as hw
from support import relative_error


def three_passes(q, k, device="numpy"):
    out, pull = hw.functional.vjp(hw.functional.attention, q, k, k, causal=True, device=device)
    return out, *pull.backward(q), *pull.propagate_relevance(out * q)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_any_thread_count_gives_the_same_and_is_left_as_found(threads, rng):
    q, k = rng.normal(size=(1, 3, 700, 8)), rng.normal(size=(1, 1, 700, 8))
    with threadpool_limits(threads):
        before = threadpool_info()
        found = three_passes(q, k)
        assert threadpool_info() == before
    assert all(relative_error(a, b) < 1e-8 for a, b in zip(found, three_passes(q, k, "reference"), strict=True))


def test_a_failing_job_is_raised_and_threads_are_restored():
    with threadpool_limits(2):
        before = threadpool_info()
        with pytest.raises(ZeroDivisionError):
            hw.get_backend("numpy").run_jobs(lambda job: 1 / job, [1, 0, 1, 1])
        assert threadpool_info() == before


def test_no_pass_holds_a_square_array():
    length = 6000
    q = np.ones((1, 1, length, 4), np.float32)
    three_passes(q, q)  # what a first call loads is not the pass's memory
    with threadpool_limits(1):
        tracemalloc.start()
        three_passes(q, q)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < length * length  # one byte for each score


def test_masks_hold_when_the_batch_is_the_innermost_axis(rng):
    q, k = (rng.normal(size=(heads, 5, 8, 2)).transpose(3, 0, 1, 2) for heads in (6, 2))
    assert all(
        relative_error(a, b) < 1e-8 for a, b in zip(three_passes(q, k), three_passes(q, k, "reference"), strict=True)
    )


def test_a_module_can_be_sent_to_another_process():
    layer, x = hw.Linear(2, 2, seed=0, device="numpy"), np.ones(2, np.float32)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(layer, (x,)), layer(x))
