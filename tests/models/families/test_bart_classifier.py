"""A tiny random BART that classifies, against the transformers model that saved it."""

import numpy as np
import pytest
import torch

import headwise as hw
from headwise_models import PromptError, Set, TextClassifier, load
from models.families.autograd_rules import centered, relevance
from models.families.tiny_seq2seq import save_seq2seq
from support import DEVICES, relative_error

IDS = np.random.default_rng(0).integers(3, 256, (2, 17))
IDS[:, 6] = IDS[0, -1] = IDS[1, -4] = 2  # a pair has several ends, and the last one is read
TEXT = IDS[0].tolist()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    return folder, save_seq2seq("bart", folder, "SequenceClassification", num_labels=3)


def test_logits_are_read_at_the_last_end_whatever_the_pads(pair):
    folder, peer = pair
    logits = peer(torch.tensor(IDS)).logits
    real = np.array([[0, 0, *[1] * 17, 0], [*[1] * 9, 0, *[1] * 8, 0, 0]], bool)
    padded = np.full(real.shape, 2)
    padded[real] = IDS.ravel()
    for device in DEVICES:
        model = load(folder, device=device, expect=TextClassifier)
        assert relative_error(model.logits(IDS), logits) < 1e-5
        assert relative_error(model.logits(padded, padding_mask=real), logits) < 1e-5
    with pytest.raises(PromptError, match=r"eos_token_id \(2\)"):
        model.explain(TEXT[:6])


@pytest.mark.parametrize("rule", ["attnlrp", "cplrp"])
def test_a_tokens_relevance_is_autograds_summed_over_both_stacks(pair, rule):
    folder, peer = pair
    score, found = relevance(peer, lambda logits: centered(1)(logits[None]), rule, input_ids=TEXT)
    read, late = found.numpy().reshape(2, -1)
    for device in DEVICES:
        e = load(folder, device=device).explain(TEXT, target=1, attention=rule)
        assert relative_error(e.relevance, read + np.append(late[1:], 0)) < 1e-4
        assert e.score == pytest.approx(score, rel=1e-4)


def test_every_way_to_relevance_agrees(pair):
    model = load(pair[0], device="reference", dtype="float64")
    exact = model.explain(TEXT[:7], exact=hw.LRPConfig(epsilon=1e-16, bias_in_denominator=True))
    for e in (model.explain(TEXT[:7], recompute=True), model.explain_batch([TEXT, TEXT[:7]])[1]):
        for name in ("relevance", "layer_relevance", "head_relevance"):
            assert relative_error(getattr(e, name), getattr(exact, name)) < 1e-8


def test_it_can_be_edited_and_diffed(pair):
    folder, peer = pair
    model, layer = load(folder), peer.model.decoder.layers[0].encoder_attn.out_proj
    with layer.register_forward_hook(lambda module, inputs, output: output * 0):
        expected = peer(torch.tensor(IDS)).logits
    assert relative_error(model.logits(IDS, edit=Set("layers.2.cross_attention.out_proj", 0)), expected) < 1e-5
    assert hw.diff("reference", "numpy", model, TEXT).ok
