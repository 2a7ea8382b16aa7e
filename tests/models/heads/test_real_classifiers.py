import numpy as np
import pytest
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image

from headwise_models import load
from models.heads.restated import by_patch, relevance
from support import relative_error

pytestmark = pytest.mark.hub
PHOTO = get_sample_data("grace_hopper.jpg", asfileobj=False)
LOGITS, RELEVANCE = 1e-4, 1e-3  # float32 on both sides: absolute, and as a share of the largest value


@pytest.mark.parametrize("name", ["microsoft/swin-tiny-patch4-window7-224", "google/vit-base-patch16-224"])
def test_image_classifiers(name):
    model, peer = load(name), transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    peer.requires_grad_(False)
    with Image.open(PHOTO) as photo:
        pixels = transformers.ViTImageProcessorPil.from_pretrained(name)(photo, return_tensors="pt").pixel_values
    np.testing.assert_allclose(model.preprocess(PHOTO), pixels, atol=1e-6)
    np.testing.assert_allclose(model.logits(pixels), peer(pixels).logits, atol=LOGITS, rtol=0)

    e = model.explain(PHOTO)
    assert e.prediction == "military uniform"
    assert relative_error(e.relevance, by_patch(relevance(peer, pixels, e.target_id, gamma=0.25)[1], e)) < RELEVANCE
    side = len(e.relevance) // 4  # the sitter fills the middle half of the photograph
    assert e.relevance[:, side:-side].mean() > 2 * e.relevance[:, np.r_[:side, -side:0]].mean()


def test_distilbert_sst2():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, peer = load(name), transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    peer.requires_grad_(False)
    texts = ["The plot was dull, but the acting at the Café is wonderful 東京 🙂", "An unwatchable mess."]
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    real = batch.attention_mask.bool().numpy()
    expected = peer(batch.input_ids, attention_mask=batch.attention_mask).logits
    np.testing.assert_allclose(model.logits(batch.input_ids, padding_mask=real), expected, atol=LOGITS, rtol=0)

    explanations = model.explain_batch(texts)
    assert [e.prediction for e in explanations] == ["POSITIVE", "NEGATIVE"]
    assert explanations[0].words[explanations[0].word_relevance.argmax()] == " wonderful"
    for e, ids, kept in zip(explanations, batch.input_ids.numpy(), real, strict=True):
        assert e.token_ids == ids[kept].tolist()
        assert relative_error(e.relevance, relevance(peer, e.token_ids, e.target_id)[1]) < RELEVANCE
