import queue
import threading

from hypothesis import given
from hypothesis import strategies as st

from tandem.launch.hangs import HangDetector
from tandem.ranks import progress
from tandem.ranks.progress import Progress

LIMIT = 10


def verdicts(looks):
    detector = HangDetector(lambda rank: f"Rank {rank}")
    return [detector.observe(dict(enumerate(ranks)), 1, LIMIT) for ranks in looks]


def moving(mib=0):
    return Progress(mib, "layer")


def stuck(place, in_collective=False):
    return Progress(0, place, True, in_collective)


WAITING = stuck("all_reduce", in_collective=True)


@given(st.integers(2, 9).flatmap(lambda size: st.tuples(st.just(size), st.integers(0, size - 1))))
def test_the_rank_that_others_wait_for_is_named_once_the_limit_has_passed_even_if_it_is_busy(case):
    size, culprit = case
    looks = [[moving() if rank == culprit else WAITING for rank in range(size)]] * LIMIT
    assert verdicts(looks) == [None] * (LIMIT - 1) + [f"Rank {culprit} hangs at layer. The others have waited 10 s."]


def test_a_run_that_moves_or_that_waits_for_nothing_does_not_hang():
    short_waits = [[moving(), WAITING if n % LIMIT else moving()] for n in range(50)]
    writing = [[moving(n), WAITING] for n in range(50)]
    scoring = [[Progress(0), WAITING]] * 50
    for looks in (short_waits, writing, scoring):
        assert not any(verdicts(looks))


def test_a_silent_rank_is_named_before_those_that_wait_for_it():
    looks = [[WAITING, stuck("a"), moving()]] * 3 + [[WAITING, stuck("a"), None]] * (LIMIT - 3)
    assert verdicts(looks)[-2:] == [None, "Rank 2 is frozen, and has not answered for 7 s."]


def test_where_none_is_in_a_collective_the_odd_one_out_comes_first():
    ranks = [stuck("synchronize" if rank == 5 else "item") for rank in range(6)]
    verdict = verdicts([ranks] * LIMIT)[-1]
    assert "stuck for 10 s. Rank 5 is at synchronize; Rank 0 is at item" in verdict
    assert verdict.endswith("(and 2 more).")


def test_a_call_that_goes_on_is_told_from_a_new_call_at_the_same_line():
    arrived = threading.Semaphore(0)
    go_on = queue.SimpleQueue()

    def step():
        return arrived.release() or go_on.get()

    def work():
        with progress.working():
            while step():
                pass

    def looks():
        arrived.acquire()
        while not (first := progress.measure()).place.endswith("in step"):  # it has yet to leave `release`
            pass
        return first.is_stuck, progress.measure().is_stuck

    thread = threading.Thread(target=work)
    thread.start()
    try:
        assert looks() == (False, True)
        go_on.put(True)
        assert looks() == (False, True)
    finally:
        go_on.put(False)
        thread.join()
    assert progress.measure().place is None
