"""The `[trainer]` section."""

from typing import Literal

from tandem.config.section import Count, Section, SmallCount

CPU_MICRO_BATCH_TOKENS = 1536


class TrainerLayout(Section):
    """How the trainer is divided among ranks."""

    replicas: SmallCount = 1
    """This many copies of the model each train on a share of the samples."""
    shard: SmallCount = 1
    """This many ranks divide the weights, gradients and optimizer state among them, as in FSDP2 or ZeRO-3."""
    tensor: SmallCount = 1
    """This many ranks divide each layer's matrices among them."""
    sequence: SmallCount = 1
    """This many ranks divide the tokens of each micro-batch among them."""

    @property
    def processes(self) -> int:
        """The number of ranks."""
        return self.replicas * self.shard * self.tensor * self.sequence


class TrainerConfig(Section):
    """The trainer's use of memory and devices."""

    micro_batch_tokens: Count | Literal["auto"] = "auto"
    """A forward pass takes this many tokens, or one longer sample. `auto` is 1,536 on a CPU, and what fits on a GPU."""
    activation_checkpointing: bool = False
    """If true, the backward pass recomputes each layer. That saves much memory, for a third more arithmetic."""
    cpu_offload: bool = False
    """If true, the weights, gradients and optimizer state stay in host memory. This needs `parallel.shard`."""
    parallel: TrainerLayout = TrainerLayout()

    @property
    def token_budget(self) -> int:
        """`micro_batch_tokens` as a number. A run on a GPU has replaced `auto` by then."""
        return CPU_MICRO_BATCH_TOKENS if self.micro_batch_tokens == "auto" else self.micro_batch_tokens
