"""The shape of the source tree: which way imports point, and what is packaged."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ("cli", "api", "recipes", "runtime", "native", "formats", "system")
ORACLES = {"torch", "transformers", "tests"}
OS_MODULES = {"fcntl", "filelock", "mmap", "msvcrt", "psutil", "resource", "select", "termios", "winreg"}


def imports(path):
    """The dotted names that a file imports anywhere, inside functions too."""
    package = ["mxtile", *path.relative_to(ROOT).parent.parts]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from ([*start, *module, alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    above = LAYERS[: LAYERS.index(layer)]
    barred = ORACLES if layer == "cli" else ORACLES | {"typer", "rich"}
    found = [(path, name) for path in (ROOT / layer).rglob("*.py") for name in imports(path)]
    wrong = [(path, name) for path, name in found if name[0] in barred or (name[0] == "mxtile" and name[1] in above)]
    assert found
    assert not wrong


def test_only_system_uses_modules_that_differ_between_operating_systems():
    files = [path for layer in LAYERS[:-1] for path in (ROOT / layer).rglob("*.py")]
    users = {path.relative_to(ROOT).as_posix() for path in files for name in imports(path) if name[0] in OS_MODULES}
    assert files and not users


def test_only_system_and_one_c_file_ask_which_system_this_is():
    asks = re.compile(r"sys\.platform|os\.name|_WIN32|__APPLE__|__linux__")
    files = [path for layer in LAYERS[:-1] for path in (ROOT / layer).rglob("*") if path.suffix in (".py", ".c", ".h")]
    assert [path for path in files if asks.search(path.read_text(encoding="utf-8"))] == [ROOT / "native" / "system.c"]


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    assert set(listed) == {".".join(("mxtile", *folder.parts)) for folder in folders}
