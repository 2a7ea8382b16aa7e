"""The options of `headwise explain` that make an activation its target."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click
import numpy as np

from headwise import ConfigError, FileError, FormatError
from headwise_models._cli.options import refuse
from headwise_models._heads.activation import Activation

_OPTIONS = {
    "stage": click.option("--stage", metavar="NAME", help="Explain an activation: a stage, or a neuron as m3.n120."),
    "unit": click.option("--unit", type=int, metavar="N", help="Which unit of --stage."),
    "direction": click.option("--direction", metavar="FILE.npy", help="In place of --unit, a vector to project on."),
    "head": click.option("--head", type=int, metavar="N", help="The head of --stage that either is within."),
    "token": click.option(
        "--token", metavar="N", default="-1", help="Its token's index, or max for where it is highest.  [default: -1]"
    ),
}
_OF_A_LOGIT = ("target", "contrast", "score", "at", "at_index", "answer", "generate")


def activation_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """--stage and all that goes with it, as one argument: `activation`, which is None without --stage."""

    @wraps(command)
    def gathered(**arguments: Any) -> Any:
        stage, unit, direction, head, token = map(arguments.pop, _OPTIONS)
        if stage is None:
            refuse("needs --stage", *_OPTIONS)
            return command(activation=None, **arguments)
        refuse("does not go with --stage", *_OF_A_LOGIT, *(f"{name}_column" for name in _OF_A_LOGIT))
        target = Activation(
            stage, unit=unit, direction=direction and _vector(direction), head=head, token=_token(token)
        )
        return command(activation=target, **arguments)

    decorated: Callable[..., Any] = gathered
    for option in reversed(_OPTIONS.values()):
        decorated = option(decorated)
    return decorated


def _token(text: str) -> Any:
    try:
        return text if text == "max" else int(text)
    except ValueError:
        raise ConfigError(f"--token takes an index or max, got {text!r:.80}") from None


def _vector(path: str) -> Any:
    try:
        return np.lib.format.open_memmap(Path(path).expanduser(), "r")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise FormatError(f"{path} is not an array of numbers as numpy.save writes one ({error!s:.200})") from error
