"""Models that are split between the CPU and a GPU."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from mxtile.formats.quant.table import F32
from mxtile.native import backends
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits, Span
from mxtile.native.gpu.targets import GFX1100, SM_90
from mxtile.native.kv_cache import with_kv_cache
from mxtile.native.ops import Attention, DeltaNet, Experts
from mxtile.native.placement import SplitEngine
from mxtile.native.sequences import Sequences
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from mxtile.runtime.benchmark.accuracy import relative_errors
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.model import Model
from mxtile.runtime.speculation.draft_head import HeadDrafter
from mxtile.runtime.streaming.settings import Streaming
from mxtile.system.stopping import stoppable
from tests.foreign_files import Type, requantize
from tests.native.gpu.backends import backend_fixture
from tests.native.gpu.double import CudaDouble, backends_with
from tests.native.programs import ending_in, given, open_sequences, relative_error, run, small_model
from tests.runtime.variants import TOKENS, VARIANTS, write_variant

backend = backend_fixture(in_ci=[SM_90, GFX1100])
CPU, LIMITS = select_backend("scalar"), Limits(len(TOKENS), 24, sequences=2)
TOKENS = [token % 299 for token in TOKENS]
CALLS = [
    [Span(TOKENS[:19], 0, 0), Span(TOKENS[3:6], 0, 0, slot=1)],
    [Span(TOKENS[19:22], 19, 2), Span(TOKENS[:18], 3, 1, slot=1)],
    [Span(TOKENS[:1], 21, slot=1), Span(TOKENS[22:23], 22)],
]


def written(folder, variant):
    quantize(str(write_variant(folder / "in", variant)), folder / "a.gguf", calibration="none")
    return folder / "a.gguf"


def logits(sequences):
    return np.concatenate([sequences.run(spans)[sequences.program.logits].copy() for spans in CALLS])


def median_error(found, wanted):
    return np.median(np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1))


def split_error(gpu, program, is_on_cpu):
    """The median token's, against the CPU alone."""
    engine = SplitEngine([program], lambda op: CPU if is_on_cpu(op) else gpu, LIMITS)
    with closing(Sequences(engine, program)) as split, open_sequences(CPU, program, LIMITS) as whole:
        return median_error(logits(split), logits(whole))


def test_experts_stay_on_the_cpu_and_take_no_room_on_the_gpu(tiny_mixture):
    double, program = CudaDouble(), Model.load(tiny_mixture).program
    gpu = double.backend()
    assert 0 < split_error(gpu, program, lambda op: isinstance(op, Experts)) < 0.025

    def taken(engine):
        with closing(Sequences(engine, program)):
            return sum(held.size for held in double.allocations.values())

    experts = sum(weight.data.size for op in program.ops if isinstance(op, Experts) for weight in op.weights)
    split = taken(SplitEngine([program], lambda op: CPU if isinstance(op, Experts) else gpu, LIMITS))
    assert split < taken(gpu.open([program], LIMITS)) - experts


@pytest.mark.parametrize("on_cpu", ["first half", "second half", "attention", "delta net", "every other op"])
def test_any_placement_gives_the_models_logits(backend, tmp_path, on_cpu):
    program = Model.load(written(tmp_path, "qwen35moe")).program
    half = len(program.ops) // 2
    chosen = {
        "first half": program.ops[:half],
        "second half": program.ops[half:],
        "attention": [op for op in program.ops if isinstance(op, Attention)],
        "delta net": [op for op in program.ops if isinstance(op, DeltaNet)],
        "every other op": program.ops[::2],
    }[on_cpu]
    assert 0 < split_error(backend, program, chosen.__contains__) < 0.15


@pytest.fixture
def tokens_of(mxtile, monkeypatch):
    monkeypatch.setattr(backends, "BACKENDS", backends_with(CudaDouble()))

    def run(path, *options):
        done = mxtile("run", path, "--raw", "-p", "the cats and the dogs", "-n", 5, "--temp", 0, "--json", *options)
        return done.json()["tokens"], done.err

    return run


@pytest.mark.oracle
def test_an_op_without_a_gpu_kernel_runs_on_the_cpu_and_the_command_says_so(tokens_of, tmp_path):
    path = written(tmp_path, next(name for name in VARIANTS if "soft-cap" in name))
    found, notices = tokens_of(path, "--backend", "cuda")
    assert found == tokens_of(path, "--backend", "scalar")[0]
    assert "so the CPU does: soft cap" in notices


@pytest.mark.oracle
def test_streamed_experts_run_on_the_cpu_beside_a_gpu(tokens_of, tiny_mixture):
    found, notices = tokens_of(tiny_mixture, "--backend", "cuda", "--moe-stream")
    assert found == tokens_of(tiny_mixture, "--backend", "scalar")[0]
    assert "so the CPU does: experts" in notices


@pytest.mark.oracle
@pytest.mark.parametrize(("options", "converted"), [((), 25), (("--moe-stream",), 16)], ids=["resident", "streamed"])
def test_a_gpu_gets_a_stock_type_as_q8_0(tokens_of, tiny_mixture, tmp_path, options, converted):
    path = repack(requantize(tiny_mixture, tmp_path / "a.gguf", Type.Q5_0), tmp_path / "cpu.gguf", "cpu").output
    notices = tokens_of(path, "--backend", "cuda", *options)[1]
    assert f"no GPU kernels for q5_0, so {converted} tensors are converted" in notices
    model, streaming = Model.load(path), Streaming() if options else None
    with model.open(select_backend("cuda"), Limits(20), streaming=streaming) as gpu, model.open(CPU, Limits(20)) as cpu:
        errors = relative_errors(gpu.extend_each(list(range(20))), cpu.extend_each(list(range(20))))
    assert 0 < np.median(errors) < 0.05  # Rounding may route a token to another expert.


@pytest.mark.oracle
@pytest.mark.parametrize("streaming", [None, Streaming()], ids=["resident", "streamed"])
def test_a_draft_head_on_a_gpu_gives_the_cpus_logits(tmp_path, streaming):
    model, found = Model.load(written(tmp_path, "qwen35moe")), []
    for where in (CudaDouble().backend(), CPU):
        with model.open(where, Limits(32), draft=True, streaming=streaming) as context:
            drafter = HeadDrafter(context)
            context.extend(TOKENS[:20])
            found.append(drafter._take(TOKENS[:21], outputs=20)[0].copy())
    assert 0 < median_error(*found) < 0.05


def test_a_stop_flag_ends_a_call():
    with open_sequences(CudaDouble().backend(), ending_in(*given(np.ones((4, 8)))), Limits(4)) as sequences:
        with stoppable() as flag, pytest.raises(KeyboardInterrupt):
            flag[0] = 1
            sequences.forward([1], 0)
        assert sequences.forward([1], 0).all()


def test_attention_over_a_quantized_cache_goes_to_the_cpu(backend, caplog):
    program = with_kv_cache(small_model(F32), replace(LIMITS, cache_type="q8_0"))
    with caplog.at_level("INFO"):
        found = run(backend, program, [20, 1, 3])
    assert "so the CPU does: attention" in caplog.text
    assert relative_error(found, run(CPU, program, [20, 1, 3])) < 0.05


def test_auto_takes_the_cpu_for_a_quantized_cache(monkeypatch):
    monkeypatch.setattr(backends, "BACKENDS", backends_with(CudaDouble()))
    assert [EngineOptions(cache_type=kind).select_backend([]).is_cpu for kind in ("f16", "q8_0")] == [False, True]
