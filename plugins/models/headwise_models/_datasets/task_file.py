"""A circuit's task, from a file with a row for each pair of prompts."""

import os
import warnings
from difflib import get_close_matches

from headwise import FormatError
from headwise._internal.checks import one_of
from headwise._internal.services import PathLike
from headwise_models._circuits.task import Task
from headwise_models._datasets.choices import Choices
from headwise_models._datasets.csv_reader import find_name
from headwise_models._datasets.prompt_file import FORMATS, PromptFile
from headwise_models._errors import PromptError

TASK_FORMATS = tuple(name for name in FORMATS if name != "text")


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
    """Read CSV, TSV, JSON or Parquet. Every row counts towards the metric, so one bad row refuses the file.

    Args:
        column: where the clean prompts are.
        contrast_column: by default "contrast", if there is one. An empty cell stands for the mean logit.
        ids: read the numbers in cells as token ids. The prompts may still be texts.
    """
    path, kind = os.fspath(path), input_format and one_of("input_format", input_format, TASK_FORMATS)
    needed = {"pair_column": corrupt_column, "target_column": target_column, "contrast_column": contrast_column}
    choices = Choices(needed | {"contrast_column": contrast_column or "contrast"}, ids)
    entries, unused = [], dict[str, None]()
    with PromptFile(path, kind, column, encoding, ids).rows() as rows:
        for row in Choices(needed, ids).checked(rows, path):
            place = f"{path}, line {row.line}"
            try:
                if row.error is not None:
                    raise PromptError(row.error)
                if (chosen := choices.of(row))["target"] is None:
                    raise PromptError(f"its target, in the column {target_column!r}, is empty")
            except PromptError as error:
                raise FormatError(f"{place}: {error}") from None
            if not ids and isinstance(chosen["target"], str) and chosen["target"].isdecimal():
                place += " (its target is read as text; for token ids, give --ids)"
            used = (corrupt_column, target_column, contrast_column or "contrast")
            unused |= dict.fromkeys(name for name in row.fields if find_name([name], used) is None)
            entries.append((row.prompt, chosen["pair"], chosen["target"], chosen["contrast"], place))
    clean, corrupt, target, contrast, places = zip(*entries, strict=True)
    if unused and all(token is None for token in contrast):
        if alike := [name for name in unused if _is_like_contrast(name.lower())]:
            raise FormatError(
                f"{path} has no contrasts, but a column {alike[0]!r}; name it with --contrast-column, or take it out "
                "to set each target against the mean logit"
            )
        note = f"so each target is set against the mean logit; the columns {list(unused)} are not used"
        warnings.warn(f"{path} gives no contrast, {note}", stacklevel=2)
    return Task(clean, corrupt, target, contrast, places=places)


def _is_like_contrast(name: str) -> bool:
    is_synonym = any(word in name for word in ("contrast", "incorrect", "distractor", "foil"))
    return is_synonym or bool(get_close_matches(name, ["contrast"], cutoff=0.85))
