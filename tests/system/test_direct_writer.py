import errno
import mmap
import os
import sys

import numpy as np
import pytest

from mxtile.system import direct_writer
from mxtile.system.direct_writer import DirectWriter

CHUNK = mmap.PAGESIZE
DATA = np.random.default_rng(0).bytes(20 * CHUNK + 5)
PWRITE = getattr(os, "pwrite", None)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux gets direct writes")


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(direct_writer, "CHUNK_BYTES", CHUNK)


def written(path, data=DATA, piece=1000):
    with path.open("wb") as file:
        with DirectWriter(file.fileno()) as writer:
            assert sum(writer.write(data[at : at + piece]) for at in range(0, len(data), piece)) == len(data)
        file.seek(0)
        file.write(b"!")  # An ordinary, unaligned write works afterwards.
    return path.read_bytes()


@pytest.mark.parametrize("size", [1, CHUNK, len(DATA)])
@pytest.mark.parametrize("piece", [1000, CHUNK, len(DATA)])
def test_pieces_of_any_size_arrive_in_order(tmp_path, size, piece):
    assert written(tmp_path / "a", DATA[:size], piece) == b"!" + DATA[1:size]


@on_linux
def test_a_file_system_may_have_no_direct_writes(tmp_path, monkeypatch):
    import fcntl

    refused, control = [], fcntl.fcntl

    def refuse(descriptor, command, flags=0):
        if flags & os.O_DIRECT:
            refused.append(command)
            raise OSError(errno.EINVAL, "Invalid argument")
        return control(descriptor, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    assert written(tmp_path / "a") == b"!" + DATA[1:] and refused


@pytest.mark.posix
def test_short_writes_are_completed(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, at: PWRITE(descriptor, data[: CHUNK // 4], at))
    assert written(tmp_path / "a") == b"!" + DATA[1:]


@pytest.mark.parametrize("chunk", [0, 19, 20], ids=["first", "last whole", "remainder"])
@pytest.mark.posix
def test_an_error_in_any_chunk_reaches_the_caller(tmp_path, monkeypatch, chunk):
    def fail(descriptor, data, at):
        if at == chunk * CHUNK:
            raise OSError(errno.ENOSPC, "No space left on device")
        return PWRITE(descriptor, data, at)

    monkeypatch.setattr(os, "pwrite", fail)
    with pytest.raises(OSError, match="No space left"):
        written(tmp_path / "a")


@pytest.fixture
def frequent_syncs(monkeypatch):
    monkeypatch.setattr(direct_writer, "SYNC_BYTES", 5 * CHUNK)


def test_the_disk_is_synced_as_the_writing_goes_on(tmp_path, monkeypatch, frequent_syncs):
    sizes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: sizes.append(os.fstat(descriptor).st_size // CHUNK))
    written(tmp_path / "a")
    assert len(sizes) == 4 and all(5 * count <= size <= 5 * count + 5 for count, size in enumerate(sizes, 1))


@pytest.mark.parametrize("failing", [0, 3], ids=["first", "last"])
def test_an_error_in_any_sync_reaches_the_caller(tmp_path, monkeypatch, frequent_syncs, failing):
    calls = iter(range(4))

    def fail(descriptor):
        if next(calls) == failing:
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="Input/output"):
        written(tmp_path / "a")
