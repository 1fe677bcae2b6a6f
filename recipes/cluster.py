"""Workers whose `spread` runs on a Dask cluster.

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
from functools import cache
from typing import Any, Generic

import numpy as np
from threadpoolctl import ThreadpoolController

from mxtile.formats.arrays import Bytes
from mxtile.recipes.fingerprint import toolchain
from mxtile.recipes.parallel import Here, Result, Task, Workers
from mxtile.system.errors import MxtileError

CONNECT_SECONDS = 10.0
POLL_SECONDS = 2.0
DESERTED_SECONDS = 600.0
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


class _ToolchainMismatchError(Exception):
    pass


_lock = threading.RLock()
_blas = cache(ThreadpoolController)
_running: list[Any] = []
"""A BLAS thread limit for each running task in this process. The first remembers the original setting."""


@contextmanager
def _single_blas_thread() -> Iterator[None]:
    with _lock:
        _running.append(_blas().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            _running.pop().restore_original_limits()


def _differences(theirs: Mapping[str, str], ours: Mapping[str, str]) -> str:
    return "; ".join(
        f"{name} is {theirs.get(name)} there and {own} here" for name, own in ours.items() if theirs.get(name) != own
    )


def _call(wanted: _Opaque, function: _Opaque, *arguments: _Opaque) -> _Opaque:
    """Runs a task on a worker, checking its toolchain first since it may have joined after the cluster's check."""
    if differences := _differences(toolchain(), wanted.open()):
        raise _ToolchainMismatchError(differences)
    with _single_blas_thread():
        return _Opaque(function.open()(*(argument.open() for argument in arguments)))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences Dask's client, which logs tracebacks and tables for errors that are reported here in one line."""
    import dask.config

    logger = logging.getLogger("distributed")
    level = logger.level
    with warnings.catch_warnings(), dask.config.set({"distributed.admin.large-graph-warning-threshold": sys.maxsize}):
        warnings.filterwarnings("ignore", module="distributed")
        logger.setLevel(logging.CRITICAL + 1)
        try:
            yield
        finally:
            logger.setLevel(level)


class _Remote(Generic[Result]):
    def __init__(self, cluster: "Cluster", future: Any) -> None:
        self._cluster, self.future = cluster, future

    def result(self) -> Result:
        value: Result = self._cluster.wait_for(self.future).open()
        return value


class Cluster(Workers):
    """`Workers` that send `spread` tasks to Dask. Local threads do the work that has to stay on this machine."""

    grain = 8

    def __init__(self, address: str, threads: int) -> None:
        try:
            import distributed
        except ImportError as error:
            raise MxtileError("--cluster needs Dask. Install it with: pip install 'mxtile[cluster]'") from error
        self._address, self._slots, self._counted = address, 0, 0.0
        self._deserted: float | None = None
        self._wanted = toolchain()
        with ExitStack() as stack:
            stack.enter_context(_quiet())
            try:
                if not address.strip():  # Dask would start a cluster, or take the one in its settings.
                    raise ValueError("the address is empty")
                self._client: Any = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError, TypeError, RuntimeError, ImportError) as error:
                raise MxtileError(
                    f"cannot reach a Dask scheduler at {address!r}: {str(error).partition(chr(10))[0]}. "
                    "Give the address that `dask scheduler` prints, as in tcp://HOST:8786"
                ) from error
            stack.callback(self._leave)
            with self._explained():
                self._check_installs()
                self._count()
            self._stack = stack.pop_all()
        super().__init__(threads)

    def _leave(self) -> None:
        """The scheduler forgets a client's tasks when its connection ends, however that happens."""
        with suppress(OSError):
            self._client.close(timeout=0.5)

    def close(self) -> None:
        super().close()
        self._stack.close()

    def _mismatch(self, worker: str, differences: str) -> MxtileError:
        return MxtileError(
            f"{worker} of the cluster at {self._address} could give other bytes than this machine: {differences}. "
            "Install the same versions everywhere, and run this command on a CPU like the workers'"
        )

    def _check_installs(self) -> None:
        def lacking(who: str) -> MxtileError:
            return MxtileError(f"{who} of the cluster at {self._address} lacks this mxtile. Install the same one there")

        try:
            self._client.run_on_scheduler(_differences, {}, {})
        except (ImportError, AttributeError, pickle.UnpicklingError) as error:
            raise lacking("the scheduler") from error
        for worker, found in self._client.run(toolchain, on_error="return").items():
            if isinstance(found, OSError):  # The worker has just left the cluster.
                continue
            if isinstance(found, MxtileError):
                raise MxtileError(f"worker {worker} of the cluster at {self._address}: {found}")
            if isinstance(found, Exception):
                raise lacking(f"worker {worker}") from found
            if differences := _differences(found, self._wanted):
                raise self._mismatch(f"worker {worker}", differences)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from distributed import KilledWorker

        try:
            yield
        except _ToolchainMismatchError as error:
            raise self._mismatch("a worker", str(error)) from error
        except KilledWorker as error:
            raise MxtileError(
                f"one task killed several workers of the cluster at {self._address}. They may lack memory, or mxtile; "
                "their logs tell which"
            ) from error
        except ImportError as error:
            raise MxtileError(
                f"a worker of the cluster at {self._address} failed: {error}. Install mxtile there"
            ) from error
        except Exception as error:
            if not isinstance(error, OSError | CancelledError) and self._client.status == "running":
                raise
            raise MxtileError(f"lost the cluster at {self._address}. Start it, and run the command again") from error

    def _count(self) -> None:
        self._slots, self._counted = sum(self._client.nthreads().values()), time.monotonic()
        if self._slots:
            self._deserted = None
        elif self._deserted is None:
            self._deserted = self._counted
            log.warning("The cluster at %s has no workers. Waiting %.0f s for one", self._address, DESERTED_SECONDS)
        elif self._counted - self._deserted > DESERTED_SECONDS:
            raise MxtileError(f"the cluster at {self._address} has no workers. Start some: dask worker {self._address}")

    def ahead(self) -> int:
        if time.monotonic() - self._counted > POLL_SECONDS:
            with self._explained():
                self._count()
        return min(TASKS_PER_THREAD * max(self._slots, 1), MOST_TASKS)

    def wait_for(self, future: Any) -> Any:
        while True:
            with self._explained():
                with suppress(TimeoutError):
                    return future.result(timeout=POLL_SECONDS)
                self._count()

    def spread(self, function: Callable[..., Result], *arguments: Any) -> Task[Result]:
        sent = [
            a.future if isinstance(a, _Remote) else _Opaque(a.make() if isinstance(a, Here) else a) for a in arguments
        ]
        with self._explained():
            return _Remote(
                self, self._client.submit(_call, _Opaque(self._wanted), _Opaque(function), *sent, pure=False)
            )
