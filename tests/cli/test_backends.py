import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from mxtile.native import backends
from mxtile.native.build import Artifact
from mxtile.native.bundles import Bundle
from mxtile.native.cpu.targets import best_cpu_target
from mxtile.native.gpu.proof import has_passed
from mxtile.native.gpu.targets import TARGETS
from tests.tiny_models import write_checkpoint


def made_up_backend(name, obstacle, *targets):
    artifacts = [Artifact(target, [], [], lambda folder: (folder / "code").touch()) for target in targets]
    backend = SimpleNamespace(
        name=name,
        target_name=name,
        is_cpu=True,
        description="made up",
        obstacle=lambda: obstacle,
        automatic=lambda *needs: None if obstacle else backend,
        bundles=lambda: [Bundle(target, [one], [], "never") for target, one in zip(targets, artifacts, strict=True)],
    )
    return backend


@pytest.fixture
def made_up(monkeypatch, tmp_path):
    monkeypatch.setenv("MXTILE_CACHE", str(tmp_path))
    table = (made_up_backend("far", "no device", "far1", "far2"), made_up_backend("near", None, "near"))
    monkeypatch.setattr(backends, "BACKENDS", table)


def test_the_real_ones(mxtile):
    listed = mxtile("backends", "--json").json()["backends"]
    assert [entry["name"] for entry in listed if entry["default"]] == [backends.select_backend().name]
    assert "scalar" in [entry["name"] for entry in listed if entry["available"]]
    tested = {target["name"]: target["tested"] for entry in listed for target in entry["targets"]}
    assert {"sm_80", "sm_89", "sm_90", "sm_120a", "gfx1100", "gfx1201"} < set(tested)
    on_hardware = {name for name, proof in tested.items() if proof.startswith("passed")}
    assert on_hardware == {
        *(target.name for target in TARGETS if has_passed(target)),
        "avx512-vbmi",
        "avx512-bf16",
        "avx512-vnni",
        "avx512-bw",
        "avxvnni",
        "avx2",
        "scalar",
    }


@pytest.mark.parametrize(
    ("choice", "targets"), [("far2", ["far2"]), ("far", ["far1", "far2"]), ("all", ["far1", "far2", "near"])]
)
def test_build(mxtile, made_up, choice, targets):
    result = mxtile("backends", "--build", choice, "--json").json()
    assert [target for target, folder in result["built"].items() if Path(folder, "code").exists()] == targets
    assert [target["name"] for entry in result["backends"] for target in entry["targets"] if target["built"]] == targets


def test_the_table_says_why_one_is_unavailable(mxtile, made_up):
    lines = mxtile("backends").out.splitlines()
    assert [line.split()[:2] for line in lines[1:3]] == [["far", "unavailable"], ["near", "default"]]
    assert "far is unavailable: no device" in lines
    assert ["far2", "far", "no", "never"] in [line.split() for line in lines]


def test_an_unknown_target(mxtile, made_up):
    status, _, err = mxtile("backends", "--build", "abacus")
    assert (status, "abacus; choose all or one of far, far1, far2, near" in err) == (1, True)


def test_what_was_built_ahead_is_all_that_the_commands_need(mxtile, tmp_path):
    """In a process of its own, which has loaded nothing yet, with a cache of only what `--build` asked for."""
    name = best_cpu_target().name
    bundle = next(bundle for bundle in backends.select_backend(name).bundles() if bundle.name == name)
    assert mxtile("backends", "--build", name).status == 0
    for artifact in (*bundle.kernels, *bundle.companions):
        shutil.copytree(artifact.cached(), tmp_path / "cache" / artifact.cached().name)
    write_checkpoint(tmp_path / "source")
    lines = (
        "quantize source -o a.gguf",
        "repack a.gguf -o b.gguf --layout cpu",
        f"run b.gguf -p a -n 1 --backend {name}",
    )
    script = (
        "import sys; from mxtile.native import build; from mxtile.cli.main import execute;"
        "build.zig_version = lambda: None; sys.exit(any(execute(line.split()) for line in sys.argv[1:]))"
    )
    environment = os.environ | {"MXTILE_CACHE": str(tmp_path / "cache")}
    assert subprocess.run([sys.executable, "-c", script, *lines], cwd=tmp_path, env=environment).returncode == 0
