from contextlib import closing

import numpy as np
import pytest

from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.native.engine import Limits
from mxtile.recipes.calibration import batched_decode as module
from mxtile.recipes.calibration.stand_in import stand_in
from mxtile.recipes.parallel import Workers
from mxtile.runtime.sources import open_source
from tests.tiny_models import write_checkpoint


@pytest.mark.parametrize("resident", [0, 1 << 30])
def test_the_logits_are_an_engines_whether_caches_and_states_lie_in_memory_or_on_disk(tmp_path, monkeypatch, resident):
    monkeypatch.setattr(module, "RESIDENT_BYTES", resident)
    monkeypatch.setattr(module, "WINDOW_BYTES", resident)
    model, beside = open_source(str(write_checkpoint(tmp_path / "in", "qwen35moe"))), tmp_path / "out"
    with (
        Workers(1) as workers,
        stand_in(model, beside, workers, lambda *step: None) as program,
        module.batched_decode(program, 3, 20, 1, beside) as step,
        closing(CpuEngine(best_cpu_target(), program, Limits(20, 3), 3)) as engine,
    ):
        for position, tokens in enumerate(np.random.default_rng(0).integers(290, size=(20, 3)).tolist()):
            assert np.array_equal(step(tokens, position), engine.forward(tokens, position, 3))
