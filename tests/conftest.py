from pathlib import Path

import pytest
from hypothesis import settings

from mxtile.native.backends import BACKENDS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    """Each back end in turn; one that this machine cannot run is reported as skipped."""
    if obstacle := request.param.obstacle():
        pytest.skip(f"{request.param.name}: {obstacle}")
    return request.param


@pytest.fixture
def shared():
    """The folder of reference vectors and texts that may lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no shared/ folder beside the checkout")
    return folder
