import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import headwise as hw
from support import on, perturbed, relative_error


@pytest.fixture
def layer(device):
    return perturbed(hw.MultiHeadAttention(8, 2, use_qk_norm=True, causal=True, seed=0, device=device))


@pytest.fixture
def x(layer, rng):
    return on(layer, rng.normal(size=(2, 5, 8)))


def gradients(module):
    return {name: None if p.grad is None else hw.to_numpy(p.grad).copy() for name, p in module.named_parameters()}


def test_parameter_names(layer):
    projections = [f"{name}_proj.{kind}" for name in ("q", "k", "v", "out") for kind in ("weight", "bias")]
    assert [name for name, _ in layer.named_parameters()] == [*projections, "q_norm.weight", "k_norm.weight"]
    assert (layer.op_type, layer.head_dim, layer.uses_rope, layer.uses_qk_norm) == (hw.OpType.ATTENTION, 4, True, True)


@pytest.mark.parametrize(("init", "deviation"), [("xavier", 0.125), ("normal", 0.02), ("zeros", 0)])
def test_a_seed_gives_the_same_weights_everywhere(device, init, deviation):
    state, expected = (
        hw.MultiHeadAttention(64, 2, use_qk_norm=True, seed=3, init=init, device=d).state_dict()
        for d in (device, "reference")
    )
    np.testing.assert_equal(state, expected)
    assert state["k_proj.weight"].std() == pytest.approx(deviation, rel=0.05)
    assert (state["q_norm.weight"] == 1).all()
    assert not state["out_proj.bias"].any()
    assert init == "zeros" or (state["q_proj.weight"] != state["k_proj.weight"]).any()


def test_reverse_passes_repeat_in_any_order_and_gradients_add_up(layer, x):
    y = layer(x)
    relevance = layer.propagate_relevance(y)
    assert all(grad is None for grad in gradients(layer).values())
    first, once = layer.backward(y), gradients(layer)
    assert relative_error(layer.propagate_relevance(y), relevance) == 0
    assert relative_error(layer.backward(y), first) == 0
    np.testing.assert_equal(gradients(layer), {name: 2 * grad for name, grad in once.items()})


def test_the_caller_may_overwrite_input_and_output(layer, x):
    signal = x * 1
    layer(x)
    expected = layer.propagate_relevance(signal)
    y = layer(x)
    x += y
    y *= 0
    assert relative_error(layer.propagate_relevance(signal), expected) == 0


def test_reverse_passes_need_an_uncached_remembered_forward(layer, x):
    def refused(match):
        for reverse in (layer.backward, layer.propagate_relevance):
            with pytest.raises(hw.StateError, match=match):
                reverse(x)

    refused("no forward")
    layer(x, cache=layer.new_cache())
    refused("cache")
    layer(x)
    with hw.inference():
        layer(x)
    refused("inference")


def test_a_refused_call_changes_nothing(layer, x):
    layer(x)
    expected, before = layer.backward(x), gradients(layer)
    with pytest.raises(hw.ShapeError, match=r"\(2, 5, 8\), got \(2, 4, 8\)"):
        layer.backward(x[:, :4])
    with pytest.raises(hw.ShapeError, match=r"x must have shape \(N, L, 8\), got \(2, 5, 4\)"):
        layer(x[..., :4])
    with pytest.raises(hw.ShapeError, match="empty"):
        layer(x[:, :0])
    with pytest.raises(hw.DTypeError, match="float32, got float64"):
        layer(hw.asarray(x, device=layer.device, dtype="float64"))
    with pytest.raises(hw.DeviceError, match=r"hw\.asarray"):
        layer(hw.asarray(x, device="numpy" if layer.device == "torch" else "torch"))
    with pytest.raises(hw.DTypeError, match="padding_mask"):
        layer(x, padding_mask=np.ones((2, 5)))
    with pytest.raises(hw.ShapeError, match="mask must broadcast"):
        layer(x, mask=np.ones((3, 5), bool))
    np.testing.assert_equal(gradients(layer), before)
    assert relative_error(layer.backward(x), expected) == 0


def test_freezing(layer, x):
    layer(x)
    expected = layer.backward(x)
    layer.zero_grad()
    layer.set_requires_grad(False, "q_proj")
    layer.set_requires_grad(False, "k_norm.weight")
    assert relative_error(layer.backward(x), expected) == 0
    assert [n for n, grad in gradients(layer).items() if grad is None] == [
        "q_proj.weight",
        "q_proj.bias",
        "k_norm.weight",
    ]
    with pytest.raises(hw.ConfigError, match="'q' matches no parameter"):
        layer.set_requires_grad(False, "q")


def test_training_mode_cascades(layer):
    assert layer.q_norm.is_training
    layer.set_training(False)
    assert not layer.is_training
    assert not layer.q_norm.is_training


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"k_norm.weight": np.ones(3)}, hw.ShapeError),
        ({"extra": 1}, hw.ConfigError),
        ({"k_norm.weight": list("abcd")}, hw.DTypeError),
    ],
)
def test_loading_is_all_or_nothing(layer, change, error):
    before = layer.state_dict()
    with pytest.raises(error, match=next(iter(change))):
        layer.load_state_dict({name: w + 1 for name, w in before.items()} | change)
    np.testing.assert_equal(layer.state_dict(), before)


def test_states_are_copies_and_come_from_any_backend(layer):
    state = layer.state_dict()
    layer.load_state_dict({name: hw.asarray(w, device="torch") for name, w in state.items()})
    state["q_proj.weight"][:] = 0
    assert layer.state_dict()["q_proj.weight"].any()


def test_moving_and_copying_keep_the_function(layer, x):
    expected, twin = layer(x), copy.deepcopy(layer)
    layer.backward(x)
    assert layer.to("torch", "float64") is layer
    assert (layer.device, layer.q_proj.dtype, str(layer.q_proj.weight.grad.dtype)) == (
        "torch",
        "float64",
        "torch.float64",
    )
    assert relative_error(layer(on(layer, x)), expected) < 1e-5
    assert relative_error(twin(x), expected) == 0


def test_a_module_traced_twice_is_right_both_times(layer, x):
    twice, graph = hw.Sequential(layer, layer), hw.Graph()
    y = twice(x)
    expected, expected_gradients = twice.backward(x), gradients(layer)
    layer.zero_grad()
    leaf = graph.input(x)
    middle, first = layer.forward_traced(x, leaf, graph)
    _, second = layer.forward_traced(middle, first, graph)
    graph.backward(second, x)
    graph.propagate_relevance(second, y)
    assert graph.nodes(hw.OpType.ATTENTION) == [first, second]
    assert relative_error(graph.gradient(leaf), expected) == 0
    assert relative_error(graph.relevance(leaf), twice.propagate_relevance(y)) == 0
    np.testing.assert_equal(gradients(layer), expected_gradients)
    with pytest.raises(hw.ConfigError, match="this graph"):
        hw.Graph().backward(second, x)


def test_a_users_own_module_takes_part():
    class Square(hw.Module):
        def forward(self, x):
            self.x = x
            return x * x

        def backward(self, grad_output):
            return 2 * self.x * grad_output

        def propagate_relevance(self, relevance_out, config=None):
            return relevance_out

    square = Square()
    fourth = hw.Sequential(square, square)
    assert fourth(np.float32([2])) == 16
    assert fourth.backward(np.float32([1])) == 32
    assert fourth.propagate_relevance(np.float32([3])) == 3


def test_threads_may_share_a_module(layer, rng):
    inputs = [on(layer, rng.normal(size=(1, length, 8))) for length in (300, 7, 280, 40) * 2]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(layer, inputs))
    assert all(relative_error(y, layer(x)) < 1e-6 for x, y in zip(inputs, outputs, strict=True))


def test_the_caller_may_refill_its_mask(layer, x, rng):
    mask = hw.asarray(rng.random((5, 5)) > 0.4, device=layer.device)
    y = layer(x, mask=mask)
    before = layer.backward(y), layer.last_attention_weights()
    mask[...] = True
    after = layer.backward(y), layer.last_attention_weights()
    assert all(relative_error(a, b) == 0 for a, b in zip(after, before, strict=True))


def test_a_broadcast_mask_is_kept_at_its_own_size(layer, x):
    keys = hw.asarray([True, False, True, True, False], device=layer.device)
    y = layer(x, mask=layer.backend.xp.broadcast_to(keys, (2, 2, 5, 5)))
    assert tuple(layer._last_attention.visibility.mask.shape) == (1, 1, 1, 5)
    assert relative_error(y, layer(x, mask=keys)) == 0


def test_a_graph_keeps_its_own_signal_and_checks_its_arguments(layer, x):
    graph = hw.Graph()
    leaf = graph.input(x)
    y, node = layer.forward_traced(x, leaf, graph)
    graph.backward(node, y)
    y[...] = 0
    assert relative_error(graph.gradient(node), layer(x)) < 1e-6
    with pytest.raises(hw.DeviceError, match="got a list"):
        graph.input([1.0])
    with pytest.raises(hw.ConfigError, match="OpType"):
        graph.nodes("attention")
    with pytest.raises(hw.ShapeError, match="grad must"):
        graph.backward(leaf, x[:1])


@pytest.mark.parametrize("move", ["dtype", "device"])
def test_a_trace_gives_no_gradient_to_a_module_that_has_moved(layer, x, move):
    graph = hw.Graph()
    y, node = layer.forward_traced(x, graph.input(x), graph)
    layer.to(dtype="float64") if move == "dtype" else layer.to("numpy" if layer.device == "torch" else "torch")
    with pytest.raises(hw.StateError, match="changed its device or dtype"):
        graph.backward(node, y)
    assert all(parameter.grad is None for parameter in layer.parameters())


def test_a_window_layer_can_be_copied_after_a_forward_pass(device, x):
    layer = hw.ShiftedWindowAttention(8, 2, 5, seed=0, device=device)
    y = layer(x)
    assert relative_error(copy.deepcopy(layer)(x), y) == 0


def test_a_shallow_copy_of_a_cache_goes_on_independently(layer, x):
    cache = layer.new_cache()
    layer(x[:, :3], cache=cache)
    twin = copy.copy(cache)
    layer(x[:, 3:4], cache=cache)
    layer(-x[:, 3:4], cache=twin)
    assert relative_error(layer(x[:, 4:], cache=cache), layer(x)[:, 4:]) < 1e-5


def test_a_path_is_not_a_state():
    with pytest.raises(hw.ConfigError, match=r"mapping.*got a str"):
        hw.Linear(2, 2).load_state_dict("weights.safetensors")


def test_a_missing_backward_is_named():
    class Double(hw.Module):
        def forward(self, x):
            return 2 * x

    stack = hw.Sequential(Double())
    with pytest.raises(NotImplementedError, match="Double must implement backward"):
        stack.backward(stack(np.float32([1])))
