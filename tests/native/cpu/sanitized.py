"""Builds every CPU library with the address and undefined-behaviour checks.

`python -m tests.native.cpu.sanitized MODULE ARGUMENTS` runs a module, such as pytest, on those libraries. zig compiles
the checks in, and the system's C compiler supplies their runtimes.
"""

import ctypes
import os
import runpy
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np

from mxtile.native import library
from mxtile.native.cpu import binding
from mxtile.native.cpu.binding import BoundOps
from mxtile.native.cpu.targets import FOLDER, CpuTarget
from mxtile.system import mapping
from tests.fuzzing import judge

CHECKS = (
    *("address", "alignment", "array-bounds", "bool", "builtin", "float-cast-overflow", "integer-divide-by-zero"),
    *("nonnull-attribute", "null", "pointer-overflow", "shift-base", "shift-exponent", "signed-integer-overflow"),
    *("unreachable", "vla-bound"),
)
FLAGS = (
    *("-Xclang", f"-fsanitize={','.join(CHECKS)}"),
    *("-Xclang", "-O0", "-mllvm", "-asan-instrumentation-with-call-threshold=0"),  # Both save compiling time.
    *("-Dmx_scratch_alloc=mx_scratch_alloc_exactly", "-Dmx_scratch_per_thread=mx_scratch_per_thread_exactly"),
)
PAGE, LEAST_ALIGNMENT = 4096, 8
SLOWDOWN = 30
"""Of checked and unoptimized kernels. The fuzzers must not take it for a hang."""
STAND_INS = {FOLDER / "engine.c": Path(__file__).with_name("exact_scratch.c")}
"""Sources that are compiled in place of others."""


def run(code, *arguments, **options):
    """Python code, in a process that has the runtimes."""
    asked = (["cc", f"-print-file-name=lib{name}.so"] for name in ("asan", "ubsan"))
    environment = os.environ | {
        "LD_PRELOAD": " ".join(subprocess.check_output(command, text=True).strip() for command in asked),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:quarantine_size_mb=16:malloc_context_size=2",
        "PYTEST_ADDOPTS": "--capture=sys -p no:cacheprovider",  # A report would die with a captured descriptor.
    }
    code = f"from tests.native.cpu import sanitized; sanitized.install(); {code}"
    # Older sanitizers cannot start where a new kernel spreads addresses widely.
    command = ["setarch", "--addr-no-randomize", sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], check=False, **options)


def run_module(*arguments, **options):
    return run("sanitized.start_module()", *arguments, **options)


def start_module():
    runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)


def _exactly(size, *_, offset=0, **__):
    """In place of `mapping.reserve_zeroed`, whose pages the sanitizer knows nothing of."""
    libc, start, total = ctypes.CDLL(None), ctypes.c_void_p(), offset + size
    if libc.posix_memalign(ctypes.byref(start), ctypes.c_size_t(PAGE), ctypes.c_size_t(total)):
        raise MemoryError
    ctypes.memset(start, 0, total)
    libc.__asan_poison_memory_region(start, ctypes.c_size_t(offset))
    block = (ctypes.c_uint8 * size).from_address(start.value + offset)
    weakref.finalize(block, libc.free, start).atexit = False
    return np.frombuffer(block, np.uint8)


def _alone(weight):
    """With no neighbours to hide an overrun, and aligned as badly as a GGUF may have it."""
    data = _exactly(weight.data.size, offset=LEAST_ALIGNMENT)
    data[:] = weight.data
    return replace(weight, data=data)


def install():
    flags, sources, artifact = library.compiler_flags, CpuTarget.sources, CpuTarget.artifact
    bind, reserve_zeroed = BoundOps._weight, mapping.reserve_zeroed

    def with_originals(target, triple=None):
        made = artifact(target, triple)
        return replace(made, inputs=[*made.inputs, *library.with_headers(list(STAND_INS))])

    os.environ.pop("LD_PRELOAD")  # Not for zig.
    judge.CPU_SECONDS *= SLOWDOWN
    binding.MOST_PARTS = 0
    library.compiler_flags = lambda *machine: [*flags(*machine), *FLAGS]
    CpuTarget.sources = lambda target: [STAND_INS.get(path, path) for path in sources(target)]
    CpuTarget.artifact = with_originals
    BoundOps._weight = lambda ops, weight: bind(ops, _alone(weight))
    for module in [module for name, module in sys.modules.items() if name.startswith("mxtile.")]:
        if vars(module).get("reserve_zeroed") is reserve_zeroed:
            module.reserve_zeroed = _exactly


if __name__ == "__main__":
    sys.exit(run_module(*sys.argv[1:]).returncode)
