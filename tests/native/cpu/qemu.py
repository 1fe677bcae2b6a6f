"""Runs the Arm builds of the engine under qemu-user, behind the interface of any other back end."""

import shutil
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from mxtile.native.backends import CpuBackend
from mxtile.native.build import SOURCE_ROOT, Artifact, zig
from mxtile.native.cpu.binding import BoundOps, HostMemory, allocate_state
from mxtile.native.cpu.targets import PROBE, SCALAR
from mxtile.native.engine import count_rows
from mxtile.native.library import compiler_flags, load, with_headers
from mxtile.native.operands import Buffer

LIBC = Path("/usr/aarch64-linux-gnu")
PAGE, ADDRESS = 4096, 1 << 37
OLDEST_CPUS = {"neon-dotprod": "neoverse-n1", "neon-i8mm": "max"}
"""On the first, an instruction from a later extension would fault."""


def obstacle():
    return None if shutil.which("qemu-aarch64") and LIBC.is_dir() else "needs qemu-user and libc6-arm64-cross"


def guest_command(target, cpu):
    sources = [*target.sources(), PROBE, Path(__file__).with_name("guest.c")]
    flags = [*compiler_flags("aarch64-linux-gnu.2.17", target.cpu), *target.flags(), "-rtlib=none"]

    def make(folder):
        zig("cc", *flags, "-I", SOURCE_ROOT, *(path for path in sources if path.suffix == ".c"), "-o", folder / "guest")

    program = Artifact(f"{target.name} guest", with_headers(sources), flags, make).get() / "guest"
    return ["qemu-aarch64", "-L", LIBC, "-cpu", cpu, program]


class GuestOps(BoundOps):
    """Ops that point into the shared file. Each array keeps its place in a page, between two forbidden pages."""

    def __init__(self, program, buffers):
        self.places, self.fences = {}, [0]
        super().__init__(
            SimpleNamespace(library=load(SCALAR.artifact())), program.ops, buffers, program.activation_dtype
        )

    def place(self, array):
        if id(array) not in self.places:
            start = self.fences[-1] + PAGE + array.ctypes.data % PAGE
            self.places[id(array)] = start, array
            self.fences.append(-(-(start + array.nbytes) // PAGE) * PAGE)
        return self.places[id(array)][0]

    def _address(self, kind, array):
        return self._ffi.cast(f"{kind} *", ADDRESS + self.place(array))


class GuestEngine:
    """It takes one program and one pool of state, and starts the guest when it has both."""

    def __init__(self, command, program, limits):
        self._command, self.limits, self._program = command, limits, program
        self._buffers = {one: np.zeros((limits.batch, one.width), np.float32) for one in program.operands(Buffer)}
        self._ops = GuestOps(program, self._buffers)
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115

    def allocate(self, state_ops, pages, slots):
        ops, limits, sizeof = self._ops, self.limits, self._ops._ffi.sizeof
        self._state = allocate_state(ops._pool, state_ops, pages, slots)
        ops._batch([], self._state, None)
        self._batch_at = ops.place(np.zeros(sizeof("mx_batch"), np.uint8))
        self._spans_at = ops.place(np.zeros(limits.sequences * sizeof("mx_span"), np.uint8))
        self._ints_at = ops.place(np.zeros(limits.batch + pages, np.int32))
        ops_at = ops.place(np.frombuffer(ops._ffi.buffer(ops._structs), np.uint8))
        self._memory = np.memmap(self._file.name, np.uint8, "w+", shape=ops.fences[-1] + PAGE)
        for start, array in ops.places.values():
            self._write(start, array)
        numbers = [ADDRESS, limits.threads, limits.prefetch or 0, ADDRESS + ops_at, len(self._program.ops)]
        numbers += [ADDRESS + at for at in (self._batch_at, *ops.fences)]
        command = [*self._command, self._file.name, *map(str, numbers)]
        self._guest = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        memories = {op: HostMemory(self._shared(memory.address)) for op, memory in self._state.memories.items()}
        return replace(self._state, memories=memories)

    def _shared(self, array):
        return np.ndarray(array.shape, array.dtype, self._memory, self._ops.place(array))

    def _write(self, start, data):
        raw = np.frombuffer(data, np.uint8)
        self._memory[start : start + raw.size] = raw

    def run(self, program, spans, state, inputs):
        if self._file.closed:
            raise ValueError("the engine is closed")
        ffi, (rows, kept), integers = self._ops._ffi, count_rows(program, spans, inputs), []

        def ints(values):
            integers.extend(values)
            return ffi.cast("int32_t *", ADDRESS + self._ints_at) + len(integers) - len(values)

        structs = ffi.new("mx_span[]", self._ops._batch(spans, self._state, ints))
        tokens = ints([token for span in spans for token in span.tokens])
        batch = ffi.new("mx_batch *", (tokens, rows, ffi.cast("mx_span *", ADDRESS + self._spans_at), len(spans)))
        self._write(self._ints_at, np.array(integers, np.int32))
        self._write(self._spans_at, ffi.buffer(structs))
        self._write(self._batch_at, ffi.buffer(batch))
        self._guest.stdin.write(b".")
        assert self._guest.stdout.read(1), f"the emulated engine ended with status {self._guest.wait()}"
        return {buffer: self._shared(self._buffers[buffer])[:kept] for buffer in program.outputs}

    def close(self):
        if not self._file.closed:
            self._file.close()
            self._guest.communicate()


@dataclass(frozen=True)
class QemuBackend(CpuBackend):
    @property
    def target(self):
        return self.targets[0]

    def obstacle(self):
        return obstacle()

    def open(self, programs, limits):
        (program,) = programs
        return GuestEngine(guest_command(self.target, OLDEST_CPUS[self.name]), program, limits)
