import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import filelock
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import headwise as hw
from headwise_models import DatasetSummary, explain_dataset, load
from headwise_models._datasets.results import open_results
from models.datasets.files import results, write, write_prompts
from support import ROOT

OUTPUT = Path("out.jsonl")


@pytest.fixture
def whole(model):
    """The results of a run that nothing disturbed."""
    write_prompts(20)
    explain_dataset(model, "in.jsonl", OUTPUT, batch_size=2)
    return OUTPUT.read_bytes()


def test_cut_at_any_byte_it_ends_with_the_same_bytes(model, whole, rng):
    line_end = whole.index(b"\n", len(whole) // 2)
    for cut in (
        0,
        7,
        line_end,
        line_end + 1,
        line_end + 2,
        len(whole) - 1,
        len(whole),
        *rng.integers(len(whole), size=5),
    ):
        OUTPUT.write_bytes(whole[:cut])
        summary = explain_dataset(model, "in.jsonl", OUTPUT, batch_size=2)
        assert summary == DatasetSummary(rows=20, resumed=whole[:cut].count(b"\n"), bad=0)
        assert OUTPUT.read_bytes() == whole


def test_finished_rows_are_not_explained_again(model, whole, monkeypatch):
    seen, explain_batch = [], model.explain_batch
    monkeypatch.setattr(
        model, "explain_batch", lambda prompts, **k: seen.extend(prompts) or explain_batch(prompts, **k)
    )
    prompts = write_prompts(24)  # rows that are added at the end need no new start
    assert explain_dataset(model, "in.jsonl", OUTPUT, batch_size=1).resumed == 20
    assert sorted(seen) == sorted(prompts[20:])
    assert OUTPUT.read_bytes().startswith(whole)


def test_a_killed_run_resumes_and_a_second_run_is_kept_out(checkpoint, model):
    write_prompts(100)
    explain_dataset(model, "in.jsonl", "expected.jsonl")
    command = [sys.executable, "-m", "headwise", "explain", checkpoint, "--input", "-", "--input-format", "jsonl"]
    command += ["--output", OUTPUT]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        try:  # its input stays open, so it cannot finish before the kill
            process.stdin.write(Path("in.jsonl").read_bytes())
            process.stdin.flush()
            while not (OUTPUT.exists() and b"\n" in OUTPUT.read_bytes()):
                assert process.poll() is None
                time.sleep(0.05)
            with pytest.raises(hw.FileError, match="another run is writing"):
                explain_dataset(model, "in.jsonl", OUTPUT, overwrite=True)
        finally:
            process.kill()
    kept = OUTPUT.read_bytes().count(b"\n")
    assert 0 < kept < 100
    again = subprocess.run(command, input=Path("in.jsonl").read_bytes(), capture_output=True, check=True)
    assert f"100 rows ({kept} from an earlier run" in again.stderr.decode()
    assert OUTPUT.read_bytes() == Path("expected.jsonl").read_bytes()


def refused(model, message, source="in.jsonl", **options):
    before = OUTPUT.read_bytes()
    with pytest.raises(hw.FormatError, match=message):
        explain_dataset(model, source, OUTPUT, **options)
    assert OUTPUT.read_bytes() == before


def test_other_options_are_refused_unless_they_change_no_result(checkpoint, model, whole):
    OUTPUT.write_bytes(whole[: len(whole) // 2])
    refused(model, "attention was the default and is now 'cplrp'", attention="cplrp")
    refused(model, "target", target=0)
    refused(model, "chat", chat=True)
    refused(model, "exact", exact=hw.LRPConfig())
    refused(load(checkpoint, dtype="float64"), "dtype was 'float32'")
    moved = load(shutil.copytree(checkpoint, "moved"), device="reference")
    assert explain_dataset(moved, "in.jsonl", OUTPUT, recompute=True, score="centered", chat=False).resumed > 0
    OUTPUT.write_bytes(whole[: whole.index(b"\n")])
    refused(model, "other options", score="logit")


def test_other_weights_under_the_same_name_are_refused(checkpoint):
    write_prompts(2)
    explain_dataset(load(shutil.copytree(checkpoint, "model")), "in.jsonl", OUTPUT)
    tensors = load_file(checkpoint / "model.safetensors")
    tensors["model.norm.weight"][-1] += 0.01
    save_file(tensors, "model/model.safetensors")
    refused(load("model"), "another model")


def test_another_chat_template_is_refused(checkpoint):
    write_prompts(2)
    explain_dataset(load(shutil.copytree(checkpoint, "model")), "in.jsonl", OUTPUT, chat=True)
    write("model/chat_template.jinja", "{{ messages[0].content }}")
    refused(load("model"), "another model", chat=True)


def test_another_input_is_refused(model, whole):
    text = Path("in.jsonl").read_text()
    refused(model, "line 20 of this one differs in its fields", write("a.jsonl", text.replace(": 19", ": 91")))
    refused(model, "differs in its prompt", write("b.jsonl", text.replace('"}', 'x"}', 1)))
    refused(model, "more than this one's 19 rows", write("c.jsonl", text[: text.rindex("{")]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: b"my notes, with no line break", "does not hold results"),
        (lambda _: b'{"prompt": "abc"}\n', "does not hold results"),
        (lambda data: data.replace(b'"row": 3,', b'"row" 3,'), "damaged at line 3"),
        (lambda data: data + b"7\n", "damaged at line 21"),
        (lambda data: data[data.index(b"\n") + 1 :], "differs in its row"),
        (lambda data: data.replace(b'"results_version": 1', b'"results_version": 2'), "upgrade headwise"),
    ],
)
def test_a_file_that_is_not_this_runs_is_replaced_only_on_request(model, whole, change, message):
    OUTPUT.write_bytes(change(whole))
    refused(model, message)
    explain_dataset(model, "in.jsonl", OUTPUT, batch_size=2, overwrite=True)
    assert OUTPUT.read_bytes() == whole


def test_overwrite_loses_nothing_when_the_run_cannot_start(model, whole):
    with pytest.raises(hw.ConfigError, match="score"):
        explain_dataset(model, "in.jsonl", OUTPUT, overwrite=True, score="best")
    assert OUTPUT.read_bytes() == whole


def test_results_that_an_editor_saved_again_still_resume(model, whole):
    OUTPUT.write_bytes(b"\xef\xbb\xbf" + b"".join(whole.replace(b"\n", b"\r\n").splitlines(True)[:5]) + b"\r\n")
    assert explain_dataset(model, "in.jsonl", OUTPUT).resumed == 5
    assert [result["row"] for result in results()] == list(range(1, 21))


def test_results_of_version_1_still_resume():
    kept = ROOT / "tests" / "data" / "results_v1"
    written = (kept / "results.jsonl").read_bytes()
    OUTPUT.write_bytes(b"".join(written.splitlines(True)[:2]))
    summary = explain_dataset(load(kept), kept / "prompts.csv", OUTPUT, ids=True, attention="cplrp")
    assert summary == DatasetSummary(rows=3, resumed=2, bad=1)
    old, new = json.loads(written.splitlines()[2]), results()[2]
    assert old.keys() <= new.keys()
    np.testing.assert_allclose(new["relevance"], old["relevance"], rtol=1e-4)


def test_where_there_are_no_locks_a_second_writer_is_noticed(monkeypatch):
    def no_locks(*_, **__):
        raise OSError("no locks available")

    monkeypatch.setattr(filelock, "lock_descriptor", no_locks)
    with open_results("out.jsonl", {}, False) as first, open_results("out.jsonl", {}, False) as second:
        first.append(["{}"])
        with pytest.raises(hw.FileError, match="something else is writing"):
            second.append(["[]"])
    assert OUTPUT.read_text() == "{}\n"
