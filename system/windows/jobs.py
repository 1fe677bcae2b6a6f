"""Job objects, whose processes end when the last handle to them is closed: by the death of its owner too."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_uint32
from typing import Any

assert sys.platform == "win32"

from mxtile.system.windows.api import Handle, kernel32, ntdll, owned, require

SUSPENDED, OWN_HIDDEN_CONSOLE = 0x4, 0x800_0000
ACCOUNTING, LIMITS = 1, 9
KILL_ON_CLOSE = 0x2000


class Job:
    """A child and all that it starts."""

    page_faults = 0
    """Of all the jobs that have ended."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self.options: dict[str, Any] = {"creationflags": SUSPENDED | OWN_HIDDEN_CONSOLE}
        """For `Popen`. The child waits, so that it starts nothing before it is in the job."""

    def adopt(self, child: Any) -> None:
        process = Handle(int(child._handle))
        try:
            require(kernel32.AssignProcessToJobObject(self._handle, process))
        except OSError:
            child.kill()
            raise
        ntdll.NtResumeProcess(process)  # `Popen` has closed the handle that ResumeThread would need.

    def kill(self) -> None:
        kernel32.TerminateJobObject(self._handle, 1)


@contextmanager
def process_group() -> Iterator[Job]:
    with owned(kernel32.CreateJobObjectW(None, None)) as job:
        limits = (c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, whose flags follow two times
        limits[4] = KILL_ON_CLOSE
        require(kernel32.SetInformationJobObject(job, LIMITS, limits, ctypes.sizeof(limits)))
        yield Job(job)
        counts = (c_uint32 * 12)()  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION, whose page faults follow four times
        with suppress(OSError):
            require(kernel32.QueryInformationJobObject(job, ACCOUNTING, counts, ctypes.sizeof(counts), None))
            Job.page_faults += counts[8]
