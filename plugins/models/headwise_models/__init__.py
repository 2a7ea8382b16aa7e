"""Real checkpoints, built from headwise's modules: load one, run it, and explain its predictions.

The public interface is what this module exports. Any name that starts with an underscore is private.
"""

from headwise_models._answer import AnswerExplanation
from headwise_models._checkpoint import Checkpoint, Family
from headwise_models._errors import CheckpointError, ModelNotFoundError, NumericError, PromptError
from headwise_models._explanation import Account, Explanation
from headwise_models._language_model import Generation, LanguageModel, NewToken
from headwise_models._load import load
from headwise_models._tokenizer import Tokenizer

__all__ = [
    "Account",
    "AnswerExplanation",
    "Checkpoint",
    "CheckpointError",
    "Explanation",
    "Family",
    "Generation",
    "LanguageModel",
    "ModelNotFoundError",
    "NewToken",
    "NumericError",
    "PromptError",
    "Tokenizer",
    "load",
]
