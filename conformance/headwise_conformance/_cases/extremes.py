"""Values and sizes at which a formula that is right on paper goes wrong."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import headwise as hw
from headwise.backend import Array
from headwise_conformance._case import ALL, HALF_PRECISION, OPT_IN, case
from headwise_conformance._cases.attention import operands
from headwise_conformance._checks.signals import noise_like
from headwise_conformance._oracle.pointwise import ACTIVATIONS, Rope
from headwise_conformance._subjects import Function, Hosts, Run
from headwise_conformance._trial import Host, Side, Trial


def _attention(side: Side, hosts: Hosts, **options: Any) -> Run:
    wrt = ("bias",) if "bias" in hosts else ()
    return Function("", hw.functional.attention, lambda _: hosts, 0, wrt=wrt, **options).run(side, hosts)


def _operands(trial: Trial, queries: int, keys: int, batch: int = 1) -> Hosts:
    return operands(trial, queries, keys, f"batch.{batch}+kv_heads.2")


def _right_and_finite(trial: Trial, hosts: Hosts, **options: Any) -> None:
    """The output is right. Reverse passes are ill-conditioned on these inputs, so they need only be finite."""
    run = _attention(trial, hosts, **options)
    trial.close("output", run.outputs["output"], _attention(trial.reference, hosts, **options).outputs["output"])
    assert run.relevance is not None
    grad = noise_like(trial, run)["output"]
    for name, signal in run.backward({"output": trial.put(grad)}).items():
        trial.finite(f"gradient of {name}", signal)
    for name, signal in run.relevance({"output": trial.put(grad, trial.wide)}, hw.LRPConfig()).items():
        trial.finite(f"relevance of {name}", signal)


def _offset_scores(sign: int, trial: Trial) -> None:
    """One channel moves every raw score by 2^17, past float16's range. All are exact in float32."""
    hosts = {name: np.round(2 * host) / 2 for name, host in _operands(trial, 9, 9).items()}
    hosts["q"][..., 0], hosts["k"][..., 0] = 512, 256 * sign
    _right_and_finite(trial, hosts, causal=True)


case("extremes/attention/scores_far_above_zero", size=9)(partial(_offset_scores, 1))
case("extremes/attention/scores_far_below_zero", size=9)(partial(_offset_scores, -1))


@case("extremes/attention/huge_bias_on_a_whole_row", size=4)
def _(trial: Trial) -> None:
    """Whether the row counts as hidden or not, the backward pass must agree with the forward pass."""
    lowest = float(ml_dtypes.finfo(trial.dtype).min)  # type: ignore[no-untyped-call]
    for constant in (max(-1e9, lowest), lowest):
        hosts = _operands(trial, 1, 4) | {"v": np.ones((1, 2, 4, 4)), "bias": np.full((1, 4), constant)}
        run = _attention(trial, hosts)
        output = trial.get(run.outputs["output"])
        trial.close(f"output with a bias of {constant:g}", output, np.full(output.shape, float(output.max() > 0.5)))
        d_v = trial.get(run.backward({"output": trial.put(np.ones_like(output))})["v"])
        trial.close(f"gradient of v with a bias of {constant:g}, summed", d_v.sum(2, keepdims=True), output, "backward")


@case("extremes/attention/minus_infinity_in_the_bias", size=5)
def _(trial: Trial) -> None:
    hidden = np.eye(5, dtype=bool)[::-1]
    hosts = _operands(trial, 5, 5) | {"bias": np.where(hidden, -np.inf, trial.normal(5, 5))}
    _right_and_finite(trial, hosts)
    run = _attention(trial, hosts)
    assert run.relevance is not None
    relevance = run.relevance({"output": trial.put(np.ones((1, 2, 5, 4)), trial.wide)}, hw.LRPConfig())
    trial.equal("relevance of the hidden scores", trial.get(relevance["bias"])[hidden], 0)


def _nan_shows(length: int, trial: Trial) -> None:
    hosts, token = _operands(trial, length, length, batch=2), length // 2
    variants: dict[str, dict[str, Any]] = {
        "full": {},
        "causal": {"causal": True},
        "window": {"causal": True, "window": 2},
    }
    for label, options in variants.items():
        clean = _attention(trial.reference, hosts, **options).outputs["output"]
        for name in "qkv":
            corrupted = hosts[name].copy()
            corrupted[0, 1, token] = np.nan
            found = trial.get(_attention(trial, hosts | {name: corrupted}, **options).outputs["output"])
            what = f"{label} output, with NaN in {name},"
            trial.equal(f"{what} of a query that sees it", found[0, 1, token], np.nan)
            trial.close(f"{what} of the other head", found[0, 0], clean[0, 0])
            trial.close(f"{what} of the other sample", found[1], clean[1])


for _length in (1, 5, 70):
    case(f"extremes/attention/nan_shows.{_length}", size=_length)(partial(_nan_shows, _length))


@case("extremes/modules/nan_shows")
def _(trial: Trial) -> None:
    x, place = trial.normal(2, 4), trial.place
    x[0] = np.nan
    modules = (hw.Linear(4, 3, **place), hw.RMSNorm(4, **place), hw.LayerNorm(4, **place), hw.Softmax(**place))
    outputs = {type(module).__name__: module(trial.put(x)) for module in (*modules, hw.RoPE(**place))}
    for name, output in (
        outputs | {kind: trial.backend.activation(trial.put(x), kind) for kind in ACTIVATIONS}
    ).items():
        trial.equal(f"{name} of the token with NaN", trial.get(output)[0], np.nan)
        trial.finite(f"{name} of the other token", trial.get(output)[1])


@case("extremes/softmax/wide_range", size=4)
def _(trial: Trial) -> None:
    x = np.array([[30720, 30720, 0, -30720], [-30720] * 4, [0, -np.inf, 0, -np.inf], [-np.inf] * 4])
    module, ones = hw.Softmax(**trial.place), trial.put(np.ones((4, 4)))
    trial.close("output", module(trial.put(x)), np.array([[2, 2, 0, 0], [1] * 4, [2, 0, 2, 0], [0] * 4]) / 4)
    trial.close("gradient", module.backward(ones), np.zeros((4, 4)), "backward")
    relevance = trial.get(module.propagate_relevance(ones))
    trial.finite("relevance", relevance)
    trial.equal("relevance of masked scores", relevance[np.isinf(x)], 0)


def _activation_range(kind: str, trial: Trial) -> None:
    backend, reference = trial.backend, trial.reference.backend
    for magnitude in (0.0, 2.0**-12, 12.0, 100.0, 1024.0, 32768.0):
        x, ones = np.array([-magnitude, magnitude]), np.ones(2)
        native, grad = trial.put(x), trial.put(ones)
        expected = [ACTIVATIONS[kind](each) for each in x]
        trial.close(f"{kind}(±{magnitude:g})", backend.activation(native, kind), expected)
        trial.close(f"gated {kind}(±{magnitude:g})", backend.gated_activation(native, grad, kind), expected)
        slope = reference.activation_backward(ones, x, kind, False)
        found = backend.activation_backward(grad, native, kind, False)
        trial.close(f"slope at ±{magnitude:g}", found, slope, "backward", min_scale=1)
        ratio = backend.activation_backward(trial.put(ones, trial.wide), native, kind, True)
        trial.finite(f"f(x) / x at ±{magnitude:g}", ratio)


for _kind in ACTIVATIONS:
    case(f"extremes/activation.{_kind}/range", size=2)(partial(_activation_range, _kind))


def _norm_range(build: Callable[..., hw.Module], trial: Trial) -> None:
    """Squares that overflow float16, a variance near eps, none at all, and one that `E[x^2] - E[x]^2` loses."""
    rows = {"large": 2000 * trial.normal(3, 12), "small": trial.normal(3, 12) / 1000, "zero": np.zeros((3, 12))}
    grad = trial.normal(3, 12)
    for label, row in (rows | {"off-centre": 50 + trial.normal(3, 12)}).items():
        x, (module, truth) = trial.rounded(row), (build(12, **side.place) for side in (trial, trial.reference))
        trial.close(f"output of {label} rows", module(trial.put(x)), truth(x))
        trial.close(f"gradient of {label} rows", module.backward(trial.put(grad)), truth.backward(grad), "backward")
        trial.finite(f"relevance of {label} rows", module.propagate_relevance(trial.put(grad)))


case("extremes/rms_norm/range", size=12)(partial(_norm_range, hw.RMSNorm))
case("extremes/layer_norm/range", size=12)(partial(_norm_range, hw.LayerNorm))


@case("extremes/rope/distant_positions", size=64)
def _(trial: Trial) -> None:
    """The tolerance allows for the oracle's own rounding of an angle of 1e5."""
    x, rope = trial.normal(2, 64), hw.RoPE(**trial.place)
    for offset in (256, 2048, 4094, 131070):
        expected = Rope(offset=offset).forward(x.tolist())
        trial.close(f"output from position {offset}", rope(trial.put(x), offset=offset), expected, min_tolerance=1e-10)


@case("extremes/sums/of_4096_ones", HALF_PRECISION, size=4096)
def _(trial: Trial) -> None:
    """A sum kept in bfloat16 stops growing at 256, and one in float16 at 2,048."""
    backend, count = trial.backend, 4096
    row, column = trial.put(np.ones((1, count))), trial.put(np.ones((count, 1)))
    trial.close("linear", backend.linear(row, row, None), [[count]])
    trial.close("linear_backward", backend.linear_backward(row, column), [[count]])
    trial.close("linear_weight_backward", backend.linear_weight_backward(column, column), [[count]])
    trial.close("sum_to", backend.sum_to(column, (1,)), [count])
    trial.close("RMSNorm", hw.RMSNorm(count, 1.0, **trial.place)(row), np.full((1, count), math.sqrt(0.5)))
    v = (np.arange(count) >= count // 2).astype(float)[None, None, :, None]
    run = _attention(trial, {"q": np.zeros((1, 1, 1, 1)), "k": np.zeros_like(v), "v": v})
    trial.close("attention", run.outputs["output"], [[[[0.5]]]])


@case("extremes/sums/bias_before_rounding", HALF_PRECISION, size=3)
def _(trial: Trial) -> None:
    """If `x W^T` is rounded first, a bias often cancels it to exactly 0, and an output of 0 loses its relevance."""
    small, weight = 2.0**-12, trial.put(np.ones((2, 2)))
    x, bias = np.tile([1, small], (2, 3, 1)), -np.ones(2)
    stepped_x, stepped_bias = (trial.put(np.repeat(host, 2, axis=-1))[..., ::2] for host in (x, bias))
    layouts = {"packed": (trial.put(x), trial.put(bias)), "stepped": (stepped_x, stepped_bias)}
    for label, (inputs, added) in layouts.items():
        trial.close(f"output for {label} arrays", trial.backend.linear(inputs, weight, added), np.full(x.shape, small))


@case("relevance/linear/zero_denominator", size=2)
def _(trial: Trial) -> None:
    """sign(0) is +1, and an epsilon below float16's range still counts."""
    module = hw.Linear(2, 1, False, **trial.place)
    module.load_state_dict({"weight": np.array([[-1.0, 1.0]])})
    module(trial.put([[0.0, 0.0], [1.0, 1.0]]))
    for epsilon, with_bias in ((1.0, False), (1e-6, False), (1e-8, False), (1e-8, True)):
        config = hw.LRPConfig(epsilon=epsilon, bias_in_denominator=with_bias)
        found = module.propagate_relevance(trial.put([[1.0], [1.0]]), config)
        trial.close(f"relevance (epsilon {epsilon})", found, np.array([[0, 0], [-1, 1]]) / epsilon, "relevance")


@case("relevance/attention/zero_denominator", size=2)
def _(trial: Trial) -> None:
    """Both products are exactly 0. Each value has half of the weight, so Eq. 15 gives it `v / (2 epsilon)`."""
    v = np.array([[[[1.0], [-1.0]]]])
    run = _attention(trial, {"q": np.ones((1, 1, 1, 2)), "k": np.array([[[[1.0, -1.0], [-2.0, 2.0]]]]), "v": v})
    assert run.relevance is not None
    for epsilon in (1.0, 1e-8):
        found = run.relevance({"output": trial.put([[[[1.0]]]], trial.wide)}, hw.LRPConfig(epsilon=epsilon))
        expected = {"q": np.zeros((1, 1, 1, 2)), "k": np.zeros((1, 1, 2, 2)), "v": v / (2 * epsilon)}
        trial.all_close(f"relevance (epsilon {epsilon}) of", found, expected, "relevance")


def many_samples(samples: int, shape: tuple[int, int, int], trial: Trial) -> None:
    """The ends of a large batch come out as they do alone. It is put together on the device."""
    backend, xp, width = trial.backend, trial.backend.xp, shape[-1]
    ends, weight = trial.normal(2, *shape), trial.normal(width, width, scale=width**-0.5)
    angles = trial.normal(shape[1], width // 2)

    def kernels(side: Side, x: Array) -> dict[str, Callable[[], Array]]:
        on, tables = side.backend, [side.put(f(angles), side.wide) for f in (np.cos, np.sin)]
        return {
            "attention": lambda: hw.functional.attention(x, x, x, causal=True, device=on),
            "linear": lambda: on.linear(x, side.put(weight), None),
            "norm": lambda: on.norm(x, side.put(weight[0]), None, 1e-6, False)[0],
            "rope": lambda: on.rope(x, tables[0], tables[1], True),
            "gated activation": lambda: on.gated_activation(x, x, "silu"),
        }

    batch = xp.concat([xp.broadcast_to(trial.put(ends[:1]), (samples - 1, *shape)), trial.put(ends[1:])], axis=0)
    expected: dict[str, Host] = {name: kernel() for name, kernel in kernels(trial.reference, ends).items()}
    for name, kernel in kernels(trial, batch).items():
        try:
            found = backend.copy(kernel()[:: samples - 1, ...])
        except hw.ShapeError as refusal:  # a stated limit is no fault
            trial.require(str(refusal), f"{name} refused the size without saying why")
            trial.note += f"{name} refused the size. "
        else:
            trial.close(f"{name} of the first and last sample", found, expected[name])


# A GPU grid has at most 65,535 blocks along its second and third axes.
case("extremes/sizes/65537_samples", ("float32", "float16"), 65537)(partial(many_samples, 65537, (1, 2, 2)))
case(f"extremes/sizes/{OPT_IN}", ALL, 2**19 + 1)(partial(many_samples, 2**19 + 1, (8, 4, 128)))
