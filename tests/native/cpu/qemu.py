"""Runs the Arm builds of the engine under qemu-user, behind the interface of any other back end."""

import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from mxtile.native.backends import CpuBackend
from mxtile.native.build import SOURCE_ROOT, Artifact, zig
from mxtile.native.cpu.binding import BoundOps
from mxtile.native.cpu.targets import PROBE, SCALAR
from mxtile.native.library import compiler_flags, load, with_headers
from mxtile.native.operands import Buffer
from mxtile.native.recurrence import HostMemory, Recurrence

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

    def __init__(self, program, buffers, limits):
        self.places, self.fences = {}, [0]
        pool = SimpleNamespace(library=load(SCALAR.artifact()))
        super().__init__(pool, program.ops, buffers, limits.context, activation_dtype=program.activation_dtype)

    def place(self, array):
        if id(array) not in self.places:
            start = self.fences[-1] + PAGE + array.ctypes.data % PAGE
            self.places[id(array)] = start, array
            self.fences.append(-(-(start + array.nbytes) // PAGE) * PAGE)
        return self.places[id(array)][0]

    def _pointer(self, kind, array):
        return self._ffi.cast(f"{kind} *", ADDRESS + self.place(array))


class GuestEngine:
    def __init__(self, command, program, limits):
        self._limits, self._vocabulary = limits, program.vocabulary
        buffers = {buffer: np.zeros((limits.batch, buffer.width), np.float32) for buffer in program.operands(Buffer)}
        ops = GuestOps(program, buffers, limits)
        self._ffi = ops._ffi
        self._ops_at = ops.place(np.frombuffer(self._ffi.buffer(ops._ops), np.uint8))
        self._batch_at = ops.place(np.zeros(self._ffi.sizeof("mx_batch"), np.uint8))
        self._tokens_at = ops.place(np.zeros(limits.batch, np.int32))
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._memory = np.memmap(self._file.name, np.uint8, "w+", shape=ops.fences[-1] + PAGE)
        for start, array in ops.places.values():
            self._write(start, array)
        logits = buffers[program.logits]
        self._logits = np.ndarray(logits.shape, np.float32, self._memory, ops.place(logits))
        memories = [HostMemory(self._memory[ops.place(one.array) :][: one.size]) for one in ops.memories]
        self._recurrence = Recurrence(memories)
        self.rewind, self.snapshot = self._recurrence.rewind, self._recurrence.snapshot
        numbers = [ADDRESS, limits.threads, limits.prefetch, ADDRESS + self._ops_at, len(program.ops)]
        numbers += [ADDRESS + at for at in (self._batch_at, *ops.fences)]
        self._guest = subprocess.Popen(
            [*command, self._file.name, *map(str, numbers)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )

    def _write(self, start, data):
        raw = np.frombuffer(data, np.uint8)
        self._memory[start : start + raw.size] = raw

    def forward(self, tokens, position, outputs=1):
        if self._file.closed:
            raise ValueError("the engine is closed")
        self._limits.check(self._vocabulary, tokens, position, outputs)
        ids = self._ffi.cast("int32_t *", ADDRESS + self._tokens_at)
        with self._recurrence.advancing(position, len(tokens)) as pending:
            batch = self._ffi.new("mx_batch *", (ids, len(tokens), position, outputs, 1, pending))
            self._write(self._tokens_at, np.array(tokens, np.int32))
            self._write(self._batch_at, self._ffi.buffer(batch))
            self._guest.stdin.write(b".")
            assert self._guest.stdout.read(1), f"the emulated engine ended with status {self._guest.wait()}"
        return self._logits[:outputs]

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

    def open(self, program, limits):
        return GuestEngine(guest_command(self.target, OLDEST_CPUS[self.name]), program, limits)
