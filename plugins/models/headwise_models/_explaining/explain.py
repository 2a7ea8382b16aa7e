"""Explains scores: of single predictions, of whole answers, and directly through the residual stream."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import exp
from operator import add

import numpy as np

from headwise import ConfigError
from headwise._internal.services import progress
from headwise.ops import Role
from headwise_models._errors import PromptError
from headwise_models._explaining.assembly import Traced, assembled, explanation
from headwise_models._explaining.recorded import RecordedPass, check_explainable
from headwise_models._heads.base import Score, ScoreRequest
from headwise_models._inputs import ModelInput
from headwise_models._options import ExplainOptions
from headwise_models._pipeline import Pipeline
from headwise_models._results.answer import AnswerExplanation, contrasted
from headwise_models._results.circuit import Scores
from headwise_models._results.explanation import Explanation
from headwise_models._running.forward import best_window, checked_reads, inputs_of, positions_needed
from headwise_models._running.generation import answer_requests
from headwise_models._running.memory import alike, pieces
from headwise_models._text.tokenizer import Tokens

_UNIT = "passes through a layer"


def explain(pipeline: Pipeline, requests: Sequence[ScoreRequest], options: ExplainOptions) -> list[Explanation]:
    """Each request, in as few passes as fit in memory."""
    if not requests:
        return []
    requests = [best_window(pipeline, request, options.edit) for request in requests]
    inputs, by_stage = inputs_of(requests), defaultdict[str | None, list[ScoreRequest]](list)
    check_explainable(plan := pipeline.plan(options.edit, inputs))
    read, rows = checked_reads(pipeline, inputs, options.read, options.edit), {x: row for row, x in enumerate(inputs)}
    for request in requests:
        by_stage[request.head.stage].append(request)
    work = [
        ([own[index] for index in piece.items], piece.options or options)
        for own in by_stage.values()
        for piece in pieces(pipeline.engine, [each.inputs for each in own], options, positions_needed(own), plan=plan)
    ]
    found: dict[ScoreRequest, Explanation] = {}
    calls = sum(len(alike(pipeline.engine, inputs_of(own))) for own, _ in work)
    with progress("explaining", 2 * calls * pipeline.engine.layer_count, unit=_UNIT) as step:
        for own, chosen in work:
            edits = plan and plan.select([rows[each] for each in inputs_of(own)])
            with RecordedPass(pipeline, own, chosen, edits, read=read, total_rows=len(inputs), step=step) as recorded:
                by_input = recorded.attribute(scores := recorded.scores(own))
                for score in scores:
                    traced = [recorded.traced(x, by_input[x]) for x in score.request.inputs]
                    found[score.request] = explanation(pipeline, options, score, traced)
    return [found[request] for request in requests]


def trace_answer(
    pipeline: Pipeline, prompt: ModelInput, answer: Tokens, spans: Sequence[Sequence[int]], options: ExplainOptions
) -> tuple[list[Score], list[Traced]]:
    """The score of each token from one forward pass, and a reverse pass for the sum over each span of them."""
    requests = answer_requests(pipeline, prompt, answer)
    (whole,) = requests[0].inputs
    check_explainable(plan := pipeline.plan(options.edit, [prompt], len(requests) - 1))  # as in generation
    read = checked_reads(pipeline, [whole], options.read, options.edit)
    (piece,) = pieces(pipeline.engine, [[whole]], options, len(requests), plan=plan)
    with (
        progress("explaining", (1 + len(spans)) * pipeline.engine.layer_count, unit=_UNIT) as step,
        RecordedPass(pipeline, requests, piece.options or options, plan, read=read, step=step) as recorded,
    ):
        scores = recorded.scores(requests)
        found = [recorded.attribute([scores[i] for i in span])[whole] for span in spans]
        first = recorded.traced(whole, found[0])
        return scores, [first._replace(attribution=each) for each in found]


def explain_answer(
    pipeline: Pipeline,
    prompt: ModelInput,
    answer: Tokens,
    contrast: Tokens | None,
    per_token: bool,
    options: ExplainOptions,
) -> AnswerExplanation:
    if contrast is not None:
        if contrast.ids == answer.ids:
            raise PromptError(f"contrast must differ from the answer, but both are {''.join(answer.texts)!r:.200}")
        if options.read:
            raise ConfigError("read does not go with a contrasted answer, whose two runs have different tokens")
        return contrasted(
            *(explain_answer(pipeline, prompt, each, None, False, options) for each in (answer, contrast))
        )
    indices = range(len(answer.ids))
    scores, traced = trace_answer(pipeline, prompt, answer, [[i] for i in indices] if per_token else [indices], options)
    steps = (explanation(pipeline, options, scores[i], [traced[i].first(len(prompt) + i)]) for i in indices)
    return assembled(
        AnswerExplanation,
        pipeline,
        options,
        scores,
        [traced[0]._replace(attribution=reduce(add, (each.attribution for each in traced)))],
        prompt_length=len(prompt),
        answer_tokens=answer.texts,
        answer_ids=answer.ids,
        probabilities=np.array([exp(score.log_probability or 0.0) for score in scores]),
        steps=list(steps) if per_token else None,
    )


def logit_attribution(pipeline: Pipeline, request: ScoreRequest, options: ExplainOptions) -> Scores:
    """A reverse pass that stops at every writer, so that it follows the residual stream alone."""
    if unknown := pipeline.engine.unknown_layers:
        raise ConfigError(f"logit_attribution needs all that writes to the residual stream, and misses {unknown[0]}")
    (model_input,), options = request.inputs, replace(options, attention="cplrp")  # an output gate is then a constant
    check_explainable(plan := pipeline.plan(options.edit, [model_input]))
    catalog = pipeline.catalog(model_input)
    writers = [e.stage for e in catalog.entries.values() if e.stage.role in (Role.HEADS, Role.MLP_OUTPUT)]
    (piece,) = pieces(pipeline.engine, [[model_input]], options, 1, plan=plan)
    with RecordedPass(
        pipeline, [request], piece.options or options, plan, read=[s.name for s in writers], stops=True
    ) as recorded:
        (score,) = recorded.scores([request])
        found = recorded.attribute([score])[model_input]
    shares, counts = (
        {"input": float(found.tokens.sum(dtype=np.float64)) + found.positions},
        defaultdict[int | None, int](int),
    )
    for stage in (each for each in writers if each.name in found.stages):  # an activation has only the earlier ones
        relevance = found.stages[stage.name].astype(np.float64)
        if stage.role is Role.MLP_OUTPUT:
            shares[f"m{stage.layer}"] = shares.get(f"m{stage.layer}", 0.0) + float(relevance.sum())
            continue
        for share in relevance.sum(axis=(0, 1, 3)).tolist():
            shares[f"a{stage.layer}.h{counts[stage.layer]}"] = share
            counts[stage.layer] += 1
    shares |= {"edits": found.edits} if plan else {}
    shares["biases"] = score.value - sum(shares.values())
    return Scores(
        model=pipeline.name,
        of="nodes",
        method="direct",
        steps=None,
        prompts=1,
        m_clean=score.value,
        m_corrupt=0.0,
        scores={**shares},
    )
