"""Checks with NVIDIA's own assembler and header, where the CUDA toolkit is installed."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from mxtile.native.build import zig
from mxtile.native.gpu.driver import C, ffi
from mxtile.native.gpu.targets import FOLDER, MODULES, SM_90, TARGETS

PTXAS = shutil.which("ptxas")
HEADER = next(iter(sorted(Path("/usr/local").glob("cuda*/include/cuda.h"))), None)


def case(target, module):
    quick = target is SM_90 and module.name in ("mxfp6", "attention128")
    return pytest.param(target, module, id=f"{target.name}-{module.name}", marks=() if quick else pytest.mark.oracle)


@pytest.mark.skipif(not PTXAS, reason="no ptxas")
@pytest.mark.parametrize(("target", "module"), [case(target, module) for target in TARGETS for module in MODULES])
def test_ptx_assembles_without_spills_and_uses_the_matrix_cores(target, module, tmp_path):
    path = target.artifact().get() / module.file
    command = [PTXAS, f"-arch={target.architecture}", "-v", path, "-o", tmp_path / "out.cubin"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    kernels = {body.partition("(")[0]: body for body in path.read_text().split(".entry ")[1:]}
    assert re.findall(r"(\d+) bytes stack frame", report) == ["0"] * len(kernels)
    assert "Performance Loss" not in report
    assert all(".maxntid" in body.partition("{")[0] for body in kernels.values())

    mma = "mma.sync.aligned.m16n8k16.row.col.f32."
    wanted = {
        "products.c": {
            "multiply_one": mma + "bf16",
            "multiply_few": mma + "bf16",
            "multiply_batch": "wgmma.mma_async" if target.hopper else mma + "bf16",
        },
        "attention.c": {"attend_one": mma + "f16", "attend_batch": mma + "f16"},
        "rows.c": {},
    }
    for kernel, instruction in wanted[module.source.name].items():
        assert instruction in kernels[kernel]


def parameter_sizes(declaration):
    """C expressions for the sizes of a prototype's parameters."""
    parameters = re.sub(r"\s+", " ", declaration).split(",")
    return [
        f"sizeof({re.sub(r'[A-Za-z_]+$', '', parameter.strip())})" for parameter in parameters if parameter != "void"
    ]


@pytest.mark.skipif(not HEADER, reason="no cuda.h")
def test_our_declarations_agree_with_the_toolkits(tmp_path):
    ours, theirs = (FOLDER / "driver.h").read_text(), HEADER.read_text()
    facts = [f"{name} == {getattr(C, name)}" for name in re.findall(r"\b(CU\w+) =", ours)]
    members = {
        "CUlaunchAttribute": {"id": "id", "value": "value"},
        "CUlaunchConfig": {
            "grid": "gridDimX",
            "block": "blockDimX",
            "shared_bytes": "sharedMemBytes",
            "stream": "hStream",
            "attributes": "attrs",
            "attribute_count": "numAttrs",
        },
    }
    for struct, names in members.items():
        facts.append(f"sizeof({struct}) == {ffi.sizeof(struct)}")
        facts += [f"offsetof({struct}, {their}) == {ffi.offsetof(struct, our)}" for our, their in names.items()]
    # The header declares `cuMemAlloc`, say, and a macro turns that into the library's current symbol.
    spellings = {name: name for name in re.findall(r"CUDAAPI (cu\w+)", theirs)}
    for plain, symbol in re.findall(r"^ *#define (cu\w+) +(?:\w+\()?(cu\w+)", theirs, re.MULTILINE):
        spellings.pop(plain, None)
        spellings[symbol] = plain
    for name, parameters in re.findall(r"^int (cu\w+)\((.*)\);", ours, re.MULTILINE):
        plain = spellings[name]
        declared = re.search(rf"^CUresult CUDAAPI {plain}\(([^)]*)\)", theirs, re.MULTILINE)[1]
        facts += [f"{a} == {b}" for a, b in zip(parameter_sizes(parameters), parameter_sizes(declared), strict=True)]
    lines = ["#include <stddef.h>", f'#include "{HEADER}"', *(f'_Static_assert({fact}, "");' for fact in facts)]
    (tmp_path / "facts.c").write_text("\n".join(lines))
    zig("cc", "-c", tmp_path / "facts.c", "-o", tmp_path / "facts.o")
