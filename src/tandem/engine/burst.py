"""Several decode steps in a row, during which the host only feeds the device and never waits for it.

Only the tokens depend on the step before, and they stay on the device. Positions, cache rows and randomness are known
ahead. A sample that ends early runs on in the rows that it has reserved, and what it makes there is dropped.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tandem.engine.completion import Completion, next_draws
from tandem.engine.graphs import Graphs
from tandem.kernels import Draws, KeySpans
from tandem.model.attention import KVCache
from tandem.model.packing import Layout
from tandem.model.policy import Policy

BURST_STEPS = 16
GROWTH = torch.tensor([1, 1, 0, 0, 0, 1])  # of a place in each step. A place is a position, a row and four bounds.


class Slots:
    """A decode step for a fixed number of samples, on tensors that stay where they are."""

    def __init__(self, policy: Policy, cache: KVCache, size: int, graphs: Graphs | None) -> None:
        self.policy, self.cache, self.graphs = policy, cache, graphs
        spare, device = cache.rows - 1, policy.device
        self.idle = torch.tensor([0, spare, 0, 0, spare, spare + 1])
        self.places = self.idle.repeat(size, 1).to(device)
        self.ids, top_k = (torch.zeros(size, dtype=torch.int64, device=device) for _ in range(2))
        uniform, temperature, top_p = (torch.ones(size, dtype=torch.float32, device=device) for _ in range(3))
        self.draws = Draws(uniform, temperature, top_p, top_k)
        self.outcome = torch.zeros(size, 3, dtype=torch.float64, device=device)  # token, log-probability, entropy
        self._replays: dict[bool, Callable[[], None]] = {}

    def step(self) -> None:
        mode, spans = self.policy.mode, KeySpans(self.places[:, 2:], resident=True)
        logits = self.policy.decode_resident(self.ids, self.places[:, 0], self.places[:, 1], spans, self.cache)
        results = mode.kernels.sample(logits, mode.transform, self.draws)
        self.ids.copy_(results[0])
        for column, values in zip(self.outcome.unbind(1), results, strict=True):
            column.copy_(values)

    def run(self, layout: Layout, decoding: Sequence[Completion]) -> list[list[list[float]]]:
        """From a layout with one token for each of `decoding`. Returns an outcome for each of them and each step."""
        count, steps = len(decoding), min(BURST_STEPS, max(completion.tokens_left for completion in decoding))
        draws = next_draws(decoding)
        self.draws = replace(self.draws, filtered=draws.filtered)
        self.ids[:count].copy_(torch.tensor(layout.ids))
        for name, idle in (("temperature", 1), ("top_p", 1), ("top_k", 0)):
            getattr(self.draws, name).fill_(idle)[:count].copy_(getattr(draws, name))
        uniforms = [[completion.uniform(ahead) for completion in decoding] for ahead in range(steps)]
        uniform = torch.tensor(uniforms, dtype=torch.float32, device=self.policy.device)
        places = self._plan(layout, decoding, steps).to(self.policy.device)

        outcomes = []
        for step in range(steps):
            self.places.copy_(places[step])
            self.draws.uniform[:count].copy_(uniform[step])
            self._replay()
            outcomes.append(self.outcome[:count].clone())
        return torch.stack(outcomes, dim=1).tolist()

    def _plan(self, layout: Layout, decoding: Sequence[Completion], steps: int) -> Tensor:
        """[steps, slots, 6]. A sample that has used all its rows is idle."""
        tokens = zip(layout.positions, layout.rows, layout.bounds, strict=True)
        first = torch.tensor([(position, row, *bounds) for position, row, bounds in tokens])
        ahead = torch.arange(steps)[:, None, None]
        running = ahead < torch.tensor([[completion.tokens_left] for completion in decoding])
        places = self.idle.repeat(steps, len(self.ids), 1)
        places[:, : len(decoding)] = (first + ahead * GROWTH).where(running, self.idle)
        return places

    def _replay(self) -> None:
        if self.graphs is None:
            self.step()
        elif self.draws.filtered in self._replays:
            self._replays[self.draws.filtered]()
        else:
            self._replays[self.draws.filtered] = self.graphs.run_and_capture(self.step)
