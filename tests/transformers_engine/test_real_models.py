"""Published checkpoints that no native family loads."""

import json
import subprocess
import sys

import numpy as np
import pytest
import sentence_transformers
from matplotlib.cbook import get_sample_data

from headwise_models import load
from headwise_torch import _backend
from support import ROOT, relative_error

pytestmark = [pytest.mark.hub, pytest.mark.large]
PHOTO, SPEECH = get_sample_data("grace_hopper.jpg", asfileobj=False), ROOT / "tests/data/speech/piano.ogg"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "facebook/dinov2-small", SMOLVLM, "openai/whisper-tiny"])
def test_deleting_by_the_map_beats_a_random_order(name):
    command = [
        sys.executable,
        "-m",
        "benchmarks.media_deletion",
        name,
        SPEECH if "whisper" in name else PHOTO,
        "--json",
    ]
    falls = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert np.mean(falls["relevance"]) > max(np.mean(falls["random"]), 0)


def test_mpnet_has_the_similarity_of_sentence_transformers():
    name, texts = "sentence-transformers/all-mpnet-base-v2", ["A cat sits on the mat", "A kitten rests on a rug"]
    model, vectors = load(name), sentence_transformers.SentenceTransformer(name, device="cpu").encode(texts)
    e = model.explain(texts[0], pair=texts[1])
    assert (model.engine, e.head_relevance.shape) == ("transformers", (12, 12))
    assert e.score == pytest.approx(float(vectors[0] @ vectors[1]), abs=1e-4)


def test_whispers_words_lie_in_the_order_in_which_they_are_spoken():
    e = load("openai/whisper-tiny").explain_answer(audio=SPEECH)
    assert "".join(e.answer_tokens).startswith(" My brother plays the piano every morning.")
    moments = {step.target: np.convolve(step.audio_relevance, np.ones(20), "same").argmax() for step in e.steps}
    assert moments[" brother"] < moments[" plays"] < moments[" piano"] < moments[" morning"]


def test_smolvlm_recomputes_its_tiles_when_memory_is_short(monkeypatch):
    """Five tiles, which would take about 5 GB if they were kept whole."""
    monkeypatch.setattr(_backend.TorchBackend, "free_memory", lambda self: 3 << 30)
    model, runs = load(SMOLVLM, processor_kwargs={"size": {"longest_edge": 1024}}), []
    model.pipeline.engine.runner.body.model.vision_model.encoder.layers[0].mlp.fc1.register_forward_hook(
        lambda module, args, y: runs.append(len(y))
    )
    e = model.explain("Is this a woman?", image=PHOTO)
    assert runs == [5, 5]
    rows, cols = e.image_relevance.shape
    assert relative_error(rows / cols, 600 / 512) < 0.05
    assert e.account.image == pytest.approx(e.image_relevance.sum(), rel=1e-3)
