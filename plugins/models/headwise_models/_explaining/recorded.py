"""One forward pass over some inputs, from which any number of scores can be explained."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from headwise import ConfigError, LRPConfig, Module
from headwise.ops import Observer, Pass
from headwise_models._arrays import Floats
from headwise_models._engines.base import Call, Recording, Seed
from headwise_models._explaining.assembly import Traced
from headwise_models._explaining.attribution import Attribution, attributions
from headwise_models._heads.base import Score, ScoreRequest
from headwise_models._inputs import Batch, ModelInput
from headwise_models._options import ExplainOptions
from headwise_models._pipeline import Pipeline
from headwise_models._running.forward import inputs_of, positions_needed
from headwise_models._running.memory import alike
from headwise_models._stages.activations import ActivationReader, AttentionMaps, StopAt
from headwise_models._stages.catalog import LOGITS
from headwise_models._stages.edit_plan import EditPlan
from headwise_models._stages.editor import Editor
from headwise_models._stages.relevance import RelevanceSums


def check_explainable(plan: EditPlan | None) -> None:
    if plan is not None and LOGITS in plan.changes:
        raise ConfigError("an explanation starts from the logits, so it cannot edit them; edit an earlier stage")
    if plan is not None:
        plan.check_causal()
    for edit in plan.applies if plan else ():
        if not isinstance(edit.function, Module):
            raise ConfigError(
                f"{edit!r} cannot be explained, since a plain function has no relevance rule; give a headwise module"
            )


class RecordedPass:
    """The end of a `with` block frees its activations. The requests must all read one stage, or the model's outputs.

    Args:
        plan: with a row for each of the requests' inputs.
        read: checked names of stages. If it `stops`, relevance goes no further back than those.
        observers: they see the pass before anything else does.
        total_rows: of the whole call, of which this may be a piece.
        step: called once for each block, in each direction.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        requests: Sequence[ScoreRequest],
        options: ExplainOptions,
        plan: EditPlan | None = None,
        *,
        read: Sequence[str] = (),
        stops: bool = False,
        observers: Sequence[Observer] = (),
        true_gradient: bool = False,
        total_rows: int | None = None,
        step: Callable[[], None] = lambda: None,
    ) -> None:
        self._options, engine, inputs, stage = options, pipeline.engine, inputs_of(requests), requests[0].head.stage
        catalog = pipeline.catalog(inputs[0], options.edit) if read or stage else None
        until = catalog.entries[stage].stage if catalog and stage else None
        needs_all = read or stage or options.attention_maps or (plan and plan.applies)
        self._groups: list[_Group] = []
        self._token_axes = {name: catalog.resolve(name)[0].token_axes for name in read} if catalog else {}
        self._unit_counts = {name: catalog.unit_count(name) for name in read} if catalog else {}
        for rows in alike(engine, inputs):
            group = _Group(pipeline, [inputs[row] for row in rows], plan and plan.select(rows), step)
            if read and catalog:
                group.reader = ActivationReader(catalog, read, len(rows), group.batch.masks, stops)
            if options.attention_maps:
                group.maps = AttentionMaps(engine.layer_count, total_rows or len(inputs), group.lengths())
            # The sums are of a stage as it was before its edit, and a read is of what the edit made.
            own = [
                *observers,
                group.maps,
                group.sums,
                group.editor,
                group.reader,
                until and StopAt(until, len(rows)),
            ]
            last = None if needs_all else positions_needed(requests)
            call = Call(batch=group.batch, observers=[*filter(None, own)], last=last, until=until, step=step)
            call = replace(call, linked_layers=plan.linked_layers) if plan else call
            group.recording = engine.record(call, options, true_gradient)
            if group.reader:
                group.reader.check_reached(options.read)
            self._groups.append(group)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._groups.clear()

    def scores(self, requests: Sequence[ScoreRequest]) -> list[Score]:
        outputs: dict[tuple[ModelInput, int], Floats] = {}
        for group in self._groups:
            places = [
                (x, at) for request in requests for x in request.inputs if x in group.rows for at in request.positions
            ]
            found = group.recording.outputs([group.rows[x] for x, _ in places], [at for _, at in places])
            outputs |= zip(places, found, strict=True)

        def score(request: ScoreRequest) -> Score:
            own = [np.array([outputs[each, at] for at in request.positions], np.float64) for each in request.inputs]
            return request.head.score(request, own, self._options.score)

        return [*map(score, requests)]

    def attribute(
        self, scores: Sequence[Score], config: LRPConfig | None = None, kind: Pass | None = None
    ) -> dict[ModelInput, Attribution]:
        """One reverse pass, for the sum of `scores`. By default, the options say which."""
        kind = kind or (Pass.MODIFIED_GRADIENT if self._options.exact is None else Pass.RELEVANCE)
        found: dict[ModelInput, Attribution] = {}
        for group in self._groups:
            seeds = [
                Seed(group.rows[each], position, weights, score.kind == "centered")
                for score in scores
                for each, by_position in zip(score.request.inputs, score.weights, strict=True)
                for position, weights in zip(score.request.positions, by_position, strict=True)
                if each in group.rows and weights.any()
            ]
            found |= zip(group.rows, group.reverse(seeds, kind, config or self._options.config), strict=True)
        return found

    def traced(self, model_input: ModelInput, attribution: Attribution) -> Traced:
        seen = self.activations(model_input), self.attention_maps(model_input)
        return Traced(model_input, attribution, *seen, self._token_axes, self._unit_counts)

    def activations(self, model_input: ModelInput) -> dict[str, Floats]:
        group = next(group for group in self._groups if model_input in group.rows)
        return group.reader.activations(group.rows[model_input]) if group.reader else {}

    def attention_maps(self, model_input: ModelInput) -> list[Floats | None] | None:
        group = next(group for group in self._groups if model_input in group.rows)
        if group.maps is None:
            return None
        row = group.rows[model_input]
        real = np.concatenate([mask[row] for mask in group.batch.masks if mask is not None])
        return [
            x if x is None else x[row] if real.all() else x[row][:, real][:, :, real] for x in group.maps.by_layer()
        ]


class _Group:
    """The inputs of one call of the engine, with its observers."""

    recording: Recording

    def __init__(
        self, pipeline: Pipeline, inputs: Sequence[ModelInput], plan: EditPlan | None, step: Callable[[], None]
    ):
        self.rows, self.batch, self._backend = (
            {each: row for row, each in enumerate(inputs)},
            Batch.of(inputs),
            pipeline.engine.backend,
        )
        self.sums, self.editor = RelevanceSums(len(inputs), step), Editor(plan) if plan else None
        self.reader: ActivationReader | None = None
        self.maps: AttentionMaps | None = None

    def lengths(self) -> list[int]:
        if any(mask is None for mask in self.batch.masks):
            raise ConfigError("attention_maps are for tokens; for an image or a sound, read a layer's 'weights' stage")
        return [mask.shape[1] for mask in self.batch.masks if mask is not None]

    def reverse(self, seeds: Sequence[Seed], kind: Pass, config: LRPConfig) -> list[Attribution]:
        absorbed = self.editor.absorbed if self.editor else []
        for left_over in (self.sums.stages, self.sums.softmax, absorbed):
            left_over.clear()
        inputs = self.recording.reverse(seeds, kind, config)
        stages = self.reader.pop_relevance() if self.reader else []
        return attributions(self._backend, list(self.rows), self.batch.masks, inputs, self.sums, absorbed, stages)
