import pytest

from mxtile.formats.text import BLOCK_BYTES, read_json, read_text, without_last_line_feed
from mxtile.system.errors import MxtileError

TEXT = "first line\nnaïve 日本語 🙂\n"


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "mark"), [("utf-8", ""), ("utf-8", "\ufeff"), ("utf-16-le", "\ufeff"), ("utf-16-be", "\ufeff")]
)
def test_every_way_of_saving_reads_alike(tmp_path, encoding, mark, ending):
    (tmp_path / "a.txt").write_bytes((mark + TEXT.replace("\n", ending)).encode(encoding))
    assert read_text(tmp_path / "a.txt") == TEXT


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_borders_of_blocks_change_nothing(tmp_path, encoding):
    """Lines of an odd length put a border inside a character and inside a CRLF."""
    (tmp_path / "a.txt").write_bytes(("🙂a\r\n" * BLOCK_BYTES).encode(encoding))
    assert read_text(tmp_path / "a.txt") == "🙂a\n" * BLOCK_BYTES


def test_only_the_last_line_feed_goes():
    assert "".join(without_last_line_feed(["a\n", "", "\n", "b\n", "\n", ""])) == "a\n\nb\n"


@pytest.mark.parametrize("text", [TEXT, "ASCII"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_other_encodings_are_refused_with_the_remedy(tmp_path, encoding, text):
    (tmp_path / "a.txt").write_text(text, encoding)
    with pytest.raises(MxtileError, match=r"a\.txt.*save it as UTF-8"):
        read_text(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b'{\n"a": "caf\xe9"}', "line 2 is not valid UTF-8"),
        (b"\n" * 100_000 + b"\xe6\x97", "line 100001 is not valid UTF-8"),
        (bytes(64), "not text"),
        (b"", "not valid JSON"),
        (b'{\n"a": 1,,}', "line 2, column 8"),
        (b"[1]", "JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(MxtileError, match=rf"a\.json.*{cause}"):
        read_json(tmp_path / "a.json")
