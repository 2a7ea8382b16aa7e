"""The errors of models, beside those of headwise itself."""

from headwise import FormatError, HeadwiseError, MissingFileError


class ModelNotFoundError(MissingFileError):
    """A model is missing, gated or unreachable."""


class CheckpointError(FormatError):
    """A checkpoint is damaged, contradicts itself, or has its weights only in a pickle."""


class UnsupportedModelError(CheckpointError):
    """A checkpoint or a model in memory is sound, but needs something that headwise's own layers do not implement."""


class PromptError(HeadwiseError, ValueError):
    """A prompt or a target cannot be used with this model."""


class NumericError(HeadwiseError, ArithmeticError):
    """A model gave NaN or infinity."""


class InsufficientMemoryError(HeadwiseError, MemoryError):
    """By an estimate made before the work, a prompt would not fit in memory."""
