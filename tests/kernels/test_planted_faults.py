"""The checks on the host notice a broken kernel."""

import pytest

import headwise_conformance as conformance

ATTENTION = "sizes/kernel.attention/batch.2+kv_heads.2+group.3+queries.65+width.8/float32"


def replacing(old, new):
    return lambda source: source.replace(old, new)


def without_barrier_before(text):
    def edit(source):
        before, found, after = source.partition(text)
        start, _, rest = before.rpartition("__syncthreads();")
        return start + rest + found + after if found else source

    return edit


FAULTS = {
    "heads that cycle": (
        ATTENTION,
        replacing("kv_head = queries.head / call.group()", "kv_head = queries.head % call.k.shape[1]"),
        "tolerance",
    ),
    "a row too many": (
        ATTENTION,
        replacing("if (row >= result.shape[2] || c >=", "if (row > result.shape[2] || c >="),
        "out of bounds",
    ),
    "a misaligned read": (
        ATTENTION,
        replacing("PITCH = TILE + PACK;", "PITCH = TILE + PACK + 1;"),
        "misaligned",
    ),
    "no barrier before a tile is read": (ATTENTION, without_barrier_before("const int depth = at.first"), "race"),
    "no barrier before a tile is reused": (ATTENTION, without_barrier_before("stage<TILE, TILE>(left, own"), "race"),
    "a barrier that some threads skip": (
        ATTENTION,
        replacing("    if (!plain) {\n", "    if (!plain && threadIdx.x < 128) {\n"),
        "barrier",
    ),
    "no wait for an asynchronous copy": (
        "sizes/kernel.attention/group.2+queries.33+width.64/bfloat16",
        replacing("        finish_copies();\n", ""),
        "copy under way",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_fails_conformance(machine, fault):
    case, machine.edit, symptom = FAULTS[fault]
    (failure,) = conformance.run("cupy:tensor-cores", case).failures
    assert symptom in failure.message
    machine.edit = str
    assert conformance.run("cupy:tensor-cores", case).ok
