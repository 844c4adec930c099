"""Linear attention in PyTorch's own operations, a chunk of tokens at a time. Its bits depend on where chunks begin."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.kernels.interface import Recurrence, differentiable
from tandem.kernels.segments import Level, Segments

CHUNK = 64


def linear_attention(inputs: Recurrence, segments: Segments, states: Tensor, delta: bool) -> Tensor:
    """Run the gated delta rule, or without `delta` Mamba-2's recurrence, in at least float32."""
    tokens, heads, size = inputs.value.shape
    parts = (*inputs[:3], inputs.log_decay[..., None], inputs.beta[..., None])
    # Each gets a row of zeros to pad chunks with, which leaves a state as it is.
    padded = [F.pad(part.to(states.dtype), (0, 0, 0, 0, 0, 1)) for part in parts]
    padded[:2] = (part[:, :, None].expand(-1, -1, heads // part.shape[1], -1).flatten(1, 2) for part in padded[:2])
    output = states.new_zeros(tokens + 1, heads, size)
    store = Tensor.index_copy if differentiable(*inputs) else Tensor.index_copy_
    with torch.autocast(states.device.type, enabled=False):
        for level in segments.levels:
            rows, counts = _chunks(level, padding=tokens)
            chunks = Recurrence(*(part[rows].transpose(1, 2) for part in padded))
            results, last = _run_chunks(chunks, counts, states[level.table[:, 2]], delta)
            output[rows] = results.transpose(1, 2)
            states = store(states, 0, level.table[:, 3], last)
    return output[:tokens].to(inputs.value.dtype)


def _chunks(level: Level, padding: int) -> tuple[Tensor, list[int]]:
    """Return the rows of every segment's first chunk, then of every second one, and so on, and how many each are."""
    size = min(CHUNK, level.lengths[0])
    counts = [sum(length > at for length in level.lengths) for at in range(0, level.lengths[0], size)]
    starts = torch.cat([level.table[:count, :1] + index * size for index, count in enumerate(counts)])
    stops = torch.cat([level.table[:count, 1:2] for count in counts])
    rows = starts + torch.arange(size, device=starts.device)
    return rows.masked_fill(rows >= stops, padding), counts


def _run_chunks(chunks: Recurrence, counts: list[int], state: Tensor, delta: bool) -> tuple[Tensor, Tensor]:
    """Inputs are [chunks, heads, tokens, size]. Only the last loop depends on the states."""
    query, key, value, log_decay, beta = chunks
    causal = key.new_ones(key.shape[2], key.shape[2]).tril()
    since_start = causal @ log_decay  # `cumsum` need not repeat its bits on a GPU
    to_end = since_start[:, :, -1:] - since_start
    between = ((since_start - since_start.mT) * causal).exp() * causal

    # A token adds its key times `new - old @ state`, for the state at the start of its chunk.
    new = beta * value
    old = beta * key * since_start.exp() * delta
    if delta and len(causal) > 1:
        overlaps = (beta * key @ key.mT * between).tril(-1)
        solved = torch.linalg.solve_triangular(overlaps, torch.cat([new, old], dim=-1), upper=False, unitriangular=True)
        new, old = solved.split([new.shape[-1], old.shape[-1]], dim=-1)
    parts = new, old, query * since_start.exp(), query @ key.mT * between, key * to_end.exp(), since_start[:, :, -1:]

    results = []
    for new, old, queries, scores, keys, whole_decay in zip(*(part.split(counts) for part in parts), strict=True):
        running, finished = state[: len(new)], state[len(new) :]
        added = new - old @ running
        results.append(queries @ running + scores @ added)
        state = torch.cat([whole_decay.exp() * running + keys.mT @ added, finished])
    return torch.cat(results), state
