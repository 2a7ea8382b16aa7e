"""Real checkpoints, built from headwise's modules: load one, run it, and explain its predictions.

The public interface is what this module and `kit` export. Any name that starts with an underscore is private.
"""

from headwise_models._circuits.task import Task
from headwise_models._datasets.explain_dataset import DatasetSummary, explain_dataset
from headwise_models._datasets.task_file import read_task
from headwise_models._errors import (
    CheckpointError,
    InsufficientMemoryError,
    ModelNotFoundError,
    NumericError,
    PromptError,
    UnsupportedModelError,
)
from headwise_models._evaluation.evaluate import evaluate
from headwise_models._evaluation.prompts import long_prompts
from headwise_models._evaluation.result import Estimate, Evaluation
from headwise_models._family import Family
from headwise_models._generating.detokenizer import NewToken
from headwise_models._heads.activation import Activation
from headwise_models._loading.from_module import from_module
from headwise_models._loading.load import load
from headwise_models._models.encoders import (
    MaskedLanguageModel,
    QuestionAnswerer,
    SentenceEmbedder,
    TextClassifier,
    TokenClassifier,
)
from headwise_models._models.language import EncoderDecoderModel, LanguageModel
from headwise_models._models.vision import ImageClassifier, ImageEmbedder
from headwise_models._report import output as _output  # noqa: F401 (it gives the results their pages)
from headwise_models._results.answer import AnswerExplanation
from headwise_models._results.circuit import Circuit, Scores
from headwise_models._results.citation import Citation
from headwise_models._results.explanation import Account, Explanation
from headwise_models._results.image import ImageExplanation
from headwise_models._results.run import Answer, Generation, HeadWeights, LensLayer, RunResult, Tag
from headwise_models._stages.autoencoder import SparseAutoencoder
from headwise_models._stages.edits import Add, Apply, Hide, Set
from headwise_models._text.tokenizer import Tokenizer

__all__ = [
    "Account",
    "Activation",
    "Add",
    "Answer",
    "AnswerExplanation",
    "Apply",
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
    "HeadWeights",
    "Hide",
    "ImageClassifier",
    "ImageEmbedder",
    "ImageExplanation",
    "InsufficientMemoryError",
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
    "SparseAutoencoder",
    "Tag",
    "Task",
    "TextClassifier",
    "TokenClassifier",
    "Tokenizer",
    "UnsupportedModelError",
    "evaluate",
    "explain_dataset",
    "from_module",
    "load",
    "long_prompts",
    "read_task",
]
