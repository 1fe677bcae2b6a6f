"""Turns a program into the launches for one batch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, assert_never

from mxtile.native.gpu.chains import can_stream, join_products
from mxtile.native.gpu.coverage import GpuOp
from mxtile.native.gpu.device import Device
from mxtile.native.gpu.driver import C
from mxtile.native.gpu.launches import FLOAT, Fields, Launch, divide_up
from mxtile.native.gpu.memory import CACHE, Memory
from mxtile.native.gpu.products import Matrix, Product
from mxtile.native.gpu.retiling import device_format
from mxtile.native.gpu.targets import ROWS, attention_module, padded_head_size, product_module
from mxtile.native.program import Attention, Buffer, Embed, Experts, Gated, KeepOutputs, Limits, Norm, Op, Project

F16 = 2
"""Bytes."""
ROW_WARPS = C.ROW_THREADS // C.WARP
MAX_SPLITS = 32


class Plan:
    """Good for one call of `launches`."""

    def __init__(
        self, device: Device, memory: Memory, limits: Limits, norms: Mapping[tuple[Op, Buffer], Norm], tokens: int
    ) -> None:
        self._device, self._memory, self._limits, self._norms = device, memory, limits, norms
        self._tokens = tokens
        self._dropped: dict[Buffer, int] = {}
        """The rows that `KeepOutputs` took off a buffer's front. Nothing is moved: the buffer starts later."""
        self.inputs = memory.zeros("inputs", (1 + limits.batch) * FLOAT)
        """The position, then the tokens."""

    def address(self, buffer: Buffer) -> Any:
        start = self._memory.zeros(buffer, self._limits.batch * buffer.width * FLOAT)
        return start + self._dropped.get(buffer, 0) * buffer.width * FLOAT

    def launches(self, ops: Sequence[GpuOp], outputs: int) -> Iterator[Launch]:
        return join_products(self._device, self._memory, self._steps(ops, outputs))

    def _steps(self, ops: Sequence[GpuOp], outputs: int) -> Iterator[Launch | Product]:
        for op in ops:
            match op:
                case Embed():
                    yield self._embed(op)
                case Norm():
                    yield self._normalize(op)
                case Project():
                    yield from self._multiply(self._projections(op))
                case Gated():
                    matrices = [Matrix(weight, self.address(op.out)) for weight in (op.gate, op.up)]
                    yield from self._multiply(Product(self._source(op, op.source), matrices, self._tokens).gated())
                case Attention():
                    yield from self._attend(op)
                case Experts():
                    yield from self._experts(op)
                case KeepOutputs():
                    if not outputs:
                        return
                    self._dropped[op.buffer], self._tokens = self._tokens - outputs, outputs
                case _:
                    assert_never(op)

    def _normalized(self, norm: Norm) -> Fields:
        gain = self._memory.floats(norm.gain)
        return {"values": self.address(norm.source), "gain": gain, "epsilon": norm.epsilon, "width": norm.gain.size}

    def _source(self, op: Op, buffer: Buffer, width: int | None = None) -> Fields:
        norm = self._norms.get((op, buffer))
        return self._normalized(norm) if norm else {"values": self.address(buffer), "width": width or buffer.width}

    def _embed(self, op: Embed) -> Launch:
        table = Matrix(op.table, self.address(op.out)).fields(self._memory)
        arguments = {"table": table, "tokens": self.inputs + FLOAT, "columns": op.out.width, "scale": op.scale}
        return Launch(product_module(device_format(op.table)), "embed", "Embedding", arguments, (self._tokens,))

    def _normalize(self, op: Norm) -> Launch:
        runs = self._tokens * op.source.width // op.gain.size
        arguments = {"source": self._normalized(op), "out": self.address(op.out), "runs": runs}
        return Launch(ROWS, "normalize", "Normalization", arguments, (divide_up(runs, ROW_WARPS),))

    def _projections(self, op: Project) -> list[Product]:
        by_format: dict[str, list[Matrix]] = {}
        for target in op.targets:
            matrix = Matrix(target.weight, self.address(target.out), target.bias)
            by_format.setdefault(device_format(target.weight).name, []).append(matrix)
        source, finish = self._source(op, op.source), C.FINISH_ADD if op.accumulate else C.FINISH_STORE
        return [Product(source, matrices, self._tokens, finish, op.scale) for matrices in by_format.values()]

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
        ups = Product(self._source(op, op.source), matrices, tokens, use_of_experts=C.EXPERTS_FAN_OUT, routing=routing)
        down = Product(inner, [Matrix(op.down, results)], tokens, use_of_experts=C.EXPERTS_FAN_IN, routing=routing)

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

    def _attend(self, op: Attention) -> Iterator[Launch]:
        memory, tokens = self._memory, self._tokens
        module, padded = attention_module(op.head_size), padded_head_size(op.head_size)
        positions = divide_up(self._limits.context, C.CACHE_STEP) * C.CACHE_STEP
        arguments = {
            "query": self._source(op, op.query, op.head_size),
            "key": self._source(op, op.key, op.head_size),
            "value": {"values": self.address(op.value), "width": op.head_size},
            "out": self.address(op.out),
            "position": self.inputs,
            "frequencies": memory.floats(op.rope.frequencies),
            "cache": memory.zeros(op, 2 * op.kv_heads * positions * padded * F16, CACHE),
            "pairs": len(op.rope.frequencies),
            "interleaved": op.rope.interleaved,
            "heads": op.heads,
            "kv_heads": op.kv_heads,
            "pages": positions // C.PAGE_KEYS,
            "window": min(op.window, positions),
            "tokens": tokens,
            "scale": op.scale,
        }
        if tokens == 1:
            parts = divide_up(op.heads // op.kv_heads, C.SPLIT_HEADS)
            splits = min(max(self._device.multiprocessors // (parts * op.kv_heads), 1), MAX_SPLITS)
            arguments["partials"] = memory.zeros("partials", op.heads * splits * (padded + C.PARTIAL_EXTRA) * FLOAT)
            arguments["arrivals"] = memory.zeros("arrivals", op.heads * FLOAT)
            grid = splits, parts, op.kv_heads
            yield Launch(module, "attend_one", "Attention", arguments, grid, C.SPLIT_WARPS * C.WARP, C.SPLIT_SHARED)
            return
        arguments["turned"] = memory.zeros("turned", tokens * op.heads * padded * F16)
        heads, blocks = op.heads + 2 * op.kv_heads, divide_up(tokens, C.QUERY_WARPS * C.TILE_ROWS)
        yield Launch(module, "store_heads", "Attention", arguments, (tokens, divide_up(heads, ROW_WARPS)))
        threads = C.QUERY_WARPS * C.WARP
        yield Launch(module, "attend_batch", "Attention", arguments, (op.heads, blocks), threads, C.QUERY_SHARED)
