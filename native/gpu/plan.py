"""Turns a program into the launches for one call."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

from mxtile.native.engine import DECODE_TOKENS, REWIND_TOKENS, Limits, StatePool, pages_for
from mxtile.native.gpu.arithmetic import Arithmetic
from mxtile.native.gpu.attention import attend, page_bytes
from mxtile.native.gpu.chains import can_stream, join_products
from mxtile.native.gpu.delta_net import recur, slot_bytes
from mxtile.native.gpu.drivers.driver import C, ffi
from mxtile.native.gpu.fusion import fuse_norms
from mxtile.native.gpu.launches import FLOAT, ROW_WARPS, Fields, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import ROWS, product_module
from mxtile.native.gpu.products import Matrix, Product
from mxtile.native.gpu.retiling import device_format
from mxtile.native.operands import PAGE_TOKENS, Buffer
from mxtile.native.ops import Attention, Copy, DeltaNet, Embed, Experts, Gate, Gated, KeepOutputs, Norm, Op, Project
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


class Plan:
    """Plans one call. Without `state` it only lists the memory and the kernels that the call needs."""

    def __init__(
        self, memory: Memory, limits: Limits, program: Program, shapes: Sequence[Shape], state: StatePool | None
    ) -> None:
        self._device, self._memory, self._limits, self._state = memory.device, memory, limits, state
        self._arithmetic = Arithmetic(memory.device.target, program.activation_dtype)
        self._ops, self._norms = fuse_norms(program)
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
        return self._memory.zeros(buffer, self._limits.batch * buffer.width * FLOAT) + row * buffer.width * FLOAT

    def address(self, buffer: Buffer) -> Any:
        return self.row_address(buffer, self._first)

    def launches(self) -> Iterator[Launch]:
        """A chain of matmuls may run past `KeepOutputs`, but not into another pass, which would change its sums."""
        ops = self._ops
        cut = next((at for at, op in enumerate(ops) if isinstance(op, KeepOutputs)), len(ops))
        for spans in _passes(self.whole):
            body = self._steps(ops[:cut], spans)
            for kept in _passes(self.kept[rows.span] for rows in spans):
                yield from join_products(self._device, self._memory, chain(body, self._steps(ops[cut:], kept)))
            yield from join_products(self._device, self._memory, body)

    def _steps(self, ops: Sequence[Op], spans: Sequence[Rows]) -> Iterator[Launch | Product]:
        for op in ops:
            for some in [[rows] for rows in spans] if op.state else [spans]:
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
        table = Matrix(op.table, self.address(op.out)).fields(self._memory)
        tokens = self._span_inputs(len(self.whole)) + self._first * FLOAT
        arguments = {"table": table, "tokens": tokens, "columns": op.out.width, "scale": op.scale}
        module = product_module(self._device.target, device_format(op.table).name, "bf16")
        return Launch(module, "embed", "Embedding", arguments, (self._tokens,))

    def _normalize(self, op: Norm) -> Launch:
        runs = self._tokens * op.source.width // op.gain.size
        arguments = {"source": self._normalized(op), "out": self.address(op.out), "runs": runs}
        kernel = "add_normalized" if op.accumulate else "normalize"
        return Launch(ROWS, kernel, "Normalization", arguments, (divide_up(runs, ROW_WARPS),))

    def _gate(self, op: Gate | Gated, source: Any, gate: Any, gate_width: int) -> Launch:
        arguments = {"source": source, "gate": gate, "out": self.address(op.out), "width": op.out.width}
        arguments |= {"gate_width": gate_width, "activation": getattr(C, f"ACTIVATION_{op.activation.upper()}")}
        return Launch(ROWS, "gate", "Gating", arguments, (self._tokens, divide_up(op.out.width, C.ROW_THREADS)))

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

    def _gated(self, op: Gated) -> Iterator[Launch | Product]:
        """The matmul kernels fuse only SiLU. Any other activation takes a kernel of its own."""
        out, is_fused = self.address(op.out), op.activation == "silu"
        gates = out if is_fused else self._memory.zeros("gates", self._tokens * op.out.width * FLOAT)
        product = self._product(self._source(op, op.source), [Matrix(op.gate, gates), Matrix(op.up, out)])
        yield from self._multiply(product.gated() if is_fused else product.separated())
        if not is_fused:
            yield self._gate(op, out, gates, op.out.width)

    def _multiply(self, products: Sequence[Product]) -> Iterator[Launch | Product]:
        for product in products:
            yield from [product] if can_stream(self._device, product) else product.for_batch(self._device, self._memory)

    def _experts(self, op: Experts) -> Iterator[Launch | Product]:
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
        inner = {"values": memory.zeros("inner", choices * op.gate.rows * FLOAT), "width": op.gate.rows}
        results = memory.zeros("results", choices * op.out.width * FLOAT)
        matrices = [Matrix(weight, inner["values"]) for weight in (op.gate, op.up)]
        ups = self._product(self._source(op, op.source), matrices, use_of_experts=C.EXPERTS_FAN_OUT, routing=routing)
        down = self._product(inner, [Matrix(op.down, results)], use_of_experts=C.EXPERTS_FAN_IN, routing=routing)

        # For one token, the products do their own routing and mixing.
        out = self.address(op.out)
        mixing = replace(down, matrices=[Matrix(op.down, out)], finish=C.FINISH_ADD, scale=op.scale)
        alone = *ups.gated(), mixing
        if tokens == 1 and all(can_stream(self._device, product) for product in alone):
            yield from alone
            return
        yield Launch(ROWS, "route", "Routing", routing, (tokens,), shared_bytes=(experts + op.top_k) * FLOAT)
        for product in (*ups.gated(), down):
            yield from product.for_batch(self._device, memory)
        mixture = {"routing": routing, "results": results, "out": out, "width": op.out.width, "scale": op.scale}
        yield Launch(ROWS, "mix", "Mixture", mixture, (tokens, divide_up(op.out.width, C.ROW_THREADS)))

    def _attend(self, op: Attention) -> list[Launch]:
        operands = {
            "query": self._source(op, op.query, op.head_size),
            "key": self._source(op, op.key, op.head_size),
            "value": {"values": self.address(op.value), "width": op.head_size},
            "out": self.address(op.out),
            "cache": self._state_address(op),
            "span": self._span_inputs(self._spans[0].span, op.ring_pages),
        }
        return attend(self._device, self._memory, op, operands, self._tokens)

    def _recur(self, op: DeltaNet) -> list[Launch]:
        buffers = {"source": op.source, "decay": op.decay, "rate": op.rate, "out": op.out}
        operands = {name: self.address(buffer) for name, buffer in buffers.items()}
        operands["span"] = self._span_inputs(self._spans[0].span)
        return recur(self._memory, op, operands, self._state_address(op), self._tokens)


KERNELS: dict[type[Op], Callable[[Plan, Any], Iterable[Launch | Product]]] = {
    Embed: lambda plan, op: [plan._embed(op)],
    Norm: lambda plan, op: [plan._normalize(op)],
    Project: lambda plan, op: plan._multiply(plan._projections(op).separated()),
    Gated: Plan._gated,
    Gate: lambda plan, op: [plan._gate(op, plan.address(op.source), plan.address(op.gate), op.gate.width)],
    Copy: lambda plan, op: [plan._copy(op)],
    Attention: Plan._attend,
    DeltaNet: Plan._recur,
    Experts: Plan._experts,
    KeepOutputs: lambda plan, op: [],
}
"""The launches for each kind of op that GPUs run."""
STATE_BYTES: dict[type[Op], Callable[[Any], int]] = {Attention: page_bytes, DeltaNet: slot_bytes}
"""The size of a page or slot, for each of those that keeps state."""
