"""BERT's tokenizer, for checkpoints that have vocab.txt and no tokenizer.json."""

from typing import Any

from headwise_models._checkpoints.source import Source
from headwise_models._errors import CheckpointError
from headwise_models._text.tokenizer_settings import WORDPIECE_KINDS, TokenizerSettings


def wordpiece_tokenizer(source: Source, settings: TokenizerSettings) -> Any:
    if (path := source.file("vocab.txt")) is None or not settings.is_one_of(WORDPIECE_KINDS):
        return None
    import tokenizers

    try:
        lines = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
        ids = {token: index for index, token in enumerate(lines)}
        needed = [str(settings.token(f"{role}_token")) for role in ("unk", "sep", "cls")]
        if lacking := [token for token in needed if token not in ids]:
            raise ValueError(f"it lacks {lacking[0]}")
        inner = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=needed[0]))
        inner.normalizer = settings.bert_normalizer()
        inner.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        inner.post_processor = settings.bert_ends(inner)
        inner.decoder = tokenizers.decoders.WordPiece()
        settings.add_tokens(inner)
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"{path} and tokenizer_config.json do not make a tokenizer: {error}") from error
    return inner
