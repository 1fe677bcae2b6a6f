"""The part of native/program.py that has GPU kernels."""

from mxtile.formats.errors import MxtileError
from mxtile.native.gpu.driver import C
from mxtile.native.program import Attention, Embed, Experts, Gated, KeepOutputs, Norm, Op, Program, Project

GpuOp = Embed | Norm | Project | Gated | Attention | Experts | KeepOutputs


def _lacking(op: Op) -> str | None:
    match op:
        case Norm(accumulate=True):
            return "norms that add to the residual stream"
        case Gated() if op.activation != "silu":
            return f"the activation {op.activation}"
        case Project() if len(op.targets) > C.MAX_MATRICES:
            return f"{len(op.targets)} projections at once"
    return None if isinstance(op, GpuOp) else f"the op {type(op).__name__}"


def lacking_for(program: Program) -> str:
    """What the kernels would not compute as it is written, if anything."""
    found = [*map(_lacking, program.ops), "a draft head" if program.given else None]
    return ", ".join(dict.fromkeys(filter(None, found)))


def gpu_ops(program: Program) -> list[GpuOp]:
    """The program's ops, or an error."""
    if lacking := lacking_for(program):
        raise MxtileError(
            f"the cuda back end cannot run this model: it lacks {lacking}. "
            "Choose one for CPUs with --backend; `mxtile backends` lists them"
        )
    return [op for op in program.ops if isinstance(op, GpuOp)]
