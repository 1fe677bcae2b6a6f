"""Reads the quantized matrices of ModelOpt, compressed-tensors and FP8 checkpoints, each from several tensors."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from mxtile.formats.arrays import Bytes, Floats, Shape
from mxtile.formats.checkpoint.imported import BYTE, Coded, imported
from mxtile.formats.checkpoint.other_quantizers import check_importable
from mxtile.formats.checkpoint.quantization_config import Declared
from mxtile.formats.checkpoint.safetensors_file import FP8_TYPES, StoredTensor
from mxtile.formats.checkpoint.scale_grid import ScaleGrid
from mxtile.formats.model import Origin, Tensor
from mxtile.formats.quant.elements import E2M1, E2M3, E4M3, E5M2, E8M0, Element
from mxtile.formats.quant.layouts import as_matrices, split_nibbles
from mxtile.formats.quant.scales import UNCALIBRATED
from mxtile.formats.quant.table import F32, MXFP4, MXFP6, MXFP8, NVFP4, BlockFormat, PlainFormat
from mxtile.formats.quant.tile_layout import split_sixes
from mxtile.formats.rows import row_tensor
from mxtile.system.errors import MxtileError

BLOCK_SCALES = ("weight_scale", "weight_scale_inv", "scale_inv", "scale")
"""The names of block scale tensors. All are multipliers, even those named `_inv`."""
WEIGHT_SCALES, INPUT_SCALES = ("weight_scale_2", "weight_global_scale"), ("input_scale", "input_global_scale")
"""In each pair, the first name is a multiplier and the second a divisor."""
SCALE_SUFFIXES = (*BLOCK_SCALES, *WEIGHT_SCALES, *INPUT_SCALES, "weight_zero_point", "input_zero_point", "weight_shape")

_SCALE_NAME = re.compile(rf"[._]({'|'.join(SCALE_SUFFIXES)})$")
_SHARD = re.compile(r"\.shard_[0-9]+$")
"""The shards of a table may have one scale between them."""
_ACTIVATIONS_ONLY = re.compile(
    r"\.((k|v|q|kv|prob|output|activation)_(scale|zero_point)|([qkv])_proj\.\4_bias|\w+_bmm_quantizer\._(amax|bias_value))$"
)
"""Tensors used only to quantize activations. ModelOpt's KV biases are subtracted before rounding and added back."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuantizedMatrix:
    """A quantized matrix with its scale tensors, used in place of an unquantized checkpoint's `StoredTensor`."""

    name: str
    stored: StoredTensor
    scales: Mapping[str, StoredTensor]
    declared: Declared

    @property
    def path(self) -> Path:
        return self.stored.path

    @property
    def _packed(self) -> bool:
        return self.stored.dtype == "U8"

    @cached_property
    def _block_scales(self) -> StoredTensor | None:
        return next((self.scales[suffix] for suffix in BLOCK_SCALES if suffix in self.scales), None)

    @cached_property
    def _element(self) -> Element:
        """The element type. Packed codes are 6-bit if that gives one MXFP6 block per scale, and otherwise 4-bit."""
        if not self._packed:
            return FP8_TYPES[self.stored.dtype]
        scales, block_bytes = self._block_scales, MXFP6.block * E2M3.bits // 8
        return E2M3 if scales and math.prod(scales.shape[-1:]) * block_bytes == self.stored.shape[-1] else E2M1

    @property
    def shape(self) -> Shape:
        return (*self.stored.shape[:-1], self.stored.shape[-1] * 8 // self._element.bits)

    @cached_property
    def _is_downloaded(self) -> bool:
        """Whether the data is on this machine. A dry run fetches only the headers."""
        return all(tensor.path.exists() for tensor in (self.stored, *self.scales.values()))

    def _damaged(self, problem: str) -> MxtileError:
        return MxtileError(f"{self.path}: tensor {self.stored.name} {problem}. Get an intact copy of the checkpoint")

    @cached_property
    def _grid(self) -> ScaleGrid:
        if self._block_scales is None and (self._packed or self.declared.quantized):
            raise self._damaged("is quantized, but has no weight_scale beside it")
        return ScaleGrid.of(self._block_scales, self.shape, self.declared.blocks)

    @cached_property
    def _format(self) -> BlockFormat:
        if not self._packed:
            return MXFP8
        scales = self._grid.stored
        assert scales
        if self._grid.block == (1, NVFP4.block) and scales.dtype == "F8_E4M3":
            if not any(suffix in self.scales for suffix in WEIGHT_SCALES):
                raise self._damaged(f"is NVFP4, but has no {' or '.join(WEIGHT_SCALES)} beside it")
            return NVFP4
        if self._grid.block == (1, MXFP4.block) and self._grid.holds_exponents:
            return MXFP6 if self._element is E2M3 else MXFP4
        raise MxtileError(
            f"{self.path}: tensor {self.stored.name} has {scales.dtype} scales of shape {list(scales.shape)}, so it is "
            "not NVFP4, MXFP4 or MXFP6. Use the model's BF16, F16 or F32 checkpoint"
        )

    def _matrix_scales(self, suffixes: tuple[str, str]) -> Floats:
        """The per-matrix weight or input scales as [experts, parts]; ones if the checkpoint has none."""
        experts, suffix = as_matrices(self.shape)[0], next((each for each in suffixes if each in self.scales), None)
        if suffix is None or not self._is_downloaded:
            return np.ones((experts, 1), np.float32)
        count = math.prod(self.scales[suffix].shape)
        if count not in ((1, experts, 2 * experts) if len(self.shape) > 2 else (1,)):
            raise self._damaged(f"has a {suffix} of shape {list(self.scales[suffix].shape)}, not one for each matrix")
        found = self.scales[suffix].numbers(0, count)
        with np.errstate(all="ignore"):
            found = found if suffix == suffixes[0] else np.reciprocal(found)
        return np.resize(found, (experts, max(count // experts, 1)))

    @cached_property
    def _weight_scales(self) -> Floats:
        scales = self._matrix_scales(WEIGHT_SCALES)
        if not (np.isfinite(scales) & (scales >= 0)).all():
            raise self._damaged("has a weight scale that is negative or not finite")
        return scales

    def _codes(self, start: int, stop: int) -> Bytes:
        stored = self.stored.rows(start, stop)
        if self._element is E4M3 and (stored & 0x7F).max() == 0x7F:
            raise self._damaged("holds NaN")
        if self._element is E2M3:
            return split_sixes(stored)
        return split_nibbles(stored) if self._packed else stored

    def _values(self, start: int, stop: int) -> Bytes:
        values = self._element.decode(self._codes(start, stop)).reshape(stop - start, -1)
        values *= self._grid.expanded(start, stop, 1)
        height = as_matrices(self.shape)[1] // self._weight_scales.shape[1]
        return F32.encode(values * self._weight_scales.ravel()[np.arange(start, stop) // height, None])

    def _tensor(self, shape: Shape, format: PlainFormat, reader: Callable[[int, int], Bytes]) -> Tensor:
        return row_tensor(self.name, shape, format, reader, (Origin(self.path, self.stored.name),))

    def _coded(self) -> Coded | str:
        format, grid = self._format, self._grid
        if self._element is E5M2:
            return "its elements are E5M2"
        if self.shape[-1] % format.block or (grid.block[1] % format.block and grid.block[1] < self.shape[-1]):
            return f"its columns do not share scales in runs of {format.block}"
        factors = grid.common_factors(self._is_downloaded) if format.scale is E8M0 else np.ones(1, np.float32)
        if factors is None or ((factors != 1).any() and (self._weight_scales != 1).any()):
            return "its scales differ by more than powers of two"
        scales = partial(grid.codes, format=format, factors=factors)
        inputs = self._matrix_scales(INPUT_SCALES)
        inputs = np.where(np.isfinite(inputs) & (inputs > 0), inputs, np.float32(UNCALIBRATED))
        blocks = self._tensor((*self.shape[:-1], self.shape[-1] // format.block), BYTE, scales)
        weight = self._weight_scales * factors[:, None]
        return Coded(format, self._tensor(self.shape, BYTE, self._codes), blocks, weight, inputs)

    def open(self) -> Tensor:
        self.stored.check_size()
        if len(self.shape) not in (2, 3) or 0 in self.shape:
            raise self._damaged(f"is quantized, but has the shape {list(self.shape)}")
        zero_point = self.scales.get("weight_zero_point")
        if zero_point and self._is_downloaded and zero_point.rows(0, math.prod(zero_point.shape[:-1])).any():
            raise MxtileError(
                f"{self.path}: tensor {self.stored.name} has zero points, which mxtile does not import. "
                "Use the model's BF16, F16 or F32 checkpoint"
            )
        stored_as = self._format.name if self._packed else "fp8"
        return imported(self._tensor(self.shape, F32, self._values), stored_as, self._coded())


Entry = StoredTensor | QuantizedMatrix


def _unblocked(item: tuple[str, StoredTensor]) -> tuple[str, StoredTensor]:
    """gpt-oss stores a matrix X as X_blocks, with an axis for the bytes of each block, and X_scales."""
    name, stored = item
    if name.endswith("_proj_blocks") and stored.dtype == "U8" and len(stored.shape) > 2:
        return name.removesuffix("_blocks"), replace(stored, shape=(*stored.shape[:-2], math.prod(stored.shape[-2:])))
    return name.removesuffix("s") if name.endswith("_proj_scales") else name, stored


def group_quantized(tensors: Mapping[str, StoredTensor], declared: Declared) -> dict[str, Entry]:
    """The checkpoint's tensors, with each quantized matrix and its scales as one entry under its plain name."""
    check_importable(tensors)
    tensors = dict(map(_unblocked, tensors.items()))
    left: dict[str, Entry] = dict(tensors)
    for name, stored in tensors.items():
        if stored.dtype not in ("U8", *FP8_TYPES) or len(stored.shape) < 2 or _SCALE_NAME.search(name):
            continue
        plain = name.removesuffix("_packed")
        module = plain.removesuffix(".weight")
        names = {end: full for end in SCALE_SUFFIXES for joint in "._" if (full := module + joint + end) in tensors}
        if (shared := _SHARD.sub(".weight_scale", module)) != module and not names and shared in tensors:
            names = {"weight_scale": shared}
        for taken in (name, *names.values()):
            left.pop(taken, None)
        if plain in left:
            raise MxtileError(f"{stored.path} holds both {plain} and {name}. Remove one of them")
        left[plain] = QuantizedMatrix(plain, stored, {end: tensors[full] for end, full in names.items()}, declared)
    unused = set(filter(_ACTIVATIONS_ONLY.search, left))
    unused |= left.keys() & {name.replace("_scale", "_bias") for name in unused}
    if unused:
        log.info("Leaving out %d tensors for a quantized KV cache or outputs, which mxtile does not round", len(unused))
    return {name: entry for name, entry in left.items() if name not in unused}
