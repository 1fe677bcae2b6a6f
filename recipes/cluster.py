"""Workers whose `dispatch` runs on a Dask cluster.

A task carries its data, so no other machine needs the model's files, and the scheduler can repeat it if a worker dies.
"""

import logging
import pickle
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from mxtile.formats.arrays import Bytes
from mxtile.recipes.fingerprint import toolchain
from mxtile.recipes.parallel import Item, Lazy, Result, Task, Workers
from mxtile.system.errors import MxtileError

CONNECT_SECONDS = 10.0
POLL_SECONDS = 2.0
NO_WORKER_SECONDS = 600.0
"""How long a cluster may be without workers. A batch system's workers take minutes to start."""
TASKS_PER_THREAD, MOST_TASKS = 2, 256

log = logging.getLogger(__name__)


class _Opaque:
    """Hides a value from Dask, which would look for tasks in it, and hand over arrays that are not aligned.

    Its arrays travel beside the pickle. Copying a wide matrix's moments into one would hold the GIL for seconds, and
    so block both Ctrl-C and the scheduler's messages.
    """

    def __init__(self, value: Any, packed: tuple[bytes, list[Bytes]] | None = None) -> None:
        self._value, self._packed = value, packed

    def _pack(self) -> tuple[bytes, list[Bytes]]:
        buffers: list[pickle.PickleBuffer] = []
        data = pickle.dumps(self._value, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
        return data, [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Opaque, (None, self._packed or self._pack())

    def open(self) -> Any:
        with _lock:
            if self._packed:
                data, arrays = self._packed
                self._value, self._packed = pickle.loads(data, buffers=[array.copy().data for array in arrays]), None
        return self._value


_lock = threading.RLock()
_blas = cache(ThreadpoolController)


def _require_toolchain(wanted: Mapping[str, str], worker: str, found: Mapping[str, str]) -> None:
    if others := [name for name, own in wanted.items() if found.get(name) != own]:
        differences = (f"{name} is {found.get(name)} there and {wanted[name]} here" for name in others)
        raise MxtileError(
            f"{worker} could give other bytes than this machine: {'; '.join(differences)}. "
            "Install the same versions everywhere, and run this command on a CPU like the workers'"
        )


def _call(expected: _Opaque, function: _Opaque, *arguments: _Opaque) -> _Opaque:
    """Runs a task on a worker, checking its toolchain first since it may have joined after the cluster's check."""
    wanted, worker = expected.open()
    _require_toolchain(wanted, worker, toolchain())
    # The limit stays, as a Dask worker's own default does: threadpoolctl lets only one thread restore or set it again.
    _blas().limit(limits=1, user_api="blas")
    return _Opaque(function.open()(*(argument.open() for argument in arguments)))


def _identity(value: Result) -> Result:
    return value


def _silence_dask(until: ExitStack) -> None:
    """Dask's client logs tracebacks and tables for errors that are reported here in one line."""
    import dask.config

    until.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}))
    until.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module="distributed")
    until.callback((logger := logging.getLogger("distributed")).setLevel, logger.level)
    logger.setLevel(logging.CRITICAL + 1)


@dataclass(frozen=True)
class _Remote:
    future: Any
    wait_for: Callable[[Any], _Opaque]

    def result(self) -> Any:
        return self.wait_for(self.future).open()


class Cluster(Workers):
    """`Workers` that send `dispatch` tasks to Dask. Local threads do the work that has to stay on this machine."""

    is_local, slices_per_task = False, 8

    def __init__(self, address: str, threads: int) -> None:
        try:
            import distributed
        except ImportError as error:
            raise MxtileError("--cluster needs Dask. Install it with: pip install 'mxtile[cluster]'") from error
        self._address, self._name, self._slots, self._counted_at = address, f"the cluster at {address}", 0, 0.0
        self._empty_since: float | None = None
        with ExitStack() as stack:
            _silence_dask(stack)
            try:
                if not address.strip():  # Dask would start a cluster, or take the one in its settings.
                    raise ValueError("the address is empty")
                self._client: Any = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError, TypeError, RuntimeError, ImportError) as error:
                raise MxtileError(
                    f"cannot reach a Dask scheduler at {address!r}: {str(error).partition(chr(10))[0]}. "
                    "Give the address that `dask scheduler` prints, as in tcp://HOST:8786"
                ) from error
            stack.callback(self._disconnect)
            with self._explained():
                self._check_installs()
                self._count_slots()
            self._stack = stack.pop_all()
        super().__init__(threads)

    def _disconnect(self) -> None:
        with suppress(OSError):  # The scheduler forgets a client's tasks however its connection ends.
            self._client.close(timeout=0.5)

    def close(self) -> None:
        super().close()
        self._stack.close()

    def _check_installs(self) -> None:
        lacking = "lacks this mxtile. Install the same one there"
        try:
            self._client.run_on_scheduler(_require_toolchain, {}, "", {})
        except (ImportError, AttributeError, pickle.UnpicklingError) as error:
            raise MxtileError(f"the scheduler of {self._name} {lacking}") from error
        for address, found in self._client.run(toolchain, on_error="return").items():
            worker = f"worker {address} of {self._name}"
            if isinstance(found, dict):
                _require_toolchain(toolchain(), worker, found)
            elif not isinstance(found, OSError):  # Then the worker has just left the cluster.
                raise MxtileError(f"{worker}: {found}" if isinstance(found, MxtileError) else f"{worker} {lacking}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from distributed import KilledWorker

        try:
            yield
        except KilledWorker as error:
            advice = "They may lack memory, or mxtile; their logs tell which"
            raise MxtileError(f"one task killed several workers of {self._name}. {advice}") from error
        except ImportError as error:
            raise MxtileError(f"a worker of {self._name} failed: {error}. Install mxtile there") from error
        except Exception as error:
            if not isinstance(error, OSError | CancelledError) and self._client.status == "running":
                raise
            raise MxtileError(f"lost {self._name}. Start it, and run the command again") from error

    def _count_slots(self) -> None:
        self._slots, self._counted_at = sum(self._client.nthreads().values()), time.monotonic()
        if self._slots:
            self._empty_since = None
        elif self._empty_since is None:
            self._empty_since = self._counted_at
            log.warning("The cluster at %s has no workers. Waiting %.0f s for one", self._address, NO_WORKER_SECONDS)
        elif self._counted_at - self._empty_since > NO_WORKER_SECONDS:
            raise MxtileError(f"{self._name} has no workers. Start some: dask worker {self._address}")

    def tasks_in_flight(self) -> int:
        if time.monotonic() - self._counted_at > POLL_SECONDS:
            with self._explained():
                self._count_slots()
        return min(TASKS_PER_THREAD * max(self._slots, 1), MOST_TASKS)

    def _wait_for(self, future: Any) -> Any:
        while True:
            with self._explained():
                with suppress(TimeoutError):
                    return future.result(timeout=POLL_SECONDS)
                self._count_slots()

    def dispatch(self, function: Callable[..., Result], *arguments: Any) -> Task[Result]:
        made = (argument.make() if isinstance(argument, Lazy) else argument for argument in arguments)
        sent = [argument.future if isinstance(argument, _Remote) else _Opaque(argument) for argument in made]
        expected = _Opaque((toolchain(), f"a worker of {self._name}"))
        with self._explained():
            return _Remote(self._client.submit(_call, expected, _Opaque(function), *sent, pure=False), self._wait_for)

    def share(self, value: Result) -> Task[Result]:
        return self.dispatch(_identity, value)

    def part(self, task: Task[Item], pick: Callable[[Item], Result]) -> Task[Result]:
        return self.dispatch(pick, task)
