"""One sequence on an engine, and the tokens that it holds."""

import copy
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from mxtile.formats.arrays import Floats
from mxtile.formats.progress import Progress, silent
from mxtile.native.engine import REWIND_TOKENS, Span
from mxtile.native.sequences import Sequences
from mxtile.runtime.generation.sampling import require_finite
from mxtile.system.direct_reader import Version
from mxtile.system.errors import MxtileError

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import CacheCounters, ExpertStore


def check_fit(tokens: int, context: int, name: object) -> None:
    if tokens > context:
        raise MxtileError(
            f"{name}: the prompt of {tokens} tokens is longer than the context of {context}; shorten it or raise -c"
        )


class Context:
    """A sequence and its cached tokens. A prefix that a new text shares with the last one is not recomputed."""

    def __init__(
        self, sequences: Sequences, name: object, mapped: Collection[Version] = (), store: "ExpertStore | None" = None
    ) -> None:
        """It owns the engine and the `store` of streamed experts. `mapped` are the files that are read in place."""
        self.sequences, self.store, self._mapped = sequences, store, mapped
        self.batch, self.size = sequences.engine.limits.batch, sequences.engine.limits.context
        self.name = name
        """The model's name in error messages."""
        self.placement: str | None = None
        """Where the model's parts are, if it is split."""
        self.slot = 0
        self.tokens: list[int] = []
        self._mark: int | None = None
        """A position near the end of the coming prompt, which the next prompt will probably share."""

    def in_slot(self, slot: int) -> Self:
        """An empty context for another sequence of the same engine. It is closed with this one."""
        other = copy.copy(self)
        other.slot, other.tokens, other._mark = slot, [], None
        return other

    def counters(self) -> "CacheCounters | None":
        """The expert cache's counters, or None unless experts are streamed."""
        return self.store.counters() if self.store else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        self.sequences.close()
        if self.store:
            self.store.close()
        if failure is None or failure is MxtileError:
            self.require_unchanged()

    def require_unchanged(self) -> None:
        for version in self._mapped:
            version.require_not_overwritten()

    def _drop(self, length: int) -> list[int]:
        """Keeps at most `length` tokens. Returns the ones to recompute because a recurrent state rewound further."""
        del self.tokens[length:]
        reached = self.sequences.rewind(len(self.tokens), self.slot)
        lost, self._mark = self.tokens[reached:], None
        del self.tokens[reached:]
        return lost

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens. Where a recurrent state cannot return there, some are computed again."""
        if lost := self._drop(length):
            self.extend(lost)

    def snapshot(self, name: str = "") -> None:
        """Makes it cheap to rewind to the present length later, until `name` is reused."""
        self.sequences.snapshot(name, self.slot)

    def rewind_for(self, tokens: Sequence[int], is_prompt: bool = True) -> Sequence[int]:
        """Keeps the prefix shared with `tokens` and returns the rest: at least the last token, for its logits.

        A recurrent state may keep less. It is set to outlast a change to the last `REWIND_TOKENS` of a prompt, which
        some chat templates make in the next turn.
        """
        check_fit(len(tokens), self.size, self.name)
        if is_prompt:
            self.require_unchanged()
        most = min(len(self.tokens), len(tokens) - 1)
        self._drop(next((index for index in range(most) if self.tokens[index] != tokens[index]), most))
        self._mark = len(tokens) - REWIND_TOKENS if is_prompt else None
        return tokens[len(self.tokens) :]

    def forward(self, spans: Sequence[Span]) -> Floats:
        """Runs spans without recording their tokens. Returns their logits, span after span."""
        return self.sequences.run(spans)[self.sequences.program.logits]

    def record(self, tokens: Sequence[int], by: Self, first_row: int) -> None:
        """Notes tokens that `by.forward` has just run, from that row of its batch on."""
        self.tokens += tokens
        if self._mark is not None and self._mark < len(self.tokens):
            self._mark = None
            self.snapshot()

    def _run(self, batch: Sequence[int], outputs: int, is_prompt: bool = False) -> Floats:
        return run_together([Extension(self, batch, outputs, is_prompt)])[0]

    def extend(self, tokens: Sequence[int], progress: Progress = silent) -> Floats:
        """Runs one or more further tokens. Returns the last one's logits, which are valid until the next call."""
        for start in range(0, len(tokens), self.batch):
            if start:
                progress(start, len(tokens), "")
            batch = tokens[start : start + self.batch]
            logits = self._run(batch, int(start + len(batch) == len(tokens)), is_prompt=True)
        last: Floats = logits[0]
        return last

    def extend_each(self, tokens: Sequence[int]) -> Floats:
        """Runs at most a batch of further tokens. Returns the logits of each, which are valid until the next call."""
        return self._run(tokens, len(tokens))

    def predict(self, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        """Runs a new sequence. Yields the logits from position `first` on, a batch at a time, valid until the next."""
        self.require_unchanged()
        self.rewind(0)
        for start in range(0, len(tokens), self.batch):
            batch = tokens[start : start + self.batch]
            outputs = max(0, start + len(batch) - max(start, first))
            logits = self._run(batch, outputs)
            if outputs:
                require_finite(logits, self.name)
                yield logits


class Extension(NamedTuple):
    """Further tokens for a context, of which the last `outputs` need logits."""

    context: Context
    tokens: Sequence[int]
    outputs: int
    is_prompt: bool = False


def run_together(extensions: Sequence[Extension]) -> list[Floats]:
    """Extends contexts of one engine in a single pass. Returns each one's logits, which are valid until the next."""
    first, row, output, results = extensions[0], 0, 0, []
    if store := first.context.store:
        store.is_decoding = len(extensions) == len(first.tokens) == 1 and not first.is_prompt
    spans = [Span(tokens, len(context.tokens), outputs, context.slot) for context, tokens, outputs, _ in extensions]
    logits = first.context.forward(spans)
    for context, tokens, outputs, _ in extensions:
        context.record(tokens, first.context, row)
        results.append(logits[output : output + outputs])
        row, output = row + len(tokens), output + outputs
    return results
