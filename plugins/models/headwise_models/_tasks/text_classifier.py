"""A classifier of texts, or of pairs of texts."""

from headwise_models._tasks.model import Classifier
from headwise_models._tasks.reader import Choice, Reader
from headwise_models._text.tokenizer import Tokens


class TextClassifier(Classifier, Reader):
    """What `load` returns for a sequence classifier or a reranker. A target is a label's name or index.

    Attributes:
        labels: the name of each logit.
    """

    def _id(self, name: str, choice: Choice, tokens: Tokens) -> int | None:
        return self._label(name, choice)

    def _name_of(self, target_id: int, prompt: Tokens) -> str:
        return self.labels[target_id]
