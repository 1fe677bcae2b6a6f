"""Finds the norms that need no kernel, because every op that reads their result can apply them as it reads."""

from collections.abc import Sequence

from mxtile.native.operands import Buffer
from mxtile.native.ops import Attention, Experts, Gated, Norm, Op, Project
from mxtile.native.program import Program


def _normalizable(op: Op) -> dict[Buffer, int]:
    """The inputs that the op's kernel can normalize as it reads them, each with the length of that norm."""
    if isinstance(op, Attention):
        return dict.fromkeys((op.query, op.key), op.head_size)
    return {op.source: op.source.width} if isinstance(op, Project | Gated | Experts) else {}


def _readers(norm: Norm, later: Sequence[Op], outputs: Sequence[Buffer]) -> list[Op] | None:
    """The ops that read the norm's result, or None if one of them needs it written out."""
    if norm.accumulate or norm.groups > 1:
        return None
    readers: list[Op] = []
    source_changed = False
    for op in later:
        if norm.out in op.reads:
            # Only `Experts` has finished reading its source before it writes.
            overwrites = norm.source in op.writes and not isinstance(op, Experts)
            fits = _normalizable(op).get(norm.out) == norm.gain.size and op.reads.count(norm.out) == 1
            if source_changed or overwrites or not fits:
                return None
            readers.append(op)
        if norm.out in op.writes:
            return readers
        source_changed |= norm.source in op.writes
    return None if norm.out in outputs else readers


def fuse_norms(program: Program) -> tuple[list[Op], dict[tuple[Op, Buffer], Norm]]:
    """The ops that remain, and the norm through which an op reads a buffer."""
    ops = program.ops
    remaining: list[Op] = []
    fused: dict[tuple[Op, Buffer], Norm] = {}
    for index, op in enumerate(ops):
        if isinstance(op, Norm) and (readers := _readers(op, ops[index + 1 :], program.outputs)) is not None:
            fused |= {(reader, op.out): op for reader in readers}
        else:
            remaining.append(op)
    return remaining, fused
