"""Views whose rows are whole vectors wide, but start at addresses that a load of 16 bytes cannot use."""

from headwise_conformance._cases import kernels
from headwise_conformance._cases.attention_kernels import AttentionKernel
from headwise_conformance._checks import strided
from headwise_conformance._checks.contract import UNALIGNED

_WIDTH = 64

for _subject in (
    *(AttentionKernel(seen, 9, 9, widths=(_WIDTH, _WIDTH), label="unaligned") for seen in ("causal", "padded")),
    AttentionKernel("causal", 1, 9, widths=(_WIDTH, _WIDTH), label="unaligned"),
    kernels.linear("unaligned", (2, 3, _WIDTH), _WIDTH),
    kernels.norm("unaligned", (2, 3, _WIDTH), False),
    kernels.rope("unaligned", (2, 2, 3, _WIDTH), "half", _WIDTH // 2),
    kernels.activation("silu", (2, 3, _WIDTH), True, ".unaligned"),
):
    strided(_subject, layouts=UNALIGNED)
