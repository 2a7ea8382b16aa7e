import json
import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tokenizers import Tokenizer

import headwise as hw
from headwise_models import PromptError, evaluate, load
from headwise_models._evaluation.deletion import deleted_parts
from headwise_models._evaluation.methods import METHODS, Case, rankers
from headwise_models._evaluation.prompts import short_prompts
from headwise_models._evaluation.samples import sample_of
from headwise_models._running.forward import scores
from models.heads.restated import save_classifier
from support import relative_error, run_command
from tiny_models import LLAMA_SIZES, save_byte_tokenizer, save_random, save_tiny

PROMPTS = ["the cat sat", "a dog", "hello w!"]
FOR_TEXT = [name for name in METHODS if name != "center"]


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    """The folder of each family, and transformers' model of it."""
    folders = {family: tmp_path_factory.mktemp(family) for family in ("Llama", "GPT2", "Bert")}
    made = {family: save_tiny(family, folders[family]) for family in ("Llama", "GPT2")}
    config = transformers.BertConfig(**{k: v for k, v in LLAMA_SIZES.items() if "key_value" not in k}, num_labels=3)
    made["Bert"] = save_random(transformers.BertForSequenceClassification, config, folders["Bert"])
    save_byte_tokenizer(folders["Bert"])
    for peer in made.values():
        peer.set_attn_implementation("eager")
    return {family: (folders[family], made[family]) for family in folders}


@pytest.fixture(scope="module")
def model(peers):
    return load(peers["Llama"][0])


def restated_curves(model, peer, prompt, deletion, steps):
    """One prompt's curves, with one pass of transformers for each point."""
    explained = model.explain(prompt)
    x = peer.get_input_embeddings()(torch.tensor(explained.token_ids)).detach().requires_grad_()

    def score(embeddings):
        logits = peer(inputs_embeds=embeddings[None]).logits[0]
        logits = logits if logits.ndim == 1 else logits[-1]
        return logits[explained.target_id] - logits.mean()

    def without(kept):
        return score(x * kept[:, None] if deletion == "zero" else x[kept] if kept.any() else x[-1:]).item()

    def gradient_at(scale):
        return torch.autograd.grad(score(point := x * scale), point)[0]

    rolled = identity = torch.eye(len(x))
    for weights in peer(inputs_embeds=x[None], output_attentions=True).attentions:
        rolled = (weights[0].mean(0) + identity) / 2 @ rolled
    relevance = {
        "attnlrp": explained.relevance,
        "cplrp": model.explain(prompt, attention="cplrp").relevance,
        "reslrp": model.explain(prompt, residual_gamma=1).relevance,
        "mine": model.explain(prompt, attention="cplrp", residual_gamma=3).relevance,
        "gradient_x_input": (gradient_at(1) * x).sum(-1),
        "integrated_gradients": (sum(gradient_at((step + 0.5) / 16) for step in range(16)) * x).sum(-1),
        "occlusion": np.array([-without(row == 0) for row in identity]),
        "recency": np.arange(len(x)),
        "rollout": rolled[0 if hasattr(model, "labels") else -1],
    }

    def curve(order):
        for step in range(steps + 1):
            gone = order[: math.floor(step * len(x) / steps + 0.5)]
            yield without(torch.tensor([place not in gone for place in range(len(x))]))

    orders = {name: sorted(range(len(x)), key=values.tolist().__getitem__) for name, values in relevance.items()}
    return {name: np.array([list(curve(rising[::-1])), list(curve(rising))]) for name, rising in orders.items()}


@pytest.mark.parametrize("deletion", ["zero", "remove"])
@pytest.mark.parametrize("family", ["Llama", "GPT2", "Bert"])
def test_curves_match_a_plain_loop_over_transformers(peers, family, deletion):
    folder, peer = peers[family]
    model = load(folder)
    variants, prompts = {"mine": {"attention": "cplrp", "residual_gamma": 3}}, ["the cat", "a dog"]
    found = evaluate(model, prompts, methods=FOR_TEXT, variants=variants, deletion=deletion, steps=4)
    assert found.methods == ["mine", *FOR_TEXT]
    for row, prompt in enumerate(prompts):
        for method, expected in restated_curves(model, peer, prompt, deletion, 4).items():
            curves = np.array([found.most_first[method][row], found.least_first[method][row]])
            assert relative_error(curves, expected) < 1e-4, method


def test_devices_agree_and_a_method_alone_gives_what_it_does_among_the_rest(peers, model, device):
    expected, other = evaluate(model, PROMPTS, methods=FOR_TEXT, steps=3), load(peers["Llama"][0], device=device)
    for method in FOR_TEXT:
        found = evaluate(other, PROMPTS, methods=[method], steps=3)
        assert relative_error(found.most_first[method], expected.most_first[method]) < 1e-4


def test_integrated_gradients_add_up_to_the_fall_of_the_score(peers, monkeypatch):
    monkeypatch.setattr("headwise_models._evaluation.methods.INTEGRATION_STEPS", 200)
    model = load(peers["GPT2"][0], dtype="float64")
    sample = sample_of(model.pipeline, "the cat")
    (whole,), (rank,) = (
        scores(model.pipeline, [sample.request]),
        rankers([sample], FOR_TEXT[4:5], None, None, "zero").values(),
    )
    curve = evaluate(model, ["the cat"] * 2, methods=["random"], steps=2).most_first["random"][0]
    assert rank([Case(sample, whole, [0])])[0].sum() == pytest.approx(curve[0] - curve[-1], rel=1e-3)


def test_deleting_up_to_half_gives_the_first_half_of_the_curves(model):
    whole, half = evaluate(model, PROMPTS, steps=4), evaluate(model, PROMPTS, steps=2, up_to=0.5)
    assert half.methods == ["attnlrp", "reslrp", "cplrp", "gradient_x_input", "rollout", "recency", "random"]
    assert half.fractions.tolist() == [0, 0.25, 0.5]
    assert "up to 50%" in half.caption
    for method in half.methods:
        assert relative_error(half.least_first[method], whole.least_first[method][:, :3]) < 1e-4


def test_more_versions_of_a_prompt_than_run_at_once(model, monkeypatch):
    expected = evaluate(model, PROMPTS, methods=["occlusion", "random"])
    monkeypatch.setattr("headwise_models._evaluation.deletion._ROWS", 3)
    found = evaluate(model, PROMPTS, methods=["occlusion", "random"])
    assert relative_error(found.most_first["occlusion"], expected.most_first["occlusion"]) < 1e-4


def test_the_seed_changes_the_random_order_alone(model):
    first, again, other = (evaluate(model, PROMPTS, seed=seed) for seed in (0, 0, 1))
    assert first.to_dict() == again.to_dict()
    assert first.gap("random").mean != pytest.approx(other.gap("random").mean)
    assert first.gap("attnlrp").mean == pytest.approx(other.gap("attnlrp").mean, rel=1e-4)


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=12), st.integers(2, 15))
def test_deletion_is_nested_and_follows_the_ranking(tokens, steps):
    relevance, deletable = map(np.array, zip(*tokens, strict=True))
    for sign, kept in zip((1, -1), ~deleted_parts(relevance, deletable, np.arange(steps + 1) / steps), strict=True):
        assert kept[0].all()
        assert (kept[-1] == ~deletable).all()
        assert (kept[1:] <= kept[:-1]).all()
        for step, row in enumerate(kept):
            assert abs((~row).sum() - step / steps * deletable.sum()) <= 0.5 + 1e-9
            assert min(sign * relevance[~row], default=3) >= max(sign * relevance[row & deletable], default=-3)


def test_special_tokens_are_never_deleted(tmp_path):
    save_tiny("Llama", tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["#"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    model = load(tmp_path)
    found = evaluate(model, ["#abc", "de#"], targets=["x", "x"], deletion="remove")
    assert found.most_first["random"][:, -1] == pytest.approx([model.explain("#", target="x").score] * 2, rel=1e-4)
    with pytest.raises(PromptError, match="at least 2 tokens"):
        evaluate(model, ["#a", "abc"])


def test_rollout_is_left_out_where_layers_have_no_attention_weights(tmp_path):
    recurrent = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
    save_tiny("Qwen3_5Text", tmp_path, head_dim=8, layer_types=["linear_attention", "full_attention"], **recurrent)
    assert "rollout" not in evaluate(load(tmp_path), PROMPTS, steps=2).methods
    with pytest.raises(hw.ConfigError, match="recurrent layers"):
        evaluate(load(tmp_path), PROMPTS, methods=["rollout"])


def test_rollout_is_refused_before_its_weights_fill_the_memory(model, monkeypatch):
    monkeypatch.setattr("headwise_models._evaluation.rollout.MAX_ATTENTION_WEIGHTS", 1000)
    with pytest.raises(hw.ConfigError, match="11 tokens are too many"):
        evaluate(model, PROMPTS, methods=["rollout"])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["abc"], {}, "at least 2 prompts"),
        ("prompts.txt", {}, "list"),
        (PROMPTS, {"methods": ["lime"]}, "'lime'"),
        (PROMPTS, {"methods": "attnlrp"}, "list"),
        (PROMPTS, {"steps": 10**9}, "at most 1000"),
        (PROMPTS, {"methods": []}, "one or more"),
        (PROMPTS, {"methods": ["center"]}, "center for an image"),
        (PROMPTS, {"up_to": 50}, "up_to"),
        (PROMPTS, {"up_to": float("nan")}, "up_to"),
        (PROMPTS, {"score": "loss"}, "'loss'"),
        (PROMPTS, {"variants": {"mine": 1}}, "variants must map"),
        (PROMPTS, {"variants": {"random": {}}}, "names no method"),
        (PROMPTS, {"variants": {"mine": {"target": 3}}}, "'target'"),
        (PROMPTS, {"variants": {"mine": {"gamma": 1}}}, "reads images"),
        (PROMPTS, {"evidence": ["cat"]}, "one entry for each"),
        (PROMPTS, {"evidence": ["cat", "cat", None]}, r"prompts\[1\]: the evidence: 'cat' is not in"),
        (PROMPTS, {"evidence": ["at", None, None]}, "2 times"),
        (PROMPTS, {"evidence": [(0, 99), None, None]}, "does not lie within"),
        (PROMPTS, {"evidence": [[], None, None]}, "a text, or a span"),
        (PROMPTS, {"chat": True}, "no chat template"),
        (PROMPTS, {"deletion": "mask"}, "'mask'"),
        (PROMPTS, {"contrasts": ["a"] * 3}, "needs a target"),
    ],
)
def test_bad_arguments_are_named(model, prompts, options, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        evaluate(model, prompts, **options)


def test_the_command_reports_a_bad_row_and_agrees_with_the_function(peers, model, tmp_path):
    (tmp_path / "in.csv").write_text("Text;t;c\nthe cat sat;x;y\na;x;y\na dog;p;q\n")
    options = ("--input", tmp_path / "in.csv", "--target-column", "t", "--contrast-column", "c")
    ran = run_command("evaluate", peers["Llama"][0], *options, "--json", "--png", tmp_path / "curves.png")
    assert ran.exit_code == 1
    assert "line 3: the prompt needs at least 2 tokens" in ran.stderr
    expected = evaluate(model, PROMPTS[:2], targets=["x", "p"], contrasts=["y", "q"])
    assert json.loads(ran.stdout) == expected.to_dict()
    alone = model.explain("a dog", target="p", contrast="q")
    assert expected.most_first["random"][1, 0] == pytest.approx(alone.score, rel=1e-4)
    colours = {colour for _, colour in Image.open(tmp_path / "curves.png").convert("RGB").getcolors(1 << 24)}
    assert {(0xD5, 0x5E, 0x00), (0x00, 0x72, 0xB2), (0x00, 0x9E, 0x73)} <= colours


def test_the_command_takes_pairs(tmp_path):
    save_classifier("Bert", tmp_path)
    (tmp_path / "in.csv").write_text("text,other\nthe film,was good\ngood,\nbad film,the cafe was bad\n")
    ran = run_command("evaluate", tmp_path, "--input", tmp_path / "in.csv", "--pair-column", "other", "--json")
    assert "line 3: its pair" in ran.stderr
    expected = evaluate(load(tmp_path), ["the film", "bad film"], pairs=["was good", "the cafe was bad"])
    assert json.loads(ran.stdout) == expected.to_dict()


def test_the_table_shows_each_gap_and_lead_on_the_short_prompts(peers, model):
    ran = run_command("evaluate", peers["Llama"][0], "--limit", 3, "--method", "cplrp", "--method", "random")
    expected = evaluate(model, short_prompts()[:3], methods=["cplrp", "random"])
    (row,) = (line for line in ran.stdout.splitlines() if line.startswith("random"))
    assert "{:.2f} [{:.2f}, {:.2f}]".format(*expected.gap("random")) in row
    assert row.endswith("{:+.2f} [{:.2f}, {:.2f}]".format(*expected.difference("cplrp", "random")))
    assert len(set(short_prompts())) == 120


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--png=gone/a.png", "cannot write"),
        ("--input=gone.csv", "cannot read"),
        ("--ids", "needs --input"),
        ("--pair-column=b", "needs --input"),
        ("--lengths 100 200", "needs --long"),
        ("--long a.jpg", "only one of"),
        ("a.png --png=a.png", "the same file"),
    ],
)
def test_bad_options_are_refused_before_a_model_is_loaded(option, message):
    ran = run_command("evaluate", "./no such model", *option.split())
    assert ran.exit_code == 2
    assert message in ran.stderr
