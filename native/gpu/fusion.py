"""Finds the norms that need no kernel, because every op that reads their result can apply them as it reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import assert_never

from mxtile.native.program import (
    Attention,
    Buffer,
    Copy,
    DeltaNet,
    Embed,
    Experts,
    Gate,
    Gated,
    KeepOutputs,
    Norm,
    Op,
    Program,
    Project,
)


@dataclass(frozen=True)
class Access:
    """What an op does with buffers."""

    reads: tuple[Buffer, ...]
    """As they are."""
    writes: tuple[Buffer, ...]
    can_normalize: tuple[Buffer, ...] = ()
    span: int = 0
    """The length of the norms that it can apply."""


def _access(op: Op) -> Access:
    match op:
        case Embed():
            return Access((), (op.out,))
        case Norm():
            return Access((op.source, op.out) if op.accumulate else (op.source,), (op.out,))
        case Gate():
            return Access((op.source, op.gate), (op.out,))
        case Copy():
            return Access((op.source, op.out) if op.out.width > op.source.width else (op.source,), (op.out,))
        case DeltaNet():
            return Access((op.source, op.decay, op.rate), (op.out,))
        case Project():
            outs = tuple(target.out for target in op.targets)
            return Access(outs if op.accumulate else (), outs, (op.source,), op.source.width)
        case Gated():
            return Access((), (op.out,), (op.source,), op.source.width)
        case Attention():
            return Access((op.value,), (op.out,), (op.query, op.key), op.head_size)
        case Experts():
            return Access((op.out, op.router), (op.out,), (op.source,), op.source.width)
        case KeepOutputs():
            return Access((op.buffer,), (op.buffer,))
        case _:
            assert_never(op)


def _readers(norm: Norm, later: Sequence[Op], logits: Buffer) -> list[Op] | None:
    """The ops that read the norm's result, or None if one of them needs it written out."""
    if norm.accumulate:
        return None
    readers: list[Op] = []
    source_changed = False
    for op in later:
        access = _access(op)
        if norm.out in access.reads:
            return None
        if norm.out in access.can_normalize:
            # Experts alone are done with their source before they write.
            overwrites = norm.source in access.writes and not isinstance(op, Experts)
            if source_changed or overwrites or access.span != norm.gain.size:
                return None
            readers.append(op)
        if norm.out in access.writes:
            return readers
        source_changed |= norm.source in access.writes
    return None if norm.out is logits else readers


def fuse_norms(program: Program) -> tuple[list[Op], dict[tuple[Op, Buffer], Norm]]:
    """The ops that remain, and the norm through which an op reads a buffer."""
    ops = program.ops
    remaining: list[Op] = []
    fused: dict[tuple[Op, Buffer], Norm] = {}
    for index, op in enumerate(ops):
        if isinstance(op, Norm) and (readers := _readers(op, ops[index + 1 :], program.logits)) is not None:
            fused |= {(reader, op.out): op for reader in readers}
        else:
            remaining.append(op)
    return remaining, fused
