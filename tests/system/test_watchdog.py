"""The limits of the confined worker on Windows and macOS. They work on any system."""

import subprocess
import sys

import pytest

from mxtile.system.watchdog import Watchdog

GROWING = "held = []\nwhile len(held) < 300: held.append(b'x' * 10**6); __import__('time').sleep(0.005)"


@pytest.mark.parametrize(
    ("script", "limits", "exceeded"),
    [
        ("sum(range(10**15))", (0.1, 100, 1000), "time"),
        ("__import__('time').sleep(100)", (100, 0.1, 1000), "time"),
        ("held = b'x' * 10**8; __import__('time').sleep(100)", (100, 100, 50), "memory"),
        (GROWING, (100, 100, 50), "memory"),
        (f"import subprocess, sys; subprocess.run([sys.executable, '-c', {GROWING!r}])", (100, 100, 50), "memory"),
        ("__import__('time').sleep(0.2)", (100, 100, 1000), None),
    ],
    ids=["CPU time", "wall clock", "memory at once", "memory", "a child's memory", "within the limits"],
)
def test_a_process_is_killed_for_the_limit_that_it_exceeds(script, limits, exceeded):
    with subprocess.Popen([sys.executable, "-c", script]) as process:
        watchdog = Watchdog(process.pid, *limits)
        with watchdog.watching(0):
            status = process.wait(120)
    assert (watchdog.exceeded, status != 0) == (exceeded, exceeded is not None)
