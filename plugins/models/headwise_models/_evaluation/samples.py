"""A prompt as the parts that are ranked and deleted: the tokens of a text, or the regions of an image."""

from abc import ABC, abstractmethod
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from headwise_models._arrays import Flags, Floats
from headwise_models._errors import PromptError
from headwise_models._explaining.attribution import Attribution
from headwise_models._heads.base import ScoreRequest
from headwise_models._inputs import ModelInput
from headwise_models._pipeline import Pipeline
from headwise_models._processors.image import ImageProcessor
from headwise_models._running.forward import forward
from headwise_models._running.generation import text_processor
from headwise_models._stages.edit_plan import EditPlan
from headwise_models._stages.edits import Add, Set
from headwise_models._text.parts import tokens_of_span, tokens_of_text
from headwise_models._text.words import word_starts

_MOST_REGIONS = 16  # on a side. Finer holes change an image's texture more than they hide its content


class ChangedInputs(NamedTuple):
    """Versions of one input, and the edit, with a row for each, that they run under."""

    inputs: list[ModelInput]
    plan: EditPlan | None = None


class Sample(ABC):
    """Attributes:
    deletable: a flag for each part. A method gives a value to each part too.
    evidence: the parts that are known to decide the target, if any are.
    length: about how many tokens the model makes of it.
    """

    deletable: Flags
    evidence: Flags | None = None
    length: int

    def __init__(self, pipeline: Pipeline, request: ScoreRequest) -> None:
        self.pipeline, self.request, (self.input,) = pipeline, request, request.inputs

    @abstractmethod
    def without(self, deleted: Flags, deletion: str) -> ChangedInputs:
        """One version for each row of `deleted`, (N, parts)."""

    @abstractmethod
    def scaled(self, scales: Floats) -> ChangedInputs:
        """For each of `scales`, the point on the line from the input with all parts set to zero (0) to itself (1)."""

    @abstractmethod
    def relevance(self, attribution: Attribution, scale: float = 1.0) -> Floats:
        """By part. For a `scaled` version, it is the gradient there times the whole input."""

    @abstractmethod
    def by_part(self, values: Floats) -> Floats:
        """From a value for each token that the model's layers see."""


class TextSample(Sample):
    """Special tokens stay, since a model breaks without them whatever the prompt says. So do a decoder's."""

    def __init__(self, pipeline: Pipeline, request: ScoreRequest, evidence: Any = None) -> None:
        super().__init__(pipeline, request)
        tokenizer, self._source_length = text_processor(pipeline).vocabulary.tokenizer, len(self.input.input_ids)
        self.length, special = len(self.input), [] if tokenizer is None else tokenizer.all_special_ids
        self.deletable = (np.arange(self.length) < self._source_length) & ~np.isin(self.input.tokens.ids, special)
        if evidence is not None:
            self.evidence = self._tokens_of(evidence)

    def without(self, deleted: Flags, deletion: str) -> ChangedInputs:
        if deletion == "remove":
            kept = ~deleted
            kept[~kept[:, : self._source_length].any(axis=1), self._source_length - 1] = True  # a model needs one
            return ChangedInputs([self.input.only(row) for row in kept])
        inputs = [replace(self.input) for _ in deleted]
        plan = self.pipeline.plan(Set("embedding", 0), inputs)
        return ChangedInputs(inputs, plan and plan.only_at(deleted[:, : self._source_length]))

    def scaled(self, scales: Floats) -> ChangedInputs:
        """By adding a constant, which the gradient passes through."""
        (row,) = forward(self.pipeline, [self.input], read=["embedding"], last=1)
        embeddings = row.activations["embedding"] * self.deletable[: self._source_length, None]
        inputs, shift = [replace(self.input) for _ in scales], (scales - 1).astype(embeddings.dtype)
        return ChangedInputs(inputs, self.pipeline.plan(Add("embedding", shift[:, None, None] * embeddings), inputs))

    def relevance(self, attribution: Attribution, scale: float = 1.0) -> Floats:
        return attribution.tokens

    def by_part(self, values: Floats) -> Floats:
        return values

    def points_at_evidence(self, values: Floats) -> bool:
        """Whether the word with the greatest sum of `values`, of those that can be deleted, touches the evidence."""
        assert self.evidence is not None
        starts = word_starts(self.input.tokens.texts)
        sums, is_deletable = np.add.reduceat(values * self.deletable, starts), np.add.reduceat(self.deletable, starts)
        return bool(np.add.reduceat(self.evidence, starts)[np.where(is_deletable, sums, -np.inf).argmax()])

    def _tokens_of(self, evidence: Any) -> Flags:
        """A text, a span (start, end) of the first text's characters, or a list of those."""
        tokens, is_list = self.input.tokens, isinstance(evidence, list | tuple | np.ndarray) and len(evidence) > 0
        offsets, own = np.array(tokens.spans()), ~np.array(tokens.is_template)
        in_first = np.array(tokens.segments) == 0
        try:
            found = [
                tokens_of_text(part, tokens.texts, np.ones_like(own), own, offsets)
                if isinstance(part, str)
                else tokens_of_span(part, tokens.texts, in_first, offsets)
                for part in (evidence if is_list and not isinstance(evidence[0], Integral) else [evidence])
            ]
        except PromptError as error:
            raise PromptError(f"the evidence: {error}") from None
        if not (flags := np.logical_or.reduce(found) & self.deletable).any():
            raise PromptError(f"the evidence {evidence!r:.200} has no token that can be deleted")
        return np.asarray(flags)


class ImageSample(Sample):
    """The parts are squares of whole patches, row by row. A normalised pixel of zero has the model's mean colour."""

    def __init__(self, pipeline: Pipeline, request: ScoreRequest, processor: ImageProcessor) -> None:
        super().__init__(pipeline, request)
        self._pixels = self.input.features["pixel_values"]
        self._size, self._patch = np.array(self._pixels.shape[-2:]), np.array(processor.patch_size)
        self._patches_a_side = int(np.ceil((self._size / self._patch).max() / _MOST_REGIONS))
        self.grid = -(-self._size // (self._patch * self._patches_a_side))
        self.deletable, self.length = np.ones(self.grid.prod(), bool), int((self._size // self._patch).prod())

    def without(self, deleted: Flags, deletion: str) -> ChangedInputs:
        rows, cols = (np.arange(n) // side for n, side in zip(self._size, self._patch, strict=True))
        region = rows[:, None] // self._patches_a_side * self.grid[1] + cols // self._patches_a_side
        return ChangedInputs([self._times(~row[region]) for row in deleted])

    def scaled(self, scales: Floats) -> ChangedInputs:
        return ChangedInputs([self._times(scale) for scale in scales.tolist()])

    def relevance(self, attribution: Attribution, scale: float = 1.0) -> Floats:
        return self._by_region(attribution.media[0]) / scale

    def by_part(self, values: Floats) -> Floats:
        """Class tokens come first, and are left out."""
        return self._by_region(values[-self.length :].reshape(self._size // self._patch))

    def _times(self, factor: Any) -> ModelInput:
        return replace(self.input, features={**self.input.features, "pixel_values": self._pixels * factor})

    def _by_region(self, patches: Floats) -> Floats:
        side = self._patches_a_side
        whole = np.pad(patches, [(0, lacking) for lacking in self.grid * side - patches.shape])
        return np.asarray(whole.reshape(self.grid[0], side, self.grid[1], side).sum(axis=(1, 3)).ravel())


def sample_of(pipeline: Pipeline, prompt: Any, evidence: Any = None, **arguments: Any) -> Sample:
    """Check a prompt, before any work. `arguments` are those of `Pipeline.request`."""
    request = pipeline.request(prompt, **arguments)
    sample: Sample
    if request.head is not pipeline.head:
        raise PromptError("evaluate follows the score of a token or a label, and not an activation")
    if request.contrasts and not request.targets:
        raise PromptError("a contrast needs a target that differs from it")
    if not isinstance(pipeline.processor, ImageProcessor):
        sample, parts = TextSample(pipeline, request, evidence), "tokens"
    elif evidence is None:
        sample, parts = ImageSample(pipeline, request, pipeline.processor), "regions"
    else:
        raise PromptError("evidence is a part of a text, and does not go with an image")
    if sample.deletable.sum() < 2:
        raise PromptError(f"the prompt needs at least 2 {parts} that can be deleted, or there is no order to test")
    return sample
