"""What every loaded model has, and what those that read text have too."""

from headwise import Module
from headwise_models._checkpoint import Checkpoint
from headwise_models._prompts import Vocabulary
from headwise_models._tokenizer import Tokenizer


class Model:
    def __init__(self, checkpoint: Checkpoint, network: Module) -> None:
        self._source, self._network = checkpoint._source, network
        self.name, self.config = self._source.name, dict(checkpoint.config)

    @property
    def device(self) -> str:
        return self._network.device

    @property
    def dtype(self) -> str:
        return self._network.dtype

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} on {self.device!r} in {self.dtype}>"


class TextModel(Model):
    _vocabulary: Vocabulary

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._vocabulary.tokenizer

    @property
    def vocab_size(self) -> int:
        return self._vocabulary.size

    @property
    def context_length(self) -> int:
        return self._vocabulary.context_length
