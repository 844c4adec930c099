from hypothesis import given
from hypothesis import strategies as st

from tandem.launch.hangs import HangDetector
from tandem.ranks.progress import Progress

LIMIT = 10


def verdicts(looks):
    detector = HangDetector(lambda rank: f"Rank {rank}")
    return [detector.observe(dict(enumerate(ranks)), 1, LIMIT) for ranks in looks]


@given(st.integers(2, 9).flatmap(lambda size: st.tuples(st.just(size), st.integers(0, size - 1))))
def test_the_rank_that_is_behind_is_named_once_the_limit_has_passed_even_if_it_is_busy(case):
    size, culprit = case
    waiting = Progress(8, 0, "all_reduce")
    looks = [[Progress(7, 0, f"loop:{n % 2}") if r == culprit else waiting for r in range(size)] for n in range(11)]
    assert verdicts(looks) == [None] * LIMIT + [f"Rank {culprit} hangs at loop:0. The others have waited 10 s."]


def test_a_run_that_moves_or_that_waits_for_nothing_does_not_hang():
    counting = [[Progress(n // 9, 0, "a"), Progress(n // 9 + 1, 0, "a")] for n in range(50)]
    writing = [[Progress(1, n, "save"), Progress(2, 0, "announce")] for n in range(50)]
    computing = [[Progress(1, 0, f"layer:{n % 2}")] * 2 for n in range(50)]
    scoring = [[Progress(1, 0, None), Progress(2, 0, "announce")]] * 50
    for looks in (counting, writing, computing, scoring):
        assert not any(verdicts(looks))


def test_silence_goes_before_the_count():
    looks = [[Progress(1, 0, "a"), Progress(1, 0, "a"), Progress(2, 0, "a")]]
    looks += [[Progress(1, 0, "a"), Progress(1, 0, "a"), None]] * LIMIT
    assert verdicts(looks)[-2:] == [None, "Rank 2 is frozen, and has not answered for 10 s."]


def test_where_none_is_behind_the_odd_one_out_comes_first():
    ranks = [Progress(3, 0, "synchronize" if rank == 5 else "item") for rank in range(6)]
    verdict = verdicts([ranks] * 11)[-1]
    assert "has failed. Rank 5 is at synchronize; Rank 0 is at item" in verdict
    assert verdict.endswith("(and 2 more).")
