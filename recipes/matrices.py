"""One matrix of a planned tensor on its way to being rounded, and what is known of a tensor afterwards."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from mxtile.formats.arrays import Bytes, Floats
from mxtile.formats.errors import MxtileError
from mxtile.formats.rows import expert_slices, row_values
from mxtile.native.packing.binding import relay
from mxtile.native.search.binding import Rounded, ScaleSearch
from mxtile.recipes.plan import PlannedTensor
from mxtile.recipes.weight_scale import choose_weight_scale


def sum_of_squares(values: Floats) -> float:
    flat = values.ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


@dataclass(frozen=True)
class RoundingError:
    squared_weights: float = 0.0
    squared_error: float = 0.0
    vanished: int = 0
    """How many of the weights became zero along with all that share their scale."""

    @classmethod
    def of(cls, values: Floats, rounded: Rounded) -> "RoundingError":
        block = rounded.codes.size // rounded.scales.size
        return cls(sum_of_squares(values), rounded.squared_error, rounded.vanished * block)

    def __add__(self, other: "RoundingError") -> "RoundingError":
        return RoundingError(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def relative(self) -> float:
        """The root mean square of the errors, over that of the weights."""
        return math.sqrt(self.squared_error / self.squared_weights) if self.squared_weights else 0.0


@dataclass(frozen=True)
class Prepared:
    """A tensor that calibration has dealt with."""

    body: Sequence[Callable[[], Bytes]]
    """Each reads the next piece of the bytes after the header."""
    weight_scales: Floats
    input_scales: Floats
    error: RoundingError
    divergence: float
    """What it is estimated to add to the mean KL divergence."""


@dataclass(frozen=True)
class Matrix:
    """A dense tensor, or one expert."""

    tensor: PlannedTensor
    expert: int
    weight_scale: float = 1.0

    def slices(self) -> Iterator[tuple[int, int]]:
        return expert_slices(self.tensor.shape, self.expert)

    def values(self, start: int, stop: int) -> Floats:
        values, scale = row_values(self.tensor.source, start, stop), self.tensor.source_scales[self.expert]
        return values if scale == 1 else values * scale

    def relaid(self, start: int, stop: int) -> Bytes:
        """Rows of a tensor that is kept, in the planned layout."""
        source = self.tensor.source
        return relay(source.layout, self.tensor.layout, source.rows(start, stop), stop - start, source.shape[-1])

    def not_finite(self) -> MxtileError:
        name, origins = self.tensor.name, self.tensor.source.origins
        origin = origins[self.expert % len(origins)] if origins else None  # One for each expert, or one for all.
        named = f"{origin.path}: tensor {origin.name} ({name})" if origin else f"tensor {name}"
        return MxtileError(
            f"{named} holds NaN or infinity. The checkpoint is damaged or its training diverged; get an intact copy"
        )

    def too_large(self) -> MxtileError:
        return MxtileError(
            f"tensor {self.tensor.name} holds weights too large for {self.tensor.format.name}. "
            f"Give it a wider format, as with --set {self.tensor.name}=f32"
        )

    def scaled(self, search: ScaleSearch) -> "Matrix":
        """With its weight scale, if its layout has one. This reads the whole matrix."""
        if not self.tensor.layout.header_bytes:
            return self
        values = (self.values(*rows) for rows in self.slices())
        if math.isnan(scale := choose_weight_scale(search, values, math.prod(self.tensor.shape[-2:]))):
            raise self.not_finite()
        return Matrix(self.tensor, self.expert, scale)

    def check_range(self, search: ScaleSearch, values: Floats) -> None:
        """Refuses values that the format cannot hold, where no weight scale was chosen to fit them."""
        if self.tensor.layout.header_bytes:
            return
        if not math.isfinite(maximum := float(search.maxima(values).max())):
            raise self.not_finite()
        if maximum > search.format.element.largest * search.format.scale.largest:
            raise self.too_large()
