import numpy as np
import pytest

import headwise as hw
from support import on, perturbed, relative_error

REAL = np.array([[False, True, False, True, True]])


class Wrapper(hw.Module):
    def __init__(self, inner):
        super().__init__(device=inner.device)
        self.inner = inner

    def forward(self, x):
        return self.inner(x)

    def backward(self, grad_output):
        return self.inner.backward(grad_output)


class NamesTheMask(Wrapper):
    def forward(self, x, padding_mask=None):
        return self.inner(x, padding_mask=padding_mask)


class PassesAllOn(Wrapper):
    def forward(self, x, **options):
        return self.inner(x, **options)


@pytest.mark.parametrize("wrap", [hw.Sequential, NamesTheMask, PassesAllOn])
def test_pads_reach_neither_real_tokens_nor_the_weights_before_the_attention(device, wrap, rng):
    attention = hw.MultiHeadAttention(8, 2, seed=0, device=device)
    stack = perturbed(hw.Sequential(hw.LayerNorm(8, device=device), wrap(attention)))
    x, grad = rng.normal(size=(2, 1, 5, 8))
    x[~REAL], grad[~REAL] = np.nan, 0.0
    y = hw.to_numpy(stack(on(stack, x), padding_mask=REAL))
    stack.backward(on(stack, grad))
    padded = stack[0].weight.grad
    stack.zero_grad()
    assert relative_error(y[:, REAL[0]], stack(on(stack, x[:, REAL[0]]))) < 1e-5
    stack.backward(on(stack, grad[:, REAL[0]]))
    assert relative_error(padded, stack[0].weight.grad) < 1e-5


def test_attention_that_the_mask_cannot_reach_is_refused():
    x = np.ones((1, 5, 8), np.float32)
    with pytest.raises(hw.ConfigError, match=r"Wrapper \(at 0\).*padding_mask"):
        hw.Sequential(Wrapper(hw.MultiHeadAttention(8, 2)))(x, padding_mask=REAL)
    assert hw.Sequential(Wrapper(hw.Linear(8, 3)))(x, padding_mask=REAL).shape == (1, 5, 3)


def test_a_refused_reverse_pass_leaves_a_wrapped_cache_alone():
    layer = hw.MultiHeadAttention(8, 2, causal=True, use_cache=True)
    stack = hw.Sequential(Wrapper(layer))
    y = stack(np.ones((1, 5, 8), np.float32))
    with pytest.raises(hw.StateError, match="cache"):
        stack.backward(y)
    assert layer.offset == 5


def test_a_layer_with_its_own_cache_takes_one_place():
    layer = hw.GatedDeltaNet(8, 4, 4, use_cache=True)
    with pytest.raises(hw.ConfigError, match="one cache"):
        hw.Sequential(layer, hw.Sequential(layer))


def test_a_random_module_is_reversed_with_what_it_drew(rng):
    class Noise(hw.Module):
        calls = 0

        def forward(self, x):
            self.factor, self.calls = rng.random(x.shape, np.float32), self.calls + 1
            return self.factor * x

        def backward(self, grad_output):
            return self.factor * grad_output

    noise, ones = Noise(), np.ones(6, np.float32)
    stack = hw.Sequential(noise, Wrapper(noise))
    y = stack(ones)
    for _ in range(2):
        assert relative_error(stack.backward(ones), y) < 1e-6
    assert noise.calls == 2


def test_a_walk_that_is_refused_gives_a_users_module_no_gradient():
    graph, x, wrapper = hw.Graph(), np.ones((1, 5, 8), np.float32), Wrapper(hw.Linear(8, 8))
    y, node = hw.GatedDeltaNet(8, 4, 4, use_cache=True).forward_traced(x, graph.input(x), graph)
    y, node = wrapper.forward_traced(y, node, graph)
    with pytest.raises(hw.StateError, match="cache"):
        graph.backward(node, y)
    assert wrapper.inner.weight.grad is None


def test_a_users_module_may_work_in_place(device, rng):
    class Residual(Wrapper):
        def forward(self, x):
            x += self.inner(x)
            return x

        def backward(self, grad_output):
            grad_output += self.inner.backward(grad_output)
            return grad_output

    inner = hw.LayerNorm(4, device=device)
    stack = hw.Sequential(Residual(inner))
    x, grad = (on(stack, a) for a in rng.normal(size=(2, 3, 4)))
    inner(x)
    expected = grad + inner.backward(grad)
    stack(x)
    for _ in range(2):
        assert relative_error(stack.backward(grad), expected) < 1e-6
