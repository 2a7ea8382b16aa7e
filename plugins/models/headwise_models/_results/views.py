"""How a result reaches its page and its plot. `_report.output` registers them, so results import none of it."""

from functools import singledispatch
from typing import Any

from headwise._internal.services import PathLike, replacing


@singledispatch
def page(result: object, whole: bool, **options: Any) -> str:
    """A whole document, or a fragment for a notebook."""
    raise TypeError(f"a {type(result).__name__} has no page")


@singledispatch
def plot(result: object, **options: Any) -> bytes:
    """As PNG."""
    raise TypeError(f"a {type(result).__name__} has no plot")


class HasPage:
    def save_html(self, path: PathLike, **options: Any) -> None:
        """Write one interactive page that needs no other file and no network, atomically."""
        with replacing(path) as draft:
            draft.write_bytes(page(self, True, **options).encode())

    def _repr_html_(self) -> str:
        return page(self, False)


class HasPlot:
    def save_png(self, path: PathLike, **options: Any) -> None:
        """Draw it, atomically."""
        with replacing(path) as draft:
            draft.write_bytes(plot(self, **options))
