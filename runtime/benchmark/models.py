"""Prefill and decoding speed of whole models, measured as llama-bench measures them so that the figures compare."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.model import ModelFile
from mxtile.formats.quant.table import LAYOUTS
from mxtile.native.backends import Backend, select_backend
from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.cpu.read_pattern import prefetch_distance
from mxtile.native.engine import Limits
from mxtile.native.kv_cache import with_kv_cache
from mxtile.native.operands import Weight
from mxtile.native.ops import Op
from mxtile.native.work import Work
from mxtile.runtime.benchmark import accuracy
from mxtile.runtime.benchmark.results import OpTime, Result, Setup
from mxtile.runtime.benchmark.turns import Run, Stopwatch
from mxtile.runtime.benchmark.workloads import Workload, token_work, work_by_op
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.generation.sampling import require_finite
from mxtile.runtime.model import Model
from mxtile.runtime.speculation.method import OFF, Method
from mxtile.runtime.streaming.eligibility import require_streamable
from mxtile.runtime.streaming.settings import LEAST, Streaming
from mxtile.runtime.substitution import foreign_types

TURN_TOKENS = 16
"""Decoding yields to the other benchmark subjects after this many tokens."""
WARMING_TOKENS = 32


@dataclass(frozen=True, kw_only=True)
class Setting(EngineOptions):
    """One combination of the options of `bench`."""

    backend: Backend
    step: int = 1
    """The tokens in each pass of `tg`."""
    speculation: str = OFF

    def pass_tokens(self, test: Workload) -> int:
        return self.batch if test.kind == "pp" else self.step

    def setup(self, model: str, layout: str | None) -> Setup:
        prefetch = prefetch_distance(self.prefetch) if self.backend.is_cpu else None
        backend = self.backend.name, self.threads, self.backend.target_name
        return Setup(model, *backend, layout, self.batch, prefetch, activations=self.activation_dtype or "auto")


def _op_name(op: Op) -> str:
    """The op's name in a profile, without the layer number."""
    names = [re.sub(r"^blk\.\d+\.|\.weight$", "", weight.name) for weight in op.weights]
    return " + ".join(names) or op.kind.replace("_", " ")


def _main_format(file: ModelFile) -> str:
    weights: Counter[str] = Counter()
    for tensor in file.tensors.values():
        weights[tensor.format.name] += tensor.weights
    return weights.most_common(1)[0][0]


def _shape_hash(file: ModelFile) -> str:
    shapes = sorted((tensor.name, tensor.shape) for tensor in file.tensors.values() if tensor.weights)
    return hashlib.sha256(repr(shapes).encode()).hexdigest()[:16]


class ModelSubject:
    """A benchmark subject: one model file under one setting."""

    def __init__(self, model: Model, setting: Setting, size: int) -> None:
        self.model, self.setting, self.limits = model, setting, setting.limits(size)
        self._method = Method(setting.speculation, model)
        layouts = {weight.layout.name for weight in model.program.operands(Weight)}
        self.setup = replace(
            setting.setup(str(model.file.path), next((name for name in LAYOUTS if name in layouts), None)),
            step=setting.step,
            speculation=setting.speculation,
            cache_type=setting.cache_type,
            kv_cache_bytes=with_kv_cache(model.program, self.limits).cache_bytes(size),
            converted_from=tuple(foreign_types(model.file)),
            format=_main_format(model.file),
            shape_hash=_shape_hash(model.file),
        )
        if not setting.backend.is_cpu:
            layers = "auto" if setting.gpu_layers is None else setting.gpu_layers
            self.setup = replace(self.setup, gpu_layers=layers, cpu_moe=setting.cpu_moe)
        if streaming := setting.streaming:
            require_streamable(model.file, model.program)
            self.setup = replace(
                self.setup,
                cache_mb=streaming.cache_mb or "auto",
                drop_cold_experts=streaming.drop_below,
                io_threads=streaming.io_threads,
                overlap=streaming.overlap,
            )
        self.error: float | None = None

    def open(self, stack: ExitStack, memory: int, gpu_share: float) -> None:
        streaming = self.setting.streaming and replace(self.setting.streaming, memory=memory)
        options = replace(self.setting, streaming=streaming)
        limits = replace(options.limits(self.limits.context), gpu_share=gpu_share)
        ((self.context, self.drafter),) = self._method.open(options.backend, options, limits, stack)
        self.setup = replace(self.setup, placement=self.context.placement)
        if self.context.store:
            self.setup = replace(self.setup, cache_bytes=self.context.store.bytes)
        self._tokens = accuracy.random_tokens(self.model.program.vocabulary, self.limits.context)

    def check(self, exact: Sequence[Floats]) -> None:
        """Measures the error against the `exact` logits. Call it before any other use."""
        found = accuracy.probe(self.context, self.model.program.vocabulary, self.setting.batch)
        self.error = accuracy.model_error(found, exact)

    def work(self, test: Workload) -> Work | None:
        program = self.context.sequences.program
        return token_work(program, test, self.setting.pass_tokens(test)) if self.setting.backend.is_cpu else None

    def _refill_experts(self, test: Workload) -> None:
        """Clears the expert cache, which would inflate a repeated sample's speed. `tg` warms it on other tokens."""
        if self.context.store:
            self.context.store.clear()
            if test.kind == "tg":
                count = min(WARMING_TOKENS, self.limits.context - test.depth)
                self.context.extend(accuracy.random_tokens(self.model.program.vocabulary, count, seed=1))
                self.context.rewind(test.depth)

    def run(self, test: Workload) -> Run:
        self.context.rewind(test.depth)
        if missing := self._tokens[len(self.context.tokens) : test.depth]:
            self.context.extend(missing)
        if test.depth:
            self.context.snapshot()
        self._refill_experts(test)
        tokens, watch = self._tokens[test.depth : test.depth + test.tokens], Stopwatch(self.context.store)
        step, extend = (
            (len(tokens), self.context.extend) if test.kind == "pp" else (self.setting.step, self.context.extend_each)
        )
        for start in range(0, len(tokens), step):
            if start and start % TURN_TOKENS < step:
                yield
            with watch.running():
                logits = extend(tokens[start : start + step])
            watch.note(logits)
        return watch.sample(test.tokens)

    def prepare(self, test: Workload) -> Result:
        """Warms up with a batch of prefill, or a few decoding steps, to map the weights in and wake the threads."""
        list(self.run(replace(test, tokens=min(test.tokens, self.setting.batch if test.kind == "pp" else 8))))
        fault = accuracy.fault_of(
            self.error, accuracy.largest_model_error(self.setting.activation_dtype, self.setting.cache_type)
        )
        return Result(self.setup, test, self.work(test), self.error, fault)

    def profile(self, test: Workload) -> list[OpTime]:
        """Times each op in one more run. Returns the slowest first."""
        engine, program = self.context.sequences.engine, self.context.sequences.program
        assert isinstance(engine, CpuEngine)
        with engine.timing() as seconds:
            list(self.run(test))
        found: dict[str, OpTime] = {}
        works = work_by_op(program, test, self.setting.pass_tokens(test))
        for op, work in zip(program.ops, works, strict=True):
            so_far = found.get(name := _op_name(op), OpTime(name, 0, Work()))
            found[name] = OpTime(name, so_far.seconds + seconds[op] / test.tokens, so_far.work + work)
        return sorted(found.values(), key=lambda entry: -entry.seconds)


def exact_logits(subjects: Sequence[ModelSubject]) -> dict[Path, list[Floats]]:
    """Each file's probe on the `scalar` back end. It takes memory, so it comes before the subjects are opened."""
    limits = Limits(accuracy.PROBE_TOKENS, threads=max(subject.setting.threads for subject in subjects))

    def probe(subject: ModelSubject) -> list[Floats]:
        model, streaming = subject.model, subject.setting.streaming and Streaming(LEAST)
        with model.open(select_backend("scalar"), limits, streaming=streaming) as context:
            logits = accuracy.probe(context, model.program.vocabulary, limits.batch)
        require_finite(np.stack(logits), model.file.path)
        return logits

    return {path: probe(subject) for path, subject in {each.model.file.path: each for each in subjects}.items()}
