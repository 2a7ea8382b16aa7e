"""The cases that a device failed, kept between runs in the user's cache folder."""

import json
import os
import warnings
from pathlib import Path
from urllib.parse import quote

import headwise as hw
from headwise._internal.services import replacing
from headwise_conformance._results import Report
from headwise_conformance._selection import by_name

_FORMAT_VERSION = 1


def needed(report: Report) -> list[str]:
    """The names of the failed cases, each after the earlier ones that it needs."""
    names: list[str] = []
    for index, result in enumerate(report.results):
        if result.status in ("failed", "stale") and result.group != "expected_failures":
            everything = result.alone is False and not result.after
            names += [each.name for each in report.results[:index]] if everything else result.after
            names = list(dict.fromkeys([*names, result.name])) if everything else [*names, result.name]
    return list(dict.fromkeys([*names, *(report.interrupted or ())]))


def recall(device: str) -> list[str]:
    path = _path(device)
    try:
        kept = json.loads(path.read_bytes())
        return [str(name) for name in kept["cases"]] if kept["format_version"] == _FORMAT_VERSION else []
    except (OSError, ValueError, KeyError, TypeError):
        return []


def remember(device: str, report: Report) -> None:
    """Failures of earlier runs stay until a run has them again."""
    ran, before, path = {result.name for result in report.results}, recall(device), _path(device)
    names = list(
        dict.fromkeys(
            [
                *needed(report),
                *(name for name in before if name not in ran and (by_name(name) or name.startswith("model/"))),
            ]
        )
    )
    if names == before:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(json.dumps({"format_version": _FORMAT_VERSION, "cases": names}), encoding="utf-8")
    except (OSError, hw.HeadwiseError) as error:
        warnings.warn(f"--last-failed will not know of this run: {error}", stacklevel=1)


def _path(device: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return folder / "headwise" / "conformance" / f"{quote(device.strip().lower(), safe='')}.json"
