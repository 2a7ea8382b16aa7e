"""Text to token ids, and ids back to the characters that they stand for."""

import re
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from functools import cache
from itertools import accumulate, compress, islice, pairwise
from typing import Any, NamedTuple

from headwise_models._errors import PromptError

# What clean_up_tokenization_spaces closes up.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_CLEAN_UP_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_SPACE_TOKENS = ("\u2581", "\u0120")  # SentencePiece's, and a byte-level vocabulary's
_NOT_SPACE = re.compile(r"\S*")
_INCOMPLETE = "\ufffd"  # what some of a character's bytes decode to
_CHUNK = 1 << 16  # characters
_TOKENS_PER_CUT = 256  # the worst is WordPiece, where one [UNK] becomes 100 tokens on each side of a cut


class Tokens(NamedTuple):
    """Ids, and the text of each. A character that spans tokens goes to the first, and the others are empty.

    Attributes:
        types: each token's segment, where the model tells segments apart.
        is_chat: whether a chat template wrote them.
        is_template: true for each token that the user did not write. By default there is none.
        segments: for two texts, which one each token belongs to. By default `types` tell.
        offsets: see `spans`. Only texts that are not the user's own characters, end to end, need them.
        unpooled: how many of the first tokens an embedder leaves out of its pooling.
    """

    ids: list[int]
    texts: list[str]
    types: list[int] | None = None
    is_chat: bool = False
    is_template: list[bool] | None = None
    segments: list[int] | None = None
    offsets: list[tuple[int, int]] | None = None
    unpooled: int = 0

    def only(self, kept: Collection[Any]) -> "Tokens":
        """The tokens at which `kept` is true."""
        return Tokens._make(list(compress(each, kept)) if isinstance(each, list) else each for each in self)

    def first(self, count: int) -> "Tokens":
        return Tokens._make(each[:count] if isinstance(each, list) else each for each in self)

    def followed_by(self, answer: "Tokens") -> "Tokens":
        """An answer's characters are counted on from the prompt's, and it has the type of the prompt's last token."""
        spans, flags = self.spans(), [part.is_template or [False] * len(part.ids) for part in (self, answer)]
        spans = spans + [(spans[-1][1] + start, spans[-1][1] + end) for start, end in answer.spans()]
        ids, types = self.ids + answer.ids, self.types and self.types + self.types[-1:] * len(answer.ids)
        return Tokens(ids, self.texts + answer.texts, types, is_template=flags[0] + flags[1], offsets=spans)

    def spans(self) -> list[tuple[int, int]]:
        """Each token's characters in the text that it came from. A template's token has none: it starts at its end."""
        if self.offsets is not None:
            return self.offsets
        spans, done = [], dict[int, int]()
        for index, text in enumerate(self.texts):
            start = done.get(segment := self.segments[index] if self.segments else 0, 0)
            done[segment] = start + (0 if self.is_template and self.is_template[index] else len(text))
            spans.append((start, done[segment]))
        return spans


class Tokenizer:
    """A model's own tokenizer, which never pads or truncates.

    Args:
        backend_tokenizer: a `tokenizers.Tokenizer`.
        special_tokens_map: the text of each token that has a role, as in {"eos_token": "</s>"}.
        config: the keys of tokenizer_config.json, which transformers calls `init_kwargs`.
        copy: work on a copy. transformers sets padding and truncation on its own at every call.
    """

    def __init__(
        self,
        backend_tokenizer: Any,
        special_tokens_map: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
        *,
        copy: bool = True,
    ) -> None:
        self.backend_tokenizer = deepcopy(backend_tokenizer) if copy else backend_tokenizer
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.no_padding()
        self.special_tokens_map = {k: str(v) for k, v in (special_tokens_map or {}).items() if isinstance(v, str)}
        self.config = {key: value for key, value in (config or {}).items() if key != "chat_template"}
        can_clean_up = self.config.get(_CLEAN_UP_BPE) or type(backend_tokenizer.model).__name__ != "BPE"
        self.clean_up_tokenization_spaces = bool(self.config.get("clean_up_tokenization_spaces") and can_clean_up)
        self.split_special_tokens = bool(
            self.config.get("split_special_tokens") or backend_tokenizer.encode_special_tokens
        )
        self.backend_tokenizer.encode_special_tokens = self.split_special_tokens

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.backend_tokenizer.encode_special_tokens = self.split_special_tokens  # a copy of it forgets this

    @property
    def vocab_size(self) -> int:
        """With the added tokens."""
        return int(self.backend_tokenizer.get_vocab_size())

    @property
    def added_tokens_decoder(self) -> dict[int, Any]:
        return dict(self.backend_tokenizer.get_added_tokens_decoder())

    @property
    def all_special_ids(self) -> list[int]:
        return [index for index, token in self.added_tokens_decoder.items() if token.special]

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, such as "##ing"."""
        found: int | None = self.backend_tokenizer.token_to_id(token)
        return found

    def special_token_id(self, role: str) -> int | None:
        """The id of a key of `special_tokens_map`, such as "eos_token"."""
        return self.token_to_id(self.special_tokens_map[role]) if role in self.special_tokens_map else None

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self._encoding([text], add_special_tokens).ids)

    def decode(self, ids: Sequence[int], *, clean_up: bool = True) -> str:
        """`clean_up` follows `clean_up_tokenization_spaces`. An id that the vocabulary lacks has no text."""
        text = str(self.backend_tokenizer.decode(list(ids), skip_special_tokens=False))
        return self.clean_up_tokenization(text) if clean_up else text

    def clean_up_tokenization(self, text: str) -> str:
        for spaced in _SPACED if self.clean_up_tokenization_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def tokenize(self, text: str, pair: str | None = None, *, add_special_tokens: bool = True) -> Tokens:
        """The tokens' texts are cut from `text` and `pair` themselves, so they are the user's own characters.

        With a pair, what comes before its first token is in the first segment.
        """
        given = [text] if pair is None else [text, pair]
        encoding = self._encoding(given, add_special_tokens)
        ids, sequences, offsets, pieces = encoding.ids, encoding.sequence_ids, encoding.offsets, encoding.tokens
        cuts = []
        for number, each in enumerate(given):
            own = [sequence == number for sequence in sequences]
            if pair is not None and not any(own):
                raise PromptError(f"{('the prompt', 'pair')[number]} is empty: it has no tokens")
            cuts.append(iter(_partition(each, list(compress(offsets, own)), list(compress(pieces, own)))))
        texts = [
            self.decode([token], clean_up=False) if sequence is None else next(cuts[sequence])
            for token, sequence in zip(ids, sequences, strict=True)
        ]
        tokens = Tokens(ids, texts, is_template=[sequence is None for sequence in sequences])
        if pair is None:
            return tokens
        start = sequences.index(1)
        return tokens._replace(types=encoding.type_ids, segments=[0] * start + [1] * (len(ids) - start))

    def token_texts(self, ids: Sequence[int], after: Sequence[int] = ()) -> list[str]:
        """The text of each of `ids`, which did not come from a text and follow the ids `after`."""
        stream, texts, opener = TextStream(self, after), [""] * len(ids), None
        for index, token in enumerate(ids):
            text = stream.add(token)
            if text and opener is not None:  # it starts with the character that an earlier token opened
                size = len(text) - len(text.lstrip(_INCOMPLETE)) or 1
                texts[opener], text, opener = texts[opener] + text[:size], text[size:], None
            texts[index] = text
            if opener is None and stream.pending():
                opener = index
        if opener is not None:
            texts[opener] += stream.flush()
        return texts

    def exceeds(self, text: str, max_tokens: int) -> bool:
        """Whether `text` is sure to have more than `max_tokens` tokens. False leaves it open.

        It stops reading at about that many tokens, so that its time and memory do not grow with the text.
        """
        if len(text) <= max(_CHUNK, max_tokens // 2):
            return False
        _check_unicode(text)

        @cache
        def count(chunk: str) -> int:
            (encoding,) = self.backend_tokenizer.encode_batch_fast([chunk], add_special_tokens=False)
            return max(0, len(encoding) - _TOKENS_PER_CUT)

        totals = accumulate(count(text[start : start + _CHUNK]) for start in range(0, len(text), _CHUNK))
        return any(total > max_tokens for total in totals)

    def _encoding(self, texts: Sequence[str], add_special_tokens: bool) -> Any:
        for text in texts:
            _check_unicode(text)
        return self.backend_tokenizer.encode(*texts, add_special_tokens=add_special_tokens)


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(f"the text is not valid Unicode at character {error.start}") from None


def _partition(text: str, offsets: Sequence[tuple[int, int]], pieces: Sequence[str]) -> list[str]:
    """Share `text` out among its tokens, whose offsets may overlap or leave gaps.

    In a gap, whitespace goes to the next token, and what comes before it, such as a stripped accent, to the last.
    """
    cuts = [0]
    for piece, ((_, end), (start, _)) in zip(pieces, pairwise(offsets), strict=False):
        if start > end:
            end += len(_NOT_SPACE.findall(text, end, start)[0])
        elif piece in _SPACE_TOKENS:  # a space that the tokenizer adds has the offsets of the character after it
            end = start
            if piece == "\u2581" and (space := text[cuts[-1] : end]).isspace() and space != " ":
                # This token opens a word, which its text shows by being one space or empty. The rest goes beside it.
                if len(cuts) == 1:
                    end = 0
                else:
                    cuts[-1] = end - space.endswith(" ")
        cuts.append(max(end, cuts[-1]))
    return [text[start:end] for start, end in pairwise([*cuts, len(text)])] if offsets else []


class TextStream:
    """Decodes a token at a time, holding back the bytes of a character until it is whole."""

    _CONTEXT = 4  # a token's leading space can depend on what it follows
    _MOST_HELD = 16  # after so many tokens with no whole character, the bytes are invalid

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int]) -> None:
        self._tokenizer, self._held, self._released, self._waited = tokenizer, list[int](), 0, 0
        last = list(islice(filter(self._is_known, reversed(after)), self._CONTEXT))[::-1]
        # With byte fallback, half a character would spoil every byte that follows it.
        tails = [last[start:] for start in range(-self._CONTEXT, 0)]
        self._context = next((tail for tail in tails if _INCOMPLETE not in self._decode(tail)), last)

    def add(self, token: int) -> str:
        if not self._is_known(token):
            return ""
        self._held.append(token)
        whole = (pending := self.pending()).rstrip(_INCOMPLETE)
        self._waited = 0 if whole else self._waited + 1
        if whole == pending or self._waited == self._MOST_HELD:
            return self.flush()
        self._released += len(whole)
        return whole

    def pending(self) -> str:
        """What `flush` would give."""
        before, both = self._decode(self._context), self._decode(self._context + self._held)
        return (both[len(before) :] if both.startswith(before) else self._decode(self._held))[self._released :]

    def flush(self) -> str:
        text = self.pending()
        self._context, self._held, self._released, self._waited = self._held or self._context, [], 0, 0
        return text

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, clean_up=False)

    def _is_known(self, token: int) -> bool:
        """A model's vocabulary is often padded beyond its tokenizer's."""
        return self._tokenizer.backend_tokenizer.id_to_token(token) is not None
