"""`headwise circuit`."""

from typing import Any

import click

from headwise import ConfigError
from headwise._internal.services import print_json, print_table
from headwise_models._circuits.graph import KINDS
from headwise_models._circuits.structure import unfit
from headwise_models._circuits.study import METHODS
from headwise_models._cli.options import check_outputs, load_model, model_options, refuse
from headwise_models._cli.terminal import print_token_grid
from headwise_models._datasets.task_file import TASK_FORMATS, read_task
from headwise_models._models.language import LanguageModel
from headwise_models._report import circuit_sentences as words
from headwise_models._report.token_grid import TokenGrid
from headwise_models._report.wording import unfenced
from headwise_models._results.circuit import Circuit, Scores

_MOST_TOKENS = 60


@click.command("circuit", context_settings={"show_default": True})
@model_options
@click.argument("path", metavar="TASK_FILE")
@click.option("--of", type=click.Choice(KINDS), default="nodes", help="What to score. Nodes are heads and MLPs.")
@click.option("--by-token", is_flag=True, help="Patch at each position alone, for a heat map. --of layers implies it.")
@click.option(
    "--method",
    type=click.Choice(METHODS),
    help="patch is exact, and the others estimate it.  [default: relp, and for layers patch]",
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
@click.option("--png", metavar="FILE", help="Draw the circuit and its faithfulness, or the heat map, here.")
def circuit_command(model: str, path: str, device: str | None, dtype: str, as_json: bool, **options: Any) -> None:
    """Find the parts of MODEL that do a task, and test how much of it they carry.

    TASK_FILE is CSV, TSV or JSON. Each row has a clean prompt, a corrupt one of as many tokens, a target token and
    perhaps a contrast.
    """
    of, method, steps, top, sizes = (options.pop(name) for name in ("of", "method", "steps", "top", "sizes"))
    by_token = options.pop("by_token") or of == "layers"
    outputs = {f"--{name}": options.pop(name) for name in ("output", "html", "png")}
    if method != "integrated":
        refuse("needs --method integrated", "steps")
    if of == "layers":
        refuse("does not go with --of layers, which shows every layer", "top")
    if by_token or of == "neurons":
        refuse("is for a circuit of edges or nodes; neurons and scores by token have no faithfulness", "sizes")
    if of in ("edges", "neurons"):
        refuse(f"is for --of nodes or layers, not {of}", "by_token")
        if method == "patch":
            raise ConfigError(f"--method patch runs the model for each part, which is too slow for --of {of}")
    check_outputs(outputs, {"TASK_FILE": path})
    task = read_task(path, **options)
    if not isinstance(loaded := load_model(model, device=device, dtype=dtype), LanguageModel):
        raise unfit(f"this is a model of the kind {loaded.pipeline.task!r}")
    result: Circuit | Scores
    if by_token:
        result = loaded.attribute(task, of=of, method=method, steps=steps, by_token=True)
    else:
        result = loaded.circuit(task, of=of, method=method or "relp", steps=steps, top=top, sizes=sizes or None)
    if outputs["--output"] is not None:  # files come first, since `| head` ends the command as it prints
        result.save(outputs["--output"])
    for save, target in ((result.save_html, outputs["--html"]), (result.save_png, outputs["--png"])):
        if target is not None:
            save(target, **({"top": top} if by_token else {}))
    if as_json:
        print_json(result.to_dict())
    elif isinstance(result, Circuit):
        _print(result)
    else:
        grid = TokenGrid(result, _MOST_TOKENS, top)
        _print_heading(result, grid.lead, grid.note)
        print_token_grid(grid)


def _print_heading(scores: Scores, lead: str, note: str) -> None:
    lines = [lead, *words.task_lines(scores), words.caption(scores), words.effect(scores), note]
    click.echo(unfenced("\n".join(filter(None, lines))))


def _print(circuit: Circuit) -> None:
    of = circuit.scores.of
    _print_heading(circuit.scores, words.lead(circuit), words.notation([name for name, _ in circuit.parts]))
    click.echo()
    print_table((of.removesuffix("s"), "score"), ((name, f"{score:+.4f}") for name, score in circuit.parts))
    if circuit.faithfulness:
        click.echo()
        print_table((of, "faithfulness"), ((str(n), f"{share:.3f}") for n, share in circuit.faithfulness.items()))
        click.echo(words.enough(circuit))
