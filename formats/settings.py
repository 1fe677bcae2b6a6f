"""Checked access to a model's hyperparameters, in config.json or in a GGUF's metadata."""

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Floats
from mxtile.system.errors import MxtileError

MAX_COUNT = (1 << 31) - 1
_F32 = np.finfo(np.float32)


class Watched(Mapping[str, Any]):
    """A mapping that records which keys were read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class Settings:
    """Typed access to keys. An absent or null key takes the default, and is an error if there is no default.

    A GGUF may give a number or a flag as a list with an entry for each layer. The entries must be equal.
    """

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""
    """The prefix of every key, such as `llama.`."""

    def get(self, key: str, default: Any = None) -> Any:
        found = self.values.get(self.prefix + key)
        return default if found is None else found.item() if isinstance(found, np.generic) else found

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        missing = {self.prefix + key: value for key, value in defaults.items() if self.get(key) is None}
        return replace(self, values={**self.values, **missing})

    def _wrong(self, key: str, wanted: str) -> MxtileError:
        found = "is missing" if self.get(key) is None else f"is {self._shown(key)}"
        return MxtileError(f"{self.path}: {self.prefix}{key} {found}, and should be {wanted}. Get an intact copy")

    def _shown(self, key: str) -> str:
        return reprlib.repr(found[:16].tolist() if isinstance(found := self.get(key), np.ndarray) else found)

    def unsupported(self, key: str, supported: str) -> MxtileError:
        found = f"{self.prefix}{key} = {self._shown(key)}"
        return MxtileError(f"{self.path}: {found} is not supported; mxtile implements {supported}")

    def _single(self, key: str, default: Any) -> Any:
        if not isinstance(found := self.get(key, default), np.ndarray) or not found.size:
            return found
        if len(np.unique(found)) > 1:
            raise self.unsupported(key, "the same value in every layer")
        return found[0].item()

    def count(self, key: str, default: int | None = None, *, least: int = 1, limit: limits.Limit | None = None) -> int:
        found = self._single(key, default)
        if isinstance(found, float) and found.is_integer():
            found = int(found)
        if type(found) is not int or not least <= found <= MAX_COUNT:
            raise self._wrong(key, f"a whole number from {least} to {MAX_COUNT}")
        return limit.check(found, f"{self.path}, by {self.prefix}{key},") if limit else found

    def counts(
        self, key: str, layers: int, default: int | None = None, *, limit: limits.Limit | None = None
    ) -> list[int]:
        """Each layer's count. In a list they may differ, and be 0."""
        if not isinstance(found := self.get(key), np.ndarray):
            return [self.count(key, default, limit=limit)] * layers
        if len(found) < layers:
            raise self._wrong(key, f"a list for {layers} layers")
        for entry in np.unique(found):
            replace(self, values={self.prefix + key: entry}).count(key, least=0, limit=limit)
        return [int(entry) for entry in found[:layers]]

    def integers(self, key: str, length: int) -> tuple[int, ...]:
        """A list of whole numbers of any size in a GGUF."""
        if not isinstance(found := self.get(key), np.ndarray) or found.dtype.kind not in "iu" or len(found) != length:
            raise self._wrong(key, f"a list of {length} whole numbers")
        return tuple(found.tolist())

    def numbers(self, key: str, length: int) -> Floats:
        """A list of positive numbers in a config."""
        if not isinstance(found := self.get(key), list) or len(found) != length:
            raise self._wrong(key, f"a list of {length} numbers")
        return np.array([replace(self, values={self.prefix + key: entry}).number(key) for entry in found], np.float32)

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number within F32's range, rounded to F32 as a GGUF stores it."""
        found = self._single(key, default)
        if type(found) not in (int, float) or not float(_F32.tiny) <= found <= float(_F32.max):
            raise self._wrong(key, "a positive number")
        return float(np.float32(found))

    def number_if_set(self, key: str, default: float) -> float:
        """Reads a positive number like `number`, but 0 also selects the default."""
        found = self._single(key, default)
        return default if isinstance(found, int | float) and found == 0 else self.number(key, default)

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(found := self._single(key, default), int) or found not in (0, 1):
            raise self._wrong(key, "true or false")
        return bool(found)

    def text(self, key: str, default: str | None = None) -> str:
        """A short string, such as a name."""
        if not isinstance(found := self.get(key, default), str):
            raise self._wrong(key, "a string")
        limits.NAME_LENGTH.check(len(found), f"{self.path}: {self.prefix}{key}")
        return found

    def table(self, key: str) -> Mapping[str, Any]:
        if not isinstance(found := self.get(key, {}), Mapping):
            raise self._wrong(key, "an object")
        return found
