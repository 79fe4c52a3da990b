"""The CPU kernels compiled for Arm, and run by an emulator on this process's own memory."""

import ctypes
import platform
from dataclasses import replace
from functools import cache

import pytest
import torch
from llvmlite import binding, ir
from matrices import create_random_packed, round_up_columns
from unicorn import UC_ARCH_ARM64, UC_HOOK_MEM_UNMAPPED, UC_MODE_ARM, UC_PROT_ALL, Uc, arm64_const

from menobit.kernels.matmul.cpu import dispatch
from menobit.kernels.matmul.cpu.instructions import INSTRUCTION_SETS, detect_instruction_sets
from menobit.kernels.matmul.cpu.ir_builder import I8, I64, Program
from menobit.nn.cpu_matmul import CpuMatmul

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="test_matmul_cpu.py runs natively"
)

(ARM,) = (entry for entry in INSTRUCTION_SETS if "dotprod" in entry.features)
REGION_BYTES, STACK_BYTES = 1 << 30, 1 << 20
Task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


@cache
def compile_for_arm(spec):
    """Return the JIT engine that owns the compiled code, and the code's assembly."""
    module = ir.Module()
    task = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64, I64, I8.as_pointer()]), "task")
    task.attributes.add("nounwind")  # keeps Arm unwind tables out of this process
    entry, body = task.append_basic_block(), task.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    spec.emit(Program(builder := ir.IRBuilder(body), *task.args))
    builder.ret_void()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module.triple = "aarch64-unknown-linux-gnu"
    machine = binding.Target.from_triple(module.triple).create_target_machine(features="+dotprod")
    parsed = binding.parse_assembly(str(module))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(parsed, passes)
    assembly = machine.emit_assembly(parsed.clone())
    engine = binding.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine, assembly


def emulate_task(code, *arguments):
    def map_region(arm, access, address, *_):
        start = address - address % REGION_BYTES
        arm.mem_map_ptr(start, REGION_BYTES, UC_PROT_ALL, start)
        return True

    arm, stack = Uc(UC_ARCH_ARM64, UC_MODE_ARM), torch.empty(STACK_BYTES, dtype=torch.uint8)
    arm.ctl_set_cpu_model(arm64_const.UC_CPU_ARM64_MAX)
    arm.hook_add(UC_HOOK_MEM_UNMAPPED, map_region)
    for index, value in enumerate(arguments):
        arm.reg_write(arm64_const.UC_ARM64_REG_X0 + index, value)
    arm.reg_write(arm64_const.UC_ARM64_REG_SP, stack.data_ptr() + STACK_BYTES)
    arm.reg_write(arm64_const.UC_ARM64_REG_LR, stack.data_ptr())
    arm.emu_start(code, stack.data_ptr())


@pytest.fixture
def run_emulated(monkeypatch):
    """Return a function that calls its argument with emulated kernels, and adds their assembly."""

    def run_function(function):
        tasks, assemblies = [], set()

        def compile_kernel(spec):
            engine, assembly = compile_for_arm(spec)

            def task(*arguments):
                emulate_task(engine.get_function_address("task"), *arguments)
                assemblies.add(assembly)

            tasks.append(Task(task))
            return ctypes.cast(tasks[-1], ctypes.c_void_p).value

        with monkeypatch.context() as patch:
            patch.setattr(dispatch, "compile_kernel", compile_kernel)
            return function(), "".join(assemblies)

    return run_function


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("format", "options", "tokens", "instruction"),
    [
        ("int4-g64", {}, 1, "sdot"),
        ("int4-g32-asym-bf16", {"scaled": True, "rotated": True}, 4, "sdot"),
        ("int7-g48", {}, 2, "sdot"),
        ("int8-row-keep9", {}, 2, "sdot"),
        ("int8-tensor-asym", {"activations": "int8-static"}, 2, "sdot"),
        ("q3_k", {}, 2, "sdot"),
        ("nvfp4", {}, 2, "tbl"),
        ("trellis2-mean", {}, 2, "tbl"),
        ("trellis4", {}, 7, "tbl"),
        ("fp8-e4m3-row", {}, 2, "fmla"),
        ("nf4", {"arithmetic": "float"}, 2, "fmla"),
    ],
)
def test_arm_matmul_matches_host(run_emulated, format, options, tokens, instruction):
    columns = round_up_columns(format, 288)
    _, packed = create_random_packed(format, (35, columns), **options)
    inputs, bias = torch.randn(tokens, columns), torch.randn(35)
    inputs[0, 5] = 60  # an outlier
    host = replace(
        detect_instruction_sets()[0], block_shapes=detect_instruction_sets()[0].block_shapes[1:2]
    )  # as other tests compile it
    expected = CpuMatmul(packed.packing, host)(packed.data, inputs, bias)
    actual, assembly = run_emulated(
        lambda: CpuMatmul(packed.packing, ARM)(packed.data, inputs, bias)
    )
    assert f"\t{instruction}\t" in assembly
    assert (actual - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("format", ["q4_k", "iq4_xs", "f16", "trellis5-mean"])
def test_arm_dequantize_is_bit_exact(run_emulated, format):
    (matrix, packed), rows = create_random_packed(format, (35, 256)), torch.tensor([34, 0, 16])
    actual, _ = run_emulated(
        lambda: dispatch.DequantizeLauncher(packed.packing.layout, ARM)(packed.data, rows)
    )
    assert torch.equal(actual, matrix.decode_weights()[rows])
