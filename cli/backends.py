"""`mxtile backends`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from mxtile.cli import options, output
from mxtile.formats.errors import MxtileError

if TYPE_CHECKING:
    from mxtile.native.backends import Backend
    from mxtile.native.build import Artifact


def _chosen(choice: str) -> dict[str, "Artifact"]:
    """The artifacts that `--build` means: one target's, one back end's or all."""
    from mxtile.native.backends import BACKENDS

    offered = [(backend.name, *item) for backend in BACKENDS for item in backend.artifacts().items()]
    found = {target: artifact for name, target, artifact in offered if choice in ("all", name, target)}
    if not found:
        known = ", ".join(dict.fromkeys(word for name, target, _ in offered for word in (name, target)))
        raise MxtileError(f"this machine cannot build a target called {choice}; choose all or one of {known}")
    return found


def _describe(backend: "Backend", automatic: "Backend") -> dict[str, Any]:
    from mxtile.native.backends import target_name

    obstacle = backend.obstacle()
    return {
        "name": backend.name,
        "description": backend.description,
        "available": obstacle is None,
        "reason": obstacle,
        "target": None if obstacle else target_name(backend),
        "default": backend is automatic,
        "targets": [{"name": name, "built": bool(artifact.cached())} for name, artifact in backend.artifacts().items()],
    }


def _row(record: dict[str, Any]) -> list[str]:
    state = "default" if record["default"] else "available" if record["available"] else "unavailable"
    state += f" ({record['target']})" if record["target"] not in (None, record["name"]) else ""
    built = ", ".join(target["name"] for target in record["targets"] if target["built"])
    return [record["name"], state, built or "-", record["description"]]


def command(
    build: Annotated[
        str | None,
        typer.Option("--build", metavar="TARGET|all", help="Compile kernels into the cache now, not at first use."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the back ends and which of them run here, or build their kernels.

    \b
    Example:
      mxtile backends --build all
    """
    from mxtile.native.backends import BACKENDS, select_backend
    from mxtile.native.build import cache_root

    chosen = {} if build is None else _chosen(build)
    built = {target: artifact.get_with_companions() for target, artifact in chosen.items()}
    automatic = select_backend()
    records = [_describe(backend, automatic) for backend in BACKENDS]
    if as_json:
        output.print_json({"backends": records, "cache": cache_root(), "built": built})
        return
    output.print_table(["backend", "state", "built", "description"], [_row(record) for record in records])
    reasons = [f"{record['name']} is unavailable: {record['reason']}" for record in records if record["reason"]]
    output.print_text("\n".join(["", *reasons, f"Kernel cache: {cache_root()}"]))
