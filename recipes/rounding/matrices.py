"""One matrix of a planned tensor on its way to being rounded, and what is known of a tensor afterwards."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import cache

import numpy as np

from mxtile.formats.arrays import Bytes, Floats, Shape
from mxtile.formats.quant.table import GGUF_TYPES, BlockFormat, decode_body
from mxtile.formats.rows import expert_slices
from mxtile.native.packing.binding import convert_layout, load_packing, pack
from mxtile.native.search.binding import Rounded, ScaleSearch
from mxtile.recipes.parallel import Here, Task, Workers
from mxtile.recipes.planning.plan import PlannedTensor
from mxtile.recipes.rounding.weight_scale import SampledBlocks, choose_weight_scale, sample_blocks
from mxtile.system.errors import MxtileError


class NotFiniteError(Exception):
    """The weights hold NaN or infinity. Raised by tasks, which do not know the tensor's name."""


class TooLargeError(Exception):
    """The weights exceed the format's range. Raised by tasks, which do not know the tensor's name."""


@cache
def search_for(gguf_type: int) -> ScaleSearch:
    """The type's scale search. The first call may compile kernels, which Ctrl-C stops only on the main thread."""
    format = GGUF_TYPES[gguf_type][0]
    assert isinstance(format, BlockFormat)
    load_packing()
    return ScaleSearch(format)


def sum_of_squares(values: Floats) -> float:
    flat = values.ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


@dataclass(frozen=True)
class RoundingError:
    squared_weights: float = 0.0
    squared_error: float = 0.0
    vanished: int = 0
    """How many weights became zero together with their whole block."""

    @classmethod
    def of(cls, values: Floats, rounded: Rounded) -> "RoundingError":
        block = rounded.codes.size // rounded.scales.size
        return cls(sum_of_squares(values), rounded.squared_error, rounded.vanished * block)

    def __add__(self, other: "RoundingError") -> "RoundingError":
        return RoundingError(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def relative(self) -> float:
        """The RMS of the errors divided by the RMS of the weights."""
        return math.sqrt(self.squared_error / self.squared_weights) if self.squared_weights else 0.0


@dataclass(frozen=True)
class Prepared:
    """A tensor that calibration has already rounded, or given input scales."""

    body: Callable[[], Iterator[Bytes]]
    """Reads the bytes after the header, piece by piece."""
    weight_scales: Floats
    input_scales: Floats
    error: RoundingError
    divergence: float
    """The tensor's estimated contribution to the mean KL divergence."""


@dataclass(frozen=True)
class Rows:
    """Some rows as the source stores them, and how they are to be stored. It can be sent to another machine."""

    source_type: int
    body: Bytes
    shape: Shape
    source_scale: np.float32
    gguf_type: int

    def values(self) -> Floats:
        values = decode_body(*GGUF_TYPES[self.source_type], self.body, self.shape)
        with np.errstate(over="ignore", invalid="ignore"):  # Every caller refuses what is not finite.
            return values if self.source_scale == 1 else values * self.source_scale

    def checked_values(self) -> Floats:
        """Refuses values that the format cannot hold, where no weight scale was chosen to fit them."""
        values, search = self.values(), search_for(self.gguf_type)
        if not GGUF_TYPES[self.gguf_type][1].header_bytes:
            if not math.isfinite(maximum := float(search.maxima(values).max())):
                raise NotFiniteError
            if maximum > search.format.element.largest * search.format.scale.largest:
                raise TooLargeError
        return values

    def packed(self, rounded: Rounded) -> Bytes:
        return pack(GGUF_TYPES[self.gguf_type][1], rounded.codes, rounded.scales)


def _weight_scale(gguf_type: int, sample: SampledBlocks) -> float:
    return choose_weight_scale(search_for(gguf_type), sample)


@dataclass(frozen=True)
class Matrix:
    """A dense tensor, or one expert."""

    tensor: PlannedTensor
    expert: int

    def slices(self) -> Iterator[tuple[int, int]]:
        return expert_slices(self.tensor.shape, self.expert)

    def rows(self, start: int, stop: int) -> Rows:
        source, scale = self.tensor.source, self.tensor.source_scales[self.expert]
        shape = stop - start, source.shape[-1]
        return Rows(source.layout.gguf_type, source.rows(start, stop), shape, scale, self.tensor.layout.gguf_type)

    def converted_rows(self, start: int, stop: int) -> Bytes:
        """Rows of a tensor that is kept, in the planned layout."""
        source = self.tensor.source
        return convert_layout(
            source.layout, self.tensor.layout, source.rows(start, stop), stop - start, source.shape[-1]
        )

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

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns the errors of this matrix's tasks into messages that name the tensor."""
        try:
            yield
        except NotFiniteError:
            raise self.not_finite() from None
        except TooLargeError:
            raise self.too_large() from None

    def _sample(self) -> SampledBlocks:
        search, values = search_for(self.tensor.layout.gguf_type), (self.rows(*rows).values() for rows in self.slices())
        if (sample := sample_blocks(search, values, math.prod(self.tensor.shape[-2:]))) is None:
            raise self.not_finite()
        return sample

    def weight_scale(self, workers: Workers) -> Task[float] | float:
        """Starts choosing the weight scale, which reads the whole matrix. 1 if it is not rounded or has no header."""
        if not self.tensor.is_rounded:
            return 1.0
        search_for(gguf_type := self.tensor.layout.gguf_type)
        return workers.spread(_weight_scale, gguf_type, Here(self._sample)) if self.tensor.layout.header_bytes else 1.0


def chosen(weight_scale: Task[float] | float) -> float:
    return weight_scale if isinstance(weight_scale, float) else weight_scale.result()
