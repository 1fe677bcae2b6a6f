"""Which kernels a target's `passed_on` covers. The rest have run only in the emulator."""

from mxtile.native.ops import Attention, Embed, Experts, Gated, KeepOutputs, Norm, Op, Project
from mxtile.native.program import Program

PROVEN_ACTIVATIONS = (None, "bf16")
PROVEN_PART = "with BF16 activations, except the ops of Qwen3.5 and Gemma 3"


def _has_passed(op: Op) -> bool:
    match op:
        case Norm():
            return not op.accumulate
        case Gated():
            return op.activation == "silu"
    return isinstance(op, Embed | Project | Attention | Experts | KeepOutputs)


def has_passed_on_hardware(program: Program) -> bool:
    return all(map(_has_passed, program.ops))
