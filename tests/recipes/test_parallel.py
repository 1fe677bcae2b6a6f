import itertools
import threading
from concurrent.futures import CancelledError

import pytest

from mxtile.native.backends import select_backend
from mxtile.native.engine import Limits
from mxtile.recipes.parallel import AHEAD_PER_THREAD, Lazy, Workers, raise_if_cancelled
from tests.native.programs import delta_net, open_sequences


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


def test_a_task_takes_made_arguments_and_the_results_of_earlier_tasks():
    with Workers(1) as workers:
        first = workers.dispatch(divmod, Lazy(lambda: 17), 5)
        assert workers.dispatch(sum, first, 100).result() == 105


def test_an_interruption_stops_running_work_and_starts_no_more():
    running, started = threading.Event(), []

    def endless():
        running.set()
        while True:
            raise_if_cancelled()

    with pytest.raises(KeyboardInterrupt), Workers(1) as workers:
        task = workers.submit(endless)
        workers.submit(lambda: started.append(True))
        assert running.wait(30)
        raise KeyboardInterrupt
    assert isinstance(task.exception(), CancelledError) and not started
    raise_if_cancelled()  # Other threads go on.


def test_closing_stops_an_engine_call_in_a_worker():
    program, started = delta_net(8), threading.Event()
    with open_sequences(select_backend("scalar"), program, Limits(8)) as sequences:

        def endless():
            started.set()
            while True:
                sequences.forward(range(8), 0)

        with Workers(1) as workers:
            task = workers.submit(endless)
            started.wait()
        assert isinstance(task.exception(), KeyboardInterrupt)
