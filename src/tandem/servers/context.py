"""Works out how long a sequence the servers must be able to hold."""

import logging

from tandem.config.schema import Config
from tandem.servers.probe import PROMPT_TOKENS, TOKENS
from tandem.servers.replica import Replica

logger = logging.getLogger(__name__)


def needed_context(config: Config, model_context: int | None, *, episodes: bool) -> int | None:
    """Return the most tokens that the config allows a prompt and its completion, or None if only the model does."""
    limits = [config.generator.max_context_tokens]
    if config.data.max_prompt_tokens and not episodes:  # tools and agents add to a prompt
        new_tokens = max(config.rollout.max_new_tokens, config.eval.max_new_tokens or 0)
        limits.append(max(config.data.max_prompt_tokens + new_tokens, PROMPT_TOKENS + TOKENS))
    if not any(limits):
        return None
    return min(filter(None, [*limits, config.generator.usable_context(model_context)]))


def warn_of_short_contexts(config: Config, needed: int | None, replicas: list[Replica]) -> None:
    """Warn at the start if a server may have to cut a completion short, which would stop the run."""
    least = needed or config.rollout.max_new_tokens + 1
    for replica in replicas:
        if (context := replica.description.context) and context < least:
            logger.warning(
                f"The server at {replica.url} holds sequences of {context:,} tokens, and this run's may reach "
                f"{least:,}. A longer one would stop the run. Give the server more memory or a longer context, or "
                "lower generator.max_context_tokens."
            )
