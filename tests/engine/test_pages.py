"""The page allocator and the scheduler, against a cache that holds each token's whole history in place of its key."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tandem.engine import scheduler as scheduling
from tandem.engine.completion import Completion, Stops
from tandem.engine.pages import PagePool, PageTable, pages_for
from tandem.kernels import PAGE_SIZE
from tandem.types import Image, ImageFile, Request, Sampling, Tokens

# A few long runs of equal tokens, so that sequences often agree for whole pages and for parts of them.
SEQUENCES = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 70)), min_size=1, max_size=3).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)


@settings(max_examples=150)
@given(st.integers(1, 9), st.lists(SEQUENCES | st.integers(0, 5), max_size=25))
def test_a_page_is_never_lost_and_a_found_page_holds_the_right_tokens(size, actions):
    pool, tables, holds = PagePool(size), [], {}
    for action in actions:
        if isinstance(action, int):
            if tables:
                tables.pop(action % len(tables)).release()
        else:
            table, available = PageTable(pool, Tokens(action)), pool.available
            table.share_full_pages(len(action))
            shared = table.length // PAGE_SIZE
            assert [holds[page.number] for page in table.pages] == [
                action[: (n + 1) * PAGE_SIZE] for n in range(shared)
            ]
            if not table.reserve(len(action)):
                table.release()
                assert pool.available == available < pages_for(len(action))
                continue
            if partial := table.find_partial_page(len(action)):
                assert holds[partial[0].number][: table.length] == action[: table.length]
                pool.release(partial[0])
            table.extend_to(len(action))
            for index, page in list(enumerate(table.pages))[shared:]:
                assert page.users == 1
                holds[page.number] = action[: (index + 1) * PAGE_SIZE]
            tables.append(table)
        used = [page for table in tables for page in table.pages]
        assert all(page.users == used.count(page) and page.number < size for page in used)
        assert len({page.number for page in used}) == len(set(used)) == size - pool.available


def test_cached_pages_are_overwritten_last_and_the_oldest_first():
    pool, texts = PagePool(3), [[token] * PAGE_SIZE for token in range(4)]

    def is_cached(text):
        table = PageTable(pool, Tokens(text))
        table.share_full_pages(len(text))
        table.release()
        return bool(table.length)

    for text in texts:
        table = PageTable(pool, Tokens(text))
        table.reserve(PAGE_SIZE)
        table.extend_to(PAGE_SIZE)
        table.release()
    assert list(map(is_cached, texts)) == [False, True, True, True]


@pytest.mark.parametrize("start", [0, 5, PAGE_SIZE, PAGE_SIZE + 5, 2 * PAGE_SIZE + 5])
def test_equal_ids_that_stand_for_different_images_share_only_what_comes_before_the_image(start):
    scheduler, length = scheduling.Scheduler(max_batch_size=6), 2 * PAGE_SIZE + 20
    scheduler.pool.size = 20
    for digest in (b"cat", b"dog", b"cat"):
        scheduler.add(
            [Completion(Request(Tokens([7] * length, (Image(start, 9, ImageFile.of(digest)),)), 1, 0, Sampling(1)), 0)]
        )
    packed, _ = scheduler.schedule()
    assert packed.positions == [*range(length), *range(start, length), length - 1]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(SEQUENCES, st.integers(1, 3), st.integers(1, 40), st.integers(0, 30)), min_size=1, max_size=5),
    st.integers(4, 9),
    st.integers(1, 200),
)
def test_every_token_attends_to_exactly_its_own_history(requests, size, prefill):
    scheduler, cache, stops = scheduling.Scheduler(max_batch_size=6), {}, Stops(frozenset(), None)
    scheduler.pool.size = size
    completions = []

    def run_pass():
        layout, decoding = scheduler.schedule()
        if not layout:
            assert not scheduler.waiting
            return False

        def row(virtual):
            return layout.pages[virtual // PAGE_SIZE] * PAGE_SIZE + virtual % PAGE_SIZE

        cache.update(zip(map(row, layout.rows), zip(layout.positions, layout.ids, strict=True), strict=True))
        cache.update({target: cache[source] for target, source in layout.copies.items()})
        for output, completion in zip(layout.outputs, decoding, strict=True):
            start, stop, own_start, own_stop = layout.bounds[output]
            seen = [cache[row(virtual)] for virtual in (*range(start, stop), *range(own_start, own_stop))]
            assert seen == list(enumerate(completion.tokens))
            completion.append(completion.index % 2, 0.0, 0.0, stops)
        scheduler.record(decoding)
        return True

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduling, "PREFILL_TOKENS", prefill)
        for prompt, samples, new_tokens, delay in requests:
            completions += [
                Completion(Request(Tokens(prompt), samples, 0, Sampling(new_tokens)), n) for n in range(samples)
            ]
            scheduler.add(completions[-samples:])
            for _ in range(delay):
                run_pass()
        while run_pass():
            pass
    assert all(completion.finish_reason for completion in completions) and scheduler.pool.available == size
