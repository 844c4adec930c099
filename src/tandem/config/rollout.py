"""The `[rollout]` section of the config."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tandem.config.rewards import Fallback
from tandem.config.section import (
    Code,
    Count,
    CountOrZero,
    Probability,
    Seconds,
    Section,
    SmallCountOrZero,
    Temperature,
)


class RolloutConfig(Section):
    """How a step's samples are drawn."""

    prompts_per_step: Count = 8
    """Prompts in one step's batch."""
    group_size: Annotated[int, Field(ge=1, le=2**16)] = 8
    """Samples for each prompt: at least 2, unless there is a `[teacher]`."""
    max_new_tokens: Count = 512
    """The longest completion. In an episode it bounds all the turns of a chat, with the results between them."""
    temperature: Temperature = 1.0
    """Divides the logits, in generator and trainer alike. For 0, see `eval.temperature` and `generate --greedy`."""
    top_p: Probability = 1.0
    """Sample from the likeliest tokens that together have this probability."""
    top_k: CountOrZero = 0
    """Sample from this many of the likeliest tokens; 0 is all of them."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Leave out tokens whose probability is below this share of the likeliest one's. Evaluation does so too."""
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """Above 1, makes the tokens of the prompt and of the completion so far less likely. In evaluation too."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Texts that end a completion, besides the model's stop tokens. They stay in the completion."""
    resample_rounds: CountOrZero = 0
    """How many times in a step the groups whose rewards are all equal are replaced with new prompts."""
    resample_by: str | None = None
    """The name of the one reward that decides whether a group's rewards are all equal. Unset: the total."""
    max_lag: SmallCountOrZero = 0
    """Step k trains on samples from the weights of step `k - 1 - max_lag`, so servers generate during the update."""
    agent: Code | None = None
    """Your own `async def play(episode)`, as `file.py:name` or `package.module:name`. See [Agents](agents.md)."""
    tools: list[Code] = []
    """What the model may call: functions, named in the same way, MCP servers, as `mcp:COMMAND`, and `python`."""
    mcp_env: list[str] = []
    """The names of the environment variables that MCP servers get, besides PATH, HOME and the like."""
    environment: Code | None = None
    """A class with `reset` and either tools as methods, as in TRL, or a Gymnasium-style `step` on text."""
    environment_api: Literal["gymnasium", "trl"] | None = None
    """Which of those two it is. Unset: Gymnasium's if it has a method `step`."""
    on_failure: Fallback = "worst"
    """The reward of an episode whose agent or environment raises: its group's `worst`, a number, or `skip` for none."""
    max_turns: Count = 100
    """The most replies of the model in one episode."""
    tool_timeout: Seconds = 60.0
    """Seconds that one call of a tool or an environment may take."""
    max_result_chars: Count = 20_000
    """A longer tool result or observation is cut to this length, with a note."""
    max_concurrent_episodes: Count = 512
    """The most episodes that are played at once, and so the most environments that are open. It changes speed only."""

    @model_validator(mode="after")
    def _one_way_to_play(self) -> Self:
        if self.agent and (self.tools or self.environment):
            raise ValueError("an agent calls its own tools; remove rollout.agent, or rollout.tools and environment")
        return self
