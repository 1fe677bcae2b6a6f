"""A forward pass: the list of ops that an architecture writes and an engine executes."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import TypeVar

from mxtile.native.operands import Buffer, KvCache, RecurrentState, Weight
from mxtile.native.ops import Embed, KeepOutputs, Op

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


@dataclass(frozen=True, eq=False)
class Program:
    """A forward pass. It holds one `KeepOutputs`, after every op that depends on tokens or positions."""

    ops: tuple[Op, ...]
    logits: Buffer
    activation_dtype: str | None = None
    """The type that products round their inputs to, if not the back end's own. CPUs know only `fp8` and `fp4`."""
    given: Buffer | None = None
    """An input buffer that no op writes: the caller supplies a row for each token. Only CPU back ends take one."""
    stage_starts: frozenset[Op] = frozenset()
    """The ops before which only the residual stream is alive: the first of each half of a layer, and of the head."""

    def __post_init__(self) -> None:
        (cut,) = (index for index, op in enumerate(self.ops) if isinstance(op, KeepOutputs))
        assert not any(op.state or isinstance(op, Embed) for op in self.ops[cut:])

    def operands(self, kind: type[T]) -> list[T]:
        return operands(self.ops, kind)

    def cache_bytes(self, context: int) -> int:
        return context * sum(op.state.position_bytes for op in self.ops if isinstance(op.state, KvCache))

    @property
    def recurrent_bytes(self) -> int:
        return sum(op.state.bytes for op in self.ops if isinstance(op.state, RecurrentState))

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
    def vocabulary(self) -> int:
        """The number of token ids that every embedding table has a row for."""
        return min(op.table.rows for op in self.ops if isinstance(op, Embed))
