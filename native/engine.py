"""The interface that every back end implements: an engine that runs a program on batches of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from mxtile.formats import limits
from mxtile.formats.arrays import Floats
from mxtile.system.errors import MxtileError

PREFETCH = 2048
REWIND_TOKENS = 16
"""Any engine can rewind up to this many tokens of its last batch."""


@dataclass(frozen=True)
class Limits:
    """The sizes that an engine allocates for, and how it uses the machine."""

    context: int
    batch: int = 512
    threads: int = 1
    prefetch: int = PREFETCH
    """How many bytes ahead a CPU fetches weights; 0 for not at all. It changes no result."""

    def __post_init__(self) -> None:
        if self.context > limits.CONTEXT.most:
            raise MxtileError(f"a context of {self.context} tokens is past the limit of {limits.CONTEXT.most}; set -c")

    def check(self, vocabulary: int, tokens: Sequence[int], position: int, outputs: int, texts: int = 1) -> None:
        """Refuses a call of `Engine.forward` that would reach outside a buffer."""
        if not 0 < len(tokens) <= self.batch or not 0 <= outputs <= len(tokens) or len(tokens) % texts:
            raise ValueError(f"{len(tokens)} tokens and {outputs} outputs in a batch of at most {self.batch}")
        if len(tokens) > limits.BATCH.most:
            raise MxtileError(f"a batch of {len(tokens)} tokens is past the limit of {limits.BATCH.most}; lower -b")
        if (end := position + len(tokens) // texts) > self.context or position < 0:
            raise MxtileError(f"{end} tokens do not fit in a context of {self.context}")
        if min(tokens) < 0 or max(tokens) >= vocabulary:
            raise MxtileError(f"a token id is outside the model's vocabulary of {vocabulary}")


class Engine(Protocol):
    """A program made ready on one back end, with its KV cache."""

    def forward(self, tokens: Sequence[int], position: int, outputs: int = 1) -> Floats:
        """Runs a batch whose first token is at `position`, forgetting whatever the cache held from there on.

        Returns the logits [outputs, width] of the last `outputs` tokens. The array is valid until the next call.
        """

    def close(self) -> None:
        """Frees threads and memory. Calling it again does nothing."""


@runtime_checkable
class RecurrentEngine(Engine, Protocol):
    """An engine that may hold a recurrent state, which unlike a KV cache cannot be truncated to any length.

    A batch may start at 0, at the end of the last batch, or up to `REWIND_TOKENS` tokens back within that batch. It
    then gives the bits that it would if the dropped tokens had never run. Any other position raises ValueError.
    """

    def rewind(self, position: int) -> int:
        """Rewinds to the latest position, up to `position`, that the engine can resume from, and returns it."""

    def snapshot(self, name: str = "") -> None:
        """Saves the recurrent state for `rewind`. It is valid until an earlier token changes or `name` is reused."""
