"""Our declarations of the vendors' libraries against their own headers, where an SDK is installed."""

import os
import re
import shutil
from pathlib import Path

import pytest

from mxtile.native.build import zig
from mxtile.native.gpu.drivers import driver
from mxtile.native.gpu.drivers.driver import FOLDER, C, ffi
from tests.oracle.required import lacking

TOOLKITS = [Path(ptxas).resolve().parents[1] for ptxas in filter(None, [shutil.which("ptxas")])]
TOOLKITS += sorted(Path("/usr/local").glob("cuda*"))
CUDA_HEADER = next((header for kit in TOOLKITS for header in kit.glob("targets/*/include/cuda.h")), None)
ROCM_INCLUDE = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "include")
HIP_HEADER = ROCM_INCLUDE / "hip" / "hip_runtime_api.h"
NONE = ("", "void")


def parameter_sizes(declaration):
    """C expressions for the sizes of a prototype's parameters."""
    parameters = [re.sub(r"\s+", " ", parameter).strip() for parameter in declaration.split(",")]
    return [f"sizeof({re.sub(r'[A-Za-z_]+$', '', parameter)})" for parameter in parameters if parameter not in NONE]


def same_parameters(ours, declared):
    """`declared` gives the vendor's parameters for a function's symbol."""
    for name, parameters in re.findall(r"^int (\w+)\(([^)]*)\);", ours, re.MULTILINE):
        for our, their in zip(parameter_sizes(parameters), parameter_sizes(declared(name)), strict=True):
            yield f"{our} == {their}"


def same_members(struct, names):
    yield f"sizeof({struct}) == {ffi.sizeof(struct)}"
    for our, their in names.items():
        yield f"offsetof({struct}, {their}) == {ffi.offsetof(struct, our)}"


def same_numbers(out_of_memory, non_blocking, pinning):
    yield f"({pinning}) == {driver.PORTABLE_AND_MAPPED}"
    yield f"{out_of_memory} == {driver.OUT_OF_MEMORY}"
    yield f"{non_blocking} == {driver.NON_BLOCKING_STREAM}"


def assert_compiles(folder, header, facts, *flags):
    lines = ["#include <stddef.h>", f'#include "{header}"', *(f'_Static_assert({fact}, "");' for fact in facts)]
    assert len(facts) > 50
    (folder / "facts.c").write_text("\n".join(lines))
    zig("cc", *flags, "-c", folder / "facts.c", "-o", folder / "facts.o")


def test_cuda(tmp_path):
    if not CUDA_HEADER:
        lacking("no cuda.h lies near ptxas, or in /usr/local")
    ours, theirs = (FOLDER / "cuda_api.h").read_text(), CUDA_HEADER.read_text()
    # The header declares `cuMemAlloc`, say, and a macro turns that into the library's current symbol.
    spellings = {name: name for name in re.findall(r"CUDAAPI (cu\w+)", theirs)}
    for plain, symbol in re.findall(r"^ *#define (cu\w+) +(?:\w+\()?(cu\w+)", theirs, re.MULTILINE):
        spellings.pop(plain, None)
        spellings[symbol] = plain

    def declared(symbol):
        return re.search(rf"^CUresult CUDAAPI {spellings[symbol]}\(([^)]*)\)", theirs, re.MULTILINE)[1]

    config = {
        "grid": "gridDimX",
        "block": "blockDimX",
        "shared_bytes": "sharedMemBytes",
        "stream": "hStream",
        "attributes": "attrs",
        "attribute_count": "numAttrs",
    }
    facts = [
        *(f"{name} == {getattr(C, name)}" for name in re.findall(r"\b(CU\w+) =", ours)),
        *same_numbers(
            "CUDA_ERROR_OUT_OF_MEMORY",
            "CU_STREAM_NON_BLOCKING",
            "CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP",
        ),
        *same_members("CUlaunchAttribute", {"id": "id", "value": "value"}),
        *same_members("CUlaunchConfig", config),
        *same_parameters(ours, declared),
    ]
    assert_compiles(tmp_path, CUDA_HEADER, facts)


@pytest.mark.skipif(not HIP_HEADER.exists(), reason="no ROCm headers; ROCM_PATH says where they are")
def test_hip(tmp_path):
    ours, theirs = (FOLDER / "hip_api.h").read_text(), re.sub(r"\s*__dparm\(\w+\)", "", HIP_HEADER.read_text())

    def declared(symbol):
        return re.search(rf"^hipError_t {symbol.removesuffix('R0600')}\(([^)]*)\)", theirs, re.MULTILINE)[1]

    members = "name", "uuid", "totalGlobalMem", "sharedMemPerBlock", "warpSize", "multiProcessorCount"
    members += "integrated", "gcnArchName"
    facts = [
        f"hipMemAdviseSetCoarseGrain == {C.hipMemAdviseSetCoarseGrain}",
        *same_numbers("hipErrorOutOfMemory", "hipStreamNonBlocking", "hipHostRegisterPortable | hipHostRegisterMapped"),
        *same_members("hipDeviceProp_tR0600", {member: member for member in members}),
        *same_parameters(ours, declared),
    ]
    assert_compiles(tmp_path, HIP_HEADER, facts, "-D__HIP_PLATFORM_AMD__", "-I", ROCM_INCLUDE)
