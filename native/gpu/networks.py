"""The launches of the ops that multiply by weights: projections, feed-forward networks and experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mxtile.native.gpu.arithmetic import Arithmetic
from mxtile.native.gpu.chains import Step, can_chain
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.launches import FLOAT, FUSED_ACTIVATIONS, Fields, Launch, activation_code, columns_grid
from mxtile.native.gpu.modules import NETWORKS, ROWS
from mxtile.native.gpu.products import Matrix, Product
from mxtile.native.gpu.streams import Stream
from mxtile.native.gpu.tokenwise import Tokens
from mxtile.native.ops import Experts, Gated, Project, ProjectHeads

Work = Iterator[Launch | Step]


def is_fused(op: Gated | Experts) -> bool:
    """Whether the matmuls apply the activation themselves."""
    has_biases = isinstance(op, Experts) and bool(op.biases.keys() - {"down_bias"})
    return op.gate is not None and op.activation in FUSED_ACTIVATIONS and not has_biases


def _choosing_bytes(routing: Fields) -> int:
    return int((routing["experts"] + routing["top_k"]) * FLOAT) if routing else 0


@dataclass(frozen=True)
class Multiplying:
    """Plans one op. `source` is its input, with any norm that is applied as it is read."""

    tokens: Tokens
    arithmetic: Arithmetic
    is_prefill: bool
    source: Fields

    def _product(self, source: Fields, matrices: Sequence[Matrix], **others: Any) -> Product:
        return Product(self.arithmetic, source, matrices, self.tokens.count, self.is_prefill, **others)

    def _streams(self, product: Product) -> bool:
        device = self.tokens.memory.device
        return can_chain(device, product) or Stream(device, product).is_possible()

    def _in_batches(self, products: Sequence[Product]) -> Work:
        for product in products:
            yield from product.for_batch(self.tokens.memory.device, self.tokens.memory)

    def _multiply(self, products: Sequence[Product]) -> Work:
        memory = self.tokens.memory
        for product in products:
            if can_chain(memory.device, product):
                yield product
            elif (stream := Stream(memory.device, product)).is_possible():
                yield from stream.launches(memory)
            else:
                yield from self._in_batches([product])

    def project(self, op: Project) -> Work:
        matrices = [Matrix(target.weight, self.tokens.address(target.out), target.bias) for target in op.targets]
        finish = C.FINISH_ADD if op.accumulate else C.FINISH_STORE
        return self._multiply(self._product(self.source, matrices, finish=finish, scale=op.scale).separated())

    def _first_half(self, op: Gated | Experts, out: Any, routing: Fields) -> tuple[list[Product], list[Launch]]:
        """The products with the gate and up, and any launch that has to follow them."""
        memory, activation = self.tokens.memory, activation_code(op.activation)
        use = {"use_of_experts": C.EXPERTS_FAN_OUT, "routing": routing} if routing else {}
        if is_fused(op):
            matrices = [Matrix(weight, out) for weight in op.first_weights]
            return self._product(self.source, matrices, activation=activation, **use).gated(), []
        rows, width = self.tokens.count * routing.get("top_k", 1), op.up.rows
        outs = [memory.zeros("gates", rows * width * FLOAT), out] if op.gate else [out]
        arguments = dict(zip(("gate", "up"), outs, strict=False))
        if isinstance(op, Experts):
            biases = [op.gate_bias, op.up_bias] if op.gate else [op.up_bias]
            arguments |= zip(("gate_bias", "up_bias"), map(memory.floats, biases), strict=False)
        arguments |= {"out": out, "routing": routing, "width": width, "gate_width": width, "activation": activation}
        grid, room = columns_grid(rows, width), _choosing_bytes(routing)
        products = [
            self._product(self.source, [Matrix(*one)], **use) for one in zip(op.first_weights, outs, strict=True)
        ]
        return products, [Launch(NETWORKS, "activate_rows", "Activating", arguments, grid, shared_bytes=room)]

    def gated(self, op: Gated) -> Work:
        products, activating = self._first_half(op, self.tokens.address(op.out), {})
        yield from self._multiply(products)
        yield from activating

    def _routing(self, router: Any, experts: int, top_k: int, lists: str) -> Fields:
        zeros, tokens = self.tokens.memory.zeros, self.tokens.count
        return {
            "router": router,
            "counts": zeros((lists, "counts"), experts * FLOAT),
            "choices": zeros((lists, "choices"), experts * tokens * FLOAT),
            "experts": experts,
            "top_k": top_k,
            "tokens": tokens,
        }

    def experts(self, op: Experts) -> Work:
        memory, tokens, out = self.tokens.memory, self.tokens.count, self.tokens.address(op.out)
        choices = tokens * op.top_k
        routing = self._routing(self.tokens.address(op.router), op.router.width, op.top_k, "experts")
        routing["shares"] = memory.zeros("shares", choices * FLOAT)
        inner = {"values": memory.zeros("inner", choices * op.up.rows * FLOAT), "width": op.up.rows}
        results = memory.zeros("results", choices * op.out.width * FLOAT)
        ups, between = self._first_half(op, inner["values"], routing)
        down = self._product(inner, [Matrix(op.down, results)], use_of_experts=C.EXPERTS_FAN_IN, routing=routing)
        mixture = {"routing": routing, "results": results, "out": out, "width": op.out.width, "scale": op.scale}
        grid, room = columns_grid(tokens, op.out.width), _choosing_bytes(routing)
        if op.down_bias is not None or not op.accumulate:
            start = {"mixture": mixture, "bias": memory.floats(op.down_bias), "accumulate": op.accumulate}
            between.append(Launch(NETWORKS, "start_mixture", "MixtureStart", start, grid, shared_bytes=room))

        # For one token, the products do their own routing and mixing.
        mixing = replace(down, matrices=[Matrix(op.down, out)], finish=C.FINISH_ADD, scale=op.scale)
        if tokens == 1 and all(map(self._streams, (*ups, mixing))):
            yield from (*self._multiply(ups), *between, *self._multiply([mixing]))
            return
        yield Launch(ROWS, "route", "Routing", routing, (tokens,), shared_bytes=room)
        yield from (*self._in_batches(ups), *between, *self._in_batches([down]))
        yield Launch(ROWS, "mix", "Mixture", mixture, grid)

    def project_heads(self, op: ProjectHeads) -> Work:
        """Each head is a choice of the expert with its number, as a router of zeros would have it."""
        level = self.tokens.memory.zeros("level router", self.tokens.count * op.heads * FLOAT)
        routing = self._routing(level, op.heads, op.heads, "heads")
        source, matrix = self.source | {"width": op.weight.columns}, Matrix(op.weight, self.tokens.address(op.out))
        yield Launch(NETWORKS, "list_heads", "Routing", routing, (op.heads,))
        yield from self._in_batches([self._product(source, [matrix], use_of_experts=C.EXPERTS_FAN_IN, routing=routing)])
