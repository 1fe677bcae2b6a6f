"""Times the cuda back end on random weights in real shapes, and checks the results of what it times.

python -m tests.native.gpu.benchmark [SHAPE:FORMAT]...
"""

import statistics
import sys
import time
from contextlib import ExitStack, closing

import cffi
import numpy as np

from mxtile.formats.table import FORMATS
from mxtile.native.backends import select_backend
from mxtile.native.gpu.backend import DRIVER_LIBRARY
from mxtile.native.gpu.driver import Driver
from mxtile.native.program import Embed, Experts, Limits, Weight
from mxtile.native.threads import default_threads
from tests.native.gpu.shapes import SHAPES, random_model
from tests.native.programs import relative_error

CASES = ("qwen3-4b:mxfp6", "llama3-8b:mxfp6", "llama3-8b:nvfp4", "qwen3-30b-a3b:mxfp6")
BATCH, STEPS, DEPTH, REPEATS = 512, 128, 4096, 5
FEW = 8
CHECKED_TOKENS = 3
TOLERANCE, ROUTED_TOLERANCE = 0.02, 0.1
"""Rounding can send a token to another expert."""


def seconds(work):
    """The median, after a run to warm up."""
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def copy_bandwidth(device, size=1 << 30, copies=20):
    """Bytes read and written in a second by the driver's own copy."""
    ffi, driver = cffi.FFI(), device.driver
    ffi.cdef("int cuMemcpyDtoD_v2(void *to, void *from, size_t bytes);")
    copier = Driver(ffi.dlopen(DRIVER_LIBRARY))
    device.enter()
    with ExitStack() as cleanup:
        to, source = (driver.get("cuMemAlloc_v2", "void *", size) for _ in range(2))
        for address in (to, source):
            cleanup.callback(driver.call, "cuMemFree_v2", address)
        driver.call("cuMemcpyHtoD_v2", source, np.random.default_rng(0).bytes(size), size)

        def copy():
            for _ in range(copies):
                copier.call("cuMemcpyDtoD_v2", to, source, size)
            driver.call("cuCtxSynchronize")

        return 2 * size * copies / seconds(copy)


def bytes_per_token(program):
    """Of the weights that decoding reads. The embedding table and the KV cache are not counted."""
    shares = {op.table: 0 for op in program.ops if isinstance(op, Embed)}
    for op in program.ops:
        if isinstance(op, Experts):
            shares |= dict.fromkeys((op.gate, op.up, op.down), op.top_k / op.router.width)
    return sum(weight.data.size * shares.get(weight, 1) for weight in program.operands(Weight))


def prefill(engine, tokens, start, end):
    for at in range(start, end, BATCH):
        logits = engine.forward(tokens[at : min(at + BATCH, end)], at, int(at + BATCH >= end))
    return logits


def decode(engine, tokens, start, end):
    for at in range(start, end):
        logits = engine.forward(tokens[at : at + 1], at)
    return logits


def text_for(program):
    return np.random.default_rng(0).integers(program.vocabulary, size=DEPTH + BATCH).tolist()


def exact_logits(program, tokens):
    limits = Limits(CHECKED_TOKENS, CHECKED_TOKENS, default_threads())
    with closing(select_backend("scalar").open(program, limits)) as engine:
        return engine.forward(tokens[:CHECKED_TOKENS], 0, CHECKED_TOKENS).copy()


def worst_error(engine, tokens, exact):
    """The start of a full batch, a short one and decoding against the CPU, and decoding against prefill at depth."""
    pairs = [(engine.forward(tokens[:count], 0, count)[:CHECKED_TOKENS].copy(), exact) for count in (BATCH, FEW)]
    pairs.append((decode(engine, tokens, 0, CHECKED_TOKENS).copy(), exact[-1:]))
    deep = prefill(engine, tokens, 0, DEPTH + STEPS).copy()
    pairs.append((decode(engine, tokens, DEPTH, DEPTH + STEPS), deep))
    return np.max([relative_error(*pair) for pair in pairs])


def speeds(engine, tokens):
    """Tokens a second, by llama-bench's names. Each test finds the cache as the one before left it."""
    tests = {
        f"tg{STEPS}": (decode, 0, STEPS),
        f"pp{FEW}": (prefill, 0, FEW),
        f"pp{BATCH}": (prefill, 0, BATCH),
        f"pp{DEPTH}": (prefill, 0, DEPTH),
        f"pp{BATCH}@{DEPTH}": (prefill, DEPTH, DEPTH + BATCH),
        f"tg{STEPS}@{DEPTH}": (decode, DEPTH, DEPTH + STEPS),
    }
    return {
        name: (end - start) / seconds(lambda run=run, start=start, end=end: run(engine, tokens, start, end))
        for name, (run, start, end) in tests.items()
    }


def main(cases):
    backend = select_backend("cuda")
    bandwidth = copy_bandwidth(backend.device)
    print(f"{backend.device.name}, {backend.device.target.name}: a copy moves {bandwidth / 1e9:.0f} GB/s")
    all_right = True
    for case in cases:
        shape, format = case.split(":")
        program = random_model(SHAPES[shape], FORMATS[format])
        tokens, size = text_for(program), bytes_per_token(program)
        with closing(backend.open(program, Limits(DEPTH + BATCH, BATCH))) as engine:
            found = speeds(engine, tokens)
            error = worst_error(engine, tokens, exact_logits(program, tokens))
        right = error < (ROUTED_TOLERANCE if SHAPES[shape].experts else TOLERANCE)
        all_right &= right
        figures = "  ".join(f"{name} {speed:.0f}" for name, speed in found.items())
        share = f"{size / 1e9:.2f} GB a token, {found[f'tg{STEPS}'] * size / bandwidth:.1%} of the copy"
        print(f"{case}  {figures}  ({share})  error {error:.4f}{'' if right else '  WRONG'}", flush=True)
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or CASES))
