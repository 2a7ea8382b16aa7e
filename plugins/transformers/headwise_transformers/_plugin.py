"""The entry point. It imports neither torch nor transformers."""

from typing import Any

from headwise import BackendUnavailableError
from headwise.plugins import hookimpl


def _load(request: Any) -> Any:
    try:
        from headwise_transformers._pipelines import load_pipeline
    except ImportError as error:
        raise BackendUnavailableError(f"the transformers engine cannot be imported: {error}") from error
    return load_pipeline(request)


@hookimpl
def headwise_model_engines() -> list[Any]:
    from headwise_models.engine import EngineInfo

    return [EngineInfo(name="transformers", load=_load)]
