"""Random forests of segments, and the recurrence written out for one sequence."""

import torch

from tandem.kernels import Recurrence
from tandem.kernels.segments import FIRST_SLOT, Segment, Segments


def forest(shapes):
    """`shapes` has (prompt length, sample lengths) for each tree. Returns the segments, and each path's rows."""
    segments, paths = [], []
    for slot, (prompt, samples) in enumerate(shapes, FIRST_SLOT):
        first = segments[-1].stop if segments else 0
        segments.append(Segment(first, first + prompt, target=slot))
        paths.append([*range(first, first + prompt)])
        for length in samples:
            segments.append(Segment(segments[-1].stop, segments[-1].stop + length, source=slot))
            paths.append([*range(first, first + prompt), *range(*segments[-1][:2])])
    return Segments.of(segments, torch.device("cpu")), paths


def random_recurrence(tokens, key_heads, group, key_size, value_size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    query, key = torch.randn(2, tokens, key_heads, key_size, generator=generator) / key_size**0.5
    value = torch.randn(tokens, key_heads * group, value_size, generator=generator)
    decay, beta = torch.rand(2, tokens, key_heads * group, generator=generator)
    return Recurrence(query, key, value, -3 * decay**4, beta)


def new_states(inputs, slots):
    kind = torch.promote_types(inputs.value.dtype, torch.float32)
    return torch.zeros(slots, inputs.value.shape[1], inputs.key.shape[2], inputs.value.shape[2], dtype=kind)


def in_one_pass(kernels, inputs, segments, delta):
    return kernels.linear_attention(inputs, segments, new_states(inputs, segments.slots), delta)


def in_pieces(kernels, inputs, rows, size, delta):
    """One path, in passes of `size` tokens that keep their state in a slot."""
    states, results = new_states(inputs, FIRST_SLOT + 1), []
    for index, piece in enumerate(torch.tensor(rows).split(size)):
        segments = Segments.of([Segment(0, len(piece), FIRST_SLOT * bool(index), FIRST_SLOT)], torch.device("cpu"))
        results.append(kernels.linear_attention(Recurrence(*(x[piece] for x in inputs)), segments, states, delta))
    return torch.cat(results)


def by_definition(inputs, paths, delta):
    query, key, value, log_decay, beta = inputs
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], dim=1)[:, :, None] for x in (query, key))
    results = {}
    for rows in paths:
        state = new_states(inputs, 1)[0]
        for row in rows:
            state = state * log_decay[row, :, None, None].exp()
            state = state + key[row].mT * beta[row, :, None, None] * (value[row, :, None] - delta * key[row] @ state)
            results[row] = (query[row] @ state)[:, 0]
    return torch.stack([results[row] for row in sorted(results)])
