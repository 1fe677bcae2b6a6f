"""The interface that every back end implements.

An engine is weights and kernels. It remembers nothing of a sequence: each call names the state that it works on.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from mxtile.formats import limits
from mxtile.formats.arrays import Bytes, Floats
from mxtile.native.operands import PAGE_TOKENS, Buffer
from mxtile.native.ops import Op
from mxtile.native.program import Program
from mxtile.system.errors import MxtileError

DECODE_TOKENS = 16
"""A longer span takes the prefill kernels."""
REWIND_TOKENS = 16
"""A recurrent state can drop up to this many tokens of its last span."""

Values = Mapping[Buffer, Floats]
"""The rows of a program's inputs or outputs, span after span."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Limits:
    """The largest call that an engine takes, and how it uses the machine."""

    context: int
    """The most tokens in one sequence."""
    batch: int = limits.DEFAULT_BATCH
    """The most tokens in one call."""
    threads: int = 1
    prefetch: int | None = None
    """How many bytes ahead a CPU fetches weights: 0 for not at all, None for what suits it. It changes no result."""
    sequences: int = 1
    """The most spans in one call."""
    pages: int | None = None
    """The KV pages that the sequences share. None gives each enough for its context."""
    preload: bool = True
    """Whether a CPU pages in mapped weights when it opens, rather than at their first use."""
    cache_type: str = "f16"
    """How `kv_cache.with_kv_cache` has keys and values stored."""
    gpu_layers: int | None = None
    """How many of the last layers GPUs take. None is as many as fit."""
    cpu_moe: bool = False
    """Whether the CPU does all the work of the experts, whatever room a GPU has."""
    gpu_share: float = 1
    """How much of each GPU's free memory it may take. The rest is for models that are opened after it."""

    def __post_init__(self) -> None:
        if self.context > limits.CONTEXT.most:
            raise MxtileError(f"a context of {self.context} tokens is past the limit of {limits.CONTEXT.most}; set -c")


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Its results are the same bits whichever other spans share its call."""

    tokens: Sequence[int]
    position: int
    outputs: int = 1
    """How many of the last tokens need results."""
    slot: int = 0
    """The number of the sequence, which is also where its recurrent state and its rings of pages lie."""
    is_prefill: bool = False
    """Asks for the prefill kernels however short the span is. They are the faster ones for many short spans."""
    pages: Sequence[int] = ()
    """The sequence's page table, up to the span's end. `Sequences` fills in this and `pending`."""
    pending: int = 0
    """How many of the tokens that the recurrent state has logged, but not yet applied, come before `position`."""


class StateMemory(Protocol):
    """One op's KV pages, rings of pages or recurrent slots, on the host or on a GPU."""

    @property
    def address(self) -> Any: ...

    def read(self, index: int) -> Bytes:
        """A copy of one page or slot."""

    def write(self, index: int, saved: Bytes) -> None: ...


@dataclass(frozen=True, eq=False)
class StatePool:
    """The memory of the ops that keep state. A page or slot number means the same part in each."""

    memories: Mapping[Op, StateMemory]
    pages: int = 0
    slots: int = 0


NO_STATE = StatePool({})


def count_rows(program: Program, spans: Sequence[Span], inputs: Values) -> tuple[int, int]:
    """The rows of a call's inputs and of its outputs. Refuses inputs that are not the program's."""
    rows = sum(len(span.tokens) for span in spans)
    wanted = {buffer: (rows, buffer.width) for buffer in program.inputs}
    if wanted != {buffer: values.shape for buffer, values in inputs.items()}:
        raise ValueError(f"the program takes the inputs {wanted}")
    return rows, sum(span.outputs for span in spans) if program.cut < len(program.ops) else rows


class Engine(Protocol):
    """Programs made ready on a back end."""

    limits: Limits

    def allocate(self, ops: Sequence[Op], pages: int, slots: int) -> StatePool:
        """Zeroed memory for the ops' state. It can be used until the engine is closed."""

    def run(self, program: Program, spans: Sequence[Span], state: StatePool, inputs: Values) -> Values:
        """Runs one of the engine's programs. Each output is valid until a later call writes the same buffer."""

    def close(self) -> None:
        """Frees threads and memory. Calling it again does nothing."""
