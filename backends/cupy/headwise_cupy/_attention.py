"""Launches the attention kernels."""

import math
from typing import Any

from headwise._internal.kernels import LEAST_EPSILON
from headwise.backend import Array, AttentionCall, AttentionSignals
from headwise_cupy._arguments import is_packed
from headwise_cupy._gpu import Gpu, blocks_for, rows_of
from headwise_cupy._namespace import BFLOAT16
from headwise_cupy._programs import MMA_WIDTHS, TARGETS, THREADS, Program

_MOST_LENGTH = (1 << 30) - 1  # positions are ints in the kernels; only offsets have 64 bits
_MOST_DECODE_QUERIES = 8

# These repeat constants of the kernels.
_TILE = {"float32": 64, "float64": 32}  # attention_tiles.cuh; a block sums twice as many columns
_MMA_ROWS = 128  # mma_tiles.cuh
_DECODE_KEYS, _DECODE_ROWS, _MOST_DECODE_WIDTH = 256, {"float32": 8, "float64": 4}, 640  # attention_decode.cu


class FusedAttention(Gpu):
    """`saved` is the statistics of each softmax row, (N, H, Lq, 2), or None after the shared tiled code."""

    attention_options = ("softcap", "sinks", "two_sided")

    def attention(self, call: AttentionCall, keep: bool) -> tuple[Array, Any]:
        query_count, real = call.q.shape[2], self._real(call.q)
        if max(query_count, call.k.shape[2]) > _MOST_LENGTH:
            return super().attention(call, keep)
        out = self._by_token((*call.q.shape[:3], call.v.shape[3]), call.q.dtype)
        if not keep and query_count <= _MOST_DECODE_QUERIES and _widest(call) <= _MOST_DECODE_WIDTH:
            self._decode(call, out)
            return out, None
        saved = self._empty((*call.q.shape[:3], 2), real) if keep else None
        options = any(each is not None for each in (call.softcap, call.sinks, call.visibility.last_key))
        program = self._mma_program("mma_forward", call) or Program("attention_forward", real, options=options)
        self._launch(program, program.file, _blocks(program, out), _call_struct(call), out, saved)
        return out, saved

    def attention_backward(
        self, grad: Array, call: AttentionCall, out: Array, saved: Any, want_bias: bool
    ) -> AttentionSignals:
        if saved is None or (want_bias and call.bias is not None):  # a bias's signal is summed across blocks
            return super().attention_backward(grad, call, out, None, want_bias)
        return self._fused_reverse(grad, call, out, saved, 0.0, TARGETS)

    def attention_value_backward(self, grad: Array, call: AttentionCall, out: Array, saved: Any) -> Array:
        if saved is None:
            return super().attention_value_backward(grad, call, out, None)
        return self._fused_reverse(grad, call, out, saved, 0.0, ("VALUE",)).v

    def attention_relevance(
        self, relevance: Array, call: AttentionCall, out: Array, saved: Any, epsilon: float, want_bias: bool
    ) -> AttentionSignals:
        if saved is None or (want_bias and call.bias is not None):
            return super().attention_relevance(relevance, call, out, None, epsilon, want_bias)
        epsilon = max(float(epsilon), LEAST_EPSILON)
        return self._fused_reverse(relevance, call, out, saved, epsilon, TARGETS)

    def _fused_reverse(
        self, incoming: Array, call: AttentionCall, out: Array, saved: Array, epsilon: float, targets: tuple[str, ...]
    ) -> AttentionSignals:
        """The gradients of `targets`, or with a positive `epsilon` their relevance."""
        real = self._real(incoming)
        program = self._mma_program("mma_backward", call)
        # Tensor cores take the signal in the operands' dtype. A float32 signal fits bfloat16's range, not float16's.
        if program is None or (call.q.dtype != BFLOAT16 and (epsilon or incoming.dtype != call.q.dtype)):
            options = call.softcap is not None or call.visibility.last_key is not None
            program = Program("attention_backward", real, options=options)
        signal = self._empty(out.shape, program.narrow or (real if epsilon else incoming.dtype))
        statistics = self._empty((*out.shape[:3], 4), real)
        blocks = blocks_for(rows_of(out), THREADS // 32)
        arguments: tuple[object, ...] = (incoming, out, saved, call.sinks, epsilon, signal, statistics)
        self._launch(Program("attention_signal", real), "attention_signal", blocks, *arguments)

        operands, results = dict(zip(TARGETS, (call.q, call.k, call.v), strict=True)), {}
        for target in targets:
            operand = operands[target]
            result = self._by_token(operand.shape, incoming.dtype)
            arguments = (_call_struct(call), signal, statistics, epsilon, operand if epsilon else None, result)
            self._launch(program._replace(target=target), program.file, _blocks(program, result), *arguments)
            results[target] = result
        sinks = None
        if call.sinks is not None and targets == TARGETS:
            sinks = self.xp.sum(statistics[..., 3], axis=(0, 2))
            if epsilon:
                sinks *= self.xp.where(call.sinks == -math.inf, 0.0, self.widen(call.sinks))
            sinks = self.cast(sinks, incoming.dtype)
        return AttentionSignals(*map(results.get, TARGETS))._replace(sinks=sinks)

    def _decode(self, call: AttentionCall, out: Array) -> None:
        batch, heads, query_count, width = out.shape
        real, (kv_heads, key_count) = self._real(out), call.k.shape[1:3]
        first_key = max(_band(call)[0], 0)
        splits = blocks_for(key_count - first_key, _DECODE_KEYS)
        parts, statistics = (self._empty((batch * heads, query_count, splits, size), real) for size in (width, 2))
        blocks = batch * kv_heads * splits * blocks_for(heads // kv_heads * query_count, _DECODE_ROWS[real])
        program = Program("attention_decode", real)
        self._launch(program, "attention_decode", blocks, _call_struct(call), parts, statistics)
        self._launch(program, "attention_merge", rows_of(out), parts, statistics, call.sinks, out)

    def _mma_program(self, file: str, call: AttentionCall) -> Program | None:
        """The tensor-core program for this call, if they were asked for and can take it."""
        operands = (call.q, call.k, call.v)
        if not self._tensor_cores or call.q.itemsize != 2 or call.bias is not None or call.softcap is not None:
            return None
        if _widest(call) > MMA_WIDTHS[-1] or not all(x.dtype == call.q.dtype and is_packed(x) for x in operands):
            return None
        width = next(width for width in MMA_WIDTHS if width >= _widest(call))
        return Program(file, narrow=self.dtype_name(call.q), width=width)

    def _by_token(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """An empty (N, H, L, D) with tokens before heads in memory, so that merging the heads copies nothing."""
        batch, heads, length, width = shape
        return self._empty((batch, length, heads, width), dtype).transpose(0, 2, 1, 3)


def _widest(call: AttentionCall) -> int:
    return int(max(call.q.shape[3], call.v.shape[3]))


def _blocks(program: Program, result: Array) -> int:
    batch, heads, length, width = map(int, result.shape)
    if program.needs_tensor_cores:
        return batch * heads * blocks_for(length, _MMA_ROWS)
    tile = _TILE[program.real]
    return batch * heads * blocks_for(length, tile) * blocks_for(width, 2 * tile)


def _band(call: AttentionCall) -> tuple[int, int]:
    """The least and the greatest `key - query` that `causal` and the window show."""
    seen, query_count, key_count = call.visibility, call.q.shape[2], call.k.shape[2]
    shift = key_count - query_count
    window = key_count if seen.window is None else min(int(seen.window), key_count)
    return shift - window + 1, key_count if seen.reach is None else shift + min(int(seen.reach), query_count)


def _call_struct(call: AttentionCall) -> tuple[object, ...]:
    """`Call` in attention.cuh."""
    seen = call.visibility
    masks = (seen.mask, seen.key_mask, seen.first_key, seen.last_key)
    cap = (0.0, 0.0) if call.softcap is None else (float(call.softcap), float(call.scale / call.softcap))
    return (call.q, call.k, call.v, call.bias, *masks, call.sinks, *_band(call), float(call.scale), *cap, call.modified)
