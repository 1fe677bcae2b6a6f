"""A matrix product, and its launches for a batch."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mxtile.formats.arrays import Floats
from mxtile.formats.quant.table import Format
from mxtile.native.gpu.arithmetic import TOKEN_SCALED, Arithmetic
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import C
from mxtile.native.gpu.field_layout import unit_columns
from mxtile.native.gpu.launches import FLOAT, ROW_WARPS, Extent, Fields, Launch, divide_up
from mxtile.native.gpu.memory import Memory
from mxtile.native.gpu.modules import Module, product_module, takes_records
from mxtile.native.gpu.retiling import device_format, matrix_bytes
from mxtile.native.operands import Weight

BITS = {"bf16": 16, "int8": 8, "fp8": 8, "fp4": 4}


@dataclass(frozen=True)
class Matrix:
    weight: Weight
    out: Any
    bias: Floats | None = None

    def fields(self, memory: Memory, format: Format) -> Fields:
        weight = self.weight
        return {
            "weights": memory.weight(weight, format),
            "codebook": memory.codebook(weight),
            "scales": memory.floats(weight.scales),
            "bias": memory.floats(self.bias),
            "out": self.out,
            "rows": weight.rows,
        }


@dataclass(frozen=True)
class Product:
    """A matmul: arguments.h's `Product`. After `separated` or `gated`, its matrices can share one kernel."""

    arithmetic: Arithmetic
    source: Fields
    matrices: Sequence[Matrix]
    tokens: int
    is_prefill: bool
    finish: int = C.FINISH_STORE
    activation: int = C.ACTIVATION_SILU
    scale: float = 1.0
    paired: bool = False
    use_of_experts: int = C.EXPERTS_NONE
    routing: Fields = field(default_factory=dict)

    def _kind(self, matrix: Matrix) -> Hashable:
        """A grouping key: matrices can share a kernel if they share a format and the rounding of their source."""
        format = device_format(matrix.weight).name
        is_scaled = self.arithmetic.of_batch(format, self.is_prefill) in TOKEN_SCALED
        return format, is_scaled and matrix.weight.input_limits.tobytes()

    def separated(self) -> list["Product"]:
        kinds: dict[Hashable, list[Matrix]] = {}
        for matrix in self.matrices:
            kinds.setdefault(self._kind(matrix), []).append(matrix)
        most = C.MAX_MATRICES
        return [
            replace(self, matrices=ones[at : at + most]) for ones in kinds.values() for at in range(0, len(ones), most)
        ]

    def gated(self) -> list["Product"]:
        """The products that compute activation(first matrix's result) x the second's."""
        gate, up = self.matrices
        if self._kind(gate) == self._kind(up):
            return [replace(self, paired=True)]
        return [replace(self, matrices=[gate]), replace(self, matrices=[up], finish=C.FINISH_GATE)]

    @property
    def weight(self) -> Weight:
        return self.matrices[0].weight

    @property
    def format(self) -> str:
        return device_format(self.weight).name

    def module(self, activations: str) -> Module:
        return product_module(self.arithmetic.target, self.format, activations)

    @property
    def groups(self) -> int:
        strips = sum(divide_up(matrix.weight.rows, C.TILE_ROWS) for matrix in self.matrices)
        return strips // (1 + self.paired)

    @property
    def tiles(self) -> int:
        """The number of tiles along a row."""
        return divide_up(self.weight.columns, C.TILE_COLUMNS)

    @property
    def unit_tiles(self) -> int:
        """The fewest tiles that lie together in memory."""
        return int(unit_columns(device_format(self.weight)) // C.TILE_COLUMNS)

    @property
    def units(self) -> int:
        """The number of units along a row."""
        return self.tiles // self.unit_tiles

    @property
    def unit_bytes(self) -> int:
        shape = C.TILE_ROWS, self.unit_tiles * C.TILE_COLUMNS
        return matrix_bytes(self.arithmetic.target, device_format(self.weight), *shape)

    @property
    def all_groups(self) -> int:
        """For one token, whose groups repeat for each chosen expert."""
        return self.groups * self.repeats(C.EXPERTS_FAN_OUT)

    @property
    def parts(self) -> int:
        """For one token, the number of 16-row strips that make up one group of 16 outputs."""
        return self.repeats(C.EXPERTS_FAN_IN) * (1 + self.paired)

    @property
    def sources(self) -> list[Extent]:
        """What one token reads: its source, and the router if there is one."""
        source = self.source["values"], self.source["width"] * self.repeats(C.EXPERTS_FAN_IN)
        return [source, (self.routing["router"], self.routing["experts"])] if self.routing else [source]

    @property
    def results(self) -> list[Extent]:
        written = self.matrices[:1] if self.paired else self.matrices
        return [(matrix.out, matrix.weight.rows * self.repeats(C.EXPERTS_FAN_OUT)) for matrix in written]

    def repeats(self, use_of_experts: int) -> int:
        return self.routing["top_k"] if self.use_of_experts == use_of_experts else 1

    def rounded_bytes(self, activations: str) -> int:
        """The bytes of one token's rounded activations for one tile."""
        tail = C.RECORD_TAIL * takes_records(self.arithmetic.target, activations)
        return int(C.TILE_COLUMNS * BITS[activations] // 8 + tail)

    def fields(self, memory: Memory) -> Fields:
        own = {name: value for name, value in vars(self).items() if name not in ("arithmetic", "is_prefill")}
        return own | {
            "matrices": [matrix.fields(memory, device_format(matrix.weight)) for matrix in self.matrices],
            "groups": self.groups,
        }

    def _rounded_fields(self, memory: Memory, rows: int, activations: str) -> Fields:
        size = rows * self.tiles * self.rounded_bytes(activations)
        return self.fields(memory) | {"rounded": memory.zeros("rounded", size)}

    def rounding_launch(self, memory: Memory, few: bool) -> Launch:
        """The launch that rounds a source for NVIDIA's BF16 kernels, which take the same arguments."""
        rows = self.tokens * self.repeats(C.EXPERTS_FAN_IN)
        arguments = self._rounded_fields(memory, rows, "bf16") | {"few": few}
        return Launch(
            self.module("bf16"), "round_to_bf16", "Product", arguments, (rows,), shared_bytes=ROW_WARPS * FLOAT
        )

    def for_batch(self, device: Device, memory: Memory) -> list[Launch]:
        strips, activations = self.groups * (1 + self.paired), self.arithmetic.of_batch(self.format, self.is_prefill)
        grid = divide_up(self.tokens, C.BATCH_TOKENS), divide_up(strips, C.BATCH_WARPS), self.weight.experts
        if takes_records(device.target, activations):
            return self._in_records(memory, activations, grid)
        rounding = self.rounding_launch(memory, few=False)
        # Blocks that start early go where there is room first, even two to a multiprocessor while others stay idle.
        # If each block can have its own multiprocessor, request so much shared memory that two cannot share one.
        sparse = math.prod(grid) <= device.multiprocessors
        shared_bytes = max(C.BATCH_SHARED, device.shared_limit // 2 if sparse else 0)
        shape = grid, C.BATCH_WARPS * C.WARP, shared_bytes
        return [
            rounding,
            Launch(rounding.module, "multiply_batch", "Product", rounding.arguments, *shape),
        ]

    def _in_records(self, memory: Memory, activations: str, grid: tuple[int, ...]) -> list[Launch]:
        has_limits = activations in TOKEN_SCALED and self.weight.input_limits.any()
        by_choice = bool(has_limits) and self.use_of_experts == C.EXPERTS_FAN_OUT
        rows = self.tokens * self.repeats(C.EXPERTS_FAN_OUT if by_choice else C.EXPERTS_FAN_IN)
        arguments = {"product": self._rounded_fields(memory, rows, activations), "rows": rows, "by_choice": by_choice}
        if has_limits:
            arguments["limits"] = memory.input_limits(self.weight)
        module, choosing = self.module(activations), self.routing.get("top_k", 0) + self.weight.experts
        stages = 2 * C.BATCH_TOKENS * self.rounded_bytes(activations)
        shape = grid, C.BATCH_WARPS * C.WARP, max(stages, C.RECORD_RESULTS * C.RESULT_PITCH * FLOAT)
        return [
            Launch(
                module,
                "round_rows",
                "RecordProduct",
                arguments,
                (rows,),
                C.ROW_THREADS,
                (2 * ROW_WARPS + choosing) * FLOAT,
            ),
            Launch(module, "multiply_records", "RecordProduct", arguments, *shape),
        ]
