"""Plays all the episodes of a batch at once, each with the user's agent, or with tools and an environment."""

import asyncio
import logging
import threading
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandem.config.locations import MCP_PREFIX
from tandem.config.rollout import RolloutConfig
from tandem.data import Encoder
from tandem.errors import InputError, TandemError
from tandem.rollout.agents import mcp_tools
from tandem.rollout.agents.branches import episode_of
from tandem.rollout.agents.calls import Caller
from tandem.rollout.agents.dialect import Dialect
from tandem.rollout.agents.environments import Environment, as_reward
from tandem.rollout.agents.episode import LiveEpisode, Stage, finished_turns, was_stopped
from tandem.rollout.agents.loading import AgentCode
from tandem.rollout.agents.main_thread import LIBRARY_PATHS, MainThread
from tandem.rollout.agents.tool_loop import ToolLoop
from tandem.rollout.agents.tools import Tool, by_name
from tandem.rollout.source import Sampled
from tandem.system.event_loop import EventLoopThread, gather
from tandem.types import Episode, Generator, Group, Prompt, Sampling

if TYPE_CHECKING:
    from tandem.rollout.agents.endpoint import Endpoint

logger = logging.getLogger(__name__)

MOST_FAILURES = 0.5  # of a batch's episodes; beyond that it is no accident
NOT_THE_USERS = (*LIBRARY_PATHS, str(Path(__file__).parents[2]))


@dataclass
class _Outcome:
    """What an episode leaves besides its turns."""

    rewards: dict[str, float | None] = field(default_factory=dict)
    environment: Any = None
    counts: Counter[str] = field(default_factory=Counter)
    failure: BaseException | None = None


class Player:
    """The `Source` of multi-turn samples. The user's code runs on an event loop of its own, for the whole run."""

    def __init__(
        self,
        code: AgentCode,
        config: RolloutConfig,
        encoder: Encoder,
        limits: tuple[float, float],
        keep_environments: bool,
    ) -> None:
        """`limits` are the model's context and vocabulary. With `keep_environments` they stay open for the rewards."""
        self.code = code
        self.config = config
        self.encoder = encoder
        self.limits = limits
        self.keep_environments = keep_environments
        self.loop = EventLoopThread("agents")
        self._main_thread = MainThread()
        self._endpoint: Endpoint | None = None
        self._endpoint_lock = threading.Lock()
        self._dialect: Dialect | None = None
        self._kept = AsyncExitStack()
        self._mcp_servers: list[asyncio.Task[None]] = []
        self._reported: set[tuple[type, str]] = set()
        self._tools: list[Tool] = []

    def check(self) -> bool:
        """Start the MCP servers, and try each environment once. Returns whether the episodes bring a reward."""
        return bool(self._run(self._check()))

    def sample(
        self, generator: Generator, seeded_prompts: Sequence[tuple[int, Prompt]], samples: int, sampling: Sampling
    ) -> Sampled:
        """Play `samples` episodes for each prompt."""
        self._dialect = self._dialect or Dialect(self.encoder.chat, generator.stop_ids)
        stage = Stage(generator, self._dialect, sampling, self.config.max_turns, *self.limits, self._register)

        async def play_all() -> list[tuple[Episode, _Outcome]]:
            slots = asyncio.Semaphore(self.config.max_concurrent_episodes)
            episodes = ((prompt, seed, index) for seed, prompt in seeded_prompts for index in range(samples))
            return await gather(self._play(stage, slots, *episode) for episode in episodes)

        async def wait(wakeup: Future[None]) -> None:
            await asyncio.wrap_future(wakeup)

        played = self._run(play_all(), lambda wakeup: generator.run(wait(wakeup)))
        breakdown = self._breakdown([outcome for _, outcome in played])
        found = [sample for sample, _ in played]
        groups = [Group(prompt, found[n * samples : (n + 1) * samples]) for n, (_, prompt) in enumerate(seeded_prompts)]
        counts = sum((outcome.counts for _, outcome in played), Counter[str]())
        metrics = {}
        if self.code.agent is None:
            metrics["tools/call_frequency"] = counts["calls"] / len(played)
            metrics["tools/failure_frequency"] = counts["failures"] / max(1, counts["calls"])
            metrics["tools/timeouts"] = counts["timeouts"]
        return Sampled(groups, metrics, breakdown)

    def after_scoring(self) -> None:
        """Close the environments that were kept for the rewards."""
        self._run(self._kept.aclose())

    def close(self) -> None:
        """End the episodes that are under way, the environments, the MCP servers and the endpoint."""
        self.loop.close(last=self._kept.aclose())
        if self._endpoint:
            self._endpoint.close()

    def _run(self, work: Coroutine[Any, Any, Any], wait: Callable[[Future[None]], object] = Future.result) -> Any:
        return self._main_thread.serve(lambda: self.loop.submit(work), wait)

    async def _check(self) -> bool:
        for tool in self.code.tools:
            if isinstance(tool, str):
                self._tools += await mcp_tools.connect(tool.removeprefix(MCP_PREFIX), self._mcp_servers)
            else:
                self._tools.append(Tool.of(tool))
        by_name(self._tools)
        gives_reward = self.code.agent is not None
        factories = self.code.environment
        for factory in factories.values() if isinstance(factories, Mapping) else filter(None, [factories]):
            try:
                async with self._caller() as call, self._opened(factory, call) as environment:
                    environment.check()
                    by_name([*self._tools, *environment.tools])
                    gives_reward |= environment.gives_reward
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"rollout.environment: making one raised {_described(error)}") from error
        return gives_reward

    async def _play(
        self, stage: Stage, slots: asyncio.Semaphore, prompt: Prompt, seed: int, index: int
    ) -> tuple[Episode, _Outcome]:
        as_chat = prompt if self.encoder.is_chat(prompt.content) else replace(prompt, ids=[])
        episode = LiveEpisode(stage, as_chat, self.encoder.messages(prompt.content), seed, index)
        outcome = _Outcome()
        factory = self._factory_for(episode, prompt)
        async with slots:
            try:
                if self.code.agent:
                    await self._run_agent(self.code.agent, episode, outcome)
                else:
                    await self._run_tools(episode, factory, stage.dialect.notice_role, outcome)
            except (Exception, asyncio.CancelledError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                outcome.failure = None if was_stopped(episode) else error
            finally:
                if self._endpoint:
                    self._endpoint.unregister(episode)
            turns = await finished_turns(episode)
        if not turns and outcome.failure is None:
            outcome.failure = InputError(
                "The agent never asked the model, or its chat did not fit the model's context."
            )
        sample = episode_of(turns, prompt, stage.dialect.tokenizer)
        if outcome.failure is not None:
            sample.failure = sample.skipped = f"{type(outcome.failure).__name__}: {outcome.failure}"
        else:
            sample.rewards = {name: value for name, value in outcome.rewards.items() if value is not None}
        sample.environment = outcome.environment
        return sample, outcome

    async def _run_agent(self, agent: Any, episode: LiveEpisode, outcome: _Outcome) -> None:
        name = getattr(getattr(agent, "func", agent), "__name__", type(agent).__name__)
        async with self._caller(timed=False) as call:
            outcome.rewards[name] = as_reward(await call(agent, episode), f"The agent {name}")

    async def _run_tools(self, episode: LiveEpisode, factory: Any, notice_role: str, outcome: _Outcome) -> None:
        async with AsyncExitStack() as stack:
            call = await stack.enter_async_context(self._caller())
            environment = await stack.enter_async_context(self._opened(factory, call)) if factory else None
            loop = ToolLoop(episode, self._tools, self.config, call, notice_role)
            outcome.counts = loop.counts
            await loop.play(environment)
            for name, error in loop.errors:
                self._report(
                    error, f"The tool {name} failed, as the model was told; tools/failure_frequency counts that"
                )
            if environment:
                outcome.environment = environment.instance
                outcome.rewards[environment.name] = await environment.reward()
                if self.keep_environments:
                    self._kept.push_async_exit(stack.pop_all())

    def _factory_for(self, episode: LiveEpisode, prompt: Prompt) -> Any:
        factories = self.code.environment
        if not isinstance(factories, Mapping):
            return factories
        name = episode.row.pop("environment", None)
        if name not in factories:
            raise InputError(f"{prompt.where}: its `environment` is {name!r}. Choose one of {', '.join(factories)}.")
        return factories[name]

    @asynccontextmanager
    async def _caller(self, timed: bool = True) -> AsyncIterator[Caller]:
        call = Caller(
            self.config.tool_timeout if timed else None, self._main_thread if self.code.on_main_thread else None
        )
        try:
            yield call
        finally:
            call.close()

    @asynccontextmanager
    async def _opened(self, factory: Any, call: Caller) -> AsyncIterator[Environment]:
        made: list[Environment] = []
        abandoned = threading.Event()

        def make() -> None:
            made.append(Environment(factory(), call))
            if abandoned.is_set() and made:  # it took too long, and its episode has gone on without it
                self.loop.submit(made.pop().close())

        making = asyncio.ensure_future(call(make))
        try:
            await asyncio.shield(making)
            yield made[0]
        finally:
            await asyncio.wait([making])  # after Ctrl-C it may be half made
            abandoned.set()
            try:
                if made:
                    await made.pop().close()
            except Exception as error:
                self._report(error, "An environment could not be closed")

    def _register(self, episode: LiveEpisode) -> tuple[str, str]:
        from tandem.rollout.agents.endpoint import Endpoint  # only an agent that uses it loads a web server

        with self._endpoint_lock:
            self._endpoint = self._endpoint or Endpoint()
        return self._endpoint.register(episode)

    def _breakdown(self, outcomes: list[_Outcome]) -> TandemError | None:
        failures = [outcome.failure for outcome in outcomes if outcome.failure is not None]
        if len(failures) > MOST_FAILURES * len(outcomes):
            kind = InputError if isinstance(failures[0], InputError) else TandemError
            return kind(f"{len(failures)} of {len(outcomes)} episodes failed. The first: {_described(failures[0])}")
        for failure in failures:
            self._report(failure, "An episode failed, and is left out; episodes/failed counts them")
        return None

    def _report(self, error: BaseException, what: str) -> None:
        if (type(error), what) not in self._reported:
            self._reported.add((type(error), what))
            logger.warning(f"{what}: {_described(error)}")


def _described(error: BaseException) -> str:
    """The error, with the last place in the user's own code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(NOT_THE_USERS)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error!s:.500}{place}"
