"""Which ops GPUs have kernels for. The others run on the CPU, between them."""

from collections.abc import Iterable

from mxtile.native import ops

PADDED_HEAD_SIZES = (64, 128, 256)
GENERAL_HEAD_SIZES = (*PADDED_HEAD_SIZES, 512, 576)
"""Those of the general attention kernels."""


def is_plain(op: ops.Attention) -> bool:
    """Whether the tuned kernels take it. The general ones take any other."""
    has_options = op.sinks is not None or op.rope.magnitude != 1 or op.soft_cap or op.temperature
    return not (has_options or op.cache_of or op.blocks) and op.value_size == op.head_size <= PADDED_HEAD_SIZES[-1]


def _has_kernel(op: ops.Op) -> bool:
    """A table of n-grams is far too large for a card, and a token reads only a few rows."""
    if isinstance(op, ops.Attention):
        return op.head_size <= GENERAL_HEAD_SIZES[-1]
    if isinstance(op, ops.Indexer):
        return op.key.width <= PADDED_HEAD_SIZES[-1]
    return not isinstance(op, ops.EmbedNgrams)


def cpu_only(all_ops: Iterable[ops.Op]) -> set[ops.Op]:
    return {op for op in all_ops if not _has_kernel(op)}
