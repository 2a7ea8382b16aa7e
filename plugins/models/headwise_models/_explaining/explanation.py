"""The result of explaining a prediction, and what it shares with that of a whole answer."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import zip_longest
from typing import Any, Self

import numpy as np

from headwise import ConfigError, FormatError
from headwise.checks import whole_number
from headwise.services import PathLike
from headwise_models._errors import PromptError
from headwise_models._explaining.parts import Flags, Integers, tokens_of_span, tokens_of_text
from headwise_models._explaining.scores import Floats
from headwise_models._explaining.showing import views
from headwise_models._explaining.storing import FORMAT_VERSION, KINDS, check_stored, plain, rebuilt
from headwise_models._text.words import joined, word_starts

_MOST_PLAIN_WEIGHTS = 1 << 26  # each takes about 50 bytes on its way to JSON


@dataclass(frozen=True, kw_only=True)
class Account:
    """Where a score went. The parts add up to it.

    Attributes:
        tokens: what reached the tokens.
        answers: between two contrasted answers, what reached their own earlier tokens.
        positions: what reached learned position embeddings.
        softmax: what attention, and a router's softmax, took in and did not pass on. It is zero under CP-LRP.
        biases: the rest, which biases keep. It includes rounding, and the stabiliser's share under `exact`.
        edits: what reached the values that `Set` and `Add` put in.
    """

    tokens: float
    answers: float = 0.0
    positions: float
    softmax: float
    biases: float
    edits: float = 0.0


@dataclass(frozen=True, kw_only=True, eq=False)
class Evidence:
    """How a score is shared out among tokens, layers and heads. Nothing is normalised.

    Attributes:
        model: the hub name or folder of the model.
        tokens: the text of each token. A character that spans tokens goes to the first; the others are empty.
        token_ids: their ids.
        relevance: how much each token adds to `score`, (L,).
        score: the number that is explained.
        score_kind: "centered", "logit" or "contrast"; for a similarity, "cosine" or "dot".
        attention: the rule, "attnlrp" or "cplrp".
        account: how much of `score` reached the tokens, and what absorbed the rest.
        layer_relevance: the relevance on each block's output at each token, (layers, L).
        head_relevance: the relevance on each head's output, (layers, heads). Zeros fill a layer with fewer heads.
        head_counts: how many heads each layer has.
        attention_maps: if asked for, each layer's weights (heads, L, L), or None for a recurrent layer.
        offsets: where each token starts and ends in the text that the user gave, (L, 2). Each text of a pair has its
            own count. It runs on through the messages of a conversation, and into an answer.
        is_template: true for what the user did not write, (L,): special tokens, and a chat template's. Such a token
            starts where it ends.
        segments: 0 for a token of the first text and 1 for one of the second, (L,). JSON from before these three
            fields leaves them None.
        minus: in a difference `a - b`, this is `b`.
    """

    model: str
    tokens: list[str]
    token_ids: list[int] = field(repr=False)
    relevance: Floats
    score: float
    score_kind: str
    attention: str
    account: Account
    layer_relevance: Floats = field(repr=False)
    head_relevance: Floats = field(repr=False)
    head_counts: list[int] = field(repr=False)
    attention_maps: list[Floats | None] | None = field(repr=False)
    offsets: Integers | None = field(default=None, repr=False)
    is_template: Flags | None = field(default=None, repr=False)
    segments: Integers | None = field(default=None, repr=False)
    minus: "Evidence | None" = field(default=None, repr=False)

    @property
    def words(self) -> list[str]:
        """The tokens, joined into words and punctuation marks."""
        return joined(self.tokens, word_starts(self.tokens))

    @property
    def word_relevance(self) -> Floats:
        """The sum of `relevance` over each of `words`."""
        return np.add.reduceat(self.relevance, word_starts(self.tokens))

    def relevance_of(self, part: str | tuple[int, int], *, segment: int | None = None) -> float:
        """The sum of `relevance` over the tokens that a part of the prompt touches.

        Args:
            part: its text, which must occur once, or its characters (start, end), as `offsets` counts them.
            segment: the text of a pair to look in. By default a text is looked for in both, and a span is in the first.
        """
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

    def __sub__(self, other: Self) -> Self:
        """What differs between two explanations of the same tokens: `score`, `account` and every relevance.

        The other fields are those of the first. If the models differ in their layers or heads, the result has none.
        """
        if type(other) is not type(self):
            return NotImplemented
        if self.minus is not None or other.minus is not None:
            raise ConfigError("one of these is a difference already; subtract their relevance arrays")
        check_same_tokens(self.tokens, other.tokens)
        if self.score_kind != other.score_kind:
            kinds = f"a has a {self.score_kind!r} score and b a {other.score_kind!r} one"
            warnings.warn(f"{kinds}; give both the same score and contrast", stacklevel=2)
        alike, ours, theirs = self.head_counts == other.head_counts, vars(self.account), vars(other.account)
        return replace(
            self,
            relevance=self.relevance - other.relevance,
            score=self.score - other.score,
            account=Account(**{name: ours[name] - theirs[name] for name in ours}),
            layer_relevance=self.layer_relevance - other.layer_relevance if alike else self.layer_relevance[:0],
            head_relevance=self.head_relevance - other.head_relevance if alike else self.head_relevance[:0, :0],
            head_counts=self.head_counts if alike else [],
            attention_maps=None,
            minus=replace(other, attention_maps=None),
        )

    def top_heads(self, count: int = 5) -> list[tuple[int, int, float]]:
        """(layer, head, relevance) of the heads that add most to the score, or take most from it."""
        return ranked_heads(self.head_relevance, self.head_counts)[: whole_number("count", count)]

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain Python values, with the version of this format. `explain --json` prints it."""
        weights = sum(layer.size for layer in self.attention_maps or () if layer is not None)
        check_map_size(weights, _MOST_PLAIN_WEIGHTS, "in JSON")
        names = [*(member.name for member in fields(self)), "words", "word_relevance"]
        return {"format_version": FORMAT_VERSION} | {name: plain(getattr(self, name)) for name in names}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Any:
        """Read what `to_dict` gave, or a row of a results file. An answer's or a picture's comes back as such."""
        check_stored(stored)
        kind = next((kind for key, kind in KINDS.items() if key in stored), Explanation)
        return rebuilt(kind, stored)._checked() if issubclass(kind, Evidence) else kind.from_dict(stored)

    def _checked(self) -> Self:
        """JSON keeps no shape for an empty array, and may have been edited."""
        length, layers, heads = len(self.tokens), len(self.head_counts), max(self.head_counts, default=0)
        shapes = dict.fromkeys(("token_ids", "relevance", "is_template", "segments"), (length,))
        wanted = shapes | {
            "offsets": (length, 2),
            "layer_relevance": (layers, length),
            "head_relevance": (layers, heads),
        }
        empty = {name: np.zeros(wanted[name]) for name in ("layer_relevance", "head_relevance") if not layers}
        for name, shape in wanted.items():
            if (value := empty.get(name, getattr(self, name))) is not None and np.shape(value) != shape:
                raise FormatError(f"the explanation's {name} has the shape {np.shape(value)}, and should have {shape}")
        return replace(self, **empty)  # type: ignore[arg-type]

    def save_html(self, path: PathLike, *, words: bool = False) -> None:
        """Write one interactive page that needs no other file, atomically. With `words`, it opens on whole words."""
        views().save_html(self, path, words)

    def save_png(self, path: PathLike, *, words: bool = False) -> None:
        """Draw the coloured text, the heads and the layers, atomically. `words` colours words in place of tokens."""
        views().save_png(self, path, words)

    def _repr_html_(self) -> str:
        return str(views().html(self))


@dataclass(frozen=True, kw_only=True, eq=False)
class Explanation(Evidence):
    """The evidence for one prediction.

    Attributes:
        target, target_id: the token or label that is explained.
        target_kind: "token", "label", "answer" for a span of the text, or "similarity".
        probability: the model's probability of the target. A similarity has None.
        contrast, contrast_id: the one whose logit is subtracted, if any.
        prediction, prediction_id: the model's most likely one.
        rivals: the five likeliest besides the target, each with its probability.
        at: the token whose label or word is explained, or the first and the last of an answer. Otherwise it is empty.
    """

    target: str
    target_id: int
    target_kind: str
    probability: float | None
    contrast: str | None
    contrast_id: int | None
    prediction: str
    prediction_id: int
    rivals: list[tuple[str, float]] = field(default_factory=list, repr=False)
    at: list[int] = field(default_factory=list, repr=False)


def check_same_tokens(ours: Sequence[str], theirs: Sequence[str]) -> None:
    for index, pair in enumerate(zip_longest(ours, theirs)):
        if pair[0] != pair[1]:
            first, second = ("has ended" if text is None else f"has {text!r}" for text in pair)
            raise PromptError(f"a - b needs the same tokens, but at position {index}, a {first} and b {second}")


def check_map_size(weights: int, most: int, where: str) -> None:
    """Maps grow with the square of the length, and would otherwise end in a process killed for its memory."""
    if weights > most:
        raise PromptError(
            f"the attention maps have {weights:,} weights, more than the limit of {most:,} {where}; shorten the "
            "prompt, or leave the maps out"
        )


def ranked_heads(head_relevance: Floats, head_counts: Sequence[int]) -> list[tuple[int, int, float]]:
    rows = zip(head_relevance.tolist(), head_counts, strict=True)
    heads = [(layer, head, row[head]) for layer, (row, size) in enumerate(rows) for head in range(size)]
    return sorted(heads, key=lambda entry: -abs(entry[2]))
