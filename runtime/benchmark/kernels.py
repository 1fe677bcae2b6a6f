"""Benchmarks single matmuls on random weights. Here a token means one input row through one matrix."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.quant.layouts import HEADER, BlockLayout, Layout
from mxtile.formats.quant.table import F32, FORMATS, BlockFormat, Format, PlainFormat, decode_body
from mxtile.native.operands import Buffer, Weight
from mxtile.native.ops import Embed, KeepOutputs, Project, Target
from mxtile.native.program import Program
from mxtile.native.sequences import Sequences
from mxtile.runtime.benchmark import accuracy
from mxtile.runtime.benchmark.machine import uncached_bytes
from mxtile.runtime.benchmark.models import Setting
from mxtile.runtime.benchmark.results import Result
from mxtile.runtime.benchmark.turns import Run, Stopwatch
from mxtile.runtime.benchmark.workloads import Workload
from mxtile.system.errors import MxtileError
from mxtile.system.memory import memory_bytes

SHAPES = ((2048, 2048), (8192, 2048), (2048, 8192), (512, 1024))
"""Rows and columns: the attention, up and down projections of a model of 1B to 2B weights, and a small expert."""
UNIT_ROWS, UNIT_COLUMNS = 16, 64
LEAST_PRODUCTS = 1 << 29
"""A small matmul is repeated until a sample has done this many multiply-adds."""
DISTINCT_ROWS = 7 * UNIT_ROWS
MOST_COPIES = 4096


def _weight(format: Format, layout: Layout, rows: int, columns: int, body: Bytes) -> Weight:
    header, ones = np.frombuffer(HEADER.pack(1, 1)[: layout.header_bytes], np.uint8), np.ones(1, np.float32)
    return Weight(format.name, format, layout, 1, rows, columns, np.concatenate([header, body]), ones, ones)


@dataclass(frozen=True)
class Matrix:
    """A test matrix that repeats a few random groups of rows. No kernel's speed depends on the values."""

    format: Format
    layout: Layout
    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"{self.format.name} {self.layout.name} {self.rows}x{self.columns}"

    @cached_property
    def _pattern(self) -> Bytes:
        values = np.random.default_rng(0).standard_normal((DISTINCT_ROWS, self.columns), np.float32)
        if isinstance(self.format, PlainFormat):
            return self.format.encode(values)
        assert isinstance(self.format, BlockFormat) and isinstance(self.layout, BlockLayout)
        return self.layout.pack(*self.format.encode(values))

    @cached_property
    def copies(self) -> list[Weight]:
        """Enough copies of the matrix that each has left the CPU's caches before it is read again."""
        body = np.resize(self._pattern, self.layout.body_bytes((self.rows, self.columns)))
        first = _weight(self.format, self.layout, self.rows, self.columns, body)
        count = min(MOST_COPIES, -(-uncached_bytes() // first.data.size))
        return [replace(first, data=data) for data in np.tile(first.data, (count, 1))]

    def exact(self, inputs: Floats) -> Floats:
        values = decode_body(self.format, self.layout, self._pattern, (DISTINCT_ROWS, self.columns))
        products: Floats = inputs @ values.T
        return products[:, np.arange(self.rows) % DISTINCT_ROWS]


class KernelSubject:
    """`pp` multiplies all its tokens at once. `tg` takes one token through every copy."""

    def __init__(self, matrix: Matrix, setting: Setting) -> None:
        self._matrix, self._setting = matrix, setting
        self.setup = replace(setting.setup(matrix.name, matrix.layout.name), batch_size=None)

    def open(self, stack: ExitStack, test: Workload) -> None:
        matrix, weights = self._matrix, self._matrix.copies
        if test.kind == "pp":
            weights = weights[: -(-LEAST_PRODUCTS // (matrix.rows * matrix.columns * test.tokens))]
        self._inputs = np.random.default_rng(1).standard_normal((test.tokens, matrix.columns), np.float32)
        table = _weight(F32, F32.layouts[0], test.tokens, matrix.columns, F32.encode(self._inputs))
        source, out = Buffer("source", matrix.columns), Buffer("out", matrix.rows)
        products = [Project(source, (Target(out, weight),)) for weight in weights]
        program = Program((Embed(source, table), *products, KeepOutputs(out)), (out,), self._setting.activation_dtype)
        limits = replace(self._setting.limits(test.tokens), batch=test.tokens)
        engine = stack.enter_context(closing(self._setting.backend.open([program], limits)))
        self._sequences, self._count = Sequences(engine, program), len(weights)

    def prepare(self, test: Workload) -> Result:
        found = self._sequences.forward(range(test.tokens), 0, test.tokens)
        error = float(accuracy.relative_errors(found, self._matrix.exact(self._inputs)).max())
        work = self._matrix.copies[0].work(test.tokens) * (1 / test.tokens)
        is_cpu = self._setting.backend.is_cpu
        fault = accuracy.fault_of(error, accuracy.largest_product_error(self._setting.activation_dtype, is_cpu))
        return Result(self.setup, test, work if is_cpu else None, error, fault)

    def run(self, test: Workload) -> Run:
        yield from ()
        watch = Stopwatch()
        with watch.running():
            found = self._sequences.forward(range(test.tokens), 0)
        watch.note(found)
        return watch.sample(test.tokens * self._count)


def matrix_sets(names: Sequence[str], shapes: Sequence[tuple[int, int]]) -> list[list[Matrix]]:
    """The layouts of each format, in each shape. `names` are formats or as `mxfp6-cpu`; none means all."""
    known = {
        (format, layout): (format.name, f"{format.name}-{layout.name}")
        for format in FORMATS.values()
        if format.has_kernels
        for layout in format.layouts
    }
    for name in names:
        if not any(name in words for words in known.values()):
            raise MxtileError(
                f"there is no kernel for {name}; choose from {', '.join(full for _, full in known.values())}"
            )
    for rows, columns in shapes:
        if not rows or not columns or rows % UNIT_ROWS or columns % UNIT_COLUMNS:
            raise MxtileError(f"a shape of {rows}x{columns} is not a multiple of {UNIT_ROWS}x{UNIT_COLUMNS}")
        if 16 * rows * columns > memory_bytes():
            raise MxtileError(f"there is not enough memory to measure a shape of {rows}x{columns}")
    chosen = [storage for storage, words in known.items() if not names or set(words) & set(names)]
    return [
        [Matrix(*storage, *shape) for storage in chosen if storage[0] is format]
        for format in dict.fromkeys(format for format, _ in chosen)
        for shape in shapes
    ]
