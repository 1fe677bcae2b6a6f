"""Remembers which models a card has passed or failed, so that `--backend auto` tries each once."""

import hashlib
import json
import logging
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from mxtile.native.build import BuildFailure
from mxtile.native.gpu import model_trial
from mxtile.native.gpu.drivers.device import Device
from mxtile.native.gpu.drivers.driver import OutOfMemory
from mxtile.native.gpu.proof import kernels_hash
from mxtile.native.operands import Weight
from mxtile.native.program import Program
from mxtile.system.cache_folder import cache_root
from mxtile.system.errors import MxtileError
from mxtile.system.temporary_files import locked, temporary

SAMPLED_WEIGHTS, SAMPLED_BYTES = 16, 1024
UNFINISHED = "the trial never ended, so it hung or crashed"

Verdict = dict[str, Any]

log = logging.getLogger(__name__)


def _folder() -> Path:
    return cache_root() / "gpu-trials"


def _model_hash(program: Program) -> str:
    """Of the ops, the weights' types and shapes, and some of their bytes. It says nothing of the file's name."""
    weights = program.operands(Weight)
    shapes = [(one.layout.gguf_type, one.experts, one.rows, one.columns) for one in weights]
    digest = hashlib.sha256(repr(([op.kind for op in program.ops], shapes)).encode())
    for weight in weights[:: max(len(weights) // SAMPLED_WEIGHTS, 1)]:
        digest.update(weight.data[-SAMPLED_BYTES:].tobytes())
    return digest.hexdigest()[:16]


def _read(path: Path) -> Verdict | None:
    with suppress(OSError, ValueError):
        if isinstance(verdict := json.loads(path.read_bytes()), dict) and {"failure", "extent"} <= verdict.keys():
            return verdict
    return None


def _write(path: Path, verdict: Verdict) -> None:
    with suppress(OSError):  # Then the model is tried each time.
        path.write_text(json.dumps(verdict), "utf-8")


def _try(device: Device, part: model_trial.TrialPart, subject: Verdict, path: Path) -> Verdict:
    """A crash or a kill leaves the verdict unfinished. Ctrl-C, and errors that say nothing of the card, leave none."""
    log.info("Checking %s against the CPU on this model (once)", device.name)
    with temporary(path):
        _write(path, subject | {"failure": UNFINISHED})
        try:
            verdict = subject | {"failure": None, "errors": model_trial.try_model(device, part)}
        except (OutOfMemory, BuildFailure):
            raise
        except MxtileError as error:
            verdict = subject | {"failure": str(error)}
    _write(path, verdict)
    return verdict


def _proves_more(extent: list[int], tried: list[int]) -> bool:
    """Free memory varies from run to run, so only the first experts or twice the ops are worth another trial."""
    has_experts, had_experts = extent[0] > 0, tried[0] > 0
    return has_experts > had_experts or (has_experts == had_experts and extent[1] >= 2 * tried[1])


def require_pass(device: Device, program: Program) -> bool:
    """Raises MxtileError unless the card has passed with about as much of the model as it now has room for.

    Returns whether that included experts.
    """
    part = model_trial.fitting_part(device, program)
    subject = {
        "card": device.name,
        "driver": device.driver_version,
        "kernels": kernels_hash(device.target),
        "model": _model_hash(program),
    }
    path = _folder() / f"{hashlib.sha256(repr(subject).encode() + device.identity).hexdigest()[:16]}.json"
    with ExitStack() as stack:
        with suppress(OSError):  # Another process may be trying the same.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(path.with_suffix(".lock")))
        verdict = _read(path)
        if not verdict or (not verdict["failure"] and _proves_more(part.extent, verdict["extent"])):
            try:
                verdict = _try(device, part, subject | {"extent": part.extent}, path)
            finally:
                if verdict:  # A repeat that came to no verdict leaves the earlier one.
                    _write(path, verdict)
    if failure := verdict["failure"]:
        raise MxtileError(
            f"{failure}. Please send us what `mxtile backends --report` prints. To try again, delete {path}"
        )
    return bool(verdict["extent"][0])


def all_verdicts() -> list[Verdict]:
    return [verdict for path in sorted(_folder().glob("*.json")) if (verdict := _read(path))]
