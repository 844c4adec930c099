"""The `[generator]` section."""

from typing import Annotated, Literal

from pydantic import Field

from tandem.config.engines import ENGINE_SPECS, SHARED_MEMORY_FRACTION, EngineSpec
from tandem.config.section import Count, Gibibytes, Program, Seconds, Section, SmallCount


class GeneratorLayout(Section):
    """How generation is divided among servers and devices."""

    replicas: SmallCount = 1
    """This many servers share the work. At 1, Tandem starts as many as the generator's GPUs can hold."""
    tensor: SmallCount = 1
    """Each server divides its matrices among this many devices."""


class GeneratorConfig(Section):
    """The engine that samples, and where it runs."""

    engine: Literal["builtin", "vllm", "sglang"] = "builtin"
    """This engine generates the samples. Only the built-in one matches the trainer bit for bit."""
    placement: Literal["auto", "shared", "separate"] = "auto"
    """With `shared`, generation uses the trainer's devices. With `separate`, it gets servers on other devices."""
    urls: list[str] = []
    """Generate on these servers, which you have started yourself."""
    weight_sync: Literal["auto", "disk", "broadcast", "http"] = "auto"
    """This says [how the weights reach the servers](engines.md#weights)."""
    python: Program | None = None
    """Start the servers with this Python interpreter. The default is the trainer's."""
    args: list[str] = []
    """Add these flags to the command of each vLLM or SGLang server that Tandem starts."""
    timeout: Seconds = 1800.0
    """A server may take this many seconds to start, to answer a request, or to take new weights."""
    cache_gb: Gibibytes | None = None
    """The KV cache may take this many GiB. The default is 2 on a CPU, and most of the free memory on a GPU."""
    memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """vLLM takes this share of a GPU, and SGLang of its free memory. On the trainer's GPUs the default is 0.3."""
    max_context_tokens: Count | None = None
    """A prompt and its completion may have this many tokens together. The default is the model's context."""
    max_batch_size: Count = 512
    """At most this many samples are generated at the same time."""
    cuda_graphs: bool = True
    """If true, the built-in engine uses CUDA graphs on a GPU. This changes only the speed."""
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
