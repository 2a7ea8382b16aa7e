"""`headwise evaluate`."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import click

from headwise import ConfigError, FileError, FormatError
from headwise._internal.services import print_json, print_table
from headwise_models._cli.dataset import INPUT_HELP, check_input, reading_options
from headwise_models._cli.options import check_outputs, load_model, model_options, refuse, template_option
from headwise_models._datasets.choices import Choices
from headwise_models._datasets.csv_reader import find_name
from headwise_models._datasets.explain_dataset import report_bad_row
from headwise_models._datasets.explainer import check_chats
from headwise_models._datasets.prompt_file import PromptFile, Row
from headwise_models._errors import PromptError
from headwise_models._evaluation.deletion import DELETIONS
from headwise_models._evaluation.evaluate import MOST_STEPS, checked_pipeline, evaluate
from headwise_models._evaluation.methods import METHODS, title_of
from headwise_models._evaluation.prompts import LENGTHS, long_prompts, short_prompts
from headwise_models._evaluation.result import Estimate, Evaluation
from headwise_models._evaluation.samples import sample_of
from headwise_models._heads.base import SCORES
from headwise_models._pipeline import Pipeline
from headwise_models._processors.image import ImageProcessor

_COLUMNS = ("target_column", "contrast_column", "pair_column", "evidence_column")
_READING = ("input_format", "column", "encoding", "ids")


@click.command("evaluate", context_settings={"show_default": True})
@model_options
@click.argument("images", nargs=-1)
@click.option("--input", "path", metavar="FILE", help=f"{INPUT_HELP}  [default: short built-in prompts]")
@reading_options
@click.option("--target-column", metavar="NAME", help="Where each row's target is.  [default: the predicted one]")
@click.option("--contrast-column", metavar="NAME", help="Where each row's contrast is.")
@click.option("--pair-column", metavar="NAME", help="Where each row's second text is.")
@click.option("--evidence-column", metavar="NAME", help="Where the part of each prompt is that decides its target.")
@click.option("--long", is_flag=True, help="Use long built-in prompts, whose evidence is known and far from the end.")
@click.option("--lengths", type=(int, int), default=LENGTHS, help="For --long: the fewest and the most tokens.")
@click.option("--chat", is_flag=True, help="Put each prompt in the model's chat template.")
@template_option
@click.option("--ids", is_flag=True, help="The prompts and targets in --input are token ids.")
@click.option("--limit", type=click.IntRange(2), help="Use only the first so many prompts.  [default for --long: 100]")
@click.option(
    "--method",
    "methods",
    type=click.Choice(list(METHODS)),
    multiple=True,
    help="Repeatable.  [default: all that apply, but for integrated_gradients and occlusion]",
)
@click.option("--score", type=click.Choice(SCORES), help="The number to explain and to follow.  [default: as explain]")
@click.option(
    "--deletion", type=click.Choice(DELETIONS), default="zero", help="Zero an embedding, or take a token out."
)
@click.option("--steps", type=click.IntRange(2, MOST_STEPS), default=10, help="From nothing deleted to --up-to.")
@click.option("--up-to", type=click.FloatRange(0, 1, min_open=True), default=1.0, help="The share deleted at the end.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Of the random order, the bootstrap and --long.")
@click.option("--png", metavar="FILE", help="Draw the curves here.")
def evaluate_command(
    model: str,
    images: tuple[str, ...],
    device: str | None,
    dtype: str,
    as_json: bool,
    path: str | None,
    long: bool,
    lengths: tuple[int, int],
    chat: bool,
    template_args: dict[str, Any] | None,
    limit: int | None,
    methods: tuple[str, ...],
    png: str | None,
    **options: Any,
) -> None:
    """Test how faithful each method's explanations of MODEL are.

    Tokens, or regions of IMAGES, are deleted most relevant first, and least relevant first. The better a method, the
    wider the gap between the two curves of the score.
    """
    columns, reading = {name: options.pop(name) for name in _COLUMNS}, [options.pop(name) for name in _READING]
    if path is None:
        refuse("needs --input", *_READING, *_COLUMNS)
    if not long:
        refuse("needs --long", "lengths")
    if bool(images) + (path is not None) + long > 1:
        raise ConfigError("give only one of IMAGES, --input and --long")
    check_outputs({"--png": png}, {"--input": path} | {f"the image {name}": name for name in images})
    if source := None if path is None else PromptFile(path, *reading):
        check_input(source)
    pipeline = checked_pipeline(loaded := load_model(model, device=device, dtype=dtype))
    reads_images, bad = isinstance(pipeline.processor, ImageProcessor), 0
    if images and not reads_images:
        raise ConfigError(f"{model} reads text, so it takes no IMAGES; give a file of prompts with --input")
    chat_options = check_chats(loaded, template_args) if chat or template_args else {}
    given: dict[str, Any]
    if source is not None:
        with source.rows() as rows:
            given, bad = _read(pipeline, islice(rows, limit), source, columns, chat_options)
    elif long:
        given = long_prompts(loaded, limit or 100, lengths=lengths, seed=options["seed"])
    else:
        given = {"prompts": prompts[:limit]} if (prompts := list(images) if reads_images else short_prompts()) else {}
    result = evaluate(loaded, **given, **chat_options, methods=methods or None, **options)
    if as_json:
        print_json(result.to_dict())
    else:
        _print_result(result)
    if png is not None:
        result.save_png(png)
    if bad:
        raise click.exceptions.Exit(1)


def _read(
    pipeline: Pipeline,
    rows: Iterable[Row],
    source: PromptFile,
    columns: Mapping[str, str | None],
    chat_options: Mapping[str, Any],
) -> tuple[dict[str, list[Any]], int]:
    """The usable rows, as `evaluate` takes them, and the number of the others, each of which is reported."""
    choices, column, bad = Choices(columns, source.ids, pipeline.head.noun), columns["evidence_column"], 0
    given: dict[str, list[Any]] = {"prompts": [], "targets": [], "contrasts": [], "evidence": []}
    for row in choices.checked(iter(rows), source.path):
        name = None if column is None else find_name(list(row.fields), [column])
        if column is not None and name is None and row.error is None and not given["prompts"]:
            raise FormatError(f"{source.path} has no column {column!r} on line {row.line}, only {list(row.fields)}")
        try:
            if row.error is not None:
                raise PromptError(row.error)
            chosen = {key: value for key, value in choices.of(row).items() if key in ("target", "contrast", "pair")}
            evidence = None if name is None or row.fields[name] == "" else row.fields[name]
            sample = sample_of(pipeline, row.prompt, evidence, **chosen, **chat_options)
        except (PromptError, FileError, FormatError) as error:  # the last two are an image's
            bad += 1
            report_bad_row(source.path, f"line {row.line}: {error}", bad)
            continue
        for values, value in zip(
            given.values(), (sample.input, chosen["target"], chosen["contrast"], evidence), strict=True
        ):
            values.append(value)
    return given, bad


def _print_result(result: Evaluation) -> None:
    def shown(estimate: Estimate, form: str = ".2f", sign: str = "") -> str:
        return f"{estimate.mean:{sign}{form}} [{estimate.low:{form}}, {estimate.high:{form}}]"

    first = result.methods[0]
    hits = result.by_method[first].hit_by_prompt
    click.echo(f"{result.caption}\n")
    print_table(
        ("method", "most first", "least first", "gap", f"{title_of(first)}'s lead", *["hit rate"] * (hits is not None)),
        (
            (
                title_of(method),
                *(f"{order.area['mean']:.2f}" for order in (found.most_first, found.least_first)),
                shown(result.gap(method)),
                "" if method == first else shown(result.difference(first, method), sign="+"),
                *([] if hits is None else [shown(result.hit_rate(method), ".0%")]),
            )
            for method, found in result.by_method.items()
        ),
    )
    click.echo("\nAreas under the curves, and the gap between them: wider is better.")
    click.echo("A lead is paired by prompt. If its interval holds 0, these prompts do not tell the two apart.")
    if hits is not None:
        click.echo(f"A hit is a prompt, of the {len(hits)} with evidence, whose strongest word lies in it.")
    if result.is_predicted is not None and not result.is_predicted.all():
        click.echo(f"The model predicts the target for {result.is_predicted.sum()} of the {result.prompts} prompts.")
