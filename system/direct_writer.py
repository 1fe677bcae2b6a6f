"""Writes a long stream at the disk's pace, while the caller computes more of it."""

import errno
import os
import sys
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from mxtile.system.file_io import bypass_cache, write_at
from mxtile.system.mapping import reserve_zeroed

CHUNK_BYTES = 4 << 20
"""A multiple of the page size, as direct writes require."""
CHUNKS = 4
SYNC_BYTES = 32 * CHUNK_BYTES
"""Bytes between fsyncs. A disk's own cache can hold gigabytes, and no signal interrupts the wait to flush it."""


def _fresh_chunk() -> NDArray[np.uint8]:
    """Allocates a page-aligned chunk. Huge pages reach the disk in fewer requests, which can halve the time."""
    return reserve_zeroed(CHUNK_BYTES, "fewer threads (-t)", huge=True)


class DirectWriter:
    """Fills an empty file in chunks, from a background thread. All data is written once the `with` block ends.

    Where the system allows it, the chunks bypass the page cache. Filling that cache takes about as much CPU time as
    repacking does, and evicts the input file.
    """

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._thread = descriptor, ThreadPoolExecutor(1)
        bypass_cache(descriptor)
        self._syncing_thread = ThreadPoolExecutor(1)
        self._syncing = self._syncing_thread.submit(lambda: None)
        self._in_flight: deque[Future[NDArray[np.uint8]]] = deque()
        self._chunk, self._filled, self._offset = _fresh_chunk(), 0, 0

    def __enter__(self) -> "DirectWriter":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if error is None:
                for sent in self._in_flight:
                    sent.result()
                write_at(self._descriptor, self._offset, self._chunk[: self._filled])
                self._syncing.result()
        finally:
            self._thread.shutdown(cancel_futures=True)
            self._syncing_thread.shutdown()

    def write(self, data: bytes | memoryview) -> int:
        """Queues `data` for writing. May raise an error from writing an earlier call's data."""
        rest = whole = np.frombuffer(data, np.uint8)
        while rest.size:
            count = min(rest.size, CHUNK_BYTES - self._filled)
            self._chunk[self._filled : self._filled + count] = rest[:count]
            rest, self._filled = rest[count:], self._filled + count
            if self._filled == CHUNK_BYTES:
                self._in_flight.append(self._thread.submit(self._send, self._chunk, self._offset))
                self._chunk = self._in_flight.popleft().result() if len(self._in_flight) == CHUNKS else _fresh_chunk()
                self._filled, self._offset = 0, self._offset + CHUNK_BYTES
        return whole.size

    def _send(self, chunk: NDArray[np.uint8], offset: int) -> NDArray[np.uint8]:
        """Writes a chunk, and returns it for reuse."""
        if (done := self._write_directly(chunk, offset)) < chunk.size:
            write_at(self._descriptor, offset + done, chunk[done:])
            if sys.platform == "linux":
                # For pages not yet written, this advice starts the writing and drops nothing.
                os.posix_fadvise(self._descriptor, offset, chunk.size, os.POSIX_FADV_DONTNEED)
        if (offset + chunk.size) % SYNC_BYTES == 0:
            self._syncing.result()  # A failed write is reported to only one fsync, so no result may be dropped.
            self._syncing = self._syncing_thread.submit(os.fsync, self._descriptor)
        return chunk

    def _write_directly(self, chunk: NDArray[np.uint8], offset: int) -> int:
        """Writes with O_DIRECT and returns the bytes written: 0 on a file system without direct writes."""
        if sys.platform != "linux":
            return 0
        import fcntl

        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            return os.pwrite(self._descriptor, chunk.data, offset)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return 0
        finally:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags)
