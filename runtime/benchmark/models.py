"""Prefill and decoding speed of whole models, measured as llama-bench measures them so that the figures compare."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mxtile.formats.arrays import Floats
from mxtile.formats.errors import MxtileError
from mxtile.formats.table import LAYOUTS
from mxtile.native.backends import Backend, CpuBackend, select_backend, target_name
from mxtile.native.cpu.engine import CpuEngine
from mxtile.native.program import Attention, Embed, Limits, Op, Weight, operands
from mxtile.runtime.benchmark import accuracy
from mxtile.runtime.benchmark.results import OpTime, Result, Setup
from mxtile.runtime.benchmark.turns import Run, Stopwatch
from mxtile.runtime.benchmark.workloads import Work, Workload, position_bytes, token_work, work_by_op
from mxtile.runtime.model import Model
from mxtile.runtime.sampling import require_finite
from mxtile.runtime.speculation.method import OFF, Method
from mxtile.runtime.substitution import foreign_types

TURN_TOKENS = 16
"""Decoding gives way to the other subjects after this many."""


@dataclass(frozen=True)
class Setting:
    backend: Backend
    threads: int
    batch: int
    prefetch: int
    step: int = 1
    """The tokens in each pass of `tg`."""
    speculation: str = OFF

    def pass_tokens(self, test: Workload) -> int:
        return self.batch if test.kind == "pp" else self.step

    def limits(self, context: int) -> Limits:
        return Limits(context, self.batch, self.threads, self.prefetch)

    def setup(self, model: str, layout: str | None) -> Setup:
        prefetch = self.prefetch if isinstance(self.backend, CpuBackend) else None
        return Setup(model, self.backend.name, self.threads, target_name(self.backend), layout, self.batch, prefetch)


def _op_name(op: Op) -> str:
    """The same in every layer."""
    weights = [] if isinstance(op, Embed) else operands((op,), Weight)
    names = [re.sub(r"^blk\.\d+\.|\.weight$", "", weight.name) for weight in weights]
    return " + ".join(names) or re.sub(r"\B(?=[A-Z])", " ", type(op).__name__).lower()


class ModelSubject:
    """A file under one setting."""

    def __init__(self, model: Model, setting: Setting, size: int) -> None:
        self.model, self.setting, self.limits = model, setting, setting.limits(size)
        self._method = Method(setting.speculation, model)
        layouts = {weight.layout.name for weight in model.program.operands(Weight)}
        self.setup = replace(
            setting.setup(str(model.file.path), next((name for name in LAYOUTS if name in layouts), None)),
            step=setting.step,
            speculation=setting.speculation,
            kv_cache_bytes=size * sum(position_bytes(op) for op in model.program.ops if isinstance(op, Attention)),
            converted_from=tuple(foreign_types(model.file)),
        )
        self.error: float | None = None

    def open(self, stack: ExitStack) -> None:
        self.context, self.drafter = self._method.open(self.setting.backend, self.limits, stack)
        self._tokens = accuracy.random_tokens(self.model.program.vocabulary, self.limits.context)

    def work(self, test: Workload) -> Work | None:
        engine = self.context.engine
        return (
            token_work(engine.program, test, self.setting.pass_tokens(test)) if isinstance(engine, CpuEngine) else None
        )

    def run(self, test: Workload) -> Run:
        self.context.rewind(test.depth)
        if missing := self._tokens[len(self.context.tokens) : test.depth]:
            self.context.extend(missing)
        if test.depth:
            self.context.snapshot()
        tokens, watch = self._tokens[test.depth : test.depth + test.tokens], Stopwatch()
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
        """A batch of prefill, or a few decoding steps, to map the weights in and wake the threads."""
        list(self.run(replace(test, tokens=min(test.tokens, self.setting.batch if test.kind == "pp" else 8))))
        fault = accuracy.fault_of(self.error, accuracy.LARGEST_MODEL_ERROR)
        return Result(self.setup, test, self.work(test), self.error, fault)

    def profile(self, test: Workload) -> list[OpTime]:
        """From one more run, with a clock around each op. The slowest first."""
        engine = self.context.engine
        assert isinstance(engine, CpuEngine)
        program = engine.program
        with engine.timing() as seconds:
            list(self.run(test))
        found: dict[str, OpTime] = {}
        works = work_by_op(program, test, self.setting.pass_tokens(test))
        for op, taken, work in zip(program.ops, seconds, works, strict=True):
            so_far = found.get(name := _op_name(op), OpTime(name, 0, Work()))
            found[name] = OpTime(name, so_far.seconds + taken / test.tokens, so_far.work + work)
        return sorted(found.values(), key=lambda entry: -entry.seconds)


def require_profiles(settings: Sequence[Setting]) -> None:
    for setting in settings:
        if not isinstance(setting.backend, CpuBackend):
            raise MxtileError(f"the {setting.backend.name} back end cannot time single ops. Choose one for CPUs")


def check_subjects(subjects: Sequence[ModelSubject]) -> None:
    """Gives each open, unused subject its error against the `scalar` back end."""
    exact: dict[Path, list[Floats]] = {}
    limits = Limits(accuracy.PROBE_TOKENS, threads=max(subject.setting.threads for subject in subjects))
    for subject in subjects:
        model, vocabulary = subject.model, subject.model.program.vocabulary
        if model.file.path not in exact:
            with model.open(select_backend("scalar"), limits) as context:
                exact[model.file.path] = accuracy.probe(context.engine, vocabulary, limits.batch)
            require_finite(np.stack(exact[model.file.path]), model.file.path)
        found = accuracy.probe(subject.context.engine, vocabulary, subject.setting.batch)
        subject.error = accuracy.model_error(found, exact[model.file.path])
