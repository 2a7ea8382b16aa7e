"""How far rounding alone may move the results of a right attention kernel, to first order.

Such a kernel holds its scores in float32, so a score of 100,000 is known to two decimals at best. Like flash attention,
it may round the softmax weights, their gradients and the output to the dtype of the call, and go on from those.
"""

import math

import numpy as np

from headwise.backend import AttentionCall, ReferenceBackend
from headwise_conformance._subjects import Hosts
from headwise_conformance._trial import Host

_REFERENCE = ReferenceBackend()


def rounding_bounds(call: AttentionCall, grad: Host | None, of_scores: float, of_weights: float) -> Hosts:
    """Bounds on the forward results, or with `grad` on the gradients. The last two are unit roundoffs."""
    group, scale = call.q.shape[1] // call.k.shape[1], abs(call.scale)
    q, k, v = call.q, np.repeat(call.k, group, axis=1), np.repeat(call.v, group, axis=1)
    weights = _REFERENCE.attention_weights(call)
    terms = scale * abs(q) @ abs(k).mT + (0 if call.bias is None else np.nan_to_num(abs(call.bias), posinf=0))
    score_error = 2 * math.sqrt(q.shape[3]) * of_scores * (weights * terms).sum(axis=-1, keepdims=True)
    out = weights @ v
    if grad is None:
        return {"output": score_error * (weights @ abs(v) + abs(out)), "weights": 2 * score_error * weights}

    def per_kv_head(x: Host) -> Host:
        total: Host = x.reshape(len(x), -1, group, *x.shape[2:]).sum(axis=2)
        return total

    # The gradient of a score is weights * (grad . v - grad . out), whose two terms may cancel.
    size = abs(grad @ v.mT) + abs(np.vecdot(grad, out))[..., None] + np.sqrt(grad**2 @ (v**2).mT)
    error = (score_error + 2 * of_weights + math.sqrt(v.shape[3]) * of_scores) * weights * size
    by_head = 2 * np.sqrt((error.sum(axis=-1) ** 2).sum(axis=(0, 2)))
    return {
        "q": scale * error @ abs(k),
        "k": per_kv_head(2 * scale * np.sqrt((error**2).mT @ q**2)),
        "v": per_kv_head((2 * score_error * weights).mT @ abs(grad)),
        "sinks": by_head,
        "relative_bias": by_head[:, None],
    } | ({} if call.bias is None else {"bias": _REFERENCE.sum_to(error, call.bias.shape)})
