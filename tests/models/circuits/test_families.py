"""Every kind of causal block, on tiny random checkpoints, against brute force in torch."""

from functools import cache

import numpy as np
import pytest
import transformers

from headwise_models import Task, load
from models.circuits.brute_force import Row
from models.families.test_deepseek import SIZES, build
from support import DEVICES, relative_error
from tiny_models import LLAMA_SIZES, save_random, save_tiny

CLOSE = 2e-5  # transformers keeps its norms, rotations and softmax in float32
# The rows differ in length, in where their prompts part, and in having a contrast.
ROWS = [
    ([5, 9, 3, 17, 8, 11, 6, 2], [5, 9, 3, 40, 8, 31, 6, 2], 7, 12),
    ([7, 4, 13, 12, 20], [7, 4, 13, 99, 20], 3, None),
]
TASK, STEPS = Task(*zip(*ROWS, strict=True)), 2
NEOX = {name: size for name, size in LLAMA_SIZES.items() if "key" not in name} | {"num_attention_heads": 3}
GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 3, "sliding_window": 3, "attn_implementation": "eager"}
LATENT = SIZES | {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 3}
FEW = {"num_attention_heads": 4}
KINDS = {
    "GPT2": {},
    "Llama": {"attention_bias": True},
    "GPTNeoX": NEOX,
    "Gemma2": FEW | GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0, "attention_bias": True},
    "Qwen3Moe": FEW | {"head_dim": 8, "num_experts": 5, "num_experts_per_tok": 2, "mlp_only_layers": [0]},
    "DeepseekV2": LATENT | {"first_k_dense_replace": 2},
    "Qwen3_5Text": FEW | {"head_dim": 16, "layer_types": ["full_attention"] * 2},  # for its output gate
}
KINDS["Qwen3Moe"] |= {"moe_intermediate_size": 12, "norm_topk_prob": True, "experts_implementation": "eager"}
pytestmark = pytest.mark.filterwarnings("ignore:the layers .* have experts")


@pytest.fixture(scope="module", params=KINDS)
def case(request, tmp_path_factory):
    """Our model on each device, and the brute-force rows."""
    kind, folder = request.param, tmp_path_factory.mktemp("circuits")
    if kind in ("GPTNeoX", "DeepseekV2"):
        peer = save_random(build, getattr(transformers, f"{kind}Config")(**KINDS[kind]), folder)
    else:
        peer = save_tiny(kind, folder, **KINDS[kind])
    peer.double().requires_grad_(False)
    return [load(folder, dtype="float64", device=device) for device in DEVICES], [Row(peer, *row) for row in ROWS]


def mean(rows, figure):
    return np.mean([figure(row) for row in rows], axis=0)


def some(names, count, seed=0):
    return np.random.default_rng(seed).permutation(list(names))[:count].tolist()


@pytest.mark.parametrize("method", ["gradient", "relp", "integrated"])
def test_estimates_of_every_part(case, method):
    models, rows = case
    expected = cache(lambda row: row.estimates(method, STEPS))
    for model in models:
        names = []
        for of in ("nodes", "edges", "neurons"):
            found = model.attribute(TASK, of=of, method=method, steps=STEPS)
            theirs = mean(rows, lambda row, found=found: [expected(row)[name] for name in found])
            assert relative_error(list(found.values()), theirs) < CLOSE, (model.device, of)
            names += found
        assert sorted(names) == sorted(expected(rows[0]))
        assert found.m_clean == pytest.approx(mean(rows, lambda row: row.clean.metric), abs=CLOSE)
        assert found.m_corrupt == pytest.approx(mean(rows, lambda row: row.corrupt.metric), abs=CLOSE)


def test_exact_patching(case):
    models, rows = case
    sides = [f"a0.h1->a1.h2<{side}>" for side in "qkv"]
    edges = [*sides, "input->a0.h0<k>", "input->m0", "a0.h2->m1", "m0->a1.h0<v>", "a1.h1->logits", "m0->logits"]
    neurons = some(models[0].attribute(TASK, of="neurons"), 3)
    for names in (["input", "a0.h1", "m0", "a1.h0", "a1.h2", "m1"], edges, neurons):
        expected = mean(rows, lambda row, names=names: [row.patch(name) for name in names])
        for model in models:
            found = model.attribute(TASK, method="patch", only=names)
            assert list(found) == names
            np.testing.assert_allclose(list(found.values()), expected, atol=CLOSE)


def test_faithfulness(case):
    models, rows = case
    nodes, edges = (list(models[0].attribute(TASK, of=of)) for of in ("nodes", "edges"))
    low, high = mean(rows, lambda row: [row.corrupt.metric, row.clean.metric])
    for names in (some(nodes[1:], len(nodes) // 2), some(edges, len(edges) // 4), some(edges, 3 * len(edges) // 4, 1)):
        kept = {*names, "input"} if names[0] in nodes else set(names)
        metric = mean(rows, lambda row, kept=kept: row.with_corrupt(lambda w, r: not kept & {w, f"{w}->{r}"}))
        for model in models:
            assert low + model.faithfulness(TASK, names) * (high - low) == pytest.approx(metric, abs=CLOSE)
    ends = [models[0].faithfulness(TASK, names) for names in ([], edges, nodes)]
    assert ends == pytest.approx([0, 1, 1], abs=1e-9)
