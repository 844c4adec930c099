"""The `[generator]` section."""

from typing import Annotated, Literal

from pydantic import Field

from tandem.config.engines import ENGINE_SPECS, SHARED_MEMORY_FRACTION, EngineSpec
from tandem.config.section import Count, Gibibytes, Program, Seconds, Section, SmallCount


class GeneratorLayout(Section):
    """How generation is divided among servers and devices."""

    replicas: SmallCount = 1
    """Servers that share the work."""
    tensor: SmallCount = 1
    """Devices that divide the matrices of each one."""


class GeneratorConfig(Section):
    """The engine that samples, and where it runs."""

    engine: Literal["builtin", "vllm", "sglang"] = "builtin"
    """Only the built-in engine is bit-exact with the trainer."""
    placement: Literal["auto", "shared", "separate"] = "auto"
    """`shared`: on the trainer's devices. `separate`: servers on their own, which Tandem starts."""
    urls: list[str] = []
    """Running servers to attach to instead."""
    weight_sync: Literal["auto", "disk", "broadcast", "http"] = "auto"
    """How weights reach the servers: a shared folder, `torch.distributed`, or, for the built-in engine, HTTP."""
    python: Program | None = None
    """The interpreter that runs the servers, so that an engine can have its own environment. Unset: the trainer's."""
    args: list[str] = []
    """More flags for the vLLM or SGLang servers that Tandem starts. They come after its own."""
    timeout: Seconds = 1800.0
    """Seconds that a server may take to start, to answer one request, or to take new weights."""
    cache_gb: Gibibytes | None = None
    """The KV cache's budget in GiB; it changes speed only. Unset: 2 on a CPU, most of what is free on a GPU."""
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """vLLM's share of each GPU, or SGLang's of what is free on it. Unset: 0.3 beside the trainer, else its choice."""
    max_context_tokens: Count | None = None
    """The longest prompt and completion together; prompts and episodes keep within it. Unset: the model's context."""
    max_batch_size: Count = 512
    """The most samples that decode together."""
    cuda_graphs: bool = True
    """Whether the built-in engine replays its decode steps from CUDA graphs on a GPU. It changes speed only."""
    parallel: GeneratorLayout = GeneratorLayout()

    @property
    def spec(self) -> EngineSpec:
        """What the chosen engine can do."""
        return ENGINE_SPECS[self.engine]

    def usable_context(self, model_context: int | None) -> int | None:
        """The longest sequence that this engine may be asked for, given the model's context."""
        engine_context = model_context and max(1, model_context - self.spec.context_margin)
        return min(filter(None, (self.max_context_tokens, engine_context)), default=None)

    def reserved_fraction(self, *, shared: bool) -> float | None:
        """The share of each GPU that the engine is told to reserve, if any. `shared`: the GPU also trains."""
        if not self.spec.reserves_memory:
            return None
        return self.memory_fraction or (SHARED_MEMORY_FRACTION if shared else None)
