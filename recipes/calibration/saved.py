"""A calibration's finished work, kept in a folder beside its output so that a later run can resume.

`results` only grows. `step` is replaced after each step. It holds the size and the CRC-32 of the results so far, other
facts as JSON, the raw bytes of what the next step starts from, and last a CRC-32 of its own.

Each job has a folder of its own, so that a run with other options never overwrites an earlier one's work.
"""

import errno
import glob
import itertools
import json
import logging
import os
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.system.file_io import PIECE, open_no_follow, read_exactly, sync, write_at
from mxtile.system.output_file import destination
from mxtile.system.temporary_files import rename

RESULTS, STEP, NEXT_STEP = FILES = "results", "step", "step.next"
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")

Span = tuple[int, int]
"""An offset and a size in the `results` file."""

log = logging.getLogger(__name__)


def _folder(output: Path, number: int) -> Path:
    output = destination(output)
    return output.with_name(f".{output.name}.resume" + (f".{number}" if number > 1 else ""))


def saved_folders(output: Path) -> list[Path]:
    """The resume folders that earlier runs have left for this output."""
    first = _folder(output, 1)
    found = first.parent.glob(glob.escape(first.name) + "*")
    named = (path for path in found if re.fullmatch(r"(\.\d+)?", path.name.removeprefix(first.name)))
    return sorted(path for path in named if path.is_dir() and not path.is_symlink())


def saved_bytes(folder: Path) -> int:
    return sum(path.lstat().st_size for name in FILES if os.path.lexists(path := folder / name))


@contextmanager
def removing_saved(folder: Path) -> Iterator[None]:
    """Deletes the saved work on entry. The files stay open until the exit, as freeing their disk space is slow."""
    with ExitStack() as held:
        for name in FILES:
            with suppress(OSError):
                held.enter_context(open_no_follow(folder / name))
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
        yield
    with suppress(OSError):  # On Windows a deleted file may stay in its folder until it is closed.
        folder.rmdir()


class _ChecksummedFile:
    """A file that is appended to, with a running CRC-32 of its contents."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size, self.checksum, self._synced = file, 0, 0, 0

    def keep(self, size: int) -> None:
        """Cuts the file back to `size` bytes, and reads them for their checksum."""
        if not 0 <= size <= os.fstat(self.file.fileno()).st_size:
            raise ValueError
        self.file.truncate(size)
        self.size, self.checksum, self._synced = size, 0, size
        for start in range(0, size, PIECE):
            self.checksum = zlib.crc32(read_exactly(self.file, start, min(PIECE, size - start)).data, self.checksum)

    def append(self, data: bytes | memoryview) -> None:
        whole = np.frombuffer(data, np.uint8)
        for piece in np.split(whole, range(PIECE, whole.size, PIECE)):
            write_at(self.file.fileno(), self.size, piece)
            self.size, self.checksum = self.size + piece.size, zlib.crc32(piece.data, self.checksum)
            if self.size - self._synced >= PIECE:
                self.sync()

    def sync(self) -> None:
        sync(self.file)
        self._synced = self.size


def _read_step(folder: Path) -> tuple[Any, Bytes]:
    with open_no_follow(folder / STEP) as file:
        data, checksum = np.split(read_exactly(file, 0, os.fstat(file.fileno()).st_size), [-_CHECKSUM.size])
    if data.size < _LENGTH.size or _CHECKSUM.pack(zlib.crc32(data.data)) != checksum.tobytes():
        raise ValueError
    end = _LENGTH.size + _LENGTH.unpack_from(data.data)[0]
    return json.loads(data[_LENGTH.size : end].tobytes()), data[end:]


def _changed_inputs(head: Any, made_from: Mapping[str, str]) -> str:
    return " and ".join(name for name, value in made_from.items() if head["made_from"].get(name) != value)


class SavedWork:
    def __init__(self, folder: Path, results: BinaryIO, made_from: Mapping[str, str]) -> None:
        self.folder, self._results, self._made_from = folder, _ChecksummedFile(results), made_from

    def append(self, data: bytes | memoryview) -> Span:
        start = self._results.size
        self._results.append(data)
        return start, self._results.size - start

    def read(self, start: int, size: int) -> Bytes:
        return read_exactly(self._results.file, start, size)

    def finish_step(self, facts: Mapping[str, Any], data: Iterable[Bytes]) -> None:
        """Saves a step atomically: after any crash, either this step or the one before is intact."""
        self._results.sync()
        results = self._results.size, self._results.checksum
        text = json.dumps({"made_from": self._made_from, "results": results, "facts": facts}).encode()
        with open_no_follow(self.folder / NEXT_STEP, create=True) as file:
            (step := _ChecksummedFile(file)).keep(0)
            step.append(_LENGTH.pack(len(text)) + text)
            for part in data:
                step.append(part.data)
            step.append(_CHECKSUM.pack(step.checksum))
            step.sync()
        rename(self.folder / NEXT_STEP, self.folder / STEP)

    def last_step(self) -> tuple[Any, Bytes] | None:
        """What a matching run last gave `finish_step`. Mismatched or damaged work is dropped, with a warning."""
        try:
            head, data = _read_step(self.folder)
            if changed := _changed_inputs(head, self._made_from):
                self.drop(f"is not used, as {changed} changed")
                return None
            size, checksum = head["results"]
            self._results.keep(size)
            if self._results.checksum != checksum:
                raise ValueError
            return head["facts"], data
        except FileNotFoundError:
            self._results.keep(0)
        except DAMAGE:
            self.drop("is damaged")
        return None

    def drop(self, cause: str) -> None:
        log.warning("The earlier work in %s %s. Calibration starts over", self.folder, cause)
        (self.folder / STEP).unlink()
        self._results.keep(0)


DAMAGE = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError
"""The exceptions that reading corrupted saved work can raise."""


def _choose_folder(output: Path, job: Mapping[str, str]) -> Path:
    """Picks the folder that holds this job's work, else one that holds nothing usable, else a new one."""
    unusable, others = [], {}
    for folder in saved_folders(output):
        try:
            others[folder] = _changed_inputs(_read_step(folder)[0], job)
        except (FileNotFoundError, *DAMAGE):
            unusable.append(folder)
        if others.get(folder) == "":
            return folder
    for folder, changed in others.items():
        log.warning("The earlier work in %s is not used, as %s changed. Calibration starts over", folder, changed)
    if unusable:
        return unusable[0]
    folder = next(path for number in itertools.count(1) if (path := _folder(output, number)) not in others)
    try:
        folder.mkdir(0o700)  # It holds the calibration text, and most of the weights.
    except FileExistsError:
        raise OSError(errno.EEXIST, f"{folder} is in the way") from None
    return folder


@contextmanager
def saved_work(output: Path, job: Mapping[str, str], tools: Mapping[str, str]) -> Iterator[SavedWork]:
    """Opens the job's saved work. The caller holds `output`'s lock, and calls `removing_saved` once it is written.

    `job` has a digest of each thing that the user chose, by its name in messages, and `tools` of all else that the work
    depends on. The same job with other tools replaces the earlier work.
    """
    folder = _choose_folder(output, job)
    try:
        with open_no_follow(folder / RESULTS, create=True) as results:
            yield SavedWork(folder, results, {**job, **tools})
    except BaseException:
        if (folder / STEP).exists():
            (folder / NEXT_STEP).unlink(missing_ok=True)
            log.info("What is finished stays in %s, and the same command goes on from there", folder)
        else:
            with removing_saved(folder):
                pass
        raise
