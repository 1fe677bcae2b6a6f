"""What rounding, calibration and planning need to know of a quantized format."""

from dataclasses import dataclass

from mxtile.formats.arrays import Floats, Indices
from mxtile.formats.quant.layouts import Layout


@dataclass(frozen=True)
class Metric:
    """A Hessian, factored for error feedback: taken in `order`, errors e cost the sum of `costs` x (e `feedback`)^2."""

    order: Indices
    costs: Floats
    feedback: Floats | None = None
    """Unit upper triangular; None stands for the identity."""

    def __post_init__(self) -> None:
        assert len(self.costs) == len(self.order)
        assert self.feedback is None or (len(self.feedback) == len(self.order) and self.feedback.flags.c_contiguous)


class Codec:
    """A format that weights can be rounded to. Its search in `native/search/` finds the codes and the scales."""

    name: str
    layouts: tuple[Layout, ...]
    block: int
    """How many weights of a row are coded together. For a K-quant that is the super-block."""
    nesting: tuple[int, ...]
    """The sizes of the runs of a row that stay together when its weights are reordered for rounding, largest first."""
    largest: float
    """The largest magnitude that a block can hold."""
    noise: float
    """The squared error over the squared weights, for normally distributed weights. Plans predict losses from it."""
    needs_calibration = True

    @property
    def has_kernels(self) -> bool:
        return True

    @property
    def bits(self) -> float:
        """The bits for each weight, scales included."""
        layout = self.layouts[0]
        return 8 * layout.unit_bytes / (layout.unit_rows * layout.unit_columns)
