"""A .json file that is one array of rows."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import headwise as hw
from headwise_models import explain_dataset
from headwise_models._datasets.prompt_file import PromptFile
from models.datasets.files import results, write

ROWS = [{"id": 1, "prompt": "a, [b]"}, {"id": 2, "prompt": 'é "c"\n'}]


def prompts_of(name):
    with PromptFile(name, None, None, "utf-8", False).rows() as rows:
        return [row.prompt for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "\ufeff" + json.dumps(ROWS, indent=1).replace("\n", "\r\n") + "\r\n",
    ],
    ids=["one line", "indented", "windows"],
)
def test_an_array_gives_the_bytes_that_lines_give(model, text):
    explain_dataset(model, write("in.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS)), "clean.jsonl")
    explain_dataset(model, write("in.json", text), "out.jsonl")
    assert Path("out.jsonl").read_bytes() == Path("clean.jsonl").read_bytes()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(st.sampled_from('a[]{},"\\\né'), min_size=1).map("x{}x".format), min_size=1), st.booleans())
def test_any_prompts_come_back(prompts, indented):
    text = json.dumps([{"prompt": prompt} for prompt in prompts], indent=2 if indented else None)
    assert prompts_of(write("in.json", text)) == prompts


def test_an_array_far_longer_than_a_line_may_be():
    prompts = [f"{index} " + "x" * 900 for index in range(6000)]
    assert prompts_of(write("in.json", json.dumps([{"prompt": prompt} for prompt in prompts]))) == prompts


def test_lines_of_token_ids_are_no_array_of_rows():
    assert prompts_of(write("in.json", "[1, 2, 3]\n[4, 5]\n")) == [[1, 2, 3], [4, 5]]


def test_an_entry_that_is_no_row_costs_only_itself(model):
    assert explain_dataset(model, write("in.json", '[\n{"prompt": "a"},\n{"id": 2},\n"c"]'), "out.jsonl").bad == 1
    assert [result.get("line") for result in results()] == [None, 3, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"prompt": "a"},\n{"prompt": "b"', "line 2: it is not JSON"),
        ('[{"prompt": "a"}\n{"prompt": "b"}]', "line 2: .*expected ','"),
        ('[\n{"prompt": "a"}]\n[]', "more follows the array"),
        ('{\n"data": []}', "one JSON object"),
    ],
)
def test_broken_syntax_is_named(text, message):
    with pytest.raises(hw.FormatError, match=message):
        prompts_of(write("in.json", text))
