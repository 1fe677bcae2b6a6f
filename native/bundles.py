"""Builds several entries of the kernel cache at once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from mxtile.native.build import MOST_COMPILERS, Artifact
from mxtile.system.threads import default_threads

Item = TypeVar("Item")
Built = TypeVar("Built")

ONLY_EMULATED = "only emulated: it has not passed on hardware"


def in_parallel(build: Callable[[Item], Built], items: Iterable[Item]) -> list[Built]:
    """Runs several compilers at once. A failure or Ctrl-C does not wait for the others."""
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(min(default_threads(), MOST_COMPILERS))
    try:
        return list(pool.map(build, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def get_all(artifacts: Sequence[Artifact]) -> list[Path]:
    """The artifacts' cache folders. Missing ones are built in parallel."""
    folders = [artifact.cached() for artifact in artifacts]
    if folders.count(None) < 2:
        return [folder or artifact.get() for folder, artifact in zip(folders, artifacts, strict=True)]
    return in_parallel(Artifact.get, artifacts)


@dataclass(frozen=True)
class Bundle:
    """All that a machine needs in order to use one target without zig."""

    name: str
    kernels: Sequence[Artifact]
    companions: Sequence[Artifact]
    """The other libraries that commands need, such as the scale search and the packing."""
    proof: str
    """How far the kernels have been tested."""

    def is_built(self) -> bool:
        return all(artifact.cached() for artifact in self.kernels)

    def build(self) -> Path:
        """Builds whatever is missing, and returns the first kernel's cache folder."""
        return get_all([*self.kernels, *self.companions])[0]
