"""Turns a batch of rows into lines of results, and says what those results depend on."""

import dataclasses
import hashlib
import json
import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from headwise import ConfigError, LRPConfig, Module
from headwise.ops import Rule
from headwise_models._datasets.choices import CHOICE_OPTIONS, Choices
from headwise_models._datasets.prompt_file import Row
from headwise_models._datasets.results import result_line
from headwise_models._errors import NumericError, PromptError
from headwise_models._heads.activation import Activation, ActivationHead
from headwise_models._heads.base import ScoreRequest
from headwise_models._heads.logits import LabelHead, LogitHead
from headwise_models._models.base import TextModel
from headwise_models._models.language import LanguageModel
from headwise_models._options import ExplainOptions
from headwise_models._pipeline import PER_PROMPT, Pipeline

_PER_ROW = ("target", "contrast", "pair", "at")
_ANSWER_DEFAULTS = {"max_new_tokens": 32, "settings": None, "per_token": True}


def check_reads_text(model: Any) -> None:
    if not isinstance(model, TextModel):
        raise ConfigError(f"model must be a loaded language model, or another that reads text, got {model!r}")


def check_chats(model: Any, template_args: Any, prompt: Any = "a") -> dict[str, Any]:
    """Return the options that make a question a chat."""
    if "chat" not in model.pipeline.arguments:
        raise ConfigError(f"chat needs a language model, got {model!r}")
    options = {"chat": True, "template_args": template_args}
    model.pipeline.process(prompt, **options)
    return options


class RowExplainer:
    """`options` are those of `model.explain`, or of `model.explain_answer` if they ask for an answer.

    Attributes:
        run: whatever the results depend on, apart from the rows. Each line of results holds it.
    """

    def __init__(self, model: Any, ids: bool, options: Mapping[str, Any]) -> None:
        check_reads_text(model)
        given = {name: value for name, value in options.items() if value is not None}
        self._model, self.choices = model, Choices(given, ids, model.pipeline.head.noun)
        self._system = given.get("system")
        self._answers = bool(given.keys() & {"answer", "answer_column", "max_new_tokens"})
        if self._answers and not isinstance(model, LanguageModel):
            raise ConfigError(f"an answer needs a language model, got {model!r}")
        if self._answers and "target" in self.choices.asked:
            raise ConfigError("an answer's tokens are its targets, so it takes no target")
        pipeline: Pipeline = model.pipeline
        is_activation, of_prompt = (
            isinstance(given.get("target"), Activation),
            [n for n in pipeline.arguments if n not in PER_PROMPT],
        )
        defaults = dict.fromkeys(of_prompt) | vars(ExplainOptions()) | (_ANSWER_DEFAULTS if self._answers else {})
        self._options = {name: value for name, value in given.items() if name in defaults}
        own = (*CHOICE_OPTIONS, "system") if "chat" in defaults else CHOICE_OPTIONS
        if unknown := [k for k, v in given.items() if k not in (*defaults, *own) and v is not False]:
            raise ConfigError(f"{unknown[0]} is not an option here; the options are {', '.join(defaults)}")
        self._per_row = [name for name in _PER_ROW if name in self.choices.asked]
        if unfit := [name for name in self._per_row if name not in (*pipeline.arguments, *["target"] * is_activation)]:
            raise ConfigError(f"{unfit[0]} is not an option for {model!r}")
        if lacking := [name for name in pipeline.head.required if name not in self._per_row and not is_activation]:
            raise ConfigError(
                f"{model!r} needs {lacking[0]}_column (--{lacking[0]}-column), or one {lacking[0]} for all"
            )
        # What is wrong for every row is said once, here.
        chats = bool(given.get("chat") or given.get("template_args")) or self._system is not None
        self._chat = check_chats(model, given.get("template_args"), self._prompt(Row(0, 0, "a", {}))) if chats else {}
        self._of_prompt = {name: given[name] for name in of_prompt if name in given} | self._chat
        self._edit = pipeline.split_options(self._options)[0].edit
        target, contrast = self.choices.shared["target"], None if self._answers else self.choices.shared["contrast"]
        if isinstance(target, Activation):
            ActivationHead(target, pipeline.catalog(None, self._edit))
        elif isinstance(head := pipeline.head, LogitHead):
            head.choices(target, contrast)
            if head.activation != "softmax" and isinstance(head, LabelHead) and len(head.labels) > 1:
                given.setdefault("score", "logit")
        defaults["score"] = "centered"  # what results that name no score have
        # Defaults are left out, so that an option which is added later does not set old results apart.
        settings = {k: v for k, v in given.items() if k == "max_new_tokens" or not _is_default(v, defaults.get(k))}
        settings.pop("recompute", None)
        if "rules" in settings:  # their order counts
            settings["rules"] = list(settings["rules"].items())
        settings = json.loads(json.dumps({"dtype": model.dtype, **settings}, default=_plain, sort_keys=True))
        self.run = {**pipeline.digests(chats, self._answers), "options": settings}

    def count_tokens(self, row: Row) -> int:
        """It raises for a row that the model cannot take, so that the row spoils no batch."""
        chosen = self.choices.of(row) | ({"contrast": None} if self._answers else {})
        return sum(map(len, self._request(self._prompt(row), chosen).inputs))

    def lines(self, rows: Sequence[Row]) -> list[tuple[int, str, str | None]]:
        """For each row: its number, its line of results, and the message if it is a bad one."""
        if rows[0].error is not None:
            return [self._bad(row, str(row.error)) for row in rows]
        if self._answers and len(rows) > 1:
            return [line for row in rows for line in self.lines([row])]
        try:
            found = self._explain([self._prompt(row) for row in rows], [self.choices.of(row) for row in rows])
            return [(r.number, result_line(r, e.to_dict(), self.run), None) for r, e in zip(rows, found, strict=True)]
        except (PromptError, NumericError) as error:
            cause = str(error)
        except Exception as error:
            if not _is_out_of_memory(error):
                raise
            cause = f"it ran out of memory; try --recompute, or a shorter prompt ({error!s:.200})".removesuffix(" ()")
            traceback.clear_frames(error.__traceback__)  # they hold the arrays
        if len(rows) == 1:
            return [self._bad(rows[0], cause)]
        return self.lines(rows[: len(rows) // 2]) + self.lines(rows[len(rows) // 2 :])

    def _prompt(self, row: Row) -> Any:
        if self._system is None:
            return row.prompt
        if not isinstance(row.prompt, str):
            raise PromptError("a system message goes with a prompt that is a text")
        return [{"role": "system", "content": self._system}, {"role": "user", "content": row.prompt}]

    def _request(self, prompt: Any, chosen: Mapping[str, Any]) -> ScoreRequest:
        own = {name: chosen[name] for name in self._per_row}
        request: ScoreRequest = self._model.pipeline.request(prompt, self._edit, **own, **self._of_prompt)
        return request

    def _explain(self, prompts: Sequence[Any], choices: Sequence[Mapping[str, Any]]) -> Any:
        """A row whose contrast turns out to be its prediction is explained without it."""
        unsure = [i for i, chosen in enumerate(choices) if chosen["target"] is None and chosen["contrast"] is not None]
        try:
            return self._as_chosen(prompts, choices)
        except PromptError:
            if not unsure:
                raise
        found = self._as_chosen(prompts, [{**c, "contrast": None} if i in unsure else c for i, c in enumerate(choices)])
        if others := [i for i in unsure if not self._is_contrast(found[i], prompts[i], choices[i])]:
            again = self._as_chosen([prompts[i] for i in others], [choices[i] for i in others])
            for index, explanation in zip(others, again, strict=True):
                found[index] = explanation
        return found

    def _is_contrast(self, e: Any, prompt: Any, chosen: Mapping[str, Any]) -> bool:
        if self._answers:
            return chosen["contrast"] in (e.answer, e.answer_ids)
        contrasts = self._request(prompt, chosen).contrasts  # a span's id is another in each window
        return e.prediction_id in contrasts or (e.target_kind == "answer" and e.prediction == chosen["contrast"])

    def _as_chosen(self, prompts: Sequence[Any], choices: Sequence[Mapping[str, Any]]) -> Any:
        if self._answers:
            answer, contrast = choices[0]["answer"], choices[0]["contrast"]
            contrast = [contrast] if isinstance(contrast, int) else contrast
            return [self._model.explain_answer(prompts[0], answer, contrast=contrast, **self._options)]
        lists = {f"{name}s": [chosen[name] for chosen in choices] for name in self._per_row}
        return self._model.explain_batch(prompts, **lists, **self._options)

    def _bad(self, row: Row, error: str) -> tuple[int, str, str]:
        return row.number, result_line(row, {"line": row.line, "error": error}, self.run), f"line {row.line}: {error}"


def _is_out_of_memory(error: Exception) -> bool:
    """NumPy and CuPy's pool raise a MemoryError. torch and the GPU libraries raise a RuntimeError that says so."""
    says = re.search("out.?of.?memory|can.t allocate|not enough memory|bad_alloc|alloc_failed", repr(error), re.I)
    return isinstance(error, MemoryError) or bool(isinstance(error, RuntimeError) and says)


def _is_default(value: Any, default: Any) -> bool:
    if isinstance(value, list | tuple) and isinstance(default, list):
        return not value
    return (value is False and default is None) or (isinstance(value, str | int | float) and value == default)


def _digest(arrays: Sequence[Any]) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:32]


def _plain(value: Any) -> Any:
    if isinstance(value, Rule):
        return {"rule": type(value).__qualname__, **vars(value)}
    if isinstance(value, Module):
        arrays = [*value.state_dict().values(), np.array([json.dumps(getattr(value, "config", None), default=str)])]
        return {"module": type(value).__qualname__, "weights": _digest(arrays)}
    if isinstance(value, Activation) and value.direction is not None:  # every line holds this
        return vars(value) | {"direction": _digest([value.direction])}
    if isinstance(value, LRPConfig):
        return value.to_dict()
    if isinstance(value, Mapping):
        return dict(value)
    if callable(value):
        raise ConfigError("a plain function has no relevance rule, so it cannot be explained; give a headwise module")
    return vars(value) if dataclasses.is_dataclass(value) else value.tolist()
