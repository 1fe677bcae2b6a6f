"""Runs untrusted input, such as a chat template or a regex, in a child process with time and memory limits.

Only a separate process can be stopped during one long call into C or Rust, or a single huge allocation.
"""

import gc
import os
import pickle
import resource
import signal
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar

from mxtile.formats import limits

LONGEST_MESSAGE = 300
WALL_CLOCK_FACTOR = 30
"""The wall-clock limit as a multiple of the CPU time limit, for a child that hangs without using the CPU."""

T = TypeVar("T")


class Failure(ValueError):
    """The confined function raised an exception or hit a limit."""


def cap_memory(megabytes: float) -> None:
    """Limits this process's address space to its current size plus `megabytes`."""
    with suppress(OSError, ValueError):  # Only Linux tells the size. A lower limit that is in force stays.
        most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + int(megabytes * 1e6)
        if not 0 <= resource.getrlimit(resource.RLIMIT_AS)[0] <= most:
            resource.setrlimit(resource.RLIMIT_AS, (most, most))


def _restrict(seconds: float, megabytes: float) -> None:
    gc.freeze()  # The parent's garbage may wait for threads, or unmap memory, that are not here.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPROF, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, WALL_CLOCK_FACTOR * seconds)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust prints its panics.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    cap_memory(megabytes)


def _answer(work: Callable[[], object], pipe: int, seconds: float, megabytes: float) -> NoReturn:
    status = 1
    try:
        _restrict(seconds, megabytes)
        try:
            answer = pickle.dumps((work(), None))
        except MemoryError:
            raise
        except BaseException as error:  # A panic in Rust is no Exception.
            answer = pickle.dumps((None, (str(error) or type(error).__name__)[:LONGEST_MESSAGE]))
        with os.fdopen(pipe, "wb") as file:
            file.write(answer)
        status = 0
    finally:
        os._exit(status)


def _start(work: Callable[[], object], pipe: tuple[int, int], seconds: float, megabytes: float) -> int:
    """Forks the child with signals blocked: an exception in the new child would unwind its parent's stack."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of other threads; the child needs none.
            child = os.fork()
        if not child:
            os.close(pipe[0])
            _answer(work, pipe[1], seconds, megabytes)
        return child
    finally:
        os.close(pipe[1])
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def confined(work: Callable[[], T], allowance: float = 1.0) -> T:
    """The result of `work`, whose side effects are lost. `allowance` multiplies the limits on time and memory."""
    seconds, megabytes = allowance * limits.CONFINED_SECONDS.most, allowance * limits.CONFINED_MEGABYTES.most
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as pipe:
        child = _start(work, (reading, writing), seconds, megabytes)
        try:
            answer = pipe.read()
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        finally:
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if -status in (signal.SIGPROF, signal.SIGALRM):
        raise Failure(f"it did not finish within {seconds:.3g} seconds")
    if status:
        raise Failure(f"it crashed, or needed more than {megabytes:.0f} MB of memory")
    result: T
    result, problem = pickle.loads(answer)
    if problem is not None:
        raise Failure(problem)
    return result
