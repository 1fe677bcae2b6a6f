"""The samples of a stage's batches, and what they add up to. On a cluster, the samples stay with the workers."""

from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

import numpy as np

from mxtile.formats.arrays import Bytes
from mxtile.recipes.calibration.moments import Inputs, Outputs, Sample, Side, Spilled, Totals, names_of
from mxtile.recipes.parallel import Task, Workers
from mxtile.system.file_io import write_at

RESIDENT_BYTES = 512 << 20
"""Samples beyond this much go to a scratch file."""


class Statistics:
    def __init__(self, scratch: BinaryIO, workers: Workers) -> None:
        self._scratch, self._workers = scratch, workers
        self._resident = self._spilled = 0
        self._carried: list[Sample] = []
        self.samples: list[Task[Sample] | Sample] = []
        self.totals = Totals()

    def _spill(self, sample: Sample) -> None:
        for part, rows in sample.rows.items():
            assert isinstance(rows, np.ndarray)
            self._resident += rows.nbytes
            if self._resident > RESIDENT_BYTES:
                write_at(self._scratch.fileno(), self._spilled, rows.reshape(-1).view(np.uint8))
                sample.rows[part] = Spilled(self._scratch, self._spilled, rows.shape)
                self._spilled += rows.nbytes

    def add(self, sample: Task[Sample], totals: Totals) -> None:
        """Batches must be added in order, so that the sums do not depend on the threads."""
        self.samples.append(sample)
        self.totals.add(totals)
        if self._workers.is_local:
            self._spill(sample.result())

    def forget(self, names: Collection[str]) -> None:
        """Drops these matrices' samples. Only a tied head's stay, to be continued at the embedding."""
        staying = {side for side in self.totals.tokens if not any(name in names for name in names_of(side))}
        self.totals = self.totals.of(staying)
        samples = (each if isinstance(each, Sample) else each.result() for each in self.samples if staying)
        self._carry([sample.of(staying) for sample in samples])

    def _carry(self, samples: list[Sample]) -> None:
        self._carried = [sample for sample in samples if sample.rows]
        self.samples, self._resident, self._spilled = list(self._carried), 0, 0

    def facts(self) -> dict[str, Any]:
        """The JSON part of the state after `forget`. Together with `data`, it is all that `restore` needs."""
        shapes = [[(*part, rows.shape) for part, rows in sample.rows.items()] for sample in self._carried]
        return {"totals": {name: list(table.items()) for name, table in vars(self.totals).items()}, "shapes": shapes}

    def data(self) -> Iterator[Bytes]:
        return (sample.read(part).reshape(-1).view(np.uint8) for sample in self._carried for part in sample.rows)

    def restore(self, facts: dict[str, Any], data: Bytes) -> None:
        def side_of(names: Any, *rest: Any) -> Side:
            return Outputs(names, *rest) if isinstance(names, str) else Inputs(tuple(names), *rest)

        for name, table in vars(self.totals).items():
            table.update({side_of(*key): value + 0 for key, value in facts["totals"][name]})
        samples = [Sample(()) for _ in facts["shapes"]]
        for sample, parts in zip(samples, facts["shapes"], strict=True):
            for side, start, (rows, columns) in parts:
                own, data = np.split(data, [2 * rows * columns])
                sample.rows[side_of(*side), start] = own.copy().view(np.uint16).reshape(rows, columns)
        self._carry(samples)
