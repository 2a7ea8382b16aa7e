"""`functional.attention`, against the oracle and against values worked out by hand."""

from functools import partial
from typing import Any

import numpy as np

import headwise as hw
from headwise_conformance._case import FULL_PRECISION, Check, case
from headwise_conformance._checks import against_oracle, against_reference, conserves, contract, finite_differences
from headwise_conformance._checks.signals import SEEDED, noise_like, seeded
from headwise_conformance._oracle import attention as oracle
from headwise_conformance._oracle.rules import Rule
from headwise_conformance._subjects import Function, Hosts, on_host
from headwise_conformance._tables import Kernel
from headwise_conformance._trial import Host, Trial

_BATCH, _HEADS = 2, 6


def operands(trial: Trial, queries: int, keys: int, row: str = "batch.2+kv_heads.2+group.3+value_width.3") -> Hosts:
    return Kernel("", "attention", f"{row}+queries.{queries}+keys.{keys}").draw(trial)


def attention(name: str, queries: int, keys: int, shapes: dict[str, Any] | None = None, **options: Any) -> Function:
    """`shapes` are those of the keyword arrays that have a gradient, such as `bias`."""

    def draw(trial: Trial) -> Hosts:
        return operands(trial, queries, keys) | {key: trial.normal(*shape) for key, shape in (shapes or {}).items()}

    size, wrt = max(queries, keys), tuple(shapes or ())
    return Function(f"attention.{name}", hw.functional.attention, draw, size, wrt=wrt, **options)


def _samples(options: dict[str, Any], a: dict[str, Any]) -> list[oracle.Attention]:
    scores, window = (*np.shape(a["q"])[:3], len(a["k"][0][0])), options.get("window", (None, None))
    left, right = (window - 1, 0) if isinstance(window, int) else window
    band = oracle.around(scores[2], scores[3], left, 0 if options.get("causal") else right)
    mask, bias = (np.broadcast_to(x, scores).tolist() for x in (options.get("mask", True), a.get("bias", 0.0)))

    def sample(n: int) -> oracle.Attention:
        return oracle.Attention(
            *(a[name][n] for name in "qkv"),
            scale=options.get("scale"),
            sees=lambda head, i, j: mask[n][head][i][j] and band(head, i, j),
            bias=bias[n] if "bias" in a else None,
            softcap=options.get("softcap"),
            sinks=a.get("sinks"),
            relative_bias=a.get("relative_bias"),
            dropout=oracle.dropout(options["dropout"], options["seed"], n) if "dropout" in options else None,
        )

    return [sample(n) for n in range(_BATCH)]


def check_function(function: Function) -> None:
    def relevance(a: dict[str, Any], arriving: Any, rule: Rule) -> dict[str, Any]:
        shares = [each.shares(r, rule) for each, r in zip(_samples(function.options, a), arriving, strict=True)]
        sum_to = hw.get_backend("reference").sum_to
        return {name: sum_to(np.array([share[name] for share in shares]), np.shape(a[name])) for name in a}

    against_oracle(function, lambda a: [each.output for each in _samples(function.options, a)], relevance)
    against_reference(function)
    finite_differences(function)


def _holes(*shape: int) -> Host:
    return np.random.default_rng(shape).random(shape) < 0.6


PLAIN = attention("plain", 4, 5)
BIASED = attention("biased", 4, 5, {"bias": (_BATCH, _HEADS, 4, 5)}, mask=_holes(_BATCH, _HEADS, 4, 5), causal=True)
for _each in (
    PLAIN,
    BIASED,
    attention("causal", 5, 5, causal=True),
    attention("more_keys", 2, 6, causal=True),
    attention("more_queries", 6, 3, causal=True),
    attention("window", 6, 7, causal=True, window=3, scale=0.7),
    attention("negative_scale", 3, 5, scale=-0.4),
):
    check_function(_each)
conserves(PLAIN, "cplrp")
contract(BIASED)

for _shape in ((7,), (5, 7), (5, 1), (_HEADS, 1, 7), (_BATCH, 1, 1, 7), (_BATCH, 1, 5, 7), (1, _HEADS, 5, 7)):
    _label = "x".join(map(str, _shape))
    against_reference(attention(f"mask_{_label}", 5, 7, mask=_holes(*_shape)), group="masks")
    against_reference(attention(f"mask_{_label}.causal", 5, 7, mask=_holes(*_shape), causal=True), group="masks")
    if _shape[-1] > 1:  # a bias that is the same for every key has no gradient to compare
        against_reference(attention(f"bias_{_label}", 5, 7, {"bias": _shape}), group="masks")
against_reference(attention("window_of_1", 6, 6, causal=True, window=1), group="masks", relevance=False)
against_reference(attention("window_past_the_start", 6, 6, causal=True, window=50), group="masks")


def _averages(queries: int, values: list[float], expected: list[float], **options: Any) -> Check:
    """With q = k = 0, each query gives the mean of the values that it sees."""

    def check(trial: Trial) -> None:
        q, k = (trial.put(np.zeros((1, 1, length, 2))) for length in (queries, len(values)))
        v = trial.put(np.array(values, float)[None, None, :, None])
        found = hw.functional.attention(q, k, v, causal=True, device=trial.backend, **options)
        trial.close("output", found, np.array(expected)[None, None, :, None])

    return check


case("masks/attention/last_query_on_last_key.1x3", size=3)(_averages(1, [1, 2, 3], [2]))
case("masks/attention/last_query_on_last_key.2x3", size=3)(_averages(2, [1, 2, 3], [1.5, 2]))
case("masks/attention/last_query_on_last_key.3x2", size=3)(_averages(3, [1, 2], [0, 1, 1.5]))
case("masks/attention/window_counts_the_query", size=3)(_averages(3, [1, 2, 4], [1, 1.5, 3], window=2))


@case("forward/attention/heads_share_in_runs", size=6)
def _(trial: Trial) -> None:
    q, k = trial.put(np.zeros((1, 6, 1, 2))), trial.put(np.zeros((1, 2, 1, 2)))
    found = hw.functional.attention(q, k, trial.put([[[[1.0]], [[2.0]]]]), device=trial.backend)
    trial.close("output", found, np.reshape([1, 1, 1, 2, 2, 2], (1, 6, 1, 1)))


@case("masks/attention/bias_is_added", size=3)
def _(trial: Trial) -> None:
    bias = -np.abs(np.subtract.outer(np.arange(3.0), np.arange(3.0)))
    expected = (np.exp(bias) / np.exp(bias).sum(axis=1, keepdims=True))[None, None]
    q, v = trial.put(np.zeros((1, 1, 3, 3))), trial.put(np.eye(3)[None, None])
    options: dict[str, Any] = {"bias": trial.put(bias), "device": trial.backend}
    trial.close("output", hw.functional.attention(q, q, v, **options), expected)
    trial.close("output of vjp", hw.functional.vjp(hw.functional.attention, q, q, v, **options)[0], expected)


def _fully_masked(by_bias: bool, trial: Trial) -> None:
    """Sample 1 sees no key, nor does query 0 of sample 0."""
    visible = np.ones((_BATCH, 1, 3, 3), bool)
    visible[1], visible[0, :, 0] = False, False
    function = attention("", 3, 3, {"bias": visible.shape}) if by_bias else attention("", 3, 3, mask=visible)
    hosts = function.draw(trial) | ({"bias": np.where(visible, 0, -np.inf)} if by_bias else {})
    run, truth = function.run(trial, hosts), function.run(trial.reference, hosts)
    assert run.relevance is not None
    noise = noise_like(trial, run)
    trial.close("output", run.outputs["output"], truth.outputs["output"])
    trial.equal("output of a query that sees nothing", trial.get(run.outputs["output"])[:, :, 0], 0)
    gradients = run.backward(function.put(trial, noise))
    trial.all_close("gradient of", gradients, truth.backward(noise), "backward")
    relevance = run.relevance({"output": trial.put(noise["output"], trial.wide)}, hw.LRPConfig())
    for label, signals in (("gradient", gradients), ("relevance", relevance)):
        for name, host in on_host(trial, signals).items():
            trial.finite(f"{label} of {name}", host)
            trial.equal(f"{label} of {name} in the sample that sees nothing", host[1], 0)
        trial.equal(f"{label} of a query that sees nothing", trial.get(signals["q"])[0, :, 0], 0)


case("masks/attention/no_visible_key.by_mask", size=3)(partial(_fully_masked, False))
case("masks/attention/no_visible_key.by_bias", size=3)(partial(_fully_masked, True))


def _hidden_values(function: Function, hidden: slice, trial: Trial) -> None:
    """Keys that nobody sees may hold anything, and get nothing."""
    hosts = function.draw(trial)
    truth = function.run(trial.reference, hosts)
    noise = noise_like(trial, truth)
    for name, junk in (("k", np.nan), ("v", np.nan), ("k", np.inf), ("v", 6e4)):
        corrupted = hosts[name].copy()
        corrupted[:, :, hidden] = junk
        run, label = function.run(trial, hosts | {name: corrupted}), f"with {junk} in hidden {name},"
        assert run.relevance is not None
        assert truth.relevance is not None
        trial.all_close(label, run.outputs, truth.outputs, "forward")
        gradients = run.backward(function.put(trial, noise))
        trial.all_close(f"{label} gradient of", gradients, truth.backward(noise), "backward")
        expected = truth.relevance(seeded(trial.reference, truth, noise), SEEDED)
        relevance = run.relevance(seeded(trial, run, noise), SEEDED)
        trial.all_close(f"{label} relevance of", relevance, expected, "relevance")
        for signal in (gradients[name], relevance[name]):
            trial.equal(f"{label} its signal", trial.get(signal)[:, :, hidden], 0)


case("masks/attention/hidden_keys.by_mask", size=7)(
    partial(_hidden_values, attention("", 4, 7, mask=np.arange(7) % 3 != 1), slice(1, None, 3))
)
case("masks/attention/hidden_keys.by_window", size=9)(
    partial(_hidden_values, attention("", 2, 9, causal=True, window=3), slice(0, 5))
)


@case("masks/attention/no_trace_of_later_keys", size=9)
def _(trial: Trial) -> None:
    """A finite constant in place of -inf lets a key through once its score is large enough."""
    function = attention("", 9, 9, causal=True)
    hosts = function.draw(trial)
    huge = {name: host.copy() for name, host in hosts.items()}
    huge["k"][:, :, -1] = huge["v"][:, :, -1] = 3e4 if trial.dtype == "float16" else 2.0**40
    found, expected = (
        function.run(trial, huge).outputs["output"],
        function.run(trial.reference, hosts).outputs["output"],
    )
    trial.close("output of the earlier queries", trial.get(found)[:, :, :-1], expected[:, :, :-1])


@case("relevance/attention/conservation_gap", FULL_PRECISION)
def _(trial: Trial) -> None:
    """Softmax does not conserve. Its gap is measured, and must be the oracle's: renormalising it away is a fault."""
    hosts = PLAIN.draw(trial)
    run, samples = PLAIN.run(trial, hosts), _samples({}, {name: host.tolist() for name, host in hosts.items()})
    assert run.relevance is not None
    arriving = np.square([each.output for each in samples])
    shares = [each.relevance(r, Rule(SEEDED.epsilon)) for each, r in zip(samples, arriving.tolist(), strict=True)]
    found = on_host(trial, run.relevance(seeded(trial, run, on_host(trial, run.outputs)), SEEDED))
    kept = {name: found[name].sum() / arriving.sum() for name in "qkv"}
    expected = [np.sum([getattr(share, name) for share in shares]) / arriving.sum() for name in "qkv"]
    trial.close("shares of q, k and v", np.array(list(kept.values())), expected, "relevance")
    trial.close("share of v", kept["v"], 0.5, "relevance")
    trial.note = f"conservation gap {1 - sum(kept.values()):.1%}: " + ", ".join(f"{n} {s:.1%}" for n, s in kept.items())
