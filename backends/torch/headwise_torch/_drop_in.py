"""A `torch.nn.MultiheadAttention` whose attention is headwise's."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import headwise as hw
from headwise._internal.checks import has_shape
from headwise.backend import Dropout
from headwise_torch._modes import relevance_mode


class MultiheadAttention(nn.MultiheadAttention):
    """It has torch's constructor, call, masks, results and state dict.

    Dropout draws headwise's masks, from torch's generator. A query that sees no key gets zeros, and never NaN.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_forward_pre_hook(_disable_fast_path)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if query.is_nested or key.is_nested or value.is_nested:
            if not (query is key is value and key_padding_mask is None and attn_mask is None):
                raise hw.ConfigError("nested tensors are taken only for self-attention with no mask")
            return self._forward_nested(query, need_weights, average_attn_weights, is_causal)
        batched = query.dim() != 2
        q, k, v = self._heads(query, key, value, batched)  # (N, H, L or S, D)
        if is_causal and key_padding_mask is None and not need_weights:
            attn_mask = None  # torch takes this hint in the same cases
        terms = _score_terms(key_padding_mask, attn_mask, batched, q, k.shape[2])
        k, v = self._with_added_keys(k, v)
        terms = [functional.pad(term, (0, k.shape[2] - term.shape[-1])) for term in terms]
        options: dict[str, Any] = {"causal": False, "dropout": self.dropout if self.training else 0.0}
        if is_causal and attn_mask is None:
            options["causal"] = q.shape[2] == k.shape[2]  # torch aligns the first query and key, and headwise the last
            terms += [] if options["causal"] else [_causal_mask(q, k)]
        if options["dropout"]:
            options["seed"] = int(torch.randint(2**63 - 1, (), device="cpu"))
        options["mask"], bias = _mask_and_bias(terms, q.dtype)

        context = _attention(options, q, k, v, bias).transpose(1, 2).flatten(2)  # (N, L, E)
        context = context[0] if not batched else context if self.batch_first else context.transpose(0, 1)
        out = functional.linear(context, self.out_proj.weight, self.out_proj.bias)
        if not need_weights:
            return out, None
        weights = _weights(options, q, k, bias)
        weights = (weights.mean(1) if average_attn_weights else weights).to(q.dtype)
        return out, weights if batched else weights[0]

    def _heads(self, query: Tensor, key: Tensor, value: Tensor, batched: bool) -> list[Tensor]:
        def shape_of(batch: int | str, length: int | str, width: int) -> tuple[int | str, ...]:
            return (
                (length, width)
                if not batched
                else (batch, length, width)
                if self.batch_first
                else (length, batch, width)
            )

        has_shape("query", query.shape, *shape_of("N", "L", self.embed_dim))
        has_shape("key", key.shape, *shape_of(query.shape[0 if self.batch_first else 1], "S", self.kdim))
        has_shape("value", value.shape, *key.shape[:-1], self.vdim)
        packed = self.in_proj_weight
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if packed is None else packed.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        heads = []
        for x, weight, bias in zip((query, key, value), weights, biases, strict=True):
            y = functional.linear(x, weight, bias)
            y = y[None] if not batched else y if self.batch_first else y.transpose(0, 1)
            heads.append(y.reshape(*y.shape[:2], self.num_heads, -1).transpose(1, 2))
        return heads

    def _with_added_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (
                torch.cat([x, added.to(x.dtype).view(1, self.num_heads, 1, -1).expand(len(x), -1, -1, -1)], dim=2)
                for x, added in ((k, self.bias_k), (v, self.bias_v))
            )
        return (functional.pad(k, (0, 0, 0, 1)), functional.pad(v, (0, 0, 0, 1))) if self.add_zero_attn else (k, v)

    def _forward_nested(
        self, x: Tensor, need_weights: bool, average: bool, causal: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`nn.TransformerEncoder` nests a padded batch when it expects to take its fast path."""
        lengths, rows = [len(row) for row in x.unbind()], torch.nested.to_padded_tensor(x, 0.0)
        pads = torch.arange(rows.shape[1], device=x.device) >= torch.tensor(lengths, device=x.device)[:, None]
        rows = rows if self.batch_first else rows.transpose(0, 1)
        out, weights = self.forward(rows, rows, rows, pads, need_weights, None, average, causal)
        real = [row[:length] for row, length in zip(out.unbind(0 if self.batch_first else 1), lengths, strict=True)]
        return torch.nested.as_nested_tensor(real, layout=x.layout), weights


def _disable_fast_path(module: nn.Module, arguments: object) -> None:
    """Unless it sees a hook, `nn.TransformerEncoderLayer` takes its fast path, which never calls `forward`."""


def _score_terms(padding: Tensor | None, mask: Tensor | None, batched: bool, q: Tensor, keys: int) -> list[Tensor]:
    """torch's two masks, each so that it broadcasts to (N, H, L, S)."""
    (batch, heads, queries, _), terms = q.shape, []
    for name, term in (("key_padding_mask", padding), ("attn_mask", mask)):
        if term is not None and term.dtype != torch.bool and not term.is_floating_point():
            raise hw.DTypeError(f"{name} must be boolean or floating, got {term.dtype}")
    if padding is not None:
        has_shape("key_padding_mask", padding.shape, *[batch] * batched, keys)
        terms.append(padding.reshape(batch, 1, 1, keys))
    if mask is not None:
        has_shape("attn_mask", mask.shape, *[batch * heads] * (mask.dim() != 2), queries, keys)
        terms.append(mask if mask.dim() == 2 else mask.reshape(batch, heads, queries, keys))
    return terms


def _mask_and_bias(terms: list[Tensor], dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """torch's layers turn boolean masks into 0 and -inf. Those are turned back, as a bias rules out fused kernels."""
    mask = bias = None
    for term in terms:
        hidden = term if term.dtype == torch.bool else term == -math.inf
        if term.requires_grad or not (hidden | (term == 0)).all():
            bias = term if bias is None else bias + term
        else:
            mask = ~hidden if mask is None else mask & ~hidden
    return mask, None if bias is None else bias.to(dtype)


def _causal_mask(q: Tensor, k: Tensor) -> Tensor:
    """True for a hidden key, as in torch."""
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).triu(1)


def _attention(options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Any:
    if relevance_mode() is not None:  # the rules follow torch's operations
        return _weights(options, q, k, bias).to(v.dtype) @ v
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, bias)):
        return _Attention.apply(options, q, k, v, bias)  # type: ignore[no-untyped-call]
    return hw.functional.attention(q, k, v, bias=bias, **options)


def _weights(options: dict[str, Any], q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    """In float32 or better, and in torch's own operations, since a loss may depend on them."""
    wide = torch.promote_types(q.dtype, torch.float32)  # a float16 score overflows at 65,504
    with torch.autocast(q.device.type, enabled=False):
        scores = q.to(wide) @ k.to(wide).mT / math.sqrt(q.shape[3])
    scores = scores if bias is None else scores + bias
    if options["mask"] is not None:
        scores = scores.masked_fill(~options["mask"], -math.inf)
    if options["causal"]:
        scores = scores.masked_fill(_causal_mask(q, k), -math.inf)
    fully_masked = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(fully_masked, 0.0).softmax(-1).masked_fill(fully_masked, 0.0)
    if not (rate := options["dropout"]):
        return weights
    batch, heads, queries, keys = weights.shape
    kept = Dropout(rate, options["seed"]).tile(
        hw.get_backend(f"torch:{q.device}"), batch, heads, range(queries), range(keys)
    )
    return weights.masked_fill(~kept, 0.0) / (1 - float(rate))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Any:
        wrt = ("bias",) if ctx.needs_input_grad[4] else ()
        # The kernels' own small graphs belong to the pullback: an outer checkpoint must not run again for each.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            out, ctx.pull = hw.functional.vjp(hw.functional.attention, q, k, v, bias=bias, wrt=wrt, **options)
        ctx.options = options
        ctx.save_for_backward(q, k, v, bias)
        return out.detach()  # or the pullback and this node would hold each other

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.pull is None:
            raise RuntimeError("this call has been through a backward pass already; give that one retain_graph=True")
        q, k, v, bias = operands = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph=True: the gradients must be differentiable in their turn
            weights = _weights(ctx.options, q, k, bias)
            needed = ctx.needs_input_grad[1:]
            wanted = [x for x, is_needed in zip(operands, needed, strict=True) if is_needed]
            out = (weights @ v.to(weights.dtype)).to(grad.dtype)
            found = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
            return None, *(next(found) if is_needed else None for is_needed in needed)
        gradients = ctx.pull.backward(grad)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.pull = None  # or the activations would last as long as the loss does
        return (None, *gradients, None)[:5]
