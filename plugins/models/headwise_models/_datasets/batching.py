"""Groups a stream of rows into batches of like length, holding only a few batches at a time.

The batches depend on the rows and the batch size alone. So a run that is resumed, or shared among ranks, does the same
arithmetic as any other, and gives the same digits.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from headwise_models._datasets.prompt_file import Row
from headwise_models._errors import PromptError

TOKENS_PER_ROW = 64  # a batch has at most `batch_size` times this many tokens, so long prompts go in fewer
_BATCHES_PER_WINDOW = 4
_CHARACTERS_PER_TOKEN = 4


def windows(rows: Iterable[Row], batch_size: int) -> Iterator[list[Row]]:
    """Runs of consecutive rows. Results wait for those before them, so a kill costs about one window of work."""
    most_rows = _BATCHES_PER_WINDOW * batch_size
    window: list[Row] = []
    size = 0
    for row in rows:
        window.append(row)
        size += 0 if row.error or row.prompt is None else len(row.prompt)
        if len(window) == most_rows or size >= most_rows * TOKENS_PER_ROW * _CHARACTERS_PER_TOKEN:
            yield window
            window, size = [], 0
    if window:
        yield window


def batches(window: Sequence[Row], batch_size: int, count_tokens: Callable[[Row], int]) -> list[list[Row]]:
    """The batch with the earliest row comes first. Rows that cannot be used make a batch of their own."""
    measured, bad = [], []
    for row in window:
        try:
            if row.error is None:
                measured.append((count_tokens(row), row))
            else:
                bad.append(row)
        except PromptError as error:
            bad.append(row._replace(error=str(error)))
    groups: list[list[Row]] = []
    shortest = 0
    for length, row in sorted(measured, key=lambda pair: pair[0]):
        count = len(groups[-1]) + 1 if groups else 0
        mostly_padding = length > 1.5 * shortest + 8
        if not 0 < count <= batch_size or count * length > batch_size * TOKENS_PER_ROW or mostly_padding:
            groups.append([])
            shortest = length
        groups[-1].append(row)
    return sorted(filter(None, [*groups, bad]), key=lambda group: min(row.number for row in group))
