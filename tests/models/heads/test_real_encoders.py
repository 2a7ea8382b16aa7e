"""Published encoders in float32, against transformers and sentence-transformers."""

import numpy as np
import pytest
import torch
import transformers

from headwise_models import load
from models.heads.encoders import inputs_for, logits_of, relevance, score_of
from support import relative_error

pytestmark = [pytest.mark.hub, pytest.mark.large, pytest.mark.filterwarnings("error::UserWarning:headwise_models")]
CONTEXT = "Marie Curie was born in Warsaw in 1867,  and moved to Paris to study. Größe: 東京."
MASKED = "The capital of France is {}."
FILLERS = ("google-bert/bert-base-cased", "google-bert/bert-base-uncased", "FacebookAI/roberta-base")
FILLERS += ("FacebookAI/xlm-roberta-base", "answerdotai/ModernBERT-base")
CASES = {
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("SequenceClassification", ["Where was Curie born?", CONTEXT], "label_0"),
    "dslim/bert-base-NER": ("TokenClassification", [CONTEXT], "b-loc"),
    "distilbert/distilbert-base-cased-distilled-squad": (
        "QuestionAnswering",
        ["Where was Curie born?", CONTEXT],
        "warsaw",
    ),
    **dict.fromkeys(FILLERS, ("MaskedLM", [MASKED], "paris")),
}


@pytest.mark.parametrize("name", CASES)
def test_logits_and_relevance(name):
    (head, texts, predicted), tokenizer = CASES[name], transformers.AutoTokenizer.from_pretrained(name)
    model, texts = load(name), [text.format(tokenizer.mask_token) for text in texts]
    e = model.explain(texts[0], pair=[*texts, None][1], at="Paris" if head == "TokenClassification" else None)
    assert e.prediction.strip().lower() == predicted
    peer = getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    inputs = inputs_for(peer, tokenizer, *texts)
    assert e.token_ids == inputs["input_ids"][0].tolist()
    error = relative_error(model.logits([e.token_ids]), logits_of(peer(**inputs)))
    score, expected = relevance(peer, lambda: score_of(e, logits_of(peer(**inputs))[0]))
    print(f"{name}: logits {error:.1e}, relevance {relative_error(e.relevance, expected):.1e}")
    assert error < 1e-4
    assert e.score == pytest.approx(score, rel=1e-4)
    assert relative_error(e.relevance, expected) < 1e-3
    assert model.run(CONTEXT, pair=CONTEXT).token_ids[0].tolist() == tokenizer(CONTEXT, CONTEXT).input_ids


def test_modernbert_beyond_its_window():
    name = "answerdotai/ModernBERT-base"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = f"{CONTEXT} " * 12 + "She was born in [MASK]. " + f"{CONTEXT} " * 12
    peer = transformers.AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    e, inputs = load(name).explain(text), inputs_for(peer, tokenizer, text)
    score, expected = relevance(peer, lambda: score_of(e, peer(**inputs).logits[0]))
    theirs = peer(**inputs).logits[0, e.at[0]].argmax().item()
    assert (len(e.tokens) > 512, e.prediction_id, e.score) == (True, theirs, pytest.approx(score, rel=1e-4))
    assert relative_error(e.relevance, expected) < 1e-3


def test_an_embedder():
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L12-v2", ["Where was Curie born?", CONTEXT, CONTEXT * 9]
    model, peer = load(name), SentenceTransformer(name, device="cpu").eval()
    with pytest.warns(UserWarning, match="max_seq_length of 128"):
        assert relative_error(model.embed(texts), peer.encode(texts)) < 1e-4

    def unit(text):
        mean = peer[1](peer[0](peer.preprocess([text])))["sentence_embedding"][0]
        return mean / mean.norm().detach()

    e, (score, both) = (
        model.explain(texts[0], pair=texts[1]),
        relevance(peer[0].model, lambda: unit(texts[0]) @ unit(texts[1])),
    )
    assert e.score == pytest.approx(score, abs=1e-5) == np.dot(*peer.encode(texts[:2]))
    assert relative_error(e.relevance, both / 2) < 1e-3
