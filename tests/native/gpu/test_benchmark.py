"""The benchmark of `make test-gpu`, on tiny shapes in the emulator. No time is looked at."""

from types import SimpleNamespace

import cffi
import pytest

from mxtile.native.gpu.targets import GFX1201, SM_120A
from tests.native.gpu import benchmark
from tests.native.gpu.backends import backend_for
from tests.native.gpu.shapes import SHAPES, Shape

pytestmark = pytest.mark.oracle


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, value in {"BATCH": 24, "STEPS": 2, "DEPTH": 24, "REPEATS": 1}.items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setitem(SHAPES, "llama3-8b", Shape(1, 128, 192, 2, 1, 64))
    monkeypatch.setitem(SHAPES, "qwen3-4b", Shape(1, 128, 192, 2, 1, 64, head_norms=True))
    monkeypatch.setitem(SHAPES, "qwen3-30b-a3b", Shape(1, 128, 64, 2, 1, 64, head_norms=True, experts=4, top_k=4))


@pytest.mark.parametrize(
    "target", [pytest.param(SM_120A, marks=pytest.mark.full), GFX1201], ids=lambda target: target.name
)
def test_every_usual_case_is_measured_and_found_right(target, capsys):
    cases = benchmark.usual_cases(target)
    assert all(benchmark.measure(backend_for(target), case, 1e9) for case in cases), capsys.readouterr().out
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == cases and all("of the copy" in line for line in lines)


def test_a_wrong_result_is_called_so(monkeypatch, capsys):
    exact = benchmark.exact_logits
    monkeypatch.setattr(benchmark, "exact_logits", lambda *arguments: exact(*arguments)[:, ::-1])
    assert not benchmark.measure(backend_for(GFX1201), "llama3-8b:mxfp6", 1e9)
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    "target", [pytest.param(SM_120A, marks=pytest.mark.full), GFX1201], ids=lambda target: target.name
)
def test_a_copy_counts_what_it_reads_and_writes(monkeypatch, target):
    backend, sizes = backend_for(target), []
    library = SimpleNamespace(**{benchmark.COPY_ON_DEVICE[backend.name]: lambda to, source, size: sizes.append(size)})
    monkeypatch.setattr(backend, "library_name", lambda: "the vendor's")
    monkeypatch.setattr(cffi.FFI, "dlopen", lambda self, name: library)
    monkeypatch.setattr(benchmark, "seconds", lambda work: work() or 0.5)
    assert benchmark.copy_bandwidth(backend, size=4096, copies=3) == 2 * sum(sizes) / 0.5 == 49152
