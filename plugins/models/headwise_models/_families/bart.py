"""BART (Lewis et al. 2020), which writes a text or classifies one."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from headwise import LayerNorm, Linear, MultiHeadAttention
from headwise.ops import ActivationOp, Padding, Tape, Value, concat, reshape, take
from headwise_models import kit
from headwise_models.kit import BLANK, MLP, CheckpointError, Config, CrossBlock, Family, Plan, Stack, Stored, within

_CLASSIFIER = "BartForSequenceClassification"
_BLOCK = {
    "attention": "self_attn",
    "attention_norm": "self_attn_layer_norm",
    "cross_attention": "encoder_attn",
    "cross_attention_norm": "encoder_attn_layer_norm",
    "mlp.up_proj": "fc1",
    "mlp.down_proj": "fc2",
    "mlp_norm": "final_layer_norm",
}
_LM_HEAD: kit.Table = {"head": "lm_head", "head.bias": Stored("final_logits_bias", stack=1, optional=True)}
_CLASSIFICATION_HEAD = {"dense": "classification_head.dense", "head": "classification_head.out_proj"}
_UNUSED = r"(model\.)?(en|de)coder\.version"
# What fairseq's models could vary, and every BART has.
_FIXED = {"normalize_before": False, "add_final_layer_norm": False, "static_position_embeddings": False}
_FIXED |= {"normalize_embedding": True, "add_bias_logits": False, "is_encoder_decoder": True, "is_decoder": False}


class _Classifier(kit.EncoderDecoder):
    """Token embeddings -> the hidden state (N, width). The decoder reads the same text, shifted right by one token.

    So a token's relevance is the sum over both of its uses, and that of the decoder's first counts as a position's.
    """

    inputs = ("embedding",)

    def __init__(self, start: int, end: int, *parts: Any, **options: Any) -> None:
        super().__init__(*parts, **options)
        self.dense = Linear(self.head.in_features, self.head.in_features, **BLANK)
        self._start, self._end, self.trial_ids = start, end, (end, end)

    def options(self, ids: NDArray[np.int64], real: NDArray[np.bool_]) -> dict[str, Any]:
        ends = np.where((ids == self._end) & real, np.arange(ids.shape[1]), -1).max(axis=1)
        if (ends < 0).any():
            raise kit.PromptError(f"BART reads a prompt at its last eos_token_id ({self._end}), and one has none")
        return {"ends": ends}

    def wire(self, tape: Tape, x: Value, *, ends: Any, padding_mask: Any = None) -> Value:  # type: ignore[override]
        """`ends` is (N,): the token that each row is read at."""
        (batch, length, width), padding = x.shape, Padding.of(tape.backend, padding_mask, *x.shape[:2])
        real = np.ones((batch, length), bool) if padding is None else padding.real
        rows = np.arange(batch * length).reshape(batch, length)
        latest = np.maximum.accumulate(np.where(real, rows, -1), axis=1)  # the last real token so far
        earlier = np.pad(latest[:, :-1], [(0, 0), (1, 0)], constant_values=-1)
        table = concat(tape, 0, Value(self.embed(np.array([self._start]))), reshape(tape, x, -1, width))
        shifted = take(tape, table, 0, np.where(real, earlier + 1, -1).ravel())
        y = reshape(tape, shifted, *x.shape, axes=("batch", "tokens", "width"))
        states = super().wire(tape, x, y, padding_mask=padding, decoder_padding_mask=padding)
        final = take(tape, reshape(tape, states, -1, width, axes=("batch", "width")), 0, rows[:, 0] + ends)
        return tape.apply("activation", ActivationOp("tanh"), tape.run("dense", self.dense, final))


def _tensors(depths: list[int]) -> kit.Table:
    table: dict[str, kit.Entry] = {"embedding": "model.shared.weight"}
    for stack, first, depth in (("encoder", 0, depths[0]), ("decoder", depths[0], depths[1])):
        ends = {"embedding": "embed_tokens.weight", "position_embedding": "embed_positions.weight"}
        table |= within(stack, f"model.{stack}", ends | {"stem_norm": "layernorm_embedding"})
        for index in range(depth):
            table |= within(f"layers.{first + index}", f"model.{stack}.layers.{index}", _BLOCK)
    return table


def _build(config: Config) -> Plan:
    for key, value in (_FIXED | {"tie_word_embeddings": True, "extra_pos_embeddings": 2}).items():
        config.require(key, value)
    config.ignore("num_hidden_layers", "prefix")
    width, context = config.size("d_model", 1024), config.size("max_position_embeddings", 1024)
    vocabulary, activation = config.size("vocab_size", 50265), config.activation("activation_function", "gelu")
    norm, sides = partial(LayerNorm, width, 1e-5, **BLANK), ("encoder", "decoder")
    encoder_attention, attention = (
        partial(MultiHeadAttention, width, config.size(f"{side}_attention_heads", 16), use_rope=False, **BLANK)
        for side in sides
    )
    mlps = [partial(MLP, width, config.size(f"{s}_ffn_dim", 4096), activation, gated=False, bias=True) for s in sides]
    depths = [config.layer_count(f"{side}_layers", 12) for side in sides]
    config.aliases(hidden_size=width, num_attention_heads=config.get("encoder_attention_heads", 16))
    stack = partial(Stack, width, positions=context, first_position=2)
    body = (
        vocabulary,
        width,
        stack(stem_norm=norm()),
        [kit.PostNormBlock(norm(), encoder_attention(), norm(), mlps[0]()) for _ in range(depths[0])],
        stack(stem_norm=norm()),
        [
            CrossBlock(
                norm(), attention(causal=True), norm(), attention(memory_dim=width), norm(), mlps[1](), post_norm=True
            )
            for _ in range(depths[1])
        ],
    )
    scale = width**0.5 if config.flag("scale_embedding", False) else 1.0
    plan = partial(Plan, prefixes=["model."], unused=_UNUSED, context_length=context)
    if _CLASSIFIER not in config.get("architectures", []):
        network = kit.EncoderDecoder(*body, Linear(width, vocabulary, **BLANK), embedding_scale=scale)
        network.head.weight = network.embedding
        return plan(network, "encoder-decoder", {**_tensors(depths), **_LM_HEAD})
    start, end = (config.size(key, 2, least=0) for key in ("decoder_start_token_id", "eos_token_id"))
    if max(start, end) >= vocabulary:
        raise CheckpointError(f"decoder_start_token_id and eos_token_id must be below {vocabulary}, got {start}, {end}")
    network = _Classifier(start, end, *body, Linear(width, len(config.labels()), **BLANK), embedding_scale=scale)
    return plan(network, "text classifier", {**_tensors(depths), **_CLASSIFICATION_HEAD})


FAMILIES = [
    Family(model_type="bart", architectures=("BartForConditionalGeneration", "BartModel", _CLASSIFIER), build=_build)
]
