"""What an engine is written with. See docs/guides/writing-an-engine.md."""

from headwise_models._checkpoints.sentence_settings import SentenceSettings
from headwise_models._engines.base import (
    Call,
    Engine,
    GenerationRequest,
    InputRelevance,
    Recording,
    Seed,
    observed_logits,
)
from headwise_models._engines.plugin import EngineInfo, LoadRequest
from headwise_models._generating.detokenizer import Detokenizer
from headwise_models._heads.logits import LabelHead, NextTokenHead
from headwise_models._heads.similarity import SimilarityHead
from headwise_models._inputs import Batch, MediaSegment, ModelInput, TextSegment
from headwise_models._options import IMAGE_DEFAULTS, ExplainOptions
from headwise_models._pipeline import Pipeline
from headwise_models._processors.embedder import EmbedderProcessor
from headwise_models._processors.image import ImageProcessor
from headwise_models._processors.seq2seq import Seq2SeqProcessor
from headwise_models._processors.text import TextProcessor
from headwise_models._processors.vocabulary import Vocabulary
from headwise_models._stages.activations import StageReachedError
from headwise_models._stages.catalog import Catalog
from headwise_models._stages.editor import Editor
from headwise_models._text.chat import ChatTemplate
from headwise_models._text.chat_offsets import with_offsets
from headwise_models._text.tokenizer import Tokens
from headwise_models._text_tasks import text_parts
from headwise_models._vision.images import open_image

__all__ = [
    "IMAGE_DEFAULTS",
    "Batch",
    "Call",
    "Catalog",
    "ChatTemplate",
    "Detokenizer",
    "Editor",
    "EmbedderProcessor",
    "Engine",
    "EngineInfo",
    "ExplainOptions",
    "GenerationRequest",
    "ImageProcessor",
    "InputRelevance",
    "LabelHead",
    "LoadRequest",
    "MediaSegment",
    "ModelInput",
    "NextTokenHead",
    "Pipeline",
    "Recording",
    "Seed",
    "SentenceSettings",
    "Seq2SeqProcessor",
    "SimilarityHead",
    "StageReachedError",
    "TextProcessor",
    "TextSegment",
    "Tokens",
    "Vocabulary",
    "observed_logits",
    "open_image",
    "text_parts",
    "with_offsets",
]
