"""What every processor has, and the way to give one a list of prompts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from headwise import ConfigError
from headwise_models._errors import PromptError
from headwise_models._inputs import ModelInput

_T = TypeVar("_T")


class Processor(ABC):
    """Checks a prompt, and turns it into segments that know their way back to the user's characters or pixels.

    Attributes:
        arguments: the keywords that `__call__` takes.
    """

    arguments: tuple[str, ...] = ()

    @abstractmethod
    def __call__(self, prompt: Any, **arguments: Any) -> ModelInput: ...

    @abstractmethod
    def example(self) -> ModelInput:
        """The least that the model can run on, to list its stages."""

    def is_one_prompt(self, prompts: Any) -> bool:
        """As against a list of them."""
        return not isinstance(prompts, list | tuple)


def for_each_prompt(call: Callable[..., _T], prompts: Any, columns: Mapping[str, Sequence[Any] | None]) -> list[_T]:
    """`call(prompt, **entries)` for each prompt, with its entry of each column. An error names its row."""
    if isinstance(prompts, str) or not hasattr(prompts, "__len__"):
        raise ConfigError(f"prompts must be a list of prompts, got a {type(prompts).__name__}; for one, use explain")
    count, found = len(prompts), list[_T]()
    for name, values in columns.items():
        if values is not None and (isinstance(values, str) or not hasattr(values, "__len__") or len(values) != count):
            raise ConfigError(
                f"{name}s must be a list with one entry for each of the {count} prompts, got {values!r:.200}"
            )
    lists = {name: list(values) for name, values in columns.items() if values is not None}
    for row, prompt in enumerate(prompts):
        try:
            found.append(call(prompt, **{name: values[row] for name, values in lists.items()}))
        except PromptError as error:
            raise PromptError(f"prompts[{row}]: {error}") from None
    return found
