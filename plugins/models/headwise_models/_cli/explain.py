"""`headwise explain`."""

from typing import Any

import click

from headwise._cli.output import print_json
from headwise._lrp import ATTENTION_RULES
from headwise_models._cli.options import (
    chat_options,
    check_outputs,
    conversation,
    ids_option,
    model_options,
    parse_id,
    parse_ids,
    read_prompt,
    refuse,
)
from headwise_models._cli.terminal import print_explanation
from headwise_models._load import load
from headwise_models._scores import SCORES
from headwise_models._words import word_starts

_TABLES = ("words", "account", "layers", "heads")


@click.command("explain")
@model_options
@click.argument("text", required=False)
@ids_option
@chat_options
@click.option("--target", help="The token or label to explain, such as ' Paris'.  [default: the predicted one]")
@click.option("--contrast", help="Explain the target's logit minus this one's.")
@click.option("--answer", help="Explain this whole continuation, such as ' Paris, of course'.")
@click.option("--generate", type=click.IntRange(1), metavar="N", help="Generate up to N tokens, and explain them all.")
@click.option("--span", is_flag=True, help="Explain the answer as one span, which is quicker than token by token.")
@click.option(
    "--score",
    type=click.Choice(SCORES),
    default="centered",
    show_default=True,
    help="The logit minus the mean logit, or the raw logit.",
)
@click.option("--attention", type=click.Choice(ATTENTION_RULES), default="attnlrp", show_default=True, help="The rule.")
@click.option("--recompute", is_flag=True, help="Save memory by running each block twice.")
@click.option("--words", is_flag=True, help="Show whole words in place of tokens.")
@click.option("--account", is_flag=True, help="Show how much of the score reached the tokens, and what took the rest.")
@click.option("--layers", is_flag=True, help="Show where the relevance lies after each layer.")
@click.option("--heads", is_flag=True, help="Show the heads that carry the most relevance.")
@click.option("--attention-maps", is_flag=True, help="Also find where each head looks.")
@click.option("--html", metavar="FILE", help="Write an interactive page that works offline.")
@click.option("--png", metavar="FILE", help="Write a picture.")
def explain_command(**given: Any) -> None:
    """Show which tokens of TEXT caused MODEL's next token, its whole answer, or its label.

    MODEL is a hub name or a folder. Without TEXT, the prompt is read from standard input.

    \b
    Examples:
      headwise explain distilbert/distilgpt2 "The Eiffel Tower is in" --heads
      headwise explain distilbert/distilgpt2 "Once upon a" --generate 8 --html page.html
    """
    _check_combinations(given)
    check_outputs({"--html": given["html"], "--png": given["png"]})
    evidence = _explain_text(given)
    if given["as_json"]:
        print_json(evidence.to_dict())
    else:
        print_explanation(evidence, [name for name in _TABLES if given[name]])
    if given["html"] is not None:
        evidence.save_html(given["html"])
    if given["png"] is not None:
        evidence.save_png(given["png"], words=given["words"])


def _is_answer(given: dict[str, Any]) -> bool:
    return given["answer"] is not None or given["generate"] is not None


def _check_combinations(given: dict[str, Any]) -> None:
    if given["answer"] is not None:
        refuse("does not go with --answer, which gives the answer itself", "generate")
    if _is_answer(given):
        refuse("is for one token, and does not go with --answer or --generate", "target", "contrast")
    else:
        refuse("needs --answer or --generate", "span")


def _explain_text(given: dict[str, Any]) -> Any:
    ids, answer = given["ids"], given["answer"]
    prompt = conversation(read_prompt(given["text"], ids), given["chat"], given["system"])
    options = {name: given[name] for name in ("score", "attention", "recompute", "attention_maps")}
    if not _is_answer(given):
        options |= {k: parse_id(given[k]) if ids else given[k] for k in ("target", "contrast") if given[k] is not None}
    elif answer is None:
        options["max_new_tokens"] = given["generate"]
    else:
        options["answer"] = parse_ids(answer) if ids else answer
        if isinstance(prompt, str) and answer and len(word_starts([prompt[-1], answer[0]])) == 1 and prompt[-1] != " ":
            click.echo("Note: the answer has no leading space, so it goes on with the prompt's last word.", err=True)
    model = load(given["model"], device=given["device"], dtype=given["dtype"])
    if _is_answer(given):
        return model.explain_answer(prompt, per_token=not given["span"], **options)
    return model.explain(prompt, **options)
