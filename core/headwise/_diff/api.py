"""`diff` and `save_trace`."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, TypeAlias, cast

import headwise
from headwise._checks import one_of, positive_number, whole_number
from headwise._diff import builtin
from headwise._diff.case import STABLE_CONFIG, Case, given_case
from headwise._diff.compare import Comparison, Runner
from headwise._diff.model_outcome import add_live_outcome, add_recorded_outcome, record_prediction
from headwise._diff.passes import PASSES, Parts, run_passes
from headwise._diff.predicting import prediction_of
from headwise._diff.recording import SUFFIX, Recording, Trace
from headwise._diff.result import Diff
from headwise._diff.side import BY_PRECISION, Side
from headwise._errors import ConfigError, HeadwiseError
from headwise._files import PathLike
from headwise._lrp import LRPConfig
from headwise._modules.module import Module
from headwise._progress import progress
from headwise._record import check_config
from headwise._registry import registry
from headwise.backend import Backend
from headwise.plugins import DiffPeer

SideLike: TypeAlias = str | Backend | tuple[str | Backend, str] | os.PathLike[str]
_MOST_EXPLAINED = 16
_PEER_PASSES = ("forward", "inference")  # both are held against a peer's one forward pass


def diff(
    a: SideLike | object,
    b: SideLike | object,
    subject: object = None,
    x: object = None,
    *,
    options: Mapping[str, Any] | None = None,
    config: LRPConfig | None = None,
    cases: Sequence[str] | None = None,
    passes: Sequence[str] | None = None,
    tolerance: float | None = None,
    explained: int | None = None,
) -> Diff:
    """Compare two sides at every named stage, and find the first at which they part.

    Args:
        a, b: a device with an optional dtype, as "numpy", "torch:cuda:bfloat16" or `(backend, "float64")`; or the
            path of a trace. The dtype is by default the subject's, or float32. For a model, one side may be another
            library that a plugin knows, by its name or as its own model in memory, which is then the default subject.
        subject: a module, a model, or a model's name; by default a built-in set of modules. It is left unchanged.
        x: a module's input, on any device; or a model's text, token ids or image.
        options: keyword arguments of the module's forward pass, such as `padding_mask`.
        config: of the relevance passes; by default `LRPConfig(bias_in_denominator=True)`.
        cases: the names of some of the built-in cases.
        passes: some of "backward", "relevance", "relevance_gradient", "inference" and "decode"; "forward" always runs.
        tolerance: one limit for every pass, in place of those of the narrower dtype.
        explained: the most positions of a text at which relevance is compared, each by a reverse pass; by default 16.
    """
    request = Request(subject, x, options, config, cases, passes, explained)
    return compare_sides(request.side(a), request.side(b), request, tolerance)


def save_trace(
    side: SideLike,
    path: PathLike,
    subject: object = None,
    x: object = None,
    *,
    options: Mapping[str, Any] | None = None,
    config: LRPConfig | None = None,
    cases: Sequence[str] | None = None,
    passes: Sequence[str] | None = None,
    explained: int | None = None,
) -> None:
    """Record every stage on one side, in a .safetensors file that `diff` takes as a side on any machine.

    The other arguments are those of `diff`, which must later be given the same `subject`, `x`, `options` and `config`.
    """
    request = Request(subject, x, options, config, cases, passes, explained)
    for failure in record_trace(request.side(side), path, request).failures:
        warnings.warn(f"the trace is incomplete: {failure}", stacklevel=2)


@dataclass
class Request:
    """What to run. `command` is how the command line spelt a model and its input."""

    subject: object = None
    x: object = None
    options: Mapping[str, Any] | None = None
    config: LRPConfig | None = None
    cases: Sequence[str] | None = None
    passes: Sequence[str] | None = None
    explained: int | None = None
    command: dict[str, str] = field(default_factory=dict)

    def side(self, given: object) -> Side | Trace | DiffPeer:
        if isinstance(given, os.PathLike | str) and (not isinstance(given, str) or given.lower().endswith(SUFFIX)):
            return Trace.load(given)
        dtype = getattr(self.subject, "dtype", None)
        try:
            return Side.of(given, dtype if isinstance(dtype, str) else "float32")
        except HeadwiseError:
            if peer := next(filter(None, (find(given) for find in registry().collect("headwise_diff_peers"))), None):
                return cast(DiffPeer, peer)
            raise

    def chosen_passes(self, fixed: Sequence[Trace | DiffPeer] = ()) -> list[str]:
        held = [(each.path, each.passes) if isinstance(each, Trace) else (each.name, _PEER_PASSES) for each in fixed]
        chosen = _chosen("pass", self.passes, PASSES, held)
        return [name for name in PASSES if name in ("forward", *chosen)]

    def most_explained(self, *sides: Side | Trace | DiffPeer) -> int:
        if self.explained is None:
            return _MOST_EXPLAINED
        if self.subject is None or isinstance(self.subject, Module) or not all(isinstance(s, Side) for s in sides):
            raise ConfigError("explained goes with a model, on sides that are devices")
        return whole_number("explained", self.explained, 0)

    def chosen_cases(self, traces: Sequence[Trace] = ()) -> list[Case]:
        if self.subject is not None:
            if self.cases is not None:
                raise ConfigError("cases picks among the built-in modules, so it does not go with a module or model")
            config = STABLE_CONFIG if self.config is None else check_config(self.config)
            case = given_case(self.subject, self.x, self.options or {}, config)
            _check_subject(traces, case.name)
            return [case]
        if not (self.x is None and self.options is None and self.config is None):
            raise ConfigError("x, options and config need a subject: the built-in modules bring their own")
        _check_subject(traces, "built-in")
        for trace in traces:
            if unknown := [name for name in trace.cases if name not in builtin.CASES]:
                raise ConfigError(f"{trace.path} has the case {unknown[0]!r}, from headwise {trace.headwise}; upgrade")
        held = [(trace.path, trace.cases) for trace in traces]
        return [builtin.CASES[name](name) for name in _chosen("case", self.cases, builtin.CASES, held)]


def record_trace(side: Side | Trace | DiffPeer, path: PathLike, request: Request) -> Trace:
    if isinstance(side, DiffPeer):
        raise ConfigError(f"a trace is recorded on a device, which {side.name} is not")
    if isinstance(side, Trace):
        raise ConfigError(f"a trace is recorded on a device, but {side.path} is a trace already")
    if not os.fspath(path).lower().endswith(SUFFIX):
        raise ConfigError(f"a trace's name must end in {SUFFIX}, which tells it from a device; got {str(path)!r}")
    most = request.most_explained(side)
    passes, cases = request.chosen_passes(), request.chosen_cases()
    recordings = {case.name: Recording(facts=case.facts()) for case in cases}
    with progress("recording", len(cases) * len(passes)) as step:
        for case in cases:
            run_passes(case, side, side.dtype, passes, recordings[case.name], step)
            record_prediction(case, side, recordings[case.name], most, partial(warnings.warn, stacklevel=2))
    subject = "built-in" if request.subject is None else cases[0].name
    place = (side.backend.name, side.dtype)
    trace = Trace(os.fspath(path), *place, headwise.__version__, subject, request.command, passes, recordings)
    trace.save()
    return trace


def compare_sides(
    a: Side | Trace | DiffPeer, b: Side | Trace | DiffPeer, request: Request, tolerance: float | None
) -> Diff:
    limit = None if tolerance is None else positive_number("tolerance", tolerance)
    request.most_explained(a, b)
    passes = request.chosen_passes([side for side in (a, b) if not isinstance(side, Side)])
    # The leader's values are fed to the follower. The narrower side leads, as the other can hold its values exactly.
    leader, follower = sorted((a, b), key=lambda side: (isinstance(side, Side), BY_PRECISION.index(side.dtype)))
    narrower = min(a.dtype, b.dtype, key=BY_PRECISION.index)
    comparison = Comparison(a.label, b.label, narrower, passes, limit, a_leads=leader is a)
    if isinstance(leader, Trace) and isinstance(follower, Trace):
        _compare_traces(leader, follower, request, comparison)
    elif not isinstance(follower, Side):
        raise ConfigError(f"{a.label} and {b.label} cannot be compared: one side must be a device")
    elif isinstance(leader, DiffPeer):
        _follow_peer(leader, follower, request, comparison)
    else:
        _follow(leader, follower, request, comparison)
    return comparison.result()


def _follow(leader: Side | Trace, follower: Side, request: Request, comparison: Comparison) -> None:
    traces, passes = [leader] if isinstance(leader, Trace) else [], comparison.passes
    cases = request.chosen_cases(traces)
    for trace, case in product(traces, cases):
        _check_facts(trace, case.name, case.facts(), "here")
    if BY_PRECISION.index(leader.dtype) > BY_PRECISION.index(follower.dtype):
        comparison.note(f"The trace's values were rounded to {follower.dtype}, which adds to the isolated errors.")
    with progress("comparing", len(cases) * len(passes) * (3 - len(traces))) as step:
        for case in cases:
            recording = leader.cases[case.name] if isinstance(leader, Trace) else Recording()
            if isinstance(leader, Side):
                run_passes(case, leader, leader.dtype, passes, recording, step)
                record_prediction(case, leader, recording, request.most_explained(), comparison.note)
            alone, fed = (_runner(case, follower, side.dtype, passes, step) for side in (follower, leader))
            comparison.add_live(case.name, recording, alone, fed)
            add_live_outcome(case, recording, follower, comparison)


def _follow_peer(peer: DiffPeer, follower: Side, request: Request, comparison: Comparison) -> None:
    request = replace(request, subject=peer.subject if request.subject is None else request.subject)
    case = None if request.subject is None else request.chosen_cases()[0]
    if case is None or case.model is None:
        raise ConfigError(f"{peer.name} can be a side only for a model that gives logits, with its text or image")
    if case.options:
        raise ConfigError(f"{peer.name} cannot be given options")
    (stages, logits), passes = peer.run(case.model), comparison.passes
    outputs: dict[tuple[str, str], Parts] = {
        (name, stage): {"output": output} for name in passes for stage, output in stages.items()
    }
    recording = Recording(stages=outputs, prediction=prediction_of(case.model, logits), partial=True)
    comparison.note(f"{peer.name} runs forward only, so gradients, relevance and decoding were not compared.")
    if BY_PRECISION.index(peer.dtype) > BY_PRECISION.index(follower.dtype):
        comparison.note(f"Its values were rounded to {follower.dtype}, which adds to the isolated errors.")
    with progress("comparing", 2 * len(passes)) as step:
        alone, fed = (_runner(case, follower, side.dtype, passes, step) for side in (follower, peer))
        comparison.add_live(case.name, recording, alone, fed)
        add_live_outcome(case, recording, follower, comparison)


def _compare_traces(narrow: Trace, wide: Trace, request: Request, comparison: Comparison) -> None:
    """Neither trace can be given the other's inputs, so the reference device is given those of each in turn."""
    traces, passes = [narrow, wide], comparison.passes
    _check_subject([narrow], wide.subject, wide.path)
    names = _chosen("case", request.cases, narrow.cases, [(trace.path, trace.cases) for trace in traces])
    for name in names:
        _check_facts(narrow, name, wide.cases[name].facts, f"in {wide.path}")
    try:
        cases = {case.name: case for case in request.chosen_cases(traces)}
    except HeadwiseError as error:
        cases = {}
        comparison.note(f"Only propagated errors are judged, which rounding alone can push past a tolerance: {error}.")
    for case in cases.values():
        _check_facts(narrow, case.name, case.facts(), "here")
    judge = Side.of("reference", "float64" if wide.dtype == "float64" else "float32")
    with progress("comparing", 2 * len(cases) * len(passes)) as step:
        for name in names:
            replays = [_runner(cases[name], judge, trace.dtype, passes, step) for trace in traces if cases]
            comparison.add_recorded(name, narrow.cases[name], wide.cases[name], replays)
            if narrow.subject == "model":
                add_recorded_outcome(cases.get(name), narrow.cases[name], wide.cases[name], comparison)


def _runner(case: Case, side: Side, precision: str, passes: Sequence[str], step: Callable[[], None]) -> Runner:
    return partial(run_passes, case, side, precision, passes, step=step)


def _chosen(
    kind: str, asked: Sequence[str] | None, known: Collection[str], held: Sequence[tuple[str, Collection[str]]]
) -> list[str]:
    """What was asked for, which each trace must hold; or else all that the traces have in common."""
    if asked is None:
        names = [name for name in known if all(name in names for _, names in held)]
        if not names:
            raise ConfigError(f"the traces do not belong together: they have no {kind} in common")
        return names
    names = [one_of(f"a {kind}", name, known) for name in dict.fromkeys([asked] if isinstance(asked, str) else asked)]
    if not names:
        raise ConfigError(f"at least one {kind} must be chosen, out of {', '.join(known)}")
    for path, present in held:
        if missing := [name for name in names if name not in present]:
            raise ConfigError(f"{path} does not have the {kind} {missing[0]!r}; it has {', '.join(present)}")
    return names


def _check_subject(traces: Sequence[Trace], subject: str, other: str = "this diff") -> None:
    def words(kind: str) -> str:
        return "the built-in modules" if kind == "built-in" else f"a {kind}"

    for trace in traces:
        if trace.subject != subject:
            if subject == "built-in" and other == "this diff":
                raise ConfigError(
                    f"{trace.path} is of a {trace.subject}, which must be passed to hw.diff with its input"
                )
            raise ConfigError(
                f"the sides do not belong together: {trace.path} is of {words(trace.subject)}, "
                f"and {other} of {words(subject)}"
            )


def _check_facts(trace: Trace, case: str, facts: Mapping[str, Any], where: str) -> None:
    """A fact that only one side states is let pass: it is an option that a later release has added."""
    for name, recorded in trace.cases[case].facts.items():
        if facts.get(name, recorded) != recorded:
            source = "".join(f" --{key} {value[:200]!r}" for key, value in trace.command.items())
            raise ConfigError(
                f"the sides do not belong together: they differ in {name}, which is {recorded!r} in {trace.path} "
                f"and {facts[name]!r} {where}" + (f"; the trace was recorded with{source}" if source else "")
            )
