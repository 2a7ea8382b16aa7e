"""`headwise report`."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import click

from headwise import FormatError
from headwise._internal.services import json_option, print_json, printable, progress, replacing
from headwise_models._cli.options import check_outputs, refuse
from headwise_models._datasets.csv_reader import find_name
from headwise_models._datasets.results import read_results
from headwise_models._report.wording import listed, quoted, unfenced

_MOST_TARGETS = _MOST_WORDS = _MOST_ROWS = 6


@click.command("report")
@click.argument("results")
@click.option("--html", metavar="FILE", help="Write a page that works offline, with the rows' explanations.")
@click.option("--label-column", metavar="NAME", help="Where the input had each row's right answer.")
@click.option("--show-column", "shown", metavar="NAME", multiple=True, help="One to put in the page. Repeatable.")
@json_option
def report_command(
    results: str, html: str | None, label_column: str | None, shown: tuple[str, ...], as_json: bool
) -> None:
    """Sum up the RESULTS of `headwise explain --input`: accuracy, mistakes, and the words behind each label."""
    from headwise_models._report.dataset import DatasetReport

    if html is None:
        refuse("needs --html", "shown")
    check_outputs({"--html": html}, {"RESULTS": results})
    names: dict[str, None] = {}
    with read_results(results) as read:
        report = DatasetReport(_labelled(read(), results, label_column, names), os.path.basename(results))
        columns = {name: find_name(list(names), [name]) for name in shown}
        if lacking := [name for name, found in columns.items() if found is None]:
            raise FormatError(f"{results} has no column {lacking[0]!r}; its columns are {list(names)!r:.500}")
        if html is not None:
            with replacing(html) as draft:
                draft.write_bytes(report.page(read(), list(filter(None, columns.values()))).encode())
    if as_json:
        print_json(report.to_dict())
        return
    lines = [report.lead, *report.notes]
    if peaks := [f"row {n} at {quoted(peak.token)} ({peak.value:+.3g})" for n, peak in report.peaks[:_MOST_ROWS]]:
        lines.append(f"The activation is highest in {listed(peaks)}.")
    for name, subject in report.subjects[:_MOST_TARGETS]:
        words = listed([f"{quoted(word.text)} ({word.rows})" for word in subject.strongest()[0][:_MOST_WORDS]])
        lines.append(f"Most strongly toward {name}: {words or 'no word'}.")
    click.echo(printable(unfenced("\n".join(lines)), keep="\n"))


def _labelled(
    results: Iterable[dict[str, Any]], path: str, column: str | None, names: dict[str, None]
) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each result with its label. The names of the input's columns are added to `names`."""
    has_labels = False
    with progress("reading", None, unit="rows") as step:
        for result in results:
            fields = result["fields"] if isinstance(result.get("fields"), dict) else {}
            names |= dict.fromkeys(fields)
            label = None if column is None else fields.get(find_name(list(fields), [column]))
            has_labels |= label is not None and bool(str(label).strip())
            yield result, label
            step()
    if column is not None and not has_labels:
        raise FormatError(f"{path} has no labels in a column {column!r}; its columns are {list(names)!r:.500}")
