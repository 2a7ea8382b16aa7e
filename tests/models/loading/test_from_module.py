"""A model that is made of a module, against that module's own passes."""

import json

import numpy as np
import pytest

import headwise as hw
from headwise import ops
from headwise_models import (
    Activation,
    Explanation,
    Hide,
    LanguageModel,
    PromptError,
    Set,
    TextClassifier,
    explain_dataset,
    from_module,
    kit,
)
from models.families.test_outside_family import Doubling, mine
from support import on, perturbed, relative_error

EXACT, NO_EPSILON = 1e-9, hw.LRPConfig(epsilon=1e-15, bias_in_denominator=True)
WORDS, IDS = ["the", "cat", "sat", "on", "a", "mat", "."], [0, 1, 2, 3, 4]
TABLE = np.random.default_rng(1).normal(size=(7, 8))
MIXERS = {
    "attention": lambda: hw.MultiHeadAttention(8, 2, causal=True, dropout=0.5, seed=0),
    "latent": lambda: hw.MLA(8, 4, 2, causal=True, seed=0),
    "delta": lambda: hw.GatedDeltaNet(8, 4, 4, num_heads=2, seed=0),
    "uncached": lambda: mine["Pooling"](8, 2, seed=0),
    "block": lambda: kit.Block(
        hw.RMSNorm(8), MIXERS["attention"](), hw.RMSNorm(8), kit.MLP(8, 6, "gelu", gated=False, bias=True)
    ).to("numpy"),
}


class Mean(hw.Module):
    def wire(self, tape, x):
        return tape.apply("", ops.MeanOp(), x)


class OwnBlocks(hw.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.out = hw.ModuleList([MIXERS["block"](), MIXERS["block"]()]), hw.Linear(8, 7)

    def wire(self, tape, x):
        for index, block in enumerate(self.blocks):
            x = tape.block(f"blocks.{index}", index, block, x)
        return tape.run("out", self.out, x)


def built(*parts, device="numpy"):
    return perturbed(hw.Sequential(*parts) if parts[1:] else parts[0]).to(device, "float64")


def language(kind="attention", device="numpy"):
    if kind == "own blocks":
        return built(OwnBlocks(), device=device)
    return built(MIXERS[kind](), Doubling(), MIXERS["attention"](), hw.RMSNorm(8), hw.Linear(8, 7), device=device)


def by_hand(module, x, target, at=-1):
    """The centered logit, and the relevance of each token."""
    module.set_training(False)
    logits = hw.to_numpy(module(on(module, x[None])))
    weights = np.zeros_like(logits)
    weights[(0, at)[: logits.ndim - 1]] = np.eye(logits.shape[-1])[target] - 1 / logits.shape[-1]
    relevance = module.propagate_relevance(on(module, weights * logits), NO_EPSILON)
    return (weights * logits).sum(), hw.to_numpy(relevance)[0].sum(axis=1)


@pytest.mark.parametrize("kind", [*MIXERS, "own blocks"])
def test_a_causal_module_is_a_language_model(kind, device):
    model = from_module(module := language(kind, device), TABLE, tokens=WORDS)
    assert isinstance(model, LanguageModel)
    assert module.is_training
    score, relevance = by_hand(module, TABLE[IDS], 5)
    for options in ({}, {"recompute": True}, {"exact": NO_EPSILON}):
        e = model.explain_batch(["a cat", "the cat  sat on a"], targets=[None, "mat"], **options)[1]
        assert e.score == pytest.approx(score)
        assert relative_error(e.relevance, relevance) < 1e-8
    assert (e.tokens, e.head_counts) == (
        ["the", " cat", "  sat", " on", " a"],
        [2, 2] if kind == "own blocks" else [2, 0, 2],
    )
    for beams in (2, 1):
        new = model.generate(IDS, 5, num_beams=beams)
    assert (
        hw.to_numpy(module(on(module, TABLE[None, IDS + new.token_ids])))[0, 4:-1].argmax(1).tolist() == new.token_ids
    )
    assert new.text == "".join(f" {WORDS[index]}" for index in new.token_ids)
    assert model.explain_answer(IDS, "mat .").steps[0].score == pytest.approx(score)
    assert relative_error(model.lens(IDS)[-1].logits, model.run(IDS).logits[0]) < EXACT


def test_it_has_stages_edits_weights_and_a_page(tmp_path):
    model = from_module(module := language("block"), TABLE, tokens=WORDS, name="mine")
    names = [stage.name for stage in model.stages()]
    assert [name for name in names if name.endswith("output")] == [f"layers.{layer}.output" for layer in range(3)]
    module.set_training(False)
    module[2].out_proj.weight.data[:, 4:] = 0
    expected = module(TABLE[None, IDS])
    assert relative_error(model.logits([IDS], edit=Set("a2.h1", 0)), expected) < EXACT
    assert relative_error(model.logits([IDS]), expected) > 0.01  # the model is a copy
    assert np.array_equal(model.head_weights(2).q[0], model.state_dict()["layers.2.q_proj.weight"][:4].T)
    assert not model.run(IDS, read="layers.2.weights", edit=Hide(2, [1]))["layers.2.weights"][0, :, 2:, 1].any()
    padded = model.logits([[6, 6, *IDS[:3]], IDS], padding_mask=np.arange(5) >= [[2], [0]])
    assert relative_error(padded[0, 2:], padded[1, :3]) < EXACT
    assert model.explain(IDS, target=Activation("m0.n1")).score == pytest.approx(
        model.run(IDS, read="m0.n1")["m0.n1"][0, -1]
    )
    e = model.explain("the cat sat", attention_maps=True)
    e.save_html(tmp_path / "page.html"), e.save(tmp_path / "e.json")
    assert all(word in (tmp_path / "page.html").read_text("utf-8") for word in ("mine", "cat"))
    assert Explanation.load(tmp_path / "e.json").tokens == e.tokens
    (tmp_path / "rows.txt").write_text("the cat\na mat\n")
    explain_dataset(model, tmp_path / "rows.txt", tmp_path / "out.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert rows[-1]["score"] == pytest.approx(model.explain("a mat").score)


@pytest.mark.parametrize(
    "parts",
    [
        lambda: (hw.Linear(5, 8, seed=0), hw.ShiftedWindowAttention(8, 2, 3, 1, seed=0), hw.Linear(8, 3, seed=1)),
        lambda: (hw.Linear(5, 8, seed=0), hw.MultiHeadAttention(8, 2, seed=0), Mean(), hw.Linear(8, 3, seed=1)),
        lambda: (hw.Linear(5, 3, seed=0),),
    ],
)
def test_vectors_are_prompts(parts, device, rng, tmp_path):
    module, prompts = built(*parts(), device=device), [rng.normal(size=(length, 5)) for length in (6, 9, 6)]
    model = from_module(module, labels=["no", "maybe", "yes"])
    for e, x in zip(model.explain_batch(prompts, targets=["yes"] * 3), prompts, strict=True):
        score, relevance = by_hand(module, x, 2)
        assert e.score == pytest.approx(score)
        assert relative_error(e.relevance, relevance) < 1e-8
    assert relative_error(model.run(np.stack(prompts[::2])).logits, module(on(module, np.stack(prompts[::2])))) < EXACT
    e = model.explain(on(module, prompts[0]), tokens=list("abcdef"), read="embedding")
    assert relative_error(e.stage_relevance["embedding"].sum(axis=1), e.relevance) < EXACT
    assert e.relevance_of("c") == e.relevance[2]
    e.save_html(tmp_path / "page.html")
    if e.at:
        assert model.explain(prompts[0], target=1, at=2).score == pytest.approx(by_hand(module, prompts[0], 1, 2)[0])


def test_a_module_that_looks_ahead_is_a_classifier():
    model = from_module(module := built(hw.MultiHeadAttention(8, 2), hw.Linear(8, 7)), TABLE, tokens="ab c,d.")
    assert isinstance(model, TextClassifier)
    e = model.explain("ab c", target="d", at=1)
    assert e.tokens == ["a", "b", " ", "c"]
    assert relative_error(e.relevance, by_hand(module, TABLE[:4], 5, 1)[1]) < 1e-8


def test_characters_are_joined_with_no_spaces():
    model = from_module(language(), TABLE, tokens="0123456")
    assert model.run(["12 3", [1, 2, 3]]).token_ids.tolist() == [[1, 2, 3]] * 2
    assert (new := model.generate("123", 4)).text == "".join(map(str, new.token_ids))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: from_module("gpt2"), hw.ConfigError, "takes a headwise module"),
        (lambda: from_module(language(), TABLE[:, :5]), hw.ShapeError, "vectors that are 5 wide"),
        (lambda: from_module(language(), TABLE[0]), hw.ConfigError, r"\(vocabulary, width\)"),
        (lambda: from_module(language(), TABLE, tokens=WORDS[1:]), hw.ConfigError, "list of 7 texts"),
        (lambda: from_module(language(), TABLE, tokens=["a", *WORDS[1:]]), hw.ConfigError, "'a' twice"),
        (lambda: from_module(language(), TABLE, labels=["a"]), hw.ConfigError, "labels must be a list of 7"),
        (lambda: from_module(language(), tokens=WORDS), hw.ConfigError, "goes with an embedding"),
        (lambda: from_module(Mean()), hw.ConfigError, "give width="),
        (lambda: from_module(hw.Sequential(hw.Linear(2, 2), hw.Softmax())), hw.ConfigError, "must give logits"),
        (lambda: from_module(hw.MultiHeadAttention(8, 2, causal=True, use_cache=True)), hw.ConfigError, "use_cache"),
        (lambda: from_module(language(), TABLE, tokens=WORDS).explain("the dog"), PromptError, "'dog', which is not"),
        (lambda: from_module(language(), TABLE, tokens=WORDS).explain(" "), PromptError, "empty"),
        (lambda: from_module(language(), TABLE).explain("the"), PromptError, "token ids"),
        (lambda: from_module(language(), TABLE, context_length=4).explain(IDS), PromptError, "context of 4"),
        (lambda: from_module(language()).explain(TABLE[None]), PromptError, r"shape \(L, 8\)"),
        (lambda: from_module(language()).run("the"), PromptError, r"shape \(L, 8\)"),
        (lambda: from_module(language()).explain(TABLE * np.nan), PromptError, "NaN"),
    ],
)
def test_bad_input_is_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call()
