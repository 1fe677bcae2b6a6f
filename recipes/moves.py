"""Decides what becomes of each tensor of a GGUF in another layout, and converts its rows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from mxtile.formats.arrays import Bytes, Shape
from mxtile.formats.elements import E8M0
from mxtile.formats.errors import MxtileError
from mxtile.formats.layouts import BlockLayout, as_matrices
from mxtile.formats.model import ModelFile, Tensor, TensorInfo
from mxtile.formats.q8_rounding import round_to_q8
from mxtile.formats.rows import expert_slices
from mxtile.formats.scales import UNCALIBRATED, header_and_siblings, sibling_tensors
from mxtile.formats.table import MXFP8, Q8_0, BlockFormat, Format, layout_of
from mxtile.native.packing.binding import pack, relay, unpack
from mxtile.recipes.originals import Original
from mxtile.recipes.parallel import stop_point
from mxtile.recipes.q8_carrier import Blocks, Carrier, shifted_carrier
from mxtile.runtime.architectures.conversion import HEAD

_TAKES_SIBLINGS = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|output|gate)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_(in|out|alpha|beta)))"
    r"\.weight"
)


def takes_siblings(model: ModelFile, name: str) -> bool:
    """Whether stock llama.cpp looks for this tensor's scales. Any other sibling makes it refuse the file.

    It looks for a draft head's only when it is told to draft.
    """
    return bool(_TAKES_SIBLINGS.fullmatch(name)) and name not in model.draft_tensors


@dataclass(frozen=True)
class Loss:
    weights: int = 0
    """How many changed."""
    largest: float = 0.0

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self.weights + other.weights, max(self.largest, other.largest))


def long_slices(shape: Shape, expert: int) -> Iterator[tuple[int, int]]:
    """Two usual slices in one. Moving takes so little per weight that Python's cost per slice would show."""
    usual = list(expert_slices(shape, expert))
    for at in range(0, len(usual), 2):
        stop_point()
        yield usual[at][0], usual[at : at + 2][-1][1]


def _matrix(tensor: Tensor, expert: int) -> Iterator[Blocks]:
    for start, stop in long_slices(tensor.shape, expert):
        yield unpack(tensor.layout, tensor.rows(start, stop), stop - start, tensor.shape[-1])


@dataclass(frozen=True, eq=False)
class Move(TensorInfo):
    """A tensor as it is written. This one keeps its format."""

    source: Tensor
    header: bytes = b""
    siblings: tuple[Tensor, ...] | None = None
    """What follows it in place of the source's siblings; None if those stay."""
    original: Original | None = None
    """What the file has to record for the way back."""
    note: str = ""

    def convert(self, body: Bytes, expert: int, rows: int) -> tuple[Bytes, Loss]:
        """From the source's bytes of some rows of one expert."""
        return relay(self.source.layout, self.layout, body, rows, self.shape[-1]), Loss()


@dataclass(frozen=True, eq=False)
class _IntoQ8(Move):
    carriers: tuple[Carrier, ...] = field(kw_only=True)

    @np.errstate(over="ignore", invalid="ignore")  # An infinite weight counts as changed.
    def convert(self, body: Bytes, expert: int, rows: int) -> tuple[Bytes, Loss]:
        carrier, blocks = self.carriers[expert], unpack(self.source.layout, body, rows, self.shape[-1])
        if carrier.format.scale is E8M0 and carrier.is_exact(blocks):
            return pack(self.layout, *carrier.widen(blocks)), Loss()
        wanted = carrier.format.decode(*blocks) * np.float32(carrier.weight_scale)
        carried = carrier.widen(blocks) if carrier.format.scale is E8M0 else round_to_q8(np.nan_to_num(wanted))
        errors = np.abs(Q8_0.decode(*carried) * np.float32(carrier.sibling_scale) - wanted)
        return pack(self.layout, *carried), Loss(int(np.count_nonzero(errors)), float(np.nan_to_num(errors).max()))


@dataclass(frozen=True, eq=False)
class _OutOfQ8(Move):
    carriers: tuple[Carrier, ...] = field(kw_only=True)

    def convert(self, body: Bytes, expert: int, rows: int) -> tuple[Bytes, Loss]:
        blocks = self.carriers[expert].narrow(unpack(self.source.layout, body, rows, self.shape[-1]))
        assert blocks is not None
        return pack(self.layout, *blocks), Loss()


def _unchanged(tensor: Tensor, note: str = "") -> Move:
    return Move(tensor.name, tensor.shape, tensor.format, tensor.layout, tensor, tensor.header(), note=note)


def check_exportable(name: str, format: Format, where: object, remedy: str) -> None:
    if format is MXFP8:
        raise MxtileError(
            f"{where}: the ggml layout cannot hold tensor {name}, as stock llama.cpp has no type for mxfp8. {remedy}"
        )


def _carries_exactly(carrier: Carrier, tensor: Tensor, expert: int) -> bool:
    """Codes are unpacked only beside a scale that misses, where a block of zeros would excuse it."""
    layout, columns = tensor.layout, tensor.shape[-1]
    assert isinstance(layout, BlockLayout)
    for start, stop in long_slices(tensor.shape, expert):
        part = tensor.rows(start, stop), stop - start, columns
        if carrier.misses(layout.unpack_scales(*part)).any() and not carrier.is_exact(unpack(layout, *part)):
            return False
    return True


def _carrier(
    model: ModelFile, tensor: Tensor, format: BlockFormat, expert: int, scale: float, scan: bool
) -> tuple[Carrier, bool]:
    """The weight scale goes into the blocks' if that is exact, or else into a sibling.

    Also says whether the result can return to `format`.
    """
    carrier = Carrier(format, scale)
    if format.scale is not E8M0:
        return carrier, False
    if not scan or _carries_exactly(carrier, tensor, expert):
        return carrier, True
    if not takes_siblings(model, tensor.name):
        return carrier, False
    return shifted_carrier(format, scale, _matrix(tensor, expert)), True


def _exported(model: ModelFile, tensor: Tensor, format: BlockFormat, scan: bool) -> Move:
    check_exportable(
        tensor.name, format, model.path, "Choose the tile or cpu layout, or quantize again with q8_0 in its place"
    )
    name, (weight, inputs), stock = tensor.name, model.scales(tensor.name), layout_of(format, "ggml")
    original = Original(format, weight, inputs)
    if stock.name == "ggml" and takes_siblings(model, name):
        return Move(name, tensor.shape, format, stock, tensor, siblings=sibling_tensors(name, weight, inputs))
    if stock.name == "ggml" and (weight == 1).all():
        return Move(name, tensor.shape, format, stock, tensor, b"", (), original if (inputs != 1).any() else None)

    found = (_carrier(model, tensor, format, expert, scale, scan) for expert, scale in enumerate(weight.tolist()))
    carriers, returns = zip(*found, strict=True)
    remaining = np.array([carrier.sibling_scale for carrier in carriers], np.float32)
    if name == HEAD:  # Older builds refuse siblings beside a head that is not NVFP4. `original` keeps the scale.
        inputs = np.full_like(inputs, UNCALIBRATED)
    siblings = (
        sibling_tensors(name, remaining if (remaining != 1).any() else None, inputs)
        if takes_siblings(model, name)
        else ()
    )
    cause = f"llama.cpp has no {format.name}" if stock.name != "ggml" else "llama.cpp reads no scale beside it"
    stored = name, tensor.shape, Q8_0, Q8_0.layouts[0], tensor, b"", siblings, original if all(returns) else None
    return _IntoQ8(*stored, f"q8_0 instead of {format.name}, as {cause}", carriers=carriers)


def _restored(model: ModelFile, tensor: Tensor, original: Original, layout: str, scan: bool) -> Move:
    """A Q8_0 tensor in the format that it carries, unless another tool has changed it since."""
    format, target = original.format, layout_of(original.format, layout)
    pairs = zip(original.weight_scales.tolist(), model.scales(tensor.name)[0].tolist(), strict=True)
    carriers = tuple(Carrier(format, *pair) for pair in pairs)
    possible = format.scale is E8M0 and format is not MXFP8 and not target.misfit(tensor.shape)
    if not possible or not all(
        carrier.sibling_scale > 0 and (not scan or all(map(carrier.narrow, _matrix(tensor, expert))))
        for expert, carrier in enumerate(carriers)
    ):
        return _unchanged(tensor, f"q8_0 still, as it no longer holds {format.name} values")
    scales = header_and_siblings(tensor.name, tensor.shape, original.weight_scales, original.input_scales)
    return _OutOfQ8(tensor.name, tensor.shape, format, target, tensor, *scales, carriers=carriers)


def plan_move(model: ModelFile, tensor: Tensor, layout: str, original: Original | None, *, scan: bool = True) -> Move:
    """Reads the tensor where Q8_0 is to carry it or does. Without `scan`, that is assumed to work as it is."""
    format = tensor.format
    if layout == "ggml":
        if isinstance(format, BlockFormat) and tensor.layout.header_bytes:
            return _exported(model, tensor, format, scan)
        return _unchanged(tensor)
    if format is Q8_0 and original:
        return _restored(model, tensor, original, layout, scan)
    if not isinstance(format, BlockFormat) or not (target := layout_of(format, layout)).header_bytes:
        return _unchanged(tensor)
    if tensor.layout.header_bytes:
        return Move(tensor.name, tensor.shape, format, target, tensor, tensor.header())
    weight, inputs = model.scales(tensor.name)
    problem = target.misfit(tensor.shape)
    if len(tensor.shape) > 3 or (as_matrices(tensor.shape)[0] == 1 and weight[0] <= 0):
        problem = "a header cannot hold its scales"
    if problem:
        return _unchanged(tensor, f"the ggml layout instead of {layout}, as {problem}")
    scales = header_and_siblings(tensor.name, tensor.shape, weight, original.input_scales if original else inputs)
    return Move(tensor.name, tensor.shape, format, target, tensor, *scales)
