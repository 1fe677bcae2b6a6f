"""Experts that lie on the host, with a GPU's help.

The GPU keeps copies of each layer's hottest, and works on those while the CPU does the others. For a long prompt it
does all of them: each layer's are sent to one of two beds in its memory, while it works on the layer before.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mxtile.formats.arrays import Floats, Indices
from mxtile.native.engine import NO_STATE, Engine, Limits, Span, StatePool, Values
from mxtile.native.gpu.backend import GpuBackend
from mxtile.native.gpu.engine import GpuEngine
from mxtile.native.gpu.footprint import ALLOCATION_SLACK, Footprint, table_bytes
from mxtile.native.gpu.hot_experts import ABSENT, HotExperts
from mxtile.native.gpu.selfcheck import check_kernels
from mxtile.native.operands import Buffer, Weight
from mxtile.native.ops import Experts, Op
from mxtile.native.program import Program
from mxtile.native.split_engine import Place

USES_WORTH_SENDING = 16
"""A batch goes to the GPU if its tokens choose each expert this often on average. With fewer, a CPU is done sooner than
the bus."""
BEDS = 2


def _is_long(op: Experts, rows: int) -> bool:
    return rows * op.top_k >= USES_WORTH_SENDING * op.router.width


def _alone(op: Experts, activation_dtype: str | None = None) -> Program:
    return Program((op,), (op.out,), activation_dtype, inputs=op.reads)


def _experts_of(program: Program) -> Experts:
    (op,) = program.ops
    assert isinstance(op, Experts)
    return op


def _resident(op: Experts) -> Experts:
    return replace(op, store=None, next_router=None, prefetch_count=0)


def _first_experts(op: Experts, router: Buffer) -> Experts:
    """The op with as many experts as `router` has."""

    def first(weight: Weight) -> Weight:
        size = weight.layout.stored_bytes((count := router.width, weight.rows, weight.columns))
        scales, input_scales = weight.scales[:count].copy(), weight.input_scales[:count]
        return replace(weight, experts=count, data=weight.data[:size], scales=scales, input_scales=input_scales)

    parts: dict[str, Any] = {name: first(value) for name, value in vars(op).items() if isinstance(value, Weight)}
    parts |= {name: bias[: router.width].copy() for name, bias in op.biases.items()}
    return replace(_resident(op), router=router, top_k=min(op.top_k, router.width), **parts)


def _best(router: Floats, count: int) -> Indices:
    return np.argsort(-router, axis=1, kind="stable")[:, :count]


def _only(scores: Floats, places: Indices, is_kept: NDArray[np.bool_], width: int) -> Floats:
    """A router with the kept `scores` at their `places`, and no other expert."""
    router = np.full((len(scores), width), -np.inf, np.float32)
    router[np.nonzero(is_kept)[0], places[is_kept]] = scores[is_kept]
    return router


@dataclass(frozen=True, eq=False)
class SharedExperts:
    card: GpuBackend
    cpu: Place
    slots: int
    """For each layer."""
    cache_bytes: int
    bed_bytes: int

    @classmethod
    def within(
        cls, spare: int, card: GpuBackend, cpu: Place, ops: Sequence[Experts], limits: Limits, is_streamed: bool
    ) -> Self:
        """Divides `spare` bytes. Streamed experts get no beds: to send them all, all would have to be read."""
        footprint = Footprint(card.device, [_alone(op) for op in ops], limits)
        sizes, spare = [footprint.bytes([op]) for op in ops], spare - footprint.work_bytes
        beds = int((BEDS * max(sizes) + sum(map(table_bytes, ops))) * ALLOCATION_SLACK)
        beds *= beds <= spare and not is_streamed and _is_long(ops[0], limits.batch)
        slot_bytes = sum(size // op.router.width + 1 for size, op in zip(sizes, ops, strict=True))
        slots = min(max(spare - beds, 0) // slot_bytes, *(op.router.width for op in ops))
        return cls(card, cpu, slots, slots * slot_bytes, beds)

    def open(self, programs: Sequence[Program], limits: Limits) -> Engine:
        return SharedEngine(self, programs, limits)


@dataclass
class Layer:
    op: Experts
    index: int
    on_cpu: Program
    hot: HotExperts
    cached: Program | None
    """The op for the experts in the GPU's slots."""
    sent: Program | None
    swap: tuple[int, int, Future[None]] | None = None
    """The slot and the expert that are on their way."""


class SharedEngine:
    """Runs programs of one `Experts` each."""

    def __init__(self, shared: SharedExperts, programs: Sequence[Program], limits: Limits) -> None:
        self.limits, self.choices, self.hits = limits, 0, 0
        ops = dict.fromkeys(op for program in programs for op in program.ops if isinstance(op, Experts))
        router, dtype = Buffer("slots", shared.slots or 1), programs[0].activation_dtype
        self._order = [
            Layer(
                op,
                index,
                _alone(op, dtype),
                HotExperts(op.router.width, shared.slots),
                _alone(_first_experts(op, router), dtype) if shared.slots else None,
                _alone(_resident(op), dtype) if shared.bed_bytes else None,
            )
            for index, op in enumerate(ops)
        ]
        self._layers: dict[Op, Layer] = {layer.op: layer for layer in self._order}
        self._beds: dict[int, tuple[Layer, Future[None]]] = {}
        on_gpu = [program for layer in self._order for program in (layer.cached, layer.sent) if program]
        beds = {w: (one.index % BEDS, at) for one in self._order if one.sent for at, w in enumerate(one.op.weights)}
        for program in on_gpu:
            check_kernels(shared.card.device, program)
        with ExitStack() as stack:
            self._cpu = shared.cpu.open([layer.on_cpu for layer in self._order], limits)
            stack.callback(self._cpu.close)
            self._gpu = GpuEngine(shared.card.device, on_gpu, limits, beds)
            stack.callback(self._gpu.close)
            self.close = stack.pop_all().close

    def allocate(self, ops: Sequence[Op], pages: int, slots: int) -> StatePool:
        return self._gpu.allocate(ops, pages, slots)

    def _send(self, layer: Layer) -> Future[None]:
        if (bed := layer.index % BEDS) not in self._beds or self._beds[bed][0] is not layer:
            self._beds[bed] = layer, self._gpu.send_weights(layer.op.weights)
        return self._beds[bed][1]

    def _run_sent(self, layer: Layer, program: Program, span: Span, inputs: Values) -> Floats:
        arrival, following = self._send(layer), self._order[(layer.index + 1) % len(self._order)]
        if (following.index - layer.index) % BEDS:
            self._send(following)
        arrival.result()
        return self._gpu.run(program, [span], NO_STATE, {one: inputs[one] for one in program.inputs})[layer.op.out]

    def _cpu_inputs(self, layer: Layer, inputs: Values) -> dict[Buffer, Floats]:
        """Nothing is prefetched from disk that the GPU has."""
        if not (op := layer.op).next_router or layer is self._order[-1]:
            return dict(inputs)
        likely = _best(inputs[op.next_router], op.prefetch_count)
        is_absent = self._order[layer.index + 1].hot.slots[likely] == ABSENT
        scores = np.take_along_axis(inputs[op.next_router], likely, axis=1)
        return {**inputs, op.next_router: _only(scores, likely, is_absent, op.router.width)}

    def _run_shared(self, layer: Layer, spans: Sequence[Span], whole: Span, inputs: Values, chosen: Indices) -> Floats:
        """Each side weighs its own experts by a softmax over those alone, so its sum is scaled by their share."""
        op, places, given = layer.op, layer.hot.slots[chosen], self._cpu_inputs(layer, inputs)
        if not (is_hit := places != ABSENT).any() or not layer.cached:
            return self._cpu.run(layer.on_cpu, spans, NO_STATE, given)[op.out]
        self.hits += int(is_hit.sum())
        scores = np.take_along_axis(inputs[op.router], chosen, axis=1)
        shares = np.exp(scores - scores[:, :1])
        hit_share = (shares * is_hit).sum(axis=1, keepdims=True) / shares.sum(axis=1, keepdims=True)
        out, cached = np.zeros((len(chosen), op.out.width), np.float32), _experts_of(layer.cached)
        zeros = {op.out: out.copy()} if op.accumulate else {}
        out += inputs[op.out] if op.accumulate else 0
        slots = _only(scores, places, is_hit, cached.router.width)
        slots[~is_hit.any(axis=1), 0] = 0  # Such a token's result gets no share, but has to be a number.

        def do_the_others() -> None:
            if not is_hit.all():
                others = given | zeros | {op.router: _only(scores, chosen, ~is_hit, op.router.width)}
                out[:] += (1 - hit_share) * self._cpu.run(layer.on_cpu, spans, NO_STATE, others)[op.out]

        own = zeros | {op.source: inputs[op.source], cached.router: slots}
        found = self._gpu.run(layer.cached, [whole], NO_STATE, own, do_the_others)[op.out]
        out += hit_share * found
        return out

    def run(self, program: Program, spans: Sequence[Span], state: StatePool, inputs: Values) -> Values:
        layer = self._layers[program.ops[0]]
        op, rows = layer.op, len(inputs[layer.op.router])
        chosen, whole = _best(inputs[op.router], op.top_k), Span([0] * rows, 0, rows)
        layer.hot.count(chosen)
        if layer.sent and _is_long(op, rows):
            return {op.out: self._run_sent(layer, layer.sent, whole, inputs)}
        if layer.swap:  # It counts from this call on, however long it takes, so that timing changes no result.
            slot, expert, arrival = layer.swap
            arrival.result()
            layer.hot.fill(slot, expert)
            layer.swap = None
        self.choices += chosen.size
        out = self._run_shared(layer, spans, whole, inputs, chosen)
        if layer.cached and (swap := layer.hot.evict()):
            layer.swap = *swap, self._gpu.send_expert(_experts_of(layer.cached), *swap, op)
        return {op.out: out}
