"""`headwise explain --input`."""

import os
from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from typing import Any

import click

from headwise._internal.services import print_json, printable
from headwise_models._cli.options import load_model, refuse
from headwise_models._datasets.distributed import own_device, under_torchrun
from headwise_models._datasets.explain_dataset import BATCH_SIZE, explain_dataset
from headwise_models._datasets.prompt_file import FORMATS, PromptFile
from headwise_models._datasets.results import check_output_name

_Command = Callable[..., Any]

_READING = {
    "column": click.option("--column", metavar="NAME", help="Where the prompts are.  [default: prompt, or text]"),
    "encoding": click.option("--encoding", metavar="NAME", default="utf-8", show_default=True, help="That of --input."),
    "input_format": click.option("--input-format", type=click.Choice(FORMATS), help="[default: by the extension]"),
}
_WRITING = {
    "output": click.option(
        "--output",
        metavar="FILE",
        help="Write results here, or go on from those there: CSV for .csv and .tsv, or else JSON Lines.",
    ),
    "overwrite": click.option("--overwrite", is_flag=True, help="Replace --output, in place of going on from it."),
    "target_column": click.option("--target-column", metavar="NAME", help="Where each row's target is."),
    "contrast_column": click.option("--contrast-column", metavar="NAME", help="Where each row's contrast is."),
    "answer_column": click.option("--answer-column", metavar="NAME", help="Where each row's answer is."),
    "pair_column": click.option("--pair-column", metavar="NAME", help="Where each row's second text is."),
    "at_column": click.option("--at-column", metavar="NAME", help="Where each row's word to explain is."),
    "batch_size": click.option(
        "--batch-size", type=click.IntRange(1), default=BATCH_SIZE, show_default=True, help="The most prompts at once."
    ),
}
INPUT_HELP = "A file of prompts: text lines, JSON, JSON Lines, CSV, TSV or Parquet; - is standard input."


def reading_options(command: _Command) -> _Command:
    """--column, --encoding and --input-format."""
    for option in reversed(_READING.values()):
        command = option(command)
    return command


def dataset_options(command: _Command) -> _Command:
    """--input and all that goes with it, as one argument: `dataset`, which is None without --input."""

    @wraps(command)
    def gathered(**arguments: Any) -> Any:
        dataset = {name: arguments.pop(name) for name in ("input", *_READING, *_WRITING)}
        if dataset["input"] is None:
            refuse("needs --input", *dataset)
        return command(dataset=None if dataset["input"] is None else dataset, **arguments)

    decorated: _Command = gathered
    for option in reversed(_WRITING.values()):
        decorated = option(decorated)
    return click.option("--input", metavar="FILE", help=INPUT_HELP)(reading_options(decorated))


def check_input(source: PromptFile) -> None:
    """Say what is wrong with the file before a model is fetched and loaded for it."""
    if source.path != "-" and (source.can_be_read_again or not os.path.exists(source.path)):
        with source.rows():
            pass


def run_dataset(
    model: str, dataset: dict[str, Any], *, device: str | None, dtype: str, as_json: bool, ids: bool, **options: Any
) -> None:
    """`options` are those of `model.explain`. The exit status is 1 if any row was bad."""
    shared = under_torchrun()
    leads = not shared or os.environ["RANK"] == "0"
    if leads:
        check_input(PromptFile(dataset["input"], dataset["input_format"], dataset["column"], dataset["encoding"]))
        check_output_name(dataset["output"] or "", dataset["overwrite"])
    output = None if dataset["output"] == "-" else dataset["output"]
    loaded = load_model(model, device=own_device(device) if shared else device, dtype=dtype)
    options |= {**dataset, "output": output}
    summary = explain_dataset(loaded, ids=ids, distributed=shared, **options)
    if not leads:
        return
    if as_json and output is not None:
        print_json({"format_version": 1, **asdict(summary)})
    notes = [f"{summary.resumed} from an earlier run"] * bool(summary.resumed) + [f"{summary.bad} bad"]
    click.echo(printable(f"{output or 'done'}: {summary.rows} rows ({', '.join(notes)})"), err=True)
    if summary.bad:
        raise click.exceptions.Exit(1)
