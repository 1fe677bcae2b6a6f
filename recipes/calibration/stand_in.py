"""Uncalibrated copies of the model, close to it and faster: MXFP6 to calibrate on, Q8_0 to tune against."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from mxtile.formats.arrays import Bytes, Shape
from mxtile.formats.model import ModelFile
from mxtile.formats.progress import Progress
from mxtile.formats.quant.layouts import as_matrices
from mxtile.formats.quant.table import F32, MXFP6, Format, layout_of
from mxtile.formats.rows import slices
from mxtile.native.operands import Weight
from mxtile.native.program import Program
from mxtile.native.search.block_formats import ScaleSearch
from mxtile.recipes.parallel import Lazy, Task, Workers, raise_if_cancelled
from mxtile.recipes.planning.plan import Plan, make_plan
from mxtile.recipes.planning.recipe import Recipe, Rule
from mxtile.recipes.repack.export import in_scratch_file
from mxtile.recipes.rounding.encoding import Encoder
from mxtile.recipes.rounding.matrices import Rows, search_for
from mxtile.runtime.architectures import build_program
from mxtile.runtime.architectures.conversion import SECOND_EMBEDDING
from mxtile.system.mapping import map_file
from mxtile.system.output_file import scratch_file

LAYOUT = layout_of(MXFP6, "cpu")

Transposes = Mapping[tuple[str, int], Weight]
"""By the matrix's name and expert."""


def stand_in_plan(model: ModelFile, format: Format = MXFP6) -> Plan:
    """A matrix that the layout cannot hold stays exact, but for a table of n-grams, which is too large for that."""
    names = (name for name, tensor in model.tensors.items() if LAYOUT.shape_error(tensor.shape))
    misfits = (Rule(name, F32) for name in names if name != SECOND_EMBEDDING)
    return make_plan(model, Recipe("stand-in", "", (Rule("*", format), *misfits)), LAYOUT.name)


@contextmanager
def stand_in(
    model: ModelFile, beside: Path, workers: Workers, progress: Progress, format: Format = MXFP6
) -> Iterator[Program]:
    """Yields the copy's forward pass, with its weights mapped from a scratch file."""
    plan = stand_in_plan(model, format)
    with in_scratch_file(plan, Encoder(plan).data(workers, progress), beside) as file:
        yield build_program(file)


def _transposed_units(slices: Sequence[Rows]) -> Bytes:
    """Consecutive rows as columns in MXFP6, zero-padded to a whole unit: [group of rows, bytes]."""
    search, pieces = search_for(LAYOUT.gguf_type), []
    assert isinstance(search, ScaleSearch)
    for rows in slices:
        raise_if_cancelled()
        count, columns = rows.shape
        part = np.zeros((columns, count + -count % LAYOUT.unit_columns), np.float32)
        part[:, :count] = rows.values().T
        pieces.append(search.pack(LAYOUT, search.round(part, 1.0)).reshape(-(-columns // LAYOUT.unit_rows), -1))
    return np.hstack(pieces)


def transposed_shape(shape: Shape) -> tuple[int, int]:
    return shape[-1], as_matrices(shape)[1] + -as_matrices(shape)[1] % LAYOUT.unit_columns


def _start_transposing(model: ModelFile, name: str, expert: int, workers: Workers) -> Iterator[Task[Bytes]]:
    tensor, scale = model.tensors[name], model.scales(name)[0][expert]
    _, rows, columns = as_matrices(tensor.shape)
    spans = list(slices(expert * rows, (expert + 1) * rows, columns, LAYOUT.unit_columns))

    def read(some: Sequence[tuple[int, int]]) -> list[Rows]:
        types = tensor.layout.gguf_type, LAYOUT.gguf_type
        return [Rows(types[0], tensor.rows(a, b), (b - a, columns), scale, types[1]) for a, b in some]

    for first in range(0, len(spans), workers.slices_per_task):
        yield workers.dispatch(_transposed_units, Lazy(partial(read, spans[first : first + workers.slices_per_task])))


@contextmanager
def transposed(model: ModelFile, weights: Iterable[Weight], beside: Path, workers: Workers) -> Iterator[Transposes]:
    """Yields the transposed matrices in MXFP6, for the backward pass, mapped from a scratch file."""
    keys, ends = [(weight.name, expert) for weight in weights for expert in range(weight.experts)], []
    tasks = ((key, task) for key in keys for task in _start_transposing(model, *key, workers))
    with scratch_file(beside, 0) as file:
        for _, started in groupby(workers.prefetch(tasks), itemgetter(0)):
            file.write(bytes(LAYOUT.header_bytes))
            file.write(np.hstack([task.result() for _, task in started]).data)
            ends.append(file.tell())
        file.flush()
        parts, one = np.split(np.frombuffer(map_file(file), np.uint8), ends[:-1]), np.ones(1, np.float32)
        yield {
            key: Weight(key[0], MXFP6, LAYOUT, 1, *transposed_shape(model.tensors[key[0]].shape), data, one, one)
            for key, data in zip(keys, parts, strict=True)
        }
