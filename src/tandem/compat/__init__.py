"""TRL's `GRPOConfig` and `GRPOTrainer`, translated to Tandem's own config and run by its one loop."""

from tandem.compat.config import GRPOConfig
from tandem.compat.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
