"""Estimates the memory of one process, for samples that all reach `max_new_tokens`."""

import math
from dataclasses import dataclass, replace

from tandem.config.schema import Config
from tandem.engine.decoder import CPU_CACHE_GB, SHARE_OF_FREE_MEMORY
from tandem.engine.scheduler import PREFILL_TOKENS
from tandem.launch.hardware import GIB, Hardware
from tandem.model.policy import logit_rows
from tandem.plan.shape import ModelShape

FLOAT = 4
RUNTIME_ON_CPU = 0.6 * GIB  # Python, PyTorch, transformers and the compiled kernels
RUNTIME_ON_GPU = 2 * GIB  # an allowance for the CUDA context, NCCL and the allocator's slack


@dataclass(frozen=True)
class Memory:
    """The memory of one process, in bytes.

    Generation and the update take turns, so the peak has only the larger of the two.
    """

    runtime: float
    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    reference: float = 0
    activations: float = 0  # of the update
    buffers: float = 0  # of the update: gathered weights, and gradients on their way
    generator: float = 0  # its copy of the weights, and its activations
    kv_cache: float = 0
    host: float = 0  # offloaded, and so no part of the peak

    @property
    def lasting(self) -> float:
        """The part that is held all through the run."""
        return self.runtime + self.weights + self.gradients + self.optimizer + self.reference

    @property
    def peak(self) -> float:
        """The most that is held at any time."""
        return self.lasting + max(self.activations + self.buffers, self.generator + self.kv_cache)


class Estimate:
    """Estimates the memory of a run's processes on one kind of hardware."""

    def __init__(self, config: Config, shape: ModelShape, node: Hardware) -> None:
        on_gpu = bool(node.gpus)
        self.capacity = node.memory or math.inf
        self.config = config
        self.shape = shape
        self.on_gpu = on_gpu
        self.layout = config.trainer.parallel
        self.number = 2 if config.model.dtype_on(gpu=on_gpu) == "bfloat16" else FLOAT
        self.on_cpu_kernels = self.number == FLOAT and not (
            on_gpu or shape.has_experts or config.model.kernels == "stock"
        )
        self.runtime = RUNTIME_ON_GPU if on_gpu else RUNTIME_ON_CPU
        self.adapted = shape.adapted(config.lora) if config.lora else []
        self.rank = config.lora.rank if config.lora else 0

    def trainer(self, generates: bool) -> Memory:
        """Estimate one of the trainer's processes. `generates` says whether generation shares its device."""
        config = self.config
        shard = self.layout.shard
        tensor = self.layout.tensor
        base = FLOAT * self._parameters(tensor) / shard
        adapters = FLOAT * self._adapters(tensor) / shard
        trained = adapters if config.lora else base
        state = {
            "weights": base + adapters,
            "gradients": trained,
            "optimizer": 2 * trained,
            "reference": base if config.algorithm.beta and not config.lora else 0,
        }
        if config.trainer.cpu_offload and self.on_gpu:
            state = {"host": sum(state.values())}
        memory = Memory(self.runtime, activations=self._activations(), buffers=self._buffers(), **state)
        replicas = max(1, self.layout.processes // config.generator.parallel.tensor)
        return self._generating(memory, self._copy_beside_the_trainer(), replicas) if generates else memory

    def server(self, servers: int) -> Memory:
        """Estimate one process of a server, when so many servers share the batch."""
        tensor = self.config.generator.parallel.tensor
        parameters = self._parameters(tensor) + self._adapters(tensor)
        if self.config.generator.spec.native:
            return self._generating(Memory(self.runtime, FLOAT * parameters), self._cast_weights(tensor), servers)
        return self._generating(Memory(self.runtime, self.number * parameters), 0, servers)

    def _copy_beside_the_trainer(self) -> float:
        tensor = self.config.generator.parallel.tensor
        if not self.config.generator.spec.native:
            return self.server(1).lasting
        if self.layout.shard == 1 and self.layout.tensor == tensor:
            return self._cast_weights(tensor)
        ends = self.shape.ends / tensor
        return FLOAT * (ends + self._adapters(tensor)) + self.number * (self._parameters(tensor) - ends)

    def _generating(self, memory: Memory, copy: float, replicas: int) -> Memory:
        """The memory with that of generation, for one of so many replicas."""
        shape = self.shape
        generator = self.config.generator
        rollout = self.config.rollout
        dealt = math.ceil(rollout.prompts_per_step / replicas) * rollout.group_size
        samples = min(dealt, generator.max_batch_size)
        prompt_tokens = math.ceil(samples / rollout.group_size) * shape.prompt_tokens
        tokens = min(PREFILL_TOKENS, prompt_tokens) + samples
        model = copy + FLOAT * (tokens * (4 * shape.hidden + 3 * shape.intermediate) + 2 * samples * shape.vocabulary)

        budget = (generator.cache_gb or CPU_CACHE_GB) * GIB
        if self.on_gpu and (generator.cache_gb is None or generator.spec.reserves_memory):
            budget = (self.capacity - memory.lasting - model) * SHARE_OF_FREE_MEMORY
        row = 2 * shape.layers * shape.key * self.number / generator.parallel.tensor
        least = shape.prompt_tokens + rollout.max_new_tokens
        wanted = prompt_tokens + samples * rollout.max_new_tokens
        return replace(memory, generator=model, kv_cache=max(least * row, min(budget, wanted * row)))

    def _parameters(self, tensor: int) -> float:
        return self.shape.undivided + (self.shape.parameters - self.shape.undivided) / tensor

    def _adapters(self, tensor: int) -> float:
        return self.rank * sum(inputs + outputs / tensor for _, inputs, outputs in self.adapted)

    def _cast_weights(self, tensor: int) -> float:
        return 0 if self.number == FLOAT else self.number * self._parameters(tensor)

    def _activations(self) -> float:
        config = self.config
        shape = self.shape
        layout = self.layout
        rollout = self.config.rollout
        shares = layout.replicas * layout.shard * config.algorithm.updates_per_batch
        samples = math.ceil(rollout.prompts_per_step * rollout.group_size / shares)
        everything = math.ceil(samples / rollout.group_size) * shape.prompt_tokens + samples * rollout.max_new_tokens
        longest = shape.prompt_tokens + rollout.max_new_tokens
        tokens = max(longest, min(config.trainer.micro_batch_tokens, everything)) / layout.sequence

        fused = layout.tensor == 1 and not config.lora and config.model.kernels != "stock"
        widths = (2 * shape.query + 2 * shape.key + (2 if fused else 4) * shape.intermediate) / layout.tensor
        norms = 2 if self.on_cpu_kernels and layout.tensor == 1 else 4  # their inputs, and perhaps their outputs
        layer = FLOAT * norms * shape.hidden + self.number * widths
        kept = shape.layers * (FLOAT * shape.hidden if config.trainer.activation_checkpointing else layer)
        rows = min(tokens, logit_rows(shape.vocabulary, on_gpu=self.on_gpu, exact=self.on_cpu_kernels))
        return tokens * (kept + 2 * layer) + (1 if self.on_cpu_kernels else 2) * FLOAT * rows * shape.vocabulary

    def _buffers(self) -> float:
        config = self.config
        shape = self.shape
        layout = self.layout
        trains_all = self.config.lora is None
        ends = FLOAT * shape.ends / layout.tensor
        layer = (FLOAT * self._parameters(layout.tensor) - ends) / shape.layers
        # PyTorch's own operations keep each weight's bfloat16 copy for the backward pass.
        autocasts = config.model.kernels == "stock" or shape.has_experts or not self.on_gpu
        keeps = autocasts and (trains_all or not config.trainer.activation_checkpointing)
        casts = self._cast_weights(layout.tensor) if keeps else 0
        if layout.shard > 1:
            return casts + ends + 2 * layer + trains_all * (2 * ends + layer)
        embedding_gradient = FLOAT * shape.vocabulary * shape.hidden / layout.tensor
        return casts + (embedding_gradient if trains_all and not self.on_cpu_kernels else 0)
