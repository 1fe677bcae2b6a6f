"""A program's fragments compute what the whole does."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.quant.table import NVFP4
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits, Span
from mxtile.native.ops import Experts
from mxtile.native.sequences import Sequences
from mxtile.native.split_engine import SplitEngine, split
from mxtile.runtime.model import Model
from mxtile.runtime.sources import open_source
from tests.native.programs import open_sequences, small_model
from tests.tiny_models import CONFIGS, write_checkpoint


def test_only_what_is_alive_crosses_a_boundary():
    parts = list(split(small_model(NVFP4, experts=3), lambda op: isinstance(op, Experts)))
    names = [[sorted(buffer.name for buffer in side) for side in (part.inputs, part.outputs)] for _, part in parts]
    routed, state = ["normed", "router", "state"], ["state"]
    assert [place for place, _ in parts] == [False, True, False, True, False]
    assert names == [[[], routed], [routed, state], [state, routed], [routed, state], [state, ["logits"]]]


@pytest.mark.parametrize("architecture", CONFIGS)
def test_no_random_split_changes_a_bit(tmp_path, architecture):
    program = Model.of(open_source(str(write_checkpoint(tmp_path, architecture)))).program
    cpu, limits, rng = select_backend(), Limits(32, 32, sequences=2), np.random.default_rng(0)
    calls = [
        [Span(range(5), 0, 0)],
        [Span(range(20), 5, 18), Span([1, 2], 0, 0, 1)],
        [Span([3], 2, 1, 1), Span([4], 25)],
    ]

    def logits(sequences):
        return np.concatenate([rows.copy() for spans in calls for rows in sequences.run(spans).values()])

    with open_sequences(cpu, program, limits) as whole:
        wanted = logits(whole)
    assert len(wanted) == 20
    for share in (0.1, 0.5, 0.9):
        places = {op: cpu if rng.random() < share else replace(cpu, name="another") for op in program.ops}
        with closing(Sequences(SplitEngine([program], places.get, limits), program)) as parts:
            np.testing.assert_array_equal(logits(parts), wanted)
