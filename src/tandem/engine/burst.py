"""Several decode steps in a row, during which the host only feeds the device and never waits for it.

Only the tokens depend on the step before, and they stay on the device. Positions, cache rows and randomness are known
ahead, so a burst can start before the host has read the last one. A sample that ends early runs on in the pages that
it has reserved, and what it makes there is dropped.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tandem.engine.completion import Completion, Stops, next_draws
from tandem.kernels import Draws, Penalties
from tandem.kernels.graphs import Graphs, download, upload
from tandem.model.cache import Cache
from tandem.model.fixed_inputs import FixedInputs
from tandem.model.packing import PackedBatch
from tandem.model.policy import Policy

BURST_STEPS = 16
OVERRUN = 16  # two bursts may run past the longest sample's end, so each takes at most 1 + its length / OVERRUN steps


class Burst:
    """The results of steps that have been started, which the device may still be running."""

    def __init__(self, decoding: Sequence[Completion], outcomes: Tensor) -> None:
        """`outcomes` is [samples, steps, 3]: each token, its log-probability and the entropy."""
        self.steps = outcomes.shape[1]
        self._rows = {completion: row for row, completion in enumerate(decoding)}
        self._outcomes = outcomes
        self._arrival = download(outcomes)

    def tokens_of(self, completions: Sequence[Completion]) -> Tensor:
        """Return the tokens of some of its samples as [samples, steps], on the device and without waiting for it."""
        rows = upload(torch.tensor([self._rows[completion] for completion in completions]), self._outcomes.device)
        return self._outcomes[rows, :, 0].long()

    def read(self, stops: Stops) -> int:
        """Wait for the results, and give each sample its tokens up to its end. Returns how many those were."""
        kept = 0
        for completion, tokens in zip(self._rows, self._arrival().tolist(), strict=True):
            for token, logprob, entropy in tokens:
                if not completion.finish_reason:
                    completion.append(int(token), logprob, entropy, stops)
                    kept += 1
        return kept


class Slots:
    """A decode step and its sampling, for a fixed number of samples, on tensors that stay where they are."""

    def __init__(self, policy: Policy, cache: Cache, size: int, max_length: int, graphs: Graphs | None) -> None:
        self.policy = policy
        self.graphs = graphs
        self.inputs = FixedInputs(policy, cache, size, max_length)
        device = policy.device
        uniform, temperature, top_p = (torch.ones(size, dtype=torch.float32, device=device) for _ in range(3))
        top_k = torch.zeros(size, dtype=torch.int64, device=device)
        self.draws = Draws(uniform, temperature, top_p, top_k, min_p=torch.zeros_like(top_p))
        self.outcome = torch.zeros(size, 3, dtype=torch.float64, device=device)  # token, log-probability, entropy
        self._replays: dict[tuple[bool, bool], Callable[[], None]] = {}  # with filters or not, with penalties or not

    def step(self) -> None:
        """Sample a token for each slot, which is also that slot's next input."""
        backend = self.policy.backend
        results = backend.kernels.sample(self.inputs.logits(), backend.transform, self.draws)
        self.inputs.ids.copy_(results[0])
        for column, values in zip(self.outcome.unbind(1), results, strict=True):
            column.copy_(values)

    def start(self, packed: PackedBatch, decoding: Sequence[Completion], unread: Burst | None) -> Burst:
        """Start a burst, from a packed batch with the last known token of each of `decoding`.

        If they all have further tokens in an `unread` burst, it goes on after those.
        """
        count = len(decoding)
        device = self.policy.device
        done = unread.steps if unread else 0
        most = min(BURST_STEPS, 1 + max(len(completion.ids) for completion in decoding) // OVERRUN)
        places = self.inputs.load(packed, [min(most, completion.tokens_left - done) for completion in decoding], done)

        draws = next_draws(decoding)
        penalties = self._load_penalties(draws.penalties) if draws.penalties else None
        self.draws = replace(self.draws, filtered=draws.filtered, penalties=penalties)
        for name, idle in (("temperature", 1), ("top_p", 1), ("top_k", 0), ("min_p", 0)):
            getattr(self.draws, name).fill_(idle)[:count].copy_(upload(getattr(draws, name), device))
        uniforms = [[completion.uniform(done + step) for completion in decoding] for step in range(len(places))]
        uniform = upload(torch.tensor(uniforms, dtype=torch.float32), device)
        if unread:
            tokens = unread.tokens_of(decoding)
            self.inputs.ids[:count].copy_(tokens[:, -1])
            if penalties:
                penalties.tokens[:count, :done].copy_(tokens)

        outcomes = []
        for step in range(len(places)):
            if step:
                self.inputs.places.copy_(places[step])
            self.draws.uniform[:count].copy_(uniform[step])
            self._replay()
            if penalties:
                penalties.tokens[:, done + step].copy_(self.inputs.ids)
            outcomes.append(self.outcome[:count].clone())
        return Burst(decoding, torch.stack(outcomes, dim=1))

    @functools.cached_property
    def _penalties(self) -> Penalties:
        """Its tokens have a column for each step of two bursts, and then room for those that the host has read."""
        tokens = self.inputs.ids.new_zeros(len(self.inputs.ids), 2 * BURST_STEPS + self.inputs.max_length)
        return Penalties(torch.ones_like(self.draws.top_p), tokens)

    def _load_penalties(self, penalties: Penalties) -> Penalties:
        count, length = penalties.tokens.shape
        tokens = upload(penalties.tokens, self.policy.device)
        self._penalties.factor.fill_(1)[:count].copy_(upload(penalties.factor, self.policy.device))
        self._penalties.tokens[:count].copy_(tokens[:, :1])
        self._penalties.tokens[:count, 2 * BURST_STEPS :][:, :length].copy_(tokens)
        return self._penalties

    def _replay(self) -> None:
        kind = self.draws.filtered, self.draws.penalties is not None
        if self.graphs is None:
            self.step()
        elif kind in self._replays:
            self._replays[kind]()
        else:
            self._replays[kind] = self.graphs.run_and_capture(self.step)
