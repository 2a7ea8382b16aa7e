"""Patching at one position, against transformers with hooks."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import headwise as hw
from headwise_models import PromptError, Scores, Task, load
from headwise_models._circuits import patching, study
from models.stages import hooked, zoo
from support import DEVICES

CLOSE = 2e-5  # transformers keeps its norms, rotations and softmax in float32
ROWS = [([5, 9, 3, 17, 8, 11], [5, 9, 40, 17, 31, 11], 7, 12), ([7, 4, 13, 12, 20, 2], [7, 1, 13, 99, 20, 2], 3, 8)]
TASK = Task(*zip(*ROWS, strict=True))
STAGES = {
    "layers": {f"layers.{layer}.output": f"layers.{layer}.output" for layer in (0, 1)},
    "nodes": {"a0.h1": "layers.0.attention.context", "m0": "layers.0.mlp.down_proj", "m1": "layers.1.mlp.down_proj"},
}
STAGES["nodes"]["a1.h1"] = "layers.1.attention.context"


@pytest.fixture(scope="module", params=["GPT2", "Qwen3", "GPTNeoX", "Gemma2"])
def case(request, tmp_path_factory):
    peer = zoo.save(request.param, folder := tmp_path_factory.mktemp("tracing")).requires_grad_(False)
    return [load(folder, dtype="float64", device=device) for device in DEVICES], peer


def effects(peer, name, stage):
    """The fall in the metric for each position, and its estimate by the gradient."""
    clean, corrupt, targets, contrasts = map(torch.tensor, zip(*ROWS, strict=True))
    kept, heads = [], peer.config.num_attention_heads

    def metric(ids, function):
        with ExitStack() as hooks:
            hooks.enter_context(hooked.hook(peer, stage, function))
            logits = peer(ids, use_cache=False).logits[:, -1]
        return (logits[range(len(ids)), targets] - logits[range(len(ids)), contrasts]).mean()

    def patched(shares):
        width = kept[0].shape[-1]
        own = torch.arange(width) // (width // heads) == 1 if ".h" in name else 1
        return metric(clean, lambda x: x + shares[:, None] * own * (kept[0] - x))

    metric(corrupt, lambda x: kept.append(x) or x)
    (whole := patched(zeros := torch.zeros(6, dtype=torch.float64, requires_grad=True))).backward()
    return {"patch": [(whole - patched(one)).item() for one in torch.eye(6)], "gradient": -zeros.grad}


@pytest.mark.parametrize("of", STAGES)
def test_each_position_is_patched_as_with_hooks(case, of):
    models, peer = case
    expected = {name: effects(peer, name, stage) for name, stage in STAGES[of].items()}
    for model in models:
        for method in ("patch", "gradient"):
            found = model.attribute(TASK, of=of, method=method, by_token=True)
            for name in expected.keys() - (
                {"m0", "m1"} if (peer.config.model_type, method) == ("gemma2", "gradient") else set()
            ):
                np.testing.assert_allclose(found[name], expected[name][method], atol=CLOSE, err_msg=f"{name} {method}")


@pytest.mark.parametrize("of", STAGES)
@pytest.mark.parametrize("method", ["patch", "relp", "integrated"])
def test_scores_do_not_depend_on_how_the_work_is_batched(case, of, method, monkeypatch, tmp_path):
    model = case[0][1]
    together = model.attribute(TASK, of=of, method=method, by_token=True)
    monkeypatch.setattr(study, "_MOST_TOKENS", 6)
    monkeypatch.setattr(patching, "_MOST_TOKENS", 20)
    model.attribute(TASK, of=of, method=method, by_token=True).save(tmp_path / "scores.json")
    apart, whole = Scores.load(tmp_path / "scores.json"), model.attribute(TASK, of=of, method=method)
    np.testing.assert_allclose(list(apart.values()), list(together.values()), atol=1e-10)
    if method != "patch":  # the estimates are linear
        np.testing.assert_allclose(np.sum(list(together.values()), axis=1), list(whole.values()), atol=1e-10)
    elif of == "layers":  # a whole layer carries everything
        np.testing.assert_allclose(list(whole.values()), whole.m_clean - whole.m_corrupt, atol=1e-10)


def test_what_has_no_positions_is_refused(case):
    model = case[0][0]
    with pytest.raises(PromptError, match="row 0 has 2 tokens and row 1 3"):
        model.attribute(Task([[1, 2], [1, 2, 3]], [[1, 4], [1, 4, 3]], [5, 5]), by_token=True)
    with pytest.raises(hw.ConfigError, match="for nodes or layers, not edges"):
        model.attribute(TASK, of="edges", by_token=True)
    with pytest.raises(hw.ConfigError, match="no circuit by themselves"):
        model.faithfulness(TASK, ["layers.0.output"])
