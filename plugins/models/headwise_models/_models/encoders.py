"""Models that read a text, or a pair of texts, and write none."""

from collections.abc import Sequence
from math import exp
from typing import Any

import numpy as np

from headwise._internal.checks import whole_number
from headwise.backend import Array
from headwise_models._arrays import Floats
from headwise_models._heads.logits import LabelHead, MaskedTokenHead
from headwise_models._inputs import Batch
from headwise_models._models.base import HasLens, Model, TextModel, checked_mask
from headwise_models._pipeline import Pipeline
from headwise_models._processors.embedder import EmbedderProcessor
from headwise_models._processors.text import Prompt
from headwise_models._results.run import Answer, Tag
from headwise_models._running import forward
from headwise_models._running.generation import text_processor
from headwise_models._stages.edits import Edits
from headwise_models._text.words import joined, visible_span, word_span, word_starts


class EncoderModel(TextModel):
    """`explain` and `run` take `pair`, a second text that the model reads after the first, and `token_type_ids`."""

    def logits(self, ids: Any, *, padding_mask: Any = None, token_type_ids: Any = None, edit: Edits = ()) -> Array:
        """(N, L) token ids -> (N, labels), or (N, L, ...) if each token has its own, as an array of the model's device.

        Pads may be on either side. By default, what follows a row's first separator has the second token type.
        """
        checked, kinds = self._vocabulary.check_ids("ids", ids, "N", "L"), text_processor(self.pipeline).token_types
        mask = checked_mask("padding_mask", padding_mask, checked.shape)
        types = kinds.for_ids(checked, mask, token_type_ids) if kinds else None
        batch = Batch(size=len(checked), input_ids=checked, attention_mask=mask, token_type_ids=types)
        return forward.logits(self.pipeline, batch, edit)


class HasLabels(HasLens):
    @property
    def labels(self) -> list[str]:
        """The name of each logit."""
        return _label_head(self.pipeline).labels


class TextClassifier(EncoderModel, HasLabels):
    """What `load` returns for a sequence classifier, a reranker or a reward model. A target is a label."""


class VectorClassifier(Model, HasLabels):
    """What `from_module` returns with no embedding. A prompt is an array (L, width), whose rows `tokens` may name."""


class TokenClassifier(EncoderModel, HasLabels):
    """What `load` returns for a token classifier. `explain` needs `at`: a word, or the index of a token."""

    def tag(self, prompt: Prompt, *, edit: Edits = (), **options: Any) -> list[Tag]:
        """Each word of `prompt` with its label."""
        model_input, head = self.pipeline.process(prompt, **options), _label_head(self.pipeline)
        logits, tokens = self.run(model_input, edit=edit).logits[0].astype(np.float64), model_input.tokens
        starts, tags = word_starts(tokens.texts), []
        for word, at in zip(joined(tokens.texts, starts), starts, strict=True):
            if word.strip() and not (tokens.is_template and tokens.is_template[at]):
                logs = head.log_probabilities(logits[at])
                tags.append(
                    Tag(
                        word[slice(*visible_span(word))],
                        head.labels[logits[at].argmax()],
                        1.0 if logs is None else exp(logs.max()),
                        at,
                    )
                )
        return tags


class MaskedLanguageModel(EncoderModel, HasLens):
    """What `load` returns for one. `explain` reads the prompt's mask, or `at`. A target is one token, or its id."""

    @property
    def mask_token(self) -> str | None:
        """What to type for the missing word, such as "[MASK]" or "<mask>"."""
        assert isinstance(self.pipeline.head, MaskedTokenHead)
        return self.pipeline.head.mask_token


class QuestionAnswerer(EncoderModel):
    """What `load` returns for extractive question answering. `logits` has a start and an end for each token.

    `explain(question, pair=context)` explains a span's start logit plus its end logit, whatever `score` is. A target is
    a part of the context: its text, or its characters (start, end). A long context is read in overlapping windows.
    """

    def answer(self, question: str, context: str, *, edit: Edits = ()) -> Answer:
        """The span of up to 30 tokens that has the highest score."""
        request = forward.best_window(self.pipeline, self.pipeline.request(question, pair=context), edit)
        (window,) = request.inputs
        logits = self.run(window, edit=edit).logits[0].astype(np.float64)
        score = request.head.score(request, [logits], None)
        start, end = word_span(window.tokens, *score.at)
        answer = Answer(context[start:end])
        answer.start, answer.end, answer.no_answer_score = start, end, float(logits[0].sum())
        answer.score, answer.probability = score.value, exp(score.log_probability or 0.0)
        return answer


class SentenceEmbedder(TextModel):
    """What `load` returns for a checkpoint of sentence-transformers, or for an encoder with no head.

    `explain(text, pair=other)` explains their similarity. Each text gets half, and the embeddings' lengths are held
    constant. To `edit`, the two are a batch of two rows. `prompt_name` and `pair_prompt_name` choose among `prompts`.

    Attributes:
        prompts: the texts that the checkpoint can put before the user's, by name.
        max_seq_length: a longer text is cut, with a warning.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        processor = pipeline.processor
        assert isinstance(processor, EmbedderProcessor)
        self.prompts, self.max_seq_length = dict(processor.settings.prompts), processor.max_seq_length

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        prompt_name: str | None = None,
        batch_size: int = 32,
        edit: Edits = (),
    ) -> Floats:
        """A list of texts -> (N, width) in NumPy, or one text -> (width,)."""
        return embed(self.pipeline, texts, batch_size, edit, prompt_name=prompt_name)


def embed(pipeline: Pipeline, prompts: Any, batch_size: int, edit: Edits, **arguments: Any) -> Floats:
    size, inputs = whole_number("batch_size", batch_size), pipeline.process_all(prompts, **arguments)
    vectors = np.array(
        [row.outputs for row in forward.forward(pipeline, inputs, pipeline.plan(edit, inputs), batch_size=size)]
    )
    return np.asarray(vectors[0] if pipeline.processor.is_one_prompt(prompts) else vectors)


def _label_head(pipeline: Pipeline) -> LabelHead:
    assert isinstance(pipeline.head, LabelHead)
    return pipeline.head
