"""A forward pass: the list of ops that an architecture writes and an engine executes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

from mxtile.formats import limits
from mxtile.native.operands import Buffer, KvCache, Weight
from mxtile.native.ops import Embed, EmbedNgrams, Experts, KeepOutputs, Op

T = TypeVar("T")


def operands(ops: tuple[Op, ...], kind: type[T]) -> list[T]:
    """Every distinct operand of one kind, such as `Buffer` or `Weight`, in order of first use."""

    def walk(item: object) -> Iterator[T]:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, tuple):
            for part in item:
                yield from walk(part)
        elif is_dataclass(item) and not isinstance(item, Weight):
            for field in fields(item):
                yield from walk(getattr(item, field.name))

    return list({id(found): found for found in walk(ops)}.values())


def needed(ops: tuple[Op, ...], wanted: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
    """The buffers whose values must be there before `ops` run, if `wanted` must be there after them."""
    for op in reversed(ops):
        wanted = tuple(dict.fromkeys((*op.reads, *(buffer for buffer in wanted if buffer not in op.writes))))
    return wanted


@dataclass(frozen=True, eq=False)
class Program:
    """A forward pass, or a fragment of one."""

    ops: tuple[Op, ...]
    outputs: tuple[Buffer, ...]
    """The buffers that the caller gets. The first of a whole forward pass is its logits."""
    activation_dtype: str | None = None
    """The type that products round their inputs to, if not the back end's own. CPUs know only `fp8` and `fp4`."""
    inputs: tuple[Buffer, ...] = ()
    """The buffers for which the caller supplies a row for each token."""
    stage_starts: frozenset[Op] = frozenset()
    """The first op of each branch that adds to the residual stream, such as half a layer, and of the head."""
    layer_starts: frozenset[Op] = frozenset()
    """Those of them that begin a layer, or the head."""

    def __post_init__(self) -> None:
        later = self.ops[self.cut + 1 :]
        assert not any(op.state or isinstance(op, Embed | KeepOutputs) for op in later)

    @cached_property
    def cut(self) -> int:
        """The index of `KeepOutputs`, after which no op reads tokens or changes state, or else the number of ops."""
        return next((index for index, op in enumerate(self.ops) if isinstance(op, KeepOutputs)), len(self.ops))

    def fragment(self, start: int, stop: int | None = None) -> "Program":
        """A run of the ops. It takes what it needs from earlier ones, and outputs what later ones need."""
        before, ops = self.ops[:start], self.ops[start:stop]
        after = self.ops[start + len(ops) :]
        given = {*self.inputs, *(buffer for op in before for buffer in op.writes)}
        written = {buffer for op in ops for buffer in op.writes}
        inputs = tuple(buffer for buffer in needed(ops, ()) if buffer in given)
        outputs = tuple(buffer for buffer in needed(after, self.outputs) if buffer in written)
        return replace(self, ops=ops, inputs=inputs, outputs=outputs)

    def operands(self, kind: type[T]) -> list[T]:
        return operands(self.ops, kind)

    def cache_bytes(self, context: int) -> int:
        return sum(op.state.sequence_bytes(context) for op in self.ops if isinstance(op.state, KvCache))

    @property
    def logits(self) -> Buffer:
        return self.outputs[0]

    @property
    def head(self) -> int:
        """The index of the last op with weights, which projects the logits."""
        return max(index for index, op in enumerate(self.ops) if op.weights)

    @property
    def hidden(self) -> Buffer:
        """The LM head's input: the residual stream after the last norm."""
        (source,) = self.ops[self.head].reads
        return source

    @property
    def hashed_tables(self) -> list[Weight]:
        """The tables of n-grams. They are huge and a token reads a few rows, so they stay on disk until then."""
        return [op.table for op in self.ops if isinstance(op, EmbedNgrams)]

    @cached_property
    def vocabulary(self) -> int:
        """The number of token ids that every embedding table has a row for."""
        return min((op.table.rows for op in self.ops if isinstance(op, Embed)), default=limits.VOCABULARY.most)


LazyProgram = Callable[[], Program]
"""A program that is made only if it is needed, since its weights may have to be downloaded or converted first."""


def without_experts(ops: Sequence[Op]) -> list[Op]:
    return [op for op in ops if not isinstance(op, Experts)]


def layers_of(programs: Sequence[Program]) -> list[list[Op]]:
    """The programs' ops in units: the embedding, each layer of the first program's model, and all from its head on.

    Without layers, all is the head.
    """
    ops = list(dict.fromkeys(op for program in programs for op in program.ops))
    starts = [at for at, op in enumerate(ops) if op in programs[0].layer_starts] or [0]
    return [ops[start:end] for start, end in pairwise([0, *starts, len(ops)])]
