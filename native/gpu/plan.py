"""Turns a program into the launches for one call."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

from mxtile.formats.quant.ggml_types import ForeignFormat
from mxtile.native.engine import DECODE_TOKENS, REWIND_TOKENS, Limits, StatePool, pages_for
from mxtile.native.gpu.arithmetic import Arithmetic
from mxtile.native.gpu.attention import SingleAttention, attend, page_bytes
from mxtile.native.gpu.chains import Chaining, Step
from mxtile.native.gpu.coverage import is_plain
from mxtile.native.gpu.delta_net import recur, slot_bytes
from mxtile.native.gpu.drivers.driver import C, ffi
from mxtile.native.gpu.fusion import fuse_norms
from mxtile.native.gpu.general_attention import attend_generally, index, index_page_bytes
from mxtile.native.gpu.launches import FLOAT, Fields, Launch
from mxtile.native.gpu.mamba import convolve, ring_bytes, scan, state_space_bytes
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import CHAIN_HEAD_SIZES, chain_module, padded_head_size, product_module
from mxtile.native.gpu.networks import Multiplying
from mxtile.native.gpu.products import Matrix
from mxtile.native.gpu.retiling import table_format
from mxtile.native.gpu.tokenwise import TOKENWISE, Tokens
from mxtile.native.operands import PAGE_TOKENS, Buffer
from mxtile.native.ops import (
    Attention,
    Convolution,
    DeltaNet,
    Embed,
    Experts,
    Gated,
    Indexer,
    KeepOutputs,
    Op,
    Project,
    ProjectHeads,
    StateSpace,
)
from mxtile.native.program import Program

assert (C.PAGE_TOKENS, C.FEW_TOKENS, C.LOGGED_TOKENS) == (PAGE_TOKENS, DECODE_TOKENS, REWIND_TOKENS)


class Shape(NamedTuple):
    """What a span's launches depend on. The kernels read the rest from its `SpanInputs`."""

    tokens: int
    outputs: int
    is_prefill: bool = False


class Rows(NamedTuple):
    """The rows of one span in the buffers."""

    span: int
    first: int
    tokens: int
    is_prefill: bool
    skipped: int = 0
    """How many of the span's tokens come before these."""


def ring_sizes(program: Program) -> list[int]:
    """0, for the pool's pages, and then each size of ring. A span has a `SpanInputs` with a page table for each."""
    return sorted({0, *(op.ring_pages for op in program.ops if isinstance(op, Attention))})


def span_ints(limits: Limits) -> int:
    """The size of a `SpanInputs`. A call's integers are those of each span, and then the tokens."""
    return int(ffi.sizeof("SpanInputs")) // FLOAT + pages_for(limits.context)


def _passes(spans: Iterable[Rows]) -> list[list[Rows]]:
    """Groups the spans that can share their matmuls. Only the prefill kernels sum alike for any number of rows."""
    passes: list[list[Rows]] = []
    for rows in spans:
        last = passes[-1][-1] if passes else None
        if last and last.is_prefill and rows.is_prefill and last.first + last.tokens == rows.first:
            passes[-1].append(rows)
        elif rows.tokens:
            passes.append([rows])
    return passes


def _together(op: Op, spans: Sequence[Rows]) -> list[list[Rows]]:
    """Groups the spans of a pass that can share the op's launches."""
    groups: list[list[Rows]] = []
    for rows in spans:
        last = groups[-1][-1] if groups else None
        is_alike = last and rows.tokens == last.tokens == 1 and rows.skipped == last.skipped
        if last and (is_alike if isinstance(op, Attention) else not op.state):
            groups[-1].append(rows)
        else:
            groups.append([rows])
    return groups


class Plan:
    """Plans one call. Without `state` it only lists the memory and the kernels that the call needs."""

    def __init__(
        self,
        memory: Memory,
        limits: Limits,
        program: Program,
        shapes: Sequence[Shape],
        state: StatePool | None = None,
        elsewhere: Mapping[Buffer, Any] | None = None,
    ) -> None:
        """`elsewhere` has the addresses of buffers that lie outside the GPU's memory."""
        self._elsewhere = elsewhere or {}
        self._device, self._memory, self._limits, self._state = memory.device, memory, limits, state
        self._arithmetic = Arithmetic(memory.device.target, program.activation_dtype)
        self._ops, self._norms = fuse_norms(program)
        sizes = [padded_head_size(op.head_size) for op in program.ops if isinstance(op, Attention)]
        self._chained_heads = next((size for size in sizes if size in CHAIN_HEAD_SIZES), CHAIN_HEAD_SIZES[-1])
        has_stock = any(isinstance(weight.format, ForeignFormat) for op in program.ops for weight in op.weights)
        self._chaining = Chaining(self._device, memory, chain_module(self._chained_heads, has_stock))
        for buffer in (*program.inputs, *program.outputs):
            self.row_address(buffer, 0)
        self._rings = ring_sizes(program)
        self.integers = memory.zeros(
            "integers", (limits.sequences * len(self._rings) * span_ints(limits) + limits.batch) * FLOAT
        )
        ends = list(enumerate(zip(shapes, accumulate(shape.tokens for shape in shapes), strict=True)))
        self.whole = [Rows(at, end - n, n, is_asked or n > DECODE_TOKENS) for at, ((n, _, is_asked), end) in ends]
        self.kept = [
            Rows(at, end - n, n, is_asked or n > DECODE_TOKENS, of - n) for at, ((of, n, is_asked), end) in ends
        ]
        """The rows that `KeepOutputs` leaves of each span. Nothing is moved."""

    def _select(self, spans: Sequence[Rows]) -> None:
        """Makes the following launches work on some neighbouring spans."""
        self._spans, self._first = spans, spans[0].first
        self._tokens = Tokens(self._memory, self.address, sum(rows.tokens for rows in spans))

    def row_address(self, buffer: Buffer, row: int) -> Any:
        start = self._elsewhere.get(buffer) or self._memory.zeros(buffer, self._limits.batch * buffer.width * FLOAT)
        return start + row * buffer.width * FLOAT

    def address(self, buffer: Buffer) -> Any:
        return self.row_address(buffer, self._first)

    def launches(self) -> Iterator[Launch]:
        """A chain may run past `KeepOutputs`, but not into another pass, which would change its sums."""
        ops = self._ops
        cut = next((at for at, op in enumerate(ops) if isinstance(op, KeepOutputs)), len(ops))
        for spans in _passes(self.whole):
            body = self._steps(ops[:cut], spans)
            for kept in _passes(self.kept[rows.span] for rows in spans):
                yield from self._chaining.join(chain(body, self._steps(ops[cut:], kept)))
            yield from self._chaining.join(body)

    def _steps(self, ops: Sequence[Op], spans: Sequence[Rows]) -> Iterator[Launch | Step]:
        for op in ops:
            for some in _together(op, spans):
                self._select(some)
                yield from KERNELS[type(op)](self, op)

    def _span_inputs(self, index: int, ring_pages: int = 0) -> Any:
        return (
            self.integers + (index * len(self._rings) + self._rings.index(ring_pages)) * span_ints(self._limits) * FLOAT
        )

    def _state_address(self, op: Op) -> Any:
        return self._state.memories[op.keeper].address if self._state else ffi.NULL

    def _source(self, op: Op, buffer: Buffer, width: int | None = None) -> Fields:
        norm = self._norms.get((op, buffer))
        return (
            self._tokens.normalized(norm) if norm else {"values": self.address(buffer), "width": width or buffer.width}
        )

    def _embed(self, op: Embed) -> Launch:
        table = Matrix(op.table, self.address(op.out)).fields(self._memory, format := table_format(op.table))
        tokens = self._span_inputs(len(self.whole)) + self._first * FLOAT
        arguments = {"table": table, "tokens": tokens, "columns": op.out.width, "scale": op.scale}
        module = product_module(self._device.target, format.name, "bf16")
        return Launch(module, "embed", "Embedding", arguments, (self._tokens.count,))

    def _multiplying(self, op: Project | ProjectHeads | Gated | Experts) -> Multiplying:
        return Multiplying(self._tokens, self._arithmetic, self._spans[0].is_prefill, self._source(op, op.source))

    def _attend(self, op: Attention) -> Sequence[Launch | Step]:
        operands = {
            "query": self._source(op, op.query, op.head_size),
            "key": self._source(op, op.key, op.head_size),
            "value": {"values": self.address(op.value), "width": op.value_size},
            "out": self.address(op.out),
            "cache": self._state_address(op),
            "span": self._span_inputs(self._spans[0].span, op.ring_pages),
        }
        operands["span_pitch"] = len(self._rings) * span_ints(self._limits)
        sizes = self._spans[0].tokens, len(self._spans)
        if not is_plain(op):
            own = {"blocks": self.address(op.blocks) if op.blocks else ffi.NULL, "skipped": self._spans[0].skipped}
            return attend_generally(self._memory, self._limits, op, operands, own, *sizes)
        is_chained = self._tokens.count == 1 and not self._spans[0].is_prefill and self._can_chain(op)
        most_spans = 0 if is_chained else self._limits.sequences
        launches = attend(self._memory, op, operands, *sizes, most_spans)
        return [SingleAttention(op, *launches)] if is_chained else launches

    def _can_chain(self, op: Attention) -> bool:
        is_fit = op.cache_type == "f16" and padded_head_size(op.head_size) == self._chained_heads
        return is_fit and not self._device.target.rdna

    def _operands(self, op: Op) -> Fields:
        """The addresses of the op's buffers, and of the span's inputs."""
        buffers = {name: value for name, value in vars(op).items() if isinstance(value, Buffer)}
        return self._tokens.addresses(**buffers) | {"span": self._span_inputs(self._spans[0].span)}

    def _index(self, op: Indexer) -> list[Launch]:
        operands = self._operands(op) | {"cache": self._state_address(op)}
        return index(self._memory, self._limits, op, operands, self._tokens.count)

    def _recur(self, op: Op) -> list[Launch]:
        return RECURRENCES[type(op)](self._memory, op, self._operands(op), self._state_address(op), self._tokens.count)


RECURRENCES: dict[type[Op], Callable[..., list[Launch]]] = {DeltaNet: recur, Convolution: convolve, StateSpace: scan}
KERNELS: dict[type[Op], Callable[[Plan, Any], Iterable[Launch | Step]]] = {
    Embed: lambda plan, op: [plan._embed(op)],
    Project: lambda plan, op: plan._multiplying(op).project(op),
    ProjectHeads: lambda plan, op: plan._multiplying(op).project_heads(op),
    Gated: lambda plan, op: plan._multiplying(op).gated(op),
    Experts: lambda plan, op: plan._multiplying(op).experts(op),
    Attention: Plan._attend,
    Indexer: Plan._index,
    KeepOutputs: lambda plan, op: [],
    **dict.fromkeys(RECURRENCES, Plan._recur),
    **dict.fromkeys(TOKENWISE, lambda plan, op: [TOKENWISE[type(op)](plan._tokens, op)]),
}
"""The launches for each kind of op that GPUs run."""
STATE_BYTES: dict[type[Op], Callable[[Any], int]] = {
    Attention: page_bytes,
    Indexer: index_page_bytes,
    DeltaNet: slot_bytes,
    Convolution: ring_bytes,
    StateSpace: state_space_bytes,
}
"""The size of a page or slot, for each of those that keeps state."""
