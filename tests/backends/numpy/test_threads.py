import multiprocessing
import threading
import tracemalloc

import numpy as np
import pytest
import transformers
from threadpoolctl import threadpool_info, threadpool_limits

import headwise as hw
from headwise_numpy._backend import NumpyBackend
from headwise_numpy._threads import ThreadPool
from support import relative_error
from tiny_models import save_random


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


GENERATE = """
import sys, threading, time, numpy as np
from headwise_models import load
model, ids = load({folder!r}, device="numpy"), [5, 9, 200, 31, 77, 140, 8]
def work():
    return model.generate(ids, 20).token_ids, model.explain(ids * 9).relevance.tolist()
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    sizes = {"vocab_size": 301, "hidden_size": 264, "intermediate_size": 803, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=6, bos_token_id=None, eos_token_id=None)
    save_random(transformers.AutoModelForCausalLM.from_config, config, folder := tmp_path_factory.mktemp("llama"), 0.05)
    return GENERATE.format(folder=str(folder))


def test_ctrl_c_at_any_line_leaves_no_thread_spinning_and_nothing_broken(program, python):
    code = """
def interrupt_at(count):
    def trace(frame, event, _):
        nonlocal count
        if "headwise_numpy" not in frame.f_code.co_filename:
            return None
        if event == "line" and (frame.f_code, frame.f_lineno) not in seen:
            seen.add((frame.f_code, frame.f_lineno))
            if frame.f_code.co_name != "_keep" and (count := count - 1) < 0:
                raise KeyboardInterrupt
        return trace
    seen = set()
    sys.settrace(trace)

expected, count = work(), 0
while True:
    interrupt_at(count)
    try:
        work()
        break
    except KeyboardInterrupt:
        count += 1
assert count > 100
sys.settrace(None)
assert work() == expected
deadline = time.monotonic() + 100
while model.pipeline.engine.network.backend._pool._board[1]:
    assert time.monotonic() < deadline, "a thread still waits for work"
    time.sleep(0.01)
"""
    python(program + code, OMP_NUM_THREADS="2")


@pytest.mark.parametrize("before", ["", "work()"])
def test_a_thread_that_outlives_the_main_one_can_work(program, python, before):
    code = f"""
{before}
def late():
    threading.main_thread().join()
    import headwise as hw
    x = np.ones((1, 4, 700, 8))
    print(len(work()[0]), hw.functional.attention(x, x, x, device="numpy").mean().round(6))
threading.Thread(target=late).start()
"""
    result = python(program + code, OMP_NUM_THREADS="2")
    assert (result.stdout.split(), result.stderr) == (["20", "1.0"], "")


def test_a_forked_child_has_threads_of_its_own(program, python):
    code = """
import os
expected = work()
if not os.fork():
    os._exit(work() != expected or threading.active_count() != model.pipeline.engine.network.backend.worker_count())
assert os.wait()[1] == 0
"""
    python(program + code, OMP_NUM_THREADS="2")


def test_work_is_done_when_no_thread_can_start(monkeypatch, eight_cores, rng):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    backend, (x, weight) = NumpyBackend(), rng.standard_normal((2, 600, 600), np.float32)
    backend._pool = ThreadPool()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with eight_cores(4):
        for dtype in (np.float32, np.float64):
            assert relative_error(backend.linear(x.astype(dtype), weight.astype(dtype), None), x @ weight.T) < 1e-5
