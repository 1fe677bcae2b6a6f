"""A model as metadata and named tensors, whether it lies in a GGUF or in a checkpoint."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mxtile.formats import limits
from mxtile.formats.arrays import Bytes, Floats, Shape
from mxtile.formats.gguf.spec import ARCHITECTURE_KEY, DRAFT_LAYERS
from mxtile.formats.quant.layouts import HEADER, Layout, as_matrices
from mxtile.formats.quant.table import Format, PlainFormat, decode_body
from mxtile.formats.settings import Settings
from mxtile.system.direct_reader import Version
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import detached

WEIGHT_SCALE_SUFFIX = ".scale"
INPUT_SCALE_SUFFIX = ".input_scale"
ROUTER_GAIN = "ffn_gate_inp.scale"
"""Despite its name, this holds no scales of a matrix. It is the gain of the norm before Gemma 4's router."""


def _holds_scales(name: str) -> bool:
    return name.endswith((WEIGHT_SCALE_SUFFIX, INPUT_SCALE_SUFFIX)) and not name.endswith(ROUTER_GAIN)


class Origin(NamedTuple):
    """A source tensor's file and name in the checkpoint, as the user knows them."""

    path: Path
    name: str


class Place(NamedTuple):
    file: Version
    offset: int


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: Shape
    format: Format
    layout: Layout

    @property
    def stored_bytes(self) -> int:
        return self.layout.stored_bytes(self.shape)

    @property
    def weights(self) -> int:
        """How many of the model's weights it holds: none, if it holds another tensor's scales."""
        return 0 if _holds_scales(self.name) else math.prod(self.shape)


@dataclass(frozen=True)
class Tensor(TensorInfo):
    read: Callable[[], Bytes]
    """Returns the stored bytes, header included: a view of a mapped GGUF, or a fresh array from a checkpoint."""
    origins: tuple[Origin, ...] = field(default=(), kw_only=True)
    """The checkpoint's tensors that it is made from."""
    place: Place | None = field(default=None, kw_only=True)
    """The tensor's file and offset, if it is in a GGUF."""

    def header(self) -> bytes:
        return detached(self.read()[: self.layout.header_bytes]).tobytes() if self.layout.header_bytes else b""

    def rows(self, start: int, stop: int) -> Bytes:
        """The stored bytes of a range of rows, numbered across experts. `start` must be the first row of a layout unit.

        Unlike `read`, it keeps none of a mapped file in memory.
        """
        first, end = (self.layout.stored_bytes((row, self.shape[-1])) for row in (start, stop))
        return detached(self.read()[first:end])


def bits_per_weight(tensors: Collection[TensorInfo]) -> float:
    """The average bits per weight, counting all scales, tensor headers and padding rows."""
    return 8 * sum(tensor.stored_bytes for tensor in tensors) / max(1, sum(tensor.weights for tensor in tensors))


def sibling_name(name: str, suffix: str) -> str:
    """The name of the tensor that holds per-expert scales for the tensor `name`."""
    return name.removesuffix(".weight") + suffix


@dataclass(frozen=True)
class ModelFile:
    """A model's metadata and tensors, under llama.cpp's keys and tensor names."""

    path: Path
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    parts: tuple[Path, ...] = field(default=(), kw_only=True)
    """The files of a GGUF: one, unless it is split."""

    def file_bytes(self) -> int:
        return sum(part.stat().st_size for part in self.parts)

    @cached_property
    def draft_tensors(self) -> set[str]:
        """The names of the draft (MTP) head's tensors: the last blocks, which the model's forward pass does not use."""
        keys = Settings(self.path, self.metadata, f"{self.metadata.get(ARCHITECTURE_KEY)}.")
        if not (count := keys.count(DRAFT_LAYERS, 0, least=0)):
            return set()
        blocks = range(keys.count("block_count"))[-count:]
        return {name for name in self.tensors if (n := re.match(r"blk\.([0-9]{1,9})\.", name)) and int(n[1]) in blocks}

    def siblings(self, name: str) -> list[Tensor]:
        """The tensors that hold scales for the tensor `name`."""
        names = (sibling_name(name, suffix) for suffix in (WEIGHT_SCALE_SUFFIX, INPUT_SCALE_SUFFIX))
        return [self.tensors[sibling] for sibling in names if sibling in self.tensors and _holds_scales(sibling)]

    def scales(self, name: str) -> tuple[Floats, Floats]:
        """A tensor's weight and input scales for each expert: the header's value times the scale tensor's, if any."""
        tensor = self.tensors[name]
        experts = as_matrices(tensor.shape)[0]
        if tensor.layout.header_bytes or self.siblings(name):
            limits.EXPERTS.check(experts, f"{self.path}: tensor {name}")
        header = HEADER.unpack(tensor.header()) if tensor.layout.header_bytes else (1.0, 1.0)
        found = []
        for in_header, suffix in zip(header, (WEIGHT_SCALE_SUFFIX, INPUT_SCALE_SUFFIX), strict=True):
            # The format's other readers take a header scale that is not positive as 1.
            scale = np.full(experts, 1.0 if in_header <= 0 else in_header, np.float32)
            if (sibling := self.tensors.get(sibling_name(name, suffix))) and not sibling.weights:
                if not isinstance(sibling.format, PlainFormat) or sibling.shape not in ((1,), (experts,)):
                    raise MxtileError(f"{self.path}: {sibling.name} should hold {experts} F32 scales, but does not")
                with np.errstate(all="ignore"):
                    scale *= sibling.format.decode(sibling.rows(0, 1))
            if not np.isfinite(scale).all():
                raise MxtileError(f"{self.path}: tensor {name} has a scale that is not finite; the file is damaged")
            found.append(scale)
        return found[0], found[1]

    def values(self, name: str) -> Floats:
        """A tensor's decoded weights, which need not be finite."""
        tensor = self.tensors[name]
        body = tensor.read()[tensor.layout.header_bytes :]
        weight_scale = self.scales(name)[0]
        with np.errstate(all="ignore"):
            values = decode_body(tensor.format, tensor.layout, body, tensor.shape)
            if (weight_scale == 1).all():
                return values
            return (values.reshape(len(weight_scale), -1) * weight_scale[:, None]).reshape(tensor.shape)
