"""Reads a checkpoint's tokenizer: from tokenizer.json, or else vocab.txt, or else vocab.json with merges.txt."""

import warnings
from typing import Any

from headwise_models._checkpoints.source import Source
from headwise_models._errors import CheckpointError
from headwise_models._text.tokenizer import Tokenizer
from headwise_models._text.tokenizer_settings import WORDPIECE_KINDS, TokenizerSettings

# Where Qwen cuts a text before it merges bytes. Unlike GPT-2, it takes digits one by one.
_QWEN_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(source: Source) -> Tokenizer | None:
    """None if the checkpoint has none that is implemented."""
    settings = TokenizerSettings(source)
    if (words := settings.values.get("word_tokenizer_type")) not in (None, "basic"):
        warnings.warn(
            f"{settings.kind}'s word_tokenizer_type={words!r} is not implemented, so prompts must be token ids",
            stacklevel=2,
        )
        return None
    backend = _from_json(source, settings) or _wordpiece(source, settings) or _byte_pairs(source, settings)
    if backend is None:
        return None
    special = {role: token["content"] for role, token in settings.named_tokens(backend).items()}
    tokenizer = Tokenizer(backend, special, settings.values, copy=False)
    # transformers 4 obeys these two keys, and transformers 5 obeys tokenizer.json.
    around = tokenizer.encode("")
    for end, place in (("bos", "start"), ("eos", "end")):
        token = tokenizer.special_token_id(f"{end}_token")
        if settings.values.get(f"add_{end}_token") and not (around if token is None else token in around):
            warnings.warn(
                f"tokenizer_config.json has add_{end}_token, but tokenizer.json adds no such token, and is followed as "
                f"in transformers 5; for the ids of transformers 4, type it at the {place} of a plain prompt",
                stacklevel=2,
            )
    return tokenizer


def _from_json(source: Source, settings: TokenizerSettings) -> Any:
    if (path := source.file(settings.file_name)) is None:
        return None
    import tokenizers

    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"{path} is truncated or is not a tokenizer: {error}") from error
    try:
        settings.amend(backend)
        settings.add_tokens(backend)
    except Exception as error:
        raise CheckpointError(
            f"an option or an added token in tokenizer_config.json, special_tokens_map.json or added_tokens.json is "
            f"malformed ({type(error).__name__}: {error})"
        ) from error
    return backend


def _wordpiece(source: Source, settings: TokenizerSettings) -> Any:
    if (path := source.file("vocab.txt")) is None or not settings.is_one_of(WORDPIECE_KINDS):
        return None
    import tokenizers

    try:
        lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        ids = {token: index for index, token in enumerate(lines)}
        needed = [str(settings.token(f"{role}_token")) for role in ("unk", "sep", "cls")]
        if lacking := [token for token in needed if token not in ids]:
            raise ValueError(f"it lacks {lacking[0]}")
        backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=needed[0]))
        backend.normalizer = settings.bert_normalizer()
        backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        backend.post_processor = settings.bert_ends(backend)
        backend.decoder = tokenizers.decoders.WordPiece()
        settings.add_tokens(backend)
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"{path} and tokenizer_config.json do not make a tokenizer: {error}") from error
    return backend


def _byte_pairs(source: Source, settings: TokenizerSettings) -> Any:
    if (vocabulary := source.json("vocab.json")) is None or (path := source.file("merges.txt")) is None:
        return None
    if not settings.is_one_of(("GPT2Tokenizer", "RobertaTokenizer", "Qwen2Tokenizer")):
        return None
    import tokenizers
    from tokenizers import pre_tokenizers

    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        merges = [(a, b) for a, b in (line.split(" ") for line in lines if line and not line.startswith("#version"))]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
        backend.decoder = tokenizers.decoders.ByteLevel()
        is_qwen = settings.kind == "Qwen2Tokenizer"
        to_bytes = pre_tokenizers.ByteLevel(bool(settings.values.get("add_prefix_space")), use_regex=not is_qwen)
        backend.pre_tokenizer = to_bytes
        if is_qwen:
            backend.normalizer = tokenizers.normalizers.NFC()
            cut = pre_tokenizers.Split(tokenizers.Regex(_QWEN_PIECES), "isolated")
            backend.pre_tokenizer = pre_tokenizers.Sequence([cut, to_bytes])
        settings.add_tokens(backend)
        ends = {end: settings.token(f"{end}_token") for end in ("bos", "eos")}
        if settings.kind == "RobertaTokenizer":
            texts: list[Any] = [settings.token(name) for name in ("sep_token", "cls_token")]
            sep, cls = ((text, backend.get_vocab()[text]) for text in texts)
            backend.post_processor = tokenizers.processors.RobertaProcessing(sep, cls, trim_offsets=False)
        elif ends := {end: text for end, text in ends.items() if text and settings.values.get(f"add_{end}_token")}:
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                single=[piece for piece in ("bos", "$A", "eos") if piece in (*ends, "$A")],
                special_tokens=[{"id": end, "ids": [backend.token_to_id(t)], "tokens": [t]} for end, t in ends.items()],
            )
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"{path} and vocab.json do not make a tokenizer: {error}") from error
    return backend
