"""`headwise cite`."""

from typing import Any

import click

from headwise import ConfigError, FormatError
from headwise.services import print_json, print_table, printable
from headwise_models._cli.options import (
    check_outputs,
    load_model,
    model_options,
    refuse,
    setting_option,
    template_option,
)
from headwise_models._datasets.lines import MOST_CHARACTERS, TOO_LONG, open_lines
from headwise_models._models.language import LanguageModel
from headwise_models._results.citation import Citation


@click.command("cite")
@model_options
@click.argument("question")
@click.argument("files", metavar="PASSAGE_FILE...", nargs=-1, required=True)
@click.option("--answer", help="The answer to cite for.  [default: the model's own]")
@click.option("--check", is_flag=True, help="Leave out each leading source, and report how far the answer falls.")
@click.option("--max-new-tokens", type=click.IntRange(1), default=64, show_default=True, help="Of the model's answer.")
@click.option("--chat/--no-chat", default=None, help="Use the chat template.  [default: if there is one]")
@click.option("--recompute", is_flag=True, help="Save memory by running each block twice.")
@click.option("--encoding", metavar="NAME", default="utf-8", show_default=True, help="That of the files.")
@click.option("--html", metavar="FILE", help="Write a page that works offline.")
@template_option
@setting_option
def cite_command(
    model: str, question: str, files: tuple[str, ...], device: str | None, dtype: str, as_json: bool, **options: Any
) -> None:
    """Show which passages MODEL's answer to QUESTION used. Each file is one passage of plain text."""
    html, encoding = options.pop("html"), options.pop("encoding")
    if options["answer"] is not None:
        refuse("does not go with --answer, which gives the answer itself", "max_new_tokens", "settings")
    check_outputs({"--html": html}, {f"the passage {path}": path for path in files})
    passages = [_read(path, encoding) for path in files]
    loaded = load_model(model, device=device, dtype=dtype)
    if not isinstance(loaded, LanguageModel):
        raise ConfigError(f"{loaded.name} writes no answers; cite needs a language model or an encoder-decoder")
    citation = loaded.cite(question, passages, **options)
    if html is not None:
        citation.save_html(html, names=files)
    if as_json:
        print_json(citation.to_dict())
    else:
        _print(citation, files)


def _read(path: str, encoding: str) -> str:
    text = ""
    with open_lines(path, encoding) as lines:
        for line in lines:
            text += line.text
            if line.error is not None or len(text) > MOST_CHARACTERS:
                raise FormatError(f"{path}, line {line.number}: {line.error or TOO_LONG}")
    if not text.strip():
        raise FormatError(f"{path} is empty")
    return text.strip()


def _print(citation: Citation, names: tuple[str, ...]) -> None:
    drops = citation.drops or {}

    def figures(relevance: float, drop: float | None) -> list[str]:
        return [f"{relevance:+.2f}", "" if drop is None else f"{drop:+.2f}"][: 1 + bool(drops)]

    headings = ["passage", "relevance", "drop"][: 2 + bool(drops)]
    click.echo(printable(citation.answer, keep="\n\t") + "\n")
    print_table(headings, ([names[i], *figures(citation.passage_relevance[i], drops.get(i))] for i in citation.ranking))
    for sentence in citation.sentences:
        click.echo(f"\n{printable(sentence.text)}")
        rows = ([names[s.passage], *figures(s.relevance, s.drop), " ".join(s.text.split())] for s in sentence.sources)
        print_table([*headings, "source"], rows)
    if drops:
        click.echo("\nA drop is how far the log-probability falls without that source.")
