"""An explanation as HTML: a whole page, or the same inside a notebook.

The text and the heads are coloured here, so that they show where scripts do not run. `report.js` does the rest.
"""

import base64
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
import numpy as np

from headwise.services import printable
from headwise_models._explaining.explanation import Evidence
from headwise_models._explaining.scores import Floats
from headwise_models._report.view import AGAINST, FOR, Report, View, colour, largest


def fragment(evidence: Evidence) -> str:
    report = Report(evidence)
    word_of_piece = np.searchsorted(Report(evidence, words=True).starts, report.starts, side="right") - 1
    data = {
        "colours": [FOR, AGAINST],
        "texts": [printable(text) for text in report.texts],
        "starts": report.starts,
        "words": word_of_piece.tolist(),
        "promptPieces": report.prompt_pieces,
        "views": [_view_data(report, view) for view in (report.whole, *report.steps)],
    }
    return _template("report.html").render(
        report=report, e=evidence, view=report.whole, data=data, style=_asset("report.css"), script=_asset("report.js")
    )


def page(evidence: Evidence) -> str:
    """Its content security policy lets our one script run, and nothing be fetched."""
    script_hash = base64.b64encode(hashlib.sha256(_asset("report.js").encode()).digest()).decode()
    title = Report(evidence).whole.summary
    return _template("page.html").render(title=title, script_hash=script_hash, body=fragment(evidence))


def _view_data(report: Report, view: View) -> dict[str, Any]:
    attention = report.attention(view)
    return {
        "summary": view.summary,
        "account": view.account,
        "seen": view.seen,
        "relevance": _rounded(view.relevance),
        "layers": _rounded(view.layers),
        "heads": _rounded(view.heads),
        "attention": attention and [None if layer is None else _rounded(layer) for layer in attention],
    }


def _rounded(values: Floats) -> Any:
    """Four decimals, or as many more as keep four digits of the largest value."""
    return values.astype(np.float64).round(max(4, 3 - int(np.floor(np.log10(largest(values)))))).tolist()


@cache
def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


@cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"printable": printable, "largest": largest, "rgb": lambda value: f"rgb{colour(value)}"}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(_asset(name))
