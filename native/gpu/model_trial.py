"""Tries a real model on a GPU against the CPU. Its matmuls fill the card and wrap the rings, as tiny ones do not."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.native.build import zig_version
from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.cpu.targets import CPU_TARGETS, SCALAR
from mxtile.native.engine import Engine, Limits
from mxtile.native.gpu.coverage import cpu_only
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import OutOfMemory
from mxtile.native.gpu.engine import GpuEngine
from mxtile.native.gpu.footprint import Footprint
from mxtile.native.gpu.selfcheck import check_kernels
from mxtile.native.ops import Experts, KeepOutputs, Op
from mxtile.native.program import Program, layers_of, without_experts
from mxtile.native.sequences import Sequences
from mxtile.native.split_engine import SplitEngine
from mxtile.system.errors import MxtileError
from mxtile.system.threads import default_threads

TOKENS = 136
"""More than a block of the prefill kernels takes, and more than two pages of the KV cache."""
FEW, REPEATED = 8, 16
LIMITS = Limits(TOKENS, TOKENS, preload=False)
USUAL_ERROR, RARE_ERROR, RARE_SHARE = 0.15, 0.6, 0.1
"""The error allowed in the median token's logits, and in all but a share of the tokens. The CPU's 8-bit activations
cost 0.03 to 0.04 in the median, and rounding may send a token to another expert."""
NEAR_MISS = 2
"""Up to so many times the allowed error may be the CPU's own, so the exact but slow CPU back end then decides."""


@dataclass(frozen=True)
class _Place:
    opener: Callable[[Sequence[Program], Limits], Engine]

    def open(self, programs: Sequence[Program], limits: Limits) -> Engine:
        return self.opener(programs, limits)


class TrialPart(NamedTuple):
    program: Program
    on_host: set[Op]

    @property
    def extent(self) -> list[int]:
        """How many layers of experts the card runs, and how many ops in all."""
        on_card = [op for op in self.program.ops if op not in self.on_host]
        return [len(on_card) - len(without_experts(on_card)), len(on_card)]


def fitting_part(device: Device, program: Program) -> TrialPart:
    """The model, or as many of its layers as fit beside its head. It gives every token's logits.

    If no layer with experts fits, the layers go without them. Those whose result a later op needs stay, for the CPU to
    run. The CPU also runs the embedding, unless the card has room left for it.
    """
    embedding, *layers, head = layers_of([program])
    footprint = Footprint(device, [program], LIMITS)
    room = footprint.usable_bytes - footprint.work_bytes - footprint.bytes(head)
    lean = [[op for op in layer if not (isinstance(op, Experts) and op.accumulate)] for layer in layers]
    leading = next((at for at, layer in enumerate(layers) if without_experts(layer) != layer), 0)
    for candidates, on_card, too_few in ((layers, layers, leading), (lean, list(map(without_experts, layers)), 0)):
        if len(sizes := [size for size in accumulate(map(footprint.bytes, on_card)) if size <= room]) > too_few:
            has_room = sizes[-1] + footprint.bytes(embedding, beside=head) <= room
            taken = set(chain(embedding * has_room, *on_card[: len(sizes)], head))
            ops = [op for op in chain(embedding, *candidates[: len(sizes)], head) if not isinstance(op, KeepOutputs)]
            return TrialPart(replace(program, ops=tuple(ops)), cpu_only(ops) | set(ops) - taken)
    raise OutOfMemory(f"it has only {footprint.usable_bytes / 1e6:,.0f} MB of memory to spare")


def _write(gpu: Sequences) -> tuple[list[int], Floats]:
    """A text that the model samples itself, since random tokens would give it nothing to be sure of, and its logits."""
    rng, tokens, rows = np.random.default_rng(0), [gpu.program.vocabulary // 2], []
    for at in range(TOKENS):
        rows.append(gpu.forward(tokens[-1:], at)[0].copy())
        known = rows[-1][: gpu.program.vocabulary]
        tokens.append(int((known + rng.gumbel(size=len(known))).argmax()))
    return tokens[:TOKENS], np.array(rows)


def _read(sequences: Sequences, tokens: Sequence[int], step: int) -> Floats:
    return np.concatenate(
        [sequences.forward(tokens[at : at + step], at, step).copy() for at in range(0, len(tokens), step)]
    )


class _Errors(NamedTuple):
    usual: float
    rare: float

    @property
    def share(self) -> float:
        """Of what is allowed."""
        return max(self.usual / USUAL_ERROR, self.rare / RARE_ERROR)


def _compare(found: Floats, wanted: Floats) -> _Errors:
    """What all of a token's logits have in common changes nothing, and is left out."""
    with np.errstate(all="ignore"):
        errors = np.nan_to_num((found - wanted).std(axis=1) / wanted.std(axis=1), nan=np.inf, posinf=np.inf)
    return _Errors(*np.sort(errors)[[len(errors) // 2, int(len(errors) * (1 - RARE_SHARE))]].tolist())


def try_model(device: Device, part: TrialPart) -> dict[str, float]:
    """The median error of each kind of kernel. Raises MxtileError if the card fails."""
    check_kernels(device, program := part.program)
    target = next(
        (one for one in CPU_TARGETS if one.runs_here() and (zig_version() or one.artifact().cached())), SCALAR
    )
    card, host = _Place(partial(GpuEngine, device)), _Place(partial(CpuEngine, target))
    limits = replace(LIMITS, threads=default_threads())
    with closing(SplitEngine([program], lambda op: host if op in part.on_host else card, limits)) as engine:
        tokens, decoded = _write(gpu := Sequences(engine, program))
        if not np.array_equal(_read(gpu, tokens[:REPEATED], 1), decoded[:REPEATED], equal_nan=True):
            raise MxtileError("it gave two different results for the same tokens")
        found = {"decoding": decoded, "short batches": _read(gpu, tokens[: 2 * FEW], FEW)}
        found["prefill"] = _read(gpu, tokens, TOKENS)
    for reference in dict.fromkeys((target, SCALAR)):
        with closing(CpuEngine(reference, [program], limits)) as cpu:
            wanted = _read(Sequences(cpu, program), tokens, TOKENS)
        errors = {kind: _compare(logits, wanted[: len(logits)]) for kind, logits in found.items()}
        if not 1 < max(each.share for each in errors.values()) <= NEAR_MISS:
            break
    for kind, each in errors.items():
        if each.share > 1:
            sizes = f"by {each.usual:.0%}, and for some tokens by {each.rare:.0%}"
            raise MxtileError(f"in {kind}, its logits differ from the CPU's {sizes}")
    return {kind: each.usual for kind, each in errors.items()}
