"""The ops without weights that work on one row of activations at a time."""

from dataclasses import dataclass

from mxtile.formats.arrays import Floats
from mxtile.native.operands import Buffer, require
from mxtile.native.ops.base import Activation, Op

MAX_CARRIED = 32


@dataclass(frozen=True, eq=False)
class Norm(Op):
    """RMS normalization times `gain`, over each run of len(gain) / groups numbers: the whole row, or each head.

    With `accumulate`, it is added to what out holds.
    """

    out: Buffer
    source: Buffer
    gain: Floats
    epsilon: float
    accumulate: bool = False
    name: str = ""
    """The vector in the file that `gain` is in proportion to, if there is one."""
    groups: int = 1

    def __post_init__(self) -> None:
        fits = self.gain.ndim == 1 and self.gain.size > 0 and self.source.width % self.gain.size == 0
        fits = fits and self.groups > 0 and self.gain.size % self.groups == 0
        require(fits and self.out.width == self.source.width, f"a norm of shape {self.gain.shape} on {self.source}")

    @property
    def run(self) -> int:
        return self.gain.size // self.groups


@dataclass(frozen=True, eq=False)
class Gate(Op):
    """out = source x activation(gate), where `gate` has one number per element, or one per row."""

    out: Buffer
    source: Buffer
    gate: Buffer
    activation: Activation

    def __post_init__(self) -> None:
        fits = self.out.width == self.source.width and self.gate.width in (1, self.source.width)
        require(fits, f"{self.gate} cannot gate {self.source} into {self.out}")


@dataclass(frozen=True, eq=False)
class Copy(Op):
    """Copies a part of a wider buffer into a narrower one, or a narrower one into a part of a wider one.

    The rows of both are cut into `runs` equal runs, such as heads. The part begins at `start` in each wider run.
    """

    out: Buffer
    source: Buffer
    start: int
    runs: int = 1

    def __post_init__(self) -> None:
        narrow, wide = sorted((self.out.width, self.source.width))
        fits = self.runs > 0 and not narrow % self.runs and not wide % self.runs and narrow < wide
        require(fits and 0 <= self.start * self.runs <= wide - narrow, f"a copy from {self.source} to {self.out}")

    @property
    def adds_to_output(self) -> bool:
        return self.out.width > self.source.width


@dataclass(frozen=True, eq=False)
class KeepOutputs(Op):
    """Drops the tokens whose logits nobody wants: later ops see only each span's last rows of `buffer`."""

    buffer: Buffer
    carried: tuple[Buffer, ...] = ()
    """Any other buffers that later ops read, which are cut alike."""

    def __post_init__(self) -> None:
        assert len(self.carried) <= MAX_CARRIED

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.buffer, *self.carried)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.writes


@dataclass(frozen=True, eq=False)
class Scale(Op):
    """Multiplies `buffer` by `factor`, in place."""

    buffer: Buffer
    factor: float

    @property
    def writes(self) -> tuple[Buffer, ...]:
        return (self.buffer,)


@dataclass(frozen=True, eq=False)
class SoftCap(Op):
    """out = limit x tanh(source / limit)."""

    out: Buffer
    source: Buffer
    limit: float

    def __post_init__(self) -> None:
        require(self.out.width == self.source.width and self.limit > 0, f"a soft cap of {self.limit} on {self.source}")
