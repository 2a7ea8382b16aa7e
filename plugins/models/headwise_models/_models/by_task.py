"""The class of each task."""

from typing import TypeAlias

from headwise_models._models.encoders import (
    MaskedLanguageModel,
    QuestionAnswerer,
    SentenceEmbedder,
    TextClassifier,
    TokenClassifier,
)
from headwise_models._models.language import EncoderDecoderModel, LanguageModel
from headwise_models._models.vision import ImageClassifier, ImageEmbedder
from headwise_models._pipeline import Pipeline

AnyModel: TypeAlias = (
    LanguageModel
    | TextClassifier
    | TokenClassifier
    | MaskedLanguageModel
    | QuestionAnswerer
    | SentenceEmbedder
    | ImageClassifier
    | ImageEmbedder
)
CLASSES: dict[str, type[AnyModel]] = {
    "language model": LanguageModel,
    "encoder-decoder": EncoderDecoderModel,
    "text classifier": TextClassifier,
    "token classifier": TokenClassifier,
    "masked language model": MaskedLanguageModel,
    "question answerer": QuestionAnswerer,
    "sentence embedder": SentenceEmbedder,
    "image classifier": ImageClassifier,
    "image embedder": ImageEmbedder,
}


def model_for(pipeline: Pipeline) -> AnyModel:
    return CLASSES[pipeline.task](pipeline)
