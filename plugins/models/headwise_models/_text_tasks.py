"""The processor and the head of each task on text. They are the same for every engine."""

from collections.abc import Mapping, Sequence
from typing import Any

from headwise_models._checkpoints.sentence_settings import SentenceSettings
from headwise_models._heads.base import Head
from headwise_models._heads.logits import LabelHead, MaskedTokenHead, NextTokenHead, TagHead
from headwise_models._heads.similarity import SimilarityHead
from headwise_models._heads.span import MAX_PAIR_LENGTH, SpanHead
from headwise_models._processors.embedder import EmbedderProcessor
from headwise_models._processors.seq2seq import Seq2SeqProcessor
from headwise_models._processors.text import TextProcessor
from headwise_models._processors.token_types import TokenTypes
from headwise_models._processors.vocabulary import Vocabulary
from headwise_models._text.chat import ChatTemplate


def text_parts(
    task: str,
    vocabulary: Vocabulary,
    config: Mapping[str, Any],
    *,
    chat_template: ChatTemplate | None = None,
    labels: Sequence[str] = (),
    token_type_count: int = 0,
    decoder_prompt: Sequence[int] = (),
    sentences: SentenceSettings | None = None,
    example_ids: Sequence[int] = (0, 0),
) -> tuple[TextProcessor, Head]:
    """`config` has the keys of config.json. Each of the keywords matters to only some tasks."""
    if task == "language model":
        return TextProcessor(vocabulary, chat_template, example_ids=example_ids), NextTokenHead(vocabulary)
    if task == "encoder-decoder":
        return Seq2SeqProcessor(vocabulary, chat_template, decoder_prompt), NextTokenHead(
            vocabulary, len(decoder_prompt)
        )
    if task == "sentence embedder":
        settings = sentences or SentenceSettings()
        return EmbedderProcessor(vocabulary, settings), SimilarityHead(settings.similarity)
    tokenizer, longest = vocabulary.tokenizer, None
    head: Head
    if task == "question answerer":
        named = None if tokenizer is None else tokenizer.special_token_id("sep_token")
        head = SpanHead(vocabulary.context_length, config.get("sep_token_id") if named is None else named)
        longest = max(MAX_PAIR_LENGTH, vocabulary.context_length)
    elif task == "masked language model":
        head = MaskedTokenHead(vocabulary, config.get("mask_token_id"))
    else:
        head = (TagHead if task == "token classifier" else LabelHead)(labels, config.get("problem_type"))
    types = TokenTypes.of(token_type_count, tokenizer, config.get("sep_token_id"))
    return TextProcessor(vocabulary, chat_template, types, example_ids=example_ids, max_pair_length=longest), head
