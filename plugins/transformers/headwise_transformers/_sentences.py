"""Processors for the models of sentence-transformers, which prepares their texts itself."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from headwise_models import PromptError
from headwise_models.engine import (
    EmbedderProcessor,
    ModelInput,
    SentenceSettings,
    TextProcessor,
    Tokens,
    Vocabulary,
    with_offsets,
)
from headwise_transformers._images import as_arrays


class SentenceProcessor(EmbedderProcessor):
    def __init__(self, vocabulary: Vocabulary, model: Any) -> None:
        settings = SentenceSettings(
            similarity=str(model.similarity_fn_name),
            max_seq_length=model.max_seq_length,
            prompts=dict(model.prompts),
            default_prompt_name=model.default_prompt_name,
        )
        super().__init__(vocabulary, settings)
        self._model = model

    def __call__(self, prompt: Any, *, prompt_name: str | None = None, **_: Any) -> ModelInput:
        plain = super().__call__(prompt, prompt_name=prompt_name)
        if not isinstance(prompt, str):
            return plain
        prefix = self.settings.prompts.get(prompt_name or self.settings.default_prompt_name or "") or None
        return _as_prepared(
            self.vocabulary, plain, [prompt], lambda texts: self._model.preprocess(list(texts), prompt=prefix)
        )


class CrossEncoderProcessor(TextProcessor):
    def __init__(self, plain: TextProcessor, model: Any) -> None:
        super().__init__(plain.vocabulary, None, plain.token_types, example_ids=plain.example().input_ids)
        self._model = model

    def __call__(self, prompt: Any, *, pair: str | None = None, **arguments: Any) -> ModelInput:
        if pair is None and isinstance(prompt, str):
            raise PromptError("a cross-encoder scores two texts, so it needs pair (--pair)")
        plain, prefix = (
            super().__call__(prompt, pair=pair, **arguments),
            self._model.prompts.get(self._model.default_prompt_name),
        )
        if pair is None:
            return plain
        return _as_prepared(
            self.vocabulary,
            plain,
            [prompt, pair],
            lambda texts: self._model.preprocess([tuple(texts)], prompt=prefix or None),
        )


def _as_prepared(
    vocabulary: Vocabulary, plain: ModelInput, texts: Sequence[str], preprocess: Callable[[Sequence[str]], Any]
) -> ModelInput:
    """Its ids and features. If they are not the `plain` ones, as after a chat template, the texts are found in them."""
    features = as_arrays(preprocess(texts))
    ids = features.pop("input_ids")[0].tolist()
    notes = {
        name: value
        for name, value in features.items()
        if name != "attention_mask" and (name, value.tolist()) != ("modality", "text")
    }
    types = notes.pop("token_type_ids")[0].tolist() if "token_type_ids" in notes else None
    if ids == plain.input_ids:
        return replace(plain, features=notes)

    def render(others: Sequence[str]) -> str:
        return "".join(vocabulary.texts(preprocess(others)["input_ids"][0].tolist()))

    tokens = with_offsets(
        Tokens(vocabulary.check_ids("the prompt", ids, "L").tolist(), vocabulary.texts(ids), types), texts, render
    )
    if len(texts) == 2:  # each text of a pair counts its own characters
        offsets, length = np.array(tokens.spans()), len(texts[0])
        second = np.maximum.accumulate(offsets[:, 1] > length)
        tokens = tokens._replace(
            segments=second.astype(int).tolist(),
            offsets=[*map(tuple, np.maximum(offsets - length * second[:, None], 0).tolist())],
        )
    return replace(ModelInput.of(tokens), features=notes)
