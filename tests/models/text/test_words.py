import pytest
from hypothesis import given
from hypothesis import strategies as st

from headwise_models._text.words import joined, word_starts


@pytest.mark.parametrize(
    ("tokens", "words"),
    [
        ("The| E|iffel| Tower|,| don|'t|.", "The| Eiffel| Tower|,| don't|."),
        ("in| |1|8|8|9|\n|Next", "in| 1889|\n|Next"),
        ("[CLS]|un|bear|able|[SEP]", "[CLS]|unbearable|[SEP]"),
        ("caf|é|| 東|||京", "café| 東|京"),
        ("e|\u0301|t| न|ह|ी|ं", "e\u0301t| नहीं"),
        ("👩|\u200d|👧|👍|🏽", "👩\u200d👧|👍🏽"),
        ("don|'|t| l|'|Italie| O|'|Brien", "don't| l|'|Italie| O'Brien"),
        ("3|.|14|,| 1|,|000|.", "3.14|,| 1,000|."),
        ("<s>||東|京|タ|ー|🇳|🇴|🇸|🇪|</s>", "<s>|東|京|タ|ー|🇳🇴|🇸🇪|</s>"),
        ("[CLS]|\u0301|a|\u200e|[SEP]", "[CLS]|\u0301|a\u200e|[SEP]"),
        ("|a| |'|b", "a| '|b"),
    ],
)
def test_words(tokens, words):
    tokens = tokens.split("|")
    assert joined(tokens, word_starts(tokens)) == words.split("|")


@given(st.text(min_size=1, max_size=12))
def test_words_lose_no_text_and_no_relevance(model, text):
    e = model.explain(text)
    assert "".join(e.words) == text
    assert all(e.words)
    assert len(e.word_relevance) == len(e.words)
    assert e.word_relevance.sum() == pytest.approx(e.relevance.sum(), abs=1e-4)


def test_a_word_gets_the_sum_of_its_tokens(model):
    e = model.explain("ab cde")
    assert e.word_relevance == pytest.approx([e.relevance[:2].sum(), e.relevance[2:].sum()], abs=1e-6)
