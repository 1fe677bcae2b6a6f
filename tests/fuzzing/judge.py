"""Runs a command line on a damaged file. It may succeed or explain itself, and nothing else."""

import io
import json
import re
import signal
import sys
import warnings
from contextlib import contextmanager, nullcontext, redirect_stderr, redirect_stdout

from mxtile.cli.main import execute

CPU_SECONDS = 60
STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|^error: forged", re.MULTILINE)


class Finding(BaseException):
    """No handler in the product may catch it."""


def _too_slow(*_):
    raise Finding(f"it took over {CPU_SECONDS} s of CPU time")


@contextmanager
def _timed():
    before = signal.signal(signal.SIGVTALRM, _too_slow)
    signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def _outcome(arguments):
    out, err, limit = io.StringIO(), io.StringIO(), nullcontext() if sys.platform == "win32" else _timed()
    with limit, redirect_stdout(out), redirect_stderr(err), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        return execute([*map(str, arguments), "--debug"]), out.getvalue(), err.getvalue()


def sound(*arguments):
    """The output of a command that has to succeed."""
    status, out, err = _outcome(arguments)
    assert status == 0, err
    return out


def succeeds(*arguments):
    status, out, err = _outcome(arguments)
    if status not in (0, 1, 3) or re.search("^error: (unexpected |out of memory)", err, re.MULTILINE):
        raise Finding(f"{arguments[0]} ended with status {status}:\n{err[-1500:]}")
    if status == 1 and not re.search(r"^error: \S", err, re.MULTILINE):
        raise Finding(f"{arguments[0]} failed without a message")
    if found := STEERING.search(out + err):
        raise Finding(f"{arguments[0]} printed {found[0]!r}")
    if status == 0 and "--json" in arguments:
        json.loads(out)
    return status == 0
