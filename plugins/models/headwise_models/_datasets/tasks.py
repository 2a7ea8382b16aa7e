"""A circuit's task, from a file with a row for each pair of prompts."""

import os
import warnings

from headwise import FormatError
from headwise.checks import one_of
from headwise.services import PathLike
from headwise_models._circuits.task import Task
from headwise_models._datasets.choices import Choices
from headwise_models._datasets.reading import PromptFile, Row
from headwise_models._datasets.tables import find_name
from headwise_models._errors import PromptError

TASK_FORMATS = ("json", "jsonl", "csv", "tsv")


def read_task(
    path: PathLike,
    *,
    column: str = "clean",
    corrupt_column: str = "corrupt",
    target_column: str = "target",
    contrast_column: str | None = None,
    input_format: str | None = None,
    encoding: str = "utf-8",
    ids: bool = False,
) -> Task:
    """Read CSV, TSV or JSON Lines. Every row counts towards the metric, so one bad row refuses the file.

    Args:
        column: where the clean prompts are.
        contrast_column: by default "contrast", if there is one. An empty cell stands for the mean logit.
        ids: read each cell's text as token ids.
    """
    path, kind = os.fspath(path), input_format and one_of("input_format", input_format, TASK_FORMATS)
    needed = {"pair_column": corrupt_column, "target_column": target_column, "contrast_column": contrast_column}
    choices, entries = Choices(needed | {"contrast_column": contrast_column or "contrast"}, ids), []
    with PromptFile(path, kind, column, encoding, ids).rows() as rows:
        for row in rows:
            if row.number == 1:
                Choices(needed, ids).check_columns(row, path)
                unused = _others(row, corrupt_column, target_column)
            place = f"{path}, line {row.line}"
            try:
                if row.fault is not None:
                    raise PromptError(row.fault)
                if (chosen := choices.of(row))["target"] is None:
                    raise PromptError(f"its target, in the column {target_column!r}, is empty")
            except PromptError as error:
                raise FormatError(f"{place}: {error}") from None
            entries.append((row.prompt, chosen["pair"], chosen["target"], chosen["contrast"], place))
    clean, corrupt, target, contrast, places = zip(*entries, strict=True)
    if unused and all(token is None for token in contrast):
        note = f"so each target is set against the mean logit; the columns {unused} are not used"
        warnings.warn(f"{path} gives no contrast, {note}", stacklevel=2)
    return Task(clean, corrupt, target, contrast, places=places)


def _others(row: Row, *used: str) -> list[str]:
    return [name for name in row.fields if find_name([name], used) is None]
