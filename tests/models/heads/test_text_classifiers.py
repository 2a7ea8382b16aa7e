import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import headwise as hw
from headwise_models import CheckpointError, PromptError, load
from headwise_models._text.labels import label_index
from models.heads.restated import LABELS, WORDS, relevance, save_classifier
from support import relative_error
from tiny_models import edit_json

EXACT = 1e-9  # float64 on both sides
TEXT = "The film was badly good!"


@pytest.fixture(scope="module", params=["Bert", "DistilBert"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_classifier(request.param, folder)


@pytest.fixture(scope="module")
def model(saved):
    return load(saved[0], dtype="float64")


def test_logits_equal_transformers(saved, device, rng):
    ids, real = rng.integers(20, size=(3, 16)), np.arange(16) < np.array([[16], [1], [9]])
    ids[ids == WORDS.index("[SEP]")] = 0  # one text in each row
    expected = saved[1](torch.tensor(ids), attention_mask=torch.tensor(real)).logits.detach()
    assert relative_error(load(saved[0], device=device).logits(ids, padding_mask=real), expected) < 1e-5


def test_pads_may_be_anywhere(model, rng):
    ids, real = rng.integers(20, size=(2, 6)), np.array([[0, 0, 1, 1, 1, 1], [1, 0, 1, 0, 1, 0]], bool)
    expected = np.concatenate([model.logits([row[kept]]) for row, kept in zip(ids, real, strict=True)])
    assert relative_error(model.logits(ids, padding_mask=real), expected) < EXACT


@pytest.mark.parametrize("attention", ["attnlrp", "cplrp"])
@pytest.mark.parametrize("contrast", [None, 0])
def test_relevance_equals_the_restated_rules(saved, device, attention, contrast):
    e = load(saved[0], device=device, dtype="float64").explain(TEXT, target=2, contrast=contrast, attention=attention)
    score, expected = relevance(saved[1], e.token_ids, 2, contrast, attention=attention)
    assert e.score == pytest.approx(score, rel=EXACT)
    assert relative_error(e.relevance, expected) < EXACT
    assert (e.target, e.target_kind, e.contrast) == ("happy, glad", "label", None if contrast is None else "Sad")


@pytest.mark.parametrize(
    "options", [{"recompute": True}, {"exact": hw.LRPConfig(epsilon=1e-15, bias_in_denominator=True)}]
)
def test_other_routes_give_the_same_explanation(model, options):
    found, expected = model.explain(TEXT, **options), model.explain(TEXT)
    assert (expected.layer_relevance.shape, expected.head_relevance.shape) == ((2, 9), (2, 3))
    assert not expected.layer_relevance[-1, 1:].any()  # only the first token is pooled
    for name in ("relevance", "layer_relevance", "head_relevance"):
        assert relative_error(getattr(found, name), getattr(expected, name)) < EXACT


@given(st.lists(st.lists(st.integers(0, 13), min_size=1, max_size=16), min_size=1, max_size=3))
def test_each_row_of_a_batch_equals_its_own_run(model, prompts):
    targets = [None, "SAD", 1][: len(prompts)]
    batch = model.explain_batch(prompts, targets=targets, attention_maps=True)
    for found, prompt, target in zip(batch, prompts, targets, strict=True):
        alone = model.explain(prompt, target=target, attention_maps=True)
        assert found.target == alone.target
        for name in ("relevance", "layer_relevance", "head_relevance", "attention_maps"):
            np.testing.assert_allclose(getattr(found, name), getattr(alone, name), atol=EXACT)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_lower_case": False},
        {"strip_accents": False, "tokenize_chinese_chars": False},
        {"added_tokens_decoder": {"14": {"content": "popcorn", "special": False}}},
    ],
)
def test_vocab_txt_tokenizes_as_transformers_does(tmp_path, settings):
    save_classifier("Bert", tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", **settings)
    text = "The  film\twas badly [MASK] café 東東🙂 popcorn!\n"
    e = load(tmp_path).explain(text)
    assert e.token_ids == transformers.AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    assert "".join(e.tokens) == f"[CLS]{text}[SEP]"


def test_vocab_txt_as_windows_saves_it_and_tokenizer_json_read_alike(tmp_path):
    save_classifier("DistilBert", tmp_path)
    expected = load(tmp_path).tokenizer.encode(TEXT)
    assert [WORDS[token] for token in expected] == ["[CLS]", "the", "film", "was", "bad", "##ly", "good", "!", "[SEP]"]
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "new")
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(WORDS).encode("utf-8-sig"))
    assert load(tmp_path).tokenizer.encode(TEXT) == expected
    (tmp_path / "vocab.txt").unlink()
    with pytest.raises(PromptError, match="give token ids"):
        load(tmp_path).explain(TEXT)
    (tmp_path / "new" / "tokenizer.json").rename(tmp_path / "tokenizer.json")
    assert load(tmp_path).tokenizer.encode(TEXT) == expected


@pytest.mark.parametrize("content", [b"", b"\xff\xfe", b"[CLS]\n[SEP]\nthe\n"])
def test_a_damaged_vocabulary_is_refused(tmp_path, content):
    save_classifier("Bert", tmp_path)
    (tmp_path / "vocab.txt").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"vocab\.txt"):
        load(tmp_path)


def test_another_tokenizer_is_not_mistaken_for_wordpiece(tmp_path):
    save_classifier("Bert", tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.warns(UserWarning, match="BertJapaneseTokenizer"):
        assert load(tmp_path).tokenizer is None


def test_tensor_names_from_tensorflow(tmp_path):
    save_classifier("Bert", tmp_path)
    expected, path = load(tmp_path).logits([[2, 5, 3]]), tmp_path / "model.safetensors"
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(path).items()
    }
    save_file(tensors | {"bert.embeddings.position_ids": np.arange(16)[None]}, path)
    assert relative_error(load(tmp_path).logits([[2, 5, 3]]), expected) == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"id2label": {"0": "a", "2": "b"}}, "id2label"),
        ({"id2label": None}, r"classifier.weight has shape \(4, 12\), but the config needs \(2, 12\)"),
        ({"architectures": ["BertForMultipleChoice"]}, "BertForMultipleChoice.* is not supported"),
        ({"num_hidden_layers": 3}, "bert.encoder.layer.2.* is missing"),
    ],
)
def test_what_is_not_implemented_is_refused(tmp_path, changes, message):
    save_classifier("Bert", tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"labels": ["toxic"]}, "logit"), ({"problem_type": "multi_label_classification"}, "logit")],
)
def test_independent_labels_have_a_sigmoid_and_are_not_centered(tmp_path, options, kind):
    logit = save_classifier("Bert", tmp_path, **options)(torch.tensor([[2, 5, 3]])).logits[0, 0]
    e = load(tmp_path).explain([2, 5, 3], target=0)
    assert e.probability == pytest.approx(logit.sigmoid().item(), rel=1e-5)
    assert e.score_kind == kind
    assert e.relevance.all()


@pytest.mark.parametrize(
    ("label", "index"),
    [(" sad ", 0), ("SO-SO", 1), ("Happy, Glad", 2), ("glad", 2), ("GRÖSSE", 3), ("3", 3), (np.int64(1), 1)],
)
def test_labels_as_people_type_them(label, index):
    assert label_index(LABELS, "target", label) == index


def test_a_name_wins_over_an_index_and_a_whole_name_over_a_synonym():
    assert label_index(["1", "2", "3"], "target", "1") == 0
    assert label_index(["cat, puss", "Cat", "cat"], "target", "cat") == 2
    assert label_index(["cat, puss", "Cat"], "target", "CAT") == 1


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("crane", r"fits 2 labels, 'crane' \(0\), 'crane' \(1\); give the index"),
        ("tabbi", r"the nearest are 'tabby, tabby cat' \(2\)"),
        ("cat", r"the nearest are 'tabby, tabby cat' \(2\)"),
        ("zebra", "not one of the 13 labels"),
        (13, r"outside the labels \(0 to 12\)"),
        (-1, "outside the labels"),
        (True, "name or the index"),
        (" ", "name or the index"),
    ],
)
def test_unclear_labels_are_refused(label, message):
    with pytest.raises(PromptError, match=message):
        label_index(["crane", "crane", "tabby, tabby cat", *"abcdefghij"], "target", label)


def test_bad_requests_are_refused(model):
    with pytest.raises(PromptError, match=r"prompts\[1\]: target 'angry' is not a label; the labels are 'Sad' \(0\)"):
        model.explain_batch([TEXT, TEXT], targets=[None, "angry"])
    with pytest.raises(PromptError, match="contrast must differ"):
        model.explain(TEXT, target="glad", contrast=2)
    with pytest.raises(PromptError, match="context of 16"):
        model.explain("good " * 15)
    with pytest.raises(hw.ConfigError, match="score"):
        model.explain(TEXT, score="softmax")
