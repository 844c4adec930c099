"""Plays all the episodes of a batch at once: with one answer each, with tools and an environment, or with an agent."""

import asyncio
import logging
import sysconfig
import threading
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandem.config.locations import MCP_PREFIX
from tandem.config.rollout import RolloutConfig
from tandem.data import Encoder
from tandem.errors import InputError, TandemError
from tandem.rollout.agents import mcp_tools, tasks
from tandem.rollout.agents.branches import episode_of
from tandem.rollout.agents.calls import Caller, MainThread
from tandem.rollout.agents.chat_format import ChatFormat
from tandem.rollout.agents.environments import Environment, as_reward
from tandem.rollout.agents.episode import AgentEpisode
from tandem.rollout.agents.loading import AgentCode
from tandem.rollout.agents.tool_loop import ToolLoop
from tandem.rollout.agents.tools import Tool, by_name
from tandem.rollout.agents.trajectory import GroupContext, Limits, Trajectory
from tandem.rollout.runner import Sampled
from tandem.system.event_loop import PARTING_SECONDS, gather, shared_loop
from tandem.types import Episode, Generator, Group, Prompt, Sampling

if TYPE_CHECKING:
    from tandem.rollout.agents.endpoint import Endpoint

logger = logging.getLogger(__name__)

MOST_FAILURES = 0.5  # of a batch's episodes; beyond that it is no accident
NOT_THE_USERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parents[2]))


@dataclass
class _Outcome:
    """What an episode leaves besides its turns."""

    rewards: dict[str, float | None] = field(default_factory=dict)
    environment: Any = None
    counts: Counter[str] = field(default_factory=Counter)
    failure: BaseException | None = None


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
        self._reported: set[tuple[type, str]] = set()
        self._tools: list[Tool] = []

    def check(self) -> bool:
        """Start the MCP servers, and try each environment once. Returns whether the episodes bring a reward."""
        return bool(self._run(self._check()))

    def sample(
        self, generator: Generator, seeded_prompts: Sequence[tuple[int, Prompt]], samples: int, sampling: Sampling
    ) -> Sampled:
        """Play `samples` episodes for each prompt."""
        self._format = self._format or ChatFormat(self.encoder.chat, generator.stop_ids)
        contexts = [
            GroupContext(prompt, seed, samples, sampling, generator, self.encoder, self._format, self.limits)
            for seed, prompt in seeded_prompts
        ]
        slots = asyncio.Semaphore(self.config.max_concurrent_episodes if self.code else len(contexts) * samples)

        async def wait(wakeup: Future[None]) -> None:
            await asyncio.wrap_future(wakeup)

        episodes = (self._play(group, index, slots) for group in contexts for index in range(samples))
        played = self._run(gather(episodes), lambda wakeup: generator.run(wait(wakeup)))
        found = [sample for sample, _ in played]
        groups = [Group(group.prompt, found[n * samples : (n + 1) * samples]) for n, group in enumerate(contexts)]
        metrics = {}
        if self.code and self.code.agent is None:
            counts = sum((outcome.counts for _, outcome in played), Counter[str]())
            metrics["tools/call_frequency"] = counts["calls"] / len(played)
            metrics["tools/failure_frequency"] = counts["failures"] / max(1, counts["calls"])
            metrics["tools/timeouts"] = counts["timeouts"]
        return Sampled(groups, metrics, self._breakdown([outcome for _, outcome in played]))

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
        for tool in self.code.tools:
            if isinstance(tool, str):
                self._tools += await mcp_tools.connect(tool.removeprefix(MCP_PREFIX))
            else:
                self._tools.append(Tool.of(tool))
        by_name(self._tools)
        gives_reward = self.code.agent is not None
        factories = self.code.environment
        for factory in factories.values() if isinstance(factories, Mapping) else filter(None, [factories]):
            try:
                with self._caller(self.config.tool_timeout) as call:
                    async with self._opened(factory, call) as environment:
                        environment.check()
                        by_name([*self._tools, *environment.tools])
                        gives_reward |= environment.gives_reward
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"rollout.environment: making one raised {_described(error)}") from error
        return gives_reward

    async def _play(self, group: GroupContext, index: int, slots: asyncio.Semaphore) -> tuple[Episode, _Outcome]:
        trajectory = Trajectory(group, index)
        outcome = _Outcome()
        factory = self._factory_for(group.prompt)
        async with slots:
            try:
                if self.code.agent:
                    await self._run_agent(self.code.agent, trajectory, outcome)
                elif self.code:
                    await self._run_tools(factory, trajectory, outcome)
                else:
                    await trajectory.answer()
            except (Exception, asyncio.CancelledError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                outcome.failure = None if trajectory.was_stopped else error
            finally:
                if self._endpoint:
                    self._endpoint.unregister(trajectory)
            turns = await trajectory.finished_turns()
        if not turns and outcome.failure is None:
            outcome.failure = InputError(
                "The agent never asked the model, or its chat did not fit the model's context."
            )
        sample = episode_of(trajectory, turns)
        if outcome.failure is not None:
            sample.failure = sample.skipped = f"{type(outcome.failure).__name__}: {outcome.failure}"
        else:
            sample.rewards = {name: value for name, value in outcome.rewards.items() if value is not None}
        sample.environment = outcome.environment
        return sample, outcome

    async def _run_agent(self, agent: Any, trajectory: Trajectory, outcome: _Outcome) -> None:
        name = getattr(getattr(agent, "func", agent), "__name__", type(agent).__name__)
        with self._caller(timeout=None) as call:
            returned = await call(agent, AgentEpisode(trajectory, self._serve))
        outcome.rewards[name] = as_reward(returned, f"The agent {name}")

    async def _run_tools(self, factory: Any, trajectory: Trajectory, outcome: _Outcome) -> None:
        episode = AgentEpisode(trajectory, self._serve)
        if isinstance(self.code.environment, Mapping):
            del episode.row["environment"]
        async with AsyncExitStack() as stack:
            call = stack.enter_context(self._caller(self.config.tool_timeout))
            environment = await stack.enter_async_context(self._opened(factory, call)) if factory else None
            loop = ToolLoop(trajectory, self._tools, self.config, call)
            outcome.counts = loop.counts
            await loop.play(await environment.reset(episode) if environment else episode.messages, environment)
            for name, error in loop.errors:
                self._report(
                    error, f"The tool {name} failed, as the model was told; tools/failure_frequency counts that"
                )
            if environment:
                outcome.environment = environment.instance
                outcome.rewards[environment.name] = await environment.reward()
                if self.keep_environments:
                    self._kept.push_async_exit(stack.pop_all())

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

    @asynccontextmanager
    async def _opened(self, factory: Any, call: Caller) -> AsyncIterator[Environment]:
        made: list[Environment] = []
        abandoned = threading.Event()

        def make() -> None:
            made.append(Environment(factory(), call, self.code.environment_api))
            if abandoned.is_set() and made:  # it took too long, and its episode has gone on without it
                shared_loop().submit(made.pop().close())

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

    def _serve(self, trajectory: Trajectory) -> tuple[str, str]:
        from tandem.rollout.agents.endpoint import Endpoint  # only an agent that uses it loads a web server

        with self._endpoint_lock:
            self._endpoint = self._endpoint or Endpoint()
        return self._endpoint.register(trajectory)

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
