"""Cases at listed sizes, which the tables cover. Their names are released, so a pattern can still ask for them."""

from headwise_conformance._case import ALL, WIDE, superseded
from headwise_conformance._cases import delta_rule
from headwise_conformance._cases.attention_kernels import AttentionKernel, other_entries
from headwise_conformance._cases.kernels import activation, linear, norm, rope
from headwise_conformance._checks import LENGTHS, against_reference
from headwise_conformance._subjects import Kernel

_LONG: dict[str, tuple[int, ...]] = {
    "causal": (511, 512, 513, 1023, 1025),
    "full": (513, 1024),
    "window": (600,),
    "wide_window": (1025,),
    "padded": (513,),
    "biased": (1025,),
}


def _attention() -> list[Kernel]:
    found: list[Kernel] = []
    for seen in ("full", "causal", "window", "masked", "padded", "biased"):
        found += [AttentionKernel(seen, length, length) for length in (7, 8, 63, 64, 65)]
        other_entries(two_tiles := AttentionKernel(seen, 129, 129, batch=1))
        found += [two_tiles, AttentionKernel(seen, 1, 65), AttentionKernel(seen, 9, 130)]
    found += [AttentionKernel(seen, 140, 7, batch=1) for seen in ("full", "causal", "window")]
    for seen, lengths in _LONG.items():
        found += [AttentionKernel(seen, n, n, batch=1, heads=(2, 1) if n < 1000 else (1, 1)) for n in lengths]
    found += [AttentionKernel("causal", 1, length) for length in LENGTHS if length > 100]
    found += [AttentionKernel(seen, 17, 1025, batch=1) for seen in ("causal", "window", "masked", "padded")]
    for widths in ((16, 16), (32, 32), (64, 64), (80, 48), (128, 128), (192, 128), (256, 256)):
        label = "width_{}_{}".format(*widths)
        found += [AttentionKernel("causal", n, 33, batch=1, heads=(2, 1), widths=widths, label=label) for n in (1, 33)]
    for heads in ((1, 1), (3, 3), (5, 1), (12, 3)):
        found.append(AttentionKernel("causal", 9, 9, batch=3, heads=heads, label="heads_{}_{}".format(*heads)))
    return found


def _tokenwise(length: int, odd: bool) -> list[Kernel]:
    return [
        linear(f"tokens_{length}", (1, length, 5), 3),
        linear(f"width_{length}", (3, length), min(length, 70), bias=False),
        norm(f"width_{length}", (3, length), False),
        norm(f"width_{length}", (3, length), True),
        norm(f"tokens_{length}", (length, 6), odd),
        rope(f"tokens_{length}", (1, 2, length, 4), "interleaved" if odd else "half", 2),
        activation("silu", (3, length), True, f".{length}"),
        activation("gelu", (3, length), False, f".{length}"),
    ]


with superseded():
    for _kernel in (*_attention(), *(each for i, n in enumerate(LENGTHS) for each in _tokenwise(n, bool(i % 2)))):
        against_reference(_kernel)
    for _kernel in (
        activation("silu", (1, 352, 1536), True, ".model_size"),
        rope("model_size", (2, 2, 200, 64), "half", 32, per_sample=True),
        linear("model_size", (2, 203, 576), 480),
        norm("model_size", (2, 230, 576), False),
        delta_rule.kernel("decay_first", 34, (1, 3, 160, 136)),
    ):
        against_reference(_kernel, ("float32",))
    for _order in ("decay_first", "decay_last"):
        for _length in (31, 33, 63, 64, 65):
            against_reference(delta_rule.kernel(_order, _length), ALL if _length == 65 else ("float32",))
        against_reference(delta_rule.kernel(_order, 1, (2, 3, 128, 128)))
        against_reference(delta_rule.kernel(_order, 67, (1, 2, 128, 96)), WIDE)
    for _order, _length in zip(("decay_first", "decay_last") * 3, (511, 512, 513, 1025, 1024, 1023), strict=True):
        against_reference(delta_rule.kernel(_order, _length), ("float32",), relevance=_length in (513, 1025))
    against_reference(delta_rule.kernel("decay_last", 257), ("float64", "bfloat16"))
