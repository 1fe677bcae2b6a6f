"""`mxtile` in a process of its own, and the circumstances that it is tested in."""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

PATIENCE_SECONDS = 120
"""After this long a test has hung."""
slow = pytest.mark.oracle
"""Left out of `make test`, and run by CI."""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


class Process:
    def __init__(self, *arguments, pause=None, script=None, prefix=(), env=None, ignored=(), **options):
        """`pause` is as in pausing.py, `script` stands in for the program, and `prefix` is a command that runs it."""

        def set_signals():  # A shell's background jobs ignore SIGINT, and their children inherit that.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)

        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(PATIENCE_SECONDS)
        program = ["-c", script] if script else ["-m", "mxtile.cli"]
        if pause:
            program = ["-P", Path(__file__).with_name("pausing.py"), pause, theirs.fileno()]
        with theirs:
            self.popen = subprocess.Popen(
                [str(word) for word in (*prefix, sys.executable, *program, *arguments)],
                env={key: str(value) for key, value in (os.environ | (env or {})).items() if value is not None},
                pass_fds=[theirs.fileno()] if pause else [],
                preexec_fn=set_signals,
                text=True,
                errors="replace",
                **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
            )
        if pause:
            assert self._channel.recv(1), self.outcome()

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        with self.popen, self._channel:
            self.popen.kill()

    def outcome(self):
        """The status, standard output and standard error."""
        out, err = self.popen.communicate(timeout=PATIENCE_SECONDS)
        return self.popen.returncode, out, err

    def go_on(self):
        self._channel.send(b".")

    def resume(self):
        self.go_on()
        return self.outcome()

    def end_with(self, number):
        self.popen.send_signal(number)
        return self.outcome()


def run(*arguments, **options):
    with Process(*arguments, **options) as process:
        return process.outcome()


@contextmanager
def lifeline(path):
    """A named pipe. A program that opens it for writing has started once it can be read, and is gone when it ends."""
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def read():
        assert select.select([descriptor], [], [], PATIENCE_SECONDS)[0]
        return os.read(descriptor, 100)

    try:
        yield read
    finally:
        os.close(descriptor)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def bound_by_permissions():
    """A prefix under which root, too, cannot write what is read-only."""
    if os.geteuid():
        return []
    prefix = ["setpriv", "--inh-caps=-all", "--bounding-set=-dac_override"]
    if not shutil.which(prefix[0]) or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("root cannot give up its right to write anything here")
    return prefix


class SmallDisk:
    def __init__(self, holder, place):
        self.place = place
        """Its path for commands that run under `prefix`."""
        self.prefix = ["nsenter", f"--target={holder}", "--user", "--mount", "--preserve-credentials"]
        self.folder = Path(f"/proc/{holder}/root{place}")
        """Its path for the test."""

    def fill(self, leaving=0):
        with (self.folder / "ballast").open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(self.folder).free - leaving)

    def empty(self):
        (self.folder / "ballast").unlink()


@contextmanager
def small_disk(place, size="16m"):
    """A real file system at `place`, in a mount namespace of its own."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs unshare and nsenter")
    place.mkdir()
    script = f'mount -t tmpfs -o size={size} none "$0" && echo && read line'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, place]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.read(1):
            pytest.skip("this system allows no private mounts")
        yield SmallDisk(holder.pid, place)
