"""Results as CSV."""

import csv
import json
from pathlib import Path

import pytest

import headwise as hw
from headwise_models import explain_dataset, load
from headwise_models._datasets import csv_results
from headwise_models._datasets.results import read_results
from models.datasets.files import results, write, write_prompts
from support import ROOT, run_command


def table(name="out.csv", delimiter=","):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.TSV", "\t")])
def test_a_table_says_what_the_lines_say(model, name, delimiter):
    write("in.csv", 'id,prompt,score\n007,"ab, ""c""\nd",high\n2,é,\n3,' + "a" * 200 + ",\n")
    for output in (name, "out.jsonl"):
        assert explain_dataset(model, "in.csv", output).bad == 1
    rows, lines = table(name, delimiter), results()
    assert [row["prompt"] for row in rows] == [line["prompt"] for line in lines]
    assert [float(row["score"]) for row in rows[:2]] == pytest.approx([line["score"] for line in lines[:2]], rel=1e-5)
    assert (rows[0]["id"], rows[0]["score (input)"], rows[2]["error"]) == ("007", "high", lines[2]["error"])


def test_text_stays_text(model):
    formulas = ["=1+1", "+cmd|x", "-a", "@SUM(A1)", " =2", "\t=3"]
    write("in.jsonl", "".join(json.dumps({"prompt": text, "=head": text, "n": -2}) + "\n" for text in formulas))
    explain_dataset(model, "in.jsonl", "out.csv")
    for row, text in zip(table(), formulas, strict=True):
        assert (row["prompt"], row["'=head"], row["n"]) == (f"'{text}", f"'{text}", "-2")
        texts = (cell for name, cell in row.items() if name not in ("score", "n"))
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in texts)


def test_a_table_cut_anywhere_is_finished_to_the_same_bytes(model):
    write_prompts(5)
    explain_dataset(model, "in.jsonl", "whole.csv", batch_size=1)
    whole = Path("whole.csv").read_bytes()
    for size in (2, 20, *range(150, len(whole), len(whole) // 7), len(whole) - 1, len(whole)):
        explain_dataset(model, "in.jsonl", write("out.csv", whole[:size]), batch_size=1)
        assert Path("out.csv").read_bytes() == whole, size


def test_another_input_or_another_file_is_refused_and_left_alone(model):
    explain_dataset(model, write("in.txt", "ab\n"), "out.csv")
    write("mine.csv", "row,prompt\n1,ab\n")
    for name in ("out.csv", "mine.csv"):
        before = Path(name).read_bytes()
        with pytest.raises(hw.FormatError, match="--overwrite"):
            explain_dataset(model, write("in.txt", "ac\n"), name)
        assert Path(name).read_bytes() == before


def test_json_lines_under_the_name_of_a_table_are_not_added_to(model):
    explain_dataset(model, write("in.txt", "ab\n"), "out.jsonl")
    Path("out.jsonl").rename("out.csv")
    with pytest.raises(hw.FormatError, match=r"holds JSON Lines, so rename it to end in \.jsonl"):
        explain_dataset(model, write("in.txt", "ab\ncd\n"), "out.csv")


def test_a_cell_with_any_delimiter_is_quoted(model):
    write("in.jsonl", json.dumps({"prompt": "a;=1+1;b", "x;=2": "c\t=3", "y": "d,=4|=5"}))
    for name in ("out.csv", "out.tsv"):
        explain_dataset(model, "in.jsonl", name)
        text = Path(name).read_text("utf-8")
        assert all(f'"{cell}"' in text for cell in ("a;=1+1;b", "x;=2", "c\t=3", "d,=4|=5"))


@pytest.mark.parametrize("first", [0, 100])
def test_a_field_that_first_comes_late_is_kept(model, first):
    rows = [{"prompt": "a", "n": n} for n in range(102)]
    rows[first]["note"], rows[101]["last"] = 'a,"b"\nc', "z"
    lines = [json.dumps(row) + "\n" for row in rows]
    explain_dataset(model, write("in.jsonl", "".join(lines)), "whole.csv")
    found = table("whole.csv")
    assert list(found[0])[-4:] == ["n", "note", "last", "headwise_result"]
    assert [(row["n"], row["note"], row["last"]) for row in found] == [
        (str(row["n"]), row.get("note", ""), row.get("last", "")) for row in rows
    ]
    explain_dataset(model, write("start.jsonl", "".join(lines[:64])), "out.csv")
    assert explain_dataset(model, "in.jsonl", "out.csv").resumed == 64
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_an_explanation_that_is_too_long_for_a_cell_goes_on_in_others(model, monkeypatch):
    monkeypatch.setattr(csv_results, "_LONGEST_CELL", 700)
    write("in.txt", "a\n" + "-=" * 50 + "\n")
    explain_dataset(model, "in.txt", "out.csv")
    explain_dataset(model, "in.txt", "out.jsonl")
    assert max(len(cell) for row in table() for cell in row.values()) == 701
    with read_results("out.csv") as read:
        for found, expected in zip(read(), results(), strict=True):
            assert (found["fields"], found["tokens"]) == ({}, expected["tokens"])
            assert found["relevance"] == pytest.approx(expected["relevance"], rel=1e-5)
    assert explain_dataset(model, "in.txt", "out.csv").resumed == 2


@pytest.mark.parametrize("name", ["out.parquet", "out.XLSX", "out.jsonl.gz", "out.html"])
def test_a_name_that_promises_another_format_is_refused(model, name):
    write("in.txt", "ab\n")
    with pytest.raises(hw.ConfigError, match=r"name a \.jsonl, \.csv or \.tsv file"):
        explain_dataset(model, "in.txt", name)
    assert "cannot be written as" in run_command("explain", "no model", "--input", "in.txt", "--output", name).stderr
    assert not Path(name).exists()
    explain_dataset(model, "in.txt", "out.jsonl")
    Path("out.jsonl").rename(name)  # as version 0.2.0 left it
    assert explain_dataset(model, "in.txt", name).resumed == 1


def test_a_table_of_version_1_still_resumes():
    kept = ROOT / "tests" / "data" / "results_v1"
    write("out.csv", b"".join((kept / "results.csv").read_bytes().splitlines(True)[:3]))
    assert explain_dataset(load(kept), kept / "prompts.csv", "out.csv", ids=True, attention="cplrp").resumed == 2
    old, new = table(kept / "results.csv"), table()
    assert (new[:2], list(new[2])) == (old[:2], list(old[2]))
    assert float(new[2]["score"]) == pytest.approx(float(old[2]["score"]), rel=1e-4)
