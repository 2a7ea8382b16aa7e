"""`check_module`: a user's own layer, held to the module contract."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

import headwise as hw
from headwise import ops
from headwise._internal.checks import scale_of
from headwise.backend import Array
from headwise.ops import Keep, Observer, Pass, Stage
from headwise_conformance._case import Case
from headwise_conformance._execution import attempt
from headwise_conformance._results import Report
from headwise_conformance._trial import Host, Trial, UnsupportedError, shared_scales

_STEP = 1e-6
_SAMPLES = 4  # elements of each array that are moved one at a time
_DIFFERENCES, _CONSERVED = 1e-5, 1e-6
_BY_SAMPLE = {"padding_mask": 2, "memory_padding_mask": 2, "memory": 3, "mask": 4}  # the rank that has a batch axis
# Ours, which may rightly keep a share: for a bias, a sink or a constant, or by the softmax rule.
_MAY_ABSORB = (ops.AddOp, ops.AttentionOp, ops.LinearOp, ops.MultiplyOp, ops.SoftmaxOp)


def check_module(module: hw.Module, *inputs: Any, conserves: bool = True, **options: Any) -> Report:
    """Check a layer on each example input, and return a `Report`: `assert report.ok, str(report)`.

    It works on a float64 copy out of training, and leaves `module` as it is. `options` go to each call. The checks are
    `gradient`, `relevance`, `cache` and `batch`; one that does not apply is "unsupported", with the reason.
    With `conserves=False`, relevance that the layer's own rules lose or make up is reported, and is no failure.
    """
    if not isinstance(module, hw.Module):
        raise hw.ConfigError(f"module must be a headwise Module, got a {type(module).__name__}")
    if not inputs:
        raise hw.ConfigError("check_module needs an example input: check_module(module, x)")
    if "cache" in options:
        raise hw.ConfigError("check_module makes its own caches; leave out the option 'cache'")
    backend = module.backend if "float64" in module.backend.dtypes else hw.get_backend("reference")
    clone = copy.deepcopy(module).to(backend, "float64")
    clone.set_training(False)
    for _, part in clone.named_modules():
        if getattr(part, "use_cache", False):
            setattr(part, "use_cache", False)  # noqa: B010 (not every module has it)

    def on_host(array: Any) -> Host:
        return np.array(hw.to_numpy(module.backend.to_numpy(array) if module.backend.owns(array) else array))

    given = {name: on_host(v) if hasattr(v, "shape") or isinstance(v, list) else v for name, v in options.items()}
    checks: dict[str, Callable[[_Layer, Trial], None]]
    checks = {"gradient": _gradient, "relevance": partial(_relevance, conserves), "cache": _cache, "batch": _batch}
    results = []
    for index, x in enumerate(map(on_host, inputs)):
        if x.dtype.kind not in "iuf" or not x.size or not np.isfinite(x).all():
            raise hw.ConfigError(f"input {index} must hold finite real numbers, got {x.dtype} of shape {x.shape}")
        for name, check in checks.items():
            label = f"{name}/{type(module).__name__}/input.{index}/float64"
            results.append(attempt(backend, Case(label, 0, partial(check, _Layer(clone, x.astype(float), given)))))
    return Report(backend.name, results)


class _Layer:
    """A module with an input, spoken to in host arrays. `inputs` has "x", and "memory" if there is one."""

    def __init__(self, module: Any, x: Host, options: Mapping[str, Any]) -> None:
        self.module, self.options = module, {name: value for name, value in options.items() if name != "memory"}
        self.inputs = {"x": x} | ({} if options.get("memory") is None else {"memory": options["memory"].astype(float)})

    def arguments(self, trial: Trial, **changes: Any) -> dict[str, Any]:
        every = self.inputs | self.options | changes
        return {name: trial.put(value) if isinstance(value, np.ndarray) else value for name, value in every.items()}

    def forward(self, trial: Trial, **changes: Any) -> Host:
        arguments = self.arguments(trial, **changes)
        return trial.get(self.module(arguments.pop("x"), **arguments))

    def reverse(self, trial: Trial, signal: Host, config: hw.LRPConfig | None = None) -> dict[str, Host]:
        given = trial.put(signal)
        found = self.module.backward(given) if config is None else self.module.propagate_relevance(given, config)
        return dict(zip(self.inputs, map(trial.get, found if isinstance(found, tuple) else [found]), strict=False))

    def has_relevance(self) -> bool:
        return bool(self.module.supports_lrp_rule("epsilon"))


def _gradient(layer: _Layer, trial: Trial) -> None:
    """Central differences along some single elements and one random direction, for the inputs and each parameter."""
    module, output = layer.module, layer.forward(trial)
    grad = trial.normal(*output.shape)
    module.zero_grad()
    found, hosts = layer.reverse(trial, grad), dict(layer.inputs)
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
    for name, parameter in parameters.items():
        hosts[name] = trial.get(parameter.data)
        found[name] = np.zeros_like(hosts[name]) if parameter.grad is None else trial.get(parameter.grad)

    def loss(name: str, moved: Host) -> float:
        if name not in parameters:
            return float(np.sum((layer.forward(trial, **{name: moved}) - output) * grad))
        kept, parameters[name].data = parameters[name].data, trial.put(moved)
        try:
            return float(np.sum((layer.forward(trial) - output) * grad))
        finally:
            parameters[name].data = kept

    def slope(name: str, direction: Host) -> float:
        step = _STEP * (scale_of(hosts[name]) or 1) if name in layer.inputs else _STEP
        return (loss(name, hosts[name] + step * direction) - loss(name, hosts[name] - step * direction)) / (2 * step)

    trial.equal("the output of a second call", layer.forward(trial), output)
    again = layer.reverse(trial, grad)
    trial.close("gradient of x from a second backward pass", again["x"], found["x"], "backward")
    twice = {name: trial.get(p.grad) / 2 for name, p in parameters.items() if p.grad is not None}
    trial.all_close("after two backward passes, half the gradient of", twice, {n: found[n] for n in twice}, "backward")
    noise = 1e-3 * float(np.linalg.norm(output))  # the rounding of the loss, over the step and the tolerance
    for name, scale in shared_scales(found).items():
        gradient = found[name]
        trial.require(gradient.shape == hosts[name].shape, f"gradient of {name} has shape {gradient.shape}")
        expected = gradient.copy()
        for index in {int(np.argmax(abs(gradient))), *trial.rng.permutation(gradient.size)[:_SAMPLES]}:
            expected.flat[index] = slope(name, np.eye(1, gradient.size, index).reshape(gradient.shape))
        close = partial(trial.close, min_scale=max(scale, noise), min_tolerance=_DIFFERENCES)
        close(f"gradient of {name}", gradient, expected, "backward")
        direction = trial.rng.normal(0, gradient.size**-0.5, gradient.shape)
        close(f"gradient of {name} along a random direction", np.sum(gradient * direction), slope(name, direction))


class _RelevanceBalance(Observer):
    """`kept` has, for each stage, the relevance that arrived and did not leave, and whether the stage may keep any."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.kept: dict[tuple[str, bool], float] = {}

    def arriving(self, walk: ops.Walk, stage: Stage, op: ops.Op, signals: ops.Signals) -> None:
        self._add(stage, op, [signal for signal in signals if signal is not None], 1)

    def leaving(self, walk: ops.Walk, stage: Stage, op: ops.Op, signals: ops.Signals) -> ops.Signals:
        self._add(stage, op, [s for s, wanted in zip(signals, walk.wants, strict=True) if wanted and s is not None], -1)
        return signals

    def _add(self, stage: Stage, op: ops.Op, signals: list[Array], sign: int) -> None:
        key = stage.name, type(op) in _MAY_ABSORB
        self.kept[key] = self.kept.get(key, 0) + sign * sum(float(self.trial.get(each).sum()) for each in signals)


def _relevance(conserves: bool, layer: _Layer, trial: Trial) -> None:
    """Under CP-LRP and with no biases, what arrives must reach the inputs, or be kept by one of our own ops."""
    if not layer.has_relevance():
        raise UnsupportedError("it has no epsilon rule")
    module, arriving = layer.module, np.abs(output := layer.forward(trial)) * trial.uniform(*output.shape)
    module.zero_grad()
    usual = layer.reverse(trial, arriving, hw.LRPConfig())
    for name, found in usual.items():
        trial.has(f"relevance of {name}", trial.put(found), layer.inputs[name].shape, "float64")
        trial.finite(f"relevance of {name}", found)
    trial.require(all(p.grad is None for p in module.parameters()), "propagate_relevance must touch no gradient")
    doubled = layer.reverse(trial, 2 * arriving, hw.LRPConfig())
    trial.close("relevance of x from twice as much, halved,", doubled["x"] / 2, usual["x"], "relevance")
    trial.note = f"{sum(map(np.sum, usual.values())) / (arriving.sum() or 1):.1%} of the relevance reaches the input"

    bare = _Layer(copy.deepcopy(module), layer.inputs["x"], layer.options | {"memory": layer.inputs.get("memory")})
    for name, parameter in bare.module.named_parameters():
        if name.endswith("bias"):
            parameter.data = trial.put(np.zeros(tuple(parameter.data.shape)))
    balance, arguments = _RelevanceBalance(trial), bare.arguments(trial)
    tape = ops.Tape(trial.backend, Keep.EVERYTHING, [balance])
    sources = {name: tape.input(arguments.pop(name), source=index) for index, name in enumerate(layer.inputs)}
    arguments |= {name: value for name, value in sources.items() if name != "x"}
    result = tape.run("", bare.module, sources["x"], **arguments)
    weights = np.sign(output := trial.get(result.data)) * trial.uniform(*output.shape)
    limit = hw.LRPConfig(epsilon=1e-14 * (scale_of(output) or 1), attention="cplrp", bias_in_denominator=True)

    def back(kind: Pass, signal: Host) -> list[Host]:
        found = tape.reverse(kind, [(result, trial.put(signal))], list(sources.values()), limit)
        return [trial.get(each) for each in found.signals]

    exact, total, kept = (
        back(Pass.RELEVANCE, output * weights),
        float(np.sum(output * weights)) or 1.0,
        {**balance.kept},
    )
    lost = 1 - (sum(map(np.sum, exact)) + sum(share for (_, may), share in kept.items() if may)) / total
    if abs(lost) > _CONSERVED:
        own = {name: abs(share) / total for (name, may), share in kept.items() if not may}
        stage = max(own, key=own.__getitem__, default="foreign")
        where = f", most of it at {stage}" if stage != "foreign" and own[stage] > _CONSERVED else ""
        fate = "lost" if lost > 0 else "made up"
        gap = f"under CP-LRP with no biases, {abs(lost):.2%} of the relevance is {fate}{where}"
        trial.require(not conserves, f"{gap}; pass conserves=False if the rule means that")
        trial.note += f"; {gap}"
    for name, rule, gradient in zip(layer.inputs, exact, back(Pass.MODIFIED_GRADIENT, weights), strict=True):
        what = f"{name} times its signal in gradient form"
        trial.close(what, layer.inputs[name] * gradient, rule, "relevance", min_tolerance=_CONSERVED)


def _cache(layer: _Layer, trial: Trial) -> None:
    x = layer.inputs["x"]
    if not hasattr(layer.module, "new_cache"):
        raise UnsupportedError("it has no new_cache()")
    try:
        layer.module.new_cache()
    except hw.ConfigError as refusal:
        raise UnsupportedError(str(refusal)) from None
    if x.ndim < 2 or (length := x.shape[1]) < 2:
        raise UnsupportedError("the input needs two tokens or more, on axis 1")
    whole, third = layer.forward(trial), max(length // 3, 1)
    for split in dict.fromkeys([(length,), (length - 1, 1), (1,) * min(length, 32), (third, 1, third)]):
        cache, parts, ends = (
            layer.module.new_cache(),
            [],
            sorted({length, *(min(n, length) for n in accumulate(split))}),
        )
        for start, stop in pairwise([0, *ends]):
            changes = {"x": x[:, start:stop], "cache": cache}
            if (real := layer.options.get("padding_mask")) is not None:
                changes["padding_mask"] = real[:, start:stop]
            if (mask := layer.options.get("mask")) is not None and "memory" not in layer.inputs:
                changes["mask"] = np.broadcast_to(mask, (*mask.shape[:-2], length, length))[..., start:stop, :stop]
            elif mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
                changes["mask"] = mask[..., start:stop, :]
            parts.append(layer.forward(trial, **changes))
        what = f"output in calls that end at tokens {', '.join(map(str, ends))}"
        trial.close(what, np.concatenate(parts, axis=1), whole, min_tolerance=1e-9)


def _batch(layer: _Layer, trial: Trial) -> None:
    """An input with one sample is given a second."""
    every = layer.inputs | layer.options
    if (x := every["x"]).ndim < 2:
        raise UnsupportedError("the input has no batch axis")

    def has_samples(name: str, value: Any) -> bool:
        return isinstance(value, np.ndarray) and value.ndim >= _BY_SAMPLE.get(name, 2) and len(value) == len(x)

    batched = {name: value for name, value in every.items() if has_samples(name, value)}
    if len(x) == 1:
        batched = {name: np.concatenate([value, value]) for name, value in batched.items()}
        batched["x"][1] = trial.rng.permutation(x.ravel()).reshape(x.shape[1:]) * 0.75

    def passes(rows: slice, signal: Host | None = None) -> tuple[Host, dict[str, Host]]:
        output = layer.forward(trial, **{name: value[rows] for name, value in batched.items()})
        signal = trial.normal(*output.shape) if signal is None else signal[rows]
        found = {"output": output, "gradient of x": layer.reverse(trial, signal)["x"]}
        if layer.has_relevance():
            found["relevance of x"] = layer.reverse(trial, output * signal, hw.LRPConfig(epsilon=1e-3))["x"]
        return signal, found

    signal, together = passes(slice(None))
    for row in sorted({0, len(batched["x"]) // 2, len(batched["x"]) - 1}):
        for name, alone in passes(slice(row, row + 1), signal)[1].items():
            what, scale = f"{name} for sample {row} in the batch, against it alone,", scale_of(together[name])
            trial.close(what, together[name][row : row + 1], alone, "relevance", min_scale=scale)
