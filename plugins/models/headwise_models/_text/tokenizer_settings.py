"""What tokenizer_config.json, special_tokens_map.json and added_tokens.json change in a tokenizer.

The files rank as they do in transformers. Where they are silent, tokenizer.json stands as it is written.
"""

import json
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from headwise_models._checkpoints.source import Source

WORDPIECE_KINDS = ("BertTokenizer", "DistilBertTokenizer")
_UNIGRAM_KINDS = ("T5Tokenizer", "XLMRobertaTokenizer", "CamembertTokenizer")
_PLAIN_KINDS = ("PreTrainedTokenizer", "TokenizersBackend")  # these have no options of their own
_FAMILY_KINDS = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "camembert": "CamembertTokenizer",
    "gpt2": "GPT2Tokenizer",
    "qwen2": "Qwen2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
    "qwen3_moe": "Qwen2Tokenizer",
    "t5": "T5Tokenizer",
    "qwen3_5": "Qwen3_5Tokenizer",
    "qwen3_5_text": "Qwen3_5Tokenizer",
}
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_END = "<|endoftext|>"
_ROBERTA_TOKENS = dict(zip(_ROLES, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True))
_DEFAULT_TOKENS: dict[str, dict[str, str]] = {
    **{kind: {role: f"[{role[:-6].upper()}]" for role in _ROLES[2:]} for kind in WORDPIECE_KINDS},
    **{f"Qwen{v}Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END) for v in ("2", "3_5")},
    **{f"{name}Tokenizer": _ROBERTA_TOKENS for name in ("Roberta", "XLMRoberta", "Camembert")},
    "GPT2Tokenizer": dict.fromkeys(_ROLES[:3], _END),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NEWEST_READER = (5, 27, 1)  # the transformers whose choice among fast_tokenizer_files is followed
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MISTRAL_PIECES = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TokenizerSettings:
    """Attributes:
    values: the keys of tokenizer_config.json, and of the two older files if it has no `added_tokens_decoder`.
    kind: the tokenizer's class in transformers, without "Fast".
    """

    def __init__(self, source: Source) -> None:
        self._config, self.values = source.json("config.json") or {}, source.json("tokenizer_config.json") or {}
        if "added_tokens_decoder" not in self.values:
            older = source.json("special_tokens_map.json") or {}
            if self.values.get("additional_special_tokens"):
                older.pop("additional_special_tokens", None)
            self.values |= older
            self.values["added_tokens"] = source.json("added_tokens.json") or {}
        self._family = str(self._config.get("model_type"))
        declared = self.values.get("tokenizer_class") or self._config.get("tokenizer_class")
        self.kind = str(declared or _FAMILY_KINDS.get(self._family, _PLAIN_KINDS[0])).removesuffix("Fast")

    @property
    def file_name(self) -> str:
        listed = re.findall(r'"tokenizer\.(\d+(?:\.\d+)*)\.json"', json.dumps(self.values.get("fast_tokenizer_files")))
        versions = {tuple(map(int, version.split("."))): version for version in listed}
        known = [version for version in versions if version <= _NEWEST_READER]
        return f"tokenizer.{versions[max(known)]}.json" if known else "tokenizer.json"

    def is_one_of(self, implemented: Collection[str]) -> bool:
        """It warns if the answer is no."""
        if self.kind not in implemented:
            warnings.warn(f"the tokenizer {self.kind!r} is not implemented, so prompts must be token ids", stacklevel=2)
        return self.kind in implemented

    def token(self, role: str) -> str | None:
        """The text of a token such as "sep_token", or what this kind of tokenizer has where the files are silent."""
        return _text(self.values[role] if role in self.values else _DEFAULT_TOKENS.get(self.kind, {}).get(role))

    def named_tokens(self, backend: Any) -> dict[str, Any]:
        """Each token that has a role, as the files give it. A default counts only if the vocabulary has it."""
        defaults = _DEFAULT_TOKENS.get(self.kind, {})
        named: dict[str, Any] = dict.fromkeys(_ROLES)
        named |= {role: text for role, text in defaults.items() if backend.token_to_id(text) is not None}
        named |= {key: token for key, token in self.values.items() if key.endswith("_token")}
        if isinstance(extra := self.values.get("extra_special_tokens"), Mapping):
            named |= extra
        return {role: _fields(token) for role, token in named.items() if _text(token)}

    def add_tokens(self, backend: Any) -> None:
        """Each new token takes the next free id."""
        named = list(self.named_tokens(backend).values())
        extra = self.values.get("extra_special_tokens")
        extra = extra if extra and isinstance(extra, list) else self.values.get("additional_special_tokens") or []
        special = [*named, *map(_fields, extra)]
        had = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        if "added_tokens_decoder" in self.values:
            roles = {token["content"] for token in named}
            listed = {int(index): token for index, token in self.values["added_tokens_decoder"].items()}
        else:
            roles = {token["content"] for token in special}
            listed = {index: _fields(text) for text, index in self.values["added_tokens"].items() if text not in had}
        numbered = {index: _added(listed[index], listed[index]["content"] in roles) for index in sorted(listed)}
        changed = [token for token in numbered.values() if repr(token) != repr(had.get(token.content))]
        had |= {token.content: token for token in changed}
        for token in special:
            if token["content"] not in had:
                changed.append(had.setdefault(token["content"], _added(token, True)))
        if changed:
            backend.add_tokens(changed)
        if moved := [(index, t.content) for index, t in numbered.items() if backend.token_to_id(t.content) != index]:
            index, text = moved[0]
            warnings.warn(
                f"the added token {text!r} is listed with the id {index}, but has {backend.token_to_id(text)}, as it "
                "does in transformers; the tokenizer's files do not agree",
                stacklevel=2,
            )

    def amend(self, backend: Any) -> None:
        """Set the options of this kind of tokenizer on what was read from tokenizer.json."""
        from tokenizers import models, pre_tokenizers

        if self._family == "mistral":  # whatever class it names, transformers takes its tokenizer.json as written
            self._fix_mistral(backend)
        elif self.kind in _PLAIN_KINDS:
            return
        elif self.kind in _UNIGRAM_KINDS and isinstance(backend.model, models.Unigram):
            self._space_before_words(backend)
        elif isinstance(backend.model, models.WordPiece):
            asked = self.values.keys() & {"do_lower_case", "strip_accents", "tokenize_chinese_chars"}
            is_bert = self.kind in WORDPIECE_KINDS
            if asked or (is_bert and "tokenizer_class" in self.values):
                backend.normalizer = self.bert_normalizer()
            if is_bert and self.values.keys() & {"tokenizer_class", "sep_token", "cls_token"}:
                backend.post_processor = self.bert_ends(backend) or backend.post_processor
        elif byte_level := _steps(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
            if (spaced := self.values.get("add_prefix_space")) is not None and self.kind != "LlamaTokenizer":
                self._space_before_bytes(backend, byte_level, bool(spaced))
        elif self.values.get("add_prefix_space") is not None or self.values.get("legacy") is not None:
            self._space_before_pieces(backend)

    def bert_normalizer(self) -> Any:
        from tokenizers.normalizers import BertNormalizer

        return BertNormalizer(
            handle_chinese_chars=self.values.get("tokenize_chinese_chars", True),
            strip_accents=self.values.get("strip_accents"),
            lowercase=self.values.get("do_lower_case", True),
        )

    def bert_ends(self, backend: Any) -> Any:
        """What puts `cls_token` before a text and `sep_token` after it; None if the vocabulary lacks either."""
        from tokenizers.processors import BertProcessing

        texts = self.token("sep_token") or "", self.token("cls_token") or ""
        ends = [(text, backend.token_to_id(text)) for text in texts]
        return None if any(token is None for _, token in ends) else BertProcessing(*ends)

    def _space_before_bytes(self, backend: Any, steps: list[Any], spaced: bool) -> None:
        from tokenizers.pre_tokenizers import ByteLevel

        if steps[0].use_regex and steps[0].add_prefix_space != spaced:
            backend.pre_tokenizer = ByteLevel(spaced)
        for step in steps:
            step.add_prefix_space = spaced

    def _space_before_pieces(self, backend: Any) -> None:
        """SentencePiece's space goes before the text, and with `legacy` also after each special token."""
        from tokenizers import decoders, pre_tokenizers

        spaced = self.values.get("add_prefix_space") is not False
        if self.kind in ("LlamaTokenizer", "CodeLlamaTokenizer") and backend.token_to_id("▁") is not None:
            everywhere = self.values.get("legacy") and self.kind == "LlamaTokenizer"
            scheme = "never" if not spaced else "always" if everywhere else "first"
            backend.normalizer, backend.pre_tokenizer = None, pre_tokenizers.Metaspace("▁", scheme, False)
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
            backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * spaced)
        elif not spaced:
            for step in _steps(backend.pre_tokenizer, pre_tokenizers.Metaspace):
                step.prepend_scheme = "never"

    def _space_before_words(self, backend: Any) -> None:
        """As in SentencePiece, any run of whitespace only parts two words, and none is left at the end."""
        from tokenizers.pre_tokenizers import Metaspace, Sequence, WhitespaceSplit

        spaced = self.kind == "T5Tokenizer" or self.values.get("add_prefix_space") is not False
        backend.pre_tokenizer = Sequence([WhitespaceSplit(), Metaspace("▁", "always" if spaced else "never", True)])

    def _fix_mistral(self, backend: Any) -> None:
        """Some large vocabularies were published with a wrong pattern, which transformers 5 mends when it saves."""
        from tokenizers import Regex, pre_tokenizers

        is_old = str(self._config.get("transformers_version") or "4").startswith(("3", "4"))
        if self.values.get("fix_mistral_regex") and is_old and backend.get_vocab_size() > 100_000:
            cut, steps = pre_tokenizers.Split(Regex(_MISTRAL_PIECES), "isolated"), backend.pre_tokenizer
            rest = list(backend.pre_tokenizer)[1:] if isinstance(steps, pre_tokenizers.Sequence) else [steps]
            backend.pre_tokenizer = pre_tokenizers.Sequence([cut, *rest])


def _fields(token: Any) -> Any:
    """A token is written as its text, or as an object that has the text under "content"."""
    return token if isinstance(token, Mapping) else {"content": token}


def _text(token: object) -> str | None:
    text = _fields(token).get("content")
    return text if isinstance(text, str) else None


def _added(fields: Mapping[str, Any], has_role: bool) -> Any:
    from tokenizers import AddedToken

    flags = {flag: bool(fields[flag]) for flag in _FLAGS if fields.get(flag) is not None}
    return AddedToken(fields["content"], **(flags | {"special": True} if has_role else flags))


def _steps(pre_tokenizer: Any, kind: type) -> list[Any]:
    """Those of a pre-tokenizer's steps that are of this kind. Changing one changes the tokenizer."""
    from tokenizers.pre_tokenizers import Sequence

    steps: Any = pre_tokenizer if isinstance(pre_tokenizer, Sequence) else [pre_tokenizer]
    return [step for step in steps if isinstance(step, kind)]
