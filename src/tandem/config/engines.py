"""What each value of `generator.engine` can do. Other modules ask this table, and never compare engine names."""

from dataclasses import dataclass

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
    repeats_kv_heads: bool = True  # so that its tensor-parallel degree may exceed their number
    tempers_before_truncating: bool = True  # it reports log-probabilities after temperature, before top-p and top-k
    reports_before_penalty: bool = True  # it can report log-probabilities that a repetition penalty has not changed


ENGINE_SPECS = {
    "builtin": EngineSpec(
        "tandem", native=True, takes_args=False, takes_uploads=True, reserves_memory=False, repeats_kv_heads=False
    ),
    "vllm": EngineSpec("vllm", "0.32.0", tempers_before_truncating=False),
    "sglang": EngineSpec("sglang", "0.5.23", reports_before_penalty=False),
}
