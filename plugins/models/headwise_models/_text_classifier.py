"""A classifier of texts: logits and explanation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import LRPConfig, Module, Parameter
from headwise._modules.padding import Padding
from headwise.backend import Array
from headwise_models._attribution import rule_config
from headwise_models._checkpoint import Checkpoint
from headwise_models._classifier import Classifier
from headwise_models._decoder import lookup
from headwise_models._encoder import Encoder
from headwise_models._explanation import Explanation, explanation_of
from headwise_models._model import TextModel
from headwise_models._prompts import Prompt, Question, Vocabulary, ask_each, left_padded, type_option
from headwise_models._segments import Segments, checked_types
from headwise_models._tokenizer import Tokenizer
from headwise_models._wordpiece import wordpiece_tokenizer


class TextEncoder(Encoder):
    """`embed` is its front end, which stays off the tape."""

    def __init__(
        self, vocabulary: int, stem: Module, layers: Sequence[Module], pool: Module, width: int, labels: int
    ) -> None:
        super().__init__(stem, layers, pool, width, labels)
        self.embedding = Parameter(np.zeros((vocabulary, width), np.float32))

    def embed(self, ids: NDArray[np.int64]) -> Array:
        return lookup(self.backend, self.embedding.data, ids)


class TextClassifier(Classifier, TextModel):
    """What `load` returns for a sequence classifier.

    Attributes:
        name: the hub name or folder that it came from.
        config: the values of its config.json.
        labels: the name of each logit.
        tokenizer: None if the checkpoint has none; prompts must then be token ids.
    """

    _network: TextEncoder

    def __init__(self, checkpoint: Checkpoint, network: TextEncoder, context_length: int, types: int = 0) -> None:
        super().__init__(checkpoint, network)
        tokenizer = Tokenizer._from(self._source, wordpiece_tokenizer)
        segments = Segments.of(types, tokenizer, self.config.get("sep_token_id"))
        self._vocabulary = Vocabulary(network.embedding.data.shape[0], context_length, tokenizer, segments=segments)

    def logits(self, ids: Any, *, padding_mask: Any = None, token_type_ids: Any = None) -> Array:
        """(N, L) token ids -> (N, labels), as an array of the model's device. Pads may be on either side.

        By default, what follows a row's first separator has the second token type.
        """
        checked, segments = self._vocabulary.ids("ids", ids, "N", "L"), self._vocabulary.segments
        padding, types = Padding.of(self._network.backend, padding_mask, *checked.shape), None
        if token_type_ids is not None:
            types = checked_types(token_type_ids, checked.shape, segments)
        elif segments is not None:
            types = segments.types(checked, True if padding is None else padding.real)
        return self._logits(self._network.embed(checked), padding_mask=padding, token_types=types)

    def explain(
        self,
        prompt: Prompt,
        *,
        target: int | str | None = None,
        contrast: int | str | None = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
    ) -> Explanation:
        """How much each token of `prompt` adds to the score of a label.

        `target` and `contrast` are label names in any letter case, or indices. The target is by default the predicted
        label. The other options are those of `LanguageModel.explain`.
        """
        question = self._question(prompt, target, contrast)
        return self._explain([question], score, attention, exact, recompute, attention_maps)[0]

    def explain_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        targets: Sequence[int | str | None] | None = None,
        contrasts: Sequence[int | str | None] | None = None,
        score: str = "centered",
        attention: str = "attnlrp",
        recompute: bool = False,
        attention_maps: bool = False,
        exact: LRPConfig | None = None,
    ) -> list[Explanation]:
        """`explain` for each of `prompts`, in one padded pass. `targets` and `contrasts` have an entry for each."""
        questions = ask_each(self._question, prompts, targets, contrasts)
        return self._explain(questions, score, attention, exact, recompute, attention_maps) if questions else []

    def _question(self, prompt: Prompt, target: int | str | None, contrast: int | str | None) -> Question:
        return Question(
            self._vocabulary.prompt(prompt), self._label("target", target), self._label("contrast", contrast)
        )

    def _explain(
        self,
        questions: Sequence[Question],
        kind: str,
        attention: str,
        exact: LRPConfig | None,
        recompute: bool,
        attention_maps: bool,
    ) -> list[Explanation]:
        config = rule_config(self._network, attention, exact, recompute)
        ids, real = left_padded([question.tokens.ids for question in questions])
        scores, trace, maps = self._trace(
            self._network.embed(ids),
            [(question.target_id, question.contrast_id) for question in questions],
            kind,
            config,
            exact=exact is not None,
            attention_maps=attention_maps,
            padding_mask=real,
            recompute=recompute,
            **type_option([question.tokens for question in questions]),
        )
        return [
            explanation_of(
                self.name,
                question.tokens,
                score,
                trace=trace,
                maps=maps,
                row=row,
                columns=np.flatnonzero(real[row]),
                name=self.labels.__getitem__,
                target_kind="label",
                attention=config.attention,
            )
            for row, (question, score) in enumerate(zip(questions, scores, strict=True))
        ]
