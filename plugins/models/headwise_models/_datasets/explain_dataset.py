"""Explains every prompt in a file."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from headwise import ConfigError, HeadwiseError, StateError
from headwise._internal.checks import whole_number
from headwise._internal.services import PathLike, printable, progress
from headwise_models._datasets.batching import batches, windows
from headwise_models._datasets.distributed import Ranks, joined_ranks
from headwise_models._datasets.explainer import RowExplainer
from headwise_models._datasets.prompt_file import PromptFile, Row
from headwise_models._datasets.results import Results, open_results

BATCH_SIZE = 16
_MOST_MESSAGES = 20


@dataclass(frozen=True, kw_only=True)
class DatasetSummary:
    """Attributes:
    rows: how many lines the results have, one for each row of the input.
    resumed: how many of them an earlier run had written.
    bad: how many of them hold an error in place of an explanation.
    """

    rows: int
    resumed: int
    bad: int


def explain_dataset(
    model: Any,
    input: PathLike,
    output: PathLike | None,
    *,
    column: str | None = None,
    encoding: str = "utf-8",
    input_format: str | None = None,
    ids: bool = False,
    batch_size: int = BATCH_SIZE,
    overwrite: bool = False,
    distributed: bool = False,
    **options: Any,
) -> DatasetSummary:
    """Write one result for each prompt in `input`, in order. The same call resumes a run that was cut short.

    A bad row is reported on standard error, and its line holds the error.

    Args:
        model: any that reads text, from `load`.
        input: text lines, JSON, JSON Lines, CSV, TSV or Parquet; "-" is standard input.
        output: a table if it ends in .csv or .tsv, or else JSON Lines. None is standard output.
        column: where the prompt is; by default "prompt" or "text", in any letter case.
        input_format: "text", "json", "jsonl", "csv", "tsv", "unquoted" or "parquet"; by default the extension says.
        ids: numbers in the prompts, and in the columns of targets, are token ids.
        batch_size: the most prompts in one pass. Those of more than 64 tokens count for more than one.
        overwrite: replace whatever `output` holds, in place of going on from it.
        distributed: share the work among the ranks of torch.distributed, each of which must make this call.
        options: those of `model.explain`, or, with `answer` or `max_new_tokens`, of `model.explain_answer`.
            `target_column` names where each row has its own, and so for `contrast`, `answer`, `pair` and `at`.
            `system` is a message to go before each prompt, in the chat template.
    """
    source = PromptFile(os.fspath(input), input_format, column, encoding, ids)
    path = None if output is None else os.fspath(output)
    batch_size, explainer = whole_number("batch_size", batch_size), RowExplainer(model, ids, options)

    def work(job: list[Any] | None) -> Any:
        return explainer.run if job is None else explainer.lines([Row(*row) for row in job])

    with joined_ranks(model.device) if distributed else nullcontext(Ranks()) as ranks:
        if ranks.rank:
            if (ending := ranks.serve(work)) is None:
                raise StateError("rank 0 stopped the run")
            return DatasetSummary(**ending)
        try:
            for rank, run in enumerate(list(ranks.map(work, [None] * ranks.size))):
                if run != explainer.run:
                    raise ConfigError(f"rank {rank} has another model or other options than rank 0")
            _check_apart(source.path, path)
            with source.rows() as unchecked:
                first = next(rows := explainer.choices.checked(unchecked, source.path))
                total = source.count()
                with (
                    open_results(path, explainer.run, overwrite) as results,
                    progress("explaining", total, unit="rows") as step,
                ):
                    jobs = _jobs(chain([first], rows), results, batch_size, explainer, step)
                    summary = _write_in_order(ranks.map(work, jobs), results, source.path, step)
        except HeadwiseError:
            with suppress(StateError):
                ranks.dismiss(None)
            raise
        ranks.dismiss(asdict(summary))
        return summary


def _check_apart(source: str, output: str | None) -> None:
    with suppress(OSError):
        if output is not None and os.path.samefile(os.path.expanduser(source), os.path.expanduser(output)):
            raise ConfigError(f"the output {output} is the input file; give another")


def _jobs(
    rows: Iterable[Row], results: Results, batch_size: int, explainer: RowExplainer, step: Callable[[], None]
) -> Iterator[list[Row]]:
    """The batches that have a row still to do. Its finished rows stay in a batch, so that the digits are the same."""
    for window in windows(rows, batch_size):
        for row in window:
            if results.holds(row):
                step()
        if window[-1].number > results.kept:
            planned = batches(window, batch_size, explainer.count_tokens)
            yield from (batch for batch in planned if any(row.number > results.kept for row in batch))


def _write_in_order(answers: Iterable[Any], results: Results, source: str, step: Callable[[], None]) -> DatasetSummary:
    waiting: dict[int, tuple[str, str | None]] = {}
    written = bad = 0
    for answer in answers:
        for number, line, message in answer:
            if number > results.kept:
                waiting[number] = line, message
                step()
        ready = []
        while (entry := waiting.pop(results.kept + written + 1, None)) is not None:
            ready.append(entry[0])
            written += 1
            if entry[1] is not None:
                bad += 1
                report_bad_row(source, entry[1], bad)
        if ready:
            results.append(ready)
    results.finish()
    return DatasetSummary(rows=results.kept + written, resumed=results.kept, bad=results.kept_errors + bad)


def report_bad_row(source: str, message: str, count: int) -> None:
    """Report the `count`th bad row, unless there have been so many that they would bury everything else."""
    if count <= _MOST_MESSAGES:
        print(printable(f"{source}, {message}"), file=sys.stderr)
    elif count == _MOST_MESSAGES + 1:
        print(printable(f"{source} has more bad rows, which are not listed here"), file=sys.stderr)
