"""GPT-2's, RoBERTa's and Qwen's tokenizers, for checkpoints with vocab.json and merges.txt but no tokenizer.json."""

from typing import Any

from headwise_models._checkpoints.source import Source
from headwise_models._errors import CheckpointError
from headwise_models._text.tokenizer_settings import TokenizerSettings

# Where Qwen cuts a text before it merges bytes. Unlike GPT-2, it takes digits one by one.
_QWEN_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_pair_tokenizer(source: Source, settings: TokenizerSettings) -> Any:
    if (vocabulary := source.json("vocab.json")) is None or (path := source.file("merges.txt")) is None:
        return None
    if not settings.is_one_of(("GPT2Tokenizer", "RobertaTokenizer", "Qwen2Tokenizer")):
        return None
    import tokenizers
    from tokenizers import pre_tokenizers

    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        merges = [(a, b) for a, b in (line.split(" ") for line in lines if line and not line.startswith("#version"))]
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
        inner.decoder = tokenizers.decoders.ByteLevel()
        is_qwen = settings.kind == "Qwen2Tokenizer"
        to_bytes = pre_tokenizers.ByteLevel(bool(settings.values.get("add_prefix_space")), use_regex=not is_qwen)
        inner.pre_tokenizer = to_bytes
        if is_qwen:
            inner.normalizer = tokenizers.normalizers.NFC()
            cut = pre_tokenizers.Split(tokenizers.Regex(_QWEN_PIECES), "isolated")
            inner.pre_tokenizer = pre_tokenizers.Sequence([cut, to_bytes])
        settings.add_tokens(inner)
        ends = {end: settings.token(f"{end}_token") for end in ("bos", "eos")}
        if settings.kind == "RobertaTokenizer":
            texts: list[Any] = [settings.token(name) for name in ("sep_token", "cls_token")]
            sep, cls = ((text, inner.get_vocab()[text]) for text in texts)
            inner.post_processor = tokenizers.processors.RobertaProcessing(sep, cls, trim_offsets=False)
        elif ends := {end: text for end, text in ends.items() if text and settings.values.get(f"add_{end}_token")}:
            inner.post_processor = tokenizers.processors.TemplateProcessing(
                single=[piece for piece in ("bos", "$A", "eos") if piece in (*ends, "$A")],
                special_tokens=[{"id": end, "ids": [inner.token_to_id(t)], "tokens": [t]} for end, t in ends.items()],
            )
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"{path} and vocab.json do not make a tokenizer: {error}") from error
    return inner
