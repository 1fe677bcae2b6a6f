"""Work spread over threads, with results in order and memory bounded."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import TypeVar

AHEAD_PER_THREAD = 4

Item = TypeVar("Item")
Result = TypeVar("Result")


class Workers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._executor, self._ahead = ThreadPoolExecutor(threads), AHEAD_PER_THREAD * threads

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._executor.shutdown(cancel_futures=True)

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        """Work starts in the order in which it was submitted."""
        return self._executor.submit(work)

    def run(self, work: Callable[[Item], None], items: Iterable[Item]) -> None:
        deque(self.map(work, items), maxlen=0)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like the built-in, a few items ahead of the reader. `items` may draw on another `map` of the same workers."""
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self._executor.submit(work, item))
            if len(pending) > self._ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
