"""Decides what becomes of each tensor of a GGUF in another layout, and converts its rows."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from mxtile.formats.arrays import Bytes, Floats, Shape
from mxtile.formats.model import ModelFile, Tensor, TensorInfo
from mxtile.formats.quant.elements import E8M0
from mxtile.formats.quant.layouts import BlockLayout, as_matrices
from mxtile.formats.quant.q8_rounding import round_to_q8
from mxtile.formats.quant.scales import UNCALIBRATED, header_and_siblings, sibling_tensors
from mxtile.formats.quant.table import MXFP4, MXFP8, NVFP4, Q8_0, BlockFormat, layout_of
from mxtile.formats.rows import RowTensor, expert_slices
from mxtile.native.packing.binding import convert_layout, pack, unpack
from mxtile.recipes.parallel import raise_if_cancelled
from mxtile.recipes.repack.originals import Original
from mxtile.recipes.repack.q8_carrier import INVALID, Blocks, Carrier, count_scales, floored_carriers, shifted_carrier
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


def _matrix(tensor: Tensor, expert: int) -> Iterator[Blocks]:
    for start, stop in long_slices(tensor.shape, expert):
        yield unpack(tensor.layout, tensor.rows(start, stop), stop - start, tensor.shape[-1])


@dataclass(frozen=True, eq=False)
class Move(TensorInfo):
    """How one tensor is converted and written. This base class keeps the format, and changes only the layout."""

    source: Tensor
    header: bytes = b""
    siblings: tuple[Tensor, ...] | None = None
    """The scale tensors that replace the source's; None if the source's stay."""
    original: Original | None = None
    """What the file has to record so that the export can be reversed."""
    note: str = ""

    def convert(self, body: Bytes, expert: int, rows: int) -> tuple[Bytes, Loss]:
        """Converts the source bytes of some rows of one expert. Returns the new bytes, and what was lost."""
        return convert_layout(self.source.layout, self.layout, body, rows, self.shape[-1]), Loss()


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


@dataclass(frozen=True, eq=False)
class _Shifted(Move):
    """Powers of two move between the weight scales and the E8M0 block scales."""

    shifts: tuple[int, ...] = field(kw_only=True)

    def convert(self, body: Bytes, expert: int, rows: int) -> tuple[Bytes, Loss]:
        codes, scales = unpack(self.source.layout, body, rows, self.shape[-1])
        return pack(self.layout, codes, scales + np.uint8(self.shifts[expert] % 256)), Loss()


@dataclass(frozen=True, eq=False)
class _Twice(Move):
    first: Move = field(kw_only=True)
    second: Move = field(kw_only=True)

    def convert(self, body: Bytes, expert: int, rows: int) -> tuple[Bytes, Loss]:
        return self.second.convert(self.first.convert(body, expert, rows)[0], expert, rows)


def _unchanged(tensor: Tensor, note: str = "") -> Move:
    return Move(tensor.name, tensor.shape, tensor.format, tensor.layout, tensor, tensor.header(), note=note)


def _carries_exactly(carrier: Carrier, tensor: Tensor, expert: int) -> bool:
    """Whether Q8_0 holds the expert exactly. Codes are unpacked only if a scale is inexact, to find zero blocks."""
    layout, columns = tensor.layout, tensor.shape[-1]
    assert isinstance(layout, BlockLayout)
    for start, stop in long_slices(tensor.shape, expert):
        part = tensor.rows(start, stop), stop - start, columns
        if carrier.misses(layout.unpack_scales(*part)).any() and not carrier.is_exact(unpack(layout, *part)):
            return False
    return True


def _carriers(
    model: ModelFile, tensor: Tensor, format: BlockFormat, scales: Floats, scan: bool
) -> tuple[Sequence[Carrier], bool]:
    """Folds the weight scales into Q8_0's block scales if the loss is negligible, or else into a scale tensor.

    Also returns whether the result can be converted back to `format`.
    """
    carriers = [Carrier(format, scale) for scale in scales.tolist()]
    if format.scale is not E8M0:
        return carriers, False
    exact = [not scan or _carries_exactly(carrier, tensor, expert) for expert, carrier in enumerate(carriers)]
    if all(exact):
        return carriers, True
    counts = [count_scales(format, _matrix(tensor, expert)) for expert in range(len(carriers))]
    if floored := floored_carriers(carriers, counts):
        return floored, True
    if not loads_scale_tensors(model, tensor.name):
        return carriers, False
    found = zip(carriers, exact, counts, strict=True)
    return [c if fits else shifted_carrier(format, c.weight_scale, used) for c, fits, used in found], True


def _exponent_shifts(tensor: Tensor, factors: Floats, scan: bool) -> tuple[int, ...] | None:
    """What to add to each expert's E8M0 scales to multiply it by its factor, if that is possible."""
    fractions, exponents = np.frexp(factors)
    if (fractions != 0.5).any():
        return None
    layout, shifts = tensor.layout, tuple((exponents - 1).tolist())
    assert isinstance(layout, BlockLayout)
    for expert, shift in enumerate(shifts):
        for start, stop in long_slices(tensor.shape, expert) if shift and scan else ():
            scales = layout.unpack_scales(tensor.rows(start, stop), stop - start, tensor.shape[-1])
            if int(scales.min()) + shift < 0 or int(scales.max()) + max(shift, 0) >= INVALID:
                return None
    return shifts


def _exported(model: ModelFile, tensor: Tensor, format: BlockFormat, scan: bool) -> Move:
    """Plans a tensor's export. It gets scale tensors only if it must: ollama and older llama.cpp cannot run them.

    Input scales go into `original`, except NVFP4's, which are part of that stock type.
    """
    if format is MXFP8:
        raise MxtileError(
            f"{model.path}: the ggml layout cannot hold tensor {tensor.name}, as llama.cpp has no type for mxfp8. "
            "Choose the tile or cpu layout, or quantize again with --layout ggml"
        )
    name, (weight, inputs), stock = tensor.name, model.scales(tensor.name), layout_of(format, "ggml")
    original, stored = Original(format, weight, inputs), (name, tensor.shape, format, stock, tensor, b"")
    if format is MXFP4 and (shifts := _exponent_shifts(tensor, weight, scan)):
        return _Shifted(*stored, (), original, shifts=shifts)
    if format is MXFP4 and loads_scale_tensors(model, name):
        note = "mxfp4 with a sibling for its weight scale, which it would not need if it were quantized again"
        return Move(*stored, sibling_tensors(name, weight), original, note)
    if format is NVFP4 and loads_scale_tensors(model, name):
        return Move(*stored, sibling_tensors(name, weight if (weight != 1).any() else None, inputs))
    if format is NVFP4 and (weight == 1).all():
        return Move(*stored, (), original if (inputs != UNCALIBRATED).any() else None)

    carriers, returns = _carriers(model, tensor, format, weight, scan)
    remaining = np.array([carrier.sibling_scale for carrier in carriers], np.float32)
    siblings = sibling_tensors(name, remaining if (remaining != 1).any() else None)
    cause = f"llama.cpp has no {format.name}" if stock.name != "ggml" else "llama.cpp reads no scale beside it"
    carried = name, tensor.shape, Q8_0, Q8_0.layouts[0], tensor, b"", siblings, original if returns else None
    return _IntoQ8(*carried, f"q8_0 instead of {format.name}, as {cause}", carriers=tuple(carriers))


def _exported_again(model: ModelFile, tensor: Tensor, original: Original, scan: bool) -> Move:
    """Re-exports a tensor to which an earlier export gave scale tensors that it may not need."""
    back = plan_conversion(model, tensor, "cpu", original, scan=scan)
    if not isinstance(back.format, BlockFormat) or not back.layout.header_bytes:
        return _unchanged(tensor)
    experts, rows, _ = as_matrices(tensor.shape)

    def read(start: int, stop: int) -> Bytes:
        return back.convert(tensor.rows(start, stop), start // rows, stop - start)[0]

    whole = partial(read, 0, experts * rows)
    restored = RowTensor(tensor.name, tensor.shape, back.format, back.layout, whole, read, head=back.header)
    between = replace(model, tensors={entry.name: entry for entry in (restored, *(back.siblings or ()))})
    out = _exported(between, restored, back.format, scan)
    stored = out.name, out.shape, out.format, out.layout, tensor, b"", out.siblings, out.original, out.note
    return _Twice(*stored, first=back, second=out)


def _restored(model: ModelFile, tensor: Tensor, original: Original, layout: str, scan: bool) -> Move:
    """Converts an exported Q8_0 tensor back to its original format, unless another tool has changed it since."""
    format, target = original.format, layout_of(original.format, layout)
    pairs = zip(original.weight_scales.tolist(), model.scales(tensor.name)[0].tolist(), strict=True)
    carriers = tuple(Carrier(format, *pair) for pair in pairs)
    possible = format.scale is E8M0 and format is not MXFP8 and not target.shape_error(tensor.shape)
    if not possible or not all(
        carrier.sibling_scale > 0 and (not scan or all(map(carrier.narrow, _matrix(tensor, expert))))
        for expert, carrier in enumerate(carriers)
    ):
        return _unchanged(tensor, f"q8_0 still, as it no longer holds {format.name} values")
    scales = header_and_siblings(tensor.name, tensor.shape, original.weight_scales, original.input_scales)
    return _OutOfQ8(tensor.name, tensor.shape, format, target, tensor, *scales, carriers=carriers)


def plan_conversion(
    model: ModelFile, tensor: Tensor, layout: str, original: Original | None, *, scan: bool = True
) -> Move:
    """Plans a tensor's conversion. With `scan` it reads the data to see if that is exact, and otherwise assumes so."""
    format = tensor.format
    if layout == "ggml":
        if isinstance(format, BlockFormat) and tensor.layout.header_bytes:
            return _exported(model, tensor, format, scan)
        if original and model.siblings(tensor.name):
            return _exported_again(model, tensor, original, scan)
        return _unchanged(tensor)
    if format is Q8_0 and original:
        return _restored(model, tensor, original, layout, scan)
    if not isinstance(format, BlockFormat) or not (target := layout_of(format, layout)).header_bytes:
        return _unchanged(tensor)
    if tensor.layout.header_bytes:
        return Move(tensor.name, tensor.shape, format, target, tensor, tensor.header())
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
    stored = tensor.name, tensor.shape, format, target, tensor
    scales = header_and_siblings(tensor.name, tensor.shape, weight, inputs)
    return _Shifted(*stored, *scales, shifts=shifts) if shifts else Move(*stored, *scales)
