"""The files beside tokenizer.json, against transformers' ids."""

import copy
import json
import pickle

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

import headwise as hw
from headwise_models import CheckpointError, explain_dataset, load
from models.heads.encoders import save_encoder
from models.heads.restated import save_classifier
from tiny_models import edit_json, save_tiny

TEXTS = [
    "<think>a <think> b</think>",
    "It's  <s> Café</s>東京 <THINK> x<pad>",
    " is<s>is x<think>y [SEP] ,<|endoftext|>",
]


def entry(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False, "special": False, **flags}


def save_bytes(folder, family="GPT2"):
    """256 bytes, and <s> as 256."""
    save_tiny(family, folder, vocab_size=300)
    inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    inner.add_special_tokens(["<s>"])
    inner.save(str(folder / "tokenizer.json"))


def assert_as_transformers(folder):
    tokenizer, peer = load(folder).tokenizer, AutoTokenizer.from_pretrained(folder)
    for each in (tokenizer, copy.deepcopy(tokenizer), pickle.loads(pickle.dumps(tokenizer))):
        for text in TEXTS:
            ids = peer(text).input_ids
            assert each.encode(text) == ids
            assert each.decode(ids) == peer.decode(ids)
    return [tokenizer.encode(text) for text in TEXTS]


START = {"256": entry("<s>", special=True)}
FILES = {
    "added by the config": {
        "config": {"added_tokens_decoder": START | {"258": entry("</think>"), "257": entry("<think>")}}
    },
    "with flags": {"config": {"added_tokens_decoder": START | {"257": entry("<think>", lstrip=True, rstrip=True)}}},
    "a whole word": {"config": {"added_tokens_decoder": START | {"257": entry("think", single_word=True)}}},
    "other flags": {"config": {"added_tokens_decoder": {"256": entry("<s>", special=True, lstrip=True)}}},
    "roles": {"config": {"pad_token": "<pad>", "eos_token": {"__type": "AddedToken", **entry("</s>")}}},
    "a role of its own": {"config": {"think_token": "<think>", "extra_special_tokens": {"end_token": "</think>"}}},
    "additional": {"config": {"additional_special_tokens": ["</think>", "<think>"], "mask_token": "<pad>"}},
    "extra": {"config": {"extra_special_tokens": ["<think>"], "additional_special_tokens": ["<pad>"]}},
    "split": {"config": {"split_special_tokens": True, "added_tokens_decoder": START | {"257": entry("<think>")}}},
    "the map": {
        "config": {"eos_token": "<pad>"},
        "map": {"eos_token": entry("</s>"), "additional_special_tokens": ["<think>"]},
    },
    "a map that is outdated": {
        "config": {"added_tokens_decoder": START, "pad_token": "<pad>"},
        "map": {"eos_token": "</s>"},
    },
    "the old list": {"added": {"</think>": 258, "<think>": 257, "<s>": 256}},
}
NAMES = {"config": "tokenizer_config.json", "map": "special_tokens_map.json", "added": "added_tokens.json"}


@pytest.mark.filterwarnings("error::UserWarning:headwise_models")
@pytest.mark.parametrize("case", FILES)
def test_added_tokens(tmp_path, case):
    save_bytes(tmp_path, "Llama")
    before = assert_as_transformers(tmp_path)
    for file, values in FILES[case].items():
        (tmp_path / NAMES[file]).write_text(json.dumps(values, indent=1), encoding="utf-8", newline="\r\n")
    assert assert_as_transformers(tmp_path) != before


def test_a_token_that_only_the_config_adds_is_one_token_everywhere(tmp_path):
    save_bytes(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=START | {"257": entry("<think>")})
    model = load(tmp_path)
    e = model.explain("a<think>", target="<think>")
    assert (e.tokens, e.token_ids[1], e.target_id) == (["a", "<think>"], 257, 257)
    assert model.generate("a", 1, sequence_bias={(257,): 99}).text == "<think>"


def test_files_that_disagree_or_are_malformed_are_named(tmp_path):
    save_bytes(tmp_path, "Llama")
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={"290": entry("<think>")})
    with pytest.warns(UserWarning, match="'<think>' is listed with the id 290, but has 257"):
        assert_as_transformers(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={"257": "<think>"})
    with pytest.raises(CheckpointError, match=r"added token in tokenizer_config\.json"):
        load(tmp_path)


@pytest.mark.parametrize(("family", "changes"), [("GPT2", True), ("Qwen2", True), ("Llama", False)])
def test_a_space_before_bytes(tmp_path, family, changes):
    save_bytes(tmp_path, family)
    if family == "Qwen2":
        AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", unk_token="<s>", bos_token="<s>", eos_token="<s>", pad_token=None)
    before = assert_as_transformers(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", add_prefix_space=True)
    assert (assert_as_transformers(tmp_path) != before) == changes


@pytest.mark.parametrize("family", ["Llama", "Mistral"])
@pytest.mark.parametrize("options", [{"legacy": True}, {"legacy": False}, {"add_prefix_space": False}], ids=str)
def test_a_space_before_pieces(tmp_path, family, options):
    save_tiny(family, tmp_path, tokenizer=False, vocab_size=300)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "i", "s", "▁i"]
    inner = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "i")], byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    inner.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    inner.add_special_tokens(pieces[:3])
    inner.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", **options)
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"do_lower_case": False},
        {"strip_accents": False},
        {"tokenize_chinese_chars": False},
        {"sep_token": "[MASK]"},
        {"split_special_tokens": True},
        {"extra_special_tokens": ["<think>"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("has_json", [False, True])
def test_berts_options(tmp_path, options, has_json):
    save_classifier("Bert", tmp_path)
    if has_json:
        AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    before = assert_as_transformers(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", **options)
    assert assert_as_transformers(tmp_path) != before


def test_a_normalised_token_follows_the_configs_case(tmp_path):
    save_classifier("Bert", tmp_path)
    peer = AutoTokenizer.from_pretrained(tmp_path)
    peer.add_tokens(["<THINK>"])
    peer.save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", do_lower_case=False)
    assert_as_transformers(tmp_path)


def test_ends_around_a_bare_vocabulary(tmp_path):
    save_bytes(tmp_path)
    tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", add_bos_token=True, add_eos_token=True, unk_token="<s>")
    edit_json(tmp_path / "special_tokens_map.json", bos_token="<s>", eos_token="</s>")
    assert {(ids[0], ids[-1]) for ids in assert_as_transformers(tmp_path)} == {(256, 257)}


def test_a_tokenizer_file_for_a_version(tmp_path):
    save_bytes(tmp_path, "Llama")
    inner = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    inner.add_tokens(["<think>"])
    inner.save(str(tmp_path / "tokenizer.4.0.0.json"))
    edit_json(tmp_path / "tokenizer_config.json", fast_tokenizer_files=["tokenizer.4.0.0.json", "tokenizer.9.0.0.json"])
    assert assert_as_transformers(tmp_path)[0][0] == 257


def test_mistrals_mended_pattern(tmp_path):
    save_tiny("Mistral", tmp_path, tokenizer=False)
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "'s", *(f"_{index}" for index in range(100_000))]
    inner = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("'", "s")]))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("'", "isolated"), to_bytes])
    inner.save(str(tmp_path / "tokenizer.json"))
    edit_json(tmp_path / "config.json", transformers_version="4.50.0")
    edit_json(tmp_path / "tokenizer_config.json", fix_mistral_regex=True)
    ids = load(tmp_path).tokenizer.encode(TEXTS[1])
    assert ids == AutoTokenizer.from_pretrained(tmp_path)(TEXTS[1]).input_ids != inner.encode(TEXTS[1]).ids


@pytest.mark.parametrize("insists", [False, True])
def test_spaces_are_closed_up_in_generated_text(folder, insists):
    key, text = "clean_up_tokenization_spaces", "So it is n't , he 's n ' t  ' ve . ' x ."
    edit_json(
        folder / "tokenizer_config.json", **{key: True, f"{key}_for_bpe_even_though_it_will_corrupt_output": insists}
    )
    model, peer = load(folder), AutoTokenizer.from_pretrained(folder)
    ids = peer(text).input_ids
    found = model.generate(ids[:1], len(ids) - 1, sequence_bias=[[ids[:end], 99] for end in range(2, len(ids) + 1)])
    assert found.text == peer.decode(ids[1:]) == model.tokenizer.decode(ids[1:])
    assert (found.text != text[1:]) == insists
    assert "".join(model.explain(ids).tokens) == text


def test_words_that_need_another_program_are_refused(tmp_path):
    save_classifier("Bert", tmp_path)
    AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", word_tokenizer_type="mecab")
    with pytest.warns(UserWarning, match="word_tokenizer_type='mecab'"):
        assert load(tmp_path).tokenizer is None


def test_results_are_not_resumed_under_other_settings(folder, tmp_path):
    (tmp_path / "in.txt").write_text("a\n")
    explain_dataset(load(folder), tmp_path / "in.txt", tmp_path / "out.jsonl")
    edit_json(folder / "special_tokens_map.json", eos_token="a")
    with pytest.raises(hw.FormatError, match="tokenizer"):
        explain_dataset(load(folder), tmp_path / "in.txt", tmp_path / "out.jsonl")


def test_no_space_before_unigram_pieces(tmp_path):
    save_encoder("XLMRoberta", "ForMaskedLM", tmp_path)
    assert len(load(tmp_path).tokenizer.encode("ly")) == 4
    edit_json(tmp_path / "tokenizer_config.json", add_prefix_space=False)
    assert load(tmp_path).tokenizer.encode("ly") == AutoTokenizer.from_pretrained(tmp_path)("ly").input_ids
    assert len(load(tmp_path).tokenizer.encode("ly")) == 3
