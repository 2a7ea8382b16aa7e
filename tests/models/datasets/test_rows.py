"""Generated files of n records: no more than n good rows come out, and each is one record."""

import csv
import datetime
import decimal
import io
import json
import random
import sys
from contextlib import suppress

import pyarrow
import pyarrow.parquet
import pytest

import headwise as hw
from headwise_models import explain_dataset, read_task
from headwise_models._datasets import csv_reader
from headwise_models._datasets.lines import MOST_CHARACTERS
from headwise_models._datasets.prompt_file import PromptFile
from models.datasets.files import results, write
from support import run_command


def good_rows(name, content, **options):
    """Those that come before any refusal, and whether there is one."""
    found, is_refused = [], False
    try:
        with PromptFile(write(name, content), **options).rows() as rows:
            found.extend(rows)
    except hw.FormatError:
        is_refused = True
    return [row for row in found if row.error is None], is_refused


def tables(pieces, count=400):
    """Each has a header, and records in which every cell starts with the record's own mark."""
    draw = random.Random(0)
    for _ in range(count):
        header = draw.choice([["text"], ["text", "label"], ["id", "text"], ["id", "text", "label"]])

        def cell(number):
            before, after = ("".join(draw.choices(pieces, k=draw.randint(0, 2))) for _ in range(2))
            return f"{before}<{number}>{after}."[: draw.choice([None, -1])]

        yield header, [[cell(number) for _ in header] for number in range(draw.randint(1, 5))]


def as_records(rows, header):
    return [[row.prompt if name == "text" else row.fields[name] for name in header] for row in rows]


def quoted(header, records, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([header, *records])
    return text.getvalue()


@pytest.mark.filterwarnings("ignore:.*ends in a space")
class TestTables:
    @pytest.mark.parametrize(("name", "delimiter"), [("in.csv", ","), ("in.csv", ";"), ("in.tsv", "\t")])
    def test_a_quoted_file_is_read_as_it_was_written(self, name, delimiter):
        for header, records in tables(['"', "\n", ",", ";", "\t", " ", "é"]):
            rows, is_refused = good_rows(name, text := quoted(header, records, delimiter))
            if is_refused and name == "in.tsv":
                rows, is_refused = good_rows(name, text, format="csv")
            assert (as_records(rows, header), is_refused) == (records, False)

    @pytest.mark.parametrize(("name", "delimiter"), [("in.tsv", "\t"), ("in.csv", "\t"), ("in.csv", "|")])
    def test_a_file_that_quotes_nothing_never_has_rows_joined(self, name, delimiter):
        for header, records in tables(['"', '"', ",", " "]):
            if len(header) > 1 or name == "in.tsv":  # one column under the name .csv is CSV
                text = "".join(delimiter.join(cells) + "\n" for cells in [header, *records])
                rows, is_refused = good_rows(name, text)
                assert is_refused or len(rows) == len(records), text
                assert all(cell.count("<") == 1 for cells in as_records(rows, header) for cell in cells), text
                assert as_records(good_rows(name, text, format="unquoted")[0], header) == records

    def test_a_quote_too_many_makes_up_no_row(self):
        draw = random.Random(0)
        for header, records in tables(["\n", "\nx,y", ",", " "], 1500):
            text = quoted(header, records)
            starts = [place for place in range(1, len(text)) if text[place] == "<"]
            place = draw.choice(starts)
            damaged = f'{text[:place]}"{text[place:]}'
            with suppress(csv.Error):
                list(csv.reader(io.StringIO(damaged), strict=True))
                continue  # it is another file, and a valid one
            rows, is_refused = good_rows("in.csv", damaged)
            if is_refused:
                continue
            cells = [cell for cells in as_records(rows, header) for cell in cells]
            assert len(rows) <= len(records), damaged
            assert all(cell.count("<") == 1 for cell in cells), damaged


def test_rows_that_quotes_seem_to_join():
    text = 'text\tlabel\n"I came.\t1\nI saw.\t0\nI left."\t1\n'
    with pytest.raises(hw.FormatError, match=r"line 2: quotes enclose.*--input-format unquoted"):
        PromptFile(write("in.tsv", text)).count()
    assert [row.prompt for row in good_rows("in.tsv", text, format="unquoted")[0]] == ['"I came.', "I saw.", 'I left."']


@pytest.mark.parametrize("cell", ["a line of some length, 1\n" * 50_000, "a" * MOST_CHARACTERS + "\nb,1\nc"], ids=len)
def test_a_cell_that_is_too_long_is_one_bad_row(cell):
    with PromptFile(write("in.csv", quoted(["text", "n"], [["a", 1], [cell, 2], ["b", 3]]))).rows() as rows:
        found = [(row.prompt, row.error) for row in rows]
    assert found == [("a", None), (None, "it is longer than the limit of 1,000,000 characters"), ("b", None)]


def test_a_quote_that_never_closes_is_refused_before_any_work(model, monkeypatch):
    write("in.csv", "text,n\n" + "a,1\n" * 200 + '"b,2\n' + "c,3\n" * 200)
    with pytest.raises(hw.FormatError, match="line 202: a cell starts with a quote"):
        explain_dataset(model, "in.csv", write("out.jsonl", "mine"), overwrite=True)
    monkeypatch.setattr(csv_reader, "MOST_SCANNED", 100)
    with pytest.raises(hw.FormatError, match="line 202: the row goes on for over 100 characters"):
        PromptFile("in.csv").count()


def test_json_that_is_spread_over_lines_makes_up_no_row():
    draw = random.Random(0)
    for _ in range(100):
        indents = [None, *draw.choices([None, 1, 2, "\t"], k=4)]
        records = [{"text": f"<{n}>", "more": [{"text": "no"}, "no", [1]][: draw.randint(0, 3)]} for n in range(5)]
        text = "".join(
            json.dumps(record, indent=indent) + "\n" for record, indent in zip(records, indents, strict=True)
        )
        with PromptFile(write("in.jsonl", text)).rows() as rows:
            assert [row.prompt for row in rows] == [None if indent else f"<{n}>" for n, indent in enumerate(indents)]


def test_a_named_column_is_looked_for_in_the_first_good_row(model):
    with pytest.raises(hw.FormatError, match="no column 'want' on line 3"):
        explain_dataset(model, write("in.csv", "text,n\n,1\na,2\n"), "out.jsonl", target_column="want")


def parquet(name, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), name, row_group_size=2)
    return name


def test_parquet_gives_the_results_of_json_lines(model, checkpoint):
    prompts = [*(f"é{index}" for index in range(70)), None]
    parquet("in.parquet", Text=prompts, label=list(range(71)))
    write("in.jsonl", "".join(json.dumps({"text": p, "label": n}) + "\n" for n, p in enumerate(prompts)))
    assert explain_dataset(model, "in.jsonl", "expected.jsonl").bad == 1
    assert run_command("explain", checkpoint, "--input", "in.parquet", "--output", "out.jsonl").exit_code == 1
    assert results() == results("expected.jsonl")


def test_parquets_own_types_become_plain_data(model):
    others = {"day": [datetime.date(2024, 2, 1)], "price": [decimal.Decimal("1.10")], "x": [float("nan")]}
    messages = [[{"role": "user", "content": "a"}]]
    parquet("in.parquet", messages=messages, image=[{"bytes": b"\x89PNG"}], **others)
    explain_dataset(model, "in.parquet", "out.jsonl", column="messages")
    assert "".join(results()[0]["tokens"]) == "<user>a<assistant>"
    assert results()[0]["fields"] == {"image": {"bytes": {"bytes": 4}}, "day": "2024-02-01", "price": "1.10", "x": None}


def test_parquet_that_cannot_be_read_says_why(monkeypatch):
    for name, message in ((parquet("a.parquet", q=["a"]), r"it has \['q'\]"), (write("b.parquet", "a"), "as Parquet")):
        with pytest.raises(hw.FormatError, match=message), PromptFile(name).rows():
            pass
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(hw.ConfigError, match="pip install pyarrow"):
        PromptFile("a.parquet").count()


def test_a_task_may_have_text_prompts_and_ids_as_targets(checkpoint):
    row = {"clean": "ab 1", "corrupt": "12", "target": 17, "contrast": 9}
    for task in (
        read_task(write("task.csv", "clean,corrupt,target,contrast\nab 1,12,17,9\n"), ids=True),
        read_task(write("task.jsonl", json.dumps(row))),
        read_task("task.jsonl", ids=True),
        read_task(parquet("task.parquet", **{name: [value] for name, value in row.items()})),
    ):
        assert {name: getattr(task, name)[0] for name in row} == row
    write("task.csv", "clean,corrupt,target\nab,cb,17\n")
    assert run_command("circuit", checkpoint, "task.csv", "--ids").exit_code == 0
    assert "for token ids, give --ids" in run_command("circuit", checkpoint, "task.csv").stderr


def test_one_mistyped_prompt_among_ids_is_not_taken_for_text():
    assert [row.prompt for row in good_rows("in.txt", "1 x\n2 3\n", ids=True)[0]] == [[2, 3]]


@pytest.mark.parametrize("name", ["contast", "Contrast token", "incorrect_idx"])
def test_a_column_that_seems_meant_as_the_contrast_is_not_passed_over(name):
    write("task.csv", f"clean,corrupt,target,{name}\nab,cb,q,r\n")
    with pytest.raises(hw.FormatError, match="name it with --contrast-column"):
        read_task("task.csv")
    assert read_task("task.csv", contrast_column=name).contrast == ("r",)
