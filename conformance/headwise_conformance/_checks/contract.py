"""What holds whatever the numbers are: shapes and dtypes, any strides, untouched inputs, repeatable results."""

from collections.abc import Callable, Sequence
from functools import partial

import headwise as hw
from headwise.backend import Array
from headwise_conformance._case import ALL, case
from headwise_conformance._checks.signals import SEEDED, noise_like, seeded, wide
from headwise_conformance._layouts import UNUSUAL, laid_out, repeated
from headwise_conformance._subjects import Arrays, Hosts, Run, Subject, on_host
from headwise_conformance._trial import Host, Trial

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

    @case(f"shapes/{subject.name}", dtypes, subject.size, subject.table)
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


def strided(subject: Subject, dtypes: Sequence[str] = ALL, layouts: Sequence[str] = UNUSUAL) -> None:
    """Views of inputs, parameters and signals give what packed copies give."""

    def check(layout: str, trial: Trial) -> None:
        def prepared(hosts: Hosts) -> Hosts:
            return {name: repeated(host) if layout == "broadcast" else host for name, host in hosts.items()}

        def views(hosts: Hosts, dtype: str | None = None) -> Arrays:
            return {name: laid_out(trial, x, dtype or subject.dtype(trial, name), layout) for name, x in hosts.items()}

        hosts = prepared(subject.draw(trial))
        packed, viewed = subject.run(trial, hosts), subject.start(trial, views(hosts))
        trial.all_close("", viewed.outputs, on_host(trial, packed.outputs), "forward")
        noise = prepared(noise_like(trial, packed))
        expected = on_host(trial, packed.backward(subject.put(trial, noise)))
        trial.all_close("gradient of", viewed.backward(views(noise)), expected, "backward")
        if packed.relevance and viewed.relevance:
            expected = on_host(trial, packed.relevance(seeded(trial, packed, noise), SEEDED))
            arriving = on_host(trial, seeded(trial, viewed, noise))
            signals = wide(trial, arriving) if layout == "broadcast" else views(arriving, trial.wide)
            trial.all_close("relevance of", viewed.relevance(signals, SEEDED), expected, "relevance")

    for layout in layouts:
        case(f"strides/{subject.name}/{layout}", dtypes, subject.size, subject.table)(partial(check, layout))


def unmodified(subject: Subject, dtypes: Sequence[str] = ALL) -> None:
    """No pass writes to an input, a parameter, a signal or an earlier result."""

    @case(f"unmodified/{subject.name}", dtypes, subject.size, subject.table)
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

    @case(f"determinism/{subject.name}", dtypes, subject.size, subject.table)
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
