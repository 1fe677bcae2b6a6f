"""A model ready to run, and an engine together with the tokens that its KV cache holds."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.errors import MxtileError
from mxtile.formats.gguf_reader import open_gguf
from mxtile.formats.model import ModelFile
from mxtile.formats.progress import Progress, silent
from mxtile.formats.tokenizer_keys import check_kinds
from mxtile.formats.uncached import Version
from mxtile.native.backends import Backend, CpuBackend
from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.program import REWIND_TOKENS, Engine, Limits, Program, RecurrentEngine
from mxtile.runtime.architectures import build_draft, build_program, trained_context
from mxtile.runtime.memory import memory_bytes
from mxtile.runtime.sampling import require_finite
from mxtile.runtime.streaming.eligibility import why_not_streamable
from mxtile.runtime.streaming.settings import Streaming
from mxtile.runtime.substitution import foreign_types, loaded_bytes, substitute

if TYPE_CHECKING:
    from mxtile.native.streaming.binding import Tally

REPLY_ROOM = 8192
"""The tokens of context set aside beyond the prompt when nothing else limits the reply."""

log = logging.getLogger(__name__)


def check_fit(tokens: int, context: int, name: object) -> None:
    if tokens > context:
        raise MxtileError(
            f"{name}: the prompt of {tokens} tokens is longer than the context of {context}; shorten it or raise -c"
        )


class Context:
    """Whatever a new sequence shares with the start of the last one is not computed again."""

    def __init__(self, engine: Engine, limits: Limits, name: object, mapped: Collection[Version] = ()) -> None:
        """`mapped` are the files that the engine reads its weights from in place."""
        self.engine, self._mapped = engine, mapped
        self.batch = limits.batch
        self.size = limits.context
        self.name = name
        """What errors call the model."""
        self.tokens: list[int] = []
        self.draft: CpuEngine | None = None
        """The model's own draft head, if that was asked for. It keeps a cache of its own."""
        self.on_hidden: Callable[[int, Floats], None] | None = None
        """Is given each batch's position and hidden states, for that head."""
        self.store = engine.store if isinstance(engine, CpuEngine) else None
        self._recurrent = engine if isinstance(engine, RecurrentEngine) else None
        self._mark: int | None = None
        """A position near the end of the coming prompt, which the next prompt will probably share."""

    def tally(self) -> "Tally | None":
        """Of the cache of experts, if they are streamed."""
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
        """Keeps at most `length` tokens. Returns those among them that the engine's state could not keep."""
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
        """Keeps the start that is common with `tokens` and returns the rest: at least the last, for its logits.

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


@dataclass(frozen=True)
class Model:
    file: ModelFile
    program: Program
    """With the weights as the file stores them."""
    trained_context: int

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.of(open_gguf(path))

    @classmethod
    def of(cls, file: ModelFile) -> Self:
        check_kinds(file)
        return cls(file, build_program(file), trained_context(file))

    def context_size(self, asked: int | None, prompt: int, reply: int | None, *, is_streamed: bool = False) -> int:
        """`asked`, where 0 means the trained context; by default what prompt and reply need, up to the trained."""
        room = REPLY_ROOM
        if is_streamed:  # The cache of experts has better use for the memory.
            room = min(room, max(room // 16, memory_bytes() // 8 // max(1, self.program.cache_bytes(1))))
        needed = prompt + (room if reply is None else reply)
        size = min(self.trained_context, max(needed, 1)) if asked is None else asked or self.trained_context
        check_fit(prompt, size, self.file.path)
        return size

    @property
    def has_draft(self) -> bool:
        return bool(self.file.draft_tensors)

    def _is_oversized(self) -> bool:
        """Says so, if it is."""
        if (size := loaded_bytes(self.file, exact=False)) <= (memory := memory_bytes()):
            return False
        can_stream = not why_not_streamable(self.file, self.program)
        log.warning(
            "%s takes %.0f MB, and only %.0f MB of memory are available, so it will run very slowly. %s",
            self.file.path,
            size / 1e6,
            memory / 1e6,
            "--moe-stream keeps only some of its experts in memory" if can_stream else "Try a smaller recipe",
        )
        return True

    def open(
        self,
        backend: Backend,
        limits: Limits,
        *,
        exact: bool = False,
        narrowing: str | None = None,
        draft: bool = False,
        streaming: Streaming | None = None,
    ) -> Context:
        """Weights of a type that has no kernels are converted first: quickly and closely, unless `exact`."""
        path, size = self.file.path, limits.context
        if size > self.trained_context:
            log.warning("%s was trained on a context of %d tokens, not %d", path, self.trained_context, size)
        limits = replace(limits, batch=min(limits.batch, size))
        if not isinstance(backend, CpuBackend) and (draft or streaming):
            wanted = "run a draft head" if draft else "stream experts"
            raise MxtileError(f"the {backend.name} back end cannot {wanted}. Choose one for CPUs")
        engine: Engine
        if streaming and isinstance(backend, CpuBackend):
            from mxtile.runtime.streaming.opening import open_streamed

            file, engine = open_streamed(self.file, self.program, backend.target, limits, streaming, narrowing, draft)
        else:
            file = substitute(self.file, exact, limits.threads) if foreign_types(self.file) else self.file
            program = replace(self.program if file is self.file else build_program(file), narrowing=narrowing)
            if isinstance(backend, CpuBackend) and file is self.file and self._is_oversized():
                engine = CpuEngine(backend.target, program, limits, is_oversized=True)
            else:
                engine = backend.open(program, limits)
        is_mapped = isinstance(backend, CpuBackend) and not streaming
        mapped = {tensor.place.file for tensor in file.tensors.values() if tensor.place and is_mapped}
        head, context = build_draft(file) if draft else None, Context(engine, limits, path, mapped)
        if head:
            assert isinstance(context.engine, CpuEngine)
            context.draft = context.engine.beside(head)
        return context
