"""Which models can be streamed, and which of their tensors."""

from mxtile.formats.model import ModelFile
from mxtile.native.ops import Experts
from mxtile.native.program import Program
from mxtile.runtime.substitution import foreign_types
from mxtile.system.errors import MxtileError


def routed_tensors(program: Program) -> set[str]:
    return {weight.name for op in program.ops if isinstance(op, Experts) for weight in op.weights}


def why_not_streamable(file: ModelFile, program: Program) -> str | None:
    if not routed_tensors(program):
        return "is a dense model: every token needs all its weights, so there are no experts to stream"
    if types := foreign_types(file):
        return f"has tensors in {', '.join(types)}, which are converted in memory. Make it with `mxtile quantize`"
    if routed_tensors(program) - file.tensors.keys():
        return "has fused gate and up experts, which are taken apart in memory. Make it with `mxtile quantize`"
    return None if file.parts else "is not a GGUF"


def require_streamable(file: ModelFile, program: Program) -> None:
    if reason := why_not_streamable(file, program):
        raise MxtileError(f"--moe-stream does not apply: {file.path} {reason}")


def resident_tensors(file: ModelFile, program: Program, with_draft: bool = False) -> dict[str, int]:
    """The size in bytes of each tensor that stays in memory."""
    left_out = routed_tensors(program) | (set() if with_draft else file.draft_tensors)
    left_out |= {table.name for table in program.hashed_tables}
    return {name: tensor.stored_bytes for name, tensor in file.tensors.items() if name not in left_out}
