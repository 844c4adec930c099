"""Plays all the episodes of a batch at once: with one answer each, with tools and an environment, or with an agent."""

import asyncio
import logging
import math
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, closing, suppress
from typing import TYPE_CHECKING, Any

from tandem.config.locations import MCP_PREFIX
from tandem.config.rollout import RolloutConfig
from tandem.data import Encoder
from tandem.errors import InputError
from tandem.rewards.scorer import logged_means
from tandem.rollout.agents import global_random, tasks
from tandem.rollout.agents.branches import episode_of
from tandem.rollout.agents.calls import Call, Caller, MainThread, PlayAgain
from tandem.rollout.agents.chat_format import ChatFormat
from tandem.rollout.agents.environments import Environment, opened
from tandem.rollout.agents.episode import AgentEpisode, as_reward
from tandem.rollout.agents.loading import AgentCode
from tandem.rollout.agents.mcp_tools import McpServer
from tandem.rollout.agents.outcomes import Notices, Outcome, described, settle, tool_metrics
from tandem.rollout.agents.tool_loop import ToolLoop
from tandem.rollout.agents.tools import Tool, by_name
from tandem.rollout.agents.trajectory import NOTHING_LEFT, EpisodeOver, GroupContext, Limits, Trajectory
from tandem.rollout.runner import Sampled
from tandem.system.event_loop import PARTING_SECONDS, gather, shared_loop
from tandem.types import Episode, Generator, Group, Message, Prompt, Sampling

if TYPE_CHECKING:
    from tandem.rollout.agents.endpoint import Endpoint

logger = logging.getLogger(__name__)

RACED = "its calls in several chats or tasks went past rollout.max_turns, so timing could decide which got a reply."
USES_GLOBAL_RANDOM = (
    "An environment uses the global generator of `random` or NumPy. Each episode now gets its own state of those, "
    "so the environments' calls run one at a time. With its own `random.Random(seed)` they would run side by side."
)


class AgentRunner:
    """Runs the user's code, or the default agent that answers once, on the shared event loop."""

    def __init__(
        self, code: AgentCode, config: RolloutConfig, encoder: Encoder, limits: Limits, keep_environments: bool
    ) -> None:
        """With `keep_environments`, they stay open for the rewards."""
        if code and not encoder.chat.has_template:
            raise InputError("rollout: agents, tools and environments need a chat template, and the model has none.")
        self.code = code
        self.config = config
        self.encoder = encoder
        self.limits = limits
        self.keep_environments = keep_environments
        self._main_thread = MainThread()
        self._endpoint: Endpoint | None = None
        self._endpoint_lock = threading.Lock()
        self._format: ChatFormat | None = None
        self._kept = AsyncExitStack()
        self._notices = Notices()
        self._servers: list[McpServer] = []
        self._random_lock: asyncio.Lock | None = None  # once an environment has used a global generator
        self._tools: list[Tool] = []

    def check(self) -> bool:
        """Start the MCP servers, and try each environment once. Returns whether the episodes bring a reward."""
        return bool(self._run(self._check()))

    def sample(
        self, generator: Generator, seeded_prompts: Sequence[tuple[int, Prompt]], samples: int, sampling: Sampling
    ) -> Sampled:
        """Play `samples` episodes for each prompt."""
        self._format = self._format or ChatFormat(self.encoder.chat, generator.stop_ids, self.encoder.expand)
        contexts = [
            GroupContext(prompt, seed, samples, sampling, generator, self.encoder, self._format, self.limits)
            for seed, prompt in seeded_prompts
        ]

        async def wait(wakeup: Future[None]) -> None:
            await asyncio.wrap_future(wakeup)

        episodes = [(group, index) for group in contexts for index in range(samples)]
        played = self._run(self._play_all(episodes), lambda wakeup: generator.run(wait(wakeup)))
        breakdown = settle(played, self.config.on_failure, self._notices)
        found, outcomes = map(list, zip(*played, strict=True))
        groups = [Group(group.prompt, found[n * samples : (n + 1) * samples]) for n, group in enumerate(contexts)]
        logged = logged_means(metric for outcome in outcomes for metric in outcome.metrics)
        metrics = tool_metrics(outcomes) if self.code and not self.code.agent else logged
        return Sampled(groups, metrics, breakdown)

    def after_scoring(self) -> None:
        """Close the environments that were kept for the rewards."""
        if self.keep_environments:
            self._run(self._kept.aclose())

    def close(self) -> None:
        """End the episodes that are under way, the environments, the MCP servers and the endpoint."""
        for work in (tasks.cancel_all(self), self._kept.aclose()):
            with suppress(TimeoutError):  # a task that does not end is left behind
                shared_loop().submit(work).result(PARTING_SECONDS)
        if self._endpoint:
            self._endpoint.close()

    def _run(self, work: Coroutine[Any, Any, Any], wait: Callable[[Future[None]], object] = Future.result) -> Any:
        async def tracked() -> Any:
            tasks.track(self)
            return await work

        return self._main_thread.serve(lambda: shared_loop().submit(tracked()), wait)

    async def _check(self) -> bool:
        for place, tool in enumerate(self.code.tools):
            if isinstance(tool, str):
                command = tool.removeprefix(MCP_PREFIX)
                server = McpServer(f"rollout.tools.{place}", command, self.config.mcp_env, self.encoder.shows_images)
                await server.start()
                self._servers.append(server)
                self._tools += server.tools
            else:
                self._tools.append(Tool.of(tool))
        by_name(self._tools)
        gives_reward = self.code.agent is not None
        factories = self.code.environment
        for factory in factories.values() if isinstance(factories, Mapping) else filter(None, [factories]):
            try:
                with self._caller(self.config.tool_timeout) as call:
                    async with opened(factory, call, self.code.environment_api) as environment:
                        environment.check()
                        by_name([*self._tools, *environment.tools])
                        gives_reward |= environment.gives_reward
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"rollout.environment: making one raised {described(error)}") from error
        return gives_reward

    async def _play_all(self, episodes: list[tuple[GroupContext, int]]) -> list[tuple[Episode, Outcome]]:
        """Play the episodes, and again those that were spoilt. One that is spoilt even alone has failed."""
        most = self.config.max_concurrent_episodes if self.code else len(episodes)
        played: dict[int, tuple[Episode, Outcome]] = {}
        waiting = list(range(len(episodes)))
        for at_once in (most, most, 1):
            slots = asyncio.Semaphore(at_once)
            results = await gather(self._play(*episodes[number], slots, self._random_lock) for number in waiting)
            played.update(zip(waiting, results, strict=True))
            waiting = [number for number in waiting if isinstance(played[number][1].error, PlayAgain)]
        return list(played.values())

    async def _play(
        self, group: GroupContext, index: int, slots: asyncio.Semaphore, random_lock: asyncio.Lock | None
    ) -> tuple[Episode, Outcome]:
        trajectory = Trajectory(group, index)
        outcome = Outcome()
        factory = self._factory_for(group.prompt)
        async with slots:
            for server in self._servers:
                await server.start()
            try:
                if self.code.agent:
                    await self._run_agent(self.code.agent, trajectory, outcome)
                elif self.code:
                    await self._run_tools(factory, trajectory, outcome, random_lock)
                else:
                    await trajectory.answer()
            except (Exception, asyncio.CancelledError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                outcome.error = EpisodeOver(NOTHING_LEFT) if trajectory.was_stopped else error
            finally:
                if self._endpoint:
                    self._endpoint.unregister(trajectory)
            turns = await trajectory.finished_turns()
        outcome.has_asked = bool(turns)
        outcome.error = trajectory.skip or outcome.error
        if trajectory.has_raced:
            turns, outcome = [], Outcome(error=InputError(f"{RACED} Raise it."), has_asked=True)
        elif not turns and outcome.error is None:
            outcome.error = InputError("The agent never asked the model.")
        return episode_of(trajectory, turns), outcome

    async def _run_agent(self, agent: Any, trajectory: Trajectory, outcome: Outcome) -> None:
        name = getattr(getattr(agent, "func", agent), "__name__", type(agent).__name__)
        with self._caller(timeout=None) as call:
            returned = await call(agent, AgentEpisode(trajectory, self._serve, outcome.metrics))
        named = returned if isinstance(returned, Mapping) else {name: returned}
        rewards = {str(key): as_reward(value, f"The agent {name}") for key, value in named.items()}
        turns = await trajectory.finished_turns()
        if credits := [turn.sampled.reward for turn in turns if turn.sampled.reward is not None]:
            rewards[name] = math.fsum([*credits, rewards.get(name) or 0.0])
        outcome.rewards = rewards

    async def _run_tools(
        self, factory: Any, trajectory: Trajectory, outcome: Outcome, random_lock: asyncio.Lock | None
    ) -> None:
        episode = AgentEpisode(trajectory, self._serve, outcome.metrics)
        if isinstance(self.code.environment, Mapping):
            del episode.row["environment"]
        exits = [server.exits for server in self._servers]
        async with AsyncExitStack() as stack:
            call = stack.enter_context(self._caller(self.config.tool_timeout))
            environment, messages = None, episode.messages
            if factory:
                environment, messages = await self._reset(factory, episode, call, stack, random_lock)
            loop = ToolLoop(trajectory, self._tools, self.config, call)
            outcome.tool_calls = loop.records
            await loop.play(messages, environment)
            if any(record["status"] == "timeout" for record in loop.records):
                await gather(server.check() for server in self._servers)
            if loop.records and exits != [server.exits for server in self._servers]:
                raise PlayAgain("An MCP server has exited or hung.")
            for name, failure in loop.errors:
                what = f"The tool {name} failed, as the model was told; tools/failure_frequency counts that"
                self._notices.warn(what, failure)
            if environment:
                outcome.environment = environment.instance
                outcome.rewards[environment.name] = await environment.reward()
                if self.keep_environments:
                    self._kept.push_async_exit(stack.pop_all())

    async def _reset(
        self, factory: Any, episode: AgentEpisode, call: Call, stack: AsyncExitStack, random_lock: asyncio.Lock | None
    ) -> tuple[Environment, list[Message]]:
        """Make an environment and start it. Those that share a global generator would get different tasks."""
        before = None if random_lock else global_random.fingerprint()
        if random_lock:
            call = global_random.with_own_state(call, episode.seed, random_lock)
        environment = await stack.enter_async_context(opened(factory, call, self.code.environment_api))
        messages = await environment.reset(episode)
        if before and (self._random_lock or before != global_random.fingerprint()):
            if not self._random_lock:
                self._random_lock = asyncio.Lock()
                logger.warning(USES_GLOBAL_RANDOM)
            raise PlayAgain("Environments have disturbed each other's random numbers.")
        return environment, messages

    def _factory_for(self, prompt: Prompt) -> Any:
        factories = self.code.environment
        if not isinstance(factories, Mapping):
            return factories
        name: Any = prompt.columns.get("environment")
        if name not in factories:
            raise InputError(f"{prompt.where}: its `environment` is {name!r}. Choose one of {', '.join(factories)}.")
        return factories[name]

    def _caller(self, timeout: float | None) -> closing[Caller]:
        return closing(Caller(timeout, self._main_thread if self.code.on_main_thread else None))

    def _serve(self, trajectory: Trajectory) -> tuple[str, str]:
        from tandem.rollout.agents.endpoint import Endpoint  # only an agent that uses it loads a web server

        with self._endpoint_lock:
            self._endpoint = self._endpoint or Endpoint()
        return self._endpoint.register(trajectory)
