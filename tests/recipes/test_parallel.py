import itertools
import threading

from mxtile.recipes.parallel import AHEAD_PER_THREAD, Workers


def test_results_keep_their_order_when_a_later_one_finishes_first():
    second_done = threading.Event()

    def work(item):
        if item == 0:
            assert second_done.wait(30)
        second_done.set()
        return item

    with Workers(2) as workers:
        assert list(workers.map(work, range(30))) == list(range(30))


def test_chained_maps_run_on_one_thread_and_stay_a_bounded_way_ahead():
    source = itertools.count()
    with Workers(1) as workers:
        assert list(itertools.islice(workers.map(str, workers.map(abs, source)), 3)) == ["0", "1", "2"]
    assert next(source) <= 3 + 2 * AHEAD_PER_THREAD
