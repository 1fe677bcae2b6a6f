"""Runs what a stranger's file dictates, such as a template or a pattern, in a child process with limits.

Nothing less stops one long step inside C or Rust, or a single huge allocation.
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
PATIENCE = 30
"""Times the CPU time, for a child that is stuck without using any."""

T = TypeVar("T")


class Failure(ValueError):
    """What the work raised, or the limit that it met."""


def cap_memory(megabytes: float) -> None:
    """Lets this process grow by so much and no more."""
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
    signal.setitimer(signal.ITIMER_REAL, PATIENCE * seconds)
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
    """Signals wait meanwhile: an exception in the new child would unwind its parent's stack."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with warnings.catch_warnings(action="ignore"):  # Of other threads, which the child has no need of.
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
