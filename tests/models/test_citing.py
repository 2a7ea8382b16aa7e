"""`cite`, and one answer against another, on tiny random models."""

import json
import shutil

import numpy as np
import pytest
import torch

from headwise_models import Explanation, PromptError, load
from support import relative_error, run_command
from tiny_models import edit_json, save_tiny

PASSAGES = ["Red is warm. Café é.", "Sky <b>is</b> blue.\n\nSo is 東京", "Grass"]
QUESTION, ANSWER = "Which?", "Red. It is."


def prompt_of(passages):
    return "\n\n".join(["Answer the question from these passages.", *passages, f"Question: {QUESTION}\nAnswer:"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("citing")
    return folder, save_tiny("Llama", folder, max_position_embeddings=256).double()


@pytest.fixture(scope="module")
def model(saved):
    return load(saved[0], dtype="float64")


def test_relevance_is_that_of_the_answer_summed_over_each_part(model):
    c, text = model.cite(QUESTION, PASSAGES, ANSWER), prompt_of(PASSAGES)
    e = model.explain_answer(text, " " + ANSWER)
    assert (c.answer, c.drops, [s.text for s in c.sentences]) == (ANSWER, None, ["Red.", "It is."])

    def over(part, rows=slice(None)):  # one token for each byte
        start = text.encode().index(part.encode())
        return e.matrix[rows, start : start + len(part.encode())].sum()

    assert len(c.sources) == 5
    for source in c.sources:
        assert PASSAGES[source.passage][source.start : source.end] == source.text
        assert source.relevance == pytest.approx(over(source.text))
    assert c.passage_relevance == pytest.approx([over(passage) for passage in PASSAGES])
    assert c.ranking == np.argsort(-c.passage_relevance).tolist()
    for sentence, rows in zip(c.sentences, (slice(6), slice(6, None)), strict=True):
        assert sentence.sources[0].relevance == pytest.approx(max(over(s.text, rows) for s in c.sources))


def test_drops_equal_those_of_transformers(saved, model):
    def log_probabilities(passages):
        ids = model.tokenizer.encode(prompt_of(passages) + " " + ANSWER)
        found = saved[1](torch.tensor([ids])).logits[0, :-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        return found[-len(ANSWER) - 1 :].detach().numpy()

    c, whole = model.cite(QUESTION, PASSAGES, ANSWER, check=True), log_probabilities(PASSAGES)
    without = {i: (whole - log_probabilities(PASSAGES[:i] + PASSAGES[i + 1 :])).sum() for i in range(3)}
    assert c.drops == pytest.approx(without, abs=1e-5)
    source = c.sentences[1].sources[0]
    rest = [text for passage in PASSAGES if (text := passage.replace(source.text, "").strip())]
    assert source.drop == pytest.approx((whole - log_probabilities(rest))[6:].sum(), abs=1e-5)


def test_a_chat_template_is_used_and_the_answer_is_generated(saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "chat")
    edit_json(folder / "tokenizer_config.json", chat_template="U: {{ messages[0].content }} A:")
    model, asked = load(folder, dtype="float64"), prompt_of(PASSAGES).removesuffix("\nAnswer:")
    c, e = model.cite(QUESTION, PASSAGES, max_new_tokens=4), model.explain_answer(asked, chat=True, max_new_tokens=4)
    assert c.answer == e.answer.strip()
    assert c.passage_relevance[2] == pytest.approx(e.relevance_of("Grass"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((QUESTION, []), "no passages"),
        ((QUESTION, "Grass"), "must be a list of texts"),
        ((QUESTION, ["a", " "]), r"passages\[1\]"),
        ((" ", ["a"]), "the question"),
        ((QUESTION, ["a"], " "), "the answer"),
        ((QUESTION, ["a" * 300]), "context of 256"),
    ],
)
def test_bad_input_is_named(model, arguments, message):
    with pytest.raises(PromptError, match=message):
        model.cite(*arguments)


def test_the_command_reads_files_as_people_save_them(saved, model, tmp_path):
    files = [tmp_path / f"{index}.txt" for index in range(3)]
    for file, text in zip(files, PASSAGES, strict=True):
        file.write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    arguments = ("cite", saved[0], QUESTION, *files, "--answer", ANSWER, "--check", "--dtype", "float64")
    found = json.loads(run_command(*arguments, "--json", "--html", tmp_path / "page.html").stdout)
    assert found == model.cite(QUESTION, PASSAGES, ANSWER, check=True).to_dict()
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;b&gt;is" in page
    assert "<b>" not in page
    assert f"{found['drops'][0]:+.2f}" in run_command(*arguments).stdout
    files[0].write_bytes(b"caf\xe9")
    refused = run_command(*arguments)
    assert (refused.exit_code, "--encoding" in refused.stderr) == (2, True)


def test_a_contrast_is_one_answer_less_the_other_over_the_prompt(saved, model, tmp_path):
    ours, other = (model.explain_answer("Which?", answer, per_token=False) for answer in (" Red", " Green"))
    e = model.explain_answer("Which?", " Red", contrast=" Green")
    assert ("".join(e.tokens), e.answer, e.contrast) == ("Which?", " Red", " Green")
    assert relative_error(e.relevance, ours.relevance[:6] - other.relevance[:6]) < 1e-12
    assert e.score == pytest.approx(ours.score - other.score) == sum(vars(e.account).values())
    assert Explanation.from_dict(e.to_dict()).to_dict() == e.to_dict()
    files = ("--html", tmp_path / "a.html", "--png", tmp_path / "a.png")
    shown = run_command("explain", saved[0], "Which?", "--answer", " Red", "--contrast", " Green", "--account", *files)
    assert "Green" in shown.stdout
    assert f"{abs(e.account.answers):.3f}" in shown.stdout
    with pytest.raises(PromptError, match="must differ"):
        model.explain_answer("Which?", " Red", contrast=" Red")
