from pathlib import Path
from types import SimpleNamespace

import pytest

from mxtile.native import backends
from mxtile.native.build import Artifact


def made_up_backend(name, obstacle, *targets):
    artifacts = {target: Artifact(target, [], [], lambda folder: (folder / "code").touch()) for target in targets}
    return SimpleNamespace(
        name=name,
        description="made up",
        obstacle=lambda: obstacle,
        is_automatic=lambda: not obstacle,
        artifacts=lambda: artifacts,
    )


@pytest.fixture
def made_up(monkeypatch, tmp_path):
    monkeypatch.setenv("MXTILE_CACHE", str(tmp_path))
    table = (made_up_backend("far", "no device", "far1", "far2"), made_up_backend("near", None, "near"))
    monkeypatch.setattr(backends, "BACKENDS", table)


def test_the_real_ones(mxtile):
    listed = mxtile("backends", "--json").json()["backends"]
    assert [entry["name"] for entry in listed if entry["default"]] == [backends.select_backend().name]
    assert "scalar" in [entry["name"] for entry in listed if entry["available"]]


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


def test_an_unknown_target(mxtile, made_up):
    status, _, err = mxtile("backends", "--build", "abacus")
    assert (status, "abacus; choose all or one of far, far1, far2, near" in err) == (1, True)
