"""Which ops GPUs have kernels for. The others run on the CPU, between them."""

from collections.abc import Iterable

from mxtile.native import ops

MAX_HEAD_SIZE = 256
ACTIVATIONS = ("silu", "gelu", "sigmoid")


def _has_kernel(op: ops.Op) -> bool:
    match op:
        case ops.Attention():
            is_plain = (
                op.sinks is None
                and op.rope.magnitude == 1
                and not (op.soft_cap or op.temperature or op.cache_of or op.blocks)
            )
            return is_plain and op.value_size == op.head_size <= MAX_HEAD_SIZE
        case ops.Experts():
            has_biases = any(bias is not None for bias in (op.gate_bias, op.up_bias, op.down_bias))
            return op.gate is not None and op.activation == "silu" and op.accumulate and not has_biases
        case ops.Gated():
            return op.gate is not None and op.activation in ACTIVATIONS
        case ops.Gate():
            return op.activation in ACTIVATIONS
        case ops.Norm():
            return op.groups == 1
    return isinstance(op, ops.Embed | ops.Project | ops.Copy | ops.DeltaNet | ops.KeepOutputs | ops.SoftCap)


def cpu_only(all_ops: Iterable[ops.Op]) -> set[ops.Op]:
    """The ops without a kernel, and those whose state they work on."""
    return {each for op in all_ops if not _has_kernel(op) for each in (op, op.keeper)}
