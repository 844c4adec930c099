"""The `episode` that an agent is called with."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tandem.errors import InputError
from tandem.rewards.batch import copy_data
from tandem.rollout.agents.messages import for_clients
from tandem.rollout.agents.trajectory import Trajectory, reply_of
from tandem.types import Message


class AgentEpisode:
    """The row's prompt, and the model to chat with.

    `messages` is the prompt as a chat, `row` has the columns of the data, and `seed` is the same for a whole group.
    """

    def __init__(
        self, trajectory: Trajectory, serve: Callable[[Trajectory], tuple[str, str]], metrics: list[tuple[str, float]]
    ) -> None:
        """`serve` returns the trajectory's URL and key at the chat endpoint. `metrics` collects what is logged."""
        group = trajectory.group
        self.messages = for_clients(group.messages)
        self.row = copy_data(group.prompt.columns)  # its own, as an environment may change a board or a list
        self.seed = group.seed % 2**31  # any library takes that much
        self._trajectory = trajectory
        self._serve = serve
        self._metrics = metrics

    @property
    def base_url(self) -> str:
        """Where an OpenAI client finds this episode's `chat`."""
        return self._serve(self._trajectory)[0]

    @property
    def api_key(self) -> str:
        """The key for `base_url`."""
        return self._serve(self._trajectory)[1]

    async def chat(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None, max_tokens: int | None = None
    ) -> Message:
        """Get the model's reply to a chat. `tools` are functions or their JSON schemas; the agent runs the calls.

        Once the episode has no tokens or turns left, the reply is empty.
        """
        return reply_of(await self._trajectory.take_turn(messages, tools, max_tokens))

    def reward(self, value: float) -> None:
        """Credit the latest turn. The value adds to what the agent returns."""
        turn = self._trajectory.latest_turn()
        if turn is None:
            raise InputError("episode.reward: there is no turn to credit yet. Call it after the model has replied.")
        turn.reward = (turn.reward or 0.0) + (as_reward(value, "episode.reward") or 0.0)

    def log_metric(self, name: str, value: float) -> None:
        """Log a number with the step, as the mean over all such calls in its batch."""
        if math.isfinite(value):  # the mean of nothing is often logged as NaN
            self._metrics.append((str(name), float(value)))


def as_reward(value: Any, giver: str) -> float | None:
    """Check what an agent or an environment gave as a reward, and return it as a finite number or None."""
    if value is None:
        return None
    value = value.item() if getattr(value, "size", None) == 1 else value  # an array of one number
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise InputError(f"{giver} gave the reward {value!r:.80}. It should be a finite number, or None.")
    return float(value)
