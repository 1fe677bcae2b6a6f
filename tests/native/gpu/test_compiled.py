"""What zig makes of each module: PTX that NVIDIA's assembler takes, and linked code objects for AMD."""

import re
import shutil
import subprocess

import pytest

from mxtile.native.gpu.modules import all_modules
from mxtile.native.gpu.targets import AMD_TARGETS, GFX1100, NVIDIA_TARGETS, SM_90
from tests.native.gpu import code_objects
from tests.native.gpu.backends import UNLIKE
from tests.oracle.required import lacking

PTXAS = shutil.which("ptxas")
QUICK = {(SM_90, "mxfp6-bf16"), (SM_90, "attention128"), (SM_90, "chain128"), (GFX1100, "mxfp6-int8")}
FOR_EVERY_TARGET = {"mxfp6-bf16", "attention128-q4_0"}
OF_EACH_KIND = {
    "mxfp6-fp8",
    "mxfp6-int8",
    "nvfp4-fp4",
    "q4_k-bf16",
    "attention128",
    "chain128",
    "rows",
    "general576-q8_0",
    "indexer128",
    "state_space128",
    "networks",
}

ATTENDING = {"attention.c": ["attend_one", "attend_batch"], "general.c": ["attend_general"]}
MMA = "mma.sync.aligned."
MMA_BF16, MMA_F16 = (f"{MMA}m16n8k16.row.col.f32.{kind}" for kind in ("bf16", "f16"))
MXFP6_BY_FP8 = f"{MMA}m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e2m3.e4m3"
MXFP8_BY_FP8 = MXFP6_BY_FP8.replace("e2m3", "e4m3")
BLOCK_SCALED = {
    "mxfp6-fp8": MXFP6_BY_FP8,
    "mxfp4-fp8": MXFP8_BY_FP8,  # Its codes become E4M3s in registers.
    "mxfp8-fp8": MXFP8_BY_FP8,
    "nvfp4-fp8": f"{MMA}m16n8k16.row.col.f32.e4m3.e4m3",
    "nvfp4-fp4": f"{MMA}m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1",
}

SUDOT4, WMMA = 0x16, {"f16": 0x40, "bf16": 0x41, "int8": 0x44, "fp8": 0x46}
"""Opcodes, from the RDNA manuals."""


def marks(target, name):
    """CI compiles nearly all for `sm_90`, a module of each kind for the other unlike targets, and two for the rest."""
    if (target, name) in QUICK:
        return ()
    is_usual = (target is SM_90 and not re.fullmatch(r"general\d+-\w+", name)) or (
        target in UNLIKE and name in OF_EACH_KIND
    )
    return pytest.mark.oracle if is_usual or name in FOR_EVERY_TARGET else pytest.mark.full


def each_module(targets):
    cases = [
        pytest.param(t, m, id=f"{t.name}-{m.name}", marks=marks(t, m.name)) for t in targets for m in all_modules(t)
    ]
    return pytest.mark.parametrize(("target", "module"), cases)


def intended_ptx(target, module):
    """The instruction that each kernel is there for."""
    if module.source.name == "chain.c":
        return {"run_chain": MMA_BF16}
    if module.source.name != "products.c" or module.name == "f32-bf16":
        return dict.fromkeys(ATTENDING.get(module.source.name, ()), MMA_F16)
    format, activations = module.name.split("-")
    if activations == "bf16":
        batch = "wgmma.mma_async" if target is SM_90 else MMA_BF16
        return {"multiply_few": MMA_BF16, "multiply_batch": batch}
    if activations == "int8":
        depth = 16 if format == "nvfp4" else 32
        return {"multiply_records": f"{MMA}m16n8k{depth}.row.col.s32.s8.s8"}
    return {"multiply_records": BLOCK_SCALED[module.name]}


@each_module(NVIDIA_TARGETS)
def test_ptx_has_the_intended_instructions_and_assembles_without_spills(target, module, tmp_path):
    path = module.artifact(target).get() / module.file(target)
    kernels = {body.partition("(")[0]: body for body in path.read_text().split(".entry ")[1:]}
    assert all(".maxntid" in body.partition("{")[0] for body in kernels.values())
    for kernel, instruction in intended_ptx(target, module).items():
        assert instruction in kernels[kernel]

    if not PTXAS:
        lacking("there is no ptxas, so the PTX was not assembled")
    if target.architecture not in subprocess.run([PTXAS, "--help"], capture_output=True, text=True).stdout:
        lacking(f"this ptxas is too old for {target.name}")
    command = [PTXAS, f"-arch={target.architecture}", "-v", path, "-o", tmp_path / "out.cubin"]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert re.findall(r"(\d+) bytes stack frame", report) == ["0"] * len(kernels)
    assert "Performance Loss" not in report


def intended_opcodes(module):
    if module.source.name != "products.c" or module.name == "f32-bf16":
        return dict.fromkeys(ATTENDING.get(module.source.name, ()), WMMA["f16"])
    activations = module.name.split("-")[1]
    return {"multiply_records": WMMA[activations]} | ({"multiply_one": SUDOT4} if activations == "int8" else {})


@each_module(AMD_TARGETS)
def test_a_code_object_links_with_the_intended_instructions_and_no_scratch_memory(target, module):
    image = (module.artifact(target).get() / module.file(target)).read_bytes()
    assert code_objects.metadata(image)["amdhsa.target"] == f"amdgcn-amd-amdhsa--{target.architecture}"
    for kernel in code_objects.kernels(image).values():
        assert (kernel[".private_segment_fixed_size"], kernel[".vgpr_spill_count"]) == (0, 0)
        assert (kernel[".wavefront_size"], kernel[".group_segment_fixed_size"]) == (32, 0)
        own, *hidden = kernel[".args"]
        assert (own[".offset"], own[".value_kind"]) == (0, "by_value")
        # amd.h reads these by their place, and the runtime fills in only those that are listed.
        places = {argument[".value_kind"]: argument[".offset"] - hidden[0][".offset"] for argument in hidden}
        assert not hidden or (places["hidden_block_count_x"], places["hidden_group_size_x"]) == (0, 12)
    for kernel, opcode in intended_opcodes(module).items():
        assert opcode in code_objects.packed_opcodes(image, kernel)
