"""Tandem trains language models with GRPO. The names here and in `tandem.rewards` are its Python interface."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tandem.api import Result, train
    from tandem.config.files import load_config
    from tandem.config.schema import Config
    from tandem.errors import InputError, Skip, TandemError
    from tandem.monitor.callback import Callback
    from tandem.rewards.scorer import Reward
    from tandem.system.sandbox import run_python
    from tandem.trl import GRPOConfig, GRPOTrainer

__all__ = [
    "Callback",
    "Config",
    "GRPOConfig",
    "GRPOTrainer",
    "InputError",
    "Result",
    "Reward",
    "Skip",
    "TandemError",
    "load_config",
    "run_python",
    "train",
]

# OpenMP's threads wait by spinning, 300,000 times by default. On a busy machine, the thread that they wait for may need
# that very core. OpenMP reads this once, when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

# Imported on first use, so that `tandem --help` and reward workers start at once.
_HOMES = {
    "Callback": "monitor.callback",
    "Config": "config.schema",
    "GRPOConfig": "trl",
    "GRPOTrainer": "trl",
    "InputError": "errors",
    "Result": "api",
    "Reward": "rewards.scorer",
    "Skip": "errors",
    "TandemError": "errors",
    "load_config": "config.files",
    "run_python": "system.sandbox",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tandem' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tandem.{_HOMES[name]}"), name)
