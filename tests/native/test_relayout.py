import numpy as np
import pytest

from mxtile.formats import rows
from mxtile.formats.table import MXFP6, NVFP4
from mxtile.native import relayout
from mxtile.native.program import Weight
from tests.native.programs import small_model
from tests.native.reference import reference_logits


@pytest.mark.parametrize(("format", "layout"), [(MXFP6, "cpu"), (NVFP4, "ggml")])
@pytest.mark.parametrize("experts", [0, 3])
def test_there_and_back_keeps_the_logits_and_the_bytes(monkeypatch, format, layout, experts):
    monkeypatch.setattr(rows, "SLICE_WEIGHTS", 4096)
    program = small_model(format, experts)
    moved = relayout.in_layout(program, layout)
    assert {weight.layout.name for weight in moved.operands(Weight) if weight.format is format} == {layout}
    np.testing.assert_array_equal(reference_logits(moved, np.arange(5)), reference_logits(program, np.arange(5)))
    for back, original in zip(
        relayout.in_layout(moved, "tile").operands(Weight), program.operands(Weight), strict=True
    ):
        np.testing.assert_array_equal(back.data, original.data)
    assert relayout.in_layout(program, "tile") is program
