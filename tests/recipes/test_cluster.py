"""`quantize --cluster`, on a scheduler and workers that are processes of their own."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import tracemalloc
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from mxtile.formats import rows
from mxtile.recipes import cluster as clustering
from mxtile.recipes.calibration.stages import Runner
from mxtile.recipes.cluster import Cluster
from mxtile.recipes.quantize import quantize
from mxtile.runtime.sources import open_source
from mxtile.system.errors import MxtileError
from tests.faults.processes import Process
from tests.importance_files import importance_for, write_importance
from tests.tiny_models import load_weights, save_weights, write_checkpoint

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
CALIBRATED = {"bpw": 6.5, "calibration": "self", "calibration_tokens": 128}
OTHER_NUMPY = "import numpy, mxtile.recipes.fingerprint as f; f.toolchain()['numpy'] = '1.0'"
NO_MXTILE = "import sys; sys.modules['mxtile'] = None"
DIES_AT_THE_THIRD_CALL = """
import itertools, os, mxtile.recipes.rounding.matrices as matrices
count, original = itertools.count(1), matrices.{0}
matrices.{0} = lambda *arguments: os.kill(os.getpid(), 9) if next(count) == 3 else original(*arguments)
"""
TASKS_ON_TWO_THREADS = """
import concurrent.futures, threadpoolctl
from mxtile.recipes.cluster import _call, _Opaque, toolchain
for thread in [concurrent.futures.ThreadPoolExecutor(1) for _ in range(2)]:
    found = thread.submit(_call, _Opaque((toolchain(), "")), _Opaque(threadpoolctl.threadpool_info)).result().open()
    print(max(library["num_threads"] for library in found))
"""
NEVER_FINISHES = """
import pathlib, time, mxtile.recipes.rounding.matrices as matrices
matrices.Rows.encode = lambda *arguments: (pathlib.Path("stuck").touch(), time.sleep(1000))
"""


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Processes(ExitStack):
    """They run in a folder from which the checkpoint's relative path leads nowhere."""

    def __init__(self, folder):
        super().__init__()
        import distributed

        self.folder, note = folder, folder / "scheduler.json"
        self.scheduler = self.start("dask_scheduler", "--port", "0", "--scheduler-file", note)
        wait_until(lambda: note.exists() and note.read_text().rstrip().endswith("}"))
        self.address = json.loads(note.read_text())["address"]
        self.client = self.enter_context(distributed.Client(self.address, set_as_default=False))

    def start(self, program, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.{program}", *LOOPBACK, *arguments]
        process = self.enter_context(subprocess.Popen(command, cwd=self.folder, stderr=subprocess.DEVNULL))
        self.callback(process.kill)
        return process

    def worker(self, preload="import sys"):
        before = set(self.client.nthreads())
        flags = "--no-nanny", "--nthreads", "2", "--local-directory", self.folder, "--preload", preload
        process = self.start("dask_worker", self.address, *flags)
        wait_until(lambda: set(self.client.nthreads()) - before)
        return process

    @contextmanager
    def visited_by(self, preload):
        before, worker = set(self.client.nthreads()), self.worker(preload)
        try:
            yield
        finally:
            worker.kill()
            wait_until(lambda: set(self.client.nthreads()) == before)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        processes.worker()
        yield processes


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch, one_tokenizer):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rows, "SLICE_WEIGHTS", 2048)  # More slices than one task takes.
    return write_checkpoint(Path("in"), "granitemoe", num_hidden_layers=1, max_position_embeddings=64)


def assert_as_on_threads(result, **options):
    alone = quantize("in", Path("alone.gguf"), **options)
    assert result.output.read_bytes() == alone.output.read_bytes()
    assert [(k, v, alone.changes[k]) for k, v in result.changes.items() if v != alone.changes[k]] == []
    assert result.fallbacks == alone.fallbacks


def test_without_the_extra_it_says_what_to_install(mxtile, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    outcome = mxtile("quantize", "in", "--calibration", "none", "--cluster", "tcp://127.0.0.1:1")
    assert outcome.status == 1 and "mxtile[cluster]" in outcome.err and list(Path().iterdir()) == [Path("in")]


@pytest.mark.oracle
@pytest.mark.parametrize("form", ["tcp://127.0.0.1:{}", "bogus://127.0.0.1:{}", "127.0.0.1:port", ""])
def test_an_address_that_leads_nowhere(mxtile, monkeypatch, form):
    monkeypatch.setattr(clustering, "CONNECT_SECONDS", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        outcome = mxtile(
            "quantize", "in", "--calibration", "none", "--cluster", address := form.format(deaf.getsockname()[1])
        )
    assert outcome.status == 1 and outcome.err.startswith(f"error: cannot reach a Dask scheduler at {address!r}")
    assert outcome.err.count("\n") == 1 and list(Path().iterdir()) == [Path("in")]


@pytest.mark.oracle
def test_the_file_is_that_of_threads(cluster):
    imatrix = write_importance(Path("imatrix"), importance_for(open_source("in")))
    options = {"recipe": "nvfp4", "overrides": ["*attn_v*=bf16"], "imatrix": imatrix, "layout": "ggml"}
    assert_as_on_threads(quantize("in", Path("m.gguf"), cluster=cluster.address, **options), **options)


@pytest.mark.oracle
@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.full), CALIBRATED], ids=["plain", "calibrated"])
def test_a_worker_that_is_killed_in_a_task_changes_no_byte(cluster, options):
    """In a calibration it is a task with feedback, and the metrics that the worker held are lost too."""
    doomed = cluster.worker(DIES_AT_THE_THIRD_CALL.format("ScaleSearch.round_patch" if options else "Rows.encode"))
    result = quantize("in", Path("m.gguf"), cluster=cluster.address, **options)
    assert doomed.wait(30) == -9
    assert_as_on_threads(result, **options)


@pytest.mark.oracle
def test_sweeps_and_tuning_run_on_the_workers_alone(cluster, monkeypatch):
    write_checkpoint(Path("in"), hidden_size=256, intermediate_size=256, max_position_embeddings=64)
    options = {"recipe": "iq2_s", "calibration_tokens": 1024}
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", lambda *arguments: pytest.fail("the client ran the model"))
        result = quantize("in", Path("m.gguf"), cluster=cluster.address, **options)
    assert result.tuned
    assert_as_on_threads(result, **options)


def test_blas_has_one_thread_whichever_of_a_workers_threads_takes_a_task():
    """threadpoolctl ignores a limit from any thread but the first to set one."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    assert (
        subprocess.check_output([sys.executable, "-P", "-c", TASKS_ON_TWO_THREADS], env=environment).split()
        == [b"1"] * 2
    )


@pytest.mark.oracle
def test_arrays_arrive_as_they_were_and_are_not_copied_to_be_sent(cluster):
    small, large = np.arange(24, dtype=np.float32).reshape(4, 6), np.ones(32 << 20, np.uint8)
    arrays = [np.arange(3, dtype=np.uint8), small, small.T, small[:, ::2], small[:0]]
    with Cluster(cluster.address, 1) as workers:
        for sent, back in zip(arrays, workers.dispatch(list, workers.dispatch(tuple, arrays)).result(), strict=True):
            np.testing.assert_array_equal(back, sent, strict=True)
            assert back.flags.aligned
        tracemalloc.start()
        try:
            assert workers.dispatch(np.count_nonzero, large).result() == large.size
            assert tracemalloc.get_traced_memory()[1] < large.size / 2
        finally:
            tracemalloc.stop()


@pytest.mark.oracle
def test_ctrl_c_does_not_wait_for_a_task_and_leaves_none_behind(cluster):
    line = ("quantize", "in", "--calibration", "none", "--cluster", cluster.address)
    with cluster.visited_by(NEVER_FINISHES), Process(*line) as process:
        wait_until((cluster.folder / "stuck").exists)
        status, _, err = process.end_with(signal.SIGINT)
        wait_until(lambda: not any(cluster.client.processing().values()))
    assert (status, err.splitlines()[-1]) == (130, "interrupted") and "Traceback" not in err
    assert list(Path().iterdir()) == [Path("in")]


@pytest.mark.oracle
def test_a_workers_complaint_names_the_tensor(cluster, mxtile, source):
    weights = load_weights(source)
    weights["model.layers.0.self_attn.o_proj.weight"][3, 3] = np.inf
    save_weights(source, weights)
    outcome = mxtile("quantize", "in", "--calibration", "none", "--set", "*=q8_0", "--cluster", cluster.address)
    assert outcome.status == 1 and "o_proj.weight (blk.0.attn_output.weight) holds NaN or infinity" in outcome.err


@pytest.mark.oracle
@pytest.mark.parametrize(("preload", "cause"), [(OTHER_NUMPY, "numpy is 1.0 there and 2."), (NO_MXTILE, "lacks")])
def test_an_unfit_worker_is_named_before_any_work(cluster, mxtile, preload, cause):
    with cluster.visited_by(preload):
        outcome = mxtile("quantize", "in", "--calibration", "none", "--cluster", cluster.address)
    assert outcome.status == 1 and "worker tcp://127.0.0.1:" in outcome.err and cause in outcome.err
    assert list(Path().iterdir()) == [Path("in")]


@pytest.mark.oracle
def test_a_worker_of_other_versions_that_joins_later_computes_nothing(cluster):
    with (
        Cluster(cluster.address, 1) as workers,
        cluster.visited_by(OTHER_NUMPY),
        pytest.raises(MxtileError, match=r"numpy is 1\.0 there"),
    ):
        for task in [workers.dispatch(time.sleep, 0.05) for _ in range(16)]:
            task.result()


@pytest.mark.oracle
def test_a_cluster_without_workers_and_one_that_goes_away(mxtile, tmp_path_factory, monkeypatch):
    for name in ("CONNECT_SECONDS", "POLL_SECONDS", "NO_WORKER_SECONDS"):
        monkeypatch.setattr(clustering, name, 1.0)
    with Processes(tmp_path_factory.mktemp("deserted")) as deserted:
        outcome = mxtile("quantize", "in", "--calibration", "none", "--cluster", deserted.address)
        assert outcome.status == 1 and "Waiting" in outcome.err and "has no workers. Start some" in outcome.err
        deserted.client.close()
        monkeypatch.setattr(clustering, "NO_WORKER_SECONDS", 100)
        with Cluster(deserted.address, 1) as workers, pytest.raises(MxtileError, match="lost the cluster"):
            task = workers.dispatch(abs, 1)
            deserted.scheduler.kill()
            task.result()
    assert list(Path().iterdir()) == [Path("in")]
