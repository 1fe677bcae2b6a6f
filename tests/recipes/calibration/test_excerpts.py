import tracemalloc
from string import ascii_uppercase

import pytest

from mxtile.recipes.calibration import excerpts
from mxtile.recipes.calibration.excerpts import read_excerpts
from mxtile.system.errors import MxtileError

TEXT = "".join(f"{letter}é€😀\r\n" * 9001 for letter in ascii_uppercase)


@pytest.fixture(autouse=True)
def large(monkeypatch):
    monkeypatch.setattr(excerpts, "WHOLE_BYTES", 1000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_large_file_is_read_only_in_pieces_from_end_to_end(tmp_path, encoding):
    (path := tmp_path / "text").write_bytes((("\ufeff" if "be" in encoding else "") + TEXT).encode(encoding))
    read_excerpts(path, 1, 1)  # Imports the codec.
    tracemalloc.start()
    found, peak = read_excerpts(path, 26, 50), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5 and len(found) == 26 * 50
    for at, letter in enumerate(ascii_uppercase):
        assert found[50 * at : 50 * at + 50] in f"{letter}é€😀\n" * 12


@pytest.mark.parametrize(("filling", "cause"), [(b"\xe9a", "not valid UTF-8 after byte"), (b"\0", "zero bytes")])
def test_a_piece_that_is_not_text_is_refused(tmp_path, filling, cause):
    (path := tmp_path / "text").write_bytes(b"word " * 20_000 + filling * 1000)
    with pytest.raises(MxtileError, match=cause):
        read_excerpts(path, 2, 50)
