"""Mapped memory, kept from becoming resident before it has to."""

import gc
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from mxtile.system.errors import MxtileError

Mapped = mmap.mmap
PAGE_BYTES = mmap.PAGESIZE
LOOK_BEHIND = 4 << 20
"""Bytes released before a view: the system also maps a touched page's neighbours, up to a huge page of them."""

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


class _Scratch(mmap.mmap):
    """A writable mapping whose pages can be dropped, because a file keeps them."""


def map_file(file: BinaryIO) -> Mapped:
    """Maps a whole file read-only. The mapping outlasts `file`."""
    _mappings.add(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return mapping


def close_unused() -> None:
    """Ends the mappings that only garbage still holds. On Windows they keep a file from being replaced or deleted."""
    if sys.platform == "win32" and _mappings:
        gc.collect()


@contextmanager
def closing_mappings() -> Iterator[None]:
    """As a decorator, frees the files that a function has mapped when it returns."""
    try:
        yield
    finally:
        close_unused()


def map_scratch(file: BinaryIO, size: int) -> NDArray[np.uint8]:
    """Zeros that lie in an empty file, so that `release` can take them out of memory without losing what is written."""
    if sys.platform != "win32":  # There the mapping takes the space, and Python's `truncate` would write all the zeros.
        file.truncate(size)
    if sys.platform == "linux":  # Otherwise a full disk would raise SIGBUS.
        os.posix_fallocate(file.fileno(), 0, size)
    _mappings.add(mapping := _Scratch(file.fileno(), size))
    return np.frombuffer(mapping, np.uint8)


def reserve_zeroed(size: int, remedy: str = "a shorter context (-c)", *, huge: bool = False) -> NDArray[np.uint8]:
    """Reserves page-aligned zeros that use memory only once touched. `huge` asks for huge pages, if available."""
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, max(size, 1))
        else:
            memory = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MxtileError(f"cannot reserve {size / 1e6:.0f} MB of memory; try {remedy}") from error
    if sys.platform == "linux":
        with suppress(OSError):  # A fork must not copy it, or share pages that a direct read is filling.
            memory.madvise(mmap.MADV_DONTFORK)
        if huge:
            with suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)


def keep_freed_memory() -> None:
    """Makes glibc reuse freed arrays, and not fault in new ones. It keeps twice the largest block ever freed."""
    np.empty(16 << 20, np.uint8)


def _locate(view: NDArray[np.uint8]) -> tuple[mmap.mmap, int] | None:
    """The mapping of a file that `view` lies in, if any, and where in it."""
    owner: object = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, memoryview) or not isinstance(mapping := owner.obj, mmap.mmap):
        return None
    if not owner.readonly and not isinstance(mapping, _Scratch):
        return None
    return mapping, view.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data


def _drop(mapping: mmap.mmap, start: int, stop: int) -> None:
    if sys.platform == "win32":
        from mxtile.system.windows.process import trim

        trim(np.frombuffer(mapping, np.uint8).ctypes.data + start, stop - start)
    else:
        mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def release(view: NDArray[np.uint8]) -> None:
    """Drops every resident page of the file's mapping that `view` lies in, if any, until it is read again."""
    if found := _locate(view):
        _drop(found[0], 0, len(found[0]))


def drop_pages(view: NDArray[np.uint8]) -> None:
    """Drops the resident pages of `view`, if it lies in a file's mapping. They stay in the page cache."""
    if found := _locate(view):
        first = max(found[1] - LOOK_BEHIND, 0) // PAGE_BYTES * PAGE_BYTES
        _drop(found[0], first, found[1] + view.size)


def expect_random_reads(view: NDArray[np.uint8]) -> None:
    """Stops the system from reading ahead around each touched page of `view`, if it lies in a file's mapping."""
    if sys.platform != "win32" and (found := _locate(view)):
        first = found[1] // PAGE_BYTES * PAGE_BYTES
        found[0].madvise(mmap.MADV_RANDOM, first, found[1] + view.size - first)


def detached(view: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Copies `view` if it lies in a file's mapping, and drops its resident pages."""
    copy = view.copy() if _locate(view) else view
    drop_pages(view)
    return copy
