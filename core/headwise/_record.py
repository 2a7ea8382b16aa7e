"""One call of a module or function, and its two reverse passes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from headwise._checks import has_shape, native_array
from headwise._errors import ConfigError, StateError
from headwise._lrp import DEFAULT_CONFIG, LRPConfig
from headwise._op import Pass
from headwise._parameter import Parameter
from headwise._tape import Reversed, Tape
from headwise._value import Value
from headwise.backend import Array, Backend


@dataclass
class Record:
    """`check_rule` raises for a config whose rule the module or function lacks."""

    tape: Tape
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    check_rule: Callable[[LRPConfig], None]

    def release(self) -> None:
        """Let go of the activations, whoever else holds this record. It has no reverse pass afterwards."""
        self.tape, self.inputs, self.outputs = Tape(self.tape.backend), (), ()

    def reverse(self, kind: Pass, signals: Sequence[Array | None], config: LRPConfig = DEFAULT_CONFIG) -> Reversed:
        """Check one signal for each output, and walk back. Among several, None stands for zeros."""
        backend, seeds = self.tape.backend, []
        if not self.outputs:
            raise StateError("this call has been through its last reverse pass; run it again")
        if kind is not Pass.GRADIENT:
            self.check_rule(check_config(config))
        self.tape._check_reversible()
        name = "grad_output" if kind is Pass.GRADIENT else "relevance_out"
        for output, signal in zip(self.outputs, signals, strict=True):
            if signal is None and len(signals) > 1:
                continue
            dtype = backend.dtype_name(output.data)
            wider = ("float32",) if kind is not Pass.GRADIENT and dtype != "float64" else ()
            signal = native_array(name, signal, backend, dtype, *wider)
            has_shape(name, signal.shape, *output.shape)
            seeds.append((output, signal if kind is Pass.GRADIENT else backend.widen(signal)))
        result = self.tape.reverse(kind, seeds, self.inputs, config)
        if any(not backend.owns(p.data) or p.data.dtype != d.dtype for p, d in result.gradients.items()):
            raise StateError("a parameter has changed its device or dtype since this forward pass; run it again")
        # An identity rule hands back the caller's own array.
        fresh = [backend.copy(s) if any(s is seed for _, seed in seeds) else s for s in result.signals]
        return Reversed(fresh, result.gradients)


def accumulate(backend: Backend, gradients: Mapping[Parameter, Array]) -> None:
    for parameter, gradient in gradients.items():
        parameter.grad = backend.copy(gradient) if parameter.grad is None else parameter.grad + gradient


def check_config(config: object) -> LRPConfig:
    if not isinstance(config, LRPConfig):
        raise ConfigError(f"config must be an LRPConfig, got {config!r}")
    return config
