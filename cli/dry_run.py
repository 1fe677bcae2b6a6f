"""`--dry-run` of `run` and `serve`."""

import logging
from typing import TYPE_CHECKING

from mxtile.cli import output

if TYPE_CHECKING:
    from mxtile.runtime.engine_options import EngineOptions
    from mxtile.runtime.model import Model
    from mxtile.runtime.serving.service import Capacity

log = logging.getLogger(__name__)


def print_placement(model: "Model", engine: "EngineOptions", spec: str, size: "int | Capacity", as_json: bool) -> None:
    """`size` is the context of one sequence, or what a server is to hold."""
    from mxtile.runtime.serving.service import service_limits
    from mxtile.runtime.speculation.method import Method

    method = Method(spec, model)
    backend = engine.select_backend(method.programs(engine.threads))
    limits = engine.limits(size) if isinstance(size, int) else service_limits(method, engine, size, backend)
    parts = (placement := method.placement(backend, engine, limits)).parts
    if placement.shortage:
        log.warning("All of %s runs on the CPU: %s", model.file.path, placement.shortage)
    if as_json:
        output.print_json(
            {"backend": backend.name, "context": limits.context, "placement": [one._asdict() for one in parts]}
        )
        return
    rows = [[part.what, part.where, output.human_bytes(part.bytes)] for part in parts]
    output.print_table(["part", "place", "memory"], rows, right=[2])
    output.print_text(f"With a context of {limits.context} tokens; {backend.name}")
