"""Real checkpoints, built from headwise's modules: load one, run it, and explain its predictions.

The public interface is what this module exports. Any name that starts with an underscore is private.
"""

from headwise_models._answer import AnswerExplanation
from headwise_models._checkpoint import Checkpoint, Family
from headwise_models._datasets.running import DatasetSummary, explain_dataset
from headwise_models._errors import CheckpointError, ModelNotFoundError, NumericError, PromptError
from headwise_models._evaluation.deletion import evaluate
from headwise_models._evaluation.result import Estimate, Evaluation
from headwise_models._explanation import Account, Explanation
from headwise_models._generation import Generation, NewToken
from headwise_models._image_classifier import ImageClassifier
from headwise_models._image_explanation import ImageExplanation
from headwise_models._language_model import LanguageModel
from headwise_models._load import load
from headwise_models._text_classifier import TextClassifier
from headwise_models._tokenizer import Tokenizer

__all__ = [
    "Account",
    "AnswerExplanation",
    "Checkpoint",
    "CheckpointError",
    "DatasetSummary",
    "Estimate",
    "Evaluation",
    "Explanation",
    "Family",
    "Generation",
    "ImageClassifier",
    "ImageExplanation",
    "LanguageModel",
    "ModelNotFoundError",
    "NewToken",
    "NumericError",
    "PromptError",
    "TextClassifier",
    "Tokenizer",
    "evaluate",
    "explain_dataset",
    "load",
]
