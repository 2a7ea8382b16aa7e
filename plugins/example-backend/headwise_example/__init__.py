"""The entry point. headwise imports it at every start, so the array library waits until the device is asked for."""

from headwise import Backend, BackendUnavailableError
from headwise.plugins import BackendInfo, hookimpl


def _create(option: str) -> Backend:
    if option:
        raise BackendUnavailableError(f"it takes nothing after a colon, got {option!r}")
    from headwise_example._backend import ExampleBackend

    return ExampleBackend()


@hookimpl
def headwise_backends() -> list[BackendInfo]:
    return [BackendInfo(name="example", create=_create, contract=1, version="0.1.0")]
