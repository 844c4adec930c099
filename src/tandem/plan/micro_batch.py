"""What `trainer.micro_batch_tokens = "auto"` comes to. It depends on a GPU's total memory, never on what is free."""

from typing import Any

import torch

from tandem.config.model import LoraConfig
from tandem.config.schema import Config
from tandem.config.trainer import CPU_MICRO_BATCH_TOKENS
from tandem.launch.hardware import Hardware
from tandem.model.lora import has_adapters
from tandem.plan.memory import Estimate
from tandem.plan.shape import model_shape, with_teacher


def micro_batch_tokens(config: Config, architecture: Any, model: Any = None) -> int:
    """Find the number for a run on the kernels that `config` names. `model` is one that Python has supplied."""
    if config.trainer.micro_batch_tokens != "auto" or not torch.cuda.is_available():
        return config.trainer.token_budget
    shape = model_shape(architecture)
    if shape is None:  # a class of the user's own, whose sizes cannot be read
        return CPU_MICRO_BATCH_TOKENS
    if model is not None and has_adapters(model):
        config = config.model_copy(update={"lora": LoraConfig(rank=model.active_peft_config.r)})
    gpu = Hardware(("0",), 1, torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory)
    return Estimate(config, with_teacher(shape, config), gpu).micro_batch_tokens
