"""Compiling LLVM's code for this CPU, and loading the result."""

import ctypes
import struct
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from llvmlite import binding

from trouper.errors import RunError


class Cpu(NamedTuple):
    name: str  # like the features, as LLVM knows it
    features: str
    lanes: int  # numbers in a vector
    registers: int

    def __reduce__(self) -> tuple[object, ...]:
        """A network that is unpickled on another machine must be compiled for that one."""
        return this_cpu, ()


@cache
def this_cpu() -> Cpu:
    features = ""
    with suppress(RuntimeError):  # Where LLVM can't list them, the name implies them.
        features = binding.get_host_cpu_features().flatten()
    lanes = 16 if "+avx512f" in features else 8 if "+avx" in features else 4
    few = binding.get_process_triple().startswith("x86") and lanes < 16
    return Cpu(binding.get_host_cpu_name(), features, lanes, 16 if few else 32)


@cache
def _start_llvm() -> None:
    try:
        binding.check_jit_execution()
    except OSError as error:
        raise RunError(
            "this process may not make memory executable, which Trouper needs to compile a network for the CPU. "
            "Allow it (systemd: MemoryDenyWriteExecute=no; SELinux: execmem), or set resources.kernels=false"
        ) from error
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()


class Kernel:
    """A compiled function of whole numbers and addresses. A call checks nothing, and releases the GIL."""

    def __init__(self, object_code: bytes, argument_count: int) -> None:
        self.object_code, self.argument_count = object_code, argument_count
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(this_cpu()))
        self._engine.add_object_file(binding.ObjectFileRef.from_data(object_code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("kernel")
        self.pack = struct.Struct(f"{argument_count}q").pack
        self.call_packed = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self.address)

    def __call__(self, *arguments: int) -> None:
        self.call_packed(self.pack(*arguments))


def machine_code(source: str, cpu: Cpu) -> bytes:
    """Compiles a module to an object file."""
    machine, module, passes = _machine(cpu), binding.parse_assembly(source), binding.create_new_module_pass_manager()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes.add_sroa_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def _machine(cpu: Cpu) -> Any:
    _start_llvm()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu.name, cpu.features, opt=2, jit=True)
