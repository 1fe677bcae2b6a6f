"""Times a GPU back end on random weights in real shapes, and checks the results of what it times.

python -m tests.native.gpu.benchmark [--backend hip] [--free-mb N] [--cpu-moe] [SHAPE:FORMAT[:ACTIVATIONS]]...
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace

import cffi
import numpy as np

from mxtile.formats.quant.table import WRITTEN_FORMATS
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.native.gpu.arithmetic import Arithmetic
from mxtile.native.gpu.retiling import device_format, device_size
from mxtile.native.gpu.targets import SM_90
from mxtile.native.operands import Weight
from mxtile.native.ops import Embed, Experts
from mxtile.native.placement import place
from mxtile.native.sequences import Sequences
from mxtile.system.threads import default_threads
from tests.native.gpu.shapes import SHAPES, random_model
from tests.native.programs import open_sequences, relative_error

CASES = ("qwen3-4b:mxfp6", "llama3-8b:mxfp6", "llama3-8b:nvfp4", "qwen3-30b-a3b:mxfp6")
BATCH, STEPS, DEPTH, REPEATS = 512, 128, 4096, 5
FEW = 8
CHECKED_TOKENS = 3
TOLERANCES, ROUTED_TOLERANCE = {"bf16": 0.02, "int8": 0.06, "fp8": 0.2, "fp4": 0.6}, 0.1
"""By the coarsest type of activations. Any rounding can send a token to another expert."""
COPY_ON_DEVICE = {"cuda": "cuMemcpyDtoD_v2", "hip": "hipMemcpyDtoD"}


def seconds(work):
    """The median, after a run to warm up."""
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def copy_bandwidth(backend, size=1 << 30, copies=20):
    """Bytes read and written in a second by the driver's own copy."""
    ffi, driver, function = cffi.FFI(), backend.device.driver, COPY_ON_DEVICE[backend.name]
    ffi.cdef(f"int {function}(void *to, void *from, size_t bytes);")
    copier = type(driver)(ffi.dlopen(backend.library_name()))
    backend.device.enter()
    with ExitStack() as cleanup:
        to, source = (driver.get("allocate", "void *", size) for _ in range(2))
        for address in (to, source):
            cleanup.callback(driver.call, "free", address)
        backend.device.upload(source, np.random.default_rng(0).integers(256, size=size, dtype=np.uint8))

        def copy():
            for _ in range(copies):
                copier.call(function, to, source, size)
            driver.call("synchronize")

        return 2 * size * copies / seconds(copy)


def bytes_per_token(program):
    """Of the weights that decoding reads, as NVIDIA's cards hold them: not the embedding table, nor the KV cache."""
    shares = {op.table: 0 for op in program.ops if isinstance(op, Embed)}
    for op in program.ops:
        if isinstance(op, Experts):
            shares |= dict.fromkeys((op.gate, op.up, op.down), op.top_k / op.router.width)
    return sum(
        device_size(SM_90, weight, device_format(weight)) * shares.get(weight, 1) for weight in program.operands(Weight)
    )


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
    with open_sequences(select_backend("scalar"), program, limits) as engine:
        return engine.forward(tokens[:CHECKED_TOKENS], 0, CHECKED_TOKENS).copy()


def worst_error(engine, tokens, exact, is_brief):
    """The start of a full batch, a short one and decoding against the CPU, and decoding against prefill at depth."""
    pairs = [(engine.forward(tokens[:count], 0, count)[:CHECKED_TOKENS].copy(), exact) for count in (BATCH, FEW)]
    pairs.append((decode(engine, tokens, 0, CHECKED_TOKENS).copy(), exact[-1:]))
    depth = 0 if is_brief else DEPTH
    deep = prefill(engine, tokens, 0, depth + STEPS).copy()
    pairs.append((decode(engine, tokens, depth, depth + STEPS), deep))
    return np.max([relative_error(*pair) for pair in pairs])


def speeds(engine, tokens, is_brief):
    """Tokens a second, by llama-bench's names. Each test finds the cache as the one before left it.

    A split model `is_brief`: it is not measured at depth.
    """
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
        if end <= BATCH or not is_brief
    }


def measure(backend, case, bandwidth, cpu_moe=False):
    """Prints a line, and returns whether the results were right."""
    shape, format, chosen = (*case.split(":"), None)[:3]
    plain, arithmetic = random_model(SHAPES[shape], WRITTEN_FORMATS[format]), Arithmetic(backend.device.target, chosen)
    tokens, size = text_for(plain), bytes_per_token(plain)
    limits = Limits(DEPTH + BATCH, BATCH, default_threads(), cpu_moe=cpu_moe)
    placement = place(backend, [program := replace(plain, activation_dtype=chosen)], limits)
    with closing(Sequences(placement.open(), program)) as engine:
        found = speeds(engine, tokens, is_split := len(placement.parts) > 1)
        error = worst_error(engine, tokens, exact_logits(plain, tokens), is_split)
    kinds = arithmetic.of_one(format), arithmetic.of_batch(format, is_prefill=True)
    right = error < max(ROUTED_TOLERANCE * bool(SHAPES[shape].experts or is_split), *map(TOLERANCES.get, kinds))
    figures = "  ".join(f"{name} {speed:.0f}" for name, speed in found.items())
    share = f"{size / 1e9:.2f} GB a token, {found[f'tg{STEPS}'] * size / bandwidth:.1%} of the copy"
    print(
        f"{case} ({', '.join(kinds)})  {figures}  ({share})  error {error:.4f}{'' if right else '  WRONG'}", flush=True
    )
    for part in placement.parts if is_split else ():
        print(f"    {part.what} on {part.where}: {part.bytes / 1e9:.1f} GB")
    return right


def usual_cases(target):
    """With each type of activations on one shape, which shows what the narrower ones gain on a card."""
    return [*CASES, *(f"llama3-8b:{'nvfp4' if kind == 'fp4' else 'mxfp6'}:{kind}" for kind in target.activations)]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", choices=COPY_ON_DEVICE, default="cuda")
    parser.add_argument("--free-mb", type=int, help="take all the rest of the GPU's memory first")
    parser.add_argument("--cpu-moe", action="store_true")
    parser.add_argument("cases", nargs="*")
    options = parser.parse_args()
    backend = select_backend(options.backend)
    bandwidth = copy_bandwidth(backend)
    print(f"{backend.device.name}, {backend.device.target.name}: a copy moves {bandwidth / 1e9:.0f} GB/s")
    if options.free_mb:
        backend.device.driver.get("allocate", "void *", backend.device.free_memory()[0] - options.free_mb * 10**6)
    right = [
        measure(backend, case, bandwidth, options.cpu_moe)
        for case in options.cases or usual_cases(backend.device.target)
    ]
    return not all(right)


if __name__ == "__main__":
    sys.exit(main())
