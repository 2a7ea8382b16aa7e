"""Results as plain Python values, and back. The annotations of a result's fields say what to rebuild."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

import numpy as np

from headwise import FormatError

FORMAT_VERSION = 1
_Result = TypeVar("_Result")
_hints = cache(get_type_hints)
KINDS: dict[str, Any] = {}  # by a key that only its dicts have, each class of result other than the plain one


def plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [plain(entry) for entry in value]
    if hasattr(value, "to_dict"):
        return value.to_dict()
    return {name: plain(entry) for name, entry in vars(value).items()} if is_dataclass(value) else value


def check_stored(stored: object) -> None:
    if not isinstance(stored, Mapping):
        raise FormatError(f"an explanation is read from the dict that to_dict gave, got a {type(stored).__name__}")
    if "error" in stored:
        raise FormatError(f"row {stored.get('row')} of the results holds an error: {stored['error']}")
    if "relevance" not in stored or "format_version" not in stored:
        raise FormatError(f"this is not an explanation: it has the keys {list(stored)!r:.200}")
    if (version := stored["format_version"]) != FORMAT_VERSION:
        raise FormatError(
            f"the explanation has format version {version!r}, and this headwise reads versions up to {FORMAT_VERSION}; "
            "upgrade headwise"
        )


def rebuilt(kind: type[_Result], stored: Mapping[str, Any], **given: Any) -> _Result:
    """A field that was added after `stored` was written keeps its default. Keys that are no field are passed over."""
    for member in fields(kind):  # type: ignore[arg-type]
        if (name := member.name) in given:
            continue
        if name in stored:
            try:
                given[name] = _value(_hints(cast(type, kind))[name], stored[name])
            except FormatError:
                raise
            except (TypeError, ValueError) as error:
                raise FormatError(f"the explanation's {name} is damaged: {error}") from None
        elif member.default is MISSING and member.default_factory is MISSING:
            raise FormatError(f"the explanation has no {name}")
    return kind(**given)


def _value(hint: Any, value: Any) -> Any:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        others = [part for part in parts if part is not NoneType]
        return value if len(others) > 1 or (value is None and NoneType in parts) else _value(others[0], value)
    if hint in (str, int, float, bool):
        if not isinstance(value, (int, float) if hint is float else hint):
            raise TypeError(f"{value!r:.40} is not of type {hint.__name__}")
        return hint(value)
    if origin in (list, tuple):
        if not isinstance(value, list | tuple):
            raise TypeError(f"{value!r:.40} is not a list")
        kinds = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
        return origin(_value(kind, entry) for kind, entry in zip(kinds, value, strict=True))
    if hasattr(hint, "from_dict"):
        return hint.from_dict(value)
    if isinstance(hint, type) and is_dataclass(hint):
        return rebuilt(hint, dict(value))
    if getattr(origin, "__name__", None) not in ("ndarray", "NDArray"):
        return value
    array = np.array(value)
    if array.dtype.kind not in "bif" or not array.ndim or not np.isfinite(array).all():
        raise ValueError(f"{value!r:.40} is not an array of finite numbers")
    if "floating" not in str(hint):
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32)  # what came from float32 goes back to it, so that sums round as they did
    return narrow if np.array_equal(narrow, array) else array.astype(np.float64)
