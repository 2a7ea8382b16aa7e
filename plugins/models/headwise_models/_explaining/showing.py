"""The one place where a result reaches for what draws it."""

from typing import Any


def views() -> Any:
    """`_report.output`. It is made of functions of results, so it is imported only now."""
    from headwise_models._report import output

    return output
