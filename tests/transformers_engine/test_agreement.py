"""The native families are the oracle: on each of them, the two engines give the same explanation."""

import numpy as np
import pytest
import transformers

from headwise_models import Set, load
from models.checkpoints.random_models import FAMILIES, build
from support import relative_error

IDS = [0, 9, 7, 11, 6, 8, 30, 5, 17, 4, 21, 13, 2]
IMAGE = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
CASES = [(family, head) for family, (_, heads) in FAMILIES.items() for head in heads[: 4 if family == "Bert" else 1]]
CASES += [("Llama", "ForSequenceClassification"), ("Bart", "ForSequenceClassification"), ("Roberta", "Model")]
ARGUMENTS = {"ForTokenClassification": {"at": 3}, "ForMaskedLM": {"at": 3}}


def both(family, head, folder):
    build(family, head).save_pretrained(folder)
    if side := FAMILIES[family][0].get("image_size"):
        transformers.ViTImageProcessorPil(size={"height": side, "width": side}).save_pretrained(folder)
    return [load(folder, engine=engine) for engine in ("native", "transformers")]


def explained(model, head, **options):
    if head == "ForImageClassification":
        return model.explain(IMAGE, **options)
    if head == "Model":
        return model.explain(IDS, pair=IDS[::-1], **options)
    return model.explain(IDS, **ARGUMENTS.get(head, {}), **options)


def assert_agree(ours, theirs):
    assert theirs.score == pytest.approx(ours.score, rel=1e-4, abs=1e-6)
    for field in ("relevance", "layer_relevance", "head_relevance"):
        assert relative_error(np.nan_to_num(getattr(theirs, field)), np.nan_to_num(getattr(ours, field))) < 1e-3, field
    for part in ("softmax", *["positions"] * (ours.relevance.ndim == 1)):  # an image's positions are plain constants
        assert abs(getattr(theirs.account, part) - getattr(ours.account, part)) < 1e-3 * np.abs(ours.relevance).max()


@pytest.mark.parametrize(("family", "head"), CASES)
def test_tokens_layers_and_heads_agree(family, head, tmp_path):
    native, general = both(family, head, tmp_path)
    assert (native.engine, general.engine) == ("native", "transformers")
    for options in ({}, {"attention": "cplrp"}, {"recompute": True}):
        assert_agree(explained(native, head, **options), explained(general, head, **options))


@pytest.mark.parametrize(("family", "head"), [("GPT2", "LMHeadModel"), ("T5", "ForConditionalGeneration")])
def test_edited_runs_agree(family, head, tmp_path):
    native, general = both(family, head, tmp_path)
    edit = [Set("a1.h1", 0), Set("m0", 0.5, tokens=[2, 3])]
    assert_agree(native.explain(IDS, edit=edit), general.explain(IDS, edit=edit))
    assert general.generate(IDS, 6, edit=edit).token_ids == native.generate(IDS, 6, edit=edit).token_ids
