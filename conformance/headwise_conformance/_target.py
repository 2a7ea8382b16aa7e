"""What a run checks, in a form that a worker process can be given."""

import os
import pkgutil
import sys
from typing import NamedTuple

import headwise as hw
from headwise._internal.services import Device
from headwise_conformance._functions.backend import FunctionBackend
from headwise_conformance._functions.libraries import library_of


class Target(NamedTuple):
    """A device; or a function, as `package.module:name`, on that device's arrays."""

    device: Device = None
    function: str | None = None
    convention: str = "headwise"
    dtypes: tuple[str, ...] = ()

    def backend(self) -> hw.Backend:
        if self.function is None:
            return hw.get_backend(self.device)
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())  # as `python -m` does
        try:
            function = pkgutil.resolve_name(self.function)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise hw.ConfigError(
                f"cannot import {self.function!r}, which must be package.module:name ({cause})"
            ) from error
        return FunctionBackend(function, library_of(self.device), self.convention, self.dtypes or None)

    def arguments(self) -> list[str]:
        """The command's arguments that mean the same."""
        words = [str(self.device)]
        if self.function is not None:
            words += ["--function", self.function, "--convention", self.convention]
        return [*words, *(word for dtype in self.dtypes for word in ("--dtype", dtype))]
