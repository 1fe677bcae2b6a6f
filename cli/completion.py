"""Shell completion for option values. Where nothing is offered, the shell completes file names."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

Completer = Callable[[str], list[str]]

_PLAIN_NAME = re.compile(r"\w[\w.+-]*")
"""File names that are safe to offer: bash inserts completions unquoted, and zsh evaluates them."""


def _matching(words: Iterable[str], files: str, incomplete: str) -> list[str]:
    """The matching words, plus matching files of the working folder, which a shell omits once it gets any word."""
    if not (found := [word for word in words if word.startswith(incomplete)]):
        return []
    names = (path.name for path in Path().glob(incomplete + files) if path.is_file())
    return found + sorted(filter(_PLAIN_NAME.fullmatch, names))


def words_or_files(*words: str, files: str) -> Completer:
    """`files` is a pattern such as `*.gguf`."""
    return lambda incomplete: _matching(words, files, incomplete)


def comma_list(*words: str) -> Completer:
    def complete(incomplete: str) -> list[str]:
        return [incomplete[: incomplete.rfind(",") + 1] + word for word in words]

    return complete


def recipes(incomplete: str) -> list[str]:
    from mxtile.recipes.planning.recipe import preset_names

    return _matching(preset_names(), "*.toml", incomplete)


def targets() -> list[str]:
    from mxtile.native.backends import BACKENDS

    names = (name for backend in BACKENDS for bundle in backend.bundles() for name in (backend.name, bundle.name))
    return ["all", *dict.fromkeys(names)]
