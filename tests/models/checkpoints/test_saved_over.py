"""A folder that changes during a load or after it, and files that are damaged."""

import hashlib
import json
import os
import pickle
import random
import shutil

import numpy as np
import pytest

import headwise as hw
from headwise_models import CheckpointError, UnsupportedModelError, explain_dataset, load
from headwise_models._checkpoints.tensor_file import TensorFile
from tiny_models import save_tiny

IDS = [[5, 9, 7, 11]]


def save_other(folder, **options):
    """The same config, and other weights."""
    peer = save_tiny("Llama", folder)
    for parameter in peer.parameters():
        parameter.data *= 1.5
    (folder / "model.safetensors").unlink()
    peer.save_pretrained(folder, **options)


def after_reads(monkeypatch, count, action):
    stored, calls = TensorFile.stored, []

    def counted(self, name):
        if len(calls) == count:
            action()
        calls.append(name)
        return stored(self, name)

    monkeypatch.setattr(TensorFile, "stored", counted)


def test_weights_that_are_replaced_during_a_load_are_not_mixed_in(folder, tmp_path, monkeypatch):
    expected = load(folder).logits(IDS)
    save_other(tmp_path / "other")
    after_reads(monkeypatch, 5, lambda: os.replace(tmp_path / "other/model.safetensors", folder / "model.safetensors"))
    np.testing.assert_array_equal(load(folder).logits(IDS), expected)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("kept", [0, 1])
def test_a_file_that_is_written_in_place_during_a_load_is_refused(folder, tmp_path, monkeypatch, name, kept):
    save_other(tmp_path / "other")
    after_reads(monkeypatch, 5, lambda: (folder / name).write_bytes((tmp_path / "other" / name).read_bytes() * kept))
    with pytest.raises(CheckpointError, match=f"{name} was saved over while the model was loading"):
        load(folder)


def test_a_model_needs_no_file_after_it_is_loaded(folder, tmp_path, monkeypatch):
    (folder / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    monkeypatch.chdir(tmp_path)
    model = load("model")
    monkeypatch.chdir(tmp_path.parent)
    shutil.rmtree(folder)
    assert "".join(model.explain("Hi", chat=True).tokens) == "<Hi>"


@pytest.mark.parametrize("options", [{}, {"max_shard_size": "30KB"}])
def test_results_are_of_the_model_that_was_loaded(folder, tmp_path, options):
    def explain(model):
        explain_dataset(model, tmp_path / "in.txt", tmp_path / "out.jsonl")

    (tmp_path / "in.txt").write_text("Hello\n")
    first = load(folder)
    save_other(folder, **options)
    explain(first)
    explain(pickle.loads(pickle.dumps(first)))
    with pytest.raises(hw.HeadwiseError, match="overwrite"):
        explain(load(folder))


def test_a_model_resumes_its_own_results_after_its_folder_has_changed(folder, tmp_path):
    (tmp_path / "in.txt").write_text("Hello\n")
    model, moved = load(folder), shutil.copytree(folder, tmp_path / "moved")
    explain_dataset(model, tmp_path / "in.txt", tmp_path / "out.jsonl")
    hashes = [hashlib.sha256((folder / n).read_bytes()).digest() for n in ("config.json", "tokenizer.json")]
    hashes.append(hashlib.sha256((folder / "model.safetensors").read_bytes()).digest())
    stored = json.loads((tmp_path / "out.jsonl").read_text())["run"]["checkpoint"]
    assert stored == hashlib.sha256(b"".join(hashes)).hexdigest()[:32]  # as every release has made it
    save_other(folder)
    for again in (model, load(moved)):
        explain_dataset(again, tmp_path / "in.txt", tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text().count("\n") == 1


def test_a_damaged_header_is_an_error_and_never_other_weights(folder):
    rng, path, expected = random.Random(0), folder / "model.safetensors", load(folder, device="reference").logits(IDS)
    whole, refused = path.read_bytes(), 0
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.randrange(8 + int.from_bytes(whole[:8], "little"))] = rng.choice(b'0129-.e"[]{}, \xff')
        path.write_bytes(damaged)
        try:
            np.testing.assert_array_equal(load(folder, device="reference").logits(IDS), expected)
        except CheckpointError as error:
            refused += not isinstance(error, UnsupportedModelError)
    assert refused > 100
