"""TRL's `GRPOConfig` and `GRPOTrainer`, translated to Tandem's own config and run by its one loop."""

from tandem.trl.config import GRPOConfig
from tandem.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
