"""The result of explaining a prediction, and the base that it shares with an answer's and an image's."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from headwise import ConfigError
from headwise._internal.checks import whole_number
from headwise_models._arrays import Flags, Floats, Integers
from headwise_models._errors import PromptError
from headwise_models._results.codec import NOT_STORED, Result
from headwise_models._results.views import HasPage, HasPlot
from headwise_models._text.parts import tokens_of_span, tokens_of_text
from headwise_models._text.words import joined, word_starts

_MAX_STORED_NUMBERS = 1 << 26  # each takes about 50 bytes on its way to JSON
_SHOWN = 3  # words and heads, when it is printed


@dataclass(frozen=True, kw_only=True)
class Account:
    """Where a score went. The parts add up to it.

    Attributes:
        tokens, image, audio: what reached each.
        answers: between two contrasted answers, what reached their own earlier tokens.
        positions: what reached learned position embeddings.
        softmax: what attention, and a router's softmax, took in and did not pass on. It is zero under CP-LRP.
        biases: the rest, which biases keep. It includes rounding, and the stabiliser's share under `exact`.
        edits: what edits absorbed: the values that they put in, and an autoencoder's error.
    """

    tokens: float
    image: float = 0.0
    audio: float = 0.0
    answers: float = 0.0
    positions: float
    softmax: float
    biases: float
    edits: float = 0.0

    def __sub__(self, other: Self) -> Self:
        return type(self)(**{name: share - vars(other)[name] for name, share in vars(self).items()})


@dataclass(frozen=True, eq=False)
class MediaRelevance:
    """An image's map (rows, cols), or a sound's (frames,) over so many `seconds`. JSON leaves out the `preview`."""

    kind: Literal["image", "audio"]
    relevance: Floats
    seconds: float | None = None
    preview: NDArray[np.uint8] | None = field(default=None, repr=False, metadata=NOT_STORED)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BaseExplanation(Result, HasPage, HasPlot):
    """How a score is shared out among tokens, layers and heads. Nothing is normalised.

    `save_html` and `save_png` take `words=True`, to show whole words in place of tokens.

    Attributes:
        model: the hub name or folder of the model.
        tokens: the text of each token. A character that spans tokens goes to the first; the others are empty.
        relevance: how much each token adds to `score`, (L,).
        score_kind: "centered", "logit" or "contrast"; "cosine" or "dot"; or "activation".
        attention, residual_gamma, gamma: the rules.
        edits: the edits that the run was made with, in words.
        account: how much of `score` reached the tokens, and what absorbed the rest.
        layer_relevance: the relevance on each block's output at each token, (layers, L).
        head_relevance: the relevance on each head's output, (layers, heads). Zeros fill a layer with fewer heads.
        attention_maps: if asked for, each layer's weights (heads, L, L), or None for a recurrent layer.
        activations, stage_relevance: the stages that were read, and the relevance on each of their numbers.
        unit_counts: how many units each of those has for a token.
        media: the images or sounds in the prompt, in order.
        offsets: where each token starts and ends in the text that the user gave, (L, 2). Each text of a pair has its
            own count. It runs on through the messages of a conversation, and into an answer.
        is_template: true for what the user did not write, (L,): special tokens, and a chat template's. Such a token
            starts where it ends.
        segments: 0 for a token of the first text and 1 for one of the second, (L,). Stored results may lack these
            three, which are then None.
        minus: in a difference `a - b`, this is `b`.
    """

    model: str
    tokens: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    relevance: Floats
    score: float
    score_kind: str
    attention: str
    residual_gamma: float = 0.0
    gamma: float = 0.0
    edits: list[str] = field(default_factory=list)
    account: Account
    layer_relevance: Floats
    head_relevance: Floats
    head_counts: list[int]
    attention_maps: list[Floats | None] | None = None
    activations: dict[str, Floats] = field(default_factory=dict)
    stage_relevance: dict[str, Floats] = field(default_factory=dict)
    unit_counts: dict[str, int] = field(default_factory=dict)
    media: list[MediaRelevance] = field(default_factory=list)
    offsets: Integers | None = None
    is_template: Flags | None = None
    segments: Integers | None = None
    minus: "BaseExplanation | None" = None

    _noun: ClassVar[str] = "an explanation"
    _marks: ClassVar[tuple[str, ...]] = ("relevance",)
    _own_key: ClassVar[str]  # that the dicts of a subclass have, and those of its parent do not
    _classes: ClassVar[list[Any]] = []

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_own_key" in vars(cls):
            cls._classes.insert(0, cls)

    @property
    def subject(self) -> str:
        """What is explained, in words."""
        raise NotImplementedError

    @property
    def words(self) -> list[str]:
        """The tokens, joined into words and punctuation marks."""
        return joined(self.tokens, word_starts(self.tokens)) if self.tokens else []

    @property
    def word_relevance(self) -> Floats:
        """The sum of `relevance` over each of `words`."""
        return np.add.reduceat(self.relevance, word_starts(self.tokens)) if self.tokens else np.zeros(0)

    @property
    def image_relevance(self) -> Floats | None:
        """(rows, cols), over the first image as it was given. `media` has them all."""
        return next((each.relevance for each in self.media if each.kind == "image"), None)

    @property
    def audio_relevance(self) -> Floats | None:
        """(frames,), evenly over the sound."""
        return next((each.relevance for each in self.media if each.kind == "audio"), None)

    def relevance_of(self, part: str | tuple[int, int], *, segment: int | None = None) -> float:
        """The sum of `relevance` over the tokens that a part of the prompt touches.

        Args:
            part: its text, which must occur once, or its characters (start, end), as `offsets` counts them.
            segment: the text of a pair to look in. By default a text is looked for in both, and a span is in the first.
        """
        if not self.tokens:
            raise PromptError("this explanation has no text; its relevance is an array over the image")
        everywhere = np.ones(len(self.tokens), bool)
        segments = np.zeros(len(self.tokens), int) if self.segments is None else self.segments
        own = everywhere if self.is_template is None else ~self.is_template
        if segment is not None and segment not in (present := np.unique(segments).tolist()):
            raise PromptError(f"segment must be one of {present}, got {segment!r}")
        within = everywhere if segment is None else segments == segment
        if isinstance(part, str):
            in_prompt = np.arange(len(self.tokens)) < getattr(self, "prompt_length", len(self.tokens))
            hit = tokens_of_text(part, self.tokens, within, own & in_prompt, self.offsets)
        else:
            counts_anew = self.offsets is not None and 0 in self.offsets[own & (segments == 1), 0]
            within = segments == 0 if segment is None and counts_anew else within
            hit = tokens_of_span(part, self.tokens, within, self.offsets)
        return float(self.relevance[hit].sum(dtype=np.float64))

    def top_heads(self, count: int = 5) -> list[tuple[int, int, float]]:
        """(layer, head, relevance) of the heads that add most to the score, or take most from it."""
        return ranked_heads(self.head_relevance, self.head_counts)[: whole_number("count", count)]

    def top_units(self, stage: str, count: int = 5) -> list[tuple[int, float]]:
        """(unit, relevance over all tokens) of the neurons or features of a stage that was read, ranked likewise."""
        if stage not in self.stage_relevance:
            raise ConfigError(f"{stage!r:.80} was not read: name it in read=. This has {list(self.activations)!r:.300}")
        if not (units := self.unit_counts.get(stage)):
            raise ConfigError(f"{stage!r} is one neuron or attention's weights, so it has no units to rank")
        sums = self.stage_relevance[stage].reshape(-1, units).sum(axis=0, dtype=np.float64).tolist()
        return heapq.nlargest(whole_number("count", count), enumerate(sums), key=lambda pair: abs(pair[1]))

    def __sub__(self, other: Self) -> Self:
        """What differs between two explanations of the same score on the same tokens: every relevance, and the score.

        The other fields are those of the first. If the models differ in their layers or heads, the result has none.
        """
        if type(other) is not type(self):
            return NotImplemented
        if self.minus is not None or other.minus is not None:
            raise ConfigError("one of these is a difference already; subtract their relevance arrays")
        check_same_tokens(self.tokens, other.tokens)
        if (self.subject, self.score_kind) != (other.subject, other.score_kind):
            raise PromptError(
                f"a - b needs the same score, but a explains {self.subject} ({self.score_kind}) and b {other.subject} "
                f"({other.score_kind}); give both the same target, contrast and score, or use contrast= in one call"
            )
        if len({(each.relevance.shape, *(x.relevance.shape for x in each.media)) for each in (self, other)}) > 1:
            raise PromptError("a - b needs images or sounds of the same size, on the same grid")
        alike, theirs = self.head_counts == other.head_counts, other.stage_relevance
        return replace(
            self,
            relevance=self.relevance - other.relevance,
            score=self.score - other.score,
            account=self.account - other.account,
            layer_relevance=self.layer_relevance - other.layer_relevance if alike else self.layer_relevance[:0],
            head_relevance=self.head_relevance - other.head_relevance if alike else self.head_relevance[:0, :0],
            head_counts=self.head_counts if alike else [],
            media=[
                replace(a, relevance=a.relevance - b.relevance) for a, b in zip(self.media, other.media, strict=True)
            ],
            stage_relevance={
                k: x - theirs[k] for k, x in self.stage_relevance.items() if k in theirs and theirs[k].shape == x.shape
            },
            attention_maps=None,
            minus=replace(other, attention_maps=None),
        )

    def __repr__(self) -> str:
        less = "" if self.minus is None else f" less {self.minus.model}"
        lines = [f"<{type(self).__name__} of {self.subject} by {self.model}{less}: {self.score_kind} {self.score:+.3g}"]
        words = sorted(zip(self.words, self.word_relevance.tolist(), strict=True), key=lambda pair: -abs(pair[1]))
        found = {
            "words": [f"{word!r:.40} {share:+.3g}" for word, share in words[:_SHOWN]],
            "heads": [f"a{layer}.h{head} {share:+.3g}" for layer, head, share in self.top_heads(_SHOWN)],
            "edits": self.edits[:_SHOWN],
        }
        return "\n".join(lines + [f"  {name}: {', '.join(own)}" for name, own in found.items() if own]) + ">"

    def _to_stored(self) -> dict[str, Any]:
        arrays = [*(self.attention_maps or ()), *self.activations.values(), *self.stage_relevance.values()]
        if (count := sum(x.size for x in arrays if x is not None)) > _MAX_STORED_NUMBERS:
            raise PromptError(
                f"the attention maps and activations have {count:,} numbers, more than the limit of "
                f"{_MAX_STORED_NUMBERS:,} in JSON; shorten the prompt, or leave them out"
            )
        maps = {f"{each.kind}_relevance": each.relevance for each in reversed(self.media)}
        return super()._to_stored() | {"words": self.words, "word_relevance": self.word_relevance} | maps

    @classmethod
    def _class_of(cls, stored: Mapping[str, Any]) -> Any:
        """An answer's or an image's comes back as such."""
        return next((kind for kind in cls._classes if kind._own_key in stored), Explanation)

    def _validated(self) -> Self:
        length, layers, heads = len(self.tokens), len(self.head_counts), max(self.head_counts, default=0)
        places = (length,) if length else self.relevance.shape
        wanted = dict.fromkeys(("token_ids", "is_template", "segments"), (length,)) | {
            "relevance": places,
            "offsets": (length, 2),
            "layer_relevance": (layers if length else len(self.layer_relevance), *places),
            "head_relevance": (layers, heads),
        }
        fixed: dict[str, Any] = {}
        for name, shape in wanted.items():
            if (value := getattr(self, name)) is None or np.shape(value) == shape:
                continue
            if np.size(value) or np.prod(shape):
                raise ValueError(f"its {name} has the shape {np.shape(value)}, and should have {shape}")
            fixed[name] = value.reshape(shape)
        return replace(self, **fixed)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Explanation(BaseExplanation):
    """The evidence for one prediction.

    Attributes:
        target, target_id: the token or label that is explained.
        target_kind: "token", "label", "answer" for a span of the text, "similarity" or "activation".
        probability: the model's probability of the target, where it has one.
        contrast, contrast_id: the one whose logit is subtracted, if any.
        prediction, prediction_id: the model's most likely one. The id is -1 for an answer in another window.
        rivals: the five likeliest besides the target, each with its probability.
        at: the token whose label, word or activation is explained, or the first and the last of an answer.
    """

    target: str
    target_id: int
    target_kind: str = "label"
    probability: float | None
    contrast: str | None
    contrast_id: int | None
    prediction: str
    prediction_id: int
    rivals: list[tuple[str, float]] = field(default_factory=list)
    at: list[int] = field(default_factory=list)

    @property
    def subject(self) -> str:
        named = self.target if self.target_kind in ("similarity", "activation") else repr(self.target)
        rival = "" if self.contrast is None else f" against {self.contrast!r}"
        return named + rival + (f" at token {self.at[0]}" if self.at else "")


def check_same_tokens(ours: Sequence[str], theirs: Sequence[str]) -> None:
    for index, pair in enumerate(zip_longest(ours, theirs)):
        if pair[0] != pair[1]:
            first, second = ("has ended" if text is None else f"has {text!r}" for text in pair)
            raise PromptError(f"a - b needs the same tokens, but at position {index}, a {first} and b {second}")


def ranked_heads(head_relevance: Floats, head_counts: Sequence[int]) -> list[tuple[int, int, float]]:
    rows = zip(head_relevance.tolist(), head_counts, strict=True)
    heads = [(layer, head, row[head]) for layer, (row, size) in enumerate(rows) for head in range(size)]
    return sorted(heads, key=lambda entry: -abs(entry[2]))
