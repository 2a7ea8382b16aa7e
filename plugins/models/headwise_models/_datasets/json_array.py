"""The entries of a file that is one JSON array, one at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from headwise import FormatError
from headwise_models._datasets.lines import MOST_CHARACTERS, Line, checked_line, read_errors

_OPENING = re.compile(r'\ufeff?\s*\[\s*([\[{"]|\]\s*$|$|(?<=\n))')  # but not [1, 2, 3], a line of token ids
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(parse_int=str)  # it only finds where an entry ends


def is_array(file: TextIO, path: str) -> bool:
    """It takes nothing from the file, which may be a pipe."""
    buffer: Any = file.buffer
    with read_errors(path, file.encoding):
        return bool(_OPENING.match(buffer.peek().decode(file.encoding, "ignore")))


def entries(file: TextIO, path: str, encoding: str) -> Iterator[Line]:
    """The text of each, and the line on which it starts. Past a syntax error, no entry can be told from the next."""
    text = _Window(file, path)
    with read_errors(path, encoding):
        text.take("[")
        while text.following() != "]":
            yield checked_line(text.line, text.value(), encoding)
            if text.following() != "]":
                text.take(",")
        text.take("]")
        if text.following():
            raise text.error("more follows the array; give one array of rows, or one object on each line")


class _Window:
    """A place in a file, after which at least the longest entry has been read."""

    def __init__(self, file: TextIO, path: str) -> None:
        self._file, self._path, self._text, self._place, self._ended, self.line = file, path, "", 0, False, 1

    def following(self) -> str:
        """Go to the next character that is no space. At the end, it is empty."""
        while True:
            if not self._ended and len(self._text) - self._place <= MOST_CHARACTERS:
                more = self._file.read(2 * MOST_CHARACTERS)
                self._text, self._place, self._ended = self._text[self._place :] + more, 0, not more
            elif (space := _SPACE.match(self._text, self._place)) and space[0]:
                self._go(space.end())
            else:
                return self._text[self._place : self._place + 1]

    def take(self, mark: str) -> None:
        if (found := self.following()) != mark:
            raise self.error(f"it is not JSON: expected {mark!r}, found {found or 'the end of the file'!r}")
        self._go(self._place + 1)

    def value(self) -> str:
        start = self._place
        try:
            end = _DECODER.raw_decode(self._text, start)[1]
        except RecursionError:
            raise self.error("its values are nested too deeply to be read") from None
        except json.JSONDecodeError as error:
            self._go(error.pos)
            or_long = "" if self._ended else f", or a row has more than {MOST_CHARACTERS:,} characters"
            raise self.error(f"it is not JSON ({error.msg.removesuffix(' at')}){or_long}") from None
        self._go(end)
        return self._text[start:end]

    def error(self, cause: str) -> FormatError:
        return FormatError(f"{self._path}, line {self.line}: {cause}")

    def _go(self, place: int) -> None:
        self.line += self._text.count("\n", self._place, place)
        self._place = place
