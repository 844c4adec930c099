"""What each value of `generator.engine` can do. Other modules ask this table, and never compare engine names."""

import math
from dataclasses import dataclass, field

SHARED_MEMORY_FRACTION = 0.3  # of a GPU that also trains, for an engine that reserves its memory


@dataclass(frozen=True)
class EngineSpec:
    """What must be known of an engine before it runs. The defaults describe one other than Tandem's own."""

    package: str  # what the servers' interpreter must be able to import
    tested_version: str | None = None
    # It runs the trainer's own model code: so it can live in the trainer's process, holds the same float32 weights
    # and adapters, and gives the same bits on exact kernels.
    native: bool = False
    takes_args: bool = True  # those of `generator.args`
    takes_uploads: bool = False  # weights over HTTP
    reserves_memory: bool = True  # a fixed share of each GPU, from which it sizes its own KV cache
    reserves_from_free: bool = False  # that share is of the memory that is free when it starts
    repeats_kv_heads: bool = True  # so that its tensor-parallel degree may exceed their number
    tempers_before_truncating: bool = True  # it reports log-probabilities after temperature, before top-p and top-k
    reports_before_penalty: bool = True  # it can report log-probabilities that a repetition penalty has not changed
    temperatures: tuple[float, float] = (0.0, math.inf)  # the least and the most that it follows, besides 0
    context_margin: int = 0  # positions at the end of the model's context that it does not use
    max_adapter_rank: int | None = None
    # It joins some layers into one matrix, and can adapt each key here only together with the layers listed.
    adapted_together: dict[str, tuple[str, ...]] = field(default_factory=dict)


ENGINE_SPECS = {
    "builtin": EngineSpec(
        "tandem", native=True, takes_args=False, takes_uploads=True, reserves_memory=False, repeats_kv_heads=False
    ),
    "vllm": EngineSpec(
        "vllm", "0.32.0", tempers_before_truncating=False, temperatures=(0.01, 2.0), max_adapter_rank=512
    ),
    "sglang": EngineSpec(
        "sglang",
        "0.5.23",
        reserves_from_free=True,
        reports_before_penalty=False,
        context_margin=6,  # it ends samples 2 short of the context, and refuses prompts that come within 6
        adapted_together={
            "q_proj": ("v_proj",),
            "k_proj": ("q_proj", "v_proj"),
            "v_proj": ("q_proj",),
            "up_proj": ("gate_proj",),
        },
    ),
}
