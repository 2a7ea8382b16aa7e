"""Cuts a batch into pieces that fit in memory, by an estimate made before any work."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from headwise_models._engines.base import Engine
from headwise_models._errors import InsufficientMemoryError
from headwise_models._inputs import ModelInput
from headwise_models._options import ExplainOptions
from headwise_models._stages.edit_plan import EditPlan

_SMALL = 1 << 28  # bytes; work below this is not worth asking the device about
_PIECE = 3 << 29  # a larger piece is no faster, unless memory is so ample that it is a small share of it
_PER_APPLIED = 16  # bytes for each number of an applied module's stages, with its input and its signal
_USABLE = 0.85  # of the free memory, for one prompt


class Piece(NamedTuple):
    """Some of a batch's items, by index, and the options that they run with."""

    items: list[int]
    options: ExplainOptions | None


def pieces(
    engine: Engine,
    items: Sequence[Sequence[ModelInput]],
    options: ExplainOptions | None,
    last: int | None,
    max_items: int | None = None,
    plan: EditPlan | None = None,
) -> list[Piece]:
    """Each item's inputs stay together. Those of like size share a piece, and one that is too long is recomputed.

    With no options, they are for a forward pass.
    """
    applied = _PER_APPLIED * plan.applied_width if plan else 0

    def cost(item: Sequence[ModelInput], under: ExplainOptions | None) -> int:
        return len(item) * max(engine.memory_needed(each, under, last) + applied * len(each) for each in item)

    costs = [cost(item, options) for item in items]
    free = engine.backend.free_memory() if max(costs, default=0) * len(costs) > _SMALL else 4 * _SMALL
    budget, found = min(free // 2, max(_PIECE, free // 16)), list[Piece]()
    for index in sorted(range(len(items)), key=costs.__getitem__):
        if costs[index] > _USABLE * free:
            can_recompute = options is not None and options.exact is None
            frugal = replace(options, recompute=True) if options and can_recompute else options
            if (least := cost(items[index], frugal)) > _USABLE * free:
                raise _too_large(items[index], least, free, options is not None and not can_recompute)
            found.append(Piece([index], frugal))
        elif found and (len(found[-1].items) + 1) * costs[index] <= budget and len(found[-1].items) != max_items:
            found[-1].items.append(index)
        else:
            found.append(Piece([index], options))
    return [Piece(sorted(piece.items), piece.options) for piece in found]


def alike(engine: Engine, inputs: Sequence[ModelInput]) -> list[list[int]]:
    """The indices of the inputs that the engine can take in one call."""
    groups = defaultdict[object, list[int]](list)
    for index, each in enumerate(inputs):
        if engine.takes_padding:
            groups[tuple(tuple(array.shape) for array in each.features.values())].append(index)
        else:
            is_alone = each.features or len(inputs) == 1 or not engine.takes_batches
            groups[index if is_alone else (len(each.input_ids), len(each))].append(index)
    return list(groups.values())


def _too_large(item: Sequence[ModelInput], needed: int, free: int, is_exact: bool) -> InsufficientMemoryError:
    what = f"a prompt of {count:,} tokens" if (count := sum(map(len, item))) else "this image"
    advice = "leave out exact=, which cannot recompute" if is_exact else "shorten it"
    return InsufficientMemoryError(
        f"{what} needs about {_size(needed)}, and {_size(free)} are free; {advice}, or use a smaller model "
        "or a device with more memory"
    )


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
