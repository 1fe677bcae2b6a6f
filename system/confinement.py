"""Runs untrusted input, such as a chat template or a regex, in a worker process with time and memory limits.

Only a separate process can be stopped during one long call into C or Rust, or a single huge allocation. The worker
serves one call at a time. It is started by the first call, and again after a call that killed it.
"""

import atexit
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, TypeVar

from mxtile.system.child_processes import child_process
from mxtile.system.watchdog import Watchdog, own_resident_bytes

CONFINED_SECONDS, CONFINED_MEGABYTES = 10.0, 1000
WALL_CLOCK_FACTOR = 30
"""The wall-clock limit as a multiple of the CPU time limit, for a call that hangs without using the CPU."""
LONGEST_MESSAGE = 300
OWN_LINE = b"from mxtile's worker\n"
"""The worker writes this as a call begins, and again before its result. All else was printed by other code in it."""

T = TypeVar("T")


class Failure(ValueError):
    """The confined function raised an exception or hit a limit."""


if sys.platform == "linux":
    import resource

    @contextmanager
    def limited(seconds: float, megabytes: float) -> Iterator[None]:
        """Kills this process after `seconds` of CPU time in the block, unless 0. It may allocate `megabytes` more."""
        before = resource.getrlimit(resource.RLIMIT_AS)
        with suppress(OSError, ValueError):  # A lower limit that is in force stays.
            pages = int(Path("/proc/self/statm").read_bytes().split()[0])
            most = pages * resource.getpagesize() + int(megabytes * 1e6)
            if not 0 <= before[0] <= most:
                resource.setrlimit(resource.RLIMIT_AS, (most, before[1]))
        signal.setitimer(signal.ITIMER_PROF, seconds)
        signal.setitimer(signal.ITIMER_REAL, WALL_CLOCK_FACTOR * seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_REAL, 0)
            resource.setrlimit(resource.RLIMIT_AS, before)

    TIME_SIGNALS: tuple[int, ...] = (signal.SIGPROF, signal.SIGALRM)
else:

    @contextmanager
    def limited(seconds: float, megabytes: float) -> Iterator[None]:
        """macOS enforces no limit on memory and Windows has no timers of this kind, so the caller has a `Watchdog`."""
        yield

    TIME_SIGNALS: tuple[int, ...] = ()


def serve() -> None:
    """The worker's main loop. It ends with an exception once its input is closed, or memory runs out."""
    if sys.platform == "linux":
        for number in TIME_SIGNALS:  # A parent that ignores or blocks them passes that on.
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    elif sys.platform == "win32":
        import msvcrt

        msvcrt.SetErrorMode(msvcrt.SEM_NOGPFAULTERRORBOX)  # A crash must not wait for someone to close a dialog.
    replies = os.fdopen(sys.stdout.fileno(), "wb")  # Python's own may be unbuffered, and then write only a part.
    while True:
        function, arguments, limits = pickle.load(sys.stdin.buffer)
        replies.write(OWN_LINE + pickle.dumps(0 if TIME_SIGNALS else own_resident_bytes()))
        replies.flush()
        try:
            with limited(*limits):
                reply = pickle.dumps((function(*arguments), None))
        except MemoryError:
            raise
        except BaseException as error:  # A panic in Rust is no Exception.
            reply = pickle.dumps((None, (str(error) or type(error).__name__)[:LONGEST_MESSAGE]))
        replies.write(OWN_LINE + reply)
        replies.flush()


def _import_path() -> list[str]:
    """This process's import path without the current folder, unless that is where mxtile itself is installed."""
    folders = [entry for entry in sys.path if isinstance(entry, str)]
    if Path(__file__).parents[2].samefile(os.curdir):
        return folders
    return [entry for entry in folders if not (Path(entry).is_dir() and Path(entry).samefile(os.curdir))]


class _Worker:
    def __init__(self) -> None:
        self.lock, self._running = threading.Lock(), ExitStack()
        self._process: Popen[bytes] | None = None

    def start(self, *modules: str) -> Any:
        """Returns the process. multiprocessing would import the user's `__main__` in it, and so run a script twice."""
        if self._process is None or self._process.poll() is not None:
            self.stop()
            script = f"import sys; sys.path[:] = sys.argv[1:]; import {', '.join((*modules, __name__))}; "
            command = [sys.executable, "-P", "-c", f"{script}{__name__}.serve()", *_import_path()]
            self._process = self._running.enter_context(child_process(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL))
        return self._process

    def stop(self) -> None:
        with suppress(OSError):  # Part of a request may still be unsent.
            self._running.close()


_workers: dict[int, _Worker] = {}
"""By the id of the process that each serves, so that a program that forks never shares a worker with its child."""


def _own_worker() -> _Worker:
    return _workers.setdefault(os.getpid(), _Worker())


atexit.register(lambda: _own_worker().stop())


def start_worker(*modules: str) -> None:
    """Starts the worker ahead of the first call, and lets it import `modules` while this process goes on."""
    with (worker := _own_worker()).lock:
        worker.start(*modules)


def confined(function: Callable[..., T], *arguments: object, allowance: float = 1.0) -> T:
    """Calls `function` in the worker. It, its arguments and its result are pickled. `allowance` scales the limits."""
    seconds, megabytes = limits = allowance * CONFINED_SECONDS, allowance * CONFINED_MEGABYTES
    request = pickle.dumps((function, arguments, limits))
    result: T
    with (worker := _own_worker()).lock:
        process = worker.start()
        watchdog = Watchdog(process.pid, seconds, WALL_CLOCK_FACTOR * seconds, megabytes)
        try:
            process.stdin.write(request)
            process.stdin.flush()
            next(own_lines := (line for line in process.stdout if line.endswith(OWN_LINE)))
            held = pickle.load(process.stdout)  # Starting and importing do not count.
            with nullcontext() if TIME_SIGNALS else watchdog.watching(held):
                next(own_lines)
                result, problem = pickle.load(process.stdout)
        except BaseException as error:
            worker.stop()  # After Ctrl-C too, or the next call would get this one's reply.
            if not isinstance(error, OSError | StopIteration | EOFError | pickle.UnpicklingError):
                raise
            problem = f"it crashed, or needed more than {megabytes:.0f} MB of memory"
            if -process.returncode in TIME_SIGNALS or watchdog.exceeded == "time":
                problem = f"it did not finish within {seconds:.3g} seconds"
    if problem is not None:
        raise Failure(problem)
    return result
