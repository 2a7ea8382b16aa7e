"""Parquet, through pyarrow, which is optional."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from headwise import ConfigError, FormatError
from headwise_models._datasets.csv_reader import Record, find_name, no_such_column
from headwise_models._datasets.lines import open_text

_BATCH_ROWS = 64


@contextmanager
def open_parquet(path: str) -> Iterator[Any]:
    if path == "-":
        raise ConfigError("Parquet cannot be read from standard input; name its file")
    try:
        import pyarrow.parquet
    except ImportError:
        raise ConfigError(f"reading {path} needs pyarrow; run `pip install pyarrow`") from None
    with open_text(path, "utf-8") as file:  # opened here, since pyarrow would take some names for addresses
        with _format_errors(path):
            parquet = pyarrow.parquet.ParquetFile(file.buffer)
        yield parquet


def parquet_records(parquet: Any, path: str, wanted: Sequence[str]) -> Iterator[Record]:
    """A record's `line` is its number, from 1."""
    if find_name(names := parquet.schema_arrow.names, wanted) is None:
        raise no_such_column(path, wanted, f"it has {names!r:.200}")
    with _format_errors(path):
        rows = (row for batch in parquet.iter_batches(_BATCH_ROWS) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield Record(number, _as_json(row))


@contextmanager
def _format_errors(path: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise FormatError(f"{path} cannot be read as Parquet: {error}") from error


def _as_json(value: Any) -> Any:
    """Dates and decimals become text, and binary data, such as an image, its size."""
    if isinstance(value, dict):
        return {name: _as_json(entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(entry) for entry in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeError:
            return {"bytes": len(value)}
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)
