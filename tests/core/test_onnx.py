"""ONNX's node tests for `Attention` and `LinearAttention`, from the installed package."""

from importlib import import_module

import numpy as np
import pytest
from onnx.backend.test.case import node as onnx_cases
from onnx.helper import get_attribute_value

import headwise as hw
from headwise._internal.checks import tolerance
from support import DEVICES, relative_error

F = hw.functional

# Importing a module adds its cases. `collect_testcases` would make those of every operator.
for _module in ("attention", "linear_attention"):
    import_module(f"{onnx_cases.__name__}.{_module}")


class Case:
    def __init__(self, test):
        (node,), ((inputs, self.outputs),) = test.model.graph.node, test.data_sets
        self.name, self.operator, self.dtype = test.name.removeprefix("test_"), node.op_type, inputs[0].dtype.name
        self.options = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
        given = (x.astype(np.float32) if x.dtype.name.endswith("float16") else x for x in inputs)
        self.inputs = [next(given) if name else None for name in node.input] + [None] * 4

    @property
    def lacking(self):
        """What it needs that is no function of ours."""
        if self.operator == "Attention":
            return None
        query, _, _, _, decay, *_ = self.inputs
        if self.options.get("update_rule") in (b"linear", b"gated"):
            return "a recurrence with no erase term"
        if decay is not None and decay.shape[2] != (self.options.get("v_num_heads") or self.options["kv_num_heads"]):
            return "a decay for each channel"
        return None if query.shape[1] else "an empty sequence"


CASES = [Case(test) for test in onnx_cases._NodeTestCases if "_expanded" not in test.name]
CASES = [case for case in CASES if case.operator in ("Attention", "LinearAttention")]


def split(x, heads):
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)


def merged(x):
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


def padded(x, *sizes, value=0):
    """With the last axes made so long."""
    widths = [(0, size - found) for size, found in zip(sizes, x.shape[-len(sizes) :], strict=True)]
    return np.pad(x, [(0, 0)] * (x.ndim - len(sizes)) + widths, constant_values=value)


def attention(case, put):
    """By the index of each output. The second and third are only the cache, and the scores are not ours to give."""
    (q, k, v, mask, past_k, past_v, lengths, *_), get = case.inputs, case.options.get
    flat, q, k, v = q.ndim == 3, split(q, get("q_num_heads")), *(split(x, get("kv_num_heads")) for x in (k, v))
    if past_k is not None:
        k, v = np.concatenate([past_k, k], axis=2), np.concatenate([past_v, v], axis=2)
    queries, keys = q.shape[2], k.shape[2]
    mask = np.ones(keys, bool) if mask is None else mask
    mask = np.broadcast_to(padded(mask, keys, value=False if mask.dtype == bool else -np.inf), (*q.shape[:3], keys))
    window = tuple(None if get(side, -1) < 0 else get(side) for side in ("left_window_size", "right_window_size"))
    options = {
        "causal": get("is_causal", 0),
        "window": window,
        "scale": get("scale"),
        "softcap": get("softcap") or None,
    }

    def sample(n, values):
        # ONNX puts the first query at key `offset`, and we put the last at the last. Filler makes the two agree.
        offset = lengths[n] - queries if lengths is not None else 0 if past_k is None else past_k.shape[2]
        columns = max(keys, queries + offset)
        rows = columns - offset
        own = padded(mask[n], rows, columns)
        seen = np.arange(columns) < (keys if lengths is None else lengths[n])
        hiding = {"mask": own & seen} if own.dtype == bool else {"mask": seen, "bias": put(own)}
        operands = (padded(x[n : n + 1], size, x.shape[3]) for x, size in ((q, rows), (k, columns), (values, columns)))
        return hw.to_numpy(F.attention(*map(put, operands), **hiding, **options))[0, :, :queries]

    out = np.stack([sample(n, v) for n in range(len(q))])
    results = {0: merged(out) if flat else out}
    if get("qk_matmul_output_mode") == 3:  # the weights
        identity = np.broadcast_to(np.eye(keys), (*k.shape[:3], keys))
        results[-1] = np.stack([sample(n, identity) for n in range(len(q))])
    return results


def linear_attention(case, put):
    (q, k, v, state, decay, beta, *_), get = case.inputs, case.options.get
    heads = get("v_num_heads") or get("kv_num_heads")
    q, k = (np.repeat(split(x, get("kv_num_heads")), heads // get("kv_num_heads"), axis=1) for x in (q, k))
    gates = (np.broadcast_to(0.0 if x is None else x, (*v.shape[:2], heads)).swapaxes(1, 2) for x in (decay, beta))
    arrays = (q, k, split(v, heads), *gates)
    options = {"scale": get("scale") or k.shape[3] ** -0.5, "initial_state": None if state is None else put(state)}
    runs = [
        [hw.to_numpy(y) for y in F.gated_delta_rule(*(put(x[:, :, :stop]) for x in arrays), **options)]
        for stop in range(1, q.shape[2] + 1)
    ]
    results = [merged(runs[-1][0]), runs[-1][1], np.stack([final for _, final in runs], axis=1)]
    return dict(enumerate(results[: len(case.outputs)]))


@pytest.mark.parametrize("device", [*DEVICES, "example"])
def test_every_case_that_we_can_express(device):
    backend, failures = hw.get_backend(device), {}
    for case in (case for case in CASES if not case.lacking):
        dtype = case.dtype if case.dtype in backend.dtypes else "float32"
        run = attention if case.operator == "Attention" else linear_attention
        for index, found in run(case, lambda x, dtype=dtype: hw.asarray(x, device=backend, dtype=dtype)).items():
            error = relative_error(found, case.outputs[index].astype(np.float64))
            if not error <= tolerance("forward", case.dtype):
                failures[case.name, index] = error
    assert failures == {}


def test_only_what_is_no_function_of_ours_is_left_out():
    reasons = [case.lacking for case in CASES]
    assert {reason: reasons.count(reason) for reason in reasons} == {
        None: 99,
        "a recurrence with no erase term": 8,
        "a decay for each channel": 9,
        "an empty sequence": 2,
    }
