"""The choices of where and how a model runs, which every command that runs one takes."""

import logging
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

log = logging.getLogger(__name__)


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
        backend = select_backend(
            name,
            activation_dtype=self.activation_dtype,
            programs=programs,
            cache_type=self.cache_type,
            cpu=self.gpu_layers == 0,
        )
        if self.gpu_layers and backend.is_cpu:
            log.warning("--gpu-layers %d has no effect, as no GPU is used. See `mxtile backends`", self.gpu_layers)
        return backend
