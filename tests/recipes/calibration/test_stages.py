import pytest

from mxtile.recipes.calibration.stages import reading_gated
from mxtile.runtime.architectures import build_program
from mxtile.runtime.sources import open_source
from tests.tiny_models import CONFIGS, write_checkpoint


@pytest.mark.parametrize("architecture", CONFIGS)
def test_the_matrices_that_read_a_gated_activation_are_the_down_projections(tmp_path, architecture):
    model = open_source(str(write_checkpoint(tmp_path, architecture)))
    down = {name for name in model.tensors if name.endswith((".ffn_down.weight", "ffn_down_shexp.weight"))}
    assert reading_gated(build_program(model).ops) == down - model.draft_tensors
