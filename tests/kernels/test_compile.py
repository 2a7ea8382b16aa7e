"""Every program that the backend can launch compiles for NVIDIA's and AMD's GPUs."""

import pytest

from .compilers import CompileError, find_hiprtc, hiprtc_code, nvrtc_usage
from .host_kernels import kernel_names

pytest.importorskip("cupy")
PROGRAMS = pytest.importorskip("headwise_cupy._programs").PROGRAMS


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_nvrtc_compiles_it_into_registers(program, architecture):
    usage = nvrtc_usage(program.source(), architecture)
    assert sorted(usage) == sorted(kernel_names(program.source())) != []
    assert {name: use for name, use in usage.items() if use.spilled_bytes or use.stack_bytes} == {}


def test_a_spill_would_be_seen():
    program = next(each for each in PROGRAMS if each.file == "attention_forward")
    squeezed = program.source().replace("#define RESIDENT 2", "#define RESIDENT 4")
    assert nvrtc_usage(squeezed, "sm_90")["attention_forward"].spilled_bytes > 0


@pytest.fixture
def hiprtc():
    return find_hiprtc() or pytest.skip("hiprtc is not installed: set HEADWISE_HIP_PREFIX, or install ROCm")


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942"])
@pytest.mark.parametrize("program", [p for p in PROGRAMS if not p.needs_tensor_cores], ids=lambda p: p.name)
def test_hiprtc_compiles_it(hiprtc, program, architecture):
    code = hiprtc_code(hiprtc, program.source(), architecture)
    assert code.startswith(b"\x7fELF")
    assert architecture.encode() in code
    assert all(f"{name}.kd".encode() in code for name in kernel_names(program.source()))  # a kernel's descriptor


def test_a_compile_error_names_the_file_and_line(hiprtc):
    program = next(each for each in PROGRAMS if each.file == "rope")
    broken = program.source().replace("KERNEL rope(", "KERNEL rope(Unknown u, ")
    with pytest.raises(CompileError, match=r"rope\.cu:5:"):
        hiprtc_code(hiprtc, broken, "gfx90a")
