"""Attention within shifted windows (Liu et al. 2021), over a sequence or a grid."""

from headwise._checks import check_bools, finite_number, has_shape
from headwise._devices import Device
from headwise._errors import StateError
from headwise._modules.initializer import Initializer, Seed
from headwise._modules.layer import AttentionLayer, head_sizes
from headwise._modules.linear import Linear
from headwise._modules.padding import Padding
from headwise._modules.storage import storable
from headwise._modules.windows import Extent, Partition, Window
from headwise._ops.attention import AttentionOp
from headwise._ops.layout import keep_where, merge_heads, split_heads
from headwise._stages import Role
from headwise._tape import Tape
from headwise._value import Value
from headwise.backend import Array, Visibility


class _WindowAttentionOp(AttentionOp):
    """Attention whose batch is the windows of `batch` samples."""

    def __init__(self, scale: float, visibility: Visibility, batch: int) -> None:
        super().__init__(scale, visibility)
        self.batch = batch

    def weights_by_sample(self) -> Array:
        xp, weights = self.backend.xp, self.weights()
        return xp.permute_dims(xp.reshape(weights, (self.batch, -1, *weights.shape[1:])), (0, 2, 1, 3, 4))


@storable
class ShiftedWindowAttention(AttentionLayer):
    """Multi-head attention in which a token sees only its own window. Time and memory are linear in the tokens.

    Args:
        window_size: an integer for sequences (N, L, d_model), or a pair for grids (N, rows, cols, d_model).
        shift: the tokens are rolled by `-shift` first, and back afterwards. One integer serves both axes of a grid.
        mask_wrapped: keep opposite edges apart in the windows at the seam, as Swin does.
        pad: allow sizes that are no multiple of the window, by adding filler at the end before the roll.
        mask_filler: hide that filler. If false, it is seen as tokens of zeros, as in Swin's checkpoints.
        relative_position_bias: add a learned number for each head and each offset within a window to the scores.
        head_dim: the width D of a head; by default `d_model / num_heads`.
        num_kv_heads: query head h reads key/value head `h // (num_heads / num_kv_heads)`.
        scale: by default `1 / sqrt(D)`.
        bias: whether the projections have biases. `out_bias` overrides it for the output projection.
    """

    def __init__(
        self,
        d_model: int,
        num_heads: int,
        window_size: Extent,
        shift: Extent = 0,
        *,
        mask_wrapped: bool = False,
        pad: bool = False,
        mask_filler: bool = True,
        relative_position_bias: bool = False,
        head_dim: int | None = None,
        num_kv_heads: int | None = None,
        scale: float | None = None,
        bias: bool = True,
        out_bias: bool | None = None,
        seed: Seed = None,
        init: str = "xavier",
        device: Device = None,
        dtype: str = "float32",
    ) -> None:
        super().__init__(d_model, device=device, dtype=dtype)
        self._window = Window.of(window_size, shift)
        check_bools(
            mask_wrapped=mask_wrapped,
            pad=pad,
            mask_filler=mask_filler,
            relative_position_bias=relative_position_bias,
            out_bias=out_bias,
        )
        self.mask_wrapped, self.pad, self.mask_filler = bool(mask_wrapped), bool(pad), bool(mask_filler)
        self.num_heads, self.num_kv_heads, self.head_dim = head_sizes(self.d_model, num_heads, num_kv_heads, head_dim)
        self.scale = self.head_dim**-0.5 if scale is None else finite_number("scale", scale)

        start = Initializer(self, seed, init)
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(d_model, heads * self.head_dim, bias, **start.options)
            for heads in (self.num_heads, self.num_kv_heads, self.num_kv_heads)
        )
        self.out_proj = Linear(
            self.q_proj.out_features, d_model, bias if out_bias is None else out_bias, **start.options
        )
        self.position_bias = (
            start.constant(0.0, self._window.offset_count, self.num_heads) if relative_position_bias else None
        )
        self._last_attention: _WindowAttentionOp | None = None

    @property
    def window_size(self) -> Extent:
        return _extent(self._window.size)

    @property
    def shift(self) -> Extent:
        return _extent(self._window.shift)

    def forward(self, x: Array, *, padding_mask: Array | None = None) -> Array:
        """(N, L, d_model) or (N, rows, cols, d_model) -> the same.

        Args:
            padding_mask: boolean, shaped like `x` without its last axis, true for real tokens. Pads keep their places
                and are hidden as keys.
        """
        return self._forward(x, padding_mask=padding_mask)

    def last_attention_weights(self) -> Array:
        """The softmax weights of the last call, (N, H, windows, area, area), computed now.

        Windows, and the places in each, are counted row-major on the filled and rolled grid.
        """
        if self._last_attention is None:
            raise StateError("there are no attention weights yet; call the module first, outside inference()")
        return self._last_attention.weights_by_sample()

    def _forget(self) -> None:
        super()._forget()
        self._last_attention = None

    def wire(self, tape: Tape, x: Value, *, padding_mask: Array | None = None, shifted: bool = True) -> Value:
        """`shifted=False` leaves out the roll, as Swin does on a grid that one window spans."""
        window = self._window if shifted else Window(self._window.size, (0,) * len(self._window.size))
        has_shape("x", x.shape, "N", *(["L"] if len(window.size) == 1 else ["rows", "cols"]), self.d_model)
        partition = Partition(window, x.shape[0], x.shape[1:-1], self.pad)
        padding = Padding.of(tape.backend, padding_mask, *x.shape[:-1])
        kept = None if padding is None else padding.kept

        x = partition.split(tape, keep_where(tape, x, kept))  # (N * windows, area, d_model)
        q = split_heads(tape, tape.run("q_proj", self.q_proj, x, role=Role.QUERIES), self.num_heads)
        k = split_heads(tape, tape.run("k_proj", self.k_proj, x, role=Role.KEYS), self.num_kv_heads)
        v = split_heads(tape, tape.run("v_proj", self.v_proj, x, role=Role.VALUES), self.num_kv_heads)
        table = tape.parameter(self.position_bias)
        visibility = partition.visibility(tape.backend, padding, self.mask_wrapped, self.mask_filler)
        op = _WindowAttentionOp(self.scale, visibility, partition.batch)
        bias = None if table is None else window.spread(tape, table)  # (1, H, area, area)
        context = tape.apply("context", op, q, k, v, bias, role=Role.HEADS)  # (N * windows, H, area, D)
        merged = partition.join(tape, merge_heads(tape, context))  # (N, *grid, H * D)

        remembered = op if tape.keeps_everything else None
        tape.defer(lambda: setattr(self, "_last_attention", remembered))
        return tape.run("out_proj", self.out_proj, keep_where(tape, merged, kept), role=Role.ATTENTION_OUTPUT)


def _extent(sides: tuple[int, ...]) -> Extent:
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])
