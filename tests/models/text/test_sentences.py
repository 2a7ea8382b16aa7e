import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headwise_models._text.sentences import sentence_spans

ENGLISH = [
    "It opened in 1902.[1]",
    "It closed in 1931.[2][3]",
    "It is big.[citation needed]",
    "It ended.[4]:12",
    "Berg et al. (2020) agree.",
    "Acme Inc. (Oslo) opened on Jan. 5.",
    "Dr. J. Smith paid 3.5 in the U.S. last\nyear.",
    "See Fig. 3 and Eq. (2) for details.",
    "The firm beat Sen. Warren and Lt. Col. Ross in court.",
    "It cost approx. 5 dollars.",
    "We use e.g. Python for this.",
    "He knew!",
    "Was it café 😀 time?",
    "(It was late.)",
]
OTHERS = ["今日は晴れです。", "यह घर है।", "هل أنت بخير؟", "یہ گھر ہے۔", "ሰላም ነው።", "Он родился в 1902 г. в Москве."]  # noqa: RUF001


def split(text):
    return [text[start:end] for start, end in sentence_spans(text)]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(ENGLISH), st.sampled_from([" ", "  ", "\n", "\r\n\r\n"])), max_size=5))
def test_sentences_that_are_joined_come_apart(pairs):
    assert split("".join(map("".join, pairs))) == [sentence for sentence, _ in pairs]


@pytest.mark.parametrize("sentence", OTHERS)
def test_other_scripts(sentence):
    assert split(f"{sentence} {sentence}") == [sentence] * 2


def test_quotations_headings_and_lists():
    expected = ['"Why?"', "He knew!", "Title", "1. One", "2. Two 好。", "是", "- a", "- b"]
    assert split('"Why?" He knew!\n\nTitle\n1. One\n2. Two 好。是\n- a\n- b') == expected


@settings(max_examples=500)
@given(st.text("aB1 .?!\"'()[]:\n\r。-é😀\x00\x1c\u00a0", max_size=30) | st.text(max_size=30))
def test_sentences_lose_nothing_but_spaces(text):
    assert "".join("".join(split(text)).split()) == "".join(text.split())
