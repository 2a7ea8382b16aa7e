"""What holds whatever the numbers are: shapes and dtypes, any strides, untouched inputs, repeatable results."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

import headwise as hw
from headwise.backend import Array
from headwise_conformance._case import ALL, case
from headwise_conformance._checks.signals import SEEDED, noise_like, seeded, wide
from headwise_conformance._subjects import Arrays, Hosts, Run, Subject, on_host
from headwise_conformance._trial import Host, Side, Trial

Place = Callable[[Side, Host, str], Array]

_CPLRP = hw.LRPConfig(attention="cplrp")


def contract(subject: Subject, dtypes: Sequence[str] = ALL) -> None:
    """All four checks of this module."""
    for check in (shapes, strided, unmodified, deterministic):
        check(subject, dtypes)


def _reverse_passes(run: Run, grads: Arrays, relevance: Arrays) -> dict[str, Callable[[], Arrays]]:
    passes: dict[str, Callable[[], Arrays]] = {"gradient of": partial(run.backward, grads)}
    for label, config in (("relevance of", SEEDED), ("CP-LRP relevance of", _CPLRP)):
        if run.relevance:
            passes[label] = partial(run.relevance, relevance, config)
        if run.modified_gradient:
            passes[f"gradient form of {label}"] = partial(run.modified_gradient, relevance, config)
    return passes


def shapes(subject: Subject, dtypes: Sequence[str] = ALL) -> None:
    """Outputs and gradients have the subject's dtype, and relevance has float32 or better."""

    @case(f"shapes/{subject.name}", dtypes, subject.size)
    def _(trial: Trial) -> None:
        hosts = subject.draw(trial)
        run = subject.run(trial, hosts)
        for name, expected in subject.run(trial.reference, hosts).outputs.items():
            trial.has(name, run.outputs[name], expected.shape, subject.dtype(trial, name))
        noise = noise_like(trial, run)
        for label, reverse in _reverse_passes(run, subject.put(trial, noise), wide(trial, noise)).items():
            for name, signal in reverse().items():
                dtype = subject.dtype(trial, name) if label == "gradient of" else trial.wide
                trial.has(f"{label} {name}", signal, hosts[name].shape, dtype)


def _stepped(side: Side, host: Host, dtype: str) -> Array:
    """Every second element of the last axis, with NaN between."""
    spaced = np.stack([host, np.full_like(host, np.nan)], axis=-1).reshape(*host.shape[:-1], -1)
    return side.put(spaced, dtype)[..., ::2]


def _transposed(side: Side, host: Host, dtype: str) -> Array:
    return side.backend.xp.permute_dims(side.put(host.T, dtype), tuple(reversed(range(host.ndim))))


def _batch_last(side: Side, host: Host, dtype: str) -> Array:
    """The first axis is innermost in memory. A product may keep that order, and then a reshape of it is a copy."""
    return side.backend.xp.permute_dims(
        side.put(np.moveaxis(host, 0, -1), dtype), (host.ndim - 1, *range(host.ndim - 1))
    )


def _inset(side: Side, host: Host, dtype: str) -> Array:
    """The middle of a larger array of NaN, as a cache's live entries are. It starts at an unaligned address."""
    return side.put(np.pad(host, 1, constant_values=np.nan), dtype)[(slice(1, -1),) * host.ndim]


def _shifted(side: Side, host: Host, dtype: str) -> Array:
    """Packed, but one element past an aligned address. A test of contiguity lets it through."""
    flat = side.put(np.concatenate([[np.nan], host.ravel()]), dtype)
    return side.backend.xp.reshape(flat[1:], host.shape)


def _pitched(side: Side, host: Host, dtype: str) -> Array:
    """The first columns of a wider array of NaN. It starts at an aligned address, but its later rows do not."""
    widths = [(0, 0)] * (host.ndim - 1) + [(0, 1 + host.shape[-1] % 2)]
    return side.put(np.pad(host, widths, constant_values=np.nan), dtype)[..., : host.shape[-1]]


def _repeated(host: Host) -> Host:
    """Samples of activations become copies of the first. Parameters, which have fewer axes, stay as they are."""
    return np.broadcast_to(host[:1], host.shape) if host.ndim > 2 else host


def _broadcast(side: Side, host: Host, dtype: str) -> Array:
    """A stride of 0 along the batch, for what `_repeated` gave."""
    return side.backend.xp.broadcast_to(side.put(host[:1] if host.ndim > 2 else host, dtype), host.shape)


_LAYOUTS: dict[str, Place] = {
    "stepped": _stepped,
    "transposed": _transposed,
    "batch_last": _batch_last,
    "inset": _inset,
    "broadcast": _broadcast,
}
UNALIGNED: dict[str, Place] = {"inset": _inset, "shifted": _shifted, "pitched": _pitched}


def strided(subject: Subject, dtypes: Sequence[str] = ALL, layouts: Mapping[str, Place] = _LAYOUTS) -> None:
    """Views of inputs, parameters and signals give what packed copies give."""

    def check(place: Place, trial: Trial) -> None:
        def prepared(hosts: Hosts) -> Hosts:
            return {name: _repeated(host) if place is _broadcast else host for name, host in hosts.items()}

        def views(hosts: Hosts, dtype: str | None = None) -> Arrays:
            return {name: place(trial, host, dtype or subject.dtype(trial, name)) for name, host in hosts.items()}

        hosts = prepared(subject.draw(trial))
        packed, viewed = subject.run(trial, hosts), subject.start(trial, views(hosts))
        trial.all_close("", viewed.outputs, on_host(trial, packed.outputs), "forward")
        noise = prepared(noise_like(trial, packed))
        expected = on_host(trial, packed.backward(subject.put(trial, noise)))
        trial.all_close("gradient of", viewed.backward(views(noise)), expected, "backward")
        if packed.relevance and viewed.relevance:
            expected = on_host(trial, packed.relevance(seeded(trial, packed, noise), SEEDED))
            arriving = on_host(trial, seeded(trial, viewed, noise))
            signals = wide(trial, arriving) if place is _broadcast else views(arriving, trial.wide)
            trial.all_close("relevance of", viewed.relevance(signals, SEEDED), expected, "relevance")

    for layout, place in layouts.items():
        case(f"strides/{subject.name}/{layout}", dtypes, subject.size)(partial(check, place))


def unmodified(subject: Subject, dtypes: Sequence[str] = ALL) -> None:
    """No pass writes to an input, a parameter, a signal or an earlier result."""

    @case(f"unmodified/{subject.name}", dtypes, subject.size)
    def _(trial: Trial) -> None:
        watched: list[tuple[str, Array, Host]] = []

        def watch(label: str, arrays: Arrays) -> Arrays:
            watched.extend((f"{label} {name}", array, trial.get(array)) for name, array in arrays.items())
            return arrays

        def verify(after: str) -> None:
            for what, array, before in watched:
                trial.equal(f"after {after}, {what}", array, before)

        hosts = subject.draw(trial)
        run = subject.start(trial, watch("the input", subject.put(trial, hosts)))
        verify("the forward pass")
        watch("the returned", run.outputs)
        noise = noise_like(trial, run)
        grads = watch("the gradient given for", subject.put(trial, noise))
        relevance = watch("the relevance given for", seeded(trial, run, noise))
        for label, reverse in _reverse_passes(run, grads, relevance).items():
            watch(f"the returned {label}", reverse())
            verify(f"the {label} the inputs")
        other = subject.run(trial, subject.draw(trial))
        other.backward(subject.put(trial, noise_like(trial, other)))
        verify("another call")


def deterministic(subject: Subject, dtypes: Sequence[str] = ALL) -> None:
    """A forward pass repeats to the last bit. Reverse passes repeat in any order, and after other calls.

    Those are held to their tolerances, since a GPU may add up a gradient's parts in any order.
    """

    @case(f"determinism/{subject.name}", dtypes, subject.size)
    def _(trial: Trial) -> None:
        hosts = subject.draw(trial)
        run = subject.run(trial, hosts)
        outputs, noise = on_host(trial, run.outputs), noise_like(trial, run)
        passes = _reverse_passes(run, subject.put(trial, noise), seeded(trial, run, noise))
        first = {label: on_host(trial, reverse()) for label, reverse in passes.items()}
        for name, output in subject.run(trial, hosts).outputs.items():
            trial.equal(f"the repeated {name}", output, outputs[name])
        subject.run(trial, subject.draw(trial))
        for label, reverse in reversed(passes.items()):
            pass_name = "backward" if label.startswith("gradient") else "relevance"
            trial.all_close(f"the repeated {label}", reverse(), first[label], pass_name)
