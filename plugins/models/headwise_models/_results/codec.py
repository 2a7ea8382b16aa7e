"""Results as plain Python values, and back. The annotations of a result's fields say what to rebuild."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from math import isfinite
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Self, Union, get_args, get_origin, get_type_hints

import numpy as np

from headwise import FileError, FormatError, MissingFileError
from headwise._internal.services import PathLike, replacing

FORMAT_VERSION = 1
NOT_STORED = {"stored": False}  # the metadata of a field that `to_dict` leaves out
_hints = cache(get_type_hints)


class Result:
    """A dataclass that can be stored as JSON.

    A class whose JSON is not just its fields overrides `_to_stored` and `_from_stored`.

    Attributes:
        _noun: what a message calls it.
        _marks: keys that its dicts have, and by which one of a subclass is told from one of its parent.
    """

    _noun: ClassVar[str]
    _marks: ClassVar[tuple[str, ...]]

    def to_dict(self) -> dict[str, Any]:
        """Plain Python values, with the version of their format. `--json` prints them."""
        return {"format_version": FORMAT_VERSION, **encode(self._to_stored())}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`, for every version of the format so far."""
        if not isinstance(stored, Mapping):
            raise FormatError(f"{cls._noun} is read from the dict that to_dict gave, got a {type(stored).__name__}")
        if "error" in stored:
            raise FormatError(f"row {stored.get('row')} of the results holds an error: {stored['error']}")
        if not {"format_version", *cls._marks} <= stored.keys():
            raise FormatError(f"this is not {cls._noun}: it has the keys {list(stored)!r:.200}")
        stored = _upgraded(cls._noun, stored)
        kind = cls._class_of(stored)
        try:
            result: Self = _rebuilt(kind, kind._from_stored(dict(stored)))
            return result._validated()
        except FormatError:
            raise
        except KeyError as error:
            raise FormatError(f"this is {cls._noun} that has no {error.args[0]}") from None
        except (AttributeError, TypeError, ValueError, OverflowError) as error:
            raise FormatError(f"this is {cls._noun} that is damaged: {error}") from None

    def save(self, path: PathLike) -> None:
        """Write `to_dict` as JSON, atomically."""
        with replacing(path) as draft:
            draft.write_text(json.dumps(self.to_dict()) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote, or what a command printed with `--json`."""
        try:
            stored = json.loads(Path(path).expanduser().read_bytes())
        except OSError as error:
            kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
            raise kind(f"cannot read {path}: {error.strerror or error}") from error
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is not JSON, or is cut short: {error}") from None
        return cls.from_dict(stored)

    def _to_stored(self) -> dict[str, Any]:
        return _stored_fields(self)

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> dict[str, Any]:
        return stored

    @classmethod
    def _class_of(cls, stored: Mapping[str, Any]) -> Any:
        return cls

    def _validated(self) -> Self:
        """JSON may have been edited, and keeps no shape for an empty array."""
        return self


def _upgraded(noun: str, stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """The one step from an earlier format to today's. A field that was added within a version has a default."""
    if (version := stored["format_version"]) != FORMAT_VERSION:
        raise FormatError(
            f"this is {noun} of format version {version!r}, and this headwise reads versions up to {FORMAT_VERSION}; "
            "upgrade headwise"
        )
    return stored


def encode(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Result):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {str(key): encode(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [encode(entry) for entry in value]
    return encode(_stored_fields(value)) if is_dataclass(value) else value


def _stored_fields(value: Any) -> dict[str, Any]:
    return {member.name: getattr(value, member.name) for member in fields(value) if member.metadata.get("stored", True)}


def _rebuilt(kind: Any, stored: Mapping[str, Any]) -> Any:
    """Keys that are no field are passed over."""
    given = {}
    for member in fields(kind):
        if member.name in stored and member.metadata.get("stored", True):
            try:
                given[member.name] = _decode(_hints(kind)[member.name], stored[member.name])
            except FormatError:
                raise
            except (TypeError, ValueError) as error:
                raise FormatError(f"the stored {member.name} is damaged: {error}") from None
        elif member.default is MISSING and member.default_factory is MISSING:
            raise KeyError(member.name)
    return kind(**given)


def _decode(hint: Any, value: Any) -> Any:
    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):  # with None, or of a number and an array
        others = [part for part in parts if part is not NoneType]
        return None if value is None and NoneType in parts else _decode(others[-isinstance(value, list)], value)
    if origin is Literal:
        if value not in parts:
            raise ValueError(f"{value!r:.40} is none of {parts}")
        return value
    if hint in (str, int, float, bool):
        if not isinstance(value, (int, float) if hint is float else hint) or (hint is float and not isfinite(value)):
            raise TypeError(
                f"{value!r:.40} is not {'a finite number' if hint is float else f'of type {hint.__name__}'}"
            )
        return hint(value)
    if origin in (list, tuple):
        if not isinstance(value, list | tuple):
            raise TypeError(f"{value!r:.40} is not a list")
        kinds = parts if origin is tuple and ... not in parts else parts[:1] * len(value)
        return origin(_decode(kind, entry) for kind, entry in zip(kinds, value, strict=True))
    if origin is dict or is_dataclass(hint):
        if not isinstance(value, Mapping):
            raise TypeError(f"{value!r:.40} is not an object")
        if origin is dict:
            return {parts[0](key): _decode(parts[1], entry) for key, entry in value.items()}
        return hint.from_dict(value) if isinstance(hint, type) and issubclass(hint, Result) else _rebuilt(hint, value)
    array = np.array(value)
    if array.dtype.kind not in "bif" or not array.ndim or not np.isfinite(array).all():
        raise ValueError(f"{value!r:.40} is not an array of finite numbers")
    if "floating" not in str(hint):
        return array if array.size else array.astype(bool if "bool" in str(hint) else int)
    with np.errstate(over="ignore"):
        narrow = array.astype(np.float32)  # what came from float32 goes back to it, so that sums round as they did
    return narrow if np.array_equal(narrow, array) else array.astype(np.float64)
