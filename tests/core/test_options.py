import inspect

import numpy as np
import pytest

import headwise as hw

Q, GATE = np.ones((1, 1, 2, 2)), np.zeros((1, 1, 2))
CALLS = [
    (hw.Linear, (4, 4)),
    (hw.LayerNorm, (4,)),
    (hw.MultiHeadAttention, (4, 2)),
    (hw.MLA, (4, 2, 2)),
    (hw.EGMLA, (4, 2, 2, 1)),
    (hw.ShiftedWindowAttention, (4, 2, 2)),
    (hw.GatedDeltaNet, (4, 2, 2)),
    (hw.LRPConfig, ()),
    (hw.functional.attention, (Q, Q, Q)),
    (hw.functional.windowed_attention, (Q, Q, Q, 2)),
    (hw.functional.gated_delta_rule, (Q, Q, Q, GATE, GATE)),
]


@pytest.mark.parametrize(("call", "arguments"), CALLS, ids=[call.__name__ for call, _ in CALLS])
def test_every_switch_refuses_text_and_takes_a_numpy_boolean(call, arguments):
    defaults = {n: p.default for n, p in inspect.signature(call).parameters.items() if isinstance(p.default, bool)}
    assert defaults
    for name, default in defaults.items():
        call(*arguments, **{name: np.bool_(default)})
        with pytest.raises(hw.ConfigError, match=f"{name} must be True or False, got 'false'"):
            call(*arguments, **{name: "false"})


def test_swapped_arguments_do_not_thaw_everything():
    layer = hw.Linear(2, 2)
    layer.set_requires_grad(False)
    with pytest.raises(hw.ConfigError, match="flag"):
        layer.set_requires_grad("weight", False)
    assert not layer.weight.requires_grad


@pytest.mark.parametrize("kind", [call for call, _ in CALLS[:7]] + [hw.RMSNorm])
def test_every_module_with_weights_shows_the_common_options(kind):
    common = {"seed": None, "init": "xavier", "device": None, "dtype": "float32"}
    assert {name: inspect.signature(kind).parameters[name].default for name in common} == common
