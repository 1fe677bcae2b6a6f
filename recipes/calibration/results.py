"""Calibration's results for each tensor, built from plain records of this run or of a resumed one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.recipes.calibration.saved import SavedWork
from mxtile.recipes.calibration.tuning import Tuned
from mxtile.recipes.planning.plan import PlannedTensor
from mxtile.recipes.planning.planner import Surveyed
from mxtile.recipes.rounding.matrices import Matrix, Prepared, RoundingError


@dataclass
class Fallbacks:
    """What calibration could not measure well, by tensor name."""

    unreached_experts: dict[str, list[int]] = field(default_factory=dict)
    seldom_reached_experts: dict[str, list[int]] = field(default_factory=dict)
    dead_channels: dict[str, int] = field(default_factory=dict)
    """The input channels that were never active, summed over the experts that got enough tokens."""
    singular: list[str] = field(default_factory=list)


@dataclass
class Record:
    """The result for one tensor in one format. Every field is JSON-serializable."""

    name: str
    gguf_type: int
    spans: list[tuple[int, int]] = field(default_factory=list)
    """Where the tensor's bytes after its header are saved. Empty if the source's are kept."""
    weight_scales: list[float] = field(default_factory=list)
    input_scales: list[float] = field(default_factory=list)
    error: tuple[float, float, int] = (0.0, 0.0, 0)
    divergence: float = 0.0
    unreached_experts: list[int] = field(default_factory=list)
    seldom_reached_experts: list[int] = field(default_factory=list)
    dead_channels: int = 0
    singular: bool = False


def _converted_rows(tensor: PlannedTensor) -> Iterator[Bytes]:
    matrices = (Matrix(tensor, expert) for expert in range(len(tensor.source_scales)))
    return (matrix.rows(*rows).encode().data for matrix in matrices for rows in matrix.slices())


class Calibrated:
    def __init__(self, tensors: Sequence[PlannedTensor], saved: SavedWork) -> None:
        self._tensors, self._saved = {tensor.key: tensor for tensor in tensors}, saved
        self.folder = saved.folder
        self.prepared: dict[tuple[str, int], Prepared] = {}
        """By `PlannedTensor.key`."""
        self.survey: dict[str, Surveyed] = {}
        self.tuned: dict[Path, Tuned] = {}
        """By the job's output, where tuning paid."""
        self.fallbacks = Fallbacks()

    def _prepared(self, record: Record) -> Prepared:
        tensor, spans = self._tensors[record.name, record.gguf_type], np.array(record.spans, np.int64).reshape(-1, 2)
        if not tensor.kept and spans[:, 1].sum() != tensor.stored_bytes - tensor.layout.header_bytes:
            raise ValueError(f"{tensor.name} has the wrong number of bytes")
        body = partial(_converted_rows, tensor) if tensor.kept else lambda: starmap(self._saved.read, spans.tolist())
        weight, inputs = np.array([record.weight_scales, record.input_scales], np.float32)
        return Prepared(body, weight, inputs, RoundingError(*record.error), float(record.divergence))

    def take(self, fields: Iterable[Mapping[str, Any]]) -> None:
        """Adds `Record`s, given as their fields. A tensor in several formats gets the last one's fallbacks."""
        records = [Record(**each) for each in fields]
        self.prepared |= {(record.name, record.gguf_type): self._prepared(record) for record in records}
        for name, record in {record.name: record for record in records if record.spans}.items():
            for kind in ("unreached_experts", "seldom_reached_experts", "dead_channels"):
                if found := getattr(record, kind):
                    getattr(self.fallbacks, kind)[name] = found
            if record.singular:
                self.fallbacks.singular.append(name)
