"""The programs that a command starts end with it, and so do those that they start."""

import shlex
import shutil
import signal
import sys

import pytest

from mxtile.native.cpu.targets import probe_artifact
from tests.faults.processes import Process, lifeline, slow

ENDLESS = """if True:
    import os, signal, sys
    alive = open(os.environ["LIFELINE"], "wb", buffering=0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.alarm(300)
    if not os.fork():  # As zig starts clang.
        signal.alarm(300)
        alive.write(b".")
    signal.pause()
"""


@pytest.fixture
def endless_zig(tmp_path):
    """The environment of a command whose compiler never ends."""
    (zig := tmp_path / "modules" / "ziglang").mkdir(parents=True)
    (zig / "__init__.py").touch()
    (zig / "zig").write_text(f"#!{sys.executable}\n{ENDLESS}")
    (zig / "zig").chmod(0o755)
    path = ":".join([str(zig.parent), *sys.path])
    return {"MXTILE_CACHE": tmp_path / "cache", "PYTHONPATH": path, "LIFELINE": tmp_path / "lifeline"}


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGKILL, -9), pytest.param(signal.SIGINT, 130, marks=slow), pytest.param(signal.SIGTERM, 143, marks=slow)],
)
def test_a_compiler_ends_with_the_command(monkeypatch, endless_zig, number, status):
    built, cache = probe_artifact().get(), endless_zig["MXTILE_CACHE"]
    with lifeline(endless_zig["LIFELINE"]) as read, Process("backends", env=endless_zig) as process:
        assert read().startswith(b".")
        assert process.end_with(number)[0] == status
        while read():  # A dot from each of the compilers.
            pass
    assert [path.name[:9] for path in cache.iterdir()] == ["building-"] * (number == signal.SIGKILL)
    shutil.copytree(built, cache / built.name)
    monkeypatch.setenv("MXTILE_CACHE", str(cache))
    probe_artifact().get()
    assert list(cache.iterdir()) == [cache / built.name]


SIDE_BY_SIDE = """if True:
    from concurrent.futures import ThreadPoolExecutor
    from mxtile.cli import main, recipes
    from mxtile.native.build import Artifact, zig
    def command():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(Artifact.get, [Artifact(name, [], [], zig) for name in "abcd"]))
    recipes.command = command
    main.main()
"""


@slow
def test_compilers_on_several_threads_end_with_the_command(endless_zig):
    with lifeline(endless_zig["LIFELINE"]) as read, Process("recipes", env=endless_zig, script=SIDE_BY_SIDE) as process:
        assert read().startswith(b".")
        status, _, err = process.end_with(signal.SIGINT)
        while read():
            pass
    assert (status, err.splitlines()[-1], "Traceback" in err) == (130, "interrupted", False)
    assert not list(endless_zig["MXTILE_CACHE"].iterdir())


@slow
def test_a_peer_ends_with_the_benchmark(tiny_gguf, tmp_path):
    peer = shlex.join([sys.executable, "-c", ENDLESS, "-m", "a.gguf"])
    env = {"LIFELINE": tmp_path / "lifeline"}
    with lifeline(env["LIFELINE"]) as read, Process("bench", tiny_gguf, "--peer", peer, env=env) as process:
        assert read() == b"."
        process.end_with(signal.SIGKILL)
        assert read() == b""
