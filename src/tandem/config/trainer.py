"""The `[trainer]` section."""

from tandem.config.section import Count, Section


class TrainerLayout(Section):
    replicas: Count = 1
    """Data-parallel copies of the model."""
    shard: Count = 1
    """Data-parallel ranks that divide the weights, gradients and optimizer state (FSDP2, like ZeRO-3)."""
    tensor: Count = 1
    """Ranks that divide each layer's matrices."""
    sequence: Count = 1
    """Ranks that divide the tokens of each micro-batch."""

    @property
    def processes(self) -> int:
        return self.replicas * self.shard * self.tensor * self.sequence


class TrainerConfig(Section):
    micro_batch_tokens: Count = 1536
    """Tokens in one forward pass. It sets memory and speed, never the gradient. One sample is never split."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass: far less memory for about a third more arithmetic."""
    cpu_offload: bool = False
    """With `parallel.shard`, keep the weights, gradients and optimizer state in host memory."""
    parallel: TrainerLayout = TrainerLayout()
