"""What a streamed model computes, and what it reads for that."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from mxtile.formats.gguf.reader import open_gguf
from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.native.ops import Experts
from mxtile.recipes.repack.repacking import repack
from mxtile.runtime.model import Model
from mxtile.runtime.streaming.settings import Streaming
from mxtile.system import direct_reader
from tests.foreign_files import requantize
from tests.native.reference import reference_logits
from tests.tiny_models import write_checkpoint

pytestmark = pytest.mark.usefixtures("kilobytes")
TOKENS = [(5 + 37 * position + position**2) % 290 for position in range(50)]
LAYERS, EXPERTS, TOP_K, SLOT = 3, 12, 4, 36.864


def opened(path, streaming=None, backend="auto", **options):
    return Model.load(path).open(select_backend(backend), Limits(64, 24, 2), streaming=streaming, **options)


def logits(context):
    """Of a long batch, a short one, a pair of batches of which only the end counts, and lone tokens."""
    with context:
        found = [context.extend_each(TOKENS[:20]).copy(), context.extend_each(TOKENS[20:23]).copy()]
        found.append(context.extend(TOKENS[:27])[None].copy())
        return np.concatenate(found + [context.extend_each([token]).copy() for token in TOKENS[:12]])


def holding(slots, **settings):
    return Streaming(int(slots * SLOT) + 1, **settings)


@pytest.mark.parametrize("overlap", [True, False])
def test_every_cache_size_gives_the_resident_logits(tiny_mixture, overlap):
    wanted = logits(opened(tiny_mixture))
    for slots in range(2, LAYERS * EXPERTS + 2):
        context = opened(tiny_mixture, holding(slots, overlap=overlap, io_threads=1 + slots % 4))
        assert context.store.slots == min(slots, LAYERS * EXPERTS)
        np.testing.assert_array_equal(logits(context), wanted)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("granitemoe", "--layout cpu"),
        ("granitemoe", "--recipe nvfp4 --layout ggml"),
        ("mixtral", "--recipe nvfp4 --set blk.0.ffn_up_exps*=mxfp8 --set blk.1.ffn_down_exps*=bf16"),
        ("qwen3moe", "--recipe mxfp4 --layout cpu --set blk.1.ffn_gate_exps*=q8_0"),
        ("qwen35moe", "--recipe nvfp4 --layout cpu"),
    ],
)
def test_architectures_formats_and_layouts(mxtile, tmp_path, architecture, options):
    path = tmp_path / "model.gguf"
    assert not mxtile(
        "quantize",
        write_checkpoint(tmp_path / "in", architecture),
        "--calibration",
        "none",
        "-o",
        path,
        *options.split(),
    ).status
    for backend, activation_dtype in (("auto", None), ("scalar", None), ("auto", "fp8")):
        wanted = logits(opened(path, None, backend, activation_dtype=activation_dtype))
        for size in (200, 300, 10000):
            np.testing.assert_array_equal(
                logits(opened(path, Streaming(size), backend, activation_dtype=activation_dtype)), wanted
            )


def test_a_split_file(tiny_mixture, tmp_path):
    path = requantize(tiny_mixture, tmp_path / "split.gguf", GGMLQuantizationType.Q8_0, split_max_tensors=4)
    np.testing.assert_array_equal(logits(opened(path, Streaming(200))), logits(opened(path)))


def test_a_stock_type_in_both_layouts(tiny_mixture, tmp_path):
    stock = requantize(tiny_mixture, tmp_path / "stock.gguf", GGMLQuantizationType.Q5_0)
    wanted = logits(opened(stock))
    for path in (stock, repack(stock, tmp_path / "cpu.gguf", "cpu").output):
        np.testing.assert_array_equal(logits(opened(path, Streaming(200))), wanted)


def test_without_direct_reads(tiny_mixture, monkeypatch):
    monkeypatch.setattr(direct_reader, "_open_direct", lambda path: None)
    context = opened(tiny_mixture, holding(5))
    assert not context.store.is_direct
    np.testing.assert_array_equal(logits(context), logits(opened(tiny_mixture)))


@pytest.mark.parametrize("overlap", [True, False])
def test_a_batch_reads_each_expert_once(tiny_mixture, overlap):
    with opened(tiny_mixture, holding(2, overlap=overlap)) as context:
        context.extend_each(TOKENS[:24])
        tally = context.counters()
    assert tally.hits == 0 and LAYERS * TOP_K < tally.misses <= LAYERS * EXPERTS
    stored = 3 * 64 * 128 * 6.25 / 8
    assert stored <= tally.bytes_read / tally.misses <= SLOT * 1000


def test_a_whole_cache_reads_nothing_twice(tiny_mixture):
    with opened(tiny_mixture, Streaming(overlap=False)) as context:
        for token in TOKENS:
            context.extend_each([token])
        first = context.counters()
        context.rewind(0)
        for token in TOKENS:
            context.extend_each([token])
        second = context.counters() - first
    assert first.hits + first.misses == second.hits == len(TOKENS) * LAYERS * TOP_K
    assert (second.bytes_read, second.stall_seconds, second.hit_rate) == (0, 0, 1) and first.misses <= LAYERS * EXPERTS


def test_dropping_everything_cold_leaves_the_heaviest_with_all_the_weight(tiny_mixture):
    with opened(tiny_mixture, holding(2, overlap=False, drop_below=TOP_K), "scalar") as context:
        found, tally = context.extend_each(TOKENS[:1])[0].copy(), context.counters()
    program = Model.load(tiny_mixture).program
    for op in program.ops:
        if isinstance(op, Experts):
            vars(op)["top_k"] = 1
    np.testing.assert_allclose(found, reference_logits(program, TOKENS[:1])[0], atol=2e-3)
    assert (tally.hits, tally.misses, tally.dropped) == (0, LAYERS, LAYERS * (TOP_K - 1))
    assert (tally.hit_rate, tally.dropped_share) == (0, 0.75)


def test_a_higher_threshold_drops_more(tiny_mixture):
    tallies = []
    for threshold in (0, 0.5, 1, 2):
        with opened(tiny_mixture, holding(8, overlap=False, drop_below=threshold)) as context:
            for token in TOKENS:
                context.extend_each([token])
            tallies.append(context.counters())
    assert 0 == tallies[0].dropped < tallies[1].dropped < tallies[2].dropped < tallies[3].dropped
    for tally in tallies:
        assert tally.hit_rate == tally.hits / (len(TOKENS) * LAYERS * TOP_K)


def test_a_prompts_last_lone_token_drops_nothing(tiny_mixture):
    with opened(tiny_mixture) as resident, opened(tiny_mixture, holding(2, drop_below=TOP_K)) as streamed:
        streamed.extend_each([1])
        streamed.rewind(0)
        np.testing.assert_array_equal(streamed.extend(TOKENS[:25]), resident.extend(TOKENS[:25]))


def cached_share(path):
    """Of the file's pages, those in the page cache."""
    mapped = np.memmap(path, np.uint8, "r")
    pages = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(mapped.size), pages.ctypes)
    return (pages & 1).mean()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep the pages that were there")
@pytest.mark.parametrize("is_direct", [True, False])
def test_experts_stay_out_of_the_page_cache(mxtile, tmp_path, monkeypatch, is_direct):
    path, sizes = tmp_path / "model.gguf", {"num_hidden_layers": 1, "intermediate_size": 2048, "num_local_experts": 12}
    assert not mxtile(
        "quantize", write_checkpoint(tmp_path / "in", "granitemoe", **sizes), "-o", path, "--recipe", "bf16"
    ).status
    with direct_reader.open_uncached(next(iter(open_gguf(path).tensors.values())).place.file):
        if cached_share(path) > 0.5:
            pytest.skip("this file system lies in memory")
    if not is_direct:
        monkeypatch.setattr(direct_reader, "_open_direct", lambda path: None)
    with opened(path, Streaming(4000)) as context:
        context.extend_each(TOKENS[:24])
        assert context.counters().bytes_read > 0.7 * path.stat().st_size and cached_share(path) < 0.3


def test_neither_batches_nor_cached_experts_are_dropped(tiny_mixture):
    with opened(tiny_mixture) as resident, opened(tiny_mixture, Streaming(drop_below=TOP_K)) as streamed:
        np.testing.assert_array_equal(streamed.extend(TOKENS[:8]), resident.extend(TOKENS[:8]))
        for context in (resident, streamed):
            context.rewind(7)
        np.testing.assert_array_equal(streamed.extend_each(TOKENS[7:8]), resident.extend_each(TOKENS[7:8]))
        assert streamed.counters().dropped == 0
