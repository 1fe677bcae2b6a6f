"""The part of the CPU engine that one model needs, which compiles several times as fast as the whole."""

from collections.abc import Iterable
from dataclasses import dataclass

from mxtile.native.operands import Weight
from mxtile.native.ops import Op
from mxtile.native.program import operands

OPTIONAL_SOURCES = {
    "convolution.c": {"convolution"},
    "delta_net.c": {"delta_net"},
    "experts.c": {"experts"},
    "indexer.c": {"indexer"},
    "peaks.c": set(),
    "routing.c": {"experts", "route"},
    "state_space.c": {"state_space"},
    "streams.c": {"mix_streams", "inject", "match_streams"},
}
"""The files that only some kinds of op need."""


def storage_of(weight: Weight) -> str:
    return f"{weight.format.name}_{weight.layout.name}"


@dataclass(frozen=True)
class Selection:
    storages: frozenset[str]
    kinds: frozenset[str]

    @classmethod
    def of(cls, ops: Iterable[Op]) -> "Selection":
        ops, optional = tuple(ops), set().union(*OPTIONAL_SOURCES.values())
        storages = frozenset(storage_of(weight) for weight in operands(ops, Weight))
        return cls(storages, frozenset(op.kind for op in ops) & optional)

    def needs(self, source: str) -> bool:
        return source not in OPTIONAL_SOURCES or bool(OPTIONAL_SOURCES[source] & self.kinds)

    def flags(self) -> list[str]:
        """Defines selection.h's masks."""
        return [
            f"-DMX_{mask}=({'|'.join(['0ull', *(f'MX_BIT(MX_{name.upper()})' for name in sorted(names))])})"
            for mask, names in (("STORAGES", self.storages), ("OPS", self.kinds))
        ]
