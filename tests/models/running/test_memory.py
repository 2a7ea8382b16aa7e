"""Work is cut to fit the free memory, or refused before it starts."""

import tracemalloc

import numpy as np
import pytest

from headwise_models import InsufficientMemoryError, load
from headwise_models._running import memory
from support import relative_error
from tiny_models import save_tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 12, "max_position_embeddings": 4096}
    save_tiny("Llama", folder := tmp_path_factory.mktemp("deep"), **sizes)
    return load(folder, device="numpy")


@pytest.fixture
def within(model, monkeypatch):
    """Runs some work with so many megabytes free, and checks that it takes no more."""
    monkeypatch.setattr(memory, "_SMALL", 0)

    def run(megabytes, work):
        monkeypatch.setattr(type(model.pipeline.engine.backend), "free_memory", lambda self: megabytes << 20)
        tracemalloc.start()
        try:
            result = work()
            assert tracemalloc.get_traced_memory()[1] < megabytes << 20
        finally:
            tracemalloc.stop()
        return result

    return run


def test_a_batch_runs_in_pieces_that_fit(model, within):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(256, size=length).tolist() for length in rng.integers(20, 128, 60)]
    found = within(40, lambda: model.explain_batch(prompts))  # at once, they take about 400
    for index in (0, 17, 59):
        assert relative_error(found[index].relevance, model.explain(prompts[index]).relevance) < 1e-3
    assert within(20, lambda: model.run(prompts)).logits.argmax(1).tolist() == [e.target_id for e in found]


def test_a_long_prompt_is_recomputed_and_a_longer_one_is_refused(model, within):
    prompt = np.random.default_rng(0).integers(256, size=1500).tolist()
    expected = within(1000, lambda: model.explain(prompt))
    assert relative_error(within(50, lambda: model.explain(prompt)).relevance, expected.relevance) < 1e-4
    with pytest.raises(InsufficientMemoryError, match=r"1,500 tokens needs about \d\d MB, and 5 MB are free"):
        within(5, lambda: model.explain(prompt))
