"""Decides what becomes of each tensor of a GGUF in another layout, and converts its rows."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mxtile.formats.arrays import Blocks, Bytes, Floats, Scales, Shape
from mxtile.formats.model import ModelFile, Tensor, TensorInfo
from mxtile.formats.quant.codec import Codec
from mxtile.formats.quant.ggml_types import ForeignFormat
from mxtile.formats.quant.layouts import BlockLayout, as_matrices
from mxtile.formats.quant.q8_rounding import round_to_q8
from mxtile.formats.quant.scales import UNCALIBRATED, header_and_siblings, sibling_tensors
from mxtile.formats.quant.table import MXFP4, NVFP4, Q8_0, BlockFormat, layout_of, stock_format
from mxtile.formats.rows import RowTensor, expert_slices
from mxtile.native.packing.binding import convert_layout, pack, unpack
from mxtile.recipes.parallel import raise_if_cancelled
from mxtile.recipes.repack.originals import Original
from mxtile.recipes.repack.q8_carrier import INVALID, Carrier, count_scales, floored_carriers, shifted_carrier
from mxtile.system.errors import MxtileError

_TAKES_SIBLINGS = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|output|gate)|ffn_(gate|up|down)(_exps|_shexp)?|ssm_(in|out|alpha|beta)))"
    r"\.weight"
)


def loads_scale_tensors(model: ModelFile, name: str) -> bool:
    """Whether stock llama.cpp loads scale tensors (siblings) for this tensor. Any other makes it refuse the file.

    It looks for a draft head's only when it is told to draft.
    """
    return bool(_TAKES_SIBLINGS.fullmatch(name)) and name not in model.draft_tensors


@dataclass(frozen=True)
class Loss:
    weights: int = 0
    """How many weights changed."""
    largest: float = 0.0

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(self.weights + other.weights, max(self.largest, other.largest))


def long_slices(shape: Shape, expert: int) -> Iterator[tuple[int, int]]:
    """Row slices of twice the usual size: conversion is so cheap that Python's cost per slice would show."""
    usual = list(expert_slices(shape, expert))
    for at in range(0, len(usual), 2):
        raise_if_cancelled()
        yield usual[at][0], usual[at : at + 2][-1][1]


def _blocks(tensor: Tensor, expert: int) -> Iterator[Blocks]:
    for start, stop in long_slices(tensor.shape, expert):
        yield unpack(tensor.layout, tensor.rows(start, stop), stop - start, tensor.shape[-1])


def _scales(tensor: Tensor, expert: int) -> Iterator[Scales]:
    assert isinstance(tensor.layout, BlockLayout)
    for start, stop in long_slices(tensor.shape, expert):
        yield tensor.layout.unpack_scales(tensor.rows(start, stop), stop - start, tensor.shape[-1])


@dataclass(frozen=True, eq=False)
class Conversion(TensorInfo):
    """How one tensor is converted and written: unpacked, recoded if need be, and packed in the new layout."""

    source: Tensor
    header: bytes = b""
    siblings: tuple[Tensor, ...] | None = None
    """The scale tensors that replace the source's; None if the source's stay."""
    original: Original | None = None
    """The format and scales that the file records so that the export can be reversed."""
    note: str = ""
    recodings: tuple[Callable[[Blocks, int], tuple[Blocks, Loss]], ...] = field(default=(), kw_only=True)
    """The functions that are applied in turn to an expert's codes and scales."""

    def convert(self, body: Bytes, expert: int, rows: int) -> tuple[Bytes, Loss]:
        """Converts the source bytes of some rows of one expert. Returns the new bytes, and what was lost."""
        if not self.recodings:
            return convert_layout(self.source.layout, self.layout, body, rows, self.shape[-1]), Loss()
        blocks, total = unpack(self.source.layout, body, rows, self.shape[-1]), Loss()
        for recode in self.recodings:
            blocks, loss = recode(blocks, expert)
            total += loss
        return pack(self.layout, *blocks), total


@np.errstate(over="ignore", invalid="ignore")  # An infinite weight counts as changed.
def _into_q8(carriers: Sequence[Carrier], blocks: Blocks, expert: int) -> tuple[Blocks, Loss]:
    carrier = carriers[expert]
    if carrier.format.fits_q8 and carrier.is_exact(blocks):
        return carrier.widen(blocks), Loss()
    wanted = carrier.format.decode(*blocks) * np.float32(carrier.weight_scale)
    carried = carrier.widen(blocks) if carrier.format.fits_q8 else round_to_q8(np.nan_to_num(wanted))
    errors = np.abs(Q8_0.decode(*carried) * np.float32(carrier.sibling_scale) - wanted)
    return carried, Loss(int(np.count_nonzero(errors)), float(np.nan_to_num(errors).max()))


def _out_of_q8(carriers: Sequence[Carrier], blocks: Blocks, expert: int) -> tuple[Blocks, Loss]:
    narrowed = carriers[expert].narrow(blocks)
    assert narrowed is not None
    return narrowed, Loss()


def _shift_exponents(shifts: Sequence[int], blocks: Blocks, expert: int) -> tuple[Blocks, Loss]:
    """Moves a power of two between the weight scale and the E8M0 block scales."""
    return (blocks[0], blocks[1] + np.uint8(shifts[expert] % 256)), Loss()


def _unchanged(tensor: Tensor, note: str = "") -> Conversion:
    return Conversion(tensor.name, tensor.shape, tensor.format, tensor.layout, tensor, tensor.header(), note=note)


def _carries_exactly(carrier: Carrier, tensor: Tensor, expert: int) -> bool:
    """Whether Q8_0 holds the expert exactly. Codes are unpacked only if a scale is inexact, to find zero blocks."""
    all_fit = not any(carrier.inexact(scales).any() for scales in _scales(tensor, expert))
    return all_fit or all(map(carrier.is_exact, _blocks(tensor, expert)))


def _carriers(
    model: ModelFile, tensor: Tensor, format: BlockFormat, scales: Floats, scan: bool
) -> tuple[Sequence[Carrier], bool]:
    """Folds the weight scales into Q8_0's block scales if the loss is negligible, or else into a scale tensor.

    Also returns whether the result can be converted back to `format`.
    """
    carriers = [Carrier(format, scale) for scale in scales.tolist()]
    if not format.fits_q8:
        return carriers, False
    exact = [not scan or _carries_exactly(carrier, tensor, expert) for expert, carrier in enumerate(carriers)]
    if all(exact):
        return carriers, True
    counts = [count_scales(format, _blocks(tensor, expert)) for expert in range(len(carriers))]
    if floored := floored_carriers(carriers, counts):
        return floored, True
    if not loads_scale_tensors(model, tensor.name):
        return carriers, False
    found = zip(carriers, exact, counts, strict=True)
    return [c if fits else shifted_carrier(format, c.weight_scale, used) for c, fits, used in found], True


def _exponent_shifts(tensor: Tensor, factors: Floats, scan: bool) -> tuple[int, ...] | None:
    """The offset to each expert's E8M0 scales that multiplies it by its factor, or None if there is none."""
    fractions, exponents = np.frexp(factors)
    if (fractions != 0.5).any():
        return None
    shifts = tuple((exponents - 1).tolist())
    for expert, shift in enumerate(shifts):
        for scales in _scales(tensor, expert) if shift and scan else ():
            if int(scales.min()) + shift < 0 or int(scales.max()) + max(shift, 0) >= INVALID:
                return None
    return shifts


def _exported(model: ModelFile, tensor: Tensor, format: Codec, scan: bool) -> Conversion:
    """Plans a tensor's export. It gets scale tensors only if it must: ollama and older llama.cpp cannot run them.

    Input scales go into `original`, except NVFP4's, which are part of that stock type.
    """
    if not stock_format(format):
        raise MxtileError(
            f"{model.path}: the ggml layout cannot hold tensor {tensor.name}, as llama.cpp has no type for "
            f"{format.name}. Choose the tile or cpu layout, or quantize again with --layout ggml"
        )
    name, (weight, inputs), stock = tensor.name, model.scales(tensor.name), layout_of(format, "ggml")
    original, stored = Original(format, weight, inputs), (name, tensor.shape, format, stock, tensor, b"")
    if format is MXFP4 and (shifts := _exponent_shifts(tensor, weight, scan)):
        return Conversion(*stored, (), original, recodings=(partial(_shift_exponents, shifts),))
    if format is MXFP4 and loads_scale_tensors(model, name):
        note = "mxfp4 with a sibling for its weight scale, which it would not need if it were quantized again"
        return Conversion(*stored, sibling_tensors(name, weight), original, note)
    weight_if_any = weight if (weight != 1).any() else None
    if format is NVFP4 and loads_scale_tensors(model, name):
        return Conversion(*stored, sibling_tensors(name, weight_if_any, inputs))
    if not isinstance(format, BlockFormat) or (format is NVFP4 and weight_if_any is None):
        recorded = original if (inputs != UNCALIBRATED).any() else None
        return Conversion(*stored, sibling_tensors(name, weight_if_any), recorded)

    carriers, returns = _carriers(model, tensor, format, weight, scan)
    remaining = np.array([carrier.sibling_scale for carrier in carriers], np.float32)
    siblings = sibling_tensors(name, remaining if (remaining != 1).any() else None)
    cause = f"llama.cpp has no {format.name}" if stock.name != "ggml" else "llama.cpp reads no scale beside it"
    carried = name, tensor.shape, Q8_0, Q8_0.layouts[0], tensor, b"", siblings, original if returns else None
    return Conversion(*carried, f"q8_0 instead of {format.name}, as {cause}", recodings=(partial(_into_q8, carriers),))


def _exported_again(model: ModelFile, tensor: Tensor, original: Original, scan: bool) -> Conversion:
    """Re-exports a tensor to which an earlier export gave scale tensors that it may not need."""
    back = plan_conversion(model, tensor, "cpu", original, scan=scan)
    if not isinstance(back.format, Codec) or not back.layout.header_bytes:
        return _unchanged(tensor)
    experts, rows, _ = as_matrices(tensor.shape)

    def read(start: int, stop: int) -> Bytes:
        return back.convert(tensor.rows(start, stop), start // rows, stop - start)[0]

    whole = partial(read, 0, experts * rows)
    restored = RowTensor(tensor.name, tensor.shape, back.format, back.layout, whole, read, head=back.header)
    between = replace(model, tensors={entry.name: entry for entry in (restored, *(back.siblings or ()))})
    out = _exported(between, restored, back.format, scan)
    return replace(out, source=tensor, recodings=back.recodings + out.recodings)


def _restored(model: ModelFile, tensor: Tensor, original: Original, layout: str, scan: bool) -> Conversion:
    """Converts an exported Q8_0 tensor back to its original format, unless another tool has changed it since."""
    format, target = original.format, layout_of(original.format, layout)
    pairs = zip(original.weight_scales.tolist(), model.scales(tensor.name)[0].tolist(), strict=True)
    carriers = [Carrier(format, *pair) for pair in pairs] if isinstance(format, BlockFormat) and format.fits_q8 else []
    possible = carriers and not target.shape_error(tensor.shape)
    if not possible or not all(
        carrier.sibling_scale > 0 and (not scan or all(map(carrier.narrow, _blocks(tensor, expert))))
        for expert, carrier in enumerate(carriers)
    ):
        return _unchanged(tensor, f"q8_0 still, as it no longer holds {format.name} values")
    scales = header_and_siblings(tensor.name, tensor.shape, original.weight_scales, original.input_scales)
    recodings = (partial(_out_of_q8, carriers),)
    return Conversion(tensor.name, tensor.shape, format, target, tensor, *scales, recodings=recodings)


def plan_conversion(
    model: ModelFile, tensor: Tensor, layout: str, original: Original | None, *, scan: bool = True
) -> Conversion:
    """Plans a tensor's conversion. With `scan` it reads the data to see if that is exact, and otherwise assumes so."""
    format = tensor.format
    if isinstance(format, ForeignFormat):
        if problem := (target := layout_of(format, layout)).shape_error(tensor.shape):
            return _unchanged(tensor, f"the ggml layout instead of {layout}, as {problem}")
        return replace(_unchanged(tensor), layout=target)
    if layout == "ggml":
        if isinstance(format, Codec) and tensor.layout.header_bytes:
            return _exported(model, tensor, format, scan)
        if original and model.siblings(tensor.name):
            return _exported_again(model, tensor, original, scan)
        return _unchanged(tensor)
    if format is Q8_0 and original:
        return _restored(model, tensor, original, layout, scan)
    if not (target := layout_of(format, layout)).header_bytes:
        return _unchanged(tensor)
    if tensor.layout.header_bytes:
        return Conversion(tensor.name, tensor.shape, format, target, tensor, tensor.header())
    weight, inputs = model.scales(tensor.name)
    problem = target.shape_error(tensor.shape)
    if len(tensor.shape) > 3 or (as_matrices(tensor.shape)[0] == 1 and weight[0] <= 0):
        problem = "a header cannot hold its scales"
    if problem:
        return _unchanged(tensor, f"the ggml layout instead of {layout}, as {problem}")
    shifts = None
    if original and original.format is format:
        inputs = original.input_scales
        if format is MXFP4 and (weight == 1).all() and (original.weight_scales >= np.finfo(np.float32).tiny).all():
            shifts = _exponent_shifts(tensor, np.reciprocal(original.weight_scales), scan)
            weight = original.weight_scales if shifts else weight
    scales = header_and_siblings(tensor.name, tensor.shape, weight, inputs)
    recodings = (partial(_shift_exponents, shifts),) if shifts else ()
    return Conversion(tensor.name, tensor.shape, format, target, tensor, *scales, recodings=recodings)
