"""A model ready to run, and an engine together with the tokens that its KV cache holds."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from mxtile.formats.arrays import Floats
from mxtile.formats.errors import MxtileError
from mxtile.formats.gguf_reader import open_gguf
from mxtile.formats.model import ModelFile
from mxtile.formats.progress import Progress, silent
from mxtile.formats.tokenizer_keys import check_kinds
from mxtile.native.backends import Backend
from mxtile.native.program import Engine, Limits, Program
from mxtile.runtime.architectures import build_program, trained_context
from mxtile.runtime.sampling import require_finite
from mxtile.runtime.substitution import foreign_types, substitute

REPLY_ROOM = 8192
"""The tokens of context set aside beyond the prompt when nothing else limits the reply."""
LARGEST_CONTEXT = 1 << 24

log = logging.getLogger(__name__)


def check_fit(tokens: int, context: int, name: object) -> None:
    if tokens > context:
        raise MxtileError(
            f"{name}: the prompt of {tokens} tokens is longer than the context of {context}; shorten it or raise -c"
        )


class Context:
    """Whatever a new sequence shares with the start of the last one is not computed again."""

    def __init__(self, engine: Engine, limits: Limits, name: object) -> None:
        self.engine = engine
        self.batch = limits.batch
        self.size = limits.context
        self.name = name
        """What errors call the model."""
        self.tokens: list[int] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.engine.close()

    def rewind(self, length: int) -> None:
        del self.tokens[length:]

    def rewind_for(self, tokens: Sequence[int]) -> Sequence[int]:
        """Keeps the start that is common with `tokens` and returns the rest: at least the last, for its logits."""
        check_fit(len(tokens), self.size, self.name)
        most = min(len(self.tokens), len(tokens) - 1)
        self.rewind(next((index for index in range(most) if self.tokens[index] != tokens[index]), most))
        return tokens[len(self.tokens) :]

    def extend(self, tokens: Sequence[int], progress: Progress = silent) -> Floats:
        """Runs one or more further tokens. Returns the last one's logits, which are valid until the next call."""
        for start in range(0, len(tokens), self.batch):
            if start:
                progress(start, len(tokens), "")
            batch = tokens[start : start + self.batch]
            logits = self.engine.forward(batch, len(self.tokens), int(start + len(batch) == len(tokens)))
            self.tokens += batch
        last: Floats = logits[0]
        return last

    def extend_each(self, tokens: Sequence[int]) -> Floats:
        """Runs at most a batch of further tokens. Returns the logits of each, which are valid until the next call."""
        logits = self.engine.forward(tokens, len(self.tokens), len(tokens))
        self.tokens += tokens
        return logits

    def predict(self, tokens: Sequence[int], first: int) -> Iterator[Floats]:
        """Runs a new sequence. Yields the logits from position `first` on, a batch at a time, valid until the next."""
        self.rewind(0)
        for start in range(0, len(tokens), self.batch):
            batch = tokens[start : start + self.batch]
            outputs = max(0, start + len(batch) - max(start, first))
            logits = self.engine.forward(batch, start, outputs)
            self.tokens += batch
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

    def context_size(self, asked: int | None, prompt: int, reply: int | None) -> int:
        """`asked`, where 0 means the trained context; by default what prompt and reply need, up to the trained."""
        needed = prompt + (REPLY_ROOM if reply is None else reply)
        size = min(self.trained_context, max(needed, 1)) if asked is None else asked or self.trained_context
        check_fit(prompt, size, self.file.path)
        return size

    def open(self, backend: Backend, limits: Limits, *, exact: bool = False, narrowing: str | None = None) -> Context:
        """Weights of a type that has no kernels are converted first: quickly and closely, unless `exact`."""
        path, size = self.file.path, limits.context
        if size > LARGEST_CONTEXT:
            raise MxtileError(f"{path}: a context of {size} tokens is past the limit of {LARGEST_CONTEXT}")
        if size > self.trained_context:
            log.warning("%s was trained on a context of %d tokens, not %d", path, self.trained_context, size)
        limits = replace(limits, batch=min(limits.batch, size))
        program = (
            build_program(substitute(self.file, exact, limits.threads)) if foreign_types(self.file) else self.program
        )
        return Context(backend.open(replace(program, narrowing=narrowing), limits), limits, path)
