"""Circuits in models whose attention layer or block is not ours."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import headwise as hw
from headwise import _registry, ops
from headwise.ops import Role
from headwise.plugins import hookimpl
from headwise_models import Task, kit, load
from models.families.test_outside_family import mine
from support import perturbed
from tiny_models import edit_json

WIDTH, HEADS, DEPTH = 8, 2, 2
ROWS = [([5, 9, 3, 7, 8], [5, 9, 4, 7, 1], 7, 12), ([7, 4, 13], [2, 4, 13], 3, 8)]
TASK = Task(*zip(*ROWS, strict=True))


class Attention(hw.Module):
    """Written as the guide says, with one projection for q, k and v."""

    def __init__(self):
        super().__init__(device="reference")
        self.qkv, self.out_proj = hw.Linear(WIDTH, 3 * WIDTH, **kit.BLANK), hw.Linear(WIDTH, WIDTH, **kit.BLANK)

    def wire(self, tape, x, *, padding_mask=None):
        padding, fused = ops.Padding.of(tape.backend, padding_mask, *x.shape[:2]), tape.run("qkv", self.qkv, x)
        parts = (ops.split_heads(tape, ops.narrow(tape, fused, 2, i * WIDTH, (i + 1) * WIDTH), HEADS) for i in range(3))
        op = ops.attention_over(tape, padding, 0.7, causal=True)
        context = tape.apply("context", op, *parts, None, role=Role.HEADS)
        return tape.run("out_proj", self.out_proj, self.merged(tape, context, x), role=Role.ATTENTION_OUTPUT)

    def merged(self, tape, context, x):
        return ops.merge_heads(tape, context)


class Leaky(Attention):
    def merged(self, tape, context, x):
        return tape.apply("leak", ops.AddOp(), ops.merge_heads(tape, context), x)


class InTurn(kit.Block):
    def wire(self, tape, x, **options):
        x = tape.apply("mid", ops.AddOp(), self.attend(tape, tape.run("a", self.attention_norm, x), **options), x)
        return tape.apply("output", ops.AddOp(), x, self.feed_forward(tape, tape.run("b", self.mlp_norm, x)))


class SideBySide(kit.Block):
    def wire(self, tape, x, padding_mask=None):
        changed = tape.apply("mid", ops.AddOp(), x, tape.run("mlp", self.mlp, tape.run("b", self.mlp_norm, x)))
        mixed = tape.run("attention", self.attention, tape.run("a", self.attention_norm, x), padding_mask=padding_mask)
        return tape.apply("output", ops.AddOp(), mixed, changed)


class Declared(kit.Block):
    parallel = True


class Twice(InTurn):
    def wire(self, tape, x, **options):
        return tape.apply("twice", ops.AddOp(), super().wire(tape, x, **options), x)


@pytest.fixture
def built(monkeypatch, tmp_path):
    registry = _registry.Registry()
    registry.load_entry_points()
    monkeypatch.setattr(_registry, "_registry", registry)

    def build_and_load(block, attention, **options):
        def build(config):
            mlps = [kit.MLP(WIDTH, 6, "gelu", gated=False, bias=True) for _ in range(DEPTH)]
            blocks = [block(hw.RMSNorm(WIDTH), attention(), hw.RMSNorm(WIDTH), mlp) for mlp in mlps]
            table = {name: name for name in ("embedding", "layers", "norm", "head")}
            network = kit.Decoder(16, WIDTH, blocks, hw.RMSNorm(WIDTH), tied=False)
            return kit.Plan(network, "language model", table, context_length=32)

        save_file(perturbed(build(None).network).state_dict(), tmp_path / "model.safetensors")
        edit_json(tmp_path / "config.json", model_type="own")
        family = kit.Family(model_type="own", architectures=("Own",), build=build)
        hw.register_plugin(SimpleNamespace(headwise_model_families=hookimpl(lambda: [family])))
        return load(tmp_path, dtype="float64", **options)

    return build_and_load


def restated(w, is_parallel, ids, carried):
    """The logits, and each writer's output. Every reader adds up its own stream, of `carried(edge, writer, z)`."""
    wrote, constants = {"input": w["embedding"][ids]}, 0

    def linear(name, x):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def read(reader, norm, writers, constant):
        x = constant + sum(carried(f"{name}->{reader}", name, wrote[name]) for name in writers)
        return torch.nn.functional.rms_norm(x, (WIDTH,), w[f"{norm}.weight"], 1e-6)

    for layer in range(DEPTH):
        at, before = f"layers.{layer}", (list(wrote), constants)
        for head, own in enumerate(torch.arange(WIDTH).chunk(HEADS)):
            copies = [read(f"a{layer}.h{head}<{side}>", f"{at}.attention_norm", *before) for side in "qkv"]
            q, k, v = (linear(f"{at}.attention.qkv", x)[:, i * WIDTH + own] for i, x in enumerate(copies))
            context = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.7)
            wrote[f"a{layer}.h{head}"] = context @ w[f"{at}.attention.out_proj.weight"][:, own].T
        constants = constants + w[f"{at}.attention.out_proj.bias"]
        x = read(f"m{layer}", f"{at}.mlp_norm", *(before if is_parallel else (list(wrote), constants)))
        wrote[f"m{layer}"] = linear(f"{at}.mlp.down_proj", torch.nn.functional.gelu(linear(f"{at}.mlp.up_proj", x)))
    return linear("head", read("logits", "norm", list(wrote), constants))[-1], wrote


def metric(w, is_parallel, shares):
    """With each edge moved by its share of the way to the corrupt run."""
    total = 0
    for clean, corrupt, target, contrast in ROWS:
        low = restated(w, is_parallel, corrupt, lambda *edge: edge[2])[1]

        def carried(edge, writer, z, low=low):
            return z + shares.get(edge, 0) * (low[writer] - z)

        logits = restated(w, is_parallel, clean, carried)[0]
        total = total + (logits[target] - logits[contrast]) / len(ROWS)
    return total


@pytest.mark.parametrize("block", [kit.Block, InTurn, SideBySide, Declared])
def test_edges_equal_brute_force(built, block, device):
    model, is_parallel = built(block, Attention, device=device), block in (SideBySide, Declared)
    w = {name: torch.tensor(x) for name, x in model.state_dict().items()}
    estimates = model.attribute(TASK, of="edges", method="gradient")
    assert ("a1.h0->m1" in estimates) != is_parallel
    dials = {edge: torch.zeros((), dtype=torch.float64, requires_grad=True) for edge in estimates}
    (clean := metric(w, is_parallel, dials)).backward()
    np.testing.assert_allclose(list(estimates.values()), [-dial.grad for dial in dials.values()], atol=1e-10)
    some = list(estimates)[::3]
    expected = [clean.item() - metric(w, is_parallel, {edge: 1}) for edge in some]
    np.testing.assert_allclose(list(model.attribute(TASK, method="patch", only=some).values()), expected, atol=1e-10)
    through = metric(w, is_parallel, dict.fromkeys(some, 1))
    share = model.faithfulness(TASK, estimates.keys() - some)
    assert estimates.m_corrupt + share * (estimates.m_clean - estimates.m_corrupt) == pytest.approx(through.item())


def test_a_layer_that_reads_the_stream_besides_has_nodes_and_no_edges(built):
    model = built(kit.Block, Leaky)
    assert len(model.attribute(TASK)) == 7
    with pytest.raises(hw.ConfigError, match="layer 0 has no edges: a Leaky"):
        model.attribute(TASK, of="edges")


@pytest.mark.parametrize(
    ("block", "attention", "message"),
    [(Twice, Attention, "does more than add"), (kit.Block, lambda: mine["Pooling"](WIDTH, 2), "with a Pooling")],
)
def test_other_wiring_is_refused(built, block, attention, message):
    with pytest.raises(hw.ConfigError, match=message):
        built(block, attention).attribute(TASK)
