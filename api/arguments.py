"""Checks of the API's arguments, and its one kind of error."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mxtile.system.errors import MxtileError, describe_os_error
from mxtile.system.threads import MOST_THREADS, default_threads

AnyPath = str | os.PathLike[str]


def require_range(least: int, most: int = sys.maxsize, **numbers: float | None) -> None:
    for name, number in numbers.items():
        if number is not None and not least <= number <= most:
            bound = f"at most {most}" if number > most else f"at least {least}"
            raise MxtileError(f"{name} should be {bound}, not {number}")


def thread_count(threads: int | None) -> int:
    require_range(1, MOST_THREADS, threads=threads)
    return threads or default_threads()


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MxtileError(describe_os_error(error)) from error
