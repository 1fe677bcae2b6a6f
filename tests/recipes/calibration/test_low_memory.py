from contextlib import closing

import numpy as np
import pytest

from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.native.engine import Limits, Span
from mxtile.native.sequences import Sequences
from mxtile.recipes.calibration import low_memory
from mxtile.recipes.calibration.stand_in import stand_in
from mxtile.recipes.parallel import Workers
from mxtile.runtime.sources import open_source
from tests.tiny_models import write_checkpoint

LIMITS = Limits(70, 3, sequences=3)


@pytest.mark.parametrize("resident", [0, 1 << 30])
def test_the_logits_are_an_engines_whether_caches_and_states_lie_in_memory_or_on_disk(tmp_path, monkeypatch, resident):
    monkeypatch.setattr(low_memory, "RESIDENT_BYTES", resident)
    monkeypatch.setattr(low_memory, "WINDOW_BYTES", resident)
    model, beside = open_source(str(write_checkpoint(tmp_path / "in", "qwen35moe"))), tmp_path / "out"
    with (
        Workers(1) as workers,
        stand_in(model, beside, workers, lambda *step: None) as program,
        low_memory.low_memory_sequences(program, LIMITS, beside) as found,
        closing(Sequences(CpuEngine(best_cpu_target(), [program], LIMITS), program)) as wanted,
    ):
        assert (type(found.engine) is CpuEngine) == bool(resident)
        for position, tokens in enumerate(np.random.default_rng(0).integers(290, size=(70, 3)).tolist()):
            spans = [Span([token], position, slot=slot) for slot, token in enumerate(tokens)]
            assert np.array_equal(found.run(spans)[program.logits], wanted.run(spans)[program.logits])
