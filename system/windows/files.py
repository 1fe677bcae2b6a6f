"""Files that may be renamed while they are open, and read or written at an offset."""

import ctypes
import errno
import msvcrt
import os
import stat
import sys
from ctypes import byref, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

assert sys.platform == "win32"

from mxtile.system.windows.api import Handle, advapi32, kernel32, last_error, owned, require

READ, WRITE, DELETE, READ_ATTRIBUTES = 0x8000_0000, 0x4000_0000, 0x1_0000, 0x80
SHARE_ALL, OPEN_EXISTING, OPEN_ALWAYS = 7, 3, 4
OVERLAPPED, NO_BUFFERING, OPEN_REPARSE_POINT = 0x4000_0000, 0x2000_0000, 0x20_0000
SHARING_VIOLATION, END_OF_FILE, PENDING = 32, 38, 997
ACCESS_LIST = 4
UNIX_EPOCH = 116_444_736_000_000_000
"""In Windows' ticks of 100 ns since 1601."""


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", c_size_t * 2), ("offset", c_uint64), ("event", Handle))


def _create(path: Path, access: int, *, share: int = SHARE_ALL, create: bool = False, flags: int = 0) -> Any:
    disposition = OPEN_ALWAYS if create else OPEN_EXISTING
    return kernel32.CreateFileW(str(path), c_uint32(access), share, None, disposition, c_uint32(flags), None)


def open_to_read(path: Path, *, direct: bool) -> int:
    """Without OVERLAPPED, Windows lets only one thread at a time read from a handle."""
    handle = _create(path, READ, flags=OVERLAPPED | (NO_BUFFERING if direct else 0))
    return msvcrt.open_osfhandle(require(handle, path), os.O_RDONLY | os.O_NOINHERIT)


def open_no_follow(path: Path, *, create: bool) -> int:
    handle = _create(path, READ | WRITE, create=create, flags=OPEN_REPARSE_POINT)
    descriptor = msvcrt.open_osfhandle(require(handle, path), os.O_RDWR | os.O_NOINHERIT)
    # OneDrive's files are reparse points too, so the attribute alone does not tell.
    if os.fstat(descriptor).st_file_attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT and path.is_symlink():
        os.close(descriptor)
        raise OSError(errno.ELOOP, "it is a symbolic link", str(path))
    return descriptor


def transfer(descriptor: int, data: NDArray[np.uint8], offset: int, *, write: bool) -> int:
    """Reads or writes at most 1 GB, and returns the number of bytes. It may move the descriptor's position."""
    file, count = Handle(msvcrt.get_osfhandle(descriptor)), c_uint32()
    function = kernel32.WriteFile if write else kernel32.ReadFile
    with owned(kernel32.CreateEventW(None, True, False, None)) as event:
        request = _Overlapped(offset=offset, event=event)
        is_begun = function(file, c_void_p(data.ctypes.data), min(data.size, 1 << 30), None, byref(request))
        is_begun = is_begun or ctypes.get_last_error() == PENDING
        if is_begun and kernel32.GetOverlappedResult(file, byref(request), byref(count), True):
            return count.value
        if ctypes.get_last_error() == END_OF_FILE:
            return 0
        raise last_error()


def changed_ns(path: Path) -> int:
    """What other systems call ctime. Here that is the time of creation."""
    times = (c_int64 * 5)()  # FILE_BASIC_INFO
    with owned(_create(path, READ_ATTRIBUTES), path) as file:
        require(kernel32.GetFileInformationByHandleEx(file, 0, times, ctypes.sizeof(times)), path)
    _, _, written, changed, _ = times
    return int((changed or written) - UNIX_EPOCH) * 100  # FAT keeps no time of change.


def is_in_use(path: Path) -> bool:
    """Whether some program has the file open, which keeps another from taking its name."""
    try:
        with owned(_create(path, DELETE, share=0), path):
            return False
    except OSError as error:
        return error.winerror == SHARING_VIOLATION


def copy_access_list(source: Path, target: Path) -> None:
    size = c_uint32()
    advapi32.GetFileSecurityW(str(source), ACCESS_LIST, None, 0, byref(size))
    security = ctypes.create_string_buffer(size.value)
    require(advapi32.GetFileSecurityW(str(source), ACCESS_LIST, security, size, byref(size)), source)
    require(advapi32.SetFileSecurityW(str(target), ACCESS_LIST, security), target)
