import json
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from mxtile.cli.main import execute
from mxtile.native.backends import BACKENDS
from tests.tiny_models import write_checkpoint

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


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def mxtile(capsys):
    """Runs a command line in this process: `mxtile("run", path, "--json").json()`."""

    def run(*arguments):
        capsys.readouterr()
        return Outcome(execute([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory):
    """A tiny Llama in MXFP6 with a trained context of 256. Its 299 tokens are padded to 400 rows."""
    folder = write_checkpoint(tmp_path_factory.mktemp("tiny") / "llama", vocab_size=400)
    assert execute(["quantize", str(folder), "-o", str(folder.parent / "tiny.gguf")]) == 0
    return folder.parent / "tiny.gguf"
