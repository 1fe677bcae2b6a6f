"""The worker that runs untrusted input: its limits, its restarts, and what it keeps away from."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mxtile.system import confinement
from mxtile.system.confinement import Failure, confined
from tests.faults.processes import PATIENCE_SECONDS, Process, lifeline


def test_one_worker_serves_every_call_and_survives_exceptions():
    worker = confined(os.getpid)
    with pytest.raises(Failure, match="invalid literal") as failure:
        confined(int, "x" * 999)
    assert len(str(failure.value)) <= confinement.LONGEST_MESSAGE
    assert confined(str.upper, "é" * 200_000) == "É" * 200_000
    assert confined(os.getpid) == worker != os.getpid()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((os.abort,), "crashed"),
        ((sum, range(10**15)), "did not finish within 0.01 seconds"),
        ((time.sleep, PATIENCE_SECONDS), "did not finish within 0.01 seconds"),
        ((exec, "held = b'x' * 10**8; __import__('time').sleep(100)"), "more than 50 MB"),
    ],
    ids=["crash", "CPU time", "wall clock", "memory"],
)
def test_a_new_worker_follows_one_that_hit_a_limit(monkeypatch, call, cause):
    first = confined(os.getpid)
    with monkeypatch.context() as patch, pytest.raises(Failure, match=cause):
        if "seconds" in cause:
            patch.setattr(confinement, "CONFINED_SECONDS", 0.01)
        patch.setattr(confinement, "CONFINED_MEGABYTES", 50)
        confined(*call)
    assert confined(os.getpid) != first and not psutil.pid_exists(first)


def test_a_calls_limits_end_with_it():
    assert confined(abs, -1, allowance=0.05) == 1
    assert confined(eval, "len(bytes(10**8))") == 10**8


@pytest.mark.posix
def test_a_worker_that_was_killed_while_idle_fails_no_call():
    os.kill(worker := confined(os.getpid), signal.SIGKILL)
    os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
    assert confined(abs, -1) == 1


@pytest.mark.posix
def test_an_interrupt_ends_the_call_and_its_reply_goes_to_nobody():
    worker = confined(os.getpid)
    with pytest.raises(KeyboardInterrupt):
        confined(exec, "import os, signal; os.kill(os.getppid(), signal.SIGINT); signal.pause()")
    assert not psutil.pid_exists(worker) and confined(abs, -1) == 1


def test_each_thread_gets_its_own_replies():
    texts = [letter * 100_000 for letter in "abcdefghijklmnop"]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: confined(str.upper, text), texts)) == [text.upper() for text in texts]


def test_what_the_worker_prints_is_no_reply():
    assert confined(os.write, 1, b"noise\nand more") == 14


UNGUARDED = """
import os, sys
from mxtile.system.confinement import confined
sys.path.insert(0, "")
print("started", flush=True)
worker = confined(os.getpid)
if child := os.fork():
    print(os.waitpid(child, 0)[1], confined(os.getpid) == worker)
else:
    sys.exit(confined(os.getpid) == worker)
"""


@pytest.mark.posix
def test_a_script_runs_once_imports_nothing_from_the_current_folder_and_may_fork(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    (current := tmp_path / "current").mkdir()
    (current / "pickle.py").write_text("raise SystemExit(1)")
    done = subprocess.run([sys.executable, "-Werror", script], cwd=current, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "started\n0 True\n"), done.stderr


BUSY = """
import sys
from mxtile.system.confinement import confined
confined(exec, f"(alive := open({sys.argv[1]!r}, 'wb', 0)).write(b'.'); sum(range(10**15))", allowance=20)
"""


@pytest.mark.posix
def test_a_busy_worker_ends_with_its_parent(tmp_path):
    with lifeline(tmp_path / "lifeline") as read, Process(tmp_path / "lifeline", script=BUSY) as process:
        assert read() == b"."
        process.end_with(signal.SIGKILL)
        assert read() == b""
