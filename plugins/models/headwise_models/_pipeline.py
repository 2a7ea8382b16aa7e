"""A model, as its three parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headwise import ConfigError, Module
from headwise_models._arrays import Flags
from headwise_models._engines.base import Call, Engine
from headwise_models._errors import PromptError
from headwise_models._heads.activation import Activation, ActivationHead
from headwise_models._heads.base import Head, ScoreRequest
from headwise_models._inputs import Batch, ModelInput, masks_of
from headwise_models._options import EXPLAIN_OPTIONS, ExplainOptions
from headwise_models._processors.base import Processor, for_each_prompt
from headwise_models._stages.catalog import Catalog
from headwise_models._stages.edit_plan import EditPlan
from headwise_models._stages.editor import Editor
from headwise_models._stages.edits import Apply, Edits, as_edit_list

PER_PROMPT = ("target", "contrast", "pair", "at", "image", "audio")  # a batch takes a list of each, with an "s"


class UnknownArgumentError(ConfigError, TypeError):
    """A keyword that this model does not take."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline:
    """Explaining, citing, circuits, datasets, evaluation and the diff are all functions of one of these.

    Attributes:
        name: the hub name or folder that it came from.
        task: such as "language model". It chooses the class that `load` returns.
        processor: from a prompt to segments.
        engine: from segments to outputs, signals and new tokens.
        head: from outputs to the number that is explained.
        defaults: of `explain`'s options, where this model's differ.
        digests: what identifies the model in a dataset's results, given whether the run chats and generates.
    """

    name: str
    task: str
    config: Mapping[str, Any]
    processor: Processor
    engine: Engine
    head: Head
    digests: Callable[[bool, bool], dict[str, str]]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    _catalogs: dict[Any, Catalog] = field(default_factory=dict, init=False, repr=False)

    @property
    def arguments(self) -> tuple[str, ...]:
        """The keywords that say what is explained, as against how."""
        compared = ("pair", *(f"pair_{name}" for name in self.processor.arguments if name not in PER_PROMPT))
        return (*self.head.arguments, *self.processor.arguments, *(compared if self.head.compares else ()))

    def split_options(self, given: Mapping[str, Any]) -> tuple[ExplainOptions, dict[str, Any]]:
        """The options of `explain` among some keywords, and the others."""
        if given.get("gamma") and "gamma" not in self.defaults:
            raise ConfigError(f"gamma is for a model that reads images, and {self.name} is a {self.task}; see rules=")
        own = {name: value for name, value in given.items() if name in EXPLAIN_OPTIONS and value is not None}
        return ExplainOptions(**{**self.defaults, **own}), {k: v for k, v in given.items() if k not in EXPLAIN_OPTIONS}

    def process(self, prompt: Any, **arguments: Any) -> ModelInput:
        """An input that has been through here is returned as it is."""
        given = self._checked(arguments, self.processor.arguments)
        return prompt if isinstance(prompt, ModelInput) else self.processor(prompt, **given)

    def process_all(self, prompts: Any, **arguments: Any) -> list[ModelInput]:
        """One prompt, or a list of them with a list for each argument that belongs to a prompt."""
        if isinstance(prompts, ModelInput) or self.processor.is_one_prompt(prompts):
            return [self.process(prompts, **arguments)]
        columns = {name: arguments.pop(f"{name}s", arguments.pop(name, None)) for name in PER_PROMPT}
        return for_each_prompt(lambda prompt, **own: self.process(prompt, **own, **arguments), prompts, columns)

    def request(self, prompt: Any, edit: Edits = (), **arguments: Any) -> ScoreRequest:
        """Check a prompt and what is asked about it, before any work."""
        if isinstance(target := arguments.get("target"), Activation):
            model_input = self.process(prompt, **{**arguments, "target": None})
            return ActivationHead(target, self.catalog(model_input, edit)).request(model_input)
        given = self._checked(arguments, self.arguments)
        asked = {name: given.pop(name) for name in self.head.arguments if name in given}
        if not self.head.compares:
            return self.head.request(self.process(prompt, **given), **asked)
        if "pair" not in given:
            raise PromptError("an embedder explains how alike two inputs are, so it needs pair (--pair)")
        pair, others = given.pop("pair"), {k[5:]: given.pop(k) for k in list(given) if k.startswith("pair_")}
        return self.head.request(self.process(prompt, **given), self.process(pair, **others), **asked)

    def requests(self, prompts: Any, edit: Edits = (), **arguments: Any) -> list[ScoreRequest]:
        """For a list of prompts, with lists such as `targets`."""
        if single := [name for name in PER_PROMPT if arguments.get(name) is not None]:
            raise UnknownArgumentError(f"a batch takes {single[0]}s, with an entry for each prompt, not {single[0]}")
        columns = {name: arguments.pop(f"{name}s", None) for name in PER_PROMPT}
        self._checked(arguments, self.arguments)
        return for_each_prompt(lambda prompt, **own: self.request(prompt, edit, **arguments | own), prompts, columns)

    def catalog(self, model_input: ModelInput | None = None, edit: Edits = ()) -> Catalog:
        """The stages, found by a trial run. An image's size and the modules that `edit` applies both change them."""
        example = self.processor.example() if model_input is None or model_input.input_ids else model_input
        sizes = tuple(tuple(array.shape) for array in example.features.values())
        applies = [e for e in as_edit_list(edit) if isinstance(e, Apply) and isinstance(e.function, Module)]
        if (sizes, ()) not in self._catalogs:
            self._catalogs[sizes, ()] = self._trial(example, [])
        if (key := (sizes, tuple(applies))) not in self._catalogs:
            catalog, done = self._catalogs[sizes, ()], list[Apply]()
            while len(done) < len(applies):  # one may apply to a stage of another's module
                done = [
                    each for index, each in enumerate(applies) if index <= len(done) or each.stage in catalog.entries
                ]
                bare = [Apply(each.stage, each.function) for each in done]
                catalog = self._trial(example, [Editor(EditPlan(bare, catalog, 1, masks_of([example])))])
            for old in [each for each in self._catalogs if each[1]]:  # so that they do not keep their modules alive
                self._catalogs.pop(old, None)
            self._catalogs[key] = catalog
            return catalog
        return self._catalogs[key]

    def plan(self, edit: Edits, inputs: Sequence[ModelInput], later: int = 0) -> EditPlan | None:
        """The checked edits, if there are any. Up to `later` tokens will follow the inputs'."""
        if not (edits := as_edit_list(edit)) or not inputs:
            return None
        masks: list[Flags | None] = masks_of(inputs)
        return EditPlan(edits, self.catalog(inputs[0], edits), len(inputs), masks, later)

    def _trial(self, example: ModelInput, editors: Sequence[Editor]) -> Catalog:
        catalog = Catalog()
        self.engine.forward(Call(batch=Batch.of([example]), observers=[catalog, *editors]))
        return catalog

    def _checked(self, arguments: Mapping[str, Any], known: Sequence[str]) -> dict[str, Any]:
        given = {
            name: value
            for name, value in arguments.items()
            if value is not None and (name, value is False) != ("chat", True)
        }
        if unknown := [name for name in given if name not in known]:
            own = f"; it takes {', '.join(known)}" if known else ""
            raise UnknownArgumentError(f"{unknown[0]} does not go with {self.name}, a {self.task}, in this call{own}")
        return given
