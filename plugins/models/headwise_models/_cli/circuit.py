"""`headwise circuit`."""

from typing import Any

import click

from headwise import ConfigError
from headwise.services import print_json, print_table, printable
from headwise_models._circuits.graph import KINDS
from headwise_models._circuits.structure import unfit
from headwise_models._circuits.study import METHODS
from headwise_models._cli.options import check_outputs, load_model, model_options, refuse
from headwise_models._datasets.task_file import TASK_FORMATS, read_task
from headwise_models._models.language import LanguageModel
from headwise_models._report.diagram import caption, lead
from headwise_models._results.circuit import Circuit

_SEARCH = ("of", "method", "steps", "top")


@click.command("circuit", context_settings={"show_default": True})
@model_options
@click.argument("path", metavar="TASK_FILE")
@click.option("--of", type=click.Choice(KINDS), default="nodes", help="What to score. Nodes are heads and MLPs.")
@click.option(
    "--method", type=click.Choice(METHODS), default="relp", help="patch is exact, and the others estimate it."
)
@click.option("--steps", type=click.IntRange(1), default=5, help="The runs that --method integrated averages.")
@click.option("--top", type=click.IntRange(1), default=30, help="How many parts to list and to draw.")
@click.option(
    "--size",
    "sizes",
    type=click.IntRange(1),
    multiple=True,
    help="A count of parts to test. Repeatable.  [default: several]",
)
@click.option("--column", metavar="NAME", default="clean", help="Where the clean prompts are.")
@click.option("--corrupt-column", metavar="NAME", default="corrupt", help="Where the corrupt prompts are.")
@click.option("--target-column", metavar="NAME", default="target", help="Where the targets are.")
@click.option("--contrast-column", metavar="NAME", help="Where the contrasts are.  [default: contrast, if it is there]")
@click.option("--input-format", type=click.Choice(TASK_FORMATS), help="That of TASK_FILE.  [default: by the extension]")
@click.option("--encoding", metavar="NAME", default="utf-8", help="That of TASK_FILE.")
@click.option("--ids", is_flag=True, help="The cells of TASK_FILE are token ids.")
@click.option("--output", metavar="FILE", help="Save every score here, as the JSON that --json prints.")
@click.option("--html", metavar="FILE", help="Write a page that works offline.")
@click.option("--png", metavar="FILE", help="Draw the circuit and its faithfulness here.")
def circuit_command(model: str, path: str, device: str | None, dtype: str, as_json: bool, **options: Any) -> None:
    """Find the parts of MODEL that do a task, and test how much of it they carry.

    TASK_FILE is CSV, TSV or JSON. Each row has a clean prompt, a corrupt one of as many tokens, a target token and
    perhaps a contrast.
    """
    search: dict[str, Any] = {name: options.pop(name) for name in _SEARCH} | {"sizes": options.pop("sizes") or None}
    outputs = {f"--{name}": options.pop(name) for name in ("output", "html", "png")}
    if search["method"] != "integrated":
        refuse("needs --method integrated", "steps")
    if search["of"] == "neurons":
        refuse("is for edges or nodes: a set of neurons has no faithfulness", "sizes")
    if search["method"] == "patch" and search["of"] != "nodes":
        raise ConfigError(f"--method patch runs the model for each part, which is too slow for --of {search['of']}")
    check_outputs(outputs, {"TASK_FILE": path})
    task = read_task(path, **options)
    if not isinstance(loaded := load_model(model, device=device, dtype=dtype), LanguageModel):
        raise unfit(f"this is a model of the kind {loaded.pipeline.task!r}")
    circuit = loaded.circuit(task, **search)
    if as_json:
        print_json(circuit.to_dict())
    else:
        _print(circuit)
    for save, target in zip((circuit.save, circuit.save_html, circuit.save_png), outputs.values(), strict=True):
        if target is not None:
            save(target)


def _print(circuit: Circuit) -> None:
    of = circuit.scores.of
    click.echo(f"{lead(circuit)}\n{printable(caption(circuit))}\n")
    print_table((of.removesuffix("s"), "score"), ((name, f"{score:+.4f}") for name, score in circuit.parts))
    if circuit.faithfulness:
        click.echo()
        print_table((of, "faithfulness"), ((str(n), f"{share:.3f}") for n, share in circuit.faithfulness.items()))
