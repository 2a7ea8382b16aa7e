"""Puts a page together from the templates, styles and scripts in this folder.

A kind of page is `KIND.html`, `KIND.css` and, if it has data, `KIND.js`, which calls `startEach(KIND, ...)`. Before
that script come `common.js`, `focus.js`, `tip.js` and any `KIND-*.js`. `parts.html` has the shared macros.
"""

import base64
import hashlib
import re
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from headwise._internal.services import printable
from headwise_models._report.view import AGAINST, FOR
from headwise_models._report.wording import counted, isolated, percent, quoted

_OPACITY = 0.8  # the most at which both black and white text can be read over either colour


def fragment(kind: str, data: dict[str, Any] | None, **values: Any) -> str:
    """The template `kind`, filled with `values`, with its style. With `data`, it has a script, which reads that."""
    return _render(
        "fragment.html",
        kind=kind,
        style=_asset("common.css") + _asset(f"{kind}.css"),
        body=_render(f"{kind}.html", **values),
        data=None if data is None else data | {"colours": [FOR, AGAINST], "opacity": _OPACITY},
        script=_script(kind),
    )


def document(kind: str, title: str, body: str) -> str:
    """A file around a fragment. Its content security policy lets our one script run, and nothing be fetched."""
    script_hash = base64.b64encode(hashlib.sha256(_script(kind).encode()).digest()).decode()
    return _render("page.html", title=title, script_hash=script_hash, body=body)


def _render(template: str, /, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def _without_controls(value: Any) -> Any:
    """Every text that a template writes goes through this. The marks of `isolated` stay."""
    return printable(value, keep="\n\t\u2068\u2069") if type(value) is str else value


def _lines(text: str) -> str:
    return printable(text.replace("\r\n", "\n"), keep="\n\t")


def _tint(strength: float) -> str:
    """Colours are see-through, so that they suit whatever theme lies behind them."""
    red, green, blue = FOR if strength >= 0 else AGAINST
    return f"rgba({red}, {green}, {blue}, {_OPACITY * min(abs(strength), 1):.3f})"


@cache
def _script(kind: str) -> str:
    """One scope around the files, since a notebook runs the script once for each output."""
    own = sorted(file.name for file in files(__package__).iterdir() if re.fullmatch(rf"{kind}(-.+)?\.js", file.name))
    sources = "\n".join(map(_asset, ("common.js", "focus.js", "tip.js", *own)))
    return f'(() => {{\n"use strict";\n{sources}}})();'


@cache
def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=_without_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {f.__name__: f for f in (counted, isolated, percent, printable, quoted)}
    environment.filters |= {"tint": _tint, "lines": _lines}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
