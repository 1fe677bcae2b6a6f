import mmap
import sys

import numpy as np
import pytest

from mxtile.system.mapping import detached
from tests.system.residence import resident_kib


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's account of mappings")
def test_a_copy_leaves_no_pages_behind(tmp_path):
    data = np.random.default_rng(0).bytes(1 << 20)
    (path := tmp_path / "mapped").write_bytes(data)
    with path.open("rb") as file:
        view = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)[100:]

    assert view.tobytes() == data[100:] and resident_kib(path) == 1024
    assert detached(view).tobytes() == data[100:] and resident_kib(path) == 0


@pytest.mark.posix
def test_memory_that_no_file_backs_is_left_alone():
    view = np.frombuffer(mmap.mmap(-1, 4096, flags=mmap.MAP_PRIVATE), np.uint8)
    view[:] = 7
    assert detached(view) is view and (view == 7).all()
