"""`headwise report`."""

from collections.abc import Iterator
from typing import Any

import click

from headwise import FormatError
from headwise.services import json_option, print_json, printable, progress, replacing
from headwise_models._cli.options import check_outputs
from headwise_models._datasets.results import read_results
from headwise_models._datasets.tables import find_name
from headwise_models._report.wording import listed, quoted, unfenced

_MOST_TARGETS = _MOST_WORDS = 6


@click.command("report")
@click.argument("results")
@click.option("--html", metavar="FILE", help="Write a page that works offline, with every row's explanation.")
@click.option("--label-column", metavar="NAME", help="Where the input had each row's right answer.")
@json_option
def report_command(results: str, html: str | None, label_column: str | None, as_json: bool) -> None:
    """Sum up the RESULTS of `headwise explain --input`: accuracy, mistakes, and the words behind each label."""
    from headwise_models._report.dataset import DatasetReport

    check_outputs({"--html": html}, {"RESULTS": results})
    report = DatasetReport(_labelled(results, label_column), results)
    if html is not None:
        with replacing(html) as draft:
            draft.write_bytes(report.page().encode())
    if as_json:
        print_json(report.to_dict())
        return
    lines = [report.lead, *report.notes]
    for subject, pushes in report.pushes[:_MOST_TARGETS]:
        words = listed([f"{quoted(word)} ({count})" for word, count in pushes.toward.most_common(_MOST_WORDS)])
        lines.append(f"Most often toward {subject}: {words or 'no word'}.")
    click.echo(printable(unfenced("\n".join(lines)), keep="\n"))


def _labelled(path: str, column: str | None) -> Iterator[tuple[dict[str, Any], Any]]:
    names, has_labels = dict[str, None](), False
    with progress("reading", None, unit="rows") as step:
        for result in read_results(path):
            fields = result["fields"] if isinstance(result.get("fields"), dict) else {}
            names |= dict.fromkeys(fields)
            label = None if column is None else fields.get(find_name(list(fields), [column]))
            has_labels |= label is not None and bool(str(label).strip())
            yield result, label
            step()
    if column is not None and not has_labels:
        raise FormatError(f"{path} has no labels in a column {column!r}; its columns are {list(names)!r:.500}")
