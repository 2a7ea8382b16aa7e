"""GPT-2 on eight indirect-object prompts, against the figures of an independent graph in plain torch."""

import numpy as np
import pytest

from headwise_models import Task, load
from support import figures

pytestmark = pytest.mark.hub
KNOWN = figures("ioi_circuit")
TASK = Task(*(KNOWN[column] for column in ("clean", "corrupt", "target", "contrast")))
CLOSE = 1e-3  # of the largest score
_slow = pytest.mark.large


@pytest.fixture(scope="module", params=["numpy", pytest.param("torch", marks=_slow)])
def model(request):
    return load(KNOWN["model"], device=request.param)


def assert_matches(scores, expected):
    values = np.array(list(expected.values()))
    assert np.abs([scores[name] for name in expected] - values).max() < CLOSE * np.abs(values).max()
    assert (scores.m_clean, scores.m_corrupt) == pytest.approx((KNOWN["m_clean"], KNOWN["m_corrupt"]), abs=CLOSE)


@pytest.mark.parametrize(
    "method", ["relp", "gradient", *(pytest.param(m, marks=_slow) for m in ("integrated", "patch"))]
)
def test_nodes(model, method):
    scores = model.attribute(TASK, method=method)
    assert list(scores) == list(KNOWN["nodes"][method])
    assert_matches(scores, KNOWN["nodes"][method])


def test_some_nodes_by_patching(model):
    expected = {name: KNOWN["nodes"]["patch"][name] for name in ("m0", "a8.h6", "a9.h9", "a11.h10", "m11")}
    assert_matches(model.attribute(TASK, method="patch", only=list(expected)), expected)


@pytest.mark.parametrize("method", ["relp", *(pytest.param(m, marks=_slow) for m in ("gradient", "integrated"))])
def test_edges_and_their_faithfulness(model, method):
    scores = model.attribute(TASK, of="edges", method=method)
    assert len(scores) == 32_491
    assert_matches(scores, KNOWN["top_edges"][method])
    assert dict(scores.top(40)).keys() == KNOWN["top_edges"][method].keys()
    for size, expected in KNOWN["faithfulness"][method].items():
        if method != "relp" or size in ("100", "300", "1000"):
            assert model.faithfulness(TASK, scores.top(int(size))) == pytest.approx(expected, abs=CLOSE)
