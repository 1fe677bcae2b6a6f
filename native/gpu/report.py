"""What we need to know from someone whose card has not been tested. It holds no path and no model's name."""

import platform
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from mxtile.native.gpu.backend import GpuBackend
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.proof import kernels_hash, proof_of
from mxtile.native.gpu.selfcheck import check_everything
from mxtile.native.gpu.verdicts import all_verdicts
from mxtile.system.errors import MxtileError


def _card(device: Device) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "name": device.name,
        "target": device.target.name,
        "driver": device.driver_version,
        "integrated": device.is_integrated,
        "multiprocessors": device.multiprocessors,
        "shared_memory_bytes": device.shared_limit,
        "kernels": kernels_hash(device.target),
        "tested": proof_of(device.target),
        "checks": (checks := []),
        "failure": None,
    }
    try:
        device.enter()
        facts["memory_bytes"] = device.free_memory()[1]
        for name, error, has_passed in check_everything(device):
            checks.append({"name": name, "error": error, "passed": has_passed})
    except MxtileError as error:  # After a kernel's fault, the driver fails every call.
        facts["failure"] = str(error)
    return facts


def gpu_report(backends: Sequence[GpuBackend]) -> dict[str, Any]:
    obstacles = {backend: backend.obstacle() for backend in backends}
    return {
        "mxtile": version("mxtile"),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "unavailable": {backend.name: why for backend, why in obstacles.items() if why},
        "cards": [_card(card.device) for backend, why in obstacles.items() if not why for card in backend.all_cards],
        "trials": all_verdicts(),
    }
