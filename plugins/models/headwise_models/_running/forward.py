"""Forward passes: outputs, scores, and the stages that a caller reads."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import exp
from typing import Any, NamedTuple

import numpy as np

from headwise._internal.checks import whole_number
from headwise._internal.services import progress
from headwise.backend import Array
from headwise_models._arrays import Floats, finite_on_host
from headwise_models._engines.base import Call
from headwise_models._errors import PromptError
from headwise_models._heads.base import Score, ScoreRequest
from headwise_models._heads.logits import LogitHead, NextTokenHead
from headwise_models._inputs import Batch, ModelInput
from headwise_models._pipeline import Pipeline
from headwise_models._results.run import Lens, LensLayer, RunResult
from headwise_models._running.memory import alike, pieces
from headwise_models._stages.activations import MAX_ATTENTION_WEIGHTS, ActivationReader, check_map_size
from headwise_models._stages.catalog import WEIGHT_AXES
from headwise_models._stages.edit_plan import EditPlan
from headwise_models._stages.editor import Editor
from headwise_models._stages.edits import Edits, as_edit_list


class RowOutput(NamedTuple):
    """One input's outputs, (positions, width) or (width,), and the stages that were read, with a batch axis."""

    outputs: Floats
    activations: dict[str, Floats]


def forward(
    pipeline: Pipeline,
    inputs: Sequence[ModelInput],
    plan: EditPlan | None = None,
    *,
    read: Sequence[str] = (),
    last: int | None = None,
    batch_size: int | None = None,
) -> list[RowOutput]:
    """With `last`, only so many final positions of the outputs are given."""
    engine, found = pipeline.engine, dict[int, RowOutput]()
    needed = None if read or (plan and plan.applies) else last
    parts = pieces(engine, [[each] for each in inputs], None, needed, batch_size, plan)
    groups = [[part.items[i] for i in own] for part in parts for own in alike(engine, [inputs[i] for i in part.items])]
    with progress("running", len(groups) * engine.layer_count, unit="layers") as step:
        for rows in groups:
            batch = Batch.of([inputs[row] for row in rows])
            readers = (
                [
                    ActivationReader(
                        pipeline.catalog(inputs[0], plan.edits if plan else ()), read, len(rows), batch.masks
                    )
                ]
                if read
                else []
            )
            observers = [*([Editor(plan.select(rows))] if plan else []), *readers]
            outputs = engine.forward(Call(batch=batch, observers=observers, last=needed, step=step))
            has_tokens = outputs.ndim == 3
            host = finite_on_host(
                engine.backend,
                "outputs",
                outputs[:, -min(last, outputs.shape[1]) :, :] if has_tokens and last else outputs,
            )
            for index, row in enumerate(rows):
                length = len(inputs[row].decoder_input_ids or inputs[row].input_ids)
                own = host[index, -length:] if has_tokens else host[index]
                found[row] = RowOutput(np.array(own), readers[0].activations(index) if readers else {})
    return [found[row] for row in range(len(inputs))]


def scores(
    pipeline: Pipeline, requests: Sequence[ScoreRequest], kind: str | None = None, plan: EditPlan | None = None
) -> list[Score]:
    """With no reverse pass. Requests that share an input share its pass, and `plan` has a row for each such input."""
    inputs = inputs_of(requests)
    outputs = dict(zip(inputs, forward(pipeline, inputs, plan, last=positions_needed(requests)), strict=True))

    def read(request: ScoreRequest) -> Score:
        own = [np.atleast_2d(outputs[each].outputs)[request.positions].astype(np.float64) for each in request.inputs]
        return request.head.score(request, own, kind)

    return [*map(read, requests)]


def best_window(pipeline: Pipeline, request: ScoreRequest, edit: Edits) -> ScoreRequest:
    """The request itself, unless its input is too long to read at once. The prediction is the best of all windows."""
    if len(windows := request.head.windows(request)) == 1 and windows[0] is request:
        return request
    best = _highest(pipeline, request.head.windows(replace(request, targets=(), contrasts=())), edit)
    (predicted_in,) = best.request.inputs
    for window in windows:
        if window.inputs[0].tokens.spans() == predicted_in.tokens.spans():
            return window
    answer = request.head.name(best.prediction_id, predicted_in)
    if not request.targets:
        raise PromptError(f"the contrast must lie in the window of the model's answer, {answer!r:.200}")
    return replace(_highest(pipeline, windows, edit).request, answer_elsewhere=(answer, exp(best.log_probability or 0)))


def _highest(pipeline: Pipeline, windows: Sequence[ScoreRequest], edit: Edits) -> Score:
    if (plan := pipeline.plan(edit, inputs_of(windows))) and plan.names_tokens:
        raise PromptError("this context is read in several windows, so an edit cannot name its tokens; shorten it")
    return max(scores(pipeline, windows, None, plan), key=lambda score: score.value)


def inputs_of(requests: Iterable[ScoreRequest]) -> list[ModelInput]:
    return list(dict.fromkeys(each for request in requests for each in request.inputs))


def positions_needed(requests: Iterable[ScoreRequest]) -> int:
    """How many final positions hold all that the requests read."""
    return max((-request.positions[0] for request in requests), default=1)


def logits(pipeline: Pipeline, batch: Batch, edit: Edits, model_input: ModelInput | None = None) -> Array:
    """The outputs for a caller's own arrays, on the device. Pads may lie anywhere."""
    engine, edits, masks = pipeline.engine, as_edit_list(edit), batch.masks
    plan = EditPlan(edits, pipeline.catalog(model_input, edits), batch.size, masks) if edits else None
    is_plain = all(mask is None or mask.all() for mask in masks)
    if engine.takes_padding or (is_plain and (batch.size == 1 or batch.features or engine.takes_batches)):
        with progress("running", engine.layer_count, unit="layers") as step:
            return engine.forward(Call(batch=batch, observers=[Editor(plan)] if plan else [], step=step))
    calls = (Call(batch=batch.row(i), observers=[Editor(plan.select([i]))] if plan else []) for i in range(batch.size))
    xp, rows, mask = engine.backend.xp, [engine.forward(call)[0] for call in calls], masks[-1]
    if rows[0].ndim == 1 or mask is None:
        return xp.stack(rows)
    places = engine.backend.from_numpy((np.cumsum(mask) * mask.ravel()).astype(np.int64))  # a pad gets zeros
    return xp.reshape(xp.take(xp.concat([xp.zeros_like(rows[0][:1]), *rows]), places, axis=0), (*mask.shape, -1))


def run(pipeline: Pipeline, prompts: Any, read: str | Iterable[str], edit: Edits, **arguments: Any) -> RunResult:
    inputs, edits = pipeline.process_all(prompts, **arguments), as_edit_list(edit)
    sizes = {tuple(array.shape[1:]) for each in inputs if not each.input_ids for array in each.features.values()}
    if not inputs or (len(sizes) > 1 and (read or edits)):
        raise PromptError(f"run takes one or more images that come to one size, got the sizes {sorted(sizes)}")
    names = checked_reads(pipeline, inputs, read, edits)
    last = 1 if isinstance(pipeline.head, NextTokenHead) else None
    rows = forward(pipeline, inputs, pipeline.plan(edits, inputs), read=names, last=last)
    stages = {name: _stacked([row.activations.pop(name) for row in rows]) for name in names}
    outputs = _stacked([row.outputs[None] for row in rows])
    token_axes = {name: pipeline.catalog(inputs[0], edits).resolve(name)[0].token_axes for name in names}
    return RunResult.of(inputs, outputs[:, -1] if last else outputs, stages, token_axes)


def checked_reads(
    pipeline: Pipeline, inputs: Sequence[ModelInput], read: str | Iterable[str], edit: Edits
) -> list[str]:
    if not read:
        return []
    catalog = pipeline.catalog(inputs[0], edit)
    names, length = catalog.matching(read), max(map(len, inputs))
    heads = sum(entry.shape[1] for name in names if (entry := catalog.resolve(name)[0]).stage.axes == WEIGHT_AXES)
    check_map_size(heads * len(inputs) * length**2, MAX_ATTENTION_WEIGHTS, "in memory")
    return names


def lens(pipeline: Pipeline, prompt: Any, top: int, at: Any, edit: Edits, **arguments: Any) -> Lens:
    head, top, inputs = pipeline.head, whole_number("top", top), pipeline.process_all(prompt, **arguments)
    assert isinstance(head, LogitHead)
    if len(inputs) != 1:
        raise PromptError(f"lens takes one prompt, got {len(inputs)}")
    (model_input,), plan, layers = inputs, pipeline.plan(edit, inputs), Lens()
    position, count = (
        -1,
        len(model_input.decoder_input_ids or model_input.input_ids) if isinstance(head, NextTokenHead) else 1,
    )
    if "at" in head.arguments:
        position = head.position(model_input, at)
    elif at is not None and not -count <= (position := whole_number("at", at, -count)) < count:
        raise PromptError(f"at must be a token from {-count} to {count - 1}, got {at}")
    with progress("running", pipeline.engine.layer_count, unit="layers") as step:
        call = Call(batch=Batch.of(inputs), observers=[Editor(plan)] if plan else [], step=step)
        by_layer = pipeline.engine.lens(call, pipeline.catalog(model_input), position)
    for layer, outputs in by_layer.items():
        ids, logs = (
            np.argsort(-outputs, kind="stable")[:top].tolist(),
            head.log_probabilities(outputs.astype(np.float64)),
        )
        shares = [] if logs is None else np.exp(logs[ids]).tolist()
        layers.append(LensLayer(layer, [head.name(index, model_input) for index in ids], ids, shares, outputs))
    return layers


def _stacked(rows: Sequence[Floats]) -> Floats:
    """Along their batch axis, with zeros before those that are shorter on any other."""
    if len(rows) == 1:
        return rows[0]
    size = len(rows[0])
    whole = np.zeros((size * len(rows), *np.max([row.shape[1:] for row in rows], axis=0).astype(int)), rows[0].dtype)
    for index, row in enumerate(rows):
        whole[(slice(index * size, (index + 1) * size), *(slice(-n, None) for n in row.shape[1:]))] = row
    return whole
