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
    """Each step takes this many prompts."""
    group_size: Annotated[int, Field(ge=1, le=2**16)] = 8
    """Each prompt gets this many samples. It must be at least 2, unless there is a `[teacher]`."""
    max_new_tokens: Count = 512
    """A completion may have this many tokens. In an episode, all the turns and results of a chat count."""
    temperature: Temperature = 1.0
    """Sample and train at this temperature. For greedy answers, use `eval.temperature` or `generate --greedy`."""
    top_p: Probability = 1.0
    """Sample only from the likeliest tokens that together have this probability."""
    top_k: CountOrZero = 0
    """Sample only from this many of the likeliest tokens. 0 means all of them."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Leave out tokens whose probability is below this share of the likeliest one's, also in evaluation."""
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """Above 1, this makes tokens less likely if the prompt or the completion has them, also in evaluation."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """These texts end a completion, as the model's stop tokens do. They stay in the completion."""
    resample_rounds: CountOrZero = 0
    """Replace groups whose rewards are all equal with new prompts, up to this many times in a step."""
    resample_by: str | None = None
    """The reward with this name decides whether a group is replaced. By default the total reward does."""
    max_lag: SmallCountOrZero = 0
    """Samples may come from weights this many steps old, so servers can [work ahead](engines.md#generating-ahead)."""
    agent: Code | None = None
    """This [agent](agents.md#your-own-agent) plays each episode. Give `file.py:name` or `package.module:name`."""
    tools: list[Code] = []
    """The model may call these tools. Each is `file.py:name`, `package.module:name`, `mcp:COMMAND` or `python`."""
    mcp_env: list[str] = []
    """Pass these environment variables to MCP servers, which otherwise get only PATH, HOME and a few more."""
    environment: Code | None = None
    """Each episode plays against a new instance of this [environment class](agents.md#environments)."""
    environment_api: Literal["gymnasium", "trl"] | None = None
    """The class is in the style of `gymnasium` or of `trl`. By default it is Gymnasium's if it has a `step`."""
    on_failure: Fallback = "worst"
    """An episode that raises an error gets this reward: its group's `"worst"`, a number, or none with `"skip"`."""
    max_turns: Count = 100
    """The model may reply this many times in one episode."""
    tool_timeout: Seconds = 60.0
    """A call of a tool or an environment may take this many seconds."""
    max_result_chars: Count = 20_000
    """A tool's result or an observation is cut after this many characters."""
    max_concurrent_episodes: Count = 512
    """At most this many episodes are played at the same time. This changes only the speed."""

    @model_validator(mode="after")
    def _one_way_to_play(self) -> Self:
        if self.agent and (self.tools or self.environment):
            raise ValueError("an agent calls its own tools; remove rollout.agent, or rollout.tools and environment")
        return self
