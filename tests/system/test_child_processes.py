import pytest

from mxtile.system.child_processes import split_command


@pytest.mark.parametrize(
    ("platform", "command", "words"),
    [
        ("linux", r"my\ bench -m 'a #b'", ["my bench", "-m", "a #b"]),
        ("win32", r'"C:\Program Files\bench" -m D:\new\a.gguf', [r"C:\Program Files\bench", "-m", r"D:\new\a.gguf"]),
    ],
)
def test_a_command_is_split_as_its_system_would(monkeypatch, platform, command, words):
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", platform)
        found = split_command(command)
    assert found == words
