"""The `[trainer]` section."""

from typing import Literal

from tandem.config.section import Count, Section, SmallCount

CPU_MICRO_BATCH_TOKENS = 1536


class TrainerLayout(Section):
    """How the trainer is divided among ranks."""

    replicas: SmallCount = 1
    """Data-parallel copies of the model."""
    shard: SmallCount = 1
    """Data-parallel ranks that divide the weights, gradients and optimizer state (FSDP2, like ZeRO-3)."""
    tensor: SmallCount = 1
    """Ranks that divide each layer's matrices."""
    sequence: SmallCount = 1
    """Ranks that divide the tokens of each micro-batch."""

    @property
    def processes(self) -> int:
        """The number of ranks."""
        return self.replicas * self.shard * self.tensor * self.sequence


class TrainerConfig(Section):
    """The trainer's use of memory and devices."""

    micro_batch_tokens: Count | Literal["auto"] = "auto"
    """Tokens in one forward pass; a sample is never split. `auto` is 1,536 on a CPU, and fits a GPU's total memory."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass: far less memory for about a third more arithmetic."""
    cpu_offload: bool = False
    """With `parallel.shard`, keep the weights, gradients and optimizer state in host memory."""
    parallel: TrainerLayout = TrainerLayout()

    @property
    def token_budget(self) -> int:
        """`micro_batch_tokens` as a number. A run on a GPU has replaced `auto` by then."""
        return CPU_MICRO_BATCH_TOKENS if self.micro_batch_tokens == "auto" else self.micro_batch_tokens
