"""Real checkpoints, built from headwise's modules: load one, run it, and explain its predictions.

The public interface is what this module and `kit` export. Any name that starts with an underscore is private.
"""

from headwise_models._circuits.results import Circuit, Scores
from headwise_models._circuits.task import Task
from headwise_models._datasets.explain_dataset import DatasetSummary, explain_dataset
from headwise_models._datasets.task_file import read_task
from headwise_models._errors import (
    CheckpointError,
    ModelNotFoundError,
    NumericError,
    PromptError,
    UnsupportedModelError,
)
from headwise_models._evaluation.deletion import evaluate
from headwise_models._evaluation.result import Estimate, Evaluation
from headwise_models._explaining.answer import AnswerExplanation
from headwise_models._explaining.citation import Citation
from headwise_models._explaining.edits import Add, Hide, Set
from headwise_models._explaining.explanation import Account, Explanation
from headwise_models._explaining.image_explanation import ImageExplanation
from headwise_models._explaining.reading import LensLayer, RunResult
from headwise_models._family import Family
from headwise_models._generating.loop import Generation, NewToken
from headwise_models._tasks.embedder import SentenceEmbedder
from headwise_models._tasks.encoder_decoder import EncoderDecoderModel
from headwise_models._tasks.image_classifier import ImageClassifier
from headwise_models._tasks.language_model import LanguageModel
from headwise_models._tasks.load import load
from headwise_models._tasks.masked_model import MaskedLanguageModel
from headwise_models._tasks.question_answerer import Answer, QuestionAnswerer
from headwise_models._tasks.text_classifier import TextClassifier
from headwise_models._tasks.token_classifier import Tag, TokenClassifier
from headwise_models._text.tokenizer import Tokenizer

__all__ = [
    "Account",
    "Add",
    "Answer",
    "AnswerExplanation",
    "CheckpointError",
    "Circuit",
    "Citation",
    "DatasetSummary",
    "EncoderDecoderModel",
    "Estimate",
    "Evaluation",
    "Explanation",
    "Family",
    "Generation",
    "Hide",
    "ImageClassifier",
    "ImageExplanation",
    "LanguageModel",
    "LensLayer",
    "MaskedLanguageModel",
    "ModelNotFoundError",
    "NewToken",
    "NumericError",
    "PromptError",
    "QuestionAnswerer",
    "RunResult",
    "Scores",
    "SentenceEmbedder",
    "Set",
    "Tag",
    "Task",
    "TextClassifier",
    "TokenClassifier",
    "Tokenizer",
    "UnsupportedModelError",
    "evaluate",
    "explain_dataset",
    "load",
    "read_task",
]
