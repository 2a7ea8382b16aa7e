"""Scores by token as a heat map, with tokens down and layers or nodes across, as causal tracing is drawn."""

from itertools import groupby

import numpy as np

from headwise._internal.checks import whole_number
from headwise._internal.services import printable
from headwise_models._report.circuit_sentences import meaning, notation
from headwise_models._report.view import largest
from headwise_models._report.wording import isolated, listed, quoted
from headwise_models._results.circuit import Scores, step_of

MOST_NODES = 30
_MOST_RUNS = 4


class TokenGrid:
    """Every layer, or the `top` strongest nodes, in the order of a run; at the `most_tokens` strongest tokens.

    Attributes:
        names, columns: each column's part, and its heading: a layer's number, or a node's name.
        positions, labels: each row's token, and its text, with the corrupt one where that differs.
        values: (rows, columns).
        note: how to read the columns, and what is left out.
    """

    def __init__(self, scores: Scores, most_tokens: int, top: int = MOST_NODES) -> None:
        self.scores, are_layers, strongest = scores, scores.of == "layers", scores.top(whole_number("top", top))
        kept = {name for name, _ in strongest}
        self.names = list(scores) if are_layers else sorted((name for name in scores if name in kept), key=step_of)
        self.columns = [int(name.split(".")[1]) if are_layers else name for name in self.names]
        values = np.array([scores[name] for name in self.names]).T
        self.positions = np.sort(np.argsort(np.abs(values).max(axis=1), kind="stable")[-most_tokens:]).tolist()
        self.values, self.top = values[self.positions], largest(values)
        self.labels = [self._label(position) for position in self.positions]
        notes = [
            f"Tokens down, {scores.of} across. Where the corrupt prompt has another token, it follows an arrow.",
            f"The tokens are the first pair's; a cell is the mean of {scores.prompts:,}." * (scores.prompts > 1),
            notation([name for name, _ in strongest]),
            f"These are the strongest {len(kept)} of {len(scores):,} nodes." * (len(self.names) < len(scores)),
            f"Only the strongest {most_tokens} of {len(values):,} tokens are shown." * (most_tokens < len(values)),
        ]
        self.note = " ".join(filter(None, notes))

    @property
    def lead(self) -> str:
        row, column = divmod(int(np.abs(self.values).argmax()), len(self.names))
        if not (value := self.values[row, column]):
            return "No patch changes the metric."
        if self.scores.of == "layers" and (path := self._path()):
            return f"Patching changes the metric most at {listed(path)}."
        where = f"{meaning(self.names[column])} is patched at {self._token(row)}"
        return f"The metric {'falls' if value > 0 else 'rises'} most, by {abs(value):.3g}, when {where}."

    def cell(self, row: int, column: int) -> str:
        return f"{self.names[column]} at {self._token(row)}"

    def _path(self) -> list[str]:
        """The strongest token of each run of layers, if the runs are few. The strongest cell would say nothing: at
        the last token, the last layer always has the whole effect."""
        path, sizes = [], np.abs(self.values)
        strongest = sizes.argmax(axis=0).tolist()
        for row, run in groupby(np.flatnonzero(sizes.any(axis=0)).tolist(), strongest.__getitem__):
            first, *others = (self.columns[column] for column in run)
            path.append(f"{self._token(row)} in " + (f"layers {first} to {others[-1]}" if others else f"layer {first}"))
        return path if len(path) <= _MOST_RUNS else []

    def _token(self, row: int) -> str:
        return f"{quoted(self.scores.tokens[self.positions[row]])} (token {self.positions[row]})"

    def _label(self, position: int) -> str:
        both = dict.fromkeys([self.scores.tokens[position], *self.scores.corrupt_tokens[position : position + 1]])
        texts = (printable(text.strip(" ")) for text in both)
        return f"{position} " + " → ".join(isolated(text[:11] + "…" if len(text) > 12 else text) for text in texts)
