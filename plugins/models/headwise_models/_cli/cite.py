"""`headwise cite`."""

import os
from typing import Any

import click

from headwise import ConfigError, FormatError
from headwise._internal.services import print_json, print_table, printable
from headwise_models._cli.options import (
    check_outputs,
    load_model,
    model_options,
    read_prompt,
    refuse,
    setting_option,
    template_option,
)
from headwise_models._datasets.lines import MOST_CHARACTERS, TOO_LONG, open_lines
from headwise_models._models.language import LanguageModel
from headwise_models._report import citation as words
from headwise_models._report.wording import unfenced
from headwise_models._results.citation import Citation


@click.command("cite")
@model_options
@click.argument("question")
@click.argument("files", metavar="[PASSAGE_FILE]...", nargs=-1)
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
    """Show which passages MODEL's answer to QUESTION used. Each file is one passage of plain text.

    With "" as QUESTION, the passages are the whole prompt, as for a summary. With no files, QUESTION is the whole
    prompt, and its paragraphs are the passages; - reads it from standard input.
    """
    html, encoding = options.pop("html"), options.pop("encoding")
    if options["answer"] is not None:
        refuse("does not go with --answer, which gives the answer itself", "max_new_tokens", "settings")
    if os.path.isfile(question):
        raise ConfigError(f'QUESTION is the name of a file, {question}; put a question before it, or "" for none')
    if not files:
        refuse("is for passage files, and there are none", "encoding")
        question = str(read_prompt(question, ids=False))
    check_outputs({"--html": html}, {f"the passage {path}": path for path in files})
    passages = [_read(path, encoding) for path in files] or None
    loaded = load_model(model, device=device, dtype=dtype)
    if not isinstance(loaded, LanguageModel):
        raise ConfigError(f"{loaded.name} writes no answers; cite needs a language model or an encoder-decoder")
    citation = loaded.cite(question, passages, **options)
    if html is not None:
        citation.save_html(html, names=files or None)
    if as_json:
        print_json(citation.to_dict())
    else:
        _print(citation, words.passage_names(citation, files or None))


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


def _print(citation: Citation, names: list[str]) -> None:
    width = 2 if citation.drops is None else 4

    def figures(passage: int, relevance: float, log_probability: float | None, drop: float | None) -> list[str]:
        check = ["", ""] if drop is None else [f"{drop:+.2f}", words.change(log_probability, drop)]
        return [names[passage], f"{relevance:+.2f}", *check][:width]

    def headings(removed: str) -> list[str]:
        return ["passage", "relevance", "drop", f"without this {removed}, the probability"][:width]

    click.echo(printable(citation.answer, keep="\n\t") + f"\n\n{unfenced(words.lead(citation, names))}")
    relevance, drops = citation.passage_relevance, citation.drops or {}
    rows = (figures(i, relevance[i], citation.log_probability, drops.get(i)) for i in citation.ranking)
    print_table(headings("passage"), rows)
    for sentence in citation.sentences:
        click.echo(f"\n{printable(sentence.text)}\n{words.no_support(sentence)}".rstrip())
        rows = (
            [*figures(s.passage, s.relevance, sentence.log_probability, s.drop), " ".join(s.text.split())]
            for s in sentence.sources
        )
        print_table([*headings("sentence"), "sentence"], rows)
    if citation.drops is not None:
        click.echo("\nA drop is the fall in log-probability: of the whole answer for a passage, else of the sentence.")
