"""Several of the cache's entries at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mxtile.native.build import Artifact
from mxtile.system.threads import default_threads

MOST_COMPILERS = 8
ONLY_EMULATED = "only emulated: it has not passed on hardware"


def get_all(artifacts: Sequence[Artifact]) -> list[Path]:
    """Their folders. Those that are missing are built side by side."""
    folders = [artifact.cached() for artifact in artifacts]
    if folders.count(None) < 2:
        return [folder or artifact.get() for folder, artifact in zip(folders, artifacts, strict=True)]
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(min(default_threads(), MOST_COMPILERS))
    try:
        return list(pool.map(Artifact.get, artifacts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Bundle:
    """All that a machine needs in order to use one target without zig."""

    name: str
    kernels: Sequence[Artifact]
    companions: Sequence[Artifact]
    """What the commands use beside the kernels."""
    proof: str
    """How far the kernels have been tested."""

    def is_built(self) -> bool:
        return all(artifact.cached() for artifact in self.kernels)

    def build(self) -> Path:
        """Returns the first of its entries."""
        return get_all([*self.kernels, *self.companions])[0]
