"""Finds the agent, the tools and the environment that the config names, or that Python passes."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tandem.config.locations import MCP_PREFIX
from tandem.config.rollout import RolloutConfig
from tandem.errors import InputError
from tandem.rollout.agents.python_tool import python
from tandem.system.network import LOOPBACK
from tandem.system.sandbox import check_sandbox
from tandem.system.user_code import load_object

Factory = Callable[[], Any]


@dataclass(frozen=True)
class AgentCode:
    """The user's code that plays episodes: an agent, or tools and an environment."""

    agent: Callable[..., Any] | None = None
    tools: Sequence[Any] = field(default_factory=list)  # functions, and commands of MCP servers
    environment: Factory | Mapping[str, Factory] | None = None  # several are chosen by the row's `environment`
    environment_api: str | None = None  # as `rollout.environment_api`
    on_main_thread: bool = False  # sync calls run one at a time on the caller's thread, as in TRL

    def __bool__(self) -> bool:
        return self.agent is not None or bool(self.tools) or self.environment is not None


def load_agent_code(config: RolloutConfig, supplied: AgentCode | None) -> AgentCode:
    """Import what the config names, unless Python has `supplied` its own, and check it."""
    if supplied or config.agent or config.tools or config.environment:
        _bypass_proxies_on_loopback()
    modules: dict[str, Any] = {}  # a file that holds several of them runs once
    code = supplied or AgentCode(
        _load("rollout.agent", config.agent, modules),
        [
            each if each == "python" or each.startswith(MCP_PREFIX) else _load("rollout.tools", each, modules)
            for each in config.tools
        ],
        _load("rollout.environment", config.environment, modules),
        config.environment_api,
    )
    if "python" in code.tools:
        check_sandbox()
        code = replace(code, tools=[python if tool == "python" else tool for tool in code.tools])
    factories = code.environment.values() if isinstance(code.environment, Mapping) else [code.environment]
    functions = [tool for tool in code.tools if not (isinstance(tool, str) and tool.startswith(MCP_PREFIX))]
    for key, values in (("agent", [code.agent]), ("tools", functions), ("environment", factories)):
        for value in values:
            if value is not None and not callable(value):
                raise InputError(f"rollout.{key}: {value!r:.60} cannot be called. Name a function or a class.")
    if code.agent is not None:
        try:
            inspect.signature(code.agent).bind("episode")
        except TypeError:
            raise InputError("rollout.agent: it should take one argument, as in `async def play(episode)`.") from None
    return code


def _bypass_proxies_on_loopback() -> None:
    """Keep the user's HTTP clients from sending an episode's chat and key to a proxy. They read this when made."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    has_proxy = any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ)
    if has_proxy and hosts != "*":
        wanted = dict.fromkeys(filter(None, [*hosts.split(","), LOOPBACK, "localhost"]))
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(wanted)


def _load(key: str, target: str | None, modules: dict[str, Any]) -> Any:
    try:
        return None if target is None else load_object(target, modules)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {target} raised {error!r}. Correct that file.") from error
