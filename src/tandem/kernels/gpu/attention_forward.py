"""The forward pass of attention.

A sequence's keys are cut into segments at fixed positions. Each segment's sums start from nothing, and the segments
are merged in order. In training one program does all that. In a decode step of few samples, several programs take a
segment each and `merge_segments` follows, with the same arithmetic and so the same bits.

In a decode step of many samples, a first launch sums over the prompts, each once for all its samples. A second goes on
from those sums, which pass through memory unchanged, with a program for each sample. Then `merge_segments` follows.
"""

import triton
import triton.language as tl

from tandem.kernels.gpu.attention_tiles import (
    FAR,
    PAGE,
    lanes_from,
    load_rows,
    next_stretch,
    rows_at,
    sequences,
    store_rows,
)
from tandem.kernels.gpu.common import Scalar, capped, dot

NO_SCORE = tl.constexpr(-1e30)  # finite, so that a lane that has seen nothing yet makes no NaN


@triton.jit(do_not_specialize=["lanes", "segments"])
def attend(
    query: tl.tensor, query_head: Scalar, query_row: Scalar, key: tl.tensor, key_head: Scalar, key_row: Scalar,
    value: tl.tensor, value_head: Scalar, value_row: Scalar,
    bounds: tl.tensor, hidden: tl.tensor, lanes: Scalar, tiles: tl.tensor, pages: tl.tensor, scale: Scalar,
    output: tl.tensor, log_totals: tl.tensor, mixtures: tl.tensor, statistics: tl.tensor, segments: Scalar,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, KEY_WIDTH: tl.constexpr,
    VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr, SOFTCAP: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr,
    SEGMENT: tl.constexpr, PART: tl.constexpr,
) -> None:  # fmt: skip
    """Attend from one tile of lanes. Given `mixtures` and `statistics`, it leaves each segment's sums there.

    PART is "all" of the keys, the whole blocks of the "prompt", or the "rest" after a launch for the prompt.
    """
    shared_head = tl.program_id(1).to(tl.int64)
    token, head, used = _tile(tiles, lanes, GROUP, LANES)
    queries = load_rows(query + head * query_head + token.to(tl.int64) * query_row, used, KEY_SIZE, KEY_WIDTH)
    _, shared, _, first_seen, length = sequences(bounds, token, used, hidden)
    if PART == "prompt":
        length = shared // KEYS * KEYS
    key += shared_head * key_head
    value += shared_head * value_head

    whole_peak, whole_total, whole_mixed = _no_sums(LANES, VALUE_WIDTH)
    first_segment, stop_segment = _segments_seen(first_seen, length, used, SEGMENT)
    for segment in range(first_segment + tl.program_id(2), stop_segment, tl.num_programs(2)):
        shared_start, shared, own_start, done, end = sequences(bounds, token, used, hidden)
        done = tl.maximum(done, segment * SEGMENT)
        end = tl.minimum(end, (segment + 1) * SEGMENT)
        if PART == "prompt":
            end = tl.minimum(end, shared // KEYS * KEYS)
        if PART == "rest":
            prompt_end = tl.minimum(end, shared // KEYS * KEYS)
            slot = _places(tiles, lanes, HEADS, GROUP, LANES)[0] * segments + segment
            peak, total, mixed = _stored_sums(mixtures, statistics, slot, done < prompt_end, VALUE_SIZE, VALUE_WIDTH)
            done = tl.maximum(done, prompt_end)
        else:
            peak, total, mixed = _no_sums(LANES, VALUE_WIDTH)
        while tl.max(end - done, 0) > 0:
            trunk_start, trunk, branch_start, until, start, stop = next_stretch(
                bounds, token, shared_start, shared, own_start, done, end, KEYS
            )
            if pages is not None:
                page = _pages_at(pages, start, stop, trunk_start, trunk, branch_start, KEYS)
            for at in range(start, stop, KEYS):
                position = at + tl.arange(0, KEYS)
                row = rows_at(position, trunk_start, trunk, branch_start)
                if pages is not None:  # they are looked up a turn ahead, so that the keys' loads need not wait
                    row = page.to(tl.int64) * PAGE + row % PAGE
                    page = _pages_at(pages, at + KEYS, stop, trunk_start, trunk, branch_start, KEYS)
                keys = load_rows(key + row * key_row, position < stop, KEY_SIZE, KEY_WIDTH)
                scores = capped(dot(queries, tl.trans(keys), tl.zeros((LANES, KEYS), tl.float32)) * scale, SOFTCAP)
                visible = (done[:, None] <= position[None, :]) & (position[None, :] < until[:, None])
                scores = tl.where(visible, scores, -float("inf"))
                higher = tl.maximum(peak, tl.max(scores, 1))
                weights = tl.exp(scores - higher[:, None])
                fade = tl.exp(peak - higher)
                values = load_rows(value + row * value_row, position < stop, VALUE_SIZE, VALUE_WIDTH)
                mixed = dot(weights.to(values.dtype), values, mixed * fade[:, None])
                total = total * fade + tl.sum(weights, 1)
                peak = higher
            done = tl.maximum(done, until)

        if mixtures is None:
            whole_peak, whole_total, whole_mixed = _merged(whole_peak, whole_total, whole_mixed, peak, total, mixed)
        else:
            place, stored = _places(tiles, lanes, HEADS, GROUP, LANES)
            slot = place * segments + segment
            tl.store(statistics + 2 * slot, peak, stored)
            tl.store(statistics + 2 * slot + 1, total, stored)
            store_rows(mixtures + slot * VALUE_SIZE, mixed, stored, VALUE_SIZE, VALUE_WIDTH)
    if mixtures is None:
        place, used = _places(tiles, lanes, HEADS, GROUP, LANES)
        _store_result(output, log_totals, place, used, whole_peak, whole_total, whole_mixed, VALUE_SIZE, VALUE_WIDTH)


@triton.jit(do_not_specialize=["lanes", "segments"])
def merge_segments(
    bounds: tl.tensor, hidden: tl.tensor, lanes: Scalar,
    output: tl.tensor, log_totals: tl.tensor, mixtures: tl.tensor, statistics: tl.tensor, segments: Scalar,
    HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr, LANES: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> None:  # fmt: skip
    """Finish what `attend` has left in `mixtures` and `statistics`. Here the lanes run over all heads."""
    place = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    used = place < lanes
    _, _, _, first_seen, length = sequences(bounds, place // HEADS, used, hidden)
    whole_peak, whole_total, whole_mixed = _no_sums(LANES, VALUE_WIDTH)
    first_segment, stop_segment = _segments_seen(first_seen, length, used, SEGMENT)
    for segment in range(first_segment, stop_segment):
        seen = (first_seen < (segment + 1) * SEGMENT) & (segment * SEGMENT < length)  # the others were never written
        slot = place * segments + segment
        peak, total, mixed = _stored_sums(mixtures, statistics, slot, seen, VALUE_SIZE, VALUE_WIDTH)
        whole_peak, whole_total, whole_mixed = _merged(whole_peak, whole_total, whole_mixed, peak, total, mixed)
    _store_result(output, log_totals, place, used, whole_peak, whole_total, whole_mixed, VALUE_SIZE, VALUE_WIDTH)


@triton.jit
def _tile(tiles: tl.tensor, lanes: Scalar, GROUP: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """The lanes of this program. The loads are volatile so that the compiler does not reuse an earlier call's."""
    limits = tiles + tl.program_id(0)
    stop = tl.minimum(tl.load(limits + 1, volatile=True), lanes)
    return lanes_from(tl.load(limits, volatile=True), stop, tl.program_id(1).to(tl.int64), GROUP, LANES)


@triton.jit
def _places(tiles: tl.tensor, lanes: Scalar, HEADS: tl.constexpr, GROUP: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """Where the lanes' results go. It is worked out anew, so that it takes no registers while keys are visited."""
    token, head, used = _tile(tiles, lanes, GROUP, LANES)
    return token.to(tl.int64) * HEADS + head, used


@triton.jit
def _pages_at(
    pages: tl.tensor, at: Scalar, stop: Scalar, trunk_start: Scalar, trunk: Scalar, branch_start: Scalar,
    KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The cache page of each key in the block that begins at a position."""
    position = at + tl.arange(0, KEYS)
    return tl.load(pages + rows_at(position, trunk_start, trunk, branch_start) // PAGE, position < stop, 0).to(tl.int32)


@triton.jit
def _segments_seen(first_seen: tl.tensor, length: tl.tensor, used: tl.tensor, SEGMENT: tl.constexpr) -> tl.tuple:
    """The range of segments in which any lane sees a key."""
    return tl.min(tl.where(used, first_seen, FAR), 0) // SEGMENT, (tl.max(length, 0) + SEGMENT - 1) // SEGMENT


@triton.jit
def _no_sums(LANES: tl.constexpr, VALUE_WIDTH: tl.constexpr) -> tl.tuple:
    """For each lane: the highest score, the total of the weights and the weighted values, before any key."""
    peak = tl.full((LANES,), NO_SCORE, tl.float32)
    return peak, tl.zeros((LANES,), tl.float32), tl.zeros((LANES, VALUE_WIDTH), tl.float32)


@triton.jit
def _stored_sums(
    mixtures: tl.tensor, statistics: tl.tensor, slot: tl.tensor, written: tl.tensor,
    VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sums that an earlier launch has left. A lane for which none were `written` has seen no key."""
    peak = tl.load(statistics + 2 * slot, written, NO_SCORE)
    total = tl.load(statistics + 2 * slot + 1, written, 0.0)
    return peak, total, load_rows(mixtures + slot * VALUE_SIZE, written, VALUE_SIZE, VALUE_WIDTH)


@triton.jit
def _merged(
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor,
    next_peak: tl.tensor, next_total: tl.tensor, next_mixed: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The sums over two runs of keys. Where a lane saw nothing of one, those of the other are unchanged."""
    higher = tl.maximum(peak, next_peak)
    fade = tl.exp(peak - higher)
    next_fade = tl.exp(next_peak - higher)
    return higher, total * fade + next_total * next_fade, mixed * fade[:, None] + next_mixed * next_fade[:, None]


@triton.jit
def _store_result(
    output: tl.tensor, log_totals: tl.tensor, place: tl.tensor, used: tl.tensor,
    peak: tl.tensor, total: tl.tensor, mixed: tl.tensor, VALUE_SIZE: tl.constexpr, VALUE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    total = tl.where(used, total, 1.0)
    store_rows(output + place * VALUE_SIZE, mixed / total[:, None], used, VALUE_SIZE, VALUE_WIDTH)
    tl.store(log_totals + place, peak + tl.log(total), used)
