import json
import tracemalloc
import warnings

import pytest

import headwise as hw
from headwise_models._datasets.lines import MOST_CHARACTERS
from headwise_models._datasets.prompt_file import PromptFile
from models.datasets.files import write

CLEAN = [("Hello, café", {"id": "1"}), ('say "a;b"\nnow', {"id": "2"})]
COMMAS = 'id,prompt\n1,"Hello, café"\n2,"say ""a;b""\nnow"\n'
SEMICOLONS = 'id;prompt\n1;Hello, café\n2;"say ""a;b""\nnow"\n'


def read(name, content, **options):
    """(prompt, fields) for a good row, and (line, fault) for a bad one."""
    with warnings.catch_warnings(action="ignore"), PromptFile(write(name, content), **options).rows() as rows:
        return [(row.prompt, row.fields) if row.error is None else (row.line, row.error) for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        COMMAS,
        SEMICOLONS,
        "\ufeff" + COMMAS.replace("\n", "\r\n"),
        COMMAS.replace("\n", "\r"),
        COMMAS.rstrip(),
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace("id;", "id\t").replace("1;", "1\t").replace("2;", "2\t"),
        "Survey, second wave\n" + COMMAS,
        "Prompts;\nExported;2024\n;\n" + SEMICOLONS + ";\n;\n",
        "\n\n" + COMMAS.replace("\n2", "\n\n,\n2"),
        COMMAS.replace("prompt", " TEXT "),
        COMMAS.replace("id,prompt", '"id","Prompt"'),
        COMMAS.replace("id,", "id, ").replace("1,", "1, ").replace("2,", "2, "),
        COMMAS.replace("\n2", "\n\ufeffid,prompt\n2"),
        ',id,prompt,,\n,1,"Hello, café",,\n,2,"say ""a;b""\nnow",,\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(content):
    assert read("in.CSV", content) == CLEAN


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "mac_roman"])
def test_another_encoding_is_read_when_named_and_reported_when_not(encoding):
    assert read("in.csv", COMMAS.encode(encoding), encoding=encoding) == CLEAN
    try:
        message = read("in.csv", COMMAS.encode(encoding))[0][1]
    except hw.FormatError as error:
        message = str(error)
    assert "--encoding" in message


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("in.txt", '\ufeff  a, "b" \r\n\r\n \r\n# c\u2028d', [('  a, "b"', {}), ("# c\u2028d", {})]),
        ("in.csv", 'text\na, b; c\n"d, e"\n', [("a, b; c", {}), ("d, e", {})]),
        ("in.csv", "text,prompt\na,b\n", [("b", {"text": "a"})]),
        ("in.csv", 'prompt,"gold\nlabel"\na,b\n', [("a", {"gold\nlabel": "b"})]),
        ("in.csv", ",x,x,prompt,y\n0,007,2,a\n", [("a", {"column 1": "0", "x": "007", "x (column 3)": "2", "y": ""})]),
        ("in.jsonl", '\ufeff{"Text": "a", "n": [NaN, 1e999]}\r\n\r\n"b"', [("a", {"n": [None, "1e999"]}), ("b", {})]),
        ("in.jsonl", '{"prompt": [1, 2]}\n[3]\n', [([1, 2], {}), ([3], {})]),
    ],
)
def test_values_come_out_as_they_were_meant(name, content, expected):
    assert read(name, content) == expected


def test_options_choose_the_column_the_format_and_ids():
    assert read("in.txt", "Q\tprompt\na\tb\n", column="q", format="tsv") == [("a", {"prompt": "b"})]
    assert read("in.txt", "text\na\n", format="text") == [("text", {}), ("a", {})]
    assert read("in.txt", "1 2\n[3, 4]\n", ids=True) == [([1, 2], {}), ([3, 4], {})]


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("in.csv", b"2,a, b", "3 cells, and the header has 2"),
        ("in.csv", b'2,"a" b', "quote"),
        ("in.csv", b"2,  ", "empty"),
        ("in.csv", b"2", "empty"),
        ("in.csv", b"2,caf\xe9", "--encoding"),
        ("in.csv", b"2,a\0b", "NUL"),
        ("in.csv", b"2," + b"a" * MOST_CHARACTERS, "limit of 1,000,000"),
        ("in.jsonl", b'{"prompt": "a"', "not JSON"),
        ("in.jsonl", b'{"id": 2}', "no field 'prompt' or 'text'"),
        ("in.jsonl", b'{"prompt": null}', "empty"),
        ("in.jsonl", b'{"prompt": 7}', "got 7"),
        ("in.jsonl", b'{"prompt": [1, true]}', "got [1, true]"),
        ("in.jsonl", b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_row_costs_only_itself(name, bad, cause):
    if name == "in.csv":
        before, after = b"id,prompt\n1,a\n", b'\n3,b\n4,"c"\n'
    else:
        before, after = b'\n"a"\n', b'\n"b"\n"c"\n'
    first, (line, fault), *rest = read(name, before + bad + after)
    assert [prompt for prompt, _ in (first, *rest)] == ["a", "b", "c"]
    assert line == 3
    assert cause in fault


def test_an_oversized_line_is_never_held_whole():
    source = PromptFile(write("in.txt", "a" * MOST_CHARACTERS + "\n" + "b" * 30 * MOST_CHARACTERS + "\nc"))
    tracemalloc.start()
    with source.rows() as rows:
        faults = [row.error for row in rows]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert faults == [None, "it is longer than the limit of 1,000,000 characters", None]
    assert peak < 10 * MOST_CHARACTERS


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("in.csv", "", {}, "no prompts"),
        ("in.csv", "id,prompt\n", {}, "no prompts"),
        ("in.csv", "id,question\n1,a\n", {}, "first line is 'id,question'.*--column"),
        ("in.csv", "question,kind\nWhy?,text\nHow?,text\n", {}, "no column 'prompt' or 'text'"),
        ("in.csv", "prompt,prompt\na,b\n", {}, "two columns"),
        ("in.csv", "prompt\na\n", {"column": "q"}, "no column 'q'"),
        ("in.jsonl", '{"q": "a"}\n', {}, r"line 1 has \['q'\]"),
        ("in.json", json.dumps({"prompt": "a"}, indent=1), {}, "one JSON object"),
        ("in.txt", "id\tprompt\n1\ta\n", {}, "--input-format"),
        ("in.txt", '{"prompt": "a"}\n', {}, "--input-format"),
        ("in.txt", "a\n", {"column": "q"}, "--input-format"),
        ("in.txt", "東京\n大阪\n".encode("utf-16"), {}, "--encoding"),
        ("in.txt", "abc", {"encoding": "utf-16"}, "not utf-16 text"),
        ("in.txt", "a", {"encoding": "klingon"}, "not a text encoding"),
        ("in.tsv", 'text\tn\n"Hi," I said\t1\n', {}, "line 2.*--input-format unquoted"),
        ("in.xlsx", "PK", {}, "save or unpack it as CSV"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(name, content, options, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        read(name, content, **options)


@pytest.mark.parametrize(
    ("content", "message"), [("Title\nprompt\na\n", "header is on line 2"), ("prompt\na \n", "line 2.*ends in a space")]
)
def test_what_might_be_a_mistake_gets_a_warning(content, message):
    with pytest.warns(UserWarning, match=message):
        assert PromptFile(write("in.csv", content)).count() == 1
