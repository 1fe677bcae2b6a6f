"""Models that are split between the CPU and a GPU."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import pytest

from mxtile.formats.progress import silent
from mxtile.native import backends
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits, Span
from mxtile.native.gpu.engine import GpuEngine
from mxtile.native.gpu.footprint import Footprint
from mxtile.native.gpu.targets import GFX1100, SM_90
from mxtile.native.kv_cache import with_kv_cache
from mxtile.native.operands import PAGE_TOKENS
from mxtile.native.ops import Attention, DeltaNet, Experts
from mxtile.native.placement import place
from mxtile.native.program import Program, without_experts
from mxtile.native.sequences import Sequences
from mxtile.native.split_engine import SplitEngine
from mxtile.recipes.quantize import quantize
from mxtile.recipes.repack.repacking import repack
from mxtile.runtime.benchmark.accuracy import PROBE_TOKENS, relative_errors
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.generation.sampling import Sampler, Sampling
from mxtile.runtime.model import Model
from mxtile.runtime.serving.service import Capacity, service_limits
from mxtile.runtime.speculation.draft_head import HeadDrafter
from mxtile.runtime.speculation.draft_model import ModelDrafter
from mxtile.runtime.speculation.method import Method
from mxtile.runtime.streaming.settings import Streaming
from mxtile.system.errors import MxtileError
from mxtile.system.stopping import stoppable
from tests.foreign_files import Type, requantize
from tests.native.gpu.backends import backend_fixture
from tests.native.gpu.double import CudaDouble, backends_with, double_for
from tests.native.programs import ending_in, given, open_sequences, relative_error
from tests.runtime.variants import PARTLY_ON_CPU, TOKENS, VOCABULARY, WHOLLY_ON_GPU, write_variant
from tests.tiny_families import SETTINGS
from tests.tiny_models import edit_config, write_checkpoint

backend = backend_fixture(in_ci=[SM_90])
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


@pytest.fixture
def room(monkeypatch):
    """Gives each card just so much memory for a program's ops, besides its work space. The CPU is the exact one."""
    monkeypatch.setattr("mxtile.native.placement.select_backend", lambda cpu: CPU)

    def give(size):
        monkeypatch.setattr(Footprint, "usable_bytes", property(lambda self: self.work_bytes + int(size)))

    return give


def size_of(gpu, program, ops, limits=LIMITS):
    return Footprint(gpu.device, [program], limits).bytes(list(ops))


def described(placement):
    return [(part.what, part.where.removeprefix("Emulated ")) for part in placement.parts]


def placed_error(placement):
    (program,) = placement.programs
    with closing(Sequences(placement.open(), program)) as split, open_sequences(CPU, program, LIMITS) as whole:
        return median_error(logits(split), logits(whole))


@pytest.mark.parametrize(
    ("cards", "share", "options", "parts"),
    [
        (1, 1, {}, [("the embedding, layers 0 to 1 and the head", "GPU")]),
        (2, 1, {}, [("the embedding, layers 0 to 1 and the head", "GPU (card 1)")]),
        (1, 0.8, {}, [("the embedding and layer 0", "the CPU"), ("layer 1 and the head", "GPU")]),
        (2, 0.8, {}, [("the embedding and layer 0", "GPU (card 2)"), ("layer 1 and the head", "GPU (card 1)")]),
        (1, 0.3, {}, [("the embedding and layers 0 to 1", "the CPU"), ("the head", "GPU")]),
        (1, 1, {"gpu_layers": 1}, [("the embedding and layer 0", "the CPU"), ("layer 1 and the head", "GPU")]),
        (1, 1, {"gpu_layers": 99, "cpu_moe": True}, [("the embedding, layers 0 to 1 and the head", "GPU")]),
        (1, 1, {"gpu_layers": 0}, [("all", "the CPU")]),
        (1, 0, {}, [("all", "the CPU")]),
    ],
)
def test_a_dense_model_splits_by_layers(room, tiny_gguf, cards, share, options, parts):
    gpu, program = CudaDouble(cards=cards).backend(), Model.load(tiny_gguf).program
    room(share * size_of(gpu, program, program.ops) + 10)
    placement = place(gpu, [program], replace(LIMITS, **options))
    assert described(placement) == parts
    assert bool(placement.host_bytes) == any(where == "the CPU" for _, where in parts)
    assert placed_error(placement) < 0.025


def test_layers_that_were_asked_for_must_fit(room, tiny_gguf):
    gpu, program = CudaDouble().backend(), Model.load(tiny_gguf).program
    room(0.8 * size_of(gpu, program, program.ops))
    with pytest.raises(MxtileError, match=r"--gpu-layers 2 needs \d+ MB of GPU memory, but Emulated GPU has \d+ MB"):
        place(gpu, [program], replace(LIMITS, gpu_layers=2))


@pytest.mark.oracle
@pytest.mark.parametrize("target", [SM_90, pytest.param(GFX1100, marks=pytest.mark.full)], ids=lambda one: one.name)
@pytest.mark.parametrize("variant", WHOLLY_ON_GPU)
def test_the_footprint_is_enough_and_not_far_more(tmp_path, target, variant):
    limits = Limits(3000, 300, sequences=3, cache_type=("f16", "q4_0")[len(variant) % 2])
    double, program = double_for(target), with_kv_cache(Model.load(written(tmp_path, variant)).program, limits)
    footprint = Footprint(device := double.backend().device, [program], limits)
    with closing(Sequences(GpuEngine(device, [program], limits), program)) as sequences:
        sequences.forward([1], 0)
        assert 1 <= (footprint.bytes(program.ops) + footprint.work_bytes) / double.taken() < 1.6


@pytest.mark.oracle
@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=[] if name in SETTINGS else [pytest.mark.full]) for name in PARTLY_ON_CPU]
)
def test_ops_without_a_kernel_run_on_the_cpu_and_the_placement_says_so(tmp_path, variant):
    """A token takes all experts and blocks. Rounding could change a choice, and a recurrence would pass that on."""
    folder = write_variant(tmp_path, variant)
    edit_config(folder, indexer_budget=len(TOKENS), num_experts_per_tok=6)
    path = quantize(str(folder), tmp_path / "model.gguf", recipe="bf16").output
    model, gpu, found = Model.load(path), double_for(SM_90).backend(), []
    for place_on in (CPU, gpu):
        with model.open(place_on, Limits(len(TOKENS), 24)) as context:
            parts = [(0, 19), (19, 22), (22, 23), (23, 24)]
            found.append(np.concatenate([context.sequences.forward(TOKENS[a:b], a, b - a).copy() for a, b in parts]))
    assert model.placement(gpu, LIMITS).is_whole
    assert context.placement.endswith("on Emulated GPU; the ops that GPUs have no kernel for (embed ngrams) on the CPU")
    errors = np.linalg.norm(found[1] - found[0], axis=1) / np.linalg.norm(found[0], axis=1)
    assert np.quantile(errors, 0.75) < 0.03


@pytest.mark.oracle
@pytest.mark.parametrize("gpu_layers", [1, 3, None])
def test_attention_that_borrows_a_cache_runs_where_that_is_and_only_on_the_wanted_tokens(tmp_path, gpu_layers):
    path = quantize(str(write_variant(tmp_path, "gemma4")), tmp_path / "model.gguf", recipe="bf16").output
    model, found = Model.load(path), []
    for place_on in (CPU, double_for(SM_90).backend()):
        with model.open(
            place_on, Limits(len(TOKENS), 24, gpu_layers=None if place_on is CPU else gpu_layers)
        ) as context:
            parts = [(0, 3, 0), (3, 21, 2), (21, 24, 1)]
            found.append(np.concatenate([context.sequences.forward(TOKENS[a:b], a, n).copy() for a, b, n in parts]))
    assert relative_error(found[1], found[0]) < 0.03
    assert "an earlier layer's KV cache" in context.placement if gpu_layers else context.placement is None


@pytest.fixture(scope="module")
def deep_mixture(tmp_path_factory):
    """A token takes all the experts, so rounding reroutes nothing."""
    sizes = {"num_hidden_layers": 6, "num_local_experts": 12, "num_experts_per_tok": 12}
    folder = write_checkpoint(tmp_path_factory.mktemp("deep") / "in", "granitemoe", **sizes)
    return Model.load(quantize(str(folder), folder.with_name("a.gguf"), calibration="none").output).program


def without_room_for_experts(room, gpu, program, spare, limits=LIMITS):
    """`spare` is in layers' worth of experts."""
    experts = [op for op in program.ops if isinstance(op, Experts)]
    alone = Footprint(gpu.device, [Program((experts[0],), (experts[0].out,))], limits)
    rest = size_of(gpu, program, (op for op in program.ops[1:] if op not in experts), limits)
    room(rest + alone.work_bytes + spare * alone.bytes(experts[:1]) + 100)


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("spare", "options", "more"),
    [
        (0, {}, []),
        (1.05, {}, ["the hottest 2 of each layer's 12 experts"]),
        (
            2.7,
            {},
            ["the hottest 1 of each layer's 12 experts", "two layers' experts at a time in long prompts"],
        ),
        (9, {"cpu_moe": True}, []),
    ],
)
def test_experts_that_do_not_fit_stay_on_the_cpu_and_spare_memory_helps(room, deep_mixture, spare, options, more):
    double, program, limits = CudaDouble(), deep_mixture, replace(LIMITS, **options)
    without_room_for_experts(room, gpu := double.backend(), program, spare, limits)
    placement = place(gpu, [program], limits)
    assert described(placement) == [
        ("the embedding", "the CPU"),
        ("layers 0 to 5 and the head without their experts", "GPU"),
        ("their experts", "the CPU"),
        *((what, "GPU") for what in more),
    ]
    assert placed_error(placement) < 0.025
    with closing(Sequences(placement.open(), program)):
        assert double.taken() <= Footprint(gpu.device, [program], limits).usable_bytes


@pytest.mark.oracle
def test_disk_memory_and_gpu_form_one_hierarchy(tokens_of, tiny_mixture, room):
    without_room_for_experts(room, select_backend("cuda"), Model.load(tiny_mixture).program, 2, Limits(16, 16))
    found, notices = tokens_of(tiny_mixture, "--backend", "cuda", "--moe-stream")
    assert found == tokens_of(tiny_mixture, "--backend", "scalar")[0]
    assert "their experts on the CPU, streamed from disk; the hottest" in notices


@pytest.mark.oracle
@pytest.mark.parametrize("streaming", [None, Streaming()], ids=["resident", "streamed"])
def test_a_gpu_runs_a_stock_type_in_the_cpu_layout(tiny_mixture, tmp_path, streaming, caplog):
    path = repack(requantize(tiny_mixture, tmp_path / "a.gguf", Type.Q5_0), tmp_path / "cpu.gguf", "cpu").output
    model = Model.load(path)
    with (
        caplog.at_level("INFO"),
        model.open(CudaDouble().backend(), Limits(20), streaming=streaming) as gpu,
        model.open(CPU, Limits(20)) as cpu,
    ):
        errors = relative_errors(gpu.extend_each(list(range(20))), cpu.extend_each(list(range(20))))
    assert 0 < np.median(errors) < 0.05 and "converted" not in caplog.text  # Rounding may change a token's experts.


@pytest.mark.parametrize("command", ["run", "serve"])
def test_a_dry_run_prints_the_placement_and_uploads_nothing(mxtile, monkeypatch, tiny_mixture, command):
    monkeypatch.setattr(backends, "BACKENDS", backends_with(double := CudaDouble()))
    line = command, tiny_mixture, "--dry-run", "--backend", "cuda", "--cpu-moe", "--gpu-layers", 2, "-c", 100
    found = mxtile(*line, "--json").json()
    assert (found["backend"], found["context"]) == ("cuda", 100) and "cuMemAlloc_v2" not in double.calls
    assert [(part["what"], part["where"]) for part in found["placement"]] == [
        ("the embedding and layer 0", "the CPU"),
        ("layers 1 to 2 and the head without their experts", "Emulated GPU"),
        ("their experts", "the CPU"),
    ]
    experts = [op for op in Model.load(tiny_mixture).program.ops if isinstance(op, Experts)]
    assert found["placement"][2]["bytes"] == sum(weight.data.size for op in experts[1:] for weight in op.weights)
    assert "layers 1 to 2 and the head without their experts  Emulated GPU" in mxtile(*line).out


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


@pytest.mark.full
@pytest.mark.parametrize("variant", ["granitehybrid", "lfm2", "gemma4", "deepseekmoe", "qwen4moe"])
def test_a_draft_model_on_a_gpu_forgets_its_rejected_tokens(tmp_path, variant):
    model, sampler, found = Model.load(written(tmp_path, variant)), Sampler(Sampling(temperature=0), 0), []
    for rejected in (0, 4):
        with model.open(CudaDouble().backend(), Limits(32)) as context:
            (drafter := ModelDrafter(context, VOCABULARY, VOCABULARY)).begin(TOKENS[:18], silent)
            list(islice(drafter.propose(TOKENS[:19], sampler), 1 + rejected))
            assert len(context.tokens) == 19 + rejected and context.tokens[19:20] != TOKENS[19:20]
            next(drafter.propose(TOKENS[:21], sampler))
            found.append(context.extend(TOKENS[21:22]).copy())
    assert np.array_equal(*found)


@pytest.mark.oracle
def test_the_footprint_counts_a_draft_heads_cache_for_each_sequence(tmp_path):
    double, model = CudaDouble(), Model.load(written(tmp_path, "qwen35moe"))
    limits, method = Limits(8192, 64, sequences=8, pages=128), Method("mtp", model)
    (part,) = method.placement(gpu := double.backend(), EngineOptions(), limits).parts
    with ExitStack() as stack:
        method.open(gpu, EngineOptions(), limits, stack)
        assert 1 <= part.bytes / double.taken() < 1.3


@pytest.mark.parametrize(("fits", "tokens"), [(1 << 17, 1 << 17), (40_000, 32768), (9000, 8192), (4000, 32768)])
def test_a_servers_kv_cache_is_the_largest_that_leaves_room_for_all_layers(monkeypatch, tiny_gguf, fits, tokens):
    gpu, model = CudaDouble().backend(), replace(Model.load(tiny_gguf), trained_context=1 << 17)
    limits_for = partial(service_limits, Method("off", model), EngineOptions(), backend=gpu)
    footprint = Footprint(gpu.device, [model.program], limits_for(Capacity(kv_tokens=fits)))
    monkeypatch.setattr(Footprint, "usable_bytes", footprint.work_bytes + footprint.bytes(model.program.ops) + 100)
    assert (limits := limits_for(Capacity())).context == tokens == limits.pages * PAGE_TOKENS


@pytest.mark.parametrize(
    ("options", "fits", "tokens"),
    [
        ({"cpu_moe": True}, 1 << 17, 1 << 17),
        ({"cpu_moe": True}, 16384, 16384),
        ({"streaming": Streaming(overlap=False)}, 1 << 17, 32768),
        ({"streaming": Streaming(overlap=False)}, 16384, 16384),
        ({}, 8192, 8192),
    ],
)
def test_a_servers_kv_cache_leaves_room_for_all_layers_without_their_experts(
    monkeypatch, tiny_mixture, options, fits, tokens
):
    gpu, model = CudaDouble().backend(), replace(Model.load(tiny_mixture), trained_context=1 << 17)
    limits_for = partial(service_limits, Method("off", model), EngineOptions(**options), backend=gpu)
    footprint = Footprint(gpu.device, [model.program], limits_for(Capacity(kv_tokens=fits)))
    size = footprint.bytes(without_experts(model.program.ops))
    monkeypatch.setattr(Footprint, "usable_bytes", footprint.work_bytes + size + 100)
    assert limits_for(Capacity()).pages * PAGE_TOKENS == tokens


def test_the_cpus_part_counts_shared_pages_once(tiny_gguf):
    model = Model.load(tiny_gguf)
    small, large = (model.placement(CPU, Limits(4096, sequences=8, pages=pages)).parts[0].bytes for pages in (64, 65))
    assert large - small == model.program.cache_bytes(PAGE_TOKENS)


@pytest.mark.oracle
def test_a_dry_run_counts_the_routers_that_a_stream_looks_ahead_with(monkeypatch, tiny_mixture):
    model, gpu, opened = Model.load(tiny_mixture), CudaDouble().backend(), []
    monkeypatch.setattr("mxtile.runtime.model.place", lambda *given: opened.append(place(*given)) or opened[-1])
    with model.open(gpu, Limits(16), streaming=Streaming()):
        pass
    assert opened[0].parts == model.placement(gpu, Limits(16), streaming=Streaming()).parts


def test_a_dry_run_says_why_a_card_gets_nothing(mxtile, monkeypatch, tiny_gguf):
    monkeypatch.setattr(backends, "BACKENDS", backends_with(CudaDouble(memory=1 << 20)))
    assert "runs on the CPU: its head alone needs" in mxtile("run", tiny_gguf, "--dry-run", "--backend", "cuda").err


@pytest.mark.oracle
def test_the_model_has_the_gpu_before_its_draft_does(monkeypatch, tiny_gguf):
    monkeypatch.setattr("mxtile.native.gpu.footprint.RESERVE_BYTES", 0)
    double, limits, method = CudaDouble(), Limits(4096, 16), Method(str(tiny_gguf), Model.load(tiny_gguf))
    double.memory = int(1.5 * method.placement(gpu := double.backend(), EngineOptions(), limits).parts[0].bytes)
    with ExitStack() as stack:
        ((context, _),) = method.open(gpu, EngineOptions(), limits, stack)
        assert isinstance(context.sequences.engine, GpuEngine)


@pytest.mark.oracle
def test_models_that_are_compared_share_the_gpu(mxtile, monkeypatch, tiny_gguf):
    monkeypatch.setattr("mxtile.native.gpu.footprint.RESERVE_BYTES", 0)
    monkeypatch.setattr(backends, "BACKENDS", backends_with(double := CudaDouble()))
    options = "--backend", "cuda", "-p", 0, "-n", 2, "-r", 1, "--no-check", "-b", 8, "--json"
    (whole,) = Model.load(tiny_gguf).placement(double.backend(), Limits(PROBE_TOKENS, 8)).parts
    double.memory = int(1.6 * whole.bytes)
    first, _ = mxtile("bench", tiny_gguf, *options, "-t", "1,2").json()["results"]
    assert "the embedding and layer 0 on the CPU" in first["placement"]


def test_auto_profiles_on_the_cpu(mxtile, monkeypatch, tiny_gguf):
    monkeypatch.setattr(backends, "BACKENDS", backends_with(double := CudaDouble()))
    (result,) = mxtile("bench", tiny_gguf, "--profile", "-p", 0, "-n", 2, "-r", 1, "--json").json()["results"]
    assert result["profile"] and not double.launched


@pytest.mark.oracle
@pytest.mark.parametrize("activations", ["bf16", "int8"])
def test_the_cpus_layers_are_interleaved_and_keep_its_own_activations(tiny_gguf, activations):
    model, limits = Model.load(tiny_gguf), Limits(8, gpu_layers=1)
    with (
        model.open(CudaDouble().backend(), limits, interleave=True, activation_dtype=activations) as asked,
        model.open(CudaDouble().backend(), limits) as plain,
    ):
        layouts = {w.name: w.layout.name for op in asked.sequences.program.ops for w in op.weights}
        assert (layouts["blk.0.ffn_up.weight"], layouts["blk.1.ffn_up.weight"]) == ("cpu", "tile")
        assert np.array_equal(asked.extend([5]), plain.extend([5]))


def test_a_stop_flag_ends_a_call():
    with open_sequences(CudaDouble().backend(), ending_in(*given(np.ones((4, 8)))), Limits(4)) as sequences:
        with stoppable() as flag, pytest.raises(KeyboardInterrupt):
            flag[0] = 1
            sequences.forward([1], 0)
        assert sequences.forward([1], 0).all()
