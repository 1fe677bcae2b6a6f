import pytest

from mxtile.cli import options
from mxtile.cli.engine_options import BACKEND_NAMES
from mxtile.native.backends import BACKENDS, select_backend, single_target_backends
from mxtile.native.cpu import targets
from mxtile.runtime.speculation.pacing import LONGEST_DRAFT
from mxtile.system.errors import MxtileError


@pytest.mark.parametrize(
    ("name", "lacking"), [("avx2", "AVX2"), ("neon", "DOTPROD"), ("avx512-vnni", "AVX512 and AVX512VNNI")]
)
def test_a_back_end_that_cannot_run_is_an_error_and_auto_passes_it_over(monkeypatch, name, lacking):
    monkeypatch.setattr(targets, "host_features", frozenset)
    with pytest.raises(MxtileError, match=f"lacks {lacking}\\."):
        select_backend(name)
    assert select_backend("auto", activation_dtype="fp8").name == "scalar"


def test_the_command_line_knows_every_name_and_default():
    assert {backend.name for backend in (*BACKENDS, *single_target_backends())} <= set(BACKEND_NAMES)
    assert options.LONGEST_DRAFT == LONGEST_DRAFT


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(MxtileError, match=r"no abacus back end.*scalar"):
        select_backend("abacus")
