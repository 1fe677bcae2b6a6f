"""What rounding, calibration, planning, repacking and verifying need to know of a quantized format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from mxtile.formats.arrays import Blocks, Bytes, Codes, Floats, Indices, Scales
from mxtile.formats.quant.layouts import BlockLayout


@dataclass(frozen=True)
class Metric:
    """A Hessian, factored for error feedback: taken in `order`, errors e cost the sum of `costs` x (e `feedback`)^2."""

    order: Indices
    costs: Floats
    feedback: Floats | None = None
    """Unit upper triangular; None stands for the identity."""

    def __post_init__(self) -> None:
        assert len(self.costs) == len(self.order) and (self.feedback is None or len(self.feedback) == len(self.order))


class Codec(ABC):
    """Turns blocks of weights into codes and scales, and back. Its layouts turn those into bytes, and back."""

    name: str
    layouts: tuple[BlockLayout, ...]
    block: int
    """How many weights of a row are coded together. For a K-quant that is the super-block."""
    group = 1
    """How many neighbouring weights one entry of a codebook holds: a power of two."""
    bits: float
    """The bits of a weight's code, by which recipes rank formats."""
    largest: float
    """The largest magnitude that a block can hold."""
    scale_dtype: np.dtype[Any]
    """All that a block has beside its codes. It may be a record, as of a super-block's scales and minimums."""
    has_kernels = False
    """Without kernels, the engines convert the format to Q8_0 when they load it."""
    needs_calibration = True

    @abstractmethod
    def decode(self, codes: Codes, scales: Scales) -> Floats:
        """The weights, which need not be finite, for codes [rows, columns] and scales [rows, blocks]."""

    @abstractmethod
    def candidate_scales(self, values: Floats, importance: Floats) -> Scales:
        """The scales worth trying, [candidates, blocks], for values [blocks, block] and each column's importance."""

    @abstractmethod
    def nearest(self, values: Floats, scales: Scales, columns: Indices, importance: Floats) -> tuple[Codes, Floats]:
        """The best codes under `scales`, and their weights, for values [candidates, blocks, len(columns)].

        `columns` are whole groups of a block. Each weight has a byte of code, so a group's bytes can hold a wide index.
        """

    def fit(self, values: Floats, metric: Metric | None = None) -> Blocks:
        """The best codes and scales for finite values [rows, columns], under the `metric` of one block's errors.

        Each block is rounded under every candidate scale, error feedback included, and the least loss wins.
        """
        metric = metric or Metric(np.arange(self.block), np.ones(self.block, np.float32))
        blocks, order, costs = values.reshape(-1, self.block), metric.order, metric.costs
        scales = self.candidate_scales(blocks, costs[np.argsort(order)])
        targets = np.tile(blocks[:, order], (len(scales), 1, 1))
        codes, losses = np.empty(targets.shape, np.uint8), np.zeros(scales.shape)
        step = self.block if metric.feedback is None else self.group
        for now in (slice(start, start + step) for start in range(0, self.block, step)):
            codes[..., order[now]], rounded = self.nearest(targets[..., now], scales, order[now], costs[now])
            losses += np.square(targets[..., now] - rounded, dtype=np.float64) @ costs[now]
            if metric.feedback is not None:
                targets[..., now.stop :] += (blocks[:, order[now]] - rounded) @ metric.feedback[now, now.stop :]
        best = losses.argmin(axis=0), np.arange(len(blocks))
        return codes[best].reshape(values.shape), scales[best].reshape(len(values), -1)

    def damage(self, layout: BlockLayout, body: Bytes, rows: int, columns: int) -> str | None:
        """Describes any number in these bytes that no quantizer writes, for `inspect --verify`."""
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(self.decode(*layout.unpack(body, rows, columns))).all()
        return None if is_finite else "holds NaN or infinity"
