"""A thread pool whose results come in order, with bounded memory. `cluster.py` extends it to other machines."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

from mxtile.system.stopping import stop_flag

AHEAD_PER_THREAD = 4

Item = TypeVar("Item")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


def raise_if_cancelled() -> None:
    """Raises if the work was cancelled. Long tasks call it every few tenths of a second, so Ctrl-C is prompt."""
    if (flag := stop_flag.get()) and flag[0]:
        raise CancelledError


class Task(Protocol[Result_co]):
    def result(self) -> Result_co: ...


@dataclass(frozen=True)
class Lazy:
    """An argument of `Workers.dispatch` that only this process can compute, for example by reading a file."""

    make: Callable[[], object]


@dataclass(frozen=True)
class _Ready:
    """A task that takes no thread."""

    result: Callable[[], Any]


def _resolved(argument: object) -> object:
    if isinstance(argument, Lazy):
        return argument.make()
    return argument.result() if isinstance(argument, Future | _Ready) else argument


class Workers:
    is_local = True
    """Whether the results of `dispatch` lie in this process's memory."""
    slices_per_task = 1
    """How many slices of rows go into one task of `dispatch`."""

    def __init__(self, threads: int) -> None:
        self.threads, self._stop_flag = threads, bytearray(1)
        self._executor = ThreadPoolExecutor(threads, initializer=stop_flag.set, initargs=(self._stop_flag,))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels all work, and returns once every thread has stopped."""
        self._stop_flag[0] = 1
        self._executor.shutdown(cancel_futures=True)

    def tasks_in_flight(self) -> int:
        """How many `dispatch` tasks must be in flight to keep all workers busy."""
        return AHEAD_PER_THREAD * self.threads

    def dispatch(self, function: Callable[..., Result], *arguments: Any) -> Task[Result]:
        """Starts a call that could run on any machine: a module-level function with picklable arguments.

        An argument may also be a `Lazy`, or an earlier task, which stands for its result. Tasks start in order, so
        they cannot block each other.
        """
        return self._executor.submit(lambda: function(*map(_resolved, arguments)))

    def share(self, value: Result) -> Task[Result]:
        """Makes an argument for many `dispatch` calls, which is sent only once."""
        return _Ready(lambda: value)

    def part(self, task: Task[Item], pick: Callable[[Item], Result]) -> Task[Result]:
        """A part of a task's result, which can be fetched without the rest. `pick` is quick, and can be pickled."""
        return _Ready(lambda: pick(task.result()))

    def prefetch(self, tasks: Iterable[Item]) -> Iterator[Item]:
        """Prefetches from an iterable that starts `dispatch` tasks, so that they run ahead of the consumer."""
        return _prefetch(tasks, self.tasks_in_flight)

    def submit(self, work: Callable[[], Result]) -> Task[Result]:
        """Starts a call on a local thread. Like `map` and `run`, it never leaves this process."""
        return self._executor.submit(work)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """A parallel `map`, a few items ahead of the consumer. `items` may come from another `map` of these workers."""
        started = (self._executor.submit(work, item) for item in items)
        return (task.result() for task in _prefetch(started, lambda: AHEAD_PER_THREAD * self.threads))

    def run(self, work: Callable[[Item], None], items: Iterable[Item]) -> None:
        deque(self.map(work, items), maxlen=0)


def _prefetch(items: Iterable[Item], ahead: Callable[[], int]) -> Iterator[Item]:
    pending: deque[Item] = deque()
    for item in items:
        pending.append(item)
        while len(pending) > ahead():
            yield pending.popleft()
    while pending:
        yield pending.popleft()
