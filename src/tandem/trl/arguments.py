"""Prepares the model, the tokenizer and the tools of a script, which count on what TRL does with them."""

from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel

from tandem.rollout.agents.loading import AgentCode


def without_earlier_trainer(model: Any) -> Any:
    """Take off what another trainer, such as TRL's for SFT, has left on a model: its autocast and its own `forward`."""
    if not isinstance(model, torch.nn.Module):
        return model
    model = extract_model_from_parallel(model, keep_fp32_wrapper=False, keep_torch_compile=False)
    for module in model.modules():
        defined_in = getattr(vars(module).get("forward"), "__globals__", {}).get("__name__", "")
        if defined_in.startswith("trl."):  # in a copy, such as the KL reference, it would still run the original
            del module.forward
    return model


def allow_padding(processing_class: Any, loaded_here: bool) -> None:
    """Set the tokenizer up as TRL does. Tandem pads nothing, but callbacks and a `rollout_func` may."""
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    if loaded_here:
        tokenizer.padding_side = "left"
        tokenizer.truncation_side = "left"


def agent_code(tools: list[Any], environment_factory: Any, tool_threads: bool) -> AgentCode | None:
    """Describe the tools and environments, if there are any. As in TRL, an environment's `step` is a tool too."""
    return AgentCode(None, tools, environment_factory, "trl", on_main_thread=not tool_threads) or None
