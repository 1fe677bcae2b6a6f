"""An uncalibrated MXFP6 copy of the model to calibrate on: its statistics are close, and it runs faster than F32."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mxtile.formats.model import ModelFile
from mxtile.formats.progress import Progress
from mxtile.formats.quant.layouts import as_matrices
from mxtile.formats.quant.table import F32, MXFP6, layout_of
from mxtile.formats.rows import row_values, slices
from mxtile.native.operands import Weight
from mxtile.native.program import Program
from mxtile.native.search.block_formats import ScaleSearch
from mxtile.recipes.parallel import Workers, raise_if_cancelled
from mxtile.recipes.planning.plan import Plan, make_plan
from mxtile.recipes.planning.recipe import Recipe, Rule
from mxtile.recipes.repack.export import in_scratch_file
from mxtile.recipes.rounding.encoding import Encoder
from mxtile.recipes.rounding.matrices import search_for
from mxtile.runtime.architectures import build_program

LAYOUT = layout_of(MXFP6, "cpu")


def stand_in_plan(model: ModelFile) -> Plan:
    misfits = (Rule(name, F32) for name, tensor in model.tensors.items() if LAYOUT.shape_error(tensor.shape))
    return make_plan(model, Recipe("stand-in", "", (Rule("*", MXFP6), *misfits)), LAYOUT.name)


@contextmanager
def stand_in(model: ModelFile, beside: Path, workers: Workers, progress: Progress) -> Iterator[Program]:
    """Yields the MXFP6 copy's forward pass, with its weights mapped from a scratch file."""
    plan = stand_in_plan(model)
    with in_scratch_file(plan, Encoder(plan).data(workers, progress), beside) as file:
        yield build_program(file)


def transposed(model: ModelFile, name: str, expert: int) -> Weight:
    """The transposed matrix in MXFP6, for the backward pass. Its columns are zero-padded to a whole layout unit."""
    tensor, search = model.tensors[name], search_for(LAYOUT.gguf_type)
    assert isinstance(search, ScaleSearch)
    _, rows, columns = as_matrices(tensor.shape)
    padded, first = rows + -rows % LAYOUT.unit_columns, expert * rows
    data = np.zeros(LAYOUT.stored_bytes((columns, padded)), np.uint8)
    units = data[LAYOUT.header_bytes :].reshape(-1, padded // LAYOUT.unit_columns, LAYOUT.unit_bytes)
    for start, stop in slices(0, padded, columns, LAYOUT.unit_columns):
        raise_if_cancelled()
        part = np.zeros((columns, stop - start), np.float32)
        part[:, : rows - start] = row_values(tensor, first + start, first + min(stop, rows)).T
        packed = search.pack(LAYOUT, search.round(part, 1.0)).reshape(len(units), -1, LAYOUT.unit_bytes)
        units[:, start // LAYOUT.unit_columns : stop // LAYOUT.unit_columns] = packed
    weight_scale, input_scale = (scales[expert : expert + 1] for scales in model.scales(name))
    return Weight(name, MXFP6, LAYOUT, 1, columns, padded, data, weight_scale, input_scale)
