"""Generated texts on WordPiece, byte-level and SentencePiece tokenizers: ids, token texts, words and spans."""

import random
from functools import cache
from itertools import accumulate

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from headwise_models import Tokenizer, load
from headwise_models._checkpoints.source import Source
from headwise_models._text.parts import tokens_of_span
from headwise_models._text.places import token_at
from headwise_models._text.sentences import owners
from headwise_models._text.tokenizer_files import load_tokenizer
from headwise_models._text.words import joined, visible_span, word_span, word_starts

PUBLISHED = [
    "google-bert/bert-base-cased",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-multilingual-cased",
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
NAMES = [*(pytest.param(name, marks=pytest.mark.hub) for name in PUBLISHED), "Llama 2", "Mistral"]
LETTERS = [
    *("sufficient", "tromso", "Tromsø", "the", "Paris", "a", "1889", "café", "cafe\u0301", "e\u0301te\u0301", "naïve"),
    *("Straße", "İstanbul", "Việt", "Vie\u0323\u0302t", "Москва", "Ελλάδα", "שָׁלוֹם", "مَرْحَبًا", "می\u200cشود"),
    *("नहीं", "क्षत्रिय", "தமிழ்", "한국어", "\u1112\u1161\u11ab", "ሰላም", "\ufb01nal", "\uff21\uff22", "x²", "½"),
    *("\U0001d400\U0001d401", "soft\u00adhyphen", "nul\x00led", "re\ufffdplaced", "left\u200e", "\ufeffbom"),
]
JOINED = ["don't", "O\u2019Brien", "3.14", "1,000"]
SIGNS = ["😀", "👍🏽", "👩\u200d👩\u200d👧", "❤\ufe0f", "🇳🇴", "1\ufe0f\u20e3", "€", "?", "…", "東"]
SPACES = [" "] * 6 + ["  ", "\n", "\r\n", "\t", "\u00a0", "\u3000", " \n ", "\n\n"]
NOISE = [*LETTERS, *JOINED, *SIGNS, *SPACES, *"\x00\u200b\u200d\u0301\ufffd\ue000\u2581\x85(.", "東京タワー", "ภาษาไทย"]


@cache
def tokenizer_of(name):
    if name in PUBLISHED:
        return load_tokenizer(Source(name))
    special = ["<unk>", "<s>", "</s>"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    every_byte = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=special + every_byte, show_progress=False)
    backend.train_from_iterator([" ".join(LETTERS[1:9]), "x cat"], trainer)
    backend = tokenizers.Tokenizer(backend.model)
    backend.add_special_tokens(special)
    if name == "Llama 2":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    return Tokenizer(backend, {"bos_token": "<s>"})


def sentences(vocabulary, count=150):
    """Texts, each with its words and their spans."""
    draw = random.Random(0)
    for _ in range(count):
        words = draw.choices(vocabulary, k=draw.randint(1, 6))
        ends = ["", "", *SPACES]
        gaps = [draw.choice(ends), *draw.choices(SPACES, k=len(words) - 1), draw.choice(ends)]
        parts = [part for pair in zip(gaps, [*words, ""], strict=True) for part in pair]
        edges = list(accumulate(map(len, parts)))
        yield "".join(parts), words, list(zip(edges[:-2:2], edges[1:-2:2], strict=True))


def noise(count=150):
    draw = random.Random(0)
    return ["".join(draw.choices(NOISE, k=draw.randint(1, 8))) for _ in range(count)]


@pytest.mark.hub
@pytest.mark.parametrize("name", PUBLISHED)
def test_ids_are_those_of_transformers(name):
    peer, texts = AutoTokenizer.from_pretrained(name), noise()
    if "SmolLM2" in name:  # transformers 5 drops the step of its tokenizer.json that sets digits apart
        texts = [text for text in texts if not any(map(str.isnumeric, text))]
    assert [tokenizer_of(name).encode(text) for text in texts] == peer(texts).input_ids


@pytest.mark.parametrize("name", NAMES)
def test_tokens_join_to_any_text(name):
    for text in noise():
        tokens = tokenizer_of(name).tokenize(text)
        own = [(t, span) for t, span, is_added in zip(tokens.texts, tokens.spans(), tokens.is_template, strict=True)
               if not is_added]  # fmt: skip
        assert "".join(token for token, _ in own) == text or not own
        assert all(text[start:end] == token for token, (start, end) in own)
        assert "".join(joined(tokens.texts, word_starts(tokens.texts))) == "".join(tokens.texts) or not tokens.ids


@pytest.mark.parametrize("name", NAMES)
def test_each_word_is_the_users_word(name):
    for text, words, spans in sentences(LETTERS + JOINED + SIGNS):
        tokens = tokenizer_of(name).tokenize(text)
        starts = word_starts(tokens.texts)
        found = [
            (word[slice(*visible_span(word))], start)
            for word, start in zip(joined(tokens.texts, starts), starts, strict=True)
            if word.strip() and not tokens.is_template[start]
        ]
        assert [word for word, _ in found] == words, tokens.texts
        owned = owners(tokens, spans)
        assert [number for number in dict.fromkeys(owned) if number >= 0] == list(range(len(words)))
        for word, start in found:
            if text.count(word) == 1:
                assert token_at(tokens, word) == start, tokens.texts


@pytest.mark.hub
@pytest.mark.parametrize("name", [*PUBLISHED[:3], *PUBLISHED[5:7]])
def test_a_tag_is_read_at_the_token_that_transformers_calls_a_words_first(name):
    for text, _, _ in sentences([word for word in LETTERS if word.isalpha()]):
        tokens, word_ids = tokenizer_of(name).tokenize(text), tokenizer_of(name).backend_tokenizer.encode(text).word_ids
        starts = word_starts(tokens.texts)
        words = zip(starts, joined(tokens.texts, starts), strict=True)
        starts = [start for start, word in words if word.strip() and not tokens.is_template[start]]
        assert starts == sorted({word_ids.index(word) for word in word_ids if word is not None}), tokens.texts


@pytest.mark.parametrize("name", NAMES)
def test_spans_land_on_whole_words(name):
    for text, _, spans in sentences(LETTERS + SIGNS):
        tokens = tokenizer_of(name).tokenize("Which one", text)
        within = np.array(tokens.segments, bool) & ~np.array(tokens.is_template)
        hits = [np.flatnonzero(tokens_of_span(span, tokens.texts, within, np.array(tokens.spans()))) for span in spans]
        for span, hit in zip(spans, hits, strict=True):
            assert {word_span(tokens, index, index) for index in hit} == {span}, tokens.texts
        assert word_span(tokens, hits[0][-1], max(hits[-1][0], hits[0][-1])) == (spans[0][0], spans[-1][1])


@pytest.mark.hub
@pytest.mark.parametrize(
    ("context", "token", "answer"),
    [
        ("首都は東京です", "東", "東"),
        ("It was Tesla's idea", " Tesla", "Tesla"),
        ("in \x00 \ufffd Oslo \x00", " \x00 \ufffd Oslo \x00", "Oslo"),
    ],
)
def test_a_span_grows_no_further_than_its_word(context, token, answer):
    tokens = tokenizer_of("google-bert/bert-base-multilingual-cased").tokenize("Where?", context)
    index = tokens.texts.index(token)
    assert context[slice(*word_span(tokens, index, index))] == answer


@pytest.mark.parametrize("name", NAMES)
def test_texts_of_ids_join_to_what_they_decode_to(name):
    tokenizer, draw = tokenizer_of(name), random.Random(0)
    lacking = tokenizer.vocab_size + 5
    for text in [*noise(60), "한국어와" * 12]:
        ids = tokenizer.encode(text, add_special_tokens=False)
        expected = tokenizer.decode(ids, clean_up=False)
        for _ in range(2):
            ids.insert(draw.randint(0, len(ids)), lacking)
        assert "".join(tokenizer.token_texts(ids)) == expected


@pytest.mark.parametrize("name", ["Llama 2", "Mistral"])
def test_a_word_keeps_its_space_after_an_id_that_the_tokenizer_lacks(name):
    tokenizer = tokenizer_of(name)
    the, cat, lacking = tokenizer.token_to_id("▁the"), tokenizer.token_to_id("▁cat"), tokenizer.vocab_size
    assert tokenizer.token_texts([lacking, cat], [the]) == ["", " cat"]
    assert tokenizer.token_texts([cat], [the, *[lacking] * 9]) == [" cat"]


@pytest.mark.parametrize("name", [NAMES[1], NAMES[3], NAMES[6], "Llama 2"])
def test_a_text_that_fits_is_never_said_to_exceed(name):
    tokenizer = tokenizer_of(name)
    for unit in ("".join(noise(30)), "x" * 99 + "\u0142", "=", " ", "\x00", "123"):
        text = (unit * (70_000 // len(unit) + 1))[:70_000]
        count = len(tokenizer.encode(text))
        assert not tokenizer.exceeds(text, count)
        assert count < 2000 or tokenizer.exceeds(text, count - 1000)


@pytest.mark.hub
def test_the_answer_is_a_whole_word():
    model = load("distilbert/distilbert-base-cased-distilled-squad")
    context = "She has lived in tromso since May."
    e = model.explain("Where does she live?", pair=context, target="oms")
    answer = model.answer("Where does she live?", context)
    assert e.target == answer == context[answer.start : answer.end] == "tromso"
