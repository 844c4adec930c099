"""Estimates the memory of one process, for samples that all reach `max_new_tokens`."""

import functools
import math
from dataclasses import dataclass, replace

from tandem.config.schema import Config
from tandem.engine.decoder import CPU_CACHE_GB, SHARE_OF_FREE_MEMORY
from tandem.engine.scheduler import PREFILL_TOKENS
from tandem.kernels.graphs import KEPT_SHARE, KEPT_WITH_PEAK_SHARE
from tandem.launch.hardware import GIB, Hardware
from tandem.model.head import logit_rows
from tandem.model.trials import DEVICE_PROMPT
from tandem.plan.shape import ModelShape

FLOAT = 4
NF4 = 4.5 / 8  # four bits, and a float32 scale for every 64 weights
RUNTIME_ON_CPU = 0.6 * GIB  # Python, PyTorch, transformers and the compiled kernels
RUNTIME_ON_GPU = 1.25 * GIB  # an allowance for the CUDA context, NCCL and the allocator's slack
RUNTIME_OF_OTHER_ENGINES = 2 * GIB  # on a GPU; they also capture graphs for many batch sizes
MICRO_BATCH_SIZES = (16384, 12288, 8192, 6144, 4096, 3072, 2048, 1536, 1024, 512)  # more would be no faster
KEPT_BY_RECURRENCE = 5  # what a recurrent layer keeps for its gradient, as a multiple of its width
CHUNKED_GRADIENT = 11  # the same for the float32 temporaries of its backward pass on a GPU
SHARE_FOR_ACTIVATIONS = 0.6  # of what the weights and their state leave; the rest covers all that is not counted here


@dataclass(frozen=True)
class Memory:
    """The memory of one process, in bytes. Start-up, generation and the update take turns."""

    runtime: float
    start_up: float = 0  # the weights that the start-up check runs on, and its passes
    weights: float = 0
    optimizer: float = 0
    reference: float = 0
    teacher: float = 0
    gradients: float = 0  # these three are the update's
    activations: float = 0
    buffers: float = 0  # rounded or gathered weights, gradients on their way, and a cache that is kept
    generator: float = 0  # these two are generation's: its copy of the weights and its activations
    kv_cache: float = 0  # with the states of recurrent layers
    host: float = 0  # offloaded, and so no part of the peak

    @property
    def lasting(self) -> float:
        """The part that is held all through the training."""
        return self.runtime + self.weights + self.optimizer + self.reference + self.teacher

    @property
    def peak(self) -> float:
        """The most that is held at any time."""
        update = self.gradients + self.activations + self.buffers
        return max(self.runtime + self.start_up, self.lasting + max(update, self.generator + self.kv_cache))


@dataclass(frozen=True)
class Decoding:
    """One engine's share of a step."""

    samples: int
    at_once: int  # of them, as many as its cache holds at full length

    @property
    def is_cramped(self) -> bool:
        """Whether so few decode together that generation takes several times as long as it could."""
        return self.at_once < min(self.samples / 2, 32)


class Estimate:
    """Estimates the memory of a run's processes on one kind of hardware."""

    def __init__(self, config: Config, shape: ModelShape, node: Hardware) -> None:
        self.capacity = node.memory or math.inf
        self.config = config
        self.shape = shape
        self.on_gpu = bool(node.gpus)
        self.layout = config.trainer.parallel
        self.number = 2 if config.model.dtype_on(gpu=self.on_gpu) == "bfloat16" else FLOAT
        self.is_exact = config.model.kernels != "stock"
        self.on_cpu_kernels = self.is_exact and not self.on_gpu
        self.activation = FLOAT if self.on_cpu_kernels else self.number  # they round only what they multiply
        self.runtime = RUNTIME_ON_GPU if self.on_gpu else RUNTIME_ON_CPU

    def trainer(self, generates: bool) -> Memory:
        """Estimate one of the trainer's processes. `generates` says whether generation shares its device."""
        memory = self._before_activations()
        activations = self._activations(self._largest_micro_batch())
        if self.on_gpu:
            memory = replace(memory, activations=max(activations, self._last_gradients() - memory.buffers))
        else:
            memory = replace(memory, activations=activations, buffers=max(memory.buffers, self._last_gradients()))
        if not generates:
            return memory
        copy = self._copy_beside_the_trainer()
        memory = self._generating(memory, copy, self.shared_engines, shared=True)
        if not self.config.generator.spec.native:
            return memory
        if not self._lends_weights:  # the copy is gathered before there is a cache, with both ends whole at once
            width = self.shape.stored_bytes if self.config.lora else FLOAT
            gathering = copy + width * max(self.shape.ends, self.shape.layer)
            return replace(memory, generator=max(memory.generator, gathering - memory.kv_cache))
        spare = min(KEPT_SHARE * self.capacity, KEPT_WITH_PEAK_SHARE * self.capacity - memory.peak)
        if self.on_gpu and self.layout.tensor == 1 and copy + memory.kv_cache <= spare < math.inf:
            return replace(memory, buffers=memory.buffers + memory.kv_cache)  # it stays, with the graphs
        return memory

    def server(self, servers: int) -> Memory:
        """Estimate one process of a server, when so many servers share the batch."""
        tensor = self.config.generator.parallel.tensor
        weights = self._served_weights(tensor)
        if self.config.generator.spec.native:
            memory = Memory(self.runtime, self._start_up(weights, alone=tensor == 1), weights)
        else:
            memory = Memory(RUNTIME_OF_OTHER_ENGINES if self.on_gpu else self.runtime, weights=weights)
        return self._generating(memory, 0, servers, shared=False)

    @property
    def shared_engines(self) -> int:
        """How many engines generate on the trainer's devices, if they do."""
        return max(1, self.layout.processes // self.config.generator.parallel.tensor)

    def decoding(self, memory: Memory, engines: int) -> Decoding:
        """What each of so many engines decodes, with the cache in this memory."""
        samples = self._dealt(engines)
        each = self._cache_bytes(1 / self.config.rollout.group_size, 1)
        room = int(memory.kv_cache / each + 1e-6)
        return Decoding(samples, max(1, min(samples, room, self.config.generator.max_batch_size)))

    def share_needed(self, memory: Memory, *, shared: bool) -> float | None:
        """The share of a GPU that vLLM or SGLang needs in this memory, if that is more than it is told to take."""
        fraction = self._reserved_fraction(shared)
        needed = (memory.generator + memory.kv_cache + (0 if shared else memory.lasting)) / self._whole(memory, shared)
        return needed if fraction and round(needed, 9) > fraction else None

    @functools.cached_property
    def micro_batch_tokens(self) -> int:
        """`trainer.micro_batch_tokens`, with `auto` resolved."""
        trainer = self.config.trainer
        if trainer.micro_batch_tokens != "auto" or not self.on_gpu:
            return trainer.token_budget
        memory = self._before_activations()
        room = SHARE_FOR_ACTIVATIONS * (self.capacity - memory.lasting - memory.gradients - memory.buffers)
        fitting = (size for size in MICRO_BATCH_SIZES if self._activations(size) <= room)
        return self.layout.sequence * next(fitting, MICRO_BATCH_SIZES[-1])

    def _before_activations(self) -> Memory:
        config = self.config
        shard = self.layout.shard
        tensor = self.layout.tensor
        frozen = self._frozen_weights(tensor) / shard
        trained = FLOAT * (self.shape.adapter_parameters(config.lora, tensor) or self.shape.share(tensor)) / shard
        reference = trained if config.algorithm.sync_ref_model else frozen
        state = {
            "weights": trained + (frozen if config.lora else 0) + self._whole_tower(),
            "gradients": trained,
            "optimizer": 2 * trained,
            "reference": reference if config.algorithm.beta and not config.lora else 0,
            "teacher": self._teacher(frozen),
        }
        start_up = self._start_up(state["weights"], alone=self.layout.processes == 1)
        if shard > 1:  # its first pass has each gathered weight twice for a moment
            start_up = max(start_up, (not config.trainer.cpu_offload) * state["weights"] + 2 * sum(self._gathered()))
        if config.trainer.cpu_offload and self.on_gpu:
            state = {"host": sum(state.values())}
        return Memory(self.runtime, start_up, buffers=self._buffers(), **state)

    def _whole_tower(self) -> float:
        """Count the copy of the vision tower that a rank keeps beside its shards, with its gradients if it has any."""
        trains = self.config.model.train_vision
        has_copy = (self.shape.has_images or trains) and self.layout.shard * self.layout.tensor > 1
        width = 3 * FLOAT if trains and not self.config.lora else self.shape.stored_bytes
        return has_copy * self.shape.towers * width

    def _teacher(self, frozen: float) -> float:
        """Count the teacher's weights. The starting model is there already under adapters, or as a fixed reference."""
        config = self.config
        if teacher := self.shape.teacher:
            return teacher.stored_bytes * teacher.share(self.layout.tensor) / self.layout.shard
        is_there = config.lora or (config.algorithm.beta and not config.algorithm.sync_ref_model)
        return frozen if config.teacher and not is_there else 0

    def _start_up(self, weights: float, *, alone: bool) -> float:
        """One process checks the model itself. Each of several checks a copy of one layer and both ends."""
        shape = self.shape
        width = shape.stored_bytes if self.config.lora else FLOAT
        checked = weights if alone else width * (shape.ends + shape.layer)
        if not self.on_gpu:
            return checked
        widened = FLOAT if self.config.lora else self.number  # the check also runs in the other type
        return checked + widened * max(shape.head, shape.layer / 3) + self._activations(DEVICE_PROMPT, checking=True)

    def _frozen_weights(self, tensor: int) -> float:
        shape = self.shape
        if not self.config.model.quantize:
            return shape.stored_bytes * self.shape.share(tensor)
        linear = sum(inputs * outputs for _, inputs, outputs in shape.linears) / tensor
        return NF4 * linear + shape.stored_bytes * (self.shape.share(tensor) - linear)

    def _served_weights(self, tensor: int) -> float:
        adapters = self.shape.adapter_parameters(self.config.lora, tensor)
        if not self.config.generator.spec.native:
            return self.number * (self.shape.share(tensor) + adapters)
        if self.config.lora:
            return self._frozen_weights(tensor) + FLOAT * adapters
        embedding = self.shape.head / tensor
        return FLOAT * embedding + self.number * (self.shape.share(tensor) - embedding)

    def _rounded_weights(self, tensor: int) -> float:
        """The copy in the compute type of each float32 matrix."""
        if self.number == FLOAT:
            return 0
        shape = self.shape
        adapters = shape.adapter_parameters(self.config.lora, tensor)
        is_narrow = self.config.lora and (shape.stored_bytes < FLOAT or self.config.model.quantize)
        matrices = 0 if is_narrow else self.shape.share(tensor) - (shape.ends - shape.head) / tensor
        return self.number * (adapters + matrices)

    def _copy_beside_the_trainer(self) -> float:
        tensor = self.config.generator.parallel.tensor
        if not self.config.generator.spec.native:
            return self.server(1).lasting
        return self._rounded_weights(tensor) if self._lends_weights else self._served_weights(tensor)

    @property
    def _lends_weights(self) -> bool:
        """Whether the built-in engine beside the trainer can read the trainer's own weights."""
        return self.layout.shard == 1 and self.layout.tensor == self.config.generator.parallel.tensor

    def _dealt(self, engines: int) -> int:
        """Count the samples that one of so many engines gets in a step."""
        return math.ceil(self.config.rollout.prompts_per_step / engines) * self.config.rollout.group_size

    def _cache_bytes(self, prompts: float, samples: int) -> float:
        """Count the cache for so many prompts, and so many samples at full length. Each has a recurrent state."""
        tokens = prompts * self.shape.prompt_tokens + samples * self.config.rollout.max_new_tokens
        row = self.shape.cached * self.activation / self.config.generator.parallel.tensor
        return tokens * row + (prompts + samples) * FLOAT * self.shape.states

    def _generating(self, memory: Memory, copy: float, engines: int, *, shared: bool) -> Memory:
        """The memory with that of generation, for one of so many engines."""
        shape = self.shape
        generator = self.config.generator
        samples = min(self._dealt(engines), generator.max_batch_size)
        prompts = math.ceil(samples / self.config.rollout.group_size)
        tokens = min(PREFILL_TOKENS, prompts * shape.prompt_tokens) + samples
        layer = FLOAT * 4 * shape.hidden + self.activation * 3 * shape.intermediate
        model = copy + tokens * layer + 2 * self.activation * samples * shape.vocabulary

        wanted = self._cache_bytes(prompts, samples)
        if fraction := self._reserved_fraction(shared):  # vLLM and SGLang take all of their share
            cache = fraction * self._whole(memory, shared) - model - (0 if shared else memory.lasting)
        elif self.on_gpu and (generator.cache_gb is None or generator.spec.reserves_memory):
            cache = min(wanted, SHARE_OF_FREE_MEMORY * (self.capacity - memory.lasting - copy))
        else:
            cache = min(wanted, (generator.cache_gb or CPU_CACHE_GB) * GIB)
        return replace(memory, generator=model, kv_cache=max(self._cache_bytes(1, 1), cache))

    def _reserved_fraction(self, shared: bool) -> float | None:
        is_known = self.on_gpu and self.capacity < math.inf
        return self.config.generator.reserved_fraction(shared=shared) if is_known else None

    def _whole(self, memory: Memory, shared: bool) -> float:
        """The bytes of which `generator.memory_fraction` is a share. For SGLang, what is free when it starts."""
        is_of_the_rest = shared and self.config.generator.spec.reserves_from_free
        return max(1, self.capacity - (memory.runtime + memory.weights + memory.reference if is_of_the_rest else 0))

    def _largest_micro_batch(self) -> float:
        """The tokens of it that one rank runs."""
        rollout = self.config.rollout
        prompt = self.shape.prompt_tokens
        shares = self.layout.replicas * self.layout.shard * self.config.algorithm.updates_per_batch
        samples = math.ceil(rollout.prompts_per_step * rollout.group_size / shares)
        everything = math.ceil(samples / rollout.group_size) * prompt + samples * rollout.max_new_tokens
        return max(prompt + rollout.max_new_tokens, min(self.micro_batch_tokens, everything)) / self.layout.sequence

    def _activations(self, tokens: float, *, checking: bool = False) -> float:
        """What a pass keeps for its gradient, and the most that it needs beside that at any one time."""
        shape = self.shape
        layer = self._layer_activations()
        recomputes = checking or self.config.trainer.activation_checkpointing
        kept = tokens * shape.layers * (FLOAT * shape.hidden if recomputes else layer)
        rows = logit_rows(shape.vocabulary, on_gpu=self.on_gpu, exact=self.on_cpu_kernels)
        logits = 0 if checking else min(tokens, rows) * shape.vocabulary
        if not self.on_gpu:  # there, what one stage has freed is seldom the size that the next one needs
            copies = 1 if self.on_cpu_kernels and self.number == FLOAT else 2
            return kept + 2 * tokens * layer + copies * FLOAT * logits
        in_the_head = logits * (2 * self.number if self.is_exact else 3 * FLOAT) + 2 * FLOAT * tokens * shape.hidden
        in_a_layer = layer * (recomputes + 0.6) + FLOAT * CHUNKED_GRADIENT * max(shape.recurrent, default=0)
        gate_and_up = 2 * self.number * shape.hidden * shape.intermediate if self.config.model.quantize else 0
        return kept + max(tokens * in_a_layer + gate_and_up, in_the_head)

    def _layer_activations(self) -> float:
        """What one layer keeps of one token."""
        shape = self.shape
        tensor = self.layout.tensor
        has_adapters = self.config.lora is not None
        attending = max(0, shape.layers - len(shape.recurrent)) * (2 * shape.query + 2 * shape.key)
        attention = (attending + KEPT_BY_RECURRENCE * sum(shape.recurrent)) / shape.layers  # the mean of both kinds
        if shape.routes:  # a gate and its activation apart, and each expert's output; `tensor` divides none of it
            experts = 5 * shape.intermediate + (shape.routes + 2) * shape.hidden
            return 2 * FLOAT * shape.hidden + self.activation * (experts + attention / tensor)
        if self.on_gpu and self.is_exact:
            inputs = (2 + 4 * has_adapters) * shape.hidden  # each adapter has a rounded copy of its own
            widths = attention + (3 + has_adapters) * shape.intermediate
            return 2 * FLOAT * shape.hidden + self.number * (inputs + widths / tensor)
        fused = tensor == 1 and not has_adapters and self.is_exact
        norms = 2 if self.on_cpu_kernels and tensor == 1 else 4  # their inputs, and perhaps their outputs
        widths = attention + (2 if fused else 4) * shape.intermediate
        return FLOAT * norms * shape.hidden + self.activation * widths / tensor

    def _buffers(self) -> float:
        config = self.config
        tensor = self.layout.tensor
        trains_all = config.lora is None
        # The exact kernels round each matrix once. PyTorch's own operations keep the copies for the backward pass.
        rounds = self.is_exact or trains_all or not config.trainer.activation_checkpointing
        if self.layout.shard == 1:
            return rounds * self._rounded_weights(tensor)
        ends, layer = self._gathered()
        gradients = FLOAT * (self.shape.head + self.shape.layer) / tensor
        return ends + 2.5 * layer + trains_all * gradients

    def _last_gradients(self) -> float:
        """What the end of a backward pass needs, when the activations and the gathered weights are gone."""
        if self.config.lora or (self.on_cpu_kernels and self.layout.shard == 1):
            return 0
        shape = self.shape
        tensor = self.layout.tensor
        if self.layout.shard == 1:
            return self._rounded_weights(tensor) + FLOAT * shape.head / tensor
        return FLOAT * ((2 + 1 / self.layout.shard) * shape.ends + shape.layer) / tensor

    def _gathered(self) -> tuple[float, float]:
        """The bytes in which FSDP gathers the embedding with the head, and one layer."""
        shape = self.shape
        embedding = shape.stored_bytes if self.config.lora else FLOAT
        matrices = min(embedding, self.number)
        ends = embedding * shape.head + matrices * (shape.ends - shape.head)
        return ends / self.layout.tensor, matrices * shape.layer / self.layout.tensor
