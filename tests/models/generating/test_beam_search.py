"""Beam search gives transformers' ids."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import headwise as hw
from headwise_models import load
from models.families.tiny_seq2seq import save_seq2seq
from models.stages.zoo import save

SETTINGS = st.fixed_dictionaries(
    {
        "num_beams": st.integers(2, 5),
        "eos_token_id": st.lists(st.integers(1, 255), min_size=1, max_size=40, unique=True),
    },
    optional={
        "length_penalty": st.sampled_from([-1.0, 0.0, 0.6, 2.0]),
        "early_stopping": st.sampled_from([True, False, "never"]),
        "no_repeat_ngram_size": st.integers(1, 3),
        "min_new_tokens": st.integers(0, 5),
        "repetition_penalty": st.just(1.4),
        "renormalize_logits": st.booleans(),
    },
)


@pytest.fixture(scope="module", params=["GPT2", "DeepseekV2", "Qwen3_5", "bart"])
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("beams")
    peer = save_seq2seq("bart", folder).double() if request.param == "bart" else save(request.param, folder)
    peer.set_experts_implementation("eager")
    return load(folder, dtype="float64"), peer


def their_ids(peer, prompt, **settings):
    start = 1 if peer.config.is_encoder_decoder else len(prompt)
    ids = torch.tensor([prompt])
    return peer.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=7, **settings)[0, start:].tolist()


@given(prompt=st.lists(st.integers(3, 60), min_size=1, max_size=4), settings=SETTINGS)
def test_any_settings(pair, prompt, settings):
    model, peer = pair
    settings["eos_token_id"] = sorted({token % model.vocab_size or 1 for token in settings["eos_token_id"]})
    assert model.generate(prompt, 7, **settings).token_ids == their_ids(peer, prompt, **settings)


def test_a_checkpoint_that_asks_for_beams_has_that_answer_explained(tmp_path):
    peer, prompt = save_seq2seq("bart", tmp_path), [5, 9, 200, 31]
    stored = {"num_beams": 4, "no_repeat_ngram_size": 1}
    transformers.GenerationConfig(
        **stored, decoder_start_token_id=2, forced_bos_token_id=0, eos_token_id=2
    ).save_pretrained(tmp_path)
    model, expected = load(tmp_path), their_ids(peer, prompt, **stored)
    assert model.generate(prompt, 7, num_beams=1).token_ids != expected
    assert model.generate(prompt, 7).token_ids == expected
    assert model.explain_answer(prompt, max_new_tokens=7).answer_ids == expected[1:]  # the first is forced
    with pytest.raises(hw.HeadwiseError, match="num_beams"):
        model.generate(prompt, 7, temperature=1.0)
