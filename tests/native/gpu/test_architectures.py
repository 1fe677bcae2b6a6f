"""Every architecture's tiny model, from a checkpoint to its logits, against the exact result for the same file."""

from contextlib import closing

import numpy as np
import pytest

from mxtile.native.backends import select_backend
from mxtile.native.program import Limits
from mxtile.runtime.model import Model
from tests.native.gpu.backends import backend_fixture
from tests.native.programs import relative_error
from tests.runtime.variants import CPU_ONLY, TOKENS, VARIANTS, write_variant

backend = backend_fixture(quick=())

PROMPT = 16
TOLERANCE = 0.03


def logits(backend, program):
    with closing(backend.open(program, Limits(len(TOKENS), PROMPT))) as engine:
        rows = [engine.forward(TOKENS[:PROMPT], 0, PROMPT).copy()]
        rows += [engine.forward(TOKENS[at : at + 1], at).copy() for at in range(PROMPT, len(TOKENS))]
    return np.concatenate(rows)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name not in CPU_ONLY])
def test_logits(backend, mxtile, tmp_path, variant):
    path = tmp_path / "tiny.gguf"
    assert mxtile("quantize", write_variant(tmp_path / variant, variant), "-o", path).status == 0
    program = Model.load(path).program
    found, wanted = logits(backend, program), logits(select_backend("scalar"), program)
    assert relative_error(found, wanted) < TOLERANCE
