"""`headwise report`."""

import json
import shutil

import pytest
import transformers

from headwise_models import explain_dataset, load
from support import ROOT, run_command
from tiny_models import LLAMA_SIZES, save_byte_tokenizer, save_random

TEXTS = ["good film", "bad film", "a dull plot", "so so", "fine", "not bad at all", "x y z", "why"]
WRONG = [2, 5]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    config = transformers.LlamaConfig(**LLAMA_SIZES, id2label={0: "no", 1: "yes"}, pad_token_id=0)
    save_random(transformers.LlamaForSequenceClassification, config, folder)
    save_byte_tokenizer(folder)
    return load(folder, device="numpy")


@pytest.fixture
def explained(classifier, tmp_path, monkeypatch):
    """Writes results whose labels are the predictions, but in the rows `WRONG`."""
    monkeypatch.chdir(tmp_path)

    def write(output="out.jsonl", spell=("no", "yes"), texts=TEXTS, **options):
        ids = [e.prediction_id for e in classifier.explain_batch(texts)]
        labels = [spell[index ^ (number in WRONG)] for number, index in enumerate(ids, 1)]
        rows = [{"text": text, "gold": label} for text, label in zip(texts, labels, strict=True)]
        (tmp_path / "in.json").write_text(json.dumps([*rows, {"text": "", "gold": spell[0]}]))
        return explain_dataset(classifier, "in.json", output, **options)

    return write


def report(*arguments):
    done = run_command("report", *arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
@pytest.mark.parametrize("spell", [("no", "yes"), ("NO ", "Yes"), (0, 1), ("0.0", "1.0"), (False, True)])
def test_accuracy_and_mistakes(explained, output, spell):
    explained(output, spell)
    found = report(output, "--label-column", "gold")
    assert (found["accuracy"], found["mistakes"], found["explained"], found["left_out"]) == (0.75, WRONG, 8, 1)


def test_a_row_whose_contrast_is_its_prediction_is_explained_without_one(explained, classifier, tmp_path):
    assert explained(contrast_column="gold").bad == 1
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()][:-1]
    assert [row["row"] for row in rows if row["contrast"] is not None] == WRONG
    for row, text in zip(rows, TEXTS, strict=True):
        assert row["score"] == pytest.approx(classifier.explain(text, contrast=row["contrast"]).score, abs=1e-5)


def test_what_cannot_be_reported_is_refused_by_name(explained, tmp_path):
    explained(spell=("cat", "dog"))
    before = (tmp_path / "out.jsonl").read_bytes()
    for arguments, message in (
        (["out.jsonl", "--label-column", "label"], "its columns are ['gold']"),
        (["out.jsonl", "--label-column", "gold"], "the model's labels are"),
        (["in.json"], "does not hold results"),
        (["missing.jsonl"], "missing.jsonl"),
        (["out.jsonl", "--html", "out.jsonl"], "RESULTS"),
    ):
        done = run_command("report", *arguments)
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_results_of_the_first_release_open(tmp_path, show):
    path = ROOT / "tests/data/results_v1/results.jsonl"
    good = [row for row in map(json.loads, path.read_text().splitlines()) if "error" not in row]
    assert report(shutil.copy(path, tmp_path), "--html", tmp_path / "r.html")["explained"] == len(good)
    assert len(show((tmp_path / "r.html").read_text()).each("article")) == len(good)


def test_the_page_opens_on_the_mistakes_and_a_word_finds_its_rows(explained, show, tmp_path, hostile):
    explained(texts=[*TEXTS[:-1], hostile[:120]])
    report("out.jsonl", "--label-column", "gold", "--html", "r.html")
    page = show((tmp_path / "r.html").read_text())
    assert page.each("h2") == ["The model is right on 6 of 8 rows (75.0%)."]
    assert page.each("article .hw-text") == [TEXTS[number - 1] for number in WRONG]
    page.click(".hw-reset")
    assert page.each("article .hw-text") == [*TEXTS[:-1], hostile[:120]]
    assert page.value("window.hacked") is None
    word = json.loads(page.each(".hw-pushes button", "dataset.filter")[0])["toward"]
    page.click(".hw-pushes button")
    shown = page.each("article .hw-text")
    assert len(shown) == int(page.each(".hw-pushes small")[0][1:])
    assert all(word in text for text in shown)


def test_labels_that_count_from_one_are_refused_and_minus_one_is_no_label(explained):
    explained(spell=(1, 2))
    assert "count from 1" in run_command("report", "out.jsonl", "--label-column", "gold").stderr
    explained("other.jsonl", spell=(-1, 1))
    assert 0 < report("other.jsonl", "--label-column", "gold")["labelled"] < len(TEXTS)
