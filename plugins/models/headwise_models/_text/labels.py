"""Finds the label that a user means."""

import difflib
import unicodedata
from collections.abc import Sequence
from numbers import Integral

from headwise_models._errors import PromptError

_MOST_SHOWN = 8


def label_index(labels: Sequence[str], name: str, label: object) -> int:
    """`label` is an index, or a name in any letter case, or one of a name's synonyms, which commas separate."""
    if isinstance(label, Integral) and not isinstance(label, bool):
        if not 0 <= int(label) < len(labels):
            raise PromptError(f"{name} is the index {label}, outside the labels (0 to {len(labels) - 1})")
        return int(label)
    if not isinstance(label, str) or not (wanted := folded(label)):
        raise PromptError(f"{name} must be the name or the index of a label, got {label!r}")
    synonyms = [[folded(part) for part in text.split(",")] for text in labels]
    found = (
        [index for index, text in enumerate(labels) if text == label]
        or [index for index, text in enumerate(labels) if folded(text) == wanted]
        or [index for index, parts in enumerate(synonyms) if wanted in parts]
    )
    if len(found) == 1:
        return found[0]
    if found:
        raise PromptError(f"{name} {label!r} fits {len(found)} labels, {_listed(labels, found)}; give the index")
    if wanted.isdecimal() and len(wanted) < 20:  # a command line and a spreadsheet have only text
        return label_index(labels, name, int(wanted))
    if len(labels) <= _MOST_SHOWN:
        raise PromptError(f"{name} {label!r} is not a label; the labels are {_listed(labels, range(len(labels)))}")
    close = set(difflib.get_close_matches(wanted, [part for parts in synonyms for part in parts], cutoff=0.75))
    near = [i for i, parts in enumerate(synonyms) if any(p in close or f" {wanted} " in f" {p} " for p in parts)]
    hint = f"the nearest are {_listed(labels, near)}" if near else "they are in id2label of config.json"
    raise PromptError(f"{name} {label!r} is not one of the {len(labels)} labels; {hint}")


def folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())


def _listed(labels: Sequence[str], indices: Sequence[int]) -> str:
    shown = ", ".join(f"{labels[index]!r} ({index})" for index in indices[:_MOST_SHOWN])
    return shown + (f" and {len(indices) - _MOST_SHOWN} more" if len(indices) > _MOST_SHOWN else "")
