"""Tokenizers in the forms that checkpoints have, against transformers'."""

import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from headwise_models import CheckpointError, PromptError, Tokenizer, load
from tiny_models import save_tiny

SPECIAL = ["<unk>", "<s>", "</s>"]
PIECES = st.lists(st.sampled_from(["Paris", " Paris", " is", " ", "\n", "é", "😀", "東", "12"]), min_size=1, max_size=9)


@pytest.fixture(scope="module", params=["normalizer", "metaspace"])
def sentencepiece(request, tmp_path_factory):
    """Llama 2's older way to put a space before a text, and Mistral's newer one."""
    folder, words, merges = tmp_path_factory.mktemp("sentencepiece"), ["▁Paris", "▁is", "Paris"], []
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set("".join(words)))]
    for word in words:
        for end in range(2, len(word) + 1):
            pieces.append(word[:end])
            merges.append((word[: end - 1], word[end - 1]))
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if request.param == "normalizer":
        inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    inner.decoder = decoders.Sequence(steps)
    inner.add_special_tokens(SPECIAL)
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    inner.enable_truncation(4)
    inner.enable_padding(length=9)
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    save_tiny("Llama", folder, tokenizer=False, vocab_size=len(pieces))
    return load(folder), AutoTokenizer.from_pretrained(folder)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(prompt=PIECES.map("".join).filter(lambda text: text[0] != " "), answer=PIECES.map("".join))
def test_sentencepiece_ids_and_texts(sentencepiece, prompt, answer):
    model, peer = sentencepiece
    e = model.explain_answer(prompt, answer, per_token=False)
    assert e.token_ids[: e.prompt_length] == peer(prompt).input_ids
    assert "".join(e.tokens[: e.prompt_length]) == "<s>" + prompt
    may_lack_space = answer[0].isalnum() and not prompt[-1].isspace()  # then the likelier spelling is taken
    assert e.answer in (answer, " " * may_lack_space + answer)
    assert model.explain_answer(prompt, e.answer_ids, per_token=False).answer == e.answer  # decoded as a stream is


@pytest.mark.parametrize(("target", "piece"), [(" Paris", "▁Paris"), ("a", "a"), ("\n", "<0x0A>"), (" ", "▁")])
def test_sentencepiece_targets(sentencepiece, target, piece):
    model, peer = sentencepiece
    e = model.explain("😀é", target=target)
    assert (e.target, e.target_id) == (target, peer.convert_tokens_to_ids(piece))


def test_a_split_target_is_shown_without_the_space_that_a_prompt_gets(sentencepiece):
    with pytest.raises(PromptError, match=r"2 tokens, \['1', '2'\]"):
        sentencepiece[0].explain("Paris", target="12")


def test_a_first_token_that_only_the_config_asks_for_is_not_dropped_silently(folder):
    (folder / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    with pytest.warns(UserWarning, match="add_bos_token"):
        load(folder)


def save_byte_pairs(folder, family, options):
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(["It's 2024,\n\nin  Paris é"] * 2, special_tokens=["<|endoftext|>"], show_progress=False)
    inner.save_model(str(folder))
    size = inner.get_vocab_size()
    (folder / "added_tokens.json").write_text(json.dumps({"<b>": size + 1, "<a>": size}))
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    save_tiny(family, folder, tokenizer=False, vocab_size=size + 2)


@pytest.mark.parametrize(
    ("family", "options"),
    [("GPT2", {}), ("GPT2", {"add_prefix_space": True, "add_bos_token": True}), ("Qwen2", {})],
)
def test_a_folder_with_only_a_vocabulary_and_merges(tmp_path, family, options):
    save_byte_pairs(tmp_path, family, options)
    text, merges = "It's 2024,\n\nin  Paris<|endoftext|> e\u0301😀<b> <a>", tmp_path / "merges.txt"
    expected = AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    merges.write_text(merges.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    e = load(tmp_path).explain(text)
    assert e.token_ids == expected
    assert "".join(e.tokens) == "<|endoftext|>" * bool(options) + text


def test_merges_of_another_vocabulary(tmp_path):
    save_byte_pairs(tmp_path, "GPT2", {})
    (tmp_path / "merges.txt").write_text("zz top\n")
    with pytest.raises(CheckpointError, match=r"merges\.txt and vocab\.json do not make a tokenizer"):
        load(tmp_path)


def test_one_that_is_made_from_transformers_is_not_changed_by_its_later_calls(sentencepiece):
    peer = sentencepiece[1]
    tokenizer = Tokenizer(peer.backend_tokenizer, peer.special_tokens_map, peer.init_kwargs)
    expected = peer("Paris is Paris").input_ids
    peer("Paris is Paris", truncation=True, max_length=2)
    assert (tokenizer.encode("Paris is Paris"), tokenizer.special_token_id("eos_token")) == (expected, 2)
