"""Reads and quantizes the rows of one matrix, and measures the error."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import cache, partial

import numpy as np

from mxtile.formats.arrays import Bytes, Floats, Shape
from mxtile.formats.quant.codec import Codec, Metric
from mxtile.formats.quant.stock_types import StockFormat
from mxtile.formats.quant.table import F32, GGUF_TYPES, BlockFormat, PlainFormat, decode_body
from mxtile.formats.rows import expert_slices
from mxtile.native.packing.binding import convert_layout, packing_library
from mxtile.native.search.block_formats import ScaleSearch
from mxtile.native.search.patches import Rounded, Search
from mxtile.native.search.stock_types import StockSearch
from mxtile.recipes.calibration.damping import diagonal_prior
from mxtile.recipes.parallel import Lazy, Task, Workers
from mxtile.recipes.planning.plan import PlannedTensor
from mxtile.recipes.rounding.feedback import round_with_feedback
from mxtile.recipes.rounding.weight_scale import SampledBlocks, choose_weight_scale, sample_blocks
from mxtile.runtime.architectures.conversion import SECOND_EMBEDDING
from mxtile.system.errors import MxtileError


class NotFiniteError(Exception):
    """The weights hold NaN or infinity. Raised by tasks, which do not know the tensor's name."""


class TooLargeError(Exception):
    """The weights exceed the format's range. Raised by tasks, which do not know the tensor's name."""


class OutOfRangeError(MxtileError):
    """A `TooLargeError` that names its tensor."""


@cache
def search_for(gguf_type: int) -> Search:
    """The type's fastest search. The first call may compile kernels, which Ctrl-C stops only on the main thread."""
    format = GGUF_TYPES[gguf_type][0]
    assert isinstance(format, BlockFormat | StockFormat)
    packing_library()
    return ScaleSearch(format) if isinstance(format, BlockFormat) else StockSearch(format)


def sum_of_squares(values: Floats) -> float:
    flat = values.ravel()
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


@dataclass(frozen=True)
class RoundingError:
    squared_weights: float = 0.0
    squared_error: float = 0.0
    vanished: int = 0
    """How many weights became zero together with their whole block."""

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
class Encoded:
    """Some rows as the output stores them."""

    data: Bytes
    error: RoundingError = RoundingError()
    weight_scale: float = 1.0
    losses: Sequence[float] = ()
    """The cost of the errors in each run of columns under the metrics, if there were any."""


def _as_floats(format: PlainFormat, values: Floats, *, is_exact: bool) -> Encoded:
    if not np.isfinite(values).all():
        raise NotFiniteError
    data = format.encode(values)
    if is_exact:
        return Encoded(data)
    if not np.isfinite(kept := format.decode(data)).all():
        raise TooLargeError
    vanished = int(np.count_nonzero(values) - np.count_nonzero(kept))
    return Encoded(data, RoundingError(sum_of_squares(values), sum_of_squares(kept - values.ravel()), vanished))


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

    def encode(self, weight_scale: float = 1.0, metrics: tuple[Sequence[Metric], Metric] | None = None) -> Encoded:
        """Errors are fed back by the `metrics`: along each run of a row, and down a column.

        Rows that are in the format keep their codes.
        """
        (source, source_layout), (format, layout) = GGUF_TYPES[self.source_type], GGUF_TYPES[self.gguf_type]
        if isinstance(format, Codec) and format is source:
            return Encoded(convert_layout(source_layout, layout, self.body, *self.shape))
        values = self.values()
        if isinstance(format, PlainFormat):
            return _as_floats(format, values, is_exact=format in (F32, source))
        search, squares = search_for(self.gguf_type), sum_of_squares(values)
        if not math.isfinite(squares):
            raise NotFiniteError
        limit = search.format.largest if weight_scale == 1 else math.inf  # A weight scale is chosen so that all fits.
        if squares > limit**2 and float(np.abs(values).max()) > limit:
            raise TooLargeError
        if metrics is None and isinstance(search, ScaleSearch):
            runs = [search.round(values, weight_scale)]
        else:
            along, down = metrics or ([diagonal_prior(self.shape[1])], diagonal_prior(self.shape[0]))
            parts = np.split(values, np.cumsum([len(metric.order) for metric in along[:-1]], dtype=int), axis=1)
            runs = [
                round_with_feedback(search, part, weight_scale, m, down) for part, m in zip(parts, along, strict=True)
            ]
        rounded = Rounded.joined(runs)
        error = RoundingError(squares, rounded.squared_error, rounded.vanished * search.format.block)
        return Encoded(search.pack(layout, rounded), error, weight_scale, [run.loss for run in runs])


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

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Turns the errors of this matrix's tasks into messages that name the tensor."""
        name, origins = self.tensor.name, self.tensor.source.origins
        try:
            yield
        except NotFiniteError:
            origins = origins if name != SECOND_EMBEDDING or len(origins) == 1 else ()  # It may be in any shard.
            origin = origins[self.expert % len(origins)] if origins else None  # One for each expert, or one for all.
            named = f"{origin.path}: tensor {origin.name} ({name})" if origin else f"tensor {name}"
            raise MxtileError(
                f"{named} holds NaN or infinity. The checkpoint is damaged or its training diverged; get an intact copy"
            ) from None
        except TooLargeError:
            raise OutOfRangeError(
                f"tensor {name} holds weights too large for {self.tensor.format.name}. "
                f"Give it a wider format, as with --set {name}=f32"
            ) from None

    def _sample(self, search: ScaleSearch) -> SampledBlocks:
        values = (self.rows(*rows).values() for rows in self.slices())
        with self.named_in_errors():
            if (sample := sample_blocks(search, values, math.prod(self.tensor.shape[-2:]))) is None:
                raise NotFiniteError
        return sample

    def weight_scale(self, workers: Workers) -> Task[float] | float:
        """Starts choosing the weight scale, which reads the whole matrix. 1 if it is not rounded or has none."""
        layout = self.tensor.layout
        search = search_for(layout.gguf_type) if self.tensor.is_rounded else None
        if not isinstance(search, ScaleSearch) or not layout.header_bytes:
            return 1.0
        return workers.dispatch(_weight_scale, layout.gguf_type, Lazy(partial(self._sample, search)))


def _weight_scale(gguf_type: int, sample: SampledBlocks) -> float:
    search = search_for(gguf_type)
    assert isinstance(search, ScaleSearch)
    return choose_weight_scale(search, sample)
