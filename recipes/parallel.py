"""Work spread over threads, with results in order and memory bounded. `cluster.py` spreads it over machines."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Protocol, Self, TypeVar

AHEAD_PER_THREAD = 4

Item = TypeVar("Item")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)

_own = threading.local()


def stop_flag() -> bytearray | None:
    """The calling `Workers` thread's cancellation byte, set once its work is abandoned. None on other threads."""
    return getattr(_own, "flag", None)


def raise_if_cancelled() -> None:
    """Raises if the work was cancelled. Long tasks call it every few tenths of a second, so Ctrl-C is prompt."""
    if (flag := stop_flag()) and flag[0]:
        raise CancelledError


class Task(Protocol[Result_co]):
    def result(self) -> Result_co: ...


@dataclass(frozen=True)
class Here:
    """A lazy argument of `Workers.spread` that only this process can compute, for example by reading a file."""

    make: Callable[[], object]


def _ready(argument: object) -> object:
    if isinstance(argument, Here):
        return argument.make()
    return argument.result() if isinstance(argument, Future) else argument


class Workers:
    grain = 1
    """How many slices of rows go into one task of `spread`."""

    def __init__(self, threads: int) -> None:
        self.threads, self._flag = threads, bytearray(1)
        self._executor = ThreadPoolExecutor(threads, initializer=setattr, initargs=(_own, "flag", self._flag))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        """Cancels all work, and returns once every thread has stopped."""
        self._flag[0] = 1
        self._executor.shutdown(cancel_futures=True)

    def ahead(self) -> int:
        """How many `spread` tasks must be in flight to keep all workers busy."""
        return AHEAD_PER_THREAD * self.threads

    def spread(self, function: Callable[..., Result], *arguments: Any) -> Task[Result]:
        """Starts a call that could run on any machine: a module-level function with picklable arguments.

        An argument may also be a `Here`, or an earlier task, which stands for its result. Tasks start in order, so
        they cannot block each other.
        """
        return self._executor.submit(lambda: function(*map(_ready, arguments)))

    def leading(self, tasks: Iterable[Item]) -> Iterator[Item]:
        """Prefetches from an iterable that starts `spread` tasks, so that they run ahead of the consumer."""
        return _leading(tasks, self.ahead)

    def submit(self, work: Callable[[], Result]) -> Task[Result]:
        """Starts a call on a local thread. Like `map` and `run`, it never leaves this process."""
        return self._executor.submit(work)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """A parallel `map`, a few items ahead of the consumer. `items` may come from another `map` of these workers."""
        started = (self._executor.submit(work, item) for item in items)
        return (task.result() for task in _leading(started, lambda: AHEAD_PER_THREAD * self.threads))

    def run(self, work: Callable[[Item], None], items: Iterable[Item]) -> None:
        deque(self.map(work, items), maxlen=0)


def _leading(items: Iterable[Item], ahead: Callable[[], int]) -> Iterator[Item]:
    pending: deque[Item] = deque()
    for item in items:
        pending.append(item)
        while len(pending) > ahead():
            yield pending.popleft()
    while pending:
        yield pending.popleft()
