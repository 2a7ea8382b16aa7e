"""Turns the kernels into machine code that needs no Numba.

In that code a kernel is called `module.function`. It takes the address of a board (see `team`) and then NumPy's array
objects as they are, and returns 0 for success, 1 for want of memory, or `WRONG_ARRAY` plus the index of an argument
that is not what it was compiled for.
"""

import json
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from headwise_numpy._compiled import team
from headwise_numpy._compiled.vectors import KERNELS
from headwise_numpy._loader import WRONG_ARRAY

MODULES = ("matmul", "norms", "activations", "rope", "attention", "single_token", "program", "delta")
_WORD, _INT, _BYTE = ir.IntType(64), ir.IntType(32), ir.IntType(8)
_POINTER = _BYTE.as_pointer()
# These layouts are part of the stable ABIs of CPython and of NumPy 2. An object's header ends in its type.
_HEADER = ir.LiteralStructType([ir.ArrayType(_BYTE, object.__basicsize__ - 8), _POINTER])
_DTYPE = ir.LiteralStructType([_HEADER, _POINTER, *[_BYTE] * 4])  # the scalar type, kind, character and byte order
_ARRAY = ir.LiteralStructType(  # data, the number of axes, shape, strides, base, dtype and flags
    [_HEADER, _WORD, _INT, _WORD.as_pointer(), _WORD.as_pointer(), _POINTER, _DTYPE.as_pointer(), _INT]
)
_CONTIGUOUS, _ALIGNED, _WRITEABLE = 0x1, 0x100, 0x400
# All that the kernels need of Numba's runtime: a block that starts with its reference count, with its data's address in
# the fourth word.
_RUNTIME = """
declare ptr @malloc(i64)
declare void @free(ptr)
define ptr @NRT_MemInfo_alloc_aligned(i64 %size, i32 %alignment) {
  %total = add i64 %size, 128
  %block = call ptr @malloc(i64 %total)
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %done, label %fill
fill:
  %start = ptrtoint ptr %block to i64
  %past = add i64 %start, 127
  %data = and i64 %past, -64
  %place = getelementptr i64, ptr %block, i64 3
  store i64 1, ptr %block
  store i64 %data, ptr %place
  br label %done
done:
  ret ptr %block
}
define void @NRT_MemInfo_call_dtor(ptr %block) {
  call void @free(ptr %block)
  ret void
}
"""


def _field(builder: Any, structure: Any, *path: int) -> Any:
    return builder.load(builder.gep(structure, [_INT(index) for index in (0, *path)]))


def _check(builder: Any, kind: Any, value: Any, index: int) -> None:
    """Machine code trusts what it is given, so a wrong array must stop here."""

    def require(condition: Any) -> None:
        with builder.if_then(builder.not_(condition), likely=False):
            builder.ret(_INT(WRONG_ARRAY + index))

    is_subtype, ndarray = (
        cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT, [_POINTER] * 2), f"headwise_{name}")
        for name in ("is_subtype", "ndarray")
    )
    found = builder.call(is_subtype, [_field(builder, value, 0, 1), builder.bitcast(ndarray, _POINTER)])
    require(builder.icmp_signed("!=", found, _INT(0)))
    axes, any_dtype = _field(builder, value, 2), kind.dtype == types.uint8
    require(builder.icmp_signed(">=" if kind.layout == "C" else "==", axes, _INT(kind.ndim - _merges(kind))))
    flags = _INT(_CONTIGUOUS * (kind.layout == "C") | _ALIGNED * (not any_dtype) | _WRITEABLE * kind.mutable)
    require(builder.icmp_signed("==", builder.and_(_field(builder, value, 7), flags), flags))
    if not any_dtype:
        dtype, wanted = _field(builder, value, 6), np.dtype(str(kind.dtype))
        require(builder.icmp_signed("==", _field(builder, dtype, 3), _BYTE(ord(wanted.char))))
        require(builder.icmp_signed("!=", _field(builder, dtype, 4), _BYTE(ord(">"))))


def _merges(kind: Any) -> bool:
    return bool(kind.layout == "C")


def _fields(builder: Any, kind: Any, value: Any) -> list[Any]:
    """An array as a function of Numba's takes it."""
    data, axes, shape, strides = (_field(builder, value, index) for index in (1, 2, 3, 4))
    item = _WORD(np.dtype(str(kind.dtype)).itemsize)
    if _merges(kind):
        leading = builder.sub(builder.sext(axes, _WORD), _WORD(kind.ndim - 1))
        first = cgutils.alloca_once_value(builder, _WORD(1))
        with cgutils.for_range(builder, leading) as loop:
            builder.store(builder.mul(builder.load(first), builder.load(builder.gep(shape, [loop.index]))), first)
        rest = (builder.gep(shape, [builder.add(leading, _WORD(i))]) for i in range(kind.ndim - 1))
        sizes, steps = [builder.load(size) for size in (first, *rest)], [item]
        for size in sizes[:0:-1]:
            steps.insert(0, builder.mul(steps[0], size))
    else:
        sizes, steps = ([builder.load(builder.gep(p, [_WORD(i)])) for i in range(kind.ndim)] for p in (shape, strides))
    count = _WORD(1)
    for size in sizes:
        count = builder.mul(count, size)
    return [_POINTER(None), _POINTER(None), count, item, builder.inttoptr(data, _POINTER), *sizes, *steps]


def _invoke(builder: Any, dispatcher: Any, values: Sequence[Any]) -> tuple[Any, Any]:
    """Call a function of Numba's. It gives a status, and leaves its result in the place that is returned too."""
    [result] = dispatcher.overloads.values()
    kind = result.target_context.call_conv.get_function_type(result.signature.return_type, result.signature.args)
    function, place = ir.Function(builder.module, kind, result.fndesc.mangled_name), builder.alloca(_WORD)
    given = zip([place, builder.alloca(_POINTER), *values], kind.args, strict=True)
    return builder.call(function, [builder.bitcast(value, wanted) for value, wanted in given]), place


def _entry(name: str, dispatcher: Any) -> str:
    """The function that Python calls. It checks the arrays, and shares a call of the kernel among threads."""
    [result], module = dispatcher.overloads.values(), ir.Module()
    kinds = result.signature.args
    taken = [
        _ARRAY.as_pointer() if isinstance(kind, types.Array) else result.target_context.get_argument_type(kind)
        for kind in kinds
    ]
    entry = ir.Function(module, ir.FunctionType(_INT, taken), name)
    builder, values = ir.IRBuilder(entry.append_basic_block()), []
    for index, (kind, value) in enumerate(zip(kinds, entry.args, strict=True)):
        if isinstance(kind, types.Array):
            _check(builder, kind, value, index)
        values += _fields(builder, kind, value) if isinstance(kind, types.Array) else [value]
    if dispatcher is team.watch:
        builder.ret(_invoke(builder, dispatcher, values)[0])
        return str(module)
    counters = cgutils.alloca_once(builder, ir.ArrayType(_WORD, team.TEAM_BYTES // 8), zfill=True)
    board, values[0] = values[0], builder.ptrtoint(counters, _WORD)
    packed = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values))

    member = ir.Function(module, ir.FunctionType(_INT, [_WORD]), f"{name}.member")
    inner = ir.IRBuilder(member.append_basic_block())
    unpacked = [_field(inner, inner.inttoptr(member.args[0], packed.type), i) for i in range(len(values))]
    inner.ret(_invoke(inner, dispatcher, unpacked)[0])

    _, status = _invoke(
        builder, team.share, [board, values[0], *(builder.ptrtoint(p, _WORD) for p in (member, packed))]
    )
    builder.ret(builder.load(builder.bitcast(status, _INT.as_pointer())))
    return str(module)


def _machine_code(pieces: Sequence[str], entries: set[str]) -> bytes:
    program, *others = map(binding.parse_assembly, [*pieces, _RUNTIME])
    for other in others:
        other.triple, other.data_layout = program.triple, program.data_layout
        for symbol in (*program.functions, *program.global_variables):  # a callee comes with each of its callers
            if not symbol.is_declaration and symbol.linkage.name in ("external", "linkonce_odr"):
                symbol.linkage = "weak_odr"
        program.link_in(other)
    for symbol in (*program.functions, *program.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith("llvm."):
            symbol.linkage = "external" if symbol.name in entries else "internal"
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), 3, "pic", "jitdefault", jit=True
    )
    options = binding.create_pipeline_tuning_options(3)
    options.loop_vectorization = True
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(program, passes)
    wanted = (function.name for function in program.functions if function.is_declaration)
    if absent := [name for name in wanted if name.startswith(("numba_", "NRT_", "Py", "_Py"))]:
        raise RuntimeError(f"the kernels call {', '.join(absent)}, but run without Numba and without the interpreter")
    return bytes(machine.emit_object(program))


def build(modules: Sequence[str] = MODULES) -> bytes:
    """A line of JSON, with the modules' public integers and the kernels' argument types; and then the machine code."""
    constants = {
        f"{name}.{key}": value
        for name in modules
        for key, value in vars(import_module(f"{__package__}.{name}")).items()
        if key.isupper() and not key.startswith("_") and isinstance(value, int)
    }
    kernels: dict[str, Any] = {
        f"{each.__module__.rpartition('.')[2]}.{each.__name__}": each for each in (team.watch, *KERNELS)
    }
    arguments = {name: list(map(str, each.signatures[0])) for name, each in kernels.items()}
    pieces = [each.inspect_llvm(each.signatures[0]) for each in (team.share, *kernels.values())]  # type: ignore[union-attr]
    code = _machine_code([*pieces, *map(_entry, kernels, kernels.values())], set(kernels))
    return json.dumps({"constants": constants, "arguments": arguments}).encode() + b"\n" + code
