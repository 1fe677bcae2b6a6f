"""A model ready to be opened on a back end."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from mxtile.formats.gguf.checked_files import require_intact
from mxtile.formats.gguf.hub_names import local_gguf
from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer.keys import check_kinds
from mxtile.native.backends import Backend
from mxtile.native.engine import Limits
from mxtile.native.gpu.backend import GpuBackend
from mxtile.native.kv_cache import with_kv_cache
from mxtile.native.operands import PAGE_TOKENS
from mxtile.native.placement import Placement, place
from mxtile.native.program import Program, without_experts
from mxtile.native.sequences import Sequences
from mxtile.runtime.architectures import build_draft, build_program, has_draft, trained_context
from mxtile.runtime.generation.context import Context, check_fit
from mxtile.runtime.interleaving import interleave_tiles
from mxtile.runtime.speculation.draft_head import HeadContext, HeadPrograms
from mxtile.runtime.streaming.eligibility import require_streamable, why_not_streamable
from mxtile.runtime.streaming.settings import Streaming
from mxtile.runtime.substitution import substitute
from mxtile.system.memory import memory_bytes

REPLY_ROOM = 8192
"""The tokens of context set aside beyond the prompt when nothing else limits the reply."""

log = logging.getLogger(__name__)


def _within_context(limits: Limits) -> Limits:
    return replace(limits, batch=min(limits.batch, limits.context * limits.sequences))


def _programs(file: ModelFile, program: Program, limits: Limits, draft: bool) -> Sequence[Program]:
    program = with_kv_cache(program, limits)
    return HeadPrograms.of(program, with_kv_cache(build_draft(file), limits)) if draft else (program,)


@dataclass(frozen=True)
class Model:
    file: ModelFile
    program: Program
    """The forward pass, with the weights as the file stores them."""
    trained_context: int
    _substituted: dict[bool, ModelFile] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The file with the types that lack kernels converted, exactly or not."""
    _interleaved: dict[frozenset[str], ModelFile] = field(default_factory=dict, init=False, repr=False, compare=False)
    """The file with those tensors' tiles converted. All of the model's engines share it."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Opens a GGUF on this machine, or one on Hugging Face as ORG/REPO/FILE.gguf, which keeps that name."""
        require_intact(file := open_gguf(local_gguf(path)))
        return cls.of(replace(file, path=path))

    @classmethod
    def of(cls, file: ModelFile) -> Self:
        check_kinds(file)
        return cls(file, build_program(file), trained_context(file))

    def context_size(self, asked: int | None, prompt: int, reply: int | None, *, is_streamed: bool = False) -> int:
        """The context size: `asked` (0 means the trained one), or by default prompt plus reply, up to the trained."""
        room = REPLY_ROOM
        if is_streamed:  # The cache of experts has better use for the memory.
            room = min(room, max(room // 16, memory_bytes() // 8 // max(1, self.program.cache_bytes(1))))
        needed = prompt + (room if reply is None else reply)
        size = min(self.trained_context, max(needed, 1)) if asked is None else asked or self.trained_context
        check_fit(prompt, size, self.file.path)
        return size

    @property
    def has_draft(self) -> bool:
        return has_draft(self.file)

    def _with_kernels(self, exact: bool, threads: int) -> tuple[ModelFile, Program]:
        if exact not in self._substituted:
            self._substituted[exact] = substitute(self.file, exact, threads)
        file = self._substituted[exact]
        return file, self.program if file is self.file else build_program(file)

    def runnable_program(self, threads: int, *, exact: bool = False) -> Program:
        """The forward pass, with the weights as `open` converts them."""
        return self._with_kernels(exact, threads)[1]

    def _is_oversized(self, size: int) -> bool:
        """Warns and returns True if `size` bytes of weights exceed the available memory."""
        if size <= (memory := memory_bytes()):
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

    def placement(
        self, backend: Backend, limits: Limits, *, draft: bool = False, streaming: Streaming | None = None
    ) -> Placement:
        """Where `open` would put the model's parts now."""
        (file, program), limits = self._with_kernels(False, limits.threads), _within_context(limits)
        if streaming:
            from mxtile.runtime.streaming.opening import with_next_routers

            require_streamable(self.file, self.program)
            program = with_next_routers(program) if streaming.overlap else program
        return place(backend, _programs(file, program, limits, draft), limits, bool(streaming))

    def open(
        self,
        backend: Backend,
        limits: Limits,
        *,
        exact: bool = False,
        activation_dtype: str | None = None,
        draft: bool = False,
        streaming: Streaming | None = None,
        interleave: bool = False,
    ) -> Context:
        """Opens an engine. Weights of a type without kernels are converted first: to Q8_0, or to F32 if `exact`.

        `interleave` lets a CPU convert tiles to its own layout, which is worth the time if it will decode for long.
        """
        path, size = self.file.path, limits.context
        if size > self.trained_context:
            log.warning("%s was trained on a context of %d tokens, not %d", path, self.trained_context, size)
        if streaming:
            require_streamable(self.file, self.program)
        (file, program), store = self._with_kernels(exact, limits.threads), None
        limits = _within_context(limits)
        held = size * limits.sequences if limits.pages is None else limits.pages * PAGE_TOKENS
        if streaming:
            from mxtile.runtime.streaming.opening import open_streamed

            if isinstance(backend, GpuBackend) and limits.gpu_layers != 0:
                copies = backend.copies_on_host(without_experts(program.ops))
                streaming = replace(streaming, other_bytes=streaming.other_bytes + copies)
            file, program, store = open_streamed(file, with_kv_cache(program, limits), held, streaming, draft)
        read = [file.tensors[table.name] for table in program.hashed_tables] if streaming else file.tensors.values()
        mapped = {tensor.place.file for tensor in read if tensor.place}

        def placed(file: ModelFile, program: Program) -> Placement:
            programs = _programs(file, replace(program, activation_dtype=activation_dtype), limits, draft)
            return place(backend, programs, limits, bool(streaming))

        placement = placed(file, program)
        preload = not streaming and not (file is self.file and self._is_oversized(placement.host_bytes))
        if interleave and not streaming:
            if (names := placement.cpu_weights) not in self._interleaved:
                needed = placement.host_bytes + with_kv_cache(program, limits).cache_bytes(size)
                self._interleaved[names] = interleave_tiles(file, names, needed, limits.threads)
            if (file := self._interleaved[names]) is not self.file:
                placement = placed(file, build_program(file))
        if placement.shortage:
            log.warning("All of %s runs on the CPU: %s", path, placement.shortage)
        if placement.summary:
            log.info("%s has %s", path, placement.summary)
        engine, programs = replace(placement, limits=replace(limits, preload=preload)).open(), placement.programs
        sequences, mapped = Sequences(engine, programs[0], limits.pages), mapped if placement.host_bytes else set()
        context = (HeadContext if draft else Context)(sequences, path, mapped, store)
        context.placement = placement.summary
        if isinstance(context, HeadContext):
            context.programs = HeadPrograms(*programs)
        return context
