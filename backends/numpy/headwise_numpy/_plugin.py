"""The entry point."""

from headwise import Backend, BackendUnavailableError
from headwise.plugins import BackendInfo, hookimpl


def _create(option: str) -> Backend:
    if option not in ("", "cpu"):
        raise BackendUnavailableError(f"NumPy runs on the CPU alone, got {option!r}")
    from headwise_numpy._backend import NumpyBackend

    return NumpyBackend()


@hookimpl
def headwise_backends() -> list[BackendInfo]:
    return [BackendInfo(name="numpy", create=_create, contract=1, version="0.3.0")]
