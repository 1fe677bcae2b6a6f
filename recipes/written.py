"""What `quantize` and `repack` report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mxtile.formats.model import TensorInfo, bits_per_weight


@dataclass(frozen=True)
class Change:
    """What happened to a tensor of the source."""

    source_format: str
    source_bytes: int | None
    """The size in the source, known only when a GGUF is repacked."""
    note: str
    """Why it is not stored as asked, and what it lost."""
    exact: bool
    """Whether every weight has the value that it had."""
    layout_error: float = 0.0
    """The largest change to a weight that the layout caused."""
    error: float | None = None
    """The root mean square of the rounding errors over that of the weights. A dry run does not know it."""
    divergence: float | None = None
    """What calibration estimates the tensor to add to the mean KL divergence."""


@dataclass(frozen=True)
class Written:
    files: Mapping[Path, int]
    """The size of the file, or of each part of a split one."""
    tensors: Sequence[TensorInfo]
    changes: Mapping[str, Change]
    """Keyed by tensor name. A newly added scale tensor has no entry."""
    obstacles: Mapping[str, str | None] = field(kw_only=True)
    """For `mxtile`, `llama.cpp` and `ollama`, why it would refuse the file or compute something else, if it would."""

    @property
    def output(self) -> Path:
        return next(iter(self.files))

    @property
    def bytes(self) -> int:
        return sum(self.files.values())

    @property
    def loads_in(self) -> list[str]:
        return [program for program, obstacle in self.obstacles.items() if obstacle is None]

    @property
    def bits_per_weight(self) -> float:
        return bits_per_weight(self.tensors)

    @property
    def inexact(self) -> list[str]:
        return [name for name, change in self.changes.items() if not change.exact]


def name_some(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
