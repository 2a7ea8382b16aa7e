"""The short list: at most 300 cases, in an order in which those with the same shapes follow one another.

Each backend in tests/wrong_backends fails one of them. For a new one, prefer a subject or a shape that is here already.
"""

from collections.abc import Iterator

from headwise_conformance._tables import TABLES

_FEATURES = ("", "+causal.no", "+window.24", "+pads.left", "+mask.each", "+causal.no+mask.documents", "+bias.each")
_OPTIONS = ("softcap.2.0", "sinks.yes", "ahead.3", "relative_bias.yes", "dropout.0.1")

# Rows of the tables, in float32. Those marked with * also run in both 16-bit dtypes.
_ROWS = {
    "attention": [
        *(f"group.2+queries.129+width.64{each}{'*' * (each in _FEATURES[:4:3])}" for each in _FEATURES),
        *(f"group.2+queries.129+width.128{each}{'*' * (each == _FEATURES[2])}" for each in _FEATURES),
        *(f"batch.2+kv_heads.2+group.4+queries.1+keys.257+width.128{each}" for each in _FEATURES),
        "queries.129+width.64+scores.high",
        "queries.33+keys.63+width.80+pads.right+bias.shared",
        "batch.17+queries.16+width.96+window.3+layout.split",
        "kv_heads.8+group.8+queries.9+width.128+layout.split",
        "kv_heads.128+queries.2+keys.7+width.192+value_width.128",
        "group.128+queries.1+keys.17+width.576+value_width.512+layout.cached+values.keys",
        "group.7+queries.33+width.256+causal.no+pads.holes+layout.fused",
        "queries.1+keys.8200+width.64+window.4096",
        "queries.1+keys.8200+width.64*",
        "queries.2+keys.32769",
        "batch.2+queries.1+keys.4097+width.64+pads.left",
        "queries.1025+width.32",
    ],
    "attention_options": [
        *(f"group.2+queries.129+width.64+{each}" for each in _OPTIONS),
        *(f"group.2+queries.129+width.128+window.24+pads.left+{each}" for each in _OPTIONS),
        *(
            f"batch.2+kv_heads.2+group.4+queries.1+keys.257+width.128+{each}"
            for each in _OPTIONS
            if "ahead" not in each
        ),
        "group.2+queries.129+width.64+pads.holes+relative_bias.yes",
        "kv_heads.8+group.8+queries.9+width.128+layout.split+sinks.yes",
        "kv_heads.8+group.8+queries.9+width.128+layout.split+dropout.0.1",
        "group.7+queries.33+width.256+softcap.50.0",
        "queries.1+keys.8200+width.64+sinks.yes*",
    ],
    "delta_rule": [
        "tokens.131+width.128+value_width.same*",
        "tokens.131+width.128+value_width.same+order.decay_last+decay.ends",
        "batch.2+heads.32+tokens.1+width.128+value_width.same",
        "heads.64+tokens.16+width.160+value_width.48+layout.split",
        "heads.1+tokens.1025",
        "heads.1+tokens.257+width.128+value_width.same",
    ],
    "linear": [
        "batch.2+tokens.203+inputs.576+outputs.480+bias.yes*",
        "tokens.1+outputs.129280+bias.yes",
        "tokens.7+inputs.28672+outputs.65+layout.transposed",
        "batch.17+tokens.4097+inputs.3",
        "tokens.4+inputs.2048+outputs.2048+bias.yes",
    ],
    "norm": [
        "tokens.7+width.4096*",
        "tokens.7+width.4096+kind.layer+bias.yes+values.large",
        "tokens.7+width.16384+eps.1e-06",
        "batch.2+heads.64+tokens.16+width.128+layout.split",
        "tokens.4097+width.65+kind.layer+eps.1e-05",
    ],
    "rope": [
        "batch.2+heads.64+tokens.16+width.128+angles.per_sample+layout.split*",
        "batch.2+heads.64+tokens.16+width.128+turned.half+pairs.interleaved",
        "tokens.7+width.256+turned.quarter+gain.1.35",
        "heads.1+tokens.8193",
        "batch.2+tokens.513+width.64+angles.per_sample",
    ],
    "activation": [
        *(f"tokens.2+width.28672+kind.{kind}+gated.yes" for kind in TABLES["activation"].dimensions["kind"]),
        "tokens.129+width.3072+kind.gelu_tanh+values.large",
        "tokens.7+width.14336+gated.yes+layout.fused",
        "tokens.129+width.3072+gated.yes+layout.fused*",
    ],
    "arrays": ["tokens.65+start.32768"],
    "narrow_linear": ["tokens.7+inputs.4096+outputs.65+stored.float16+values.far", "tokens.1+outputs.129280+bias.yes"],
    "step": [
        "layers.2+kv_heads.8+group.7+width.128+window.yes+rope.two+norm.offset+qk_norm.yes+stored.bfloat16",
        "model.4096+past.4097+norm.layer+bias.yes+gated.no+kind.gelu_tanh",
    ],
    "windows": ["rows.56+tokens.56+window.7+shift.masked+bias.yes"],
    "convolution": ["tokens.5+width.8192+pads.holes"],
    "cache": ["kind.latent+batch.2+kv_heads.32+width.64+pads.left"],
}

_WRITTEN = """
calls/in_place/kernel.linear/inputs.1024+outputs.1024/float32
calls/varied/kernel.norm/tokens.256+width.4096/float32
extremes/activation.silu/range/float32
cache/arrays/write_rows/float32
shapes/arrays/masks_and_indices/float32
extremes/attention/huge_bias_on_a_whole_row/float32
extremes/attention/nan_shows.5/float32
extremes/attention/scores_far_above_zero/float32
extremes/attention/scores_far_below_zero/float32
masks/attention/bias_is_added/float32
masks/attention/last_query_on_last_key.1x3/float32
masks/attention/no_trace_of_later_keys/float32
masks/attention/no_visible_key.by_bias/float32
masks/attention/window_counts_the_query/float32
relevance/attention/conservation_gap/float32
masks/attention.mask_2x1x5x7/float32
masks/attention.mask_5x7.causal/float32
relevance/attention.plain/conserves.cplrp/float32
relevance/attention.plain/oracle/float32
forward/attention.softcap/oracle/float32
relevance/attention.softcap/float32
gradient/attention.sinks/differences/float32
forward/attention.dropout/oracle/float32
gradient/attention.dropout/differences/float32
masks/attention/two_sided_window_counts_neighbours/float32
extremes/attention/sinks_and_caps/float32
extremes/delta_rule/state_is_float32/float16
strides/delta_rule.contract/transposed/float32
unmodified/delta_rule.contract.1/float32
relevance/delta_rule.decay_first/oracle/float32
extremes/delta_rule.decay_first.forgets_all/float32
extremes/delta_rule.decay_first.mixed_ends/float32
forward/delta_rule.decay_last/oracle/float32
gradient/delta_rule.decay_last.3/differences.final_state/float32
forward/delta_rule.tail.63/float32
errors/device/foreign_inputs/float32
errors/dtype/other_dtypes/float32
cache/egmla.causal/masked_steps/float32
cache/egmla.causal/splits/float32
cache/gated_delta.qwen/splits/float32
forward/kernel.activation.gelu/oracle/float32
relevance/kernel.activation.gelu/identity_rule/float32
relevance/kernel.activation.silu/identity_rule/float32
shapes/kernel.attention.biased.5/float32
forward/kernel.attention.causal.3x9/unsaved_and_weights/float32
gradient/kernel.attention.causal.5/differences/float32
relevance/kernel.attention.causal.9/float32
strides/kernel.attention.causal.9.unaligned/shifted/float32
determinism/kernel.attention.full.5/float32
strides/kernel.attention.full.5/inset/float32
strides/kernel.attention.full.5/stepped/float32
unmodified/kernel.attention.full.5/float32
gradient/kernel.attention.full.9/float32
forward/kernel.layer_norm.small/oracle/float32
determinism/kernel.linear.small/float32
shapes/kernel.linear.small/float16
strides/kernel.linear.small/batch_last/float32
unmodified/kernel.linear.small/float32
unmodified/kernel.rms_norm.small/float32
forward/kernel.rope.half.partial/oracle/float32
shapes/kernel.rope.half.partial/float32
extremes/layer_norm/range/float32
relevance/layer_norm.no_bias/conserves.attnlrp/float32
relevance/linear/oracle/float32
relevance/linear/zero_denominator/float16
relevance/linear/zero_denominator/float32
cache/mla.deepseek/splits/float32
forward/mla.deepseek/float32
cache/mla.wide/steps/float32
cache/multi_head.capped_sinks/splits/float32
forward/multi_head.cross/oracle/float32
masks/multi_head.distances/padding.mixed/float32
masks/multi_head.two_sided/padding.mixed/float32
cache/multi_head.causal/padded/float32
cache/multi_head.causal/splits/float32
forward/multi_head.causal/float32
gradient/multi_head.causal/differences/float32
forward/multi_head.plain/float32
forward/multi_head.plain/float64
gradient/multi_head.plain/differences/float32
masks/multi_head.plain/padding.alone/float32
relevance/multi_head.plain/oracle/float32
masks/multi_head.window/padding.mixed/float32
extremes/rms_norm/range/float16
forward/shifted_window.grid/float32
gradient/shifted_window.grid/differences/float32
relevance/shifted_window.grid/float32
extremes/sizes/65537_samples/float32
extremes/sums/bias_before_rounding/float16
extremes/sums/of_4096_ones/float16
masks/windowed/odd_sizes_are_filled_before_the_roll/float32
forward/windowed.many.259/float32
forward/windowed.odd/float32
"""


def _of_tables() -> Iterator[str]:
    for kernel, table in TABLES.items():
        for text in table.typical:
            for check in ("in_place", "varied", "threads") if table.family == "kernel" else ():
                yield f"calls/{check}/{table.subject}/{text}/float32"
        for text in _ROWS[kernel]:
            for dtype in ("float32", "float16", "bfloat16")[: 3 if text.endswith("*") else 1]:
                yield f"sizes/{table.subject}/{text.removesuffix('*')}/{dtype}"


QUICK = (*_WRITTEN.split(), *_of_tables())
