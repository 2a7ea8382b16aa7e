"""`headwise circuit`, with its file, its page and its figure."""

import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import headwise as hw
from headwise_models import Circuit, Scores, Task, load
from support import ROOT, run_command

TASK = Task(["ab, cd", "xyz"], ["ab, ed", "xaz"], ["q", "r"], ["s", None])
CLEAN = 'clean,corrupt,target,contrast\n"ab, cd","ab, ed",q,s\nxyz,xaz,r,\n'
FILES = {
    "clean.csv": CLEAN,
    "excel.csv": "\ufeffClean;Corrupt;Target;Contrast\r\nab, cd;ab, ed;q;s\r\n;;;\r\nxyz;xaz;r;\r\n",
    "rows.json": json.dumps(
        [
            {"clean": "ab, cd", "corrupt": "ab, ed", "target": "q", "contrast": "s"},
            {"clean": "xyz", "corrupt": "xaz", "target": "r"},
        ]
    ),
}


@pytest.fixture
def run(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*arguments, name="task.csv", text=CLEAN):
        (tmp_path / name).write_bytes(text.encode())
        return run_command("circuit", llama, name, "--device", "numpy", *arguments)

    return command


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_scores_of_its_task(run, model, name):
    printed = json.loads(run("--json", "--top", 4, name=name, text=FILES[name]).stdout)
    assert printed["scores"] == dict(scores := model.attribute(TASK))
    assert printed["faithfulness"]["4"] == pytest.approx(model.faithfulness(TASK, scores.top(4)))


@pytest.mark.parametrize("of", ["nodes", "edges", "neurons"])
def test_it_prints_saves_and_draws(run, tmp_path, of):
    done = run("--of", of, "--top", 5, "--output", "c.json", "--png", "c.png", "--html", "c.html")
    circuit = Circuit.load("c.json")
    assert all(f"{name} " in done.stdout and f"{score:+.4f}" in done.stdout for name, score in circuit.parts)
    assert all(f"{share:.3f}" in done.stdout for share in circuit.faithfulness.values())
    assert circuit.to_dict() == json.loads((tmp_path / "c.json").read_text())
    assert Scores.load("c.json").top(5) == circuit.parts
    assert np.asarray(Image.open("c.png").convert("L")).std() > 5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "abc,abcd,q,s\n", "line 4: the clean prompt has 3 tokens and the corrupt one 4"),
        (CLEAN + "abc,abd,long,s\n", "line 4: "),
        (CLEAN + "abc,abd,,s\n", "line 4: its target"),
        ("clean,target\nabc,q\n", "corrupt"),
        ("clean,corrupt,target\nabc,abc,q\n", "must change the answer"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(run, tmp_path, text, message):
    done = run("--output", "c.json", text=text)
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "c.json").exists()


def test_a_recurrent_model_is_told_what_works(hybrid):
    with pytest.raises(hw.ConfigError, match=r"layer 0 mixes its tokens with a GatedDeltaNet.*explain"):
        load(hybrid).attribute(TASK)


@pytest.mark.parametrize("names", [["a9.h0"], ["a0.h0", "m0->logits"], ["m1->m0"], "a0.h0 ", ["m0.n1"]])
def test_names_that_make_no_circuit_are_refused(model, names):
    with pytest.raises(hw.ConfigError):
        model.faithfulness(TASK, names)


def test_stored_scores_open_and_a_later_version_is_refused():
    stored = json.loads((ROOT / "tests/data/json_v1/circuit.json").read_text())
    assert Circuit.from_dict(stored).to_dict().items() >= stored.items()
    with pytest.raises(hw.FormatError, match="upgrade headwise"):
        Scores.from_dict(stored | {"format_version": 2})


def test_a_task_of_many_batches_is_their_mean_and_takes_no_more_memory(model):
    rng, peaks = np.random.default_rng(0), []
    clean = rng.integers(3, 90, (8, 64))
    corrupt = np.where(np.arange(64) == 9, 2, clean)
    expected = model.attribute(Task(clean, corrupt, [5] * 8), of="edges")
    for times in (2, 12):
        task = Task(np.tile(clean, (times, 1)), np.tile(corrupt, (times, 1)), [5] * 8 * times)
        tracemalloc.start()
        found = model.attribute(task, of="edges")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert dict(found) == pytest.approx(dict(expected), abs=1e-6)
    assert peaks[1] < 1.2 * peaks[0]
