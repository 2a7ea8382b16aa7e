"""The gated delta rule."""

from headwise._checks import check_bools, finite_number, has_shape
from headwise._devices import Device
from headwise._ops.delta_rule import DeltaRuleOp
from headwise.backend import Array
from headwise.functional._vjp import Call


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    log_alpha: Array,
    beta: Array,
    *,
    scale: float = 1.0,
    initial_state: Array | None = None,
    decay_first: bool = True,
    device: Device = None,
) -> tuple[Array, Array]:
    """`S_t = a_t S_{t-1} + b_t k_t (v_t - P_t^T k_t)^T` and `o_t = scale * S_t^T q_t` (Yang et al. 2024).

    Returns the output (N, H, L, Dv), and the final state in float32 or better. Beside 16-bit q, k and v, the gates
    and the initial state may be float32.

    Args:
        q, k: (N, H, L, Dk). With keys longer than 1, the state can grow without bound.
        v: (N, H, L, Dv).
        log_alpha: (N, H, L), the logarithm of the decay a: from -inf, which forgets all, to 0, which keeps all.
        beta: (N, H, L), the strength b of each write. A token with `log_alpha = beta = 0` leaves the state alone.
        initial_state: (N, H, Dk, Dv); by default zeros.
        decay_first: whether the prediction reads `P_t = a_t S_{t-1}`, or the undecayed `P_t = S_{t-1}`.
        device: by default, where `q` is.
    """
    check_bools(decay_first=decay_first)
    call = Call(device, "q", q)
    wide = () if call.dtype == "float64" else ("float32",)
    queries, keys, values = call.array("q", q), call.array("k", k), call.array("v", v)
    log_decay, strength = call.array("log_alpha", log_alpha, *wide), call.array("beta", beta, *wide)
    has_shape("q", queries.shape, "N", "H", "L", "Dk")
    batch, heads, length, width = queries.shape
    has_shape("k", keys.shape, batch, heads, length, width)
    has_shape("v", values.shape, batch, heads, length, "Dv")
    has_shape("log_alpha", log_decay.shape, batch, heads, length)
    has_shape("beta", strength.shape, batch, heads, length)
    state = None
    if initial_state is not None:
        state = call.array("initial_state", initial_state, *wide)
        has_shape("initial_state", state.shape, batch, heads, width, values.shape[3])
    op = DeltaRuleOp(finite_number("scale", scale), bool(decay_first), gives_state=True)
    out, final_state = call.finish(*call.tape.apply_many("", op, queries, keys, values, log_decay, strength, state))
    return out, final_state
