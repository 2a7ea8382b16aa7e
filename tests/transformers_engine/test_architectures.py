"""Every causal architecture of transformers is explained rightly, or refused by name. CI has a seeded sample."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from headwise import HeadwiseError
from headwise_models import Set, load
from headwise_torch import relevance
from support import relative_error
from transformers_engine.tiny_architectures import ADDS_CONSTANTS, ARCHITECTURES, NotBuiltError, tiny_ids, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")
REFUSED = {"reformer": "_ReversibleFunction", "xlm": "reads its input both ways", "xlnet": "reads its input both ways"}
JOINS_CONSTANTS = {"roc_bert": "row 0 of its tables of shapes and pronunciations, which counts as a bias"}
SAMPLE = {"bart", "bloom", "gemma4_text", "olmo2", "roformer", "xlnet", *random.Random(1).sample(ARCHITECTURES, 6)}
IDS = tiny_ids()[0].tolist()


@pytest.mark.parametrize(
    "architecture", [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.large) for name in ARCHITECTURES]
)
def test_an_architecture_is_explained_or_refused(architecture):
    try:
        peer = tiny_model(architecture, biases=False)
    except NotBuiltError as error:
        pytest.skip(str(error)[:200])
    if architecture in REFUSED:
        with pytest.raises(HeadwiseError, match=REFUSED[architecture]):
            load(peer, engine="transformers").explain(IDS)
        return
    model = load(peer, engine="transformers")
    e = model.explain(IDS, attention="cplrp", score="logit")
    assert e.score == pytest.approx(last_logits(peer).max().item(), rel=1e-4)
    if architecture not in (*ADDS_CONSTANTS, *JOINS_CONSTANTS):
        assert e.relevance.sum() + e.account.positions == pytest.approx(e.score, rel=1e-4)
    plain = model.explain(IDS, score="logit").relevance
    assert relative_error(plain, by_marking_every_lookup(peer, e.target_id)) < 1e-3
    assert relative_error(model.explain(IDS, score="logit", recompute=True).relevance, plain) < 1e-4
    assert relative_error(model.explain_batch([IDS[::-1], IDS], score="logit")[1].relevance, plain) < 1e-3
    check_a_head(model, peer)


def last_logits(peer):
    return peer(input_ids=tiny_ids(), use_cache=False).logits.flatten(0, -2)[-1]


def by_marking_every_lookup(peer, target):
    """A factor of 1 for each token scales all that is looked up by its id, so it gets that token's relevance."""

    def logit(ones):
        def scale(module, args, rows):
            moved = looked_up.get(module)
            if moved is None or torch.equal(moved, rows):  # BART's table of positions is given the ids too
                return rows
            axis = next(axis for axis, size in enumerate(rows.shape) if size >= len(IDS))
            start = int((moved != rows).movedim(axis, 0).reshape(moved.shape[axis], -1).any(1).nonzero()[0])
            factors = nn.functional.pad(ones, (start, rows.shape[axis] - start - len(IDS)), value=1.0)
            return rows * factors.reshape(-1, *[1] * (rows.ndim - axis - 1))

        hooks = [table.register_forward_hook(scale) for table in tables]
        try:
            return last_logits(peer)[target]
        finally:
            for hook in hooks:
                hook.remove()

    tables, looked_up = [module for module in peer.modules() if isinstance(module, nn.Embedding)], {}

    def note(module, args, rows):
        if args and isinstance(args[0], torch.Tensor) and not args[0].is_floating_point():
            looked_up[module] = rows.detach().clone()

    hooks = [table.register_forward_hook(note) for table in tables]
    peer(input_ids=(tiny_ids() - 31) % 64 + 32, use_cache=False)
    for hook in hooks:
        hook.remove()
    return relevance(logit, torch.ones(len(IDS)))


def check_a_head(model, peer):
    """To zero a head is to zero its columns of the output projection."""
    found = [(layer, own[0]) for layer, own in enumerate(model.pipeline.engine.structure.projections) if own]
    if not found or not isinstance((last := found[-1])[1][1], nn.Linear):
        return
    layer, (_, projection, heads) = last
    edited = np.asarray(model.logits(tiny_ids(), edit=Set(f"a{layer}.h{heads - 1}", 0))).reshape(-1, model.vocab_size)
    with torch.no_grad():
        projection.weight = nn.Parameter(projection.weight.clone())  # Zamba's layers share theirs
        projection.weight[:, -projection.in_features // heads :] = 0
        assert relative_error(edited[-1], last_logits(peer)) < 1e-4
