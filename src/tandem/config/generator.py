"""The `[generator]` section."""

from typing import Literal

from tandem.config.section import Count, Positive, Section


class GeneratorLayout(Section):
    replicas: Count = 1
    """Servers that share the work."""
    tensor: Count = 1
    """Devices that divide the matrices of each one."""


class GeneratorConfig(Section):
    engine: Literal["builtin", "vllm", "sglang"] = "builtin"
    """Only the built-in engine is bit-exact with the trainer."""
    placement: Literal["auto", "shared", "separate"] = "auto"
    """`shared`: on the trainer's devices. `separate`: servers on their own, which Tandem starts."""
    urls: list[str] = []
    """Running servers to attach to instead."""
    weight_sync: Literal["auto", "disk", "broadcast"] = "auto"
    """How weights reach the servers."""
    cache_gb: Positive = 2.0
    """The memory budget of the KV cache, in GiB. Samples that do not fit wait their turn."""
    max_batch_size: Count = 256
    """The most samples that decode together."""
    parallel: GeneratorLayout = GeneratorLayout()
