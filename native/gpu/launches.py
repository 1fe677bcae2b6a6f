"""Kernel launches as data."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mxtile.native.gpu.drivers.driver import C, ffi
from mxtile.native.gpu.modules import Module
from mxtile.native.ops import Activation

Fields = dict[str, Any]
"""The contents of a struct of arguments.h."""

Extent = tuple[Any, int]
"""The address of some floats on the GPU, and their number."""

FLOAT = 4
"""The size in bytes of a float, and of an int."""
ROW_WARPS: int = C.ROW_THREADS // C.WARP
FUSED_ACTIVATIONS = ("silu", "gelu", "sigmoid")
"""Those that a matmul can apply to its results."""


def divide_up(count: int, each: int) -> int:
    return -(-count // each)


def columns_grid(rows: int, width: int) -> tuple[int, int]:
    """A thread for each column of each row."""
    return rows, divide_up(width, C.ROW_THREADS)


def activation_code(activation: Activation) -> int:
    return int(getattr(C, f"ACTIVATION_{activation.upper()}"))


@dataclass(frozen=True)
class Launch:
    module: Module
    kernel: str
    struct: str
    arguments: Fields
    grid: tuple[int, ...]
    threads: int = C.ROW_THREADS
    shared_bytes: int = 0
    together: bool = False
    """Whether the launch is cooperative: its blocks wait for each other, so all must run at once."""
    steps: Any = None
    """A chain's array of `ChainStep`, which has to be uploaded. Its address is the argument `steps`."""

    @property
    def shape(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The three sizes of the grid, and those of a block."""
        return (*self.grid, 1, 1)[:3], (self.threads, 1, 1)

    @cached_property
    def _struct(self) -> Any:
        return ffi.new(f"{self.struct} *", self.arguments)

    @cached_property
    def parameters(self) -> Any:
        """An array of pointers to the kernel's parameters, of which there is one. It is valid while this launch is."""
        return ffi.new("void *[]", [self._struct])
