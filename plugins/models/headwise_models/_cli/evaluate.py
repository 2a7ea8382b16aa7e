"""`headwise evaluate`."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import click

from headwise.services import print_json, print_table
from headwise_models._cli.dataset import INPUT_HELP, check_input, reading_options
from headwise_models._cli.options import check_outputs, load_model, model_options, refuse, template_option
from headwise_models._datasets.choices import Choices
from headwise_models._datasets.explain_dataset import report_bad_row
from headwise_models._datasets.explainer import check_chats
from headwise_models._datasets.prompt_file import PromptFile, Row
from headwise_models._errors import PromptError
from headwise_models._evaluation.deletion import (
    DELETIONS,
    MOST_STEPS,
    built_in_prompts,
    check_can_evaluate,
    checked_request,
    evaluate,
)
from headwise_models._evaluation.wording import METHODS, caption
from headwise_models._heads.base import SCORES


@click.command("evaluate", context_settings={"show_default": True})
@model_options
@click.option("--input", "path", metavar="FILE", help=f"{INPUT_HELP}  [default: a built-in set]")
@reading_options
@click.option("--target-column", metavar="NAME", help="Where each row's target is.  [default: the predicted one]")
@click.option("--contrast-column", metavar="NAME", help="Where each row's contrast is.")
@click.option("--chat", is_flag=True, help="Put each prompt in the model's chat template.")
@template_option
@click.option("--ids", is_flag=True, help="The prompts and targets in --input are token ids.")
@click.option("--limit", type=click.IntRange(2), help="Use only the first so many rows.")
@click.option(
    "--method", "methods", type=click.Choice(list(METHODS)), multiple=True, help="Repeatable.  [default: all]"
)
@click.option("--score", type=click.Choice(SCORES), default="centered", help="The number to explain and to follow.")
@click.option(
    "--deletion", type=click.Choice(DELETIONS), default="zero", help="Zero an embedding, or take a token out."
)
@click.option("--steps", type=click.IntRange(2, MOST_STEPS), default=10, help="From no token deleted to all of them.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Of the random order and of the bootstrap.")
@click.option("--png", metavar="FILE", help="Draw the curves here.")
def evaluate_command(
    model: str,
    device: str | None,
    dtype: str,
    as_json: bool,
    path: str | None,
    column: str | None,
    encoding: str,
    input_format: str | None,
    target_column: str | None,
    contrast_column: str | None,
    chat: bool,
    template_args: dict[str, Any] | None,
    ids: bool,
    limit: int | None,
    methods: tuple[str, ...],
    png: str | None,
    **options: Any,
) -> None:
    """Test how faithful each method's explanations of MODEL are.

    Tokens are deleted most relevant first, and least relevant first. The better a method, the wider the gap between
    the two curves of the score.
    """
    if path is None:
        refuse("needs --input", "ids", "column", "encoding", "input_format", "target_column", "contrast_column")
    check_outputs({"--png": png}, {"--input": path})
    source = None if path is None else PromptFile(path, input_format, column, encoding, ids)
    if source is not None:
        check_input(source)
    loaded = load_model(model, device=device, dtype=dtype)
    check_can_evaluate(loaded)
    chat_options = check_chats(loaded, template_args) if chat or template_args else {}
    choices = Choices({"target_column": target_column, "contrast_column": contrast_column}, ids)
    built_in = (Row(number, number, text, {}) for number, text in enumerate(built_in_prompts(), 1))
    with nullcontext(built_in) if source is None else source.rows() as rows:
        questions, bad = _questions(loaded, islice(rows, limit), choices, chat_options, path or "the built-in prompts")
    prompts, targets, contrasts = ([row[column] for row in questions] for column in range(3))
    evaluation = evaluate(loaded, prompts, targets=targets, contrasts=contrasts, methods=methods or None, **options)
    (print_json if as_json else _print_result)(evaluation.to_dict())
    if png is not None:
        evaluation.save_png(png)
    if bad:
        raise click.exceptions.Exit(1)


def _questions(
    model: Any, rows: Iterable[Row], choices: Choices, chat_options: Mapping[str, Any], path: str
) -> tuple[list[tuple[Any, Any, Any]], int]:
    """The usable rows, and the number of the others, each of which is reported."""
    questions, bad = [], 0
    for row in rows:
        if row.number == 1:
            choices.check_columns(row, path)
        try:
            if row.error is not None:
                raise PromptError(row.error)
            chosen = choices.of(row)
            target, contrast = chosen["target"], chosen["contrast"]
            request = checked_request(model.pipeline, row.prompt, target=target, contrast=contrast, **chat_options)
            questions.append((request.inputs[0], target, contrast))
        except PromptError as error:
            bad += 1
            report_bad_row(path, f"line {row.line}: {error}", bad)
    return questions, bad


def _print_result(result: Mapping[str, Any]) -> None:
    def shown(estimate: Mapping[str, float] | None, sign: str = "") -> str:
        return "" if estimate is None else "{mean:{0}.2f} [{low:.2f}, {high:.2f}]".format(sign, **estimate)

    first = next(iter(result["methods"]))
    leads = {entry["other"]: entry for entry in result["differences"] if entry["method"] == first}
    click.echo(f"{caption(result)}\n")
    print_table(
        ("method", "most first", "least first", "gap", f"{METHODS[first]}'s lead"),
        (
            (
                METHODS[method],
                *(f"{found[order]['area']['mean']:.2f}" for order in ("most_first", "least_first")),
                shown(found["gap"]),
                shown(leads.get(method), "+"),
            )
            for method, found in result["methods"].items()
        ),
    )
    click.echo("\nAreas under the curves, and the gap between them: wider is better.")
    click.echo("A lead is paired by prompt. If its interval holds 0, these prompts do not tell the two apart.")
