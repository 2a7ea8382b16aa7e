"""`headwise explain`."""

import click

from headwise._cli.output import print_json
from headwise._lrp import ATTENTION_RULES
from headwise_models._cli.options import ids_option, model_options, parse_id, read_prompt
from headwise_models._cli.terminal import print_explanation
from headwise_models._load import load
from headwise_models._scores import SCORES


@click.command("explain")
@model_options
@click.argument("text", required=False)
@click.option("--target", help="The token to explain, such as ' Paris'.  [default: the predicted one]")
@click.option("--contrast", help="Explain the target's logit minus this token's.")
@click.option(
    "--score",
    type=click.Choice(SCORES),
    default="centered",
    show_default=True,
    help="The logit minus the mean logit, or the raw logit.",
)
@click.option("--attention", type=click.Choice(ATTENTION_RULES), default="attnlrp", show_default=True, help="The rule.")
@click.option("--recompute", is_flag=True, help="Save memory by running each block twice.")
@ids_option
def explain_command(
    model: str,
    text: str | None,
    device: str | None,
    dtype: str,
    as_json: bool,
    target: str | None,
    contrast: str | None,
    score: str,
    attention: str,
    recompute: bool,
    ids: bool,
) -> None:
    """Show which tokens of TEXT caused MODEL's next token.

    MODEL is a hub name or a folder. Without TEXT, the prompt is read from standard input.
    """
    prompt = read_prompt(text, ids)
    chosen, other = (parse_id(token) if ids and token is not None else token for token in (target, contrast))
    explanation = load(model, device=device, dtype=dtype).explain(
        prompt, target=chosen, contrast=other, score=score, attention=attention, recompute=recompute
    )
    if as_json:
        print_json(explanation.to_dict())
    else:
        print_explanation(explanation)
