"""Real T5 and BART checkpoints, against transformers."""

import numpy as np
import pytest
import torch
import transformers

from headwise_models import load
from models.families.autograd_rules import centered, relevance
from support import DEVICES, relative_error

pytestmark = [pytest.mark.hub, pytest.mark.large, pytest.mark.filterwarnings("error::UserWarning:headwise_models")]
FLAN, T5, SUMMARISER = "google/flan-t5-small", "google-t5/t5-small", "facebook/bart-large-cnn"
STORY = (
    "The town council voted on Tuesday to close the old bridge over the Aller, after engineers found cracks in two of "
    "its piers. Traffic will use the ring road until a new bridge opens in 2031. Shop owners fear a loss of trade."
)
SOURCES = {
    FLAN: f"{STORY}\n\nWhy was the bridge closed?",
    T5: "translate English to German: " + STORY * 4,  # longer than the farthest bucket
    SUMMARISER: STORY,
}
ODD_TEXTS = [" two  spaces \n and a tab\t", "café 東京 🙂 ﬁn", "a <extra_id_0> b <mask> c</s>d", "it 's here , no ?"]


def peer_of(kind, name):
    peer = kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").requires_grad_(False)
    return peer, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("name", SOURCES)
def test_tokens_logits_text_and_relevance_equal_transformers(name):
    (peer, tokenizer), text = peer_of(transformers.AutoModelForSeq2SeqLM, name), SOURCES[name]
    source = tokenizer(text, return_tensors="pt").input_ids
    written = peer.generate(source, max_new_tokens=16, num_beams=1)
    logits, answer = peer(source, decoder_input_ids=written).logits, written[0, 1 + (name == SUMMARISER) :].tolist()
    ids = {"input_ids": source[0].tolist(), "decoder_input_ids": written[0, :-1].tolist()}
    score, expected = relevance(peer, centered(*answer), **ids)
    del peer
    for device in DEVICES[1:]:
        model = load(name, device=device)
        assert [model.tokenizer.encode(odd) for odd in ODD_TEXTS] == tokenizer(ODD_TEXTS).input_ids
        assert relative_error(model.logits(source, decoder_ids=written), logits) < 1e-4
        made = model.generate(text, 16, num_beams=None)
        assert made.token_ids == written[0, 1:].tolist()
        assert made.text == tokenizer.decode(written[0], skip_special_tokens=True)
        e = model.explain_answer(text, made.token_ids, per_token=False)
        assert relative_error(e.relevance, expected) < 1e-4
        assert e.score == pytest.approx(score, rel=1e-4)
        typed = model.explain_answer(text, made.text, per_token=False)
        assert typed.answer_ids == (answer[:-1] if answer[-1] == tokenizer.eos_token_id else answer)
        del model


def test_bart_large_mnli_explains_a_pair():
    name, hypothesis = "facebook/bart-large-mnli", "The bridge is safe."
    peer, tokenizer = peer_of(transformers.AutoModelForSequenceClassification, name)
    ids = tokenizer(STORY, hypothesis).input_ids
    logits = peer(torch.tensor([ids])).logits
    read, late = relevance(peer, lambda z: centered(0)(z[None]), input_ids=ids)[1].numpy().reshape(2, -1)
    del peer
    model = load(name)
    e = model.explain(STORY, pair=hypothesis)
    assert (e.token_ids, e.target) == (ids, "contradiction")
    assert relative_error(model.logits([ids]), logits) < 1e-4
    assert relative_error(e.relevance, read + np.append(late[1:], 0)) < 1e-4
    assert "".join(np.array(e.tokens)[(e.segments == 1) & ~e.is_template]) == hypothesis
