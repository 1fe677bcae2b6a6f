"""Turns a program into the launches for one call."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

from mxtile.formats.quant.ggml_types import ForeignFormat
from mxtile.native.engine import DECODE_TOKENS, REWIND_TOKENS, Limits, StatePool, pages_for
from mxtile.native.gpu.arithmetic import Arithmetic
from mxtile.native.gpu.attention import SingleAttention, attend, page_bytes
from mxtile.native.gpu.chains import Chaining, Step, can_chain
from mxtile.native.gpu.delta_net import recur, slot_bytes
from mxtile.native.gpu.drivers.driver import C, ffi
from mxtile.native.gpu.fusion import fuse_norms
from mxtile.native.gpu.launches import FLOAT, ROW_WARPS, Fields, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import CHAIN_HEAD_SIZES, ROWS, chain_module, padded_head_size, product_module
from mxtile.native.gpu.products import Matrix, Product
from mxtile.native.gpu.retiling import table_format
from mxtile.native.gpu.streams import Stream
from mxtile.native.operands import PAGE_TOKENS, Buffer
from mxtile.native.ops import (
    Attention,
    Copy,
    DeltaNet,
    Embed,
    Experts,
    Gate,
    Gated,
    KeepOutputs,
    Norm,
    Op,
    Project,
    SoftCap,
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


def ring_sizes(program: Program) -> list[int]:
    """0, for the pool's pages, and then each size of ring. A span has a `SpanInputs` with a page table for each."""
    return sorted({0, *(op.ring_pages for op in program.ops if isinstance(op, Attention))})


def span_ints(limits: Limits) -> int:
    """The size of a `SpanInputs`. A call's integers are those of each span, and then the tokens."""
    return int(ffi.sizeof("SpanInputs")) // FLOAT + pages_for(limits.context)


def _activation(op: Gate | Gated) -> int:
    return int(getattr(C, f"ACTIVATION_{op.activation.upper()}"))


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
        if groups and (not op.state or (isinstance(op, Attention) and rows.tokens == groups[-1][-1].tokens == 1)):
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
        self.kept = [Rows(at, end - n, n, is_asked or n > DECODE_TOKENS) for at, ((_, n, is_asked), end) in ends]
        """The rows that `KeepOutputs` leaves of each span. Nothing is moved."""

    def _select(self, spans: Sequence[Rows]) -> None:
        """Makes the following launches work on some neighbouring spans."""
        self._spans, self._first, self._tokens = spans, spans[0].first, sum(rows.tokens for rows in spans)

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
        return self._state.memories[op].address if self._state else ffi.NULL

    def _normalized(self, norm: Norm) -> Fields:
        gain = self._memory.floats(norm.gain)
        return {"values": self.address(norm.source), "gain": gain, "epsilon": norm.epsilon, "width": norm.gain.size}

    def _source(self, op: Op, buffer: Buffer, width: int | None = None) -> Fields:
        norm = self._norms.get((op, buffer))
        return self._normalized(norm) if norm else {"values": self.address(buffer), "width": width or buffer.width}

    def _embed(self, op: Embed) -> Launch:
        table = Matrix(op.table, self.address(op.out)).fields(self._memory, format := table_format(op.table))
        tokens = self._span_inputs(len(self.whole)) + self._first * FLOAT
        arguments = {"table": table, "tokens": tokens, "columns": op.out.width, "scale": op.scale}
        module = product_module(self._device.target, format.name, "bf16")
        return Launch(module, "embed", "Embedding", arguments, (self._tokens,))

    def _normalize(self, op: Norm) -> Launch:
        runs = self._tokens * op.source.width // op.gain.size
        arguments = {"source": self._normalized(op), "out": self.address(op.out), "runs": runs}
        kernel = "add_normalized" if op.accumulate else "normalize"
        return Launch(ROWS, kernel, "Normalization", arguments, (divide_up(runs, ROW_WARPS),))

    def _each_number(self, op: Gate | SoftCap, kernel: str, struct: str, arguments: Fields) -> Launch:
        arguments |= {"source": self.address(op.source), "out": self.address(op.out), "width": op.out.width}
        return Launch(ROWS, kernel, struct, arguments, (self._tokens, divide_up(op.out.width, C.ROW_THREADS)))

    def _gate(self, op: Gate) -> Launch:
        arguments = {"gate": self.address(op.gate), "gate_width": op.gate.width, "activation": _activation(op)}
        return self._each_number(op, "gate", "Gating", arguments)

    def _cap(self, op: SoftCap) -> Launch:
        return self._each_number(op, "soft_cap", "Capping", {"limit": op.limit})

    def _copy(self, op: Copy) -> Launch:
        pitches = {"source_pitch": op.source.width // op.runs, "out_pitch": op.out.width // op.runs}
        arguments = {"source": self.address(op.source), "out": self.address(op.out), "length": min(pitches.values())}
        arguments["out" if op.out.width > op.source.width else "source"] += op.start * FLOAT
        return Launch(ROWS, "copy", "Copying", arguments | pitches, (self._tokens * op.runs,))

    def _product(self, source: Fields, matrices: Sequence[Matrix], **others: Any) -> Product:
        return Product(self._arithmetic, source, matrices, self._tokens, self._spans[0].is_prefill, **others)

    def _projections(self, op: Project) -> Product:
        matrices = [Matrix(target.weight, self.address(target.out), target.bias) for target in op.targets]
        finish = C.FINISH_ADD if op.accumulate else C.FINISH_STORE
        return self._product(self._source(op, op.source), matrices, finish=finish, scale=op.scale)

    def _gated(self, op: Gated) -> Iterator[Launch | Step]:
        matrices = [Matrix(weight, self.address(op.out)) for weight in op.first_weights]
        return self._multiply(self._product(self._source(op, op.source), matrices, activation=_activation(op)).gated())

    def _multiply(self, products: Sequence[Product]) -> Iterator[Launch | Step]:
        for product in products:
            if can_chain(self._device, product):
                yield product
            elif (stream := Stream(self._device, product)).is_possible():
                yield from stream.launches(self._memory)
            else:
                yield from product.for_batch(self._device, self._memory)

    def _experts(self, op: Experts) -> Iterator[Launch | Step]:
        memory, tokens, experts = self._memory, self._tokens, op.router.width
        choices = tokens * op.top_k
        routing = {
            "router": self.address(op.router),
            "counts": memory.zeros("counts", experts * FLOAT),
            "choices": memory.zeros("choices", experts * tokens * FLOAT),
            "shares": memory.zeros("shares", choices * FLOAT),
            "experts": experts,
            "top_k": op.top_k,
            "tokens": tokens,
        }
        inner = {"values": memory.zeros("inner", choices * op.up.rows * FLOAT), "width": op.up.rows}
        results = memory.zeros("results", choices * op.out.width * FLOAT)
        matrices = [Matrix(weight, inner["values"]) for weight in op.first_weights]
        ups = self._product(self._source(op, op.source), matrices, use_of_experts=C.EXPERTS_FAN_OUT, routing=routing)
        down = self._product(inner, [Matrix(op.down, results)], use_of_experts=C.EXPERTS_FAN_IN, routing=routing)

        # For one token, the products do their own routing and mixing.
        out = self.address(op.out)
        mixing = replace(down, matrices=[Matrix(op.down, out)], finish=C.FINISH_ADD, scale=op.scale)
        alone = *ups.gated(), mixing
        if tokens == 1 and all(
            can_chain(self._device, one) or Stream(self._device, one).is_possible() for one in alone
        ):
            yield from self._multiply(alone)
            return
        yield Launch(ROWS, "route", "Routing", routing, (tokens,), shared_bytes=(experts + op.top_k) * FLOAT)
        for product in (*ups.gated(), down):
            yield from product.for_batch(self._device, memory)
        mixture = {"routing": routing, "results": results, "out": out, "width": op.out.width, "scale": op.scale}
        yield Launch(ROWS, "mix", "Mixture", mixture, (tokens, divide_up(op.out.width, C.ROW_THREADS)))

    def _attend(self, op: Attention) -> Sequence[Launch | Step]:
        operands = {
            "query": self._source(op, op.query, op.head_size),
            "key": self._source(op, op.key, op.head_size),
            "value": {"values": self.address(op.value), "width": op.head_size},
            "out": self.address(op.out),
            "cache": self._state_address(op),
            "span": self._span_inputs(self._spans[0].span, op.ring_pages),
        }
        operands["span_pitch"] = len(self._rings) * span_ints(self._limits)
        is_chained = self._tokens == 1 and not self._spans[0].is_prefill and self._can_chain(op)
        most_spans = 0 if is_chained else self._limits.sequences
        launches = attend(self._memory, op, operands, self._spans[0].tokens, len(self._spans), most_spans)
        return [SingleAttention(op, *launches)] if is_chained else launches

    def _can_chain(self, op: Attention) -> bool:
        is_fit = op.cache_type == "f16" and padded_head_size(op.head_size) == self._chained_heads
        return is_fit and not self._device.target.rdna

    def _recur(self, op: DeltaNet) -> list[Launch]:
        buffers = {"source": op.source, "decay": op.decay, "rate": op.rate, "out": op.out}
        operands = {name: self.address(buffer) for name, buffer in buffers.items()}
        operands["span"] = self._span_inputs(self._spans[0].span)
        return recur(self._memory, op, operands, self._state_address(op), self._tokens)


KERNELS: dict[type[Op], Callable[[Plan, Any], Iterable[Launch | Step]]] = {
    Embed: lambda plan, op: [plan._embed(op)],
    Norm: lambda plan, op: [plan._normalize(op)],
    Project: lambda plan, op: plan._multiply(plan._projections(op).separated()),
    Gated: Plan._gated,
    Gate: lambda plan, op: [plan._gate(op)],
    SoftCap: lambda plan, op: [plan._cap(op)],
    Copy: lambda plan, op: [plan._copy(op)],
    Attention: Plan._attend,
    DeltaNet: Plan._recur,
    Experts: Plan._experts,
    KeepOutputs: lambda plan, op: [],
}
"""The launches for each kind of op that GPUs run."""
STATE_BYTES: dict[type[Op], Callable[[Any], int]] = {Attention: page_bytes, DeltaNet: slot_bytes}
"""The size of a page or slot, for each of those that keeps state."""
