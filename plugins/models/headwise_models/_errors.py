"""The errors of models, beside those of headwise itself."""

from headwise import FormatError, HeadwiseError, MissingFileError


class ModelNotFoundError(MissingFileError):
    """A model is missing, gated or unreachable."""


class CheckpointError(FormatError):
    """A checkpoint is damaged, or asks for something that is not implemented."""


class PromptError(HeadwiseError, ValueError):
    """A prompt or a target cannot be used with this model."""


class NumericError(HeadwiseError, ArithmeticError):
    """A model gave NaN or infinity."""
