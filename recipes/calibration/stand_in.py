"""Plainly rounded MXFP6 copies of the weights. Their statistics are near the model's, and they run faster than F32."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mxtile.formats.layouts import as_matrices
from mxtile.formats.model import ModelFile
from mxtile.formats.progress import Progress
from mxtile.formats.rows import row_values, slices
from mxtile.formats.table import F32, MXFP6, layout_of
from mxtile.native.packing.binding import pack
from mxtile.native.program import Program, Weight
from mxtile.native.search.binding import ScaleSearch
from mxtile.recipes.encoding import Encoder
from mxtile.recipes.export import spooled
from mxtile.recipes.parallel import Workers
from mxtile.recipes.plan import make_plan
from mxtile.recipes.recipe import Recipe, Rule
from mxtile.runtime.architectures import build_program

LAYOUT = layout_of(MXFP6, "cpu")


@contextmanager
def stand_in(model: ModelFile, beside: Path, workers: Workers, progress: Progress) -> Iterator[Program]:
    """The forward pass, with its weights mapped from a scratch file."""
    misfits = (Rule(name, F32) for name, tensor in model.tensors.items() if LAYOUT.misfit(tensor.shape))
    plan = make_plan(model, Recipe("stand-in", "", (Rule("*", MXFP6), *misfits)), LAYOUT.name)
    with spooled(plan, Encoder(plan).data(workers, progress), beside) as file:
        yield build_program(file)


def transposed(model: ModelFile, name: str, expert: int) -> Weight:
    """What a gradient is multiplied by on its way back. Columns of zeros fill its last unit."""
    tensor, search = model.tensors[name], ScaleSearch(MXFP6)
    _, rows, columns = as_matrices(tensor.shape)
    padded, first = rows + -rows % LAYOUT.unit_columns, expert * rows
    codes, scales = np.empty((columns, padded), np.uint8), np.empty((columns, padded // MXFP6.block), np.uint8)
    for start, stop in slices(0, padded, columns, LAYOUT.unit_columns):
        part = np.zeros((columns, stop - start), np.float32)
        part[:, : rows - start] = row_values(tensor, first + start, first + min(stop, rows)).T
        rounded = search.round(part, 1.0)
        codes[:, start:stop], scales[:, start // MXFP6.block : stop // MXFP6.block] = rounded.codes, rounded.scales
    data = np.concatenate([np.zeros(LAYOUT.header_bytes, np.uint8), pack(LAYOUT, codes, scales)])
    weight_scale, input_scale = (scales[expert : expert + 1] for scales in model.scales(name))
    return Weight(name, MXFP6, LAYOUT, 1, columns, padded, data, weight_scale, input_scale)
