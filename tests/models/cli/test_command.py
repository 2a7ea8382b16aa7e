"""`headwise explain`, for every kind of model."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import transformers
from PIL import Image

from headwise_models import load
from support import run_command
from tiny_models import save_byte_tokenizer, save_random

pytestmark = pytest.mark.filterwarnings("ignore:matplotlib has no font")
_COLOUR = {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm", "NO_COLOR": None}
_SIZES = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 16}


@pytest.fixture(scope="module")
def paths(llama, tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("classifiers"), {"id2label": {0: "cold", 1: "\x1b[2Jwarm"}}
    bert = transformers.BertConfig(vocab_size=256, **labels, **_SIZES)
    save_random(transformers.BertForSequenceClassification, bert, folder / "bert")
    save_byte_tokenizer(folder / "bert")
    vit = transformers.ViTConfig(image_size=16, patch_size=4, **labels, **_SIZES)
    save_random(transformers.ViTForImageClassification, vit, folder / "vit")
    (folder / "vit" / "preprocessor_config.json").write_text('{"size": 16}')
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)).save(folder / "photo.png")
    (folder / "rows.txt").write_text("ab\ncde\n")
    return {"LM": llama, "BERT": folder / "bert", "VIT": folder / "vit"} | {
        "PHOTO": folder / "photo.png",
        "ROWS": folder / "rows.txt",
    }


@pytest.fixture
def explain(paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HEADWISE_DEVICE", "numpy")
    return lambda line, *more, **options: run_command(
        "explain", *(paths.get(word, word) for word in line.split()), *more, **options
    )


def table(printed, heading):
    block = next(block for block in printed.split("\n\n") if re.match(heading, block))
    return [re.split(r"\s{2,}", line) for line in block.splitlines()[1:]]


@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("ab --attention-maps", lambda m: m.explain("ab", attention_maps=True)),
        ("ab --chat", lambda m: m.explain("ab", chat=True)),
        ("ab --system c", lambda m: m.explain([{"role": "system", "content": "c"}, {"role": "user", "content": "ab"}])),
        ("ab --answer ,d --score logit", lambda m: m.explain_answer("ab", ",d", score="logit")),
        ("--ids 1,2 --answer 3,4 --span", lambda m: m.explain_answer([1, 2], [3, 4], per_token=False)),
        ("ab --generate 3 --attention cplrp", lambda m: m.explain_answer("ab", max_new_tokens=3, attention="cplrp")),
    ],
)
def test_json_is_what_python_gives(explain, model, line, call):
    assert json.loads(explain(f"LM {line} --json").stdout) == call(model).to_dict()


def test_the_tables_hold_the_numbers(explain, model):
    e, printed = model.explain("ab cd", attention_maps=True), explain("LM --words --account --layers", "ab cd").stdout
    assert f"= {e.account.tokens:.3f} tokens" in printed
    words = {row[1]: float(row[2]) for row in table(printed, "position +word")}
    assert words == pytest.approx({"'ab'": e.word_relevance[0], "' cd'": e.word_relevance[1]}, abs=1e-4)
    totals = [float(row[1]) for row in table(printed, "layer +relevance")]
    assert totals == pytest.approx(e.layer_relevance.sum(axis=1), abs=1e-4)
    layer, head, value = e.top_heads(1)[0]
    first = table(explain("LM --attention-maps", "ab cd").stdout, "layer +head")[0]
    assert first[:3] == [str(layer), str(head), f"{value:+.4f}"]
    assert first[3].startswith(repr(e.tokens[e.attention_maps[layer][head, -1].argmax()]))


def test_an_answer_lists_each_token(explain, model):
    e, result = model.explain_answer("a.", ",d"), explain("LM a. --answer ,d")
    rows = table(result.stdout, "position +answer")
    assert [row[:2] for row in rows] == [["2", "','"], ["3", "'d'"]]
    assert rows[1][3].startswith(repr(e.tokens[np.abs(e.matrix[1]).argmax()]))


@pytest.mark.parametrize("colour", [False, True])
def test_hostile_text_stays_text_in_every_table(explain, hostile, colour):
    for arguments in (("LM --layers --attention-maps --answer", hostile), ("BERT --target 1 --words",)):
        printed = explain(*arguments, hostile, env=_COLOUR if colour else {}, color=colour).stdout
        plain = re.sub(r"\x1b\[[\d;]*m", "", printed)
        assert (plain != printed) == colour
        assert "[red]\\x1b]0;title\\x07" in plain
        assert not re.search("[\x07\x1b\u202e]", plain)


def test_pages_and_pictures_for_texts(explain, tmp_path):
    for line in ("LM ab --generate 2", "LM a --answer ! --span --attention-maps", "BERT ab --attention-maps"):
        assert explain(f"{line} --html a.html --png a.png").exit_code == 0
        assert (tmp_path / "a.html").read_text(encoding="utf-8").startswith("<!doctype html>")
        assert Image.open(tmp_path / "a.png").format == "PNG"
        assert sorted(file.name for file in tmp_path.iterdir()) == ["a.html", "a.png"]


def test_classifiers(explain, paths, tmp_path):
    expected = load(paths["BERT"], device="numpy").explain("ab", target="cold")
    assert json.loads(explain("BERT ab --target COLD --json").stdout) == expected.to_dict()
    seen = load(paths["VIT"], device="numpy").explain(paths["PHOTO"], target=0, gamma=0.5)
    assert json.loads(explain("VIT --image PHOTO --target cold --gamma 0.5 --json").stdout) == seen.to_dict()
    printed = explain(
        "VIT --image PHOTO --target cold --gamma 0.5 --heads --account --layers --png a.png --html a.html"
    ).stdout
    row, column, _ = table(printed, "row +column")[0]
    assert abs(seen.relevance[int(row), int(column)]) == np.abs(seen.relevance).max()
    assert len(table(printed, "layer +head")) == 6
    totals = [float(row[1]) for row in table(printed, "layer +relevance")]
    assert totals == pytest.approx(seen.layer_relevance.sum(axis=(1, 2)), abs=1e-4)
    assert "data:image/jpeg" in (tmp_path / "a.html").read_text(encoding="utf-8")
    assert Image.open(tmp_path / "a.png").format == "PNG"
    for columns, cells in (("80", 16), ("5", 4)):
        coloured = explain("VIT --image PHOTO", env=_COLOUR | {"COLUMNS": columns}).stdout
        assert coloured.split("\n\n")[0].count("48;2;") == cells
    refused = run_command("generate", paths["BERT"], "ab")
    assert (refused.exit_code, "cannot generate" in refused.stderr) == (2, True)


@pytest.mark.parametrize("options", ["--chat --target x", "--system s", "--generate 2 --span", "--answer ,b"])
def test_a_dataset_takes_the_options_of_one_prompt(explain, options):
    lines = [json.loads(line) for line in explain(f"LM --input ROWS {options}").stdout.splitlines()]
    for line, prompt in zip(lines, ("ab", "cde"), strict=True):
        alone = json.loads(explain(f"LM {prompt} {options} --json").stdout)
        assert line["relevance"] == pytest.approx(alone["relevance"], abs=1e-4)
        assert (line.get("matrix") is None) == (alone.get("matrix") is None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        # The model "absent" is never reached.
        ("./absent a --html no/page.html", "cannot write no/page.html"),
        ("./absent a --html ~nobody-here/a", "cannot write"),
        ("./absent a --png .", "is a folder"),
        ("./absent a --png new/", "is a folder"),
        ("./absent a --png a --html ./a", "name the same file"),
        ("./absent --image PHOTO --png PHOTO", "name the same file"),
        ("./absent --image nothing.png", "does not exist"),
        ("./absent a --span", "--span needs --answer or --generate"),
        ("./absent a --answer b --generate 2", "--generate does not go with --answer"),
        ("./absent a --generate 2 --target b", "--target is for one token"),
        ("./absent --ids 1 --chat", "--chat needs a text"),
        ("./absent --ids 1 --system a", "--system needs a text"),
        ("./absent --ids 1 --answer b", "--ids takes whole numbers"),
        ("./absent a --gamma 1", "--gamma needs --image"),
        ("VIT a --image PHOTO", "TEXT does not go with"),
        ("./absent --audio nothing.wav", "does not exist"),
        ("./absent a --input ROWS", "TEXT is for one prompt"),
        ("./absent --input ROWS --html a", "--html is for one prompt"),
        ("LM --image PHOTO", "reads no image"),
        ("LM a --answer= --html a", "the answer is empty"),
        ("VIT a", "takes --image FILE"),
        ("BERT a --chat", "--chat needs a language model"),
        ("BERT a --generate 2", "--generate needs a language model"),
    ],
)
def test_what_does_not_apply_is_refused_and_writes_nothing(explain, tmp_path, line, message):
    result = explain(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_plain_command_imports_nothing_for_pictures_or_templates(llama):
    command = [sys.executable, "-X", "importtime", "-m", "headwise", "explain", llama, "ab", "--heads"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "tokenizers" in imported
    assert not {"jinja2", "matplotlib", "PIL", "torch"} & set(imported)
