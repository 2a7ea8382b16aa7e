"""`headwise report`."""

import json
import re
import shutil

import pytest
import transformers

from headwise_models import Circuit, explain_dataset, load
from headwise_models._datasets.results import read_results
from headwise_models._report import dataset
from support import ROOT, run_command
from tiny_models import LLAMA_SIZES, save_byte_tokenizer, save_random

TEXTS = ["good film", "bad film", "a dull plot", "so so", "fine", "not bad at all", "x y z", "why"]
WRONG = [2, 5]
REVIEWS = ROOT / "tests/data/results_v1/reviews_results.csv"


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


def test_labels_that_are_none_of_many_are_refused(tmp_path):
    results = stored_reviews()
    for result in results:
        result["rivals"] = [[f"other {number}", 0.0] for number in range(5)]
        result["fields"]["label"] = "happy"
    (tmp_path / "many.jsonl").write_text("".join(json.dumps(result) + "\n" for result in results))
    assert "labels include" in run_command("report", tmp_path / "many.jsonl", "--label-column", "label").stderr


def stored_reviews():
    with read_results(str(REVIEWS)) as read:
        return [result for result in read() if "error" not in result]


@pytest.fixture
def reviews(show, tmp_path):
    """The page of 60 short reviews, of which DistilBERT gets 7 wrong. Their labels are model-labelled."""
    report(REVIEWS, "--label-column", "label", "--html", tmp_path / "r.html")
    return show((tmp_path / "r.html").read_text("utf-8"))


def test_a_table_of_version_1_gives_the_report_of_version_1():
    stored = json.loads(REVIEWS.with_name("reviews_report.json").read_text())
    assert stored.items() <= report(REVIEWS, "--label-column", "label").items()


def test_a_column_is_in_the_page_only_if_it_is_asked_for(tmp_path):
    page = tmp_path / "r.html"
    report(REVIEWS, "--label-column", "label", "--html", page)
    assert not any(text in page.read_text("utf-8") for text in ("example.com", "email", str(REVIEWS.parent)))
    report(REVIEWS, "--html", page, "--show-column", "Email")
    assert "reader1@example.com" in page.read_text("utf-8")
    assert "no column 'mail'" in run_command("report", REVIEWS, "--html", page, "--show-column", "mail").stderr


def test_the_strongest_words_lead_and_not_the_commonest(reviews):
    words = {}
    for shown in map(json.loads, reviews.each(".hw-pushes button", "dataset.filter")):
        words.setdefault(shown["subject"].strip("“”"), []).extend(filter(None, [shown.get("toward")]))
    assert (words["POSITIVE"][0], words["NEGATIVE"][0]) == ("wonderful", "dull")
    assert not {"the", "is", "was"} & {*words["POSITIVE"], *words["NEGATIVE"]}
    assert not set(words["POSITIVE"]) & set(words["NEGATIVE"])


def find(page, text):
    page.value("document.querySelector('.hw-find').focus(), document.querySelector('.hw-find').select()")
    page.call("Input.insertText", text=text)
    return [int(re.match(r"Row (\d+)", summary)[1]) for summary in page.each("article summary")]


def test_find_looks_in_the_users_text_and_the_labels(reviews):
    def rows(has):
        return [result["row"] for result in stored_reviews() if has(result)]

    assert find(reviews, "sep") == rows(lambda result: "separate" in result["prompt"]) != []
    assert find(reviews, "dull ") == rows(lambda result: "dull" in result["prompt"]) != []
    negative = rows(lambda result: "NEGATIVE" in (result["prediction"], result["fields"]["label"].upper()))
    assert find(reviews, "NEGATIVE") == negative != []
    reviews.click(".hw-wrong")
    assert find(reviews, "the") == rows(
        lambda r: "the" in r["prompt"].lower() and r["prediction"] != r["fields"]["label"].upper()
    )


def test_back_keeps_the_place(reviews):
    def place():
        reviews.value("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return reviews.each(".hw-showing"), reviews.each("article details", "open"), reviews.value("scrollY")

    def back():
        reviews.value("new Promise((done) => (addEventListener('popstate', done, {once: true}), history.back()))")

    reviews.resize(700, 400)
    reviews.click(".hw-reset")
    reviews.click(".hw-more")
    reviews.click("article summary", 55)
    deep = place()
    assert (deep[1].index(True), deep[2] > 2000) == (55, True)
    reviews.events.clear()
    reviews.call("Page.reload")  # as a return from another page does
    reviews.wait_for("Page.loadEventFired")
    assert place() == deep

    reviews.hover(".hw-pushes button")
    words = place()
    reviews.click(".hw-pushes button")
    assert place()[0] != words[0]
    back()
    assert place() == words


@pytest.mark.parametrize("copies", [5, pytest.param(1667, marks=pytest.mark.large)])
def test_totals_are_over_all_rows_and_the_page_holds_some(show, tmp_path, monkeypatch, copies):
    most = dataset.MOST_ROWS if copies > 5 else 40
    monkeypatch.setattr(dataset, "MOST_ROWS", most)
    with (tmp_path / "big.jsonl").open("w") as file:
        for number, result in enumerate(stored_reviews() * copies, 1):
            print(json.dumps(result | {"row": number}), file=file)
    found = report(tmp_path / "big.jsonl", "--label-column", "label", "--html", tmp_path / "r.html")
    assert (found["explained"], len(found["mistakes"])) == (60 * copies, 7 * copies)
    assert (tmp_path / "r.html").stat().st_size < 30_000 + 1000 * most
    page = show((tmp_path / "r.html").read_text("utf-8"))
    assert page.each("h2") == [f"The model is right on {53 * copies:,} of {60 * copies:,} rows (88.3%)."]
    assert f"of the {most} rows in this page" in page.each(".hw-showing")[0]
    assert find(page, "the")[-1] > 240
    for index in range(len(page.each("[data-filter]"))):
        page.click("[data-filter]", index)
        assert page.each("article")


def test_long_rows_bound_the_page_too(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "MOST_TOKENS", 100)
    report(REVIEWS, "--html", tmp_path / "r.html")
    rows = json.loads(re.search(r'application/json">(.*?)</script>', (tmp_path / "r.html").read_text("utf-8"))[1])[
        "rows"
    ]
    assert 80 < sum(len(row["texts"]) for row in rows) <= 100


def test_a_name_that_a_terminal_would_act_on_is_escaped(tmp_path):
    name, stored = "m\x1b[2J\u202eabc", json.loads((ROOT / "tests/data/json_v1/circuit.json").read_text())
    Circuit.from_dict(stored | {"model": name}).save_html(tmp_path / "c.html")
    shown = [(tmp_path / "c.html").read_text("utf-8")]
    shown += [run_command(*line, color=True).stderr for line in (["report", "a", name], ["explain", name, "a"])]
    assert all("m\\x1b[2J\\u202eabc" in text and "\x1b" not in text and "\u202e" not in text for text in shown)
