"""Estimates the memory of one process, for samples that all reach `max_new_tokens`."""

import math
from dataclasses import dataclass

from tandem.config.schema import Config
from tandem.generator.scheduler import PREFILL_TOKENS
from tandem.launch.hardware import GIB
from tandem.launch.plan.shape import Shape

FLOAT = 4
RUNTIME_ON_CPU = 0.6 * GIB  # Python, PyTorch, transformers and the compiled kernels
RUNTIME_ON_GPU = 2 * GIB  # an allowance for the CUDA context, NCCL and the allocator's slack
CPU_CACHE_GB = 2.0


@dataclass(frozen=True)
class Memory:
    """In bytes. Generation and the update take turns, so the peak has only the larger of the two."""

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
    def peak(self) -> float:
        lasting = self.runtime + self.weights + self.gradients + self.optimizer + self.reference
        return lasting + max(self.activations + self.buffers, self.generator + self.kv_cache)


class Estimate:
    def __init__(self, config: Config, shape: Shape, on_gpu: bool) -> None:
        self.config, self.shape, self.on_gpu, self.layout = config, shape, on_gpu, config.trainer.parallel
        self.number = 2 if config.model.dtype == "bfloat16" or (config.model.dtype == "auto" and on_gpu) else FLOAT
        self.runtime = RUNTIME_ON_GPU if on_gpu else RUNTIME_ON_CPU
        self.adapted = shape.adapted(config.lora) if config.lora else []
        self.rank = config.lora.rank if config.lora else 0

    def trainer(self, generates: bool) -> Memory:
        """`generates` says whether generation shares its device."""
        config, shard, tensor = self.config, self.layout.shard, self.layout.tensor
        base, adapters = FLOAT * self._parameters(tensor) / shard, FLOAT * self._adapters(tensor) / shard
        trained = adapters if config.lora else base
        state = {
            "weights": base + adapters,
            "gradients": trained,
            "optimizer": 2 * trained,
            "reference": base if config.algorithm.beta and not config.lora else 0,
        }
        if config.trainer.cpu_offload and self.on_gpu:
            state = {"host": sum(state.values())}
        if generates:
            state |= self._beside_the_trainer()
        return Memory(self.runtime, activations=self._activations(), buffers=self._buffers(), **state)

    def server(self, servers: int) -> Memory:
        """One process of one of them."""
        tensor = self.config.generator.parallel.tensor
        parameters = self._parameters(tensor) + self._adapters(tensor)
        if self.config.generator.engine == "builtin":
            weights, cast = FLOAT * parameters, self._cast_weights(tensor)
        else:
            weights, cast = self.number * parameters, 0
        return Memory(self.runtime, weights, generator=cast + self._decoding(servers), kv_cache=self._cache(servers))

    def _beside_the_trainer(self) -> dict[str, float]:
        tensor = self.config.generator.parallel.tensor
        replicas = max(1, self.layout.processes // tensor)
        if self.config.generator.engine != "builtin":
            server = self.server(replicas)
            return {"generator": server.runtime + server.weights + server.generator, "kv_cache": server.kv_cache}
        copy = self._cast_weights(tensor)
        if self.layout.shard > 1 or self.layout.tensor != tensor:
            ends = self.shape.ends / tensor
            copy = FLOAT * (ends + self._adapters(tensor)) + self.number * (self._parameters(tensor) - ends)
        return {"generator": copy + self._decoding(replicas), "kv_cache": self._cache(replicas)}

    def _parameters(self, tensor: int) -> float:
        return self.shape.undivided + (self.shape.parameters - self.shape.undivided) / tensor

    def _adapters(self, tensor: int) -> float:
        return self.rank * sum(inputs + outputs / tensor for _, inputs, outputs in self.adapted)

    def _cast_weights(self, tensor: int) -> float:
        return 0 if self.number == FLOAT else self.number * self._parameters(tensor)

    def _in_flight(self, replicas: int) -> tuple[int, int]:
        """The prompts and samples that one replica decodes together."""
        rollout = self.config.rollout
        prompts = math.ceil(rollout.prompts_per_step / replicas)
        samples = min(prompts * rollout.group_size, self.config.generator.max_batch_size)
        return math.ceil(samples / rollout.group_size), samples

    def _cache(self, replicas: int) -> float:
        shape, generator, new_tokens = self.shape, self.config.generator, self.config.rollout.max_new_tokens
        row = 2 * shape.layers * shape.key * self.number / generator.parallel.tensor
        prompts, samples = self._in_flight(replicas)
        least, wanted = shape.prompt_tokens + new_tokens, prompts * shape.prompt_tokens + samples * new_tokens
        budget = generator.cache_gb or (math.inf if self.on_gpu else CPU_CACHE_GB)
        return max(least * row, min(budget * GIB, wanted * row))

    def _decoding(self, replicas: int) -> float:
        shape, (prompts, samples) = self.shape, self._in_flight(replicas)
        tokens = min(PREFILL_TOKENS, prompts * shape.prompt_tokens) + samples
        return FLOAT * (tokens * (4 * shape.hidden + 3 * shape.intermediate) + 2 * samples * shape.vocabulary)

    def _activations(self) -> float:
        config, shape, layout, rollout = self.config, self.shape, self.layout, self.config.rollout
        shares = layout.replicas * layout.shard * config.algorithm.updates_per_batch
        samples = math.ceil(rollout.prompts_per_step * rollout.group_size / shares)
        everything = math.ceil(samples / rollout.group_size) * shape.prompt_tokens + samples * rollout.max_new_tokens
        longest = shape.prompt_tokens + rollout.max_new_tokens
        tokens = max(longest, min(config.trainer.micro_batch_tokens, everything)) / layout.sequence

        fused = layout.tensor == 1 and not config.lora and config.model.kernels != "stock"
        widths = (2 * shape.query + 2 * shape.key + (2 if fused else 4) * shape.intermediate) / layout.tensor
        layer = FLOAT * 4 * shape.hidden + self.number * widths
        kept = shape.layers * (FLOAT * shape.hidden if config.trainer.activation_checkpointing else layer)
        logits = min(tokens * shape.vocabulary, 2**28 if self.on_gpu else max(8e6, 128 * shape.vocabulary))
        return tokens * (kept + 2 * layer) + 2 * FLOAT * logits

    def _buffers(self) -> float:
        shape, layout, trains_all = self.shape, self.layout, self.config.lora is None
        ends = FLOAT * shape.ends / layout.tensor
        layer = (FLOAT * self._parameters(layout.tensor) - ends) / shape.layers
        if layout.shard > 1:
            return ends + 2 * layer + trains_all * (2 * ends + layer)
        return trains_all * FLOAT * shape.vocabulary * shape.hidden / layout.tensor  # the embedding's gradient
