"""An engine together with the tokens that its KV cache holds."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.progress import Progress, silent
from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.engine import REWIND_TOKENS, Engine, Limits, RecurrentEngine
from mxtile.runtime.generation.sampling import require_finite
from mxtile.system.direct_reader import Version
from mxtile.system.errors import MxtileError

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import Tally


def check_fit(tokens: int, context: int, name: object) -> None:
    if tokens > context:
        raise MxtileError(
            f"{name}: the prompt of {tokens} tokens is longer than the context of {context}; shorten it or raise -c"
        )


class Context:
    """An engine and its cached tokens. A prefix that a new sequence shares with the last one is not recomputed."""

    def __init__(self, engine: Engine, limits: Limits, name: object, mapped: Collection[Version] = ()) -> None:
        """`mapped` are the files that the engine reads its weights from in place."""
        self.engine, self._mapped = engine, mapped
        self.batch = limits.batch
        self.size = limits.context
        self.name = name
        """The model's name in error messages."""
        self.tokens: list[int] = []
        self.draft: CpuEngine | None = None
        """The model's own draft head, if that was asked for. It keeps a cache of its own."""
        self.on_hidden: Callable[[int, Floats], None] | None = None
        """A callback that passes each batch's position and hidden states to the draft head."""
        self.store = engine.store if isinstance(engine, CpuEngine) else None
        self._recurrent = engine if isinstance(engine, RecurrentEngine) else None
        self._mark: int | None = None
        """A position near the end of the coming prompt, which the next prompt will probably share."""

    def tally(self) -> "Tally | None":
        """The expert cache's counters, or None unless experts are streamed."""
        return self.store.tally() if self.store else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        self.engine.close()
        if failure is None or failure is MxtileError:
            self._require_unchanged()

    def _require_unchanged(self) -> None:
        for version in self._mapped:
            version.require_not_overwritten()

    def _drop(self, length: int) -> list[int]:
        """Keeps at most `length` tokens. Returns the ones to recompute because a recurrent state rewound further."""
        del self.tokens[length:]
        reached = self._recurrent.rewind(len(self.tokens)) if self._recurrent else length
        lost, self._mark = self.tokens[reached:], None
        del self.tokens[reached:]
        return lost

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens. Where a recurrent state cannot return there, some are computed again."""
        if lost := self._drop(length):
            self.extend(lost)

    def snapshot(self, name: str = "") -> None:
        """Makes it cheap to rewind to the present length later, until `name` is reused."""
        if self._recurrent:
            self._recurrent.snapshot(name)

    def rewind_for(self, tokens: Sequence[int], is_prompt: bool = True) -> Sequence[int]:
        """Keeps the prefix shared with `tokens` and returns the rest: at least the last token, for its logits.

        A recurrent state may keep less. It is set to outlast a change to the last `REWIND_TOKENS` of a prompt, which
        some chat templates make in the next turn.
        """
        check_fit(len(tokens), self.size, self.name)
        if is_prompt:
            self._require_unchanged()
        most = min(len(self.tokens), len(tokens) - 1)
        self._drop(next((index for index in range(most) if self.tokens[index] != tokens[index]), most))
        self._mark = len(tokens) - REWIND_TOKENS if is_prompt else None
        return tokens[len(self.tokens) :]

    def _run(self, batch: Sequence[int], outputs: int, is_prompt: bool = False) -> Floats:
        position = len(self.tokens)
        if self.store:
            self.store.is_decoding = len(batch) == 1 and not is_prompt
        if self.on_hidden:
            assert isinstance(self.engine, CpuEngine)
            hidden = np.empty((len(batch), self.engine.program.hidden.width), np.float32)
            logits = self.engine.forward(batch, position, outputs, hidden=hidden)
            self.tokens += batch
            self.on_hidden(position, hidden)
        else:
            logits = self.engine.forward(batch, position, outputs)
            self.tokens += batch
        if self._mark is not None and self._mark < len(self.tokens):
            self._mark = None
            self.snapshot()
        return logits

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
        self._require_unchanged()
        self.rewind(0)
        for start in range(0, len(tokens), self.batch):
            batch = tokens[start : start + self.batch]
            outputs = max(0, start + len(batch) - max(start, first))
            logits = self._run(batch, outputs)
            if outputs:
                require_finite(logits, self.name)
                yield logits
