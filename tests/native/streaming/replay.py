"""Replays a model's routing against the cache's eviction, LRU and the offline optimum, and prints their hit rates.

python -m tests.native.streaming.replay MODEL.gguf TEXT [TOKENS]
"""

import os
import sys
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

import numpy as np

from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.native.backends import select_backend
from mxtile.native.cpu.targets import SCALAR
from mxtile.native.engine import Limits
from mxtile.native.library import load
from mxtile.native.operands import Buffer
from mxtile.native.ops import Experts, Norm
from mxtile.native.sequences import Sequences
from mxtile.native.streaming.binding import streaming_artifact
from mxtile.runtime.model import Model

SHARES = (0.05, 0.125, 0.25, 0.5, 0.75)
CONTEXT = 512


def record(model, tokens):
    """The chosen experts, as [token][layer][top_k]. The tokens are cut into texts of `CONTEXT`."""
    ops, routers = [], {}
    for op in model.program.ops:
        ops.append(op)
        if isinstance(op, Experts):
            routers[op] = Buffer("kept", op.router.width)
            ops.append(Norm(routers[op], op.router, np.ones(op.router.width, np.float32), 1e-6))  # keeps the order
    program = replace(model.program, ops=tuple(ops))
    sequences = Sequences(engine := select_backend().open([program], Limits(CONTEXT, CONTEXT, 2)), program)
    texts = []
    for start in range(0, len(tokens), CONTEXT):
        text = tokens[start : start + CONTEXT]
        sequences.forward(text, 0, len(text))
        layers = [np.argsort(-engine._buffers[kept][: len(text)])[:, : op.top_k] for op, kept in routers.items()]
        texts.append(np.stack(layers, 1))
    engine.close()
    return np.concatenate(texts)


def requests(trace):
    return [
        [(layer, expert) for expert in sorted(chosen)] for row in trace.tolist() for layer, chosen in enumerate(row)
    ]


def lru_hit_rate(trace, slots):
    held, hits = OrderedDict(), 0
    for request in requests(trace):
        found = [key for key in request if key in held]
        hits += len(found)
        for key in found + [key for key in request if key not in held]:
            held[key] = held.move_to_end(key) if key in held else None
            if len(held) > slots:
                held.popitem(last=False)
    return hits / trace.size


def optimal_hit_rate(trace, slots):
    """Belady's rule: evict what is needed latest. An expert takes a slot while it is being used."""
    wanted, upcoming, next_uses = requests(trace), {}, []
    for time in reversed(range(len(wanted))):
        next_uses.append({key: upcoming.get(key, len(wanted)) for key in wanted[time]})
        upcoming |= dict.fromkeys(wanted[time], time)
    held, hits = {}, 0
    for uses in reversed(next_uses):
        missing = [key for key in uses if key not in held]
        hits += len(uses) - len(missing)
        held |= {key: use for key, use in uses.items() if key in held}
        for key in sorted(missing, key=uses.get, reverse=True):
            if len(held) == slots:
                del held[max(held, key=held.get)]
            held[key] = uses[key]
    return hits / trace.size


def cache_hit_rate(trace, slots):
    """Of the real cache, with experts of one byte that it reads from /dev/zero."""
    library, types = load(streaming_artifact()), load(SCALAR.artifact()).ffi
    experts, zeros = int(trace.max()) + 1, os.open("/dev/zero", os.O_RDONLY)
    layers = library.ffi.new("mx_layer[]", [([(zeros, False, 0, 1)] * 3, 0)] * trace.shape[1])
    memory = library.ffi.new("uint8_t[]", slots * library.lib.mx_slot_bytes(layers))
    cache = library.lib.mx_cache_open(layers, len(layers), experts, [(memory, slots)], 1, 1, False)
    store, wave = types.cast("mx_store *", cache), types.new("mx_held_expert[]", experts)
    for request in requests(trace):
        store.request(store, request[0][0], [(expert, 1, False) for _, expert in request], len(request), 1)
        while store.next(store, wave) > 0:
            pass
    hits = library.lib.mx_cache_counters(cache).hits
    library.lib.mx_cache_close(cache)
    os.close(zeros)
    return hits / trace.size


def main(path, text, count="4096"):
    model = Model.load(Path(path))
    trace = record(model, Tokenizer(model.file).encode(Path(text).read_text())[: int(count)])
    print("share  slots    LRU  cache  optimum")
    for share in SHARES:
        slots = round(share * trace.shape[1] * (trace.max() + 1))
        rates = (rate(trace, slots) for rate in (lru_hit_rate, cache_hit_rate, optimal_hit_rate))
        print(f"{share:5}  {slots:5}", *(f"{rate:6.1%}" for rate in rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
