from dataclasses import replace

import pytest

from mxtile.formats.quant.table import MXFP6
from mxtile.native.ops import Attention
from mxtile.runtime.benchmark.workloads import Workload, token_work, workloads
from tests.native.programs import delta_net, small_model

ATTENTION, FEED_FORWARD, HEAD = 128 * (128 + 64 + 64 + 128), 3 * 128 * 192, 101 * 128
"""The weights of `small_model`, which has two layers. Its head is padded to 112 rows."""
BYTES_PER_WEIGHT, HEADERS, POSITION_BYTES = 832 / 1024, 32, 2 * 64 * 2


def test_workloads():
    found = workloads([512, 0, 512], [128], [0, 4096])
    assert [test.label for test in found] == ["pp512", "tg128", "pp512 @ d4096", "tg128 @ d4096"]


def test_decoding_reads_every_matrix_and_the_cache_but_not_the_embedding():
    work = token_work(small_model(MXFP6), Workload("tg", 3, depth=10), 1)
    weights = (2 * (ATTENTION + FEED_FORWARD) + 112 * 128) * BYTES_PER_WEIGHT + 15 * HEADERS
    assert work.bytes == pytest.approx(weights + 2 * 12 * POSITION_BYTES)
    assert work.integer_products == pytest.approx(2 * (ATTENTION + FEED_FORWARD) + HEAD)
    assert work.float_products == pytest.approx(2 * 12 * 2 * 128)


def test_prefill_uses_the_head_once_and_the_other_weights_once_a_batch():
    work = token_work(small_model(MXFP6), Workload("pp", 10), 4) * 10
    layers = 2 * (ATTENTION + FEED_FORWARD) * BYTES_PER_WEIGHT + 14 * HEADERS
    head = 112 * 128 * BYTES_PER_WEIGHT + HEADERS
    assert work.bytes == pytest.approx(3 * layers + head + 2 * (4 + 8 + 10) * POSITION_BYTES)
    assert work.integer_products == pytest.approx(10 * 2 * (ATTENTION + FEED_FORWARD) + HEAD)
    assert work.float_products == pytest.approx(2 * 55 * 2 * 128)


def test_a_recurrent_state_is_read_once_a_batch_at_any_depth():
    state, taps = 4 * 24 * 40, 4 * (2 * 2 * 24 + 4 * 40)
    work = token_work(delta_net(1), Workload("pp", 10, depth=1000), 5)
    assert (work.bytes, work.products) == pytest.approx((4 * state / 5, 3 * state + taps))


def test_only_the_chosen_experts_and_the_window_count():
    program = small_model(MXFP6, experts=8)
    ops = [replace(op, top_k=2) if hasattr(op, "top_k") else op for op in program.ops]
    ops = [replace(op, window=5) if isinstance(op, Attention) else op for op in ops]
    work = token_work(replace(program, ops=tuple(ops)), Workload("tg", 1, depth=100), 1)
    assert work.integer_products == 2 * (ATTENTION + 2 * FEED_FORWARD) + HEAD
    assert work.float_products == 2 * (5 * 2 * 128 + 8 * 128)
    weights = (2 * (ATTENTION + 2 * FEED_FORWARD) + 112 * 128) * BYTES_PER_WEIGHT + 2 * 8 * 128 * 4
    assert work.bytes == pytest.approx(weights + 2 * 5 * POSITION_BYTES, abs=15 * HEADERS)
