from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.data import stream_of
from tandem.types import TrainerState

STATE = TrainerState()


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(size=st.integers(1, 9), seed=st.integers(0, 2**63 - 1), takes=st.lists(st.integers(0, 20), max_size=5))
def test_the_order_depends_on_seed_and_position_alone(size, seed, takes):
    whole = stream_of(range(size), True, seed).take(sum(takes), STATE)
    stream = stream_of(range(size), True, seed)
    assert [prompt for n in takes for prompt in stream.take(n, STATE)] == whole
    assert stream.epoch == len(whole) / size
    stream.position = len(whole) // 3
    assert stream.take(len(whole) - stream.position, STATE) == whole[len(whole) // 3 :]


def test_each_epoch_and_seed_has_its_own_order_of_every_prompt():
    streams = [stream_of(range(20), True, seed) for seed in (0, 1, 2**32)]
    epochs = [tuple(stream.take(20, STATE)) for stream in streams for _ in range(2)]
    assert len(set(epochs)) == 6
    assert all(sorted(epoch) == list(range(20)) for epoch in epochs)


def test_the_order_is_fixed_so_that_old_runs_resume():
    assert stream_of(range(5), True, 7).take(10, STATE) == [4, 2, 0, 3, 1, 4, 3, 2, 1, 0]


def test_without_shuffling():
    assert stream_of("abc", False, 7).take(7, STATE) == list("abcabca")
