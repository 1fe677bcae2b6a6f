"""Perplexity and divergence from a reference: the function behind `mxtile eval`."""

import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mxtile.formats import logits_file
from mxtile.formats.logits_file import LogitsFile
from mxtile.formats.model import ModelFile, bits_per_weight
from mxtile.formats.progress import Progress, silent
from mxtile.formats.quant.scales import UNCALIBRATED
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.native.backends import Backend
from mxtile.native.operands import Weight
from mxtile.native.placement import gpu_shares
from mxtile.native.program import LazyProgram, Program
from mxtile.native.streaming.binding import CacheCounters
from mxtile.runtime.architectures import build_program, vocabulary_size
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.evaluation import references
from mxtile.runtime.evaluation.chunks import Chunks, read_chunks
from mxtile.runtime.evaluation.scores import SCORE, Figures
from mxtile.runtime.evaluation.scoring import score_text
from mxtile.runtime.generation.context import Context
from mxtile.runtime.model import Model
from mxtile.runtime.streaming.eligibility import require_streamable, resident_tensors, why_not_streamable
from mxtile.runtime.streaming.settings import MEGABYTE, Streaming
from mxtile.runtime.substitution import loaded_bytes
from mxtile.system.errors import MxtileError
from mxtile.system.memory import memory_bytes
from mxtile.system.output_file import atomic_output, check_output
from mxtile.system.temporary_files import clear_workspaces, workspace

DEFAULT_CONTEXT = 512
SAVE_FLAG = "--save-reference"
WORKSPACE_PREFIX = "mxtile-reference-"
MEMORY_SHARE = 0.6
"""The share of the available memory allowed for the weights of the models that run together."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    model: Path
    bytes: int
    bits_per_weight: float
    figures: Figures
    streamed: CacheCounters | None = None


def _passes(
    models: Sequence[ModelFile], size: Callable[[ModelFile], int], taken: int, memory: float
) -> list[list[ModelFile]]:
    """Groups of models that fit in memory together. The first shares it with a reference of `taken` bytes."""
    passes: list[list[ModelFile]] = [[]]
    for model in models:
        if taken and taken + size(model) > memory:
            passes.append([])
            taken = 0
        passes[-1].append(model)
        taken += size(model)
    return passes


def _part_of(progress: Progress, number: int, parts: int) -> Progress:
    return lambda done, total, step: progress(number * total + done, parts * total, step)


def _is_downloaded(model: ModelFile) -> bool:
    return all(origin.path.exists() for tensor in model.tensors.values() for origin in tensor.origins)


def _report_activation_dtype(model: Model) -> None:
    scales = [weight.input_scales for weight in model.program.operands(Weight) if weight.takes_input_scale]
    if not scales:
        log.warning("%s has no tensor in a format that takes FP8 or FP4 activations", model.file.path)
    elif all((each == UNCALIBRATED).all() for each in scales):
        log.warning(
            "%s is not calibrated, so each token's activations are scaled by their own largest", model.file.path
        )


class Evaluation:
    """An evaluation. The constructor reads the headers and the text and checks them; `run` does the long work."""

    def __init__(
        self,
        models: Sequence[Path],
        text: Path,
        reference: str | None,
        options: EngineOptions,
        *,
        revision: str | None = None,
        context: int | None = None,
        chunks: int | None = None,
        parse_special: bool = False,
    ) -> None:
        """`reference` is a checkpoint, a GGUF or a logits file. `models` may be empty, to save only that.

        The options' activation type applies to the models, but not to the reference. If they stream experts, a
        reference that can be streamed is too, but drops no experts. Dropping experts forces a batch size of 1.
        """
        self._text, self._source, self._revision, self._options = text, reference, revision, options
        loaded = [Model.load(path) for path in models]
        self._models = [model.file for model in loaded]
        self._streaming = options.streaming
        for model in loaded if options.streaming else ():
            require_streamable(model.file, model.program)
        for model in loaded if options.activation_dtype in ("fp8", "fp4") else ():
            _report_activation_dtype(model)
        self._reference = None if reference is None else references.open_reference(reference, revision, download=False)
        self._files: list[ModelFile | LogitsFile] = [*self._models, *filter(None, [self._reference])]
        first, *others = self._files
        if isinstance(first, LogitsFile):
            raise MxtileError(f"{first.path} is a logits file already. Name a model to compare with it")
        references.check_vocabularies(first, others)
        self._vocabulary = vocabulary_size(first)
        stored = self._reference if isinstance(self._reference, LogitsFile) else None
        context, chunks = (
            references.stored_extent(stored, context, chunks) if stored else (context or DEFAULT_CONTEXT, chunks)
        )
        tokenizer = Tokenizer(first, like_llama_cpp=True, parse_special=parse_special)
        self.chunks: Chunks = read_chunks(text, tokenizer, context, chunks)
        if stored and references.first_difference(stored, self.chunks) is not None:
            # llama-perplexity does not translate CRLF.
            with_crlf = read_chunks(text, tokenizer, context, chunks, keep_line_ends=True)
            self.chunks = with_crlf if references.first_difference(stored, with_crlf) is None else self.chunks
        if self.chunks.tokens.max() >= self._vocabulary:
            raise MxtileError(f"{text} has tokens that the embedding of {first.path} lacks. Use another text")
        if stored:
            references.check_text(stored, self.chunks, text)
        if chunks and len(self.chunks.tokens) < chunks:
            log.warning("%s has only %d of the %d chunks of %d tokens", text, len(self.chunks.tokens), chunks, context)

    def check_outputs(self, outputs: Mapping[str, Path], force: bool) -> None:
        """Refuses output files, given by their flags, that could not be written or that are inputs."""
        inputs = [self._text]
        for file in self._files:
            if isinstance(file, LogitsFile):
                inputs.append(file.path)
            else:
                inputs += file.path.iterdir() if file.path.is_dir() else file.parts
        for flag, path in outputs.items():
            check_output(path, force=force, inputs=inputs, flag=flag)

    def _downloaded_reference(self) -> ModelFile | LogitsFile | None:
        if self._source and isinstance(self._reference, ModelFile) and not _is_downloaded(self._reference):
            self._reference = references.open_reference(self._source, self._revision, download=True)
        return self._reference

    @property
    def programs(self) -> list[LazyProgram]:
        """What the back end has to run, the reference included."""

        def program(model: ModelFile | None = None) -> Program:
            file = model or self._downloaded_reference()
            assert isinstance(file, ModelFile)
            return Model.of(file).runnable_program(self._options.threads, exact=True)

        reference = [program] if isinstance(self._reference, ModelFile) else []
        return [*(partial(program, model) for model in self._models), *reference]

    def _weight_bytes(self, file: ModelFile) -> int:
        if not self._streaming or why_not_streamable(file, program := build_program(file)):
            return loaded_bytes(file, exact=True)
        return sum(resident_tensors(file, program).values()) + (self._streaming.cache_mb or 0) * MEGABYTE

    def _measure(
        self,
        models: Sequence[ModelFile],
        reference: ModelFile | LogitsFile | None,
        save: BinaryIO | None,
        backend: Backend,
        progress: Progress,
    ) -> list[Result]:
        count, per_chunk = len(self.chunks.tokens), logits_file.scored_positions(self.chunks.context)
        limits = self._options.limits(self.chunks.context)
        limits = replace(limits, batch=1) if self._streaming and self._streaming.drop_below else limits
        scores = np.zeros((len(models), count, per_chunk), SCORE)
        files = [*models, *([reference] if isinstance(reference, ModelFile) else [])]
        shares = iter(gpu_shares([loaded_bytes(file, exact=True) for file in files]))
        with ExitStack() as stack:

            def start(file: ModelFile, streaming: Streaming | None, is_reference: bool = False) -> Context:
                model = Model.of(file)
                own = replace(limits, cache_type="f16" if is_reference else limits.cache_type, gpu_share=next(shares))
                activation_dtype = None if is_reference else self._options.activation_dtype
                streaming = None if why_not_streamable(file, model.program) else streaming
                return stack.enter_context(
                    model.open(backend, own, exact=True, activation_dtype=activation_dtype, streaming=streaming)
                )

            share = memory_bytes() // len(files)
            logits_bytes = 4 * min(limits.batch, per_chunk) * self._vocabulary
            shared = self._streaming and replace(self._streaming, memory=share, other_bytes=logits_bytes)
            whole = shared and replace(shared, drop_below=0)
            contexts = [start(model, shared) for model in models]
            source = start(reference, whole, is_reference=True) if isinstance(reference, ModelFile) else reference
            progress(0, count, "")
            for chunk, found in enumerate(score_text(self.chunks, contexts, source, limits.threads, save)):
                for row, part in zip(scores, found, strict=True):
                    row[chunk] = part
                progress(chunk + 1, count, f"chunk {chunk + 1} of {count}")
            counters = [context.counters() for context in contexts]
        figures = [Figures.from_scores(row.ravel(), reference is not None) for row in scores]
        return [
            Result(model.path, model.file_bytes(), bits_per_weight(model.tensors.values()), found, counted)
            for model, found, counted in zip(models, figures, counters, strict=True)
        ]

    def run(
        self,
        backend: Backend,
        *,
        save: Path | None = None,
        force: bool = False,
        progress: Progress = silent,
        memory: float | None = None,
    ) -> list[Result]:
        """A result for each model. `save` names a logits file to write the reference to.

        Models whose weights exceed `memory` bytes together run in several passes, the later ones against that file
        or a temporary one.
        """
        if save:
            if not isinstance(self._reference, ModelFile):
                raise MxtileError(f"cannot write {save}: {SAVE_FLAG} needs a checkpoint or a GGUF as --reference")
            self.check_outputs({SAVE_FLAG: save}, force)
        reference = self._downloaded_reference()
        taken = self._weight_bytes(reference) if isinstance(reference, ModelFile) else 0
        passes = _passes(self._models, self._weight_bytes, taken, memory or MEMORY_SHARE * memory_bytes())
        results = []
        clear_workspaces(scratch := Path(tempfile.gettempdir()), WORKSPACE_PREFIX)
        with ExitStack() as cleanup:
            if len(passes) > 1 and taken and not save:
                save = cleanup.enter_context(workspace(scratch, WORKSPACE_PREFIX)) / "reference.kld"
                log.info("The models do not fit in memory together, so the reference is kept in %s", save)
            for number, models in enumerate(passes):
                report = _part_of(progress, number, len(passes))
                if save and not number:
                    size = logits_file.file_size(len(self.chunks.tokens), self.chunks.context, self._vocabulary)
                    with atomic_output(save, size, force=force, flag=SAVE_FLAG) as file:
                        file.write(logits_file.header(self.chunks.tokens, self._vocabulary))
                        results += self._measure(models, reference, file, backend, report)
                    reference = LogitsFile.open(save)
                else:
                    results += self._measure(models, reference, None, backend, report)
        return results
