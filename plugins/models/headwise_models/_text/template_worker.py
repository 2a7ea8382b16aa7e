"""The program that runs chat templates. It is started as a script, and imports nothing of headwise.

A template is a stranger's program. jinja2's sandbox keeps it from files and from Python's internals, but one expression
such as `9 ** 9 ** 9` can take any time or memory, where no check between steps would see it. A process can be bounded.

A request is a line with a size, and that many bytes from `marshal`, which copies a long text far faster than JSON. An
answer is only text, since a template has had a hand in it: a line with the outcome and a size, and that much UTF-8.
"""

import faulthandler
import json
import marshal
import sys
from contextlib import suppress
from datetime import datetime
from functools import cache, lru_cache
from typing import Any, NoReturn

_LONGEST_MESSAGE = 500


class _Refusal(Exception):
    pass


def _refuse(reason: object) -> NoReturn:
    raise _Refusal(reason)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, *order: Any, **layout: Any) -> str:
    layout |= zip(("separators", "sort_keys"), order, strict=False)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


@cache
def _sandbox() -> Any:
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationTag(Extension):
        """`{% generation %}` marks what to train on, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, "jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = _to_json  # jinja2's own escapes for HTML and sorts keys
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now}
    return sandbox


@lru_cache(8)
def _compiled(program: str) -> Any:
    return _sandbox().from_string(program)


def render(program: str, names: dict[str, Any], most: int) -> tuple[str, str]:
    """The text is cut off one character past `most`."""
    outcome, pieces, size = "unreadable", [], 0
    try:
        template = _compiled(program)
        outcome = "failed"
        for piece in template.generate(names):
            pieces.append(piece[: most + 1 - size])
            if (size := size + len(piece)) > most:
                break
        return "text", "".join(pieces)
    except MemoryError:
        return "memory", ""
    except Exception as error:  # a template can raise whatever Python can
        return "refused" if isinstance(error, _Refusal) else outcome, str(error)[:_LONGEST_MESSAGE]


def _serve(most_bytes: int) -> None:
    _sandbox()
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limit, and a lower one may be in force
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    print("ready", flush=True)
    for size in sys.stdin.buffer:
        seconds, *arguments = marshal.loads(sys.stdin.buffer.read(int(size)))
        faulthandler.dump_traceback_later(seconds, exit=True)  # its thread needs no GIL to end the process
        outcome, text = render(*arguments)
        data = text.encode(errors="surrogatepass")
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.buffer.writelines([f"{outcome} {len(data)}\n".encode(), data])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    _serve(int(sys.argv[1]))
