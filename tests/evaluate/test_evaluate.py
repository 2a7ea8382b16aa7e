import json
import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from tokenizers import Tokenizer

import headwise as hw
from headwise_models import Evaluation, PromptError, evaluate, load
from headwise_models._evaluation.deletion import built_in_prompts, kept_tokens
from headwise_models._evaluation.wording import METHODS
from support import relative_error, run_command
from tiny_models import LLAMA_SIZES, save_byte_tokenizer, save_random, save_tiny

PROMPTS = ["the cat sat", "a dog", "hello w!"]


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

    rolled = identity = torch.eye(len(x))
    for weights in peer(inputs_embeds=x[None], output_attentions=True).attentions:
        rolled = (weights[0].mean(0) + identity) / 2 @ rolled
    relevance = {
        "attnlrp": explained.relevance,
        "cplrp": model.explain(prompt, attention="cplrp").relevance,
        "gradient_x_input": (torch.autograd.grad(score(x), x)[0] * x).sum(-1),
        "rollout": rolled[0 if hasattr(model, "labels") else -1],
    }

    def curve(order):
        for step in range(steps + 1):
            gone = order[: math.floor(step * len(x) / steps + 0.5)]
            kept = torch.tensor([place not in gone for place in range(len(x))])
            yield score(x * kept[:, None] if deletion == "zero" else x[kept] if kept.any() else x[-1:]).item()

    orders = {name: sorted(range(len(x)), key=values.tolist().__getitem__) for name, values in relevance.items()}
    return {name: np.array([list(curve(rising[::-1])), list(curve(rising))]) for name, rising in orders.items()}


@pytest.mark.parametrize("deletion", ["zero", "remove"])
@pytest.mark.parametrize("family", ["Llama", "GPT2", "Bert"])
def test_curves_match_a_plain_loop_over_transformers(peers, family, deletion):
    folder, peer = peers[family]
    model = load(folder)
    found = evaluate(model, PROMPTS, deletion=deletion, steps=4)
    for row, prompt in enumerate(PROMPTS):
        for method, expected in restated_curves(model, peer, prompt, deletion, 4).items():
            curves = np.array([found.most_first[method][row], found.least_first[method][row]])
            assert relative_error(curves, expected) < 1e-4, method


def test_devices_agree_and_a_method_alone_gives_what_it_does_among_the_rest(peers, model, device):
    expected = evaluate(model, PROMPTS)
    for method in METHODS:
        found = evaluate(load(peers["Llama"][0], device=device), PROMPTS, methods=[method])
        assert relative_error(found.most_first[method], expected.most_first[method]) < 1e-4


def test_the_seed_changes_the_random_order_alone(model):
    first, again, other = (evaluate(model, PROMPTS, seed=seed) for seed in (0, 0, 1))
    assert first.to_dict() == again.to_dict()
    assert first.gap("random").mean != pytest.approx(other.gap("random").mean)
    assert first.gap("attnlrp").mean == pytest.approx(other.gap("attnlrp").mean, rel=1e-4)


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), min_size=1, max_size=12), st.integers(2, 15))
def test_deletion_is_nested_and_follows_the_ranking(tokens, steps):
    relevance, deletable = map(np.array, zip(*tokens, strict=True))
    for sign, kept in zip((1, -1), kept_tokens(relevance, deletable, steps), strict=True):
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


def test_intervals_match_students_and_differences_are_paired(rng):
    shared = rng.normal(2, 3, size=300)
    gaps = {"attnlrp": shared + rng.normal(0.2, 0.3, size=300), "cplrp": shared}
    result = Evaluation(
        model="m",
        score_kind="logit",
        deletion="zero",
        seed=0,
        most_first={method: np.zeros((300, 3)) for method in gaps},
        least_first={method: np.outer(values, [0, 2, 0]) for method, values in gaps.items()},  # triangles
    )
    lead = result.difference("attnlrp", "cplrp")
    for found, values in ((result.gap("cplrp"), shared), (lead, gaps["attnlrp"] - shared)):
        expected = stats.ttest_1samp(values, 0).confidence_interval()
        assert found.mean == pytest.approx(values.mean())
        assert found[1:] == pytest.approx(expected, abs=0.05 * (expected.high - expected.low))
    assert lead.low > 0
    assert result.gap("attnlrp").low < result.gap("cplrp").high


def test_rollout_is_left_out_where_layers_have_no_attention_weights(tmp_path):
    recurrent = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
    save_tiny("Qwen3_5Text", tmp_path, head_dim=8, layer_types=["linear_attention", "full_attention"], **recurrent)
    with pytest.warns(UserWarning, match="recurrent layers"):
        assert evaluate(load(tmp_path), PROMPTS, steps=2).methods == ["attnlrp", "cplrp", "gradient_x_input", "random"]
    with pytest.raises(hw.ConfigError, match="recurrent layers"):
        evaluate(load(tmp_path), PROMPTS, methods=["rollout"])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["abc"], {}, "at least 2 prompts"),
        ("prompts.txt", {}, "list"),
        (PROMPTS, {"methods": ["lime"]}, "'lime'"),
        (PROMPTS, {"methods": "attnlrp"}, "list"),
        (PROMPTS, {"steps": 10**9}, "at most 1000"),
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


def test_the_table_shows_each_gap_and_lead_on_the_built_in_prompts(peers, model):
    ran = run_command("evaluate", peers["Llama"][0], "--limit", 3, "--method", "cplrp", "--method", "random")
    expected = evaluate(model, built_in_prompts()[:3], methods=["cplrp", "random"])
    (row,) = (line for line in ran.stdout.splitlines() if line.startswith("random"))
    assert "{:.2f} [{:.2f}, {:.2f}]".format(*expected.gap("random")) in row
    assert row.endswith("{:+.2f} [{:.2f}, {:.2f}]".format(*expected.difference("cplrp", "random")))
    assert len(set(built_in_prompts())) == 120


@pytest.mark.parametrize(
    ("option", "message"),
    [("--png=gone/a.png", "cannot write"), ("--input=gone.csv", "cannot read"), ("--ids", "needs")],
)
def test_bad_options_are_refused_before_a_model_is_loaded(option, message):
    ran = run_command("evaluate", "./no such model", option)
    assert ran.exit_code == 2
    assert message in ran.stderr
