import numpy as np
import pytest

from mxtile.native.cpu.peaks import READ_BLOCK, PeakLoops


@pytest.mark.parametrize("streams", [1, 3, 8])
@pytest.mark.parametrize("threads", [1, 3])
def test_the_reading_loop_reads_every_word_once(streams, threads):
    words = np.random.default_rng(0).integers(0, 1 << 32, 7 * READ_BLOCK // 4, np.uint32)
    assert PeakLoops(threads, 2048).read(words.view(np.uint8), streams) == np.bitwise_xor.reduce(words)


@pytest.mark.parametrize("integers", [False, True])
def test_products_are_counted_for_every_thread_and_round(integers):
    assert PeakLoops(3, 0).multiply(integers, 640) == 30 * PeakLoops(1, 0).multiply(integers, 64) > 0
