"""`python -m headwise_numpy._compiled MODULE...` writes a line of JSON, and then machine code that needs no Numba.

The line has each module's public integers, and the argument types of each of its public compiled functions. In the
code, such a function is called `module.function`, takes NumPy arrays as they are, and returns 0 for success.
"""

import json
import sys
from importlib import import_module
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core.dispatcher import Dispatcher

_WORD, _STATUS, _POINTER = ir.IntType(64), ir.IntType(32), ir.IntType(8).as_pointer()
# Past its header, a NumPy array holds these: data, the number of axes, shape, strides. It is part of NumPy's ABI.
_ARRAY = ir.LiteralStructType(
    [ir.ArrayType(ir.IntType(8), object.__basicsize__), _POINTER, _STATUS, _WORD.as_pointer(), _WORD.as_pointer()]
)
# All that the loops need of Numba's runtime: a block that starts with its reference count, with its data's address in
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


def _entry(name: str, result: Any) -> str:
    """The code that spreads each array into the fields which Numba's function takes, and calls it."""
    context, kinds, module = result.target_context, result.signature.args, ir.Module()
    inner = ir.Function(module, context.call_conv.get_function_type(types.void, kinds), result.fndesc.mangled_name)
    taken = [_ARRAY.as_pointer() if isinstance(k, types.Array) else context.get_argument_type(k) for k in kinds]
    outer = ir.Function(module, ir.FunctionType(_STATUS, taken), name)
    builder = ir.IRBuilder(outer.append_basic_block())
    given = [builder.alloca(_POINTER), builder.alloca(_POINTER)]  # for a result, and for an exception
    for kind, value in zip(kinds, outer.args, strict=True):
        if not isinstance(kind, types.Array):
            given.append(value)
            continue
        data, shape, strides = (builder.load(builder.gep(value, [_STATUS(0), _STATUS(i)])) for i in (1, 3, 4))
        sizes, steps = ([builder.load(builder.gep(p, [_WORD(i)])) for i in range(kind.ndim)] for p in (shape, strides))
        count = _WORD(1)
        for size in sizes:
            count = builder.mul(count, size)
        item = _WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
        given += [_POINTER(None), _POINTER(None), count, item, data, *sizes, *steps]
    arguments = [builder.bitcast(value, wanted) for value, wanted in zip(given, inner.ftype.args, strict=True)]
    builder.ret(builder.call(inner, arguments))
    return str(module)


def _described(kind: Any) -> Any:
    return [str(kind.dtype), kind.ndim, kind.layout, kind.mutable] if isinstance(kind, types.Array) else str(kind)


def _machine_code(program: Any, entries: set[str]) -> bytes:
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), 3, "pic", "jitdefault", jit=True
    )
    for symbol in (*program.functions, *program.global_variables):
        if not symbol.is_declaration and symbol.name not in entries and not symbol.name.startswith("llvm."):
            symbol.linkage = "internal"
    options = binding.create_pipeline_tuning_options(3)
    options.loop_vectorization = True
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(program, passes)
    wanted = (function.name for function in program.functions if function.is_declaration)
    if absent := [name for name in wanted if name.startswith(("numba_", "NRT_", "Py", "_Py"))]:
        raise RuntimeError(f"the loops call {', '.join(absent)}, but run without Numba and without the interpreter")
    return bytes(machine.emit_object(program))


def main(modules: list[str]) -> None:
    listing: dict[str, dict[str, Any]] = {"constants": {}, "functions": {}}
    pieces = []
    for name in modules:
        module = import_module(f"{__package__}.{name}")
        for key, value in vars(module).items():
            if key.startswith("_"):
                continue
            if isinstance(value, int):
                listing["constants"][f"{name}.{key}"] = value
            elif isinstance(value, Dispatcher) and value.__module__ == module.__name__:
                [(kinds, result)] = value.overloads.items()
                listing["functions"][f"{name}.{key}"] = list(map(_described, kinds))
                pieces += [value.inspect_llvm(kinds), _entry(f"{name}.{key}", result)]
    program, *others = map(binding.parse_assembly, [*pieces, _RUNTIME])
    for other in others:
        other.triple, other.data_layout = program.triple, program.data_layout
        for symbol in (*program.functions, *program.global_variables):  # a callee comes with each of its callers
            if not symbol.is_declaration and symbol.linkage.name in ("external", "linkonce_odr"):
                symbol.linkage = "weak_odr"
        program.link_in(other)
    for name in listing["functions"]:
        program.get_function(name).linkage = "external"
    code = _machine_code(program, set(listing["functions"]))
    sys.stdout.buffer.write(json.dumps(listing).encode() + b"\n" + code)


main(sys.argv[1:])
