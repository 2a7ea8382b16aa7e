"""`python -m benchmarks.circuit_methods`: how near each estimate comes to exact patching, in GPT-2."""

import click
import numpy as np

from benchmarks.indirect_objects import CORRUPTIONS, rows
from headwise._internal.services import print_table
from headwise_models import LanguageModel, Scores, Task, load

_SIZES = (100, 300, 1000, 3000)
# The 26 heads of Wang et al. (2022), as layer.head.
_NAMED = {
    "name mover": "9.6 9.9 10.0",
    "backup name mover": "9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
    "negative name mover": "10.7 11.10",
    "S-inhibition": "7.3 7.9 8.6 8.10",
    "induction": "5.5 5.8 5.9 6.9",
    "duplicate token": "0.1 0.10 3.0",
    "previous token": "2.2 4.11",
}
_HEADS = {"a" + head.replace(".", ".h") for heads in _NAMED.values() for head in heads.split()}


def _correlation(scores: Scores, exact: Scores, kind: str) -> str:
    names = [name for name in exact if name.startswith(kind)]
    return f"{np.corrcoef([scores[name] for name in names], [exact[name] for name in names])[0, 1]:.2f}"


def _found(scores: Scores) -> str:
    strongest = [name for name, _ in scores.top(len(scores)) if name.startswith("a")][: len(_HEADS)]
    return str(len(_HEADS.intersection(strongest)))


@click.command(help=__doc__)
@click.option("--prompts", default=100)
def main(prompts: int) -> None:
    model = load("openai-community/gpt2", expect=LanguageModel)
    for corruption, meaning in CORRUPTIONS.items():
        task = Task(*rows(prompts, corruption=corruption))
        exact = model.attribute(task, method="patch")
        table = [("patch", "", "", _found(exact), *[""] * len(_SIZES))]
        for method in ("relp", "gradient", "integrated"):
            nodes = model.attribute(task, method=method)
            curve = model.circuit(task, of="edges", method=method, top=_SIZES[0], sizes=_SIZES).faithfulness
            correlations = (_correlation(nodes, exact, kind) for kind in "am")
            table.append((method, *correlations, _found(nodes), *(f"{curve[size]:.2f}" for size in _SIZES)))
        click.echo(
            f"\nCorrupt: {meaning}. The metric is {exact.m_clean:+.2f} clean and {exact.m_corrupt:+.2f} corrupt."
        )
        print_table(("method", "r, heads", "r, MLPs", "named heads", *(f"{size} edges" for size in _SIZES)), table)


if __name__ == "__main__":
    main()
