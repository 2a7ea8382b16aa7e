"""Each kernel's forward pass, with the reverse kernels that go with it."""

from dataclasses import replace
from functools import partial

import headwise as hw
from headwise.backend import Array, AttentionCall, AttentionSignals, DeltaRuleCall, kernels_for
from headwise_conformance._subjects import Arrays, Run
from headwise_conformance._trial import Side

DELTA_OPERANDS = ("q", "k", "v", "log_alpha", "beta", "initial_state")


def linear(side: Side, a: Arrays, frozen: bool = False) -> Run:
    backend = side.backend

    def to_input(grads: Arrays, _: object = None) -> Arrays:
        return {"x": backend.linear_backward(grads["output"], a["weight"])}

    def backward(grads: Arrays) -> Arrays:
        grad = grads["output"]
        found = to_input(grads) | ({} if frozen else {"weight": backend.linear_weight_backward(grad, a["x"])})
        return found | ({"bias": backend.sum_to(grad, a["bias"].shape)} if "bias" in a else {})

    return Run({"output": backend.linear(a["x"], a["weight"], a.get("bias"))}, backward, modified_gradient=to_input)


def norm(side: Side, a: Arrays, eps: float, center: bool) -> Run:
    backend, x, weight = side.backend, a["x"], a["weight"]
    output, inverse_std = backend.norm(x, weight, a.get("bias"), eps, center)

    def backward(grads: Arrays) -> Arrays:
        return {
            "x": backend.norm_backward(grads["output"], x, weight, inverse_std, center),
            "weight": backend.norm_weight_backward(grads["output"], x, inverse_std, center),
        }

    def modified(grads: Arrays, _: object) -> Arrays:
        return {"x": backend.norm_modified_backward(grads["output"], weight, inverse_std, center)}

    return Run({"output": output, "inverse_std": inverse_std}, backward, modified_gradient=modified)


def rope(side: Side, x: Array, cos: Array, sin: Array, interleaved: bool) -> Run:
    def backward(grads: Arrays, _: object = None) -> Arrays:
        return {"x": side.backend.rope_backward(grads["output"], cos, sin, interleaved)}

    return Run({"output": side.backend.rope(x, cos, sin, interleaved)}, backward, modified_gradient=backward)


def activation(side: Side, a: Arrays, kind: str) -> Run:
    """It is gated if there is an array "up"."""
    backend, x = side.backend, a["x"]

    def backward(modified: bool, grads: Arrays, _: object = None) -> Arrays:
        if "up" not in a:
            return {"x": backend.activation_backward(grads["output"], x, kind, modified)}
        d_gate, d_up = backend.gated_activation_backward(grads["output"], x, a["up"], kind, modified)
        return {"x": d_gate, "up": d_up}

    output = backend.gated_activation(x, a["up"], kind) if "up" in a else backend.activation(x, kind)
    return Run({"output": output}, partial(backward, False), modified_gradient=partial(backward, True))


def attention(side: Side, call: AttentionCall, want_bias: bool) -> Run:
    backend = kernels_for(side.backend, call)
    out, saved = backend.attention(call, True)

    def named(signals: AttentionSignals) -> Arrays:
        asked = ("q", "k", "v", "sinks", *(("bias", "relative_bias") if want_bias else ()))
        found = dict(zip(("q", "k", "v", "bias"), signals, strict=False)) | getattr(signals, "__dict__", {})
        return {name: found.get(name) for name in asked if getattr(call, name) is not None}

    def backward(grads: Arrays, call: AttentionCall = call) -> Arrays:
        return named(backend.attention_backward(grads["output"], call, out, saved, want_bias))

    def relevance(signals: Arrays, config: hw.LRPConfig) -> Arrays:
        if config.attention == "cplrp":  # it has no kernel of its own
            return {}
        return named(backend.attention_relevance(signals["output"], call, out, saved, config.epsilon, want_bias))

    def modified(grads: Arrays, config: hw.LRPConfig) -> Arrays:
        if config.attention == "cplrp":
            return {"v": backend.attention_value_backward(grads["output"], call, out, saved)}
        return backward(grads, replace(call, modified=call.softcap is not None))

    return Run({"output": out}, backward, relevance, modified)


def delta_rule(side: Side, a: Arrays, scale: float, decay_first: bool, keep: bool = True) -> Run:
    backend, (q, k, v, log_alpha, beta, state) = side.backend, (a[name] for name in DELTA_OPERANDS)
    call = DeltaRuleCall(q, k, v, log_alpha, beta, state, scale, decay_first)
    output, final_state, saved = backend.delta_rule(call, keep)

    def reverse(hold_gates: bool, grads: Arrays, _: object = None) -> Arrays:
        signals = backend.delta_rule_backward(grads["output"], grads["final_state"], call, saved, hold_gates)
        return {name: signal for name, signal in zip(DELTA_OPERANDS, signals, strict=True) if signal is not None}

    return Run({"output": output, "final_state": final_state}, partial(reverse, False), None, partial(reverse, True))
