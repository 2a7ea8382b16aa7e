"""A family's table: where a checkpoint keeps each parameter, and in what form."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeAlias

from numpy.typing import NDArray


@dataclass(frozen=True)
class Stored:
    """A tensor that holds a parameter in another form than ours, which for a weight is (out, in).

    Attributes:
        part, of: several parameters lie one above the other, and this is number `part`. `of` is how many equal ones
            there are, or the rows of each.
        groups: those parts take turns, as they do when a tensor goes head by head. `of` then counts one group's rows.
        transposed: it is stored as (in, out).
        row: the stored shape of one row of a weight, as for a convolution.
        stack: the tensor has one more axis in front, of this size. The last `*` of the table's key indexes it.
        optional: a checkpoint may lack it, and the parameter is then zero.
    """

    name: str
    part: int = 0
    _: KW_ONLY
    of: int | Sequence[int] = 1
    groups: int = 1
    transposed: bool = False
    row: tuple[int, ...] | None = None
    stack: int | None = None
    optional: bool = False


Entry: TypeAlias = str | Stored | Sequence[str | Stored]
Table: TypeAlias = Mapping[str, Entry]


@dataclass(frozen=True)
class Place:
    """One spelling of where a parameter of this `shape` is."""

    tensor: str
    form: Stored
    shape: tuple[int, ...]
    index: int = 0

    @property
    def stored_shape(self) -> tuple[int, ...]:
        form, (_, *row) = self.form, self.shape
        shape = (form.groups * sum(self._rows), *(form.row if row and form.row else row))
        return (*([] if form.stack is None else [form.stack]), *(shape[::-1] if form.transposed else shape))

    def cut(self, tensor: NDArray[Any]) -> NDArray[Any]:
        form, start = self.form, sum(self._rows[: self.form.part])
        tensor = tensor if form.stack is None else tensor[self.index]
        tensor = tensor.T if form.transposed else tensor
        grouped = tensor.reshape(form.groups, sum(self._rows), *tensor.shape[1:])
        return grouped[:, start : start + self._rows[form.part]].reshape(self.shape)

    @property
    def _rows(self) -> Sequence[int]:
        of = self.form.of
        return [self.shape[0] // self.form.groups] * of if isinstance(of, int) else of


def within(ours: str, theirs: str | Sequence[str], table: Table) -> dict[str, Entry]:
    """`table`, with `ours` before each key and `theirs`, in each of its spellings, before each stored name."""
    return {
        f"{ours}.{key}": [replace(form, name=f"{a.name}.{form.name}") for a in _forms(theirs) for form in _forms(entry)]
        for key, entry in table.items()
    }


def places(table: Table, name: str, shape: tuple[int, ...]) -> list[Place]:
    """From the longest key that is `name` or a module above it. The rest of the name is the same in the checkpoint."""
    parts = name.split(".")
    for length in range(len(parts), 0, -1):
        key, rest = parts[:length], "".join(f".{part}" for part in parts[length:])
        for spelling in (key, ["*" if part.isdecimal() else part for part in key]):
            if (entry := table.get(".".join(spelling))) is not None:
                stars = [part for part, star in zip(key, spelling, strict=True) if star == "*"]
                index = int(stars[-1]) if stars else 0
                found = [Place(f.name.replace("*", "{}").format(*stars) + rest, f, shape, index) for f in _forms(entry)]
                return found + [replace(p, tensor=old) for p in found if (old := _as_in_tensorflow(p.tensor))]
    return []


def _forms(entry: Entry) -> list[Stored]:
    listed = [entry] if isinstance(entry, str | Stored) else entry
    return [Stored(each) if isinstance(each, str) else each for each in listed]


def _as_in_tensorflow(name: str) -> str | None:
    norm = re.fullmatch(r"(.*LayerNorm\.)(weight|bias)", name)
    return norm and norm[1] + {"weight": "gamma", "bias": "beta"}[norm[2]]


def expert_tensors(count: int) -> Table:
    """For `within` a list of gated experts, which are stored one by one, or all together in two tensors."""
    return {
        "*.gate_proj.weight": ["*.gate_proj.weight", Stored("gate_up_proj", 0, of=2, stack=count)],
        "*.up_proj.weight": ["*.up_proj.weight", Stored("gate_up_proj", 1, of=2, stack=count)],
        "*.down_proj.weight": ["*.down_proj.weight", Stored("down_proj", stack=count)],
    }


LLAMA_TENSORS: Table = {
    "embedding": "model.embed_tokens.weight",
    "layers.*": "model.layers.*",
    "layers.*.attention_norm": "model.layers.*.input_layernorm",
    "layers.*.attention": "model.layers.*.self_attn",
    "layers.*.attention.out_proj": "model.layers.*.self_attn.o_proj",
    "layers.*.mlp_norm": "model.layers.*.post_attention_layernorm",
    "norm": "model.norm",
    "head": "lm_head",
}
