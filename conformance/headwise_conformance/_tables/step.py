"""The table of a whole decoding step, which `Backend.replay` runs."""

from collections.abc import Iterator, Sequence
from typing import Any

from headwise._internal.checks import tolerance
from headwise.backend import Array, Backend, Instruction, KernelByKernel, Past, RecordedStep, StepRunner
from headwise_conformance._oracle.pointwise import ACTIVATIONS
from headwise_conformance._subjects import Arrays, Hosts, Run
from headwise_conformance._tables.linear import as_stored
from headwise_conformance._tables.profiles import with_outliers
from headwise_conformance._tables.table import Table, Values
from headwise_conformance._trial import Side, Trial

_LONG = 1000  # the steps that the backend is told to expect
_MAX_HEADS = 128
_MODELS: dict[str, Values] = {
    "SmolLM2-135M": {"model": 576, "kv_heads": 3, "group": 3, "width": 64, "mlp": 1536},
    "Llama-70B's heads": {"kv_heads": 8, "group": 8, "width": 128, "past": 63},
    "Gemma 3's": {"group": 4, "width": 256, "norm": "offset", "qk_norm": "yes", "rope": "two", "layers": 2},
}


class Step(Table):
    """`steps` tokens through a decoder, by one runner. The weights change in place after the first, and the caches
    move to other buffers after the second. With `window`, every other layer's first live token moves on. Where `stored`
    is "mixed", a backend with `mixed_precision` gets every weight as a bfloat16 array, as in a model of that dtype.

    A backend whose `replay` gives None has its kernels called in turn, as the modules would. The profiles put
    outliers in the residual stream, one-hot weights in attention, and large inputs in the activation.
    """

    name = "step"
    has_gradients = False
    kernels = ("replay",)
    dimensions = {
        "layers": (1, 2, 80),
        "model": (8, 65, 576, 4096, 8192),
        "mlp": (8, 65, 1536, 14336, 28672),
        "kv_heads": (1, 3, 8, 32),
        "group": (2, 1, 7, 16),
        "width": (8, 64, 80, 96, 128, 256),
        "past": (3, 63, 255, 1025, 4097, 32769),
        "window": ("no", "yes"),
        "norm": ("rms", "layer", "offset"),
        "qk_norm": ("no", "yes"),
        "rope": ("half", "interleaved", "partial", "two", "none"),
        "kind": tuple(ACTIVATIONS),
        "gated": ("yes", "no"),
        "bias": ("no", "yes"),
        "block": ("serial", "parallel", "output_gate"),
        "eps": (0.1, 1e-5),
        "scale": ("usual", 0.2),
        "stored": ("same", "bfloat16", "float16", "mixed"),
    }
    extras = {"steps": (3, 70)}
    edges = ("width.64+past.63+steps.70", "width.64+past.255+window.yes+steps.70")
    profiles = ("outliers", "peaked", "large")
    depth = 20
    sizes = ("layers", "model", "mlp", "kv_heads", "group", "width", "past")
    reals = ("eps", "scale")
    options = ("window", "norm", "qk_norm", "rope", "kind", "gated", "bias", "block", "eps", "scale", "stored")
    dtypes = ("float32",)
    limit, draws_calls = 50.0, False
    typical = ("model.576+mlp.65+width.64+past.300",)

    def cost(self, row: Values) -> float:
        heads, keys = row["kv_heads"] * row["group"], row["kv_heads"] * row["width"]
        weights = row["model"] * (3 * row["mlp"] + 2 * (1 + row["group"]) * keys)
        activated = row["mlp"] * (1e-3 if row["kind"] == "gelu" else 1e-4)
        return float(1 + row["layers"] * (5 + 3e-5 * weights + activated + row["past"] * (9e-5 * keys + 1e-4 * heads)))

    def is_valid(self, row: Values) -> bool:
        return bool(row["eps"] > 0 and row["model"] > 2 and row["width"] >= 4 and row["width"] % 2 == 0)

    def allows(self, row: Values) -> bool:
        return row["kv_heads"] * row["group"] <= _MAX_HEADS and self.is_valid(row)

    def required(self) -> Iterator[Values]:
        """A compiled step may take only the plainest of Llamas."""
        plain = {name: self.plainest[name] for name in self.options}
        yield from (plain | model for model in _MODELS.values())
        yield from (plain | _MODELS["SmolLM2-135M"] | {"stored": stored} for stored in ("bfloat16", "mixed"))
        for name in self.sizes:
            yield plain | {name: self.dimensions[name][-1]}

    def draw(self, row: Values, trial: Trial) -> Hosts:
        decoder, hosts = _Decoder(row), {}
        for number in decoder.weights:
            shape = decoder.shapes[number]
            host = trial.many(*shape, scale=shape[1] ** -0.5 if len(shape) == 2 else 0.3)
            narrow = row["stored"].endswith("16") and len(shape) == 2
            hosts[f"weight {number}"] = trial.rounded(
                host + (number in decoder.gains), row["stored"] if narrow else None
            )
        for index, number in enumerate(decoder.inputs):
            shape = decoder.shapes[number]
            hosts[f"input {index}"] = trial.many(
                row["steps"], *shape, scale=0.7 if len(shape) == 2 else 1
            )  # cos or sin
        for buffer in range(2 * row["layers"]):
            hosts[f"buffer {buffer}"] = trial.many(1, row["kv_heads"], row["past"] + row["steps"] - 1, row["width"])
        if row["profile"] == "outliers":
            hosts["input 0"] = with_outliers(trial, hosts["input 0"])
        elif row["profile"] == "peaked":  # in the first layer, where no rounding has been amplified yet
            hosts["buffer 0"][:, :, row["past"] // 2 :] *= 64
        elif row["profile"] == "large":
            hosts[f"weight {decoder.last_gate}"] *= 64
        return hosts

    def min_tolerance(self, row: Values, hosts: Hosts, dtype: str) -> float:
        if row["stored"] == "mixed":
            return tolerance("forward", "bfloat16")
        return 1e-3 if row["profile"] == "peaked" else 0.0  # scores of 200 are known to 1e-5, times the depth

    def start(self, row: Values, side: Side, a: Arrays) -> Run:
        backend, decoder = side.backend, _Decoder(row)
        weights = {number: a[f"weight {number}"] for number in decoder.weights}
        if row["stored"] == "mixed" and backend.mixed_precision and "bfloat16" in backend.dtypes:
            weights = {number: backend.cast(weight, backend.dtype("bfloat16")) for number, weight in weights.items()}
        written = [n for n, weight in weights.items() if row["stored"] in ("same", "mixed") or weight.ndim == 1]
        for number, weight in weights.items():
            weights[number] = (
                backend.copy(weight) if number in written else as_stored(side, weight, row["stored"], True)
            )
        buffers = [backend.copy(a[f"buffer {index}"]) for index in range(2 * row["layers"])]
        slides = [row["window"] == "yes" and layer % 2 == 0 for layer in range(row["layers"])]
        pasts = [
            Past(keys, values, row["past"] // 3 * slide, row["past"])
            for keys, values, slide in zip(buffers[::2], buffers[1::2], slides, strict=True)
        ]
        runner, outputs = decoder.runner(backend, weights), {}
        for token in range(row["steps"]):
            if token == 1 and backend.mutable:
                for number in written:
                    weights[number] *= -1
            elif token == 1:
                runner = decoder.runner(backend, weights | {number: -weights[number] for number in written})
            elif token == 2:
                pasts = [_moved(backend, past, row["steps"] + 2) for past in pasts]
            with backend.decoding(_LONG):
                given = [a[f"input {index}"][token, ...] for index in range(len(decoder.inputs))]
                outputs[f"output of token {token}"] = runner(given, pasts)
            pasts = [Past(p.keys, p.values, p.first + s, p.stop + 1) for p, s in zip(pasts, slides, strict=True)]
        for layer, past in enumerate(pasts):
            live = (..., slice(past.first, past.stop), slice(None))
            outputs |= {f"keys of layer {layer}": past.keys[live], f"values of layer {layer}": past.values[live]}
        return Run(outputs, lambda _: {})

    def is_step(self, row: Values) -> bool:
        return False  # `start` has been through `decoding` already


def _moved(backend: Backend, past: Past, spare: int) -> Past:
    """As a full cache grows."""
    count = past.stop - past.first
    live = [buffer[..., past.first : past.stop, :] for buffer in (past.keys, past.values)]
    keys, values = (
        backend.write_rows(backend.zeros((*x.shape[:2], count + spare, x.shape[3]), x.dtype), 0, x) for x in live
    )
    return Past(keys, values, 0, count)


class _Decoder:
    """A row's instructions, as a generation records them. `gains` are the weights that lie around 1."""

    def __init__(self, row: Values) -> None:
        self.row = row
        self.shapes: list[tuple[int, ...]] = []
        self.instructions: list[Instruction] = []
        self.weights: list[int] = []
        self.gains: set[int] = set()
        self.inputs: list[int] = []
        x = self._value((1, 1, row["model"]), self.inputs)
        pairs = row["width"] // (4 if row["rope"] == "partial" else 2)
        count = {"none": 0, "two": 2}.get(row["rope"], 1)
        rotations = [[self._value((1, pairs), self.inputs) for _ in "cs"] for _ in range(count)]
        if not rotations:  # learned positions
            x = self._do("add", [x, self._value(self.shapes[x], self.inputs)])
        for layer in range(row["layers"]):
            normed = self._norm(x)
            x = self._do("add", [x, self._attention(normed, layer, rotations[layer % count] if rotations else None)])
            x = self._do("add", [x, self._mlp(normed if row["block"] == "parallel" else self._norm(x))])
        self.output = self._norm(x)

    def runner(self, backend: Backend, weights: dict[int, Array]) -> StepRunner:
        step = RecordedStep(self.instructions, self.shapes, weights, self.inputs, self.output)
        with backend.decoding(_LONG):
            return backend.replay(step, _LONG) or KernelByKernel(backend, step)

    def _attention(self, x: int, layer: int, rotation: list[int] | None) -> int:
        row, width = self.row, self.row["width"]
        heads = row["kv_heads"] * row["group"]
        counts = heads, row["kv_heads"], row["kv_heads"]
        q, k, v = (self._reshape(self._linear(x, count * width), (1, count, 1, width)) for count in counts)
        if row["qk_norm"] == "yes":
            q, k = self._norm(q), self._norm(k)
        if rotation:
            q, k = (self._do("rope", [each, *rotation], row["rope"] == "interleaved") for each in (q, k))
        scale = width**-0.5 if row["scale"] == "usual" else row["scale"]
        context = self._reshape(self._do("attend", [q, k, v], layer, scale), (1, 1, heads * width))
        if row["block"] == "output_gate":
            context = self._do("gated_activation", [self._linear(x, heads * width), context], "sigmoid")
        return self._linear(context, row["model"])

    def _mlp(self, x: int) -> int:
        row, is_gated = self.row, self.row["gated"] == "yes"
        self.last_gate = len(self.shapes)
        wide = [self._linear(x, row["mlp"]) for _ in range(1 + is_gated)]
        return self._linear(self._do("gated_activation" if is_gated else "activation", wide, row["kind"]), row["model"])

    def _norm(self, x: int) -> int:
        kind, shape = self.row["norm"], self.shapes[x][-1:]
        weight = self._value(shape, self.weights)
        if kind == "offset":
            weight = self._do("shift", [weight], 1.0)
        else:
            self.gains.add(weight)
        bias = self._value(shape, self.weights) if kind == "layer" and self.row["bias"] == "yes" else None
        return self._do("norm", [x, weight, bias], self.row["eps"], kind == "layer")

    def _linear(self, x: int, outputs: int) -> int:
        weight = self._value((outputs, self.shapes[x][-1]), self.weights)
        bias = self._value((outputs,), self.weights) if self.row["bias"] == "yes" else None
        return self._do("linear", [x, weight, bias], shape=(1, 1, outputs))

    def _reshape(self, x: int, shape: tuple[int, ...]) -> int:
        return self._do("reshape", [x], shape, shape=shape)

    def _do(self, kernel: str, inputs: Sequence[Any], *options: Any, shape: tuple[int, ...] | None = None) -> int:
        output = self._value(shape or self.shapes[inputs[0]], [])
        self.instructions.append(Instruction(kernel, output, tuple(inputs), options))
        return output

    def _value(self, shape: tuple[int, ...], among: list[int]) -> int:
        among.append(len(self.shapes))
        self.shapes.append(shape)
        return among[-1]
