"""The layers and the families of the two guides, in a package of their own, and what the kit refuses."""

import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file

import headwise as hw
from headwise import _registry, ops
from headwise.plugins import hookimpl
from headwise_models import CheckpointError, LanguageModel, TextClassifier, kit, load
from headwise_torch import as_torch_module
from support import ROOT, central_differences, float32_check, logits_check, perturbed, relative_error
from tiny_models import edit_json, save_random, save_tiny

GUIDES = "".join(
    (ROOT / f"docs/guides/{name}.md").read_text("utf-8") for name in ("writing-a-layer", "adding-a-model-family")
)
FILES = dict(re.findall(r"^`([\w/.]+\.(?:py|toml))`:\n\n(?:<!--[^\n]*\n)?```\w+\n(.*?)^```", GUIDES, re.M | re.S))
IDS, SHORT = [5, 9, 7, 11, 6, 8], [7, 6, 12]
EXACT = hw.LRPConfig(epsilon=1e-16, bias_in_denominator=True)
mine = {}
exec(FILES["headwise_mine/layers.py"], mine)

USE = """
import sys, numpy, headwise, headwise_models
sys.path.append("site")
model = headwise_models.load("model")
numpy.savez("found", logits=model.logits([%(ids)s]), relevance=model.explain(%(ids)s, attention="cplrp").relevance,
            score=model.explain(%(ids)s).score)
assert headwise.diff("reference", "numpy", model, %(ids)s).ok
"""


@pytest.mark.install
def test_the_package_installs_loads_explains_and_diffs(tmp_path):
    assert len(FILES) == 4
    (tmp_path / "source" / "headwise_mine").mkdir(parents=True)
    for name, text in FILES.items():
        assert not re.search(r"\._[a-z]|import _", text)
        (tmp_path / "source" / name).write_text(text, encoding="utf-8")
    peer = save_tiny("Arcee", tmp_path / "model", tokenizer=False)
    for command in (
        ["-m", *["pip", "install", "--no-deps", "--target", "site", "./source"]],
        ["-c", USE % {"ids": IDS}],
    ):
        result = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    found = np.load(tmp_path / "found.npz")
    logits_check(peer, [IDS])(found["logits"])
    assert found["relevance"].sum() == pytest.approx(found["score"], rel=1e-4)  # there are no biases


def test_a_layer_has_the_true_gradient_and_trains_in_torch():
    layer = perturbed(hw.Sequential(mine["Pooling"](4, 2, seed=0), mine["SquaredMLP"](4, 6, True, seed=1)))
    x, weights = np.random.default_rng(0).normal(size=(2, 1, 5, 4))
    layer.to("reference", "float64")
    expected = central_differences(lambda: (layer(x) * weights).sum(), x)
    source, wrapped = torch.tensor(x, requires_grad=True), as_torch_module(layer.to("torch"))
    (wrapped(source) * torch.tensor(weights)).sum().backward()
    assert relative_error(source.grad, expected) < 1e-7
    assert all(parameter.grad is not None for parameter in wrapped.parameters())


class Doubling(hw.Module):
    """Not on the tape."""

    def forward(self, x):
        return 2 * x

    def backward(self, grad):
        return 2 * grad

    def propagate_relevance(self, relevance, config=EXACT):
        return relevance


class Named(kit.Part):
    """Its child has the name of a block's output."""

    def __init__(self, op=None):
        super().__init__()
        self.output, self.op = hw.Linear(8, 8, **kit.BLANK), op

    def wire(self, tape, x, **options):
        x = tape.run("output", self.output, x)
        return x if self.op is None else tape.apply("context", self.op(), x)


class Ruleless(ops.Op):
    def forward(self, tape, x):
        self.x = x
        return x * x

    def gradient(self, walk, grad):
        return (2 * self.x * grad,)


@pytest.fixture
def plug(monkeypatch):
    registry = _registry.Registry()
    registry.load_entry_points()
    monkeypatch.setattr(_registry, "_registry", registry)
    return lambda hook: hw.register_plugin(SimpleNamespace(headwise_model_families=hookimpl(hook)))


@pytest.fixture
def built(plug, tmp_path):
    def build_and_load(parts, block=kit.Block, **options):
        def build(config):
            blocks = [block(hw.RMSNorm(8), mixer, hw.RMSNorm(8), mlp) for mixer, mlp in parts()]
            table = {name: name for name in ("embedding", "layers", "norm", "head")}
            network = kit.Decoder(16, 8, blocks, hw.RMSNorm(8), tied=False)
            return kit.Plan(network, "language model", table, context_length=32)

        save_file(perturbed(build(None).network).state_dict(), tmp_path / "model.safetensors")
        edit_json(tmp_path / "config.json", model_type="own")
        plug(lambda: [kit.Family(model_type="own", architectures=("Own",), build=build)])
        return load(tmp_path, dtype="float64", **options)

    return build_and_load


@pytest.fixture
def mpnet(plug):
    exec(FILES["headwise_mine/mpnet.py"], names := {})
    plug(lambda: [names["FAMILY"]])


@pytest.mark.parametrize("architecture", kit.encoder_architectures("MPNet"))
def test_the_guides_encoder_has_every_head(mpnet, architecture, tmp_path):
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 20}
    config = transformers.MPNetConfig(vocab_size=50, max_position_embeddings=160, **sizes)
    peer = save_random(getattr(transformers, architecture), config, tmp_path).double()
    ids = torch.tensor(np.random.default_rng(0).integers(50, size=(1, 150)))  # which reaches every bucket
    with warnings.catch_warnings(action="ignore" if architecture == "MPNetModel" else "error"):
        model, outputs = load(tmp_path, dtype="float64"), peer(ids)
        load(peer)
    if architecture == "MPNetModel":
        assert relative_error(model.embed(ids.tolist()), outputs[0].mean(1).detach()) < 1e-12
    else:
        expected = torch.stack(outputs[:2], -1) if "Question" in architecture else outputs[0]
        assert relative_error(model.logits(ids), expected.detach()) < 1e-12
    if "Sequence" in architecture:
        e = model.explain(IDS)
        assert relative_error(e.relevance, model.explain(IDS, exact=EXACT).relevance) < 1e-8
        assert relative_error(model.explain_batch([SHORT, IDS], recompute=True)[1].relevance, e.relevance) < 1e-10
        assert relative_error(model.explain_batch([SHORT, IDS])[0].relevance, model.explain(SHORT).relevance) < 1e-10


@pytest.mark.hub
@pytest.mark.large
def test_the_guides_encoder_embeds_as_sentence_transformers_does(mpnet):
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-mpnet-base-v2", ["Where was Curie born?", "In Warsaw, in 1867. " * 30]
    check = float32_check(SentenceTransformer(name), lambda peer: peer.encode(texts, convert_to_tensor=True))
    check(load(name).embed(texts))


def test_the_guide_has_each_name_of_the_kit():
    guide = (ROOT / "docs/guides/adding-a-model-family.md").read_text("utf-8")
    assert [name for name in kit.__all__ if not re.search(rf"`[^`\n]*\b{name}\b[^`\n]*`", guide)] == []


def test_own_layers_are_explained_inside_a_model(built, device):
    model = built(
        lambda: [(mine["Pooling"](8, 2), Named()), (Named(), Doubling()), (mine["Pooling"](8, 4), Named())],
        device=device,
    )
    e = model.explain(IDS)
    assert (e.layer_relevance.shape, e.head_counts) == ((3, 6), [2, 0, 4])
    assert relative_error(e.relevance, model.explain(IDS, exact=EXACT).relevance) < 1e-8
    assert relative_error(e.head_relevance, model.explain(IDS, recompute=True).head_relevance) < 1e-12
    assert relative_error(model.explain_batch([IDS, SHORT])[1].relevance, model.explain(SHORT).relevance) < 1e-10
    new = model.generate(IDS, 3).token_ids
    assert hw.to_numpy(model.logits([IDS + new]))[0, 5:8].argmax(axis=1).tolist() == new
    assert hw.diff("reference", "torch", model, IDS).ok


def test_an_op_with_no_rule_is_named(built):
    model = built(lambda: [(Named(), Named(Ruleless))])
    with pytest.raises(hw.UnsupportedRuleError, match="Ruleless has no relevance rule"):
        model.explain(IDS)
    assert model.explain(IDS, rules={"*.context": ops.TrueGradient()}).relevance.any()


def test_a_layer_that_cannot_hide_pads_is_refused(built):
    with pytest.raises(hw.ConfigError, match="Doubling must take padding_mask"):
        built(lambda: [(Doubling(), Named())]).explain_batch([IDS, SHORT])


def test_a_hook_that_raises_gives_its_cause(plug, tmp_path):
    edit_json(tmp_path / "config.json", model_type="own")
    plug(lambda: 1 / 0)
    with pytest.raises(CheckpointError, match=r"broken.*ZeroDivisionError"):
        load(tmp_path)


def test_rules_follow_their_keys_and_expect_checks_the_kind(tmp_path):
    peer = save_tiny("GPT2", tmp_path).double()
    model = load(tmp_path, dtype="float64", expect=LanguageModel)
    x = peer.transformer.wte(torch.tensor([IDS])).detach().requires_grad_()
    peer(inputs_embeds=x).logits[0, -1, 3].backward()
    plain = model.explain(IDS, target=3, score="logit", rules={"*": ops.TrueGradient()})
    assert relative_error(plain.relevance, (x * x.grad).sum(-1)[0].detach()) < 1e-9
    by_role, by_name = (
        model.explain(IDS, rules={key: ops.TrueGradient()}).relevance for key in (ops.Role.MLP_UNITS, "*.activation")
    )
    assert relative_error(by_role, by_name) == 0 < relative_error(by_role, model.explain(IDS).relevance)
    with pytest.raises(hw.ConfigError, match=r"applies nowhere.*mlp.activation"):
        model.explain(IDS, rules={"layers.0.mlp.activation": ops.Gamma()})
    with pytest.raises(CheckpointError, match="is a LanguageModel, and a TextClassifier was expected"):
        load(tmp_path, expect=TextClassifier)


class PassesOn(kit.Block):
    def wire(self, tape, x, **options):
        x = tape.apply("attention_residual", ops.AddOp(), x, self.attend(tape, x, **options))
        return tape.apply("output", ops.AddOp(), x, self.feed_forward(tape, x))


class IgnoresLast(PassesOn):
    def wire(self, tape, x, last=None, **options):
        return super().wire(tape, x, **options)


class NamesItsOptions(PassesOn):
    def wire(self, tape, x, cache=None, padding_mask=None):
        return super().wire(tape, x, cache=cache, padding_mask=padding_mask)


@pytest.mark.parametrize("block", [PassesOn, IgnoresLast, NamesItsOptions])
def test_a_block_with_its_own_wiring_need_not_skip_tokens(built, block):
    def parts():
        mlp = kit.MLP(8, 6, "silu", gated=True, bias=False)
        return [(hw.MultiHeadAttention(8, 2, causal=True, seed=0), mlp)]

    model = built(parts, block)
    new = model.generate(IDS, 20, stop_at_eos=False).token_ids
    logits = hw.to_numpy(model.logits([IDS + new[:-1]]))[0, len(IDS) - 1 :]
    assert new == logits.argmax(-1).tolist()
    assert model.explain_answer(IDS, new[:3], score="logit").score == pytest.approx(logits[:3].max(-1).sum())
