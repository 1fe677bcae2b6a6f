"""Turns a program into the launches for one batch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mxtile.native.engine import Limits
from mxtile.native.gpu.arithmetic import Arithmetic
from mxtile.native.gpu.attention import attend
from mxtile.native.gpu.chains import can_stream, join_products
from mxtile.native.gpu.delta_net import recur
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.launches import FLOAT, ROW_WARPS, Fields, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import ROWS, product_module
from mxtile.native.gpu.products import Matrix, Product
from mxtile.native.gpu.retiling import device_format
from mxtile.native.operands import Buffer
from mxtile.native.ops import Attention, Copy, DeltaNet, Embed, Experts, Gate, Gated, KeepOutputs, Norm, Op, Project
from mxtile.system.errors import MxtileError

PENDING, POSITION, TOKENS = range(3)
"""The offsets of a batch's inputs in its array of integers."""


class Plan:
    """Plans one batch. An instance serves only one call of `launches`."""

    def __init__(
        self,
        device: Device,
        arithmetic: Arithmetic,
        memory: Memory,
        limits: Limits,
        norms: Mapping[tuple[Op, Buffer], Norm],
        tokens: int,
    ) -> None:
        self._device, self._memory, self._limits, self._norms = device, memory, limits, norms
        self._arithmetic, self._tokens = arithmetic, tokens
        self._dropped: dict[Buffer, int] = {}
        """The rows that `KeepOutputs` took off a buffer's front. Nothing is moved: the buffer starts later."""
        self.inputs = memory.zeros("inputs", (TOKENS + limits.batch) * FLOAT)

    def address(self, buffer: Buffer) -> Any:
        start = self._memory.zeros(buffer, self._limits.batch * buffer.width * FLOAT)
        return start + self._dropped.get(buffer, 0) * buffer.width * FLOAT

    def launches(self, ops: Sequence[Op], outputs: int) -> Iterator[Launch]:
        return join_products(self._device, self._memory, self._steps(ops, outputs))

    def _steps(self, ops: Sequence[Op], outputs: int) -> Iterator[Launch | Product]:
        for op in ops:
            if not isinstance(op, KeepOutputs):
                yield from KERNELS[type(op)](self, op)
            elif outputs:
                self._dropped[op.buffer], self._tokens = self._tokens - outputs, outputs
            else:
                return

    def _normalized(self, norm: Norm) -> Fields:
        gain = self._memory.floats(norm.gain)
        return {"values": self.address(norm.source), "gain": gain, "epsilon": norm.epsilon, "width": norm.gain.size}

    def _source(self, op: Op, buffer: Buffer, width: int | None = None) -> Fields:
        norm = self._norms.get((op, buffer))
        return self._normalized(norm) if norm else {"values": self.address(buffer), "width": width or buffer.width}

    def _embed(self, op: Embed) -> Launch:
        table = Matrix(op.table, self.address(op.out)).fields(self._memory)
        arguments = {"table": table, "tokens": self.inputs + TOKENS * FLOAT, "columns": op.out.width, "scale": op.scale}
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
        return Product(self._arithmetic, source, matrices, self._tokens, **others)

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
            "position": self.inputs + POSITION * FLOAT,
        }
        return attend(self._device, self._memory, op, operands, self._tokens, self._limits.context)

    def _recur(self, op: DeltaNet) -> list[Launch]:
        buffers = {"source": op.source, "decay": op.decay, "rate": op.rate, "out": op.out}
        operands = {name: self.address(buffer) for name, buffer in buffers.items()}
        operands |= {"position": self.inputs + POSITION * FLOAT, "pending": self.inputs + PENDING * FLOAT}
        return recur(self._memory, op, operands, self._tokens)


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
}
"""The launches for each kind of op that GPUs run."""


def require_kernels(ops: Sequence[Op]) -> None:
    if lacking := next((op for op in ops if type(op) not in (*KERNELS, KeepOutputs)), None):
        raise MxtileError(f"there is no GPU kernel for this model's {lacking.kind} op. Choose a back end for CPUs")
