"""BERT's tokenizer, for checkpoints that have vocab.txt and no tokenizer.json."""

from headwise_models._errors import CheckpointError
from headwise_models._source import Source
from headwise_models._tokenizer import Tokenizer, added_tokens, declared_kind

_CLASSES = ("BertTokenizer", "DistilBertTokenizer")


def wordpiece_tokenizer(source: Source) -> Tokenizer | None:
    if (path := source.file("vocab.txt")) is None:
        return None
    from tokenizers import BertWordPieceTokenizer

    settings = source.json("tokenizer_config.json") or {}
    if declared_kind(source, settings, _CLASSES[0], _CLASSES) is None:
        return None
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
        inner.add_tokens([token["content"] for token in added_tokens(source, settings) if token["id"] >= len(lines)])
        if inner.token_to_id(special["unk_token"]) is None:
            raise ValueError(f"it lacks {special['unk_token']}")
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise CheckpointError(f"{path} and tokenizer_config.json do not make a tokenizer: {error}") from error
    return Tokenizer(inner)
