"""Checks that each server computes what the trainer does, from a few tokens after a fixed prompt."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

from tandem.config.schema import Config
from tandem.errors import InputError, TandemError
from tandem.model.gap import GAP_LIMITS, is_exact
from tandem.servers.clients.base import ServerClient
from tandem.servers.clients.commands import filters_in_use
from tandem.servers.fleet import Fleet, generate
from tandem.turns import tree_of
from tandem.types import Request, Sampling, Tokens, Turn

if TYPE_CHECKING:
    from tandem.trainer.learner import Learner

# The model is unsure how this goes on, so its log-probabilities move with any change of the weights.
TEXT = "purple seven, said the kettle to nobody: 4 of 19 maps quietly disagree with an otter about whether some"
PROMPT_TOKENS = 24
TOKENS = 8
SAMPLING_LIMITS = {"float32": 0.01, "bfloat16": 0.3}
DRIFT = 5  # times the rounding error


@dataclass(frozen=True)
class Answer:
    """A server's log-probabilities for the probe's tokens, and how far each is from the trainer's."""

    logprobs: list[float]
    gaps: list[float]

    @property
    def error(self) -> float:
        """The root mean square of the gaps."""
        return math.sqrt(sum(gap * gap for gap in self.gaps) / len(self.gaps))


class Probe:
    """Compares each server with the trainer after a weight sync, to catch an update that did not arrive."""

    def __init__(self, config: Config, learner: "Learner") -> None:
        self.config = config
        self.learner = learner
        self.exact = is_exact(config, learner.backend, adapters_merged=learner.has_adapters and config.lora is None)
        room = config.generator.usable_context(learner.policy.context) or PROMPT_TOKENS + TOKENS
        self.tokens = min(TOKENS, room // 2)
        self.prompt = learner.stops.tokenizer.encode(TEXT)[: min(PROMPT_TOKENS, room - self.tokens)] or [0]
        self._first_seen = WeakKeyDictionary[ServerClient, list[Answer]]()
        self._sampling_checked = WeakSet[ServerClient]()

    def check(self, fleet: Fleet) -> float | None:
        """Probe every server that is up, and return the largest gap. Raises TandemError if one is wrong."""
        answers = self._ask(fleet, Sampling(min(2, self.tokens) if self.exact else self.tokens, temperature=0.0))
        for client, found in answers.items():
            self._first_seen[client] = [self._judge(client, answer) for answer in found]
        if not self.config.generator.spec.native and any(client not in self._sampling_checked for client in answers):
            self._check_sampling(fleet)
            self._sampling_checked.update(answers)
        return max((gap for found in answers.values() for answer in found for gap in answer.gaps), default=None)

    def _judge(self, client: ServerClient, answer: Answer) -> Answer:
        """Raise TandemError if an answer is too far from the trainer's, or stale. Returns it as it was first seen.

        A small update stays within the limit, but a server that has missed it repeats its answer to the last bit.
        """
        first = next((old for old in self._first_seen.get(client, []) if old.logprobs == answer.logprobs), answer)
        limit = 0.0 if self.exact else GAP_LIMITS[self.config.model.dtype]
        if first is not answer and answer.error > DRIFT * first.error + (0 if self.exact else 1e-6):
            evidence = f"answers as it did before, while the trainer's answer has moved by {answer.error:.2g}."
        elif not answer.error <= limit:
            evidence = (
                f"is {answer.error:.2g} away from the trainer in log-probability, and the limit is {limit:g}. "
                "Check that it runs the same model and dtype"
                + (", with the same software on the same kind of processor." if self.exact else ".")
            )
        else:
            return first
        raise TandemError(
            f"Weight version {client.version.number} did not arrive: on a probe, the server at "
            f"{client.connection.url} {evidence}"
        )

    def _check_sampling(self, fleet: Fleet) -> None:
        """Check that log-probabilities are taken after the temperature and before top-k.

        The settings are stronger than the run's, so that a wrong order cannot pass for rounding.
        """
        rollout = self.config.rollout
        temperature = 1.0 if rollout.temperature == 1 else 0.5
        sampling = Sampling(self.tokens, temperature, top_k=2 if filters_in_use(rollout) else 0)
        if sampling == Sampling(self.tokens):
            return
        for client, found in self._ask(fleet, sampling).items():
            if any(answer.error > SAMPLING_LIMITS[self.config.model.dtype] for answer in found):
                raise InputError(
                    f"rollout: the log-probabilities of the server at {client.connection.url} are not those after the "
                    "temperature and before top-p and top-k. Start it with `tandem serve` and this config."
                )

    def _ask(self, fleet: Fleet, sampling: Sampling) -> dict[ServerClient, list[Answer]]:
        request = Request(Tokens(self.prompt), 1, 0, sampling)
        counts = {replica.client: replica.description.replicas for replica in fleet.up}

        async def ask(client: ServerClient) -> list[Turn]:
            # One at a time, so that nothing changes the rounding, and so that the models behind a URL take turns.
            return [(await generate(client, request))[0] for _ in range(counts[client])]

        replies = {replica.client: samples or [] for replica, samples in fleet.on_all(ask).items()}
        distinct = {tuple(row.ids): row for turns in replies.values() for row in tree_of(turns)}
        if not distinct:
            return {}
        expected = self.learner.logprobs([list(distinct.values())], sampling.temperature or 1.0)

        def answer(turn: Turn) -> Answer:
            pairs = zip(turn.logprobs, expected[distinct[tuple(turn.ids)]], strict=True)
            return Answer(turn.logprobs, [abs(theirs - ours) for theirs, ours in pairs])

        return {client: list(map(answer, samples)) for client, samples in replies.items()}
