import functools
import gc
import itertools
import json
import shutil
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise_models import DatasetSummary, explain_dataset, load
from headwise_models._datasets.batching import TOKENS_PER_ROW, batches
from headwise_models._datasets.prompt_file import Row
from models.datasets.files import results, write, write_prompts
from support import relative_error, run_command
from tiny_models import save_byte_tokenizer, save_random


def assert_same(result, explanation):
    expected = explanation.to_dict()
    assert (result["tokens"], result.get("target_id")) == (expected["tokens"], expected.get("target_id"))
    for name in ("relevance", "layer_relevance", "head_relevance"):
        assert relative_error(np.array(result[name]), np.array(expected[name])) < 1e-4


def test_each_row_equals_its_own_single_run(checkpoint, device):
    model, prompts = load(checkpoint, device=device), write_prompts(20)
    assert explain_dataset(model, "in.jsonl", "out.jsonl", batch_size=4) == DatasetSummary(rows=20, resumed=0, bad=0)
    for index, (result, prompt) in enumerate(zip(results(), prompts, strict=True)):
        assert (result["row"], result["prompt"], result["fields"]) == (index + 1, prompt, {"id": index})
        assert_same(result, model.explain(prompt))


@given(st.lists(st.integers(1, 500), min_size=1, max_size=40), st.integers(1, 8))
def test_batches_hold_each_row_once_within_their_limits(lengths, size):
    rows = [Row(number, number, "a" * length, {}) for number, length in enumerate(lengths)]
    planned = batches(rows, size, lambda row: len(row.prompt))
    assert sorted(row.number for batch in planned for row in batch) == list(range(len(rows)))
    for batch in planned:
        padded = len(batch) * max(len(row.prompt) for row in batch)
        assert len(batch) == 1 or (len(batch) <= size and padded <= size * TOKENS_PER_ROW)
        assert padded <= sum(1.5 * len(row.prompt) + 8 for row in batch)


def test_a_rows_own_fields_cannot_clash_with_ours(model):
    own = {"score": "high", "error": 1, "row": None, "run": [], "fields": {"tokens": 3}}
    explain_dataset(model, write("in.jsonl", json.dumps({"prompt": "abc", **own})), "out.jsonl")
    (result,) = results()
    assert result["fields"] == own
    assert "error" not in result
    assert result["score"] == pytest.approx(model.explain("abc").score)


def test_a_file_from_excel_gives_the_same_bytes_as_a_clean_one(model):
    explain_dataset(model, write("clean.csv", 'id,prompt\n1,"a, b"\n2,é\n'), "clean.jsonl")
    with pytest.warns(UserWarning, match="header is on line 3"):
        explain_dataset(model, write("x.csv", "\ufeffMine;\r\n;\r\nid;Prompt\r\n1;a, b\r\n;\r\n2;é\r\n"), "out.jsonl")
    assert Path("out.jsonl").read_bytes() == Path("clean.jsonl").read_bytes()


def test_rows_that_the_model_refuses_cost_only_themselves(checkpoint, model):
    rows = [
        {"prompt": "abc", "want": "x", "not": "y"},
        {"prompt": "a" * 129},
        {"prompt": "abc", "want": "\x1b[2J"},
        {"prompt": "abd", "want": "x", "not": "x"},
        {"prompt": "ab\ud800"},
        {"prompt": [999]},
        {"prompt": "<script>\x1b[31m", "want": ""},
    ]
    write("in.jsonl", "\n".join(map(json.dumps, rows)))
    options = ("--input", "in.jsonl", "--output", "out.jsonl", "--target-column", "WANT", "--contrast-column", "not")
    ran = run_command("explain", checkpoint, *options, "--json")
    assert ran.exit_code == 1
    assert json.loads(ran.stdout) == {"format_version": 1, "rows": 7, "resumed": 0, "bad": 5}
    first, *bad, last = results()
    causes = ["context of 128", "not one", "must differ", "not valid Unicode", "outside the vocabulary"]
    for line, (result, cause) in enumerate(zip(bad, causes, strict=True), 2):
        assert result["line"] == line
        assert cause in result["error"]
        assert f"in.jsonl, line {line}: " in ran.stderr
    assert "\x1b" not in ran.stderr + Path("out.jsonl").read_text()
    assert_same(first, model.explain("abc", target="x", contrast="y"))
    assert_same(last, model.explain(rows[-1]["prompt"]))
    assert run_command("explain", checkpoint, *options).exit_code == 1  # the bad rows are still there


@pytest.mark.parametrize(
    ("arguments", "single"),
    [
        (["--attention", "cplrp", "--target", "z"], lambda m, p: m.explain(p, attention="cplrp", target="z")),
        (["--score", "logit", "--recompute"], lambda m, p: m.explain(p, score="logit")),
        (["--chat"], lambda m, p: m.explain(f"<user>{p}<assistant>")),
        (["--system", "S"], lambda m, p: m.explain(f"<system>S<user>{p}<assistant>")),
        (["--generate", "2"], lambda m, p: m.explain_answer(p, max_new_tokens=2)),
        (["--answer-column", "reply"], lambda m, p: m.explain_answer(p, p.upper())),
        (["--answer", "ok", "--span"], lambda m, p: m.explain_answer(p, "ok")),
    ],
)
def test_options_apply_to_each_row(checkpoint, model, arguments, single):
    ran = run_command("explain", checkpoint, "--input", write("in.csv", "text,reply\nabc,ABC\nde,DE\n"), *arguments)
    assert ran.exit_code == 0, ran.stderr
    for line, prompt in zip(ran.stdout.splitlines(), ("abc", "de"), strict=True):
        assert_same(json.loads(line), single(model, prompt))


def test_a_number_beside_a_text_is_a_token_id_only_if_that_is_said(model):
    rows = write("in.jsonl", '{"text": "2+2=", "y": 4}\n{"text": "2+2=", "y": "4"}\n{"text": [5, 6], "y": 4}')
    explain_dataset(model, rows, "out.jsonl", target_column="y")
    number, text, ids = results()
    assert ("--ids" in number["error"], text["target"], ids["target_id"]) == (True, "4", 4)
    explain_dataset(model, write("in.jsonl", '{"text": "2+2=", "y": 4}'), "ids.jsonl", target_column="y", ids=True)
    assert results("ids.jsonl")[0]["target_id"] == 4


def test_a_prompt_that_equals_its_only_heading_is_not_lost_in_silence(model):
    explain_dataset(model, write("in.csv", "text\na\ntext\nb\n"), "out.jsonl")
    assert ["error" in result for result in results()] == [False, True, False]


def test_ids_and_conversations_are_prompts_too(model):
    explain_dataset(model, write("in.csv", "prompt,t\n5 6 7,9\n"), "ids.jsonl", ids=True, target_column="t")
    assert_same(results("ids.jsonl")[0], model.explain([5, 6, 7], target=9))
    explain_dataset(model, write("in.jsonl", '{"prompt": [{"role": "user", "content": "a"}]}'), "out.jsonl")
    assert_same(results()[0], model.explain("<user>a<assistant>"))


def test_a_classifier_takes_its_labels_from_a_column(tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, intermediate_size=8, id2label={0: "no", 1: "yes"})
    save_random(transformers.BertForSequenceClassification, config, tmp_path)
    save_byte_tokenizer(tmp_path)
    write("in.csv", "text,label\nabc,YES\nde,0\n")
    assert (
        run_command("explain", tmp_path, "--input", "in.csv", "--output", "o", "--target-column", "label").exit_code
        == 0
    )
    for result, prompt, label in zip(results("o"), ("abc", "de"), ("yes", "no"), strict=True):
        assert_same(result, load(tmp_path).explain(prompt, target=label))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("abc --output out.jsonl", "--output needs --input"),
        ("--input gone.csv --output out.jsonl", "cannot read gone.csv"),
        ("--input . --output out.jsonl", "cannot read ."),
        ("--input in.txt --output gone/out.jsonl", "cannot write gone/out.jsonl"),
        ("--input in.txt --output .", "not a plain file"),
        ("--input in.txt --output ./in.txt --overwrite", "is the input file"),
        ("--input in.txt --output out.jsonl --target abc", "not one"),
        ("--input in.txt --output out.jsonl --target-column t", "no column 't'"),
        ("--input in.txt --output out.jsonl --target a --target-column t", "not both"),
        ("--input in.txt --output out.jsonl --target a --answer-column t", "no target"),
    ],
)
def test_what_is_wrong_for_every_row_is_said_once(checkpoint, arguments, message):
    write("in.txt", "abc\n")
    ran = run_command("explain", checkpoint, *arguments.split())
    assert (ran.exit_code, ran.stdout) == (2, "")
    assert message in ran.stderr
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"in.txt": "abc\n"}


def test_a_missing_chat_template_is_one_error(checkpoint):
    folder = shutil.copytree(checkpoint, "plain", ignore=shutil.ignore_patterns("*.jinja"))
    ran = run_command("explain", folder, "--input", write("in.txt", "a\nb\n"), "--chat")
    assert (ran.exit_code, ran.stdout, ran.stderr.count("no chat template")) == (2, "", 1)


def test_an_unknown_option_or_model_is_refused(model):
    with pytest.raises(hw.ConfigError, match="atention is not an option"):
        explain_dataset(model, "in.txt", None, atention="cplrp")
    with pytest.raises(hw.ConfigError, match="loaded language model"):
        explain_dataset("gpt2", "in.txt", None)


def test_memory_does_not_grow_with_the_number_of_prompts(model, monkeypatch):
    held, calls, explain_batch = [], itertools.count(), model.explain_batch

    def measured(prompts, **options):
        if next(calls) in (8, 40):
            gc.collect()  # it also empties Python's free lists, which fill slowly up to a fixed size
            held.append(tracemalloc.get_traced_memory()[0])
        return explain_batch(prompts, **options)

    monkeypatch.setattr(model, "explain_batch", measured)
    tracemalloc.start()
    explain_dataset(model, write("in.txt", "abcdefgh\n" * 700), "out.jsonl")
    tracemalloc.stop()
    assert (held[1] - held[0]) / (32 * 16) < 50  # bytes for each row between them; to keep a row takes over 200


class CupyOutOfMemoryError(MemoryError):
    pass


def fail(error):
    raise error


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.empty(1 << 60, np.uint8),
        lambda: torch.empty(1 << 60, dtype=torch.uint8),
        lambda: fail(torch.OutOfMemoryError("HIP has no room")),
        lambda: fail(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")),
        lambda: fail(CupyOutOfMemoryError()),
    ],
)
def test_a_row_that_runs_out_of_memory_costs_only_itself(model, monkeypatch, allocate):
    explain_batch, arrays = model.explain_batch, []

    @functools.wraps(explain_batch)
    def limited(prompts, **options):
        assert not any(array() is not None for array in arrays)  # the failed attempt has let go of its own
        if "huge" in prompts or len(prompts) > 2:
            arrays.append(weakref.ref(_held := np.zeros(1)))
            allocate()
        return explain_batch(prompts, **options)

    monkeypatch.setattr(model, "explain_batch", limited)
    write("in.txt", "ab\ncd\n\nhuge\nef\ngh\n")
    assert explain_dataset(model, "in.txt", "out.jsonl") == DatasetSummary(rows=5, resumed=0, bad=1)
    assert (results()[2]["line"], "ran out of memory" in results()[2]["error"]) == (4, True)
    assert explain_dataset(model, "in.txt", "out.jsonl").resumed == 5


def test_another_failure_stops_the_run(model, monkeypatch):
    broken = functools.wraps(model.explain_batch)(lambda *_, **__: fail(RuntimeError("device lost")))
    monkeypatch.setattr(model, "explain_batch", broken)
    with pytest.raises(RuntimeError, match="device lost"):
        explain_dataset(model, write("in.txt", "ab\n"), "out.jsonl")
