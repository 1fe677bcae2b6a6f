"""`mxtile backends`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from mxtile.cli import completion, options, output
from mxtile.system.errors import MxtileError

if TYPE_CHECKING:
    from mxtile.native.backends import Backend
    from mxtile.native.bundles import Bundle


def _chosen(choice: str) -> list["Bundle"]:
    """The kernel bundles that `--build` selects: one target, a back end's targets, or all."""
    from mxtile.native.backends import BACKENDS

    offered = [(backend.name, bundle) for backend in BACKENDS for bundle in backend.bundles()]
    found = [bundle for name, bundle in offered if choice in ("all", name, bundle.name)]
    if not found:
        known = ", ".join(completion.targets()[1:])
        raise MxtileError(f"there is no target called {choice}; choose all or one of {known}")
    return found


def _describe(backend: "Backend", automatic: "Backend") -> dict[str, Any]:
    obstacle = backend.obstacle()
    return {
        "name": backend.name,
        "description": backend.description,
        "available": obstacle is None,
        "reason": obstacle,
        "target": None if obstacle else backend.target_name,
        "default": backend is automatic,
        "targets": [{"name": one.name, "built": one.is_built(), "tested": one.proof} for one in backend.bundles()],
    }


def _row(record: dict[str, Any]) -> list[str]:
    state = "default" if record["default"] else "available" if record["available"] else "unavailable"
    state += f" ({record['target']})" if record["target"] not in (None, record["name"]) else ""
    return [record["name"], state, record["description"]]


def _target_rows(record: dict[str, Any]) -> list[list[str]]:
    return [[one["name"], record["name"], "yes" if one["built"] else "no", one["tested"]] for one in record["targets"]]


def command(
    build: Annotated[
        str | None,
        typer.Option(
            "--build",
            metavar="TARGET|all",
            autocompletion=completion.targets,
            help="Compile kernels into the cache now, not at first use.",
        ),
    ] = None,
    report: Annotated[
        bool, typer.Option("--report", help="Check every kernel on this machine's GPUs, and print the result as JSON.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """List the back ends that run here, or build their kernels.

    \b
    Examples:
      mxtile backends --build all
      mxtile backends --report > report.json
    """
    from mxtile.native.backends import BACKENDS, select_backend
    from mxtile.system.cache_folder import cache_root

    chosen = [] if build is None else _chosen(build)
    built = {bundle.name: bundle.build() for bundle in chosen}
    if report:
        from mxtile.native.gpu.backend import GpuBackend
        from mxtile.native.gpu.report import gpu_report

        return output.print_json(gpu_report([backend for backend in BACKENDS if isinstance(backend, GpuBackend)]))
    automatic = select_backend()
    records = [_describe(backend, automatic) for backend in BACKENDS]
    if as_json:
        output.print_json({"backends": records, "cache": cache_root(), "built": built})
        return
    output.print_table(["backend", "state", "description"], [_row(record) for record in records])
    output.print_text("")
    output.print_table(["target", "backend", "built", "tested"], [row for one in records for row in _target_rows(one)])
    reasons = [f"{record['name']} is unavailable: {record['reason']}" for record in records if record["reason"]]
    output.print_text("\n".join(["", *reasons, f"Kernel cache: {cache_root()}"]))
