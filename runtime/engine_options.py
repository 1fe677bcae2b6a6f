"""The choices of where and how a model runs, which every command that runs one takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from mxtile.formats.limits import DEFAULT_BATCH
from mxtile.runtime.streaming.settings import Streaming
from mxtile.system.threads import default_threads

if TYPE_CHECKING:  # `--help` reads this file, and must not wait for numpy.
    from mxtile.native.backends import Backend
    from mxtile.native.engine import Limits
    from mxtile.native.program import LazyProgram


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    backend_name: str | None = None
    activation_dtype: str | None = None
    threads: int = field(default_factory=default_threads)
    batch: int = DEFAULT_BATCH
    prefetch: int | None = None
    cache_type: str = "f16"
    gpu_layers: int | None = None
    cpu_moe: bool = False
    streaming: Streaming | None = None

    def limits(self, context: int) -> "Limits":
        from mxtile.native.engine import Limits

        return Limits(
            context,
            self.batch,
            self.threads,
            self.prefetch,
            cache_type=self.cache_type,
            gpu_layers=self.gpu_layers,
            cpu_moe=self.cpu_moe,
        )

    def select_backend(self, programs: Sequence["LazyProgram"]) -> "Backend":
        from mxtile.native.backends import select_backend

        name = "auto" if self.backend_name is None else self.backend_name
        return select_backend(name, activation_dtype=self.activation_dtype, programs=programs, cpu=self.gpu_layers == 0)
