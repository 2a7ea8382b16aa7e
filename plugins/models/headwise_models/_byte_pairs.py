"""The byte-level tokenizers of GPT-2 and Qwen, for checkpoints with vocab.json and merges.txt but no tokenizer.json."""

from headwise_models._errors import CheckpointError
from headwise_models._source import Source
from headwise_models._tokenizer import Tokenizer, added_tokens, declared_kind

_END = "<|endoftext|>"
_DEFAULT_KINDS = {"gpt2": "GPT2Tokenizer", "qwen2": "Qwen2Tokenizer", "qwen3": "Qwen2Tokenizer"}
# Where Qwen cuts a text before it merges bytes. Unlike GPT-2, it takes digits one by one.
_QWEN_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_pair_tokenizer(source: Source) -> Tokenizer | None:
    if (vocabulary := source.json("vocab.json")) is None or (path := source.file("merges.txt")) is None:
        return None
    import tokenizers
    from tokenizers import pre_tokenizers

    settings, family = source.json("tokenizer_config.json") or {}, (source.json("config.json") or {}).get("model_type")
    kind = declared_kind(source, settings, _DEFAULT_KINDS.get(str(family)), set(_DEFAULT_KINDS.values()))
    if kind is None:
        return None
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
        merges = [(a, b) for a, b in (line.split(" ") for line in lines if line and not line.startswith("#version"))]
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
        inner.decoder = tokenizers.decoders.ByteLevel()
        to_bytes = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")), use_regex=kind == "GPT2Tokenizer")
        inner.pre_tokenizer = to_bytes
        if kind == "Qwen2Tokenizer":
            inner.normalizer = tokenizers.normalizers.NFC()
            cut = pre_tokenizers.Split(tokenizers.Regex(_QWEN_PIECES), "isolated")
            inner.pre_tokenizer = pre_tokenizers.Sequence([cut, to_bytes])
        inner.add_tokens([_END] if _END in vocabulary else [])
        for token in added_tokens(source, settings):
            flags = {flag: bool(token.get(flag)) for flag in ("lstrip", "rstrip", "single_word", "normalized")}
            inner.add_tokens([tokenizers.AddedToken(token["content"], **flags)])
            if inner.token_to_id(token["content"]) != token["id"]:
                raise ValueError(f"the added token {token['content']!r} cannot have the id {token['id']}")
        if settings.get("add_bos_token"):
            first = settings.get("bos_token") or _END
            first = first["content"] if isinstance(first, dict) else first
            inner.post_processor = tokenizers.processors.TemplateProcessing(
                single=["first", "$A"],
                special_tokens=[{"id": "first", "ids": [inner.token_to_id(first)], "tokens": [first]}],
            )
    except Exception as error:  # tokenizers raises nothing narrower
        raise CheckpointError(f"{path} and vocab.json do not make a tokenizer: {error}") from error
    return Tokenizer(inner)
