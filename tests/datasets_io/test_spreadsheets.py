"""Results as CSV."""

import csv
import json
from pathlib import Path

import pytest

import headwise as hw
from datasets_io.files import results, write, write_prompts
from headwise_models import explain_dataset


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


def test_json_lines_that_an_earlier_release_wrote_to_a_csv_name_go_on_as_such(model):
    explain_dataset(model, write("in.txt", "ab\n"), "out.jsonl")
    Path("out.jsonl").rename("out.csv")
    with pytest.warns(UserWarning, match="JSON Lines"):
        assert explain_dataset(model, write("in.txt", "ab\ncd\n"), "out.csv").resumed == 1
    assert [result["prompt"] for result in results("out.csv")] == ["ab", "cd"]
