"""BERT's tokenizer, for checkpoints that have vocab.txt and no tokenizer.json."""

import warnings

from headwise_models._errors import CheckpointError
from headwise_models._source import Source
from headwise_models._tokenizer import Tokenizer

_CLASSES = ("BertTokenizer", "DistilBertTokenizer")


def wordpiece_tokenizer(source: Source) -> Tokenizer | None:
    if (path := source.file("vocab.txt")) is None:
        return None
    from tokenizers import BertWordPieceTokenizer

    settings = source.json("tokenizer_config.json") or {}
    kind = settings.get("tokenizer_class") or (source.json("config.json") or {}).get("tokenizer_class") or _CLASSES[0]
    if str(kind).removesuffix("Fast") not in _CLASSES:
        warnings.warn(f"the tokenizer {kind!r} is not implemented, so prompts must be token ids", stacklevel=2)
        return None
    # Older checkpoints list added tokens in a file of their own.
    added = None if "added_tokens_decoder" in settings else source.json("added_tokens.json") or {}
    try:
        lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        special = {}
        for role in ("unk", "sep", "cls", "pad", "mask"):
            token = settings.get(f"{role}_token") or f"[{role.upper()}]"
            special[f"{role}_token"] = token["content"] if isinstance(token, dict) else token
        inner = BertWordPieceTokenizer(
            {token: index for index, token in enumerate(lines)},
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            **special,
        )
        if added is None:
            added = {entry["content"]: int(index) for index, entry in settings["added_tokens_decoder"].items()}
        inner.add_tokens([token for token in sorted(added, key=added.__getitem__) if added[token] >= len(lines)])
        if inner.token_to_id(special["unk_token"]) is None:
            raise ValueError(f"it lacks {special['unk_token']}")
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(f"{path} and tokenizer_config.json do not make a tokenizer: {error}") from error
    return Tokenizer(inner)
