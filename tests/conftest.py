import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import settings

from mxtile.cli.main import execute
from mxtile.native.backends import CpuBackend, single_target_backends
from mxtile.native.cpu import binding
from mxtile.runtime.benchmark import kernels, machine, turns
from mxtile.runtime.speculation.estimates import PassTimes
from mxtile.runtime.speculation.pacing import Speculation
from tests.native.cpu.emulated import emulated_backends
from tests.tiny_models import write_checkpoint

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

binding.MOST_PARTS = 0  # The tests need all of the engine, so compiling parts of it would only add time.

# A shell's background jobs ignore SIGINT, and their children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


# These modules cannot even be imported there. tests/windows/test_process.py covers the same ground in Windows' way.
POSIX_ONLY = ["faults/test_*.py", "cli/test_completion.py"]
collect_ignore_glob = POSIX_ONLY if sys.platform == "win32" else ["windows/test_process.py"]


if sys.platform == "win32":

    def link_or_skip(path, target, make=Path.symlink_to):
        """Windows makes symbolic links only with a privilege, and Wine only pretends to."""
        with suppress(OSError):
            make(path, target)
        if not path.is_symlink() and not path.name.endswith("current"):  # pytest's own, which it can do without.
            pytest.skip("cannot make a symbolic link")

    Path.symlink_to = link_or_skip


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("needs Linux or macOS")
    if (marker := item.get_closest_marker("not_in_wine")) and sys.platform == "win32" and "WINEPREFIX" in os.environ:
        pytest.skip(f"Wine {marker.args[0]}")


def pytest_addoption(parser):
    parser.addoption(
        "--emulate", action="store_true", help="test the CPU targets that this machine lacks, in emulation"
    )


def pytest_generate_tests(metafunc):
    if "any_backend" in metafunc.fixturenames:
        backends = emulated_backends() if metafunc.config.option.emulate else single_target_backends()
        metafunc.parametrize("any_backend", backends, ids=lambda backend: backend.name)


@pytest.fixture
def backend(any_backend, request):
    """Each back end in turn; one that this machine cannot run is skipped, but a missing emulator is a failure."""
    if obstacle := any_backend.obstacle():
        (pytest.fail if request.config.option.emulate else pytest.skip)(f"{any_backend.name}: {obstacle}")
    return any_backend


@pytest.fixture
def cpu(backend):
    if not isinstance(backend, CpuBackend):
        pytest.skip(f"{backend.name} is no CPU back end")
    return backend


@pytest.fixture
def shared():
    """The folder of reference vectors and texts that may lie beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no shared/ folder beside the checkout")
    return folder


def shorten_benchmarks(monkeypatch):
    """No test looks at a speed, so none waits for a good measurement."""
    for module in (machine, kernels):
        monkeypatch.setattr(module, "uncached_bytes", lambda: 1 << 20)
    for module in (machine, turns):
        monkeypatch.setattr(module, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(machine, "MEASURING_SECONDS", 0)
    monkeypatch.setattr(machine, "ROUNDS", 1 << 10)
    monkeypatch.setattr(kernels, "LEAST_PRODUCTS", 1)


@pytest.fixture(autouse=True)
def brief_benchmarks(monkeypatch):
    shorten_benchmarks(monkeypatch)


@pytest.fixture
def free_guesses(monkeypatch):
    """Speculation drafts as much as it may, whatever the clock says."""
    monkeypatch.setattr(PassTimes, "add", lambda self, *timed: vars(self).update(alone=1.0, each=0.0))
    monkeypatch.setattr(Speculation, "_token_seconds", lambda self: 1000.0)


@pytest.fixture
def kilobytes(monkeypatch):
    """Sizes of a cache of experts count in kB, since a tiny model's take about 1 MB in all."""
    monkeypatch.setattr("mxtile.runtime.streaming.opening.MEGABYTE", 1000)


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
    assert execute(["quantize", str(folder), "--calibration", "none", "-o", str(folder.parent / "tiny.gguf")]) == 0
    return folder.parent / "tiny.gguf"


@pytest.fixture(scope="session")
def tiny_mixture(tmp_path_factory):
    """Three layers of 12 experts in MXFP6, of which a token takes 4. Each has a slot of 36,864 bytes when streamed."""
    sizes = {"num_hidden_layers": 3, "num_local_experts": 12, "num_experts_per_tok": 4}
    folder = write_checkpoint(tmp_path_factory.mktemp("tiny") / "mixture", "granitemoe", **sizes)
    assert execute(["quantize", str(folder), "--calibration", "none", "-o", str(folder.parent / "mixture.gguf")]) == 0
    return folder.parent / "mixture.gguf"
