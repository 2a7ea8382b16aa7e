"""Heads whose score is one logit: alone, less the mean logit, or less a rival's."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from headwise_models._arrays import Floats
from headwise_models._errors import PromptError
from headwise_models._heads.base import RIVALS, Head, Score, ScoreRequest
from headwise_models._inputs import ModelInput
from headwise_models._processors.vocabulary import Vocabulary
from headwise_models._text.labels import label_index
from headwise_models._text.places import choose_index, token_at


class LogitHead(Head):
    """Attributes:
    activation: what makes probabilities of the logits: "softmax", "sigmoid", or None for regression.
    """

    activation: str | None = "softmax"

    @abstractmethod
    def ids(self, name: str, target: Any) -> tuple[int, ...]:
        """Those that a target or a contrast can mean."""

    def position(self, model_input: ModelInput, at: Any) -> int:
        """Where the logits are read, from the end."""
        return -1

    def request(
        self, *inputs: ModelInput, target: Any = None, contrast: Any = None, at: Any = None, **_: Any
    ) -> ScoreRequest:
        position = self.position(inputs[0], at)
        return ScoreRequest(self, inputs, range(position, position + 1), *self.choices(target, contrast))

    def choices(self, target: Any, contrast: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that each can mean."""
        targets, contrasts = (
            () if x is None else self.ids(n, x) for n, x in (("target", target), ("contrast", contrast))
        )
        if targets and contrasts and targets[0] == contrasts[0]:
            raise PromptError(f"contrast must differ from the target, but both are the {self.noun} {targets[0]}")
        if targets and contrasts and set(targets) & set(contrasts):  # two spellings of a word are being compared
            return targets[:1], contrasts[:1]
        return targets, contrasts

    def log_probabilities(self, logits: Floats) -> Floats | None:
        if self.activation != "softmax":
            return None if self.activation is None else np.asarray(-np.logaddexp(0.0, -logits))
        shifted = logits - logits.max()
        return np.asarray(shifted - np.log(np.exp(shifted).sum()))

    def score(self, request: ScoreRequest, outputs: Sequence[Floats], kind: str | None) -> Score:
        """A contrast overrides `kind`. The mean logit is subtracted by default only where a softmax ignores it."""
        (logits,), weights = outputs[0], np.zeros(outputs[0].shape)
        prediction_id = int(logits.argmax())
        target_id = max(request.targets, key=logits.__getitem__, default=prediction_id)
        contrast_id = max(request.contrasts, key=logits.__getitem__, default=None)
        if target_id == contrast_id:
            raise PromptError(f"contrast must differ from the target, but both are the {self.noun} {target_id}")
        kind = "logit" if len(logits) == 1 else kind or ("centered" if self.activation == "softmax" else "logit")
        weights[0, target_id], value = 1, logits[target_id]
        if contrast_id is not None:
            kind, weights[0, contrast_id], value = "contrast", -1, value - logits[contrast_id]
        elif kind == "centered":
            value -= logits.mean()
        logs, rivals = self.log_probabilities(logits), []
        if logs is not None:
            leaders = np.argpartition(-logits, min(RIVALS, len(logits) - 1))[: RIVALS + 1].tolist()
            ranked = sorted(leaders, key=lambda index: (-logits[index], index))
            rivals = [(index, float(np.exp(logs[index]))) for index in ranked if index != target_id]
        return Score(
            request=request,
            kind=kind,
            value=float(value),
            weights=[weights],
            target_id=target_id,
            contrast_id=contrast_id,
            prediction_id=prediction_id,
            log_probability=None if logs is None else float(logs[target_id]),
            rivals=rivals[:RIVALS],
            at=[len(request.inputs[0]) + request.positions[0]] if "at" in self.arguments else [],
        )


class NextTokenHead(LogitHead):
    """A language model's. `decoder_prompt_length` tokens at the start of a decoder are no part of its text."""

    noun = "token"

    def __init__(self, vocabulary: Vocabulary, decoder_prompt_length: int = 0) -> None:
        self.vocabulary, self._skipped = vocabulary, decoder_prompt_length

    def ids(self, name: str, target: Any) -> tuple[int, ...]:
        hint = "; or explain them all with explain_answer, which is --answer on the command line"
        return self.vocabulary.spellings(name, target, hint if name == "target" else "")

    def name(self, index: int, model_input: ModelInput) -> str:
        written = model_input.decoder_input_ids
        return self.vocabulary.texts([index], written[self._skipped :] if written else model_input.input_ids)[0]


class MaskedTokenHead(LogitHead):
    """It reads the prompt's mask, or `at`."""

    noun, arguments = "token", ("target", "contrast", "at")

    def __init__(self, vocabulary: Vocabulary, mask_token_id: int | None) -> None:
        self.vocabulary, tokenizer = vocabulary, vocabulary.tokenizer
        named = None if tokenizer is None else tokenizer.special_token_id("mask_token")
        self.mask_token = None if tokenizer is None else tokenizer.special_tokens_map.get("mask_token")
        self._mask_id = mask_token_id if named is None else named

    def position(self, model_input: ModelInput, at: Any) -> int:
        if at is not None:
            return token_at(model_input.tokens, at) - len(model_input)
        if (mask := self._mask_id) is None:
            raise PromptError("this checkpoint does not say which token is its mask, so give the mask's index as at")
        found = [index for index, token in enumerate(model_input.input_ids) if token == mask]
        if not found:
            raise PromptError(f"the prompt has no mask; put {self.mask_token or f'the id {mask}'} in place of a word")
        if len(found) > 1:
            raise PromptError(f"the prompt has {len(found)} masks; {choose_index(found)}")
        return found[0] - len(model_input)

    def ids(self, name: str, target: Any) -> tuple[int, ...]:
        if not isinstance(target, str) or (tokenizer := self.vocabulary.tokenizer) is None:
            return self.vocabulary.spellings(name, target)
        ending = tokenizer.token_to_id(target) if target.startswith("##") else None  # of a word
        found = self.vocabulary.spellings(name, ending or target)
        if found[0] == tokenizer.special_token_id("unk_token") and target != tokenizer.special_tokens_map["unk_token"]:
            raise PromptError(f"{name} {target!r:.200} is not in the vocabulary")
        return found

    def name(self, index: int, model_input: ModelInput) -> str:
        tokenizer = self.vocabulary.tokenizer
        return f"<{index}>" if tokenizer is None else tokenizer.decode([index], clean_up=False)


class LabelHead(LogitHead):
    """A classifier's. `problem_type` is the config's."""

    noun = "label"

    def __init__(self, labels: Sequence[str], problem_type: str | None = None) -> None:
        self.labels = list(labels)
        if problem_type == "regression":
            self.activation = None
        elif problem_type == "multi_label_classification" or len(labels) == 1:
            self.activation = "sigmoid"

    def ids(self, name: str, target: Any) -> tuple[int, ...]:
        return (label_index(self.labels, name, target),)

    def name(self, index: int, model_input: ModelInput) -> str:
        return self.labels[index]


class TagHead(LabelHead):
    """Each token has labels of its own, and `at` says whose are meant."""

    arguments = ("target", "contrast", "at")
    required: tuple[str, ...] = ("at",)

    def position(self, model_input: ModelInput, at: Any) -> int:
        if at is None:
            raise PromptError("a token classifier labels every word, so say which to explain with at (--at)")
        return token_at(model_input.tokens, at) - len(model_input)


class LastTagHead(TagHead):
    """Without `at`, it reads the last token."""

    required = ()

    def position(self, model_input: ModelInput, at: Any) -> int:
        return -1 if at is None else super().position(model_input, at)
