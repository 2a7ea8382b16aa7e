"""One forward pass of a network, from which any number of scores can be explained."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from headwise import LRPConfig
from headwise.backend import Array
from headwise.ops import Tape
from headwise.passes import Keep, Pass
from headwise.services import progress
from headwise_models._explaining.editor import Editor, Taken
from headwise_models._explaining.findings import Findings
from headwise_models._explaining.method import Method, RuleChoice
from headwise_models._explaining.scores import Ask, Readout, Score, finite_on_host
from headwise_models._explaining.taps import AttentionMaps, Taps, Trace, by_token
from headwise_models._networks.network import Feed, Network, enter


class Run:
    """`step` is called once for each block, in each direction. `true_gradient` allows `Pass.GRADIENT` too.

    Relevance is input x modified gradient, or, if the method is exact, the rules themselves with their denominators.

    Attributes:
        output: the network's, as (N, positions, width).
        maps: if the method asks for them, the weights of each layer.
    """

    def __init__(
        self,
        network: Network,
        feed: Feed,
        method: Method,
        step: Callable[[], None] = lambda: None,
        *,
        true_gradient: bool = False,
    ) -> None:
        self._method, self._taps = method, Taps(feed.arrays[0].shape[0], step)
        choice = RuleChoice(method.rules or {})
        maps = AttentionMaps(len(network.layers), [x.shape[1] for x in feed.arrays])
        wanted = [observer for observer, asked in ((choice, method.rules), (maps, method.attention_maps)) if asked]
        keep = Keep.EVERYTHING if true_gradient or method.exact is not None else Keep.MODIFIED_GRADIENT
        editors = [method.edit] if isinstance(method.edit, Editor) else []
        self._taken = editors[0].taken if editors else []
        observers = [*method.observers, *wanted, self._taps, *editors]  # the taps see a stage as it was before its edit
        self._tape = Tape(
            network.backend, keep, observers, recompute=range(len(network.layers) * method.recompute), step=step
        )
        self._inputs, self._output = enter(self._tape, network, feed)
        choice.check_all_used()
        rows, *_, width = self._output.shape
        self.output: Array = network.backend.xp.reshape(self._output.data, (rows, -1, width))
        self.maps = maps.by_layer() if method.attention_maps else None

    def trace(self, scores: Sequence[Score], config: LRPConfig | None = None, kind: Pass | None = None) -> Trace:
        """One reverse pass, for the sum of `scores`. By default, the method says which."""
        kind = kind or (Pass.MODIFIED_GRADIENT if self._method.exact is None else Pass.RELEVANCE)
        backend, direction = self._tape.backend, np.zeros(self.output.shape)
        for score in scores:
            is_curved = kind is Pass.GRADIENT and score.slope is not None
            direction[score.ask.row, score.ask.position] += score.slope if is_curved else score.direction
        output = self._output.data if kind is Pass.GRADIENT else backend.widen(self._output.data)
        seed = backend.from_numpy(direction.reshape(self._output.shape), backend.dtype_name(output))
        seeds = [(self._output, seed * output if kind is Pass.RELEVANCE else seed)]
        signals = self._tape.reverse(kind, seeds, self._inputs, config or self._method.config).signals
        pairs = zip(signals, self._inputs, strict=True)
        trace = self._taps.collect(backend, [by_token(backend, kind, backend.widen(s), x.data) for s, x in pairs])
        taken = [Taken(finite_on_host(backend, "relevances", values), early) for values, early in self._taken]
        self._taken.clear()
        return replace(trace, edits=taken)


def explain(
    network: Network, readout: Readout, feed: Feed, method: Method, spans: Sequence[Sequence[Ask]]
) -> list[Findings]:
    """The pipeline: one forward pass, and then for each span one reverse pass, which explains all that it asks."""
    with progress("explaining", (1 + len(spans)) * len(network.layers), unit="passes through a layer") as step:
        run = Run(network, feed, method, step)
        scores = iter(readout.scores(run.output, [ask for span in spans for ask in span], method.score))
        grouped = [[next(scores) for _ in span] for span in spans]
        return [Findings(each, run.trace(each), run.maps, method.config.attention) for each in grouped]
