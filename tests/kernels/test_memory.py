import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.kernels.cpu.memory import MemoryPool


@given(st.lists(st.one_of(st.integers(0, 700), st.integers(-8, -1)), min_size=20, max_size=80))
def test_blocks_in_use_never_overlap_and_all_come_back(moves):
    pool, alive = MemoryPool(chunk=2048), []
    for number, move in enumerate(moves):
        if move >= 0:  # a view alone keeps its block
            alive.append((number, pool.take((move, 1)).fill_(number)[:, 0]))
        elif alive:
            del alive[move % len(alive)]
        if number % 7 == 0:
            pool.release()
        assert all(bool((tensor == mark).all()) and tensor.data_ptr() % 64 == 0 for mark, tensor in alive)
        assert pool.blocks_in_use == len(alive)
    alive.clear()
    pool.release()
    assert not pool.chunks


def test_freed_neighbours_make_room_for_a_larger_block():
    pool = MemoryPool(chunk=4096)
    first, second, third, _last = (pool.take((200,)) for _ in range(4))
    address = first.data_ptr()
    del first, third, second
    assert pool.take((600,)).data_ptr() == address


def test_ever_larger_blocks_leave_no_trail_of_chunks():
    pool = MemoryPool(chunk=1024)
    for size in range(1000, 9000, 1000):
        pool.take((size,))
    assert len(pool.chunks) == 1


def test_a_cache_gets_only_memory_that_was_used_before():
    pool = MemoryPool()
    pool.take((1000,))
    assert pool.take((2000,), otherwise=lambda: None) is None
    assert pool.chunk_of(pool.take((900,), otherwise=lambda: None))


def test_a_block_saved_for_the_backward_pass_is_in_use():
    pool, weight = MemoryPool(), torch.ones(5, requires_grad=True)
    loss = (weight * pool.take((5,)).fill_(3)).sum()
    pool.take((5,)).fill_(4)
    loss.backward()
    assert weight.grad.tolist() == [3] * 5
