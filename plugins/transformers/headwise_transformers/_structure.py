"""Finds a model's embeddings and blocks from the values of trial runs. What they do not confirm is left out."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from headwise.ops import Role, Stage
from headwise_models import UnsupportedModelError
from headwise_models.engine import Batch
from headwise_transformers._block_sites import BlockSites, Site
from headwise_transformers._runner import Runner
from headwise_transformers._trial import ModuleCall, Trial, is_table


class Lookup(NamedTuple):
    """An embedding table, as one side of the model uses it.

    Attributes:
        axis: that of its output which runs over the tokens, or None if it does not depend on them, as positions do not.
        offset: the place on that axis of the first token.
        site: the stage, for the table that is the token embedding.
    """

    source: int
    axis: int | None = None
    offset: int = 0
    site: Site | None = None


@dataclass(frozen=True)
class Structure:
    """Attributes:
    lookups: by a table, and whether the encoder calls it.
    projections: for each layer, its attention layers: the module, its output projection, and its heads.
    batches: whether rows of one length can run together.
    unknown_layers: the names of those that lie in a block, outside the attention and the MLP that were found.
    """

    lookups: dict[tuple[nn.Module, bool], Lookup]
    sites: list[Site]
    blocks: list[nn.Module]
    projections: list[list[tuple[nn.Module, nn.Module, int]]]
    batches: bool
    unknown_layers: list[str]


def find_structure(runner: Runner, batch: Batch, other: Batch) -> Structure:
    """Two batches of one row, which differ in every token."""
    try:
        first, second = (Trial(runner, runner.tensors(each)) for each in (batch, other))
    except Exception as error:
        raise UnsupportedModelError(f"its own forward pass fails ({type(error).__name__}: {error!s:.500})") from error
    calls = list(first.root.walk())
    counts, lengths = Counter(call.module for call in calls), [None if m is None else m.shape[1] for m in batch.masks]
    blocks = _blocks(runner, calls, counts, lengths)
    inside = [
        BlockSites(block, layer, _source(block, lengths), counts, first.attention_results)
        for layer, block in enumerate(blocks)
    ]
    lookups = _lookups(calls, list(second.root.walk()), lengths, {c for block in blocks for c in block.walk()})
    return Structure(
        lookups=lookups,
        sites=[site for each in inside for site in each.sites],
        blocks=[block.module for block in blocks],
        projections=[each.projections for each in inside],
        batches=not batch.features and all(lookup.axis in (None, 1) for lookup in lookups.values()),
        unknown_layers=[name for each in inside for name in each.unknown_layers] if blocks else ["its blocks"],
    )


def _source(call: ModuleCall, lengths: Sequence[int | None]) -> int:
    return 0 if call.in_encoder else len(lengths) - 1


def _lookups(
    calls: list[ModuleCall],
    others: list[ModuleCall],
    lengths: Sequence[int | None],
    in_blocks: set[ModuleCall],
) -> dict[tuple[nn.Module, bool], Lookup]:
    """Every table whose output changes with the tokens is a way in for them."""
    found, main = dict[tuple[nn.Module, bool], Lookup](), set[int]()
    for call, other in zip(_tables(calls), _tables(others), strict=True):
        source, key = _source(call, lengths), (call.module, call.in_encoder)
        if (length := lengths[source]) is None or call.output is None or other.output is None:
            continue
        changed = call.output.value != other.output.value
        if not changed.any():
            if call.is_added and call not in in_blocks and changed.ndim in (2, 3):  # a factor must stay a constant
                found.setdefault(key, Lookup(source))
            continue
        if (axis := next((i for i, size in enumerate(changed.shape[:-1]) if size >= length), None)) is None:
            raise UnsupportedModelError(f"the rows that {call.name} looks up cannot be matched with the tokens")
        offset, site = int(changed.movedim(axis, 0).flatten(1).any(1).nonzero()[0]), None
        if source not in main and tuple(changed.shape[:-1]) == (1, length) and not offset:
            name = "decoder_embedding" if source else "embedding"
            stage = Stage(name, Role.EMBEDDING, None, ("batch", "tokens", "width"), source)
            site = Site(stage, call.module, None, (changed.shape[-1],), call.output.is_overwritten)
            main.add(source)
        found[key] = Lookup(source, axis, offset, site)
    for source, length in enumerate(lengths):
        if length and not any(each.source == source and each.axis is not None for each in found.values()):
            raise UnsupportedModelError("its tokens enter by no embedding module, so relevance has nowhere to land")
    return found


def _tables(calls: Sequence[ModuleCall]) -> list[ModuleCall]:
    """The outermost ones."""
    tables = [call for call in calls if is_table(call.module)]
    inside = {inner for call in tables for inner in call.walk()}
    return [call for call in tables if call not in inside]


def _blocks(
    runner: Runner, calls: list[ModuleCall], counts: Counter[nn.Module], lengths: Sequence[int | None]
) -> list[ModuleCall]:
    """The members of each list of modules that run once, and hand one stream of tokens from each to the next."""
    by_module, chains = {call.module: call for call in calls}, list[list[ModuleCall]]()
    for members in (module for module in runner.module.modules() if isinstance(module, nn.ModuleList)):
        if len(members) and all(counts[member] == 1 for member in members):
            chain = [by_module[member] for member in members]
            if _is_chain(chain, lengths[_source(chain[0], lengths)]):
                chains.append(chain)
    nested = {inner for chain in chains for call in chain for inner in call.walk()}
    outer, inner = (
        [call for chain in chains if (chain[0] in nested) == flag for call in chain] for flag in (False, True)
    )
    depths = getattr(runner.config, "depths", None)  # a hierarchy of stages, as Swin's, has its blocks one level down
    chosen = inner if depths and len(inner) == sum(depths) else outer
    # One module alone hands nothing on, so the config must vouch for it.
    stated = {
        value for key, value in _flat(runner.config.to_dict()) if re.search("layers?$", key) and isinstance(value, int)
    }
    alone = {chain[0] for chain in chains if len(chain) == 1 and 1 not in stated and chosen is outer}
    return [call for call in calls if call in chosen and call not in alone]


def _flat(settings: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield from _flat(value) if isinstance(value, dict) else [(str(key), value)]


def _is_chain(chain: Sequence[ModuleCall], length: int | None) -> bool:
    streams = [(call.inputs[0].value, call.output.value) for call in chain if call.inputs and call.output]
    if len(streams) < len(chain) or not all(
        y.ndim == 3 and len(y) == 1 and length in (None, y.shape[1]) for _, y in streams
    ):
        return False
    return all(x.shape == y.shape and torch.equal(x, y.to(x)) for (_, y), (x, _) in pairwise(streams))


def trial_batches(example: Batch, ids: Sequence[int], eos: int | None) -> list[Batch]:
    """The example's features, with seven tokens for a first source, ending in any `eos`, and five for a decoder."""
    found = []
    for own in (np.array([ids[:7]]), np.array([ids[::-1][:7]])):
        text: dict[str, Any] = {}
        if example.input_ids is not None:
            first = own if eos is None else np.append(own[:, :-1], [[eos]], axis=1)
            text |= {"input_ids": first, "attention_mask": np.ones(first.shape, bool), "token_type_ids": None}
        if example.decoder_input_ids is not None:
            text |= {"decoder_input_ids": own[:, 2:], "decoder_attention_mask": np.ones((1, 5), bool)}
        found.append(replace(example, **text))
    return found
