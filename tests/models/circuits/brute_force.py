"""Writers and readers on transformers' own modules, with a copy of the stream for each reader and no shortcuts."""

from contextlib import ExitStack
from functools import partial

import torch

from models.families.autograd_rules import hook_for

_NAMES = {
    "attention": ("attn", "attention", "self_attn"),
    "out": ("c_proj", "dense", "o_proj"),
    "down": ("c_proj", "dense_4h_to_h", "down_proj"),
    "attention_norm": ("ln_1", "input_layernorm"),
    "mlp_norm": ("ln_2", "pre_feedforward_layernorm", "post_attention_layernorm"),
    "layers": ("h", "layers"),
    "norm": ("ln_f", "final_layer_norm", "norm"),
}


def _part(module, kind):
    return next((getattr(module, name) for name in _NAMES[kind] if hasattr(module, name)), None)


def _unchanged(*arguments):
    return arguments[-1]


class Prompt:
    """One prompt, and the metric that is read from it."""

    def __init__(self, peer, ids, target, contrast):
        self.peer, self.target, self.contrast = peer, target, contrast
        self.layers, self.heads = _part(peer.base_model, "layers"), peer.config.num_attention_heads
        inputs, self.options = [], []
        with ExitStack() as hooks, torch.no_grad():
            hooks.enter_context(self.layers[0].register_forward_pre_hook(lambda _, x: inputs.append(x[0])))
            for layer in self.layers:
                note = _part(layer, "attention").register_forward_pre_hook
                hooks.enter_context(note(lambda _, x, options: self.options.append(options), with_kwargs=True))
            expected = self._metric(peer(torch.tensor([ids]), use_cache=False).logits)
            self.input = inputs[0]
        with torch.no_grad():
            self.metric, self.wrote = self.run()
        torch.testing.assert_close(self.metric, expected, rtol=0, atol=1e-4)

    def run(self, carried=_unchanged, units=_unchanged, start=None):
        """The metric, and what each writer wrote and each MLP's units held.

        `carried(writer, reader, z)` is what an edge delivers, and `units(mlp, a)` what an activation becomes.
        """
        wrote = {"input": self.input if start is None else start}
        groups = [(["input"], _unchanged)]  # writers, and how their sum enters the stream

        def copy(reader, before):
            return sum(enter(sum(carried(w, reader, wrote[w]) for w in writers)) for writers, enter in before)

        def on_units(name, _, x):
            wrote[f"{name}.units"] = units(name, x[0])
            return wrote[f"{name}.units"]

        for index, layer in enumerate(self.layers):
            attention, heads, mlp = (
                _part(layer, "attention"),
                [f"a{index}.h{h}" for h in range(self.heads)],
                f"m{index}",
            )
            has_post_norms, earlier = hasattr(layer, "post_feedforward_layernorm"), list(groups)
            for number, head in enumerate(heads):
                normed = [_part(layer, "attention_norm")(copy(f"{head}<{side}>", earlier)) for side in "qkv"]
                wrote[head], bias = self._head(attention, self.options[index], number, *normed)
            after = layer.post_attention_layernorm if has_post_norms else _unchanged
            groups.append((heads, lambda total, after=after, bias=bias: after(total + bias)))
            read = copy(mlp, earlier if getattr(layer, "use_parallel_residual", False) else groups)
            with ExitStack() as hooks:
                if down := _part(layer.mlp, "down"):
                    hooks.enter_context(down.register_forward_pre_hook(partial(on_units, mlp)))
                output = layer.mlp(_part(layer, "mlp_norm")(read))
            wrote[mlp] = layer.post_feedforward_layernorm(output) if has_post_norms else output
            groups.append(([mlp], _unchanged))
        logits = self.peer.get_output_embeddings()(_part(self.peer.base_model, "norm")(copy("logits", groups)))
        if cap := getattr(self.peer.config, "final_logit_softcapping", None):
            logits = self.squash(logits / cap) * cap
        return self._metric(logits), wrote

    squash = staticmethod(torch.tanh)

    def _metric(self, logits):
        last = logits[0, -1]
        return last[self.target] - (last.mean() if self.contrast is None else last[self.contrast])

    def _head(self, attention, options, head, q, k, v):
        """The whole layer runs with these three inputs, and one head of it is kept. Also gives the output's bias."""

        def fused(sides, module, _, y):
            return torch.where(sides == 0, y, torch.where(sides == 1, module.forward(k), module.forward(v)))

        def latent_values(module, _, y):
            latent = attention.kv_a_proj_with_mqa.forward(v)[..., : attention.kv_lora_rank]
            place = torch.arange(y.shape[-1]) % (y.shape[-1] // self.heads)
            values = module.forward(attention.kv_a_layernorm(latent)).reshape(y.shape)
            return torch.where(place < attention.qk_nope_head_dim, y, values)

        columns, width, merged = torch.arange(3 * q.shape[-1]), q.shape[-1], []
        hooks = {
            "c_attn": partial(fused, columns // width),
            "query_key_value": partial(fused, columns // (width // self.heads) % 3),
            "k_proj": lambda module, *_: module.forward(k),
            "v_proj": lambda module, *_: module.forward(v),
            "kv_a_proj_with_mqa": lambda module, *_: module.forward(k),
            "kv_b_proj": latent_values,
        }
        out = _part(attention, "out")
        with ExitStack() as undo:
            for name in hooks.keys() & dict(attention.named_children()):
                undo.enter_context(getattr(attention, name).register_forward_hook(hooks[name]))
            undo.enter_context(out.register_forward_pre_hook(lambda _, x: merged.append(x[0])))
            attention(**options | {"hidden_states": q})
        is_own = torch.arange(merged[0].shape[-1]) // (merged[0].shape[-1] // self.heads) == head
        bias = out(torch.zeros_like(merged[0]))
        return out(merged[0] * is_own) - bias, bias


class Row:
    """A row of a task. Each method gives that row's own figure."""

    def __init__(self, peer, clean, corrupt, target, contrast):
        self.peer, self.clean, self.corrupt = peer, *(Prompt(peer, ids, target, contrast) for ids in (clean, corrupt))

    def with_corrupt(self, is_corrupt):
        """The metric when the edges for which `is_corrupt(writer, reader)` carry the corrupt run's outputs."""
        with torch.no_grad():
            return self.clean.run(lambda w, r, z: self.corrupt.wrote[w] if is_corrupt(w, r) else z)[0].item()

    def patch(self, name):
        if ".n" not in name:
            return self.clean.metric.item() - self.with_corrupt(lambda w, r: name in (w, f"{w}->{r}"))
        mlp, unit = name.split(".n")

        def units(own, a):
            return torch.where(torch.arange(a.shape[-1]) == int(unit), self.corrupt.wrote[f"{own}.units"], a)

        with torch.no_grad():
            return (self.clean.metric - self.clean.run(units=lambda m, a: units(m, a) if m == mlp else a)[0]).item()

    def estimates(self, method, steps):
        """The scores of all edges, nodes and neurons."""
        low, high = self.corrupt.input, self.clean.input
        if method == "integrated":
            found = [self._slopes(low + (i + 0.5) / steps * (high - low)) for i in range(steps)]
            return {name: sum(each[name] for each in found) / steps for name in found[0]}
        with ExitStack() as undo:
            for name, module in self.peer.named_modules() if method == "relp" else ():
                is_operand = name.endswith(("q_proj", "k_proj", "v_proj", "c_attn"))
                if not is_operand and (hook := hook_for(name, module, "attnlrp")):
                    undo.enter_context(module.register_forward_hook(hook))
            if method == "relp":
                self.clean.squash = lambda x: x * (torch.tanh(x) / x).detach()
                undo.callback(delattr, self.clean, "squash")
            return self._slopes(high)

    def _slopes(self, start):
        """Each part is moved by a dial along its `z_clean - z_corrupt`. A score is the metric's slope in that dial."""
        dials = {}

        def moved(name, key, z, *size):
            dials[name] = torch.zeros(size, dtype=z.dtype, requires_grad=True)
            return z + dials[name] * (self.clean.wrote[key] - self.corrupt.wrote[key])

        metric, _ = self.clean.run(
            lambda w, r, z: moved(f"{w}->{r}", w, z), lambda m, a: moved(m, f"{m}.units", a, a.shape[-1]), start
        )
        found = {}
        for name, slope in zip(dials, torch.autograd.grad(metric, list(dials.values())), strict=True):
            writer, is_edge, _ = name.partition("->")
            if is_edge:
                found |= {name: slope.item(), writer: found.get(writer, 0.0) + slope.item()}
            else:
                found |= {f"{name}.n{unit}": value for unit, value in enumerate(slope.tolist())}
        return found
