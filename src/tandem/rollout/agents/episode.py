"""The `episode` that an agent is called with."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from tandem.rewards.batch import copy_data
from tandem.rollout.agents.trajectory import Trajectory, reply_of
from tandem.types import Message


class AgentEpisode:
    """The row's prompt, and the model to chat with.

    `messages` is the prompt as a chat, `row` has the columns of the data, and `seed` is the same for a whole group.
    """

    def __init__(self, trajectory: Trajectory, serve: Callable[[Trajectory], tuple[str, str]]) -> None:
        """`serve` returns the trajectory's URL and key at the chat endpoint."""
        group = trajectory.group
        self.messages = copy.deepcopy(group.messages)
        self.row = copy_data(group.prompt.columns)  # its own, as an environment may change a board or a list
        self.seed = group.seed % 2**31  # any library takes that much
        self._trajectory = trajectory
        self._serve = serve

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
