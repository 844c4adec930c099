"""The stages of `gpu_check.py`."""

import contextlib
import dataclasses
import filecmp
import importlib.metadata
import importlib.util
import itertools
import math
import os
import platform
import random
import subprocess
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

import gpu_models
import torch

GIB = 2**30
LENGTH_SPREAD = 0.78  # of the logarithm of a sample's length
LORA = {"lora.rank": 32, "trainer.activation_checkpointing": True}
VLLM_STAYS_LOCAL = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}


@dataclass(frozen=True)
class Row:
    check: str
    result: str
    target: str = ""
    verdict: str = ""
    seconds: float | None = None

    def markdown(self) -> str:
        return f"| {self.check} | {self.result} | {self.target} | {self.verdict} |"


def checked(check: str, result: object, target: str, passed: bool) -> Row:
    return Row(check, str(result), target, "passed" if passed else "FAILED")


@dataclass(frozen=True)
class Workload:
    """A model and the batch of one step. The defaults are those of the stages that are compared in time."""

    folder: Path
    tiny: bool
    shape: str = "0.6B"
    prompts: int = 8
    prompt_tokens: int = 300
    samples: int = 8
    new_tokens: int = 4096  # the limit
    median_tokens: int | None = 640  # None: a plain random model, whose samples all reach the limit

    dtype = "auto"

    @classmethod
    def of(cls, folder: Path, tiny: bool) -> "Workload":
        return cls(folder, True, "0.6B", 2, 6, 2, 8, 3) if tiny else cls(folder, False)

    def __str__(self) -> str:
        lengths = f"{self.lengths[0]} to {self.lengths[-1]} new tokens under a limit of {self.new_tokens}"
        return f"A step: {self.prompts} prompts of {self.prompt_tokens} tokens x {self.samples} samples of {lengths}"

    @property
    def lengths(self) -> list[int]:
        """Of each prompt's samples: evenly spaced quantiles of a log-normal distribution."""
        if self.median_tokens is None:
            return [self.new_tokens] * self.prompts
        scores = (NormalDist(0, LENGTH_SPREAD).inv_cdf((index + 0.5) / self.prompts) for index in range(self.prompts))
        return [min(self.new_tokens, round(self.median_tokens * math.exp(score))) for score in scores]

    @property
    def architecture(self) -> Any:
        return gpu_models.architecture(self.shape, self.tiny, tie_word_embeddings=self.median_tokens is None)

    @property
    def model(self) -> str:
        """The model's folder. The first stage that needs it writes it."""
        folder = self.folder / f"model-{self.shape}-{'plain' if self.median_tokens is None else 'countdown'}"
        if not folder.exists():
            unfinished = folder.with_name("unfinished")
            if self.median_tokens is None:
                gpu_models.write_plain_model(unfinished, self.architecture)
            else:
                gpu_models.write_countdown_model(unfinished, self.architecture, self.new_tokens)
            unfinished.rename(folder)
        return str(folder)

    def brief(self) -> "Workload":
        """For the checks that are not timed."""
        return replace(self, prompts=2, new_tokens=3 if self.tiny else 40, median_tokens=None)

    def prompt_ids(self, lengths: list[int]) -> list[list[int]]:
        """A prompt for samples of each of these lengths."""
        rng = random.Random(0)
        tokens = range(2, self.architecture.vocab_size)
        return [[*rng.choices(tokens, k=self.prompt_tokens - 1), gpu_models.token_for(length)] for length in lengths]

    def rows(self, short_first_step: bool = False) -> list[dict[str, str]]:
        """Those of two steps, of which the first only warms up."""
        first = [min(length, 16) for length in self.lengths] if short_first_step else self.lengths
        return [{"prompt": gpu_models.text_of(ids)} for ids in self.prompt_ids(first + self.lengths)]


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs between any two completions, so that none can be skipped."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def config_of(work: Workload, name: str, overrides: dict[str, Any]) -> Any:
    """Default settings, but for the batch and these overrides."""
    import tandem  # only after the check for its dependencies

    config = {
        "model": {"name": work.model, "dtype": work.dtype},
        "data": {"shuffle": False, "max_prompt_tokens": work.prompt_tokens},
        "rollout": {"prompts_per_step": work.prompts, "group_size": work.samples, "max_new_tokens": work.new_tokens},
        "run": {"dir": str(work.folder / name), "steps": 2, "keep_checkpoints": 0},
    }
    return tandem.load_config(config, overrides)


def train(work: Workload, name: str, overrides: dict[str, Any]) -> Any:
    import tandem

    return tandem.train(config_of(work, name, overrides), rewards=varied, dataset=work.rows())


def train_without_saving(work: Workload, config: Any) -> list[dict[str, Any]]:
    """Returns each step's metrics. Saving a large model would take longer than training it."""
    import tandem

    lines = []

    class Done(Exception):
        pass

    class Collect(tandem.Callback):
        def on_step(self, state: Any, metrics: dict[str, Any], groups: Any) -> None:
            lines.append(metrics)

        def on_end(self, state: Any) -> None:
            raise Done

    with contextlib.suppress(Done):
        tandem.train(config, rewards=varied, dataset=work.rows(), callbacks=[Collect()])
    return lines


def gap_row(name: str, lines: list[dict[str, Any]], exact: bool = True) -> Row:
    gap = max(line["logprob_gap/max"] for line in lines)
    return checked(f"Gap, {name}", f"{gap:.3g}", "0" if exact else "under 0.5", gap == 0 if exact else gap < 0.5)


def timed_row(name: str, work: Workload, seconds: float, mean_length: float, note: str = "") -> Row:
    """A step whose samples had other lengths did other work, and its time must not be compared."""
    if abs(mean_length / fmean(work.lengths) - 1) > 0.05:
        return checked(f"Step, {name}", f"samples of {mean_length:.0f} tokens", f"{fmean(work.lengths):.0f}", False)
    return Row(f"Step, {name}", f"{seconds:.2f} s{note}", seconds=seconds)


def time_tandem(name: str, overrides: dict[str, Any], work: Workload) -> list[Row]:
    from tandem.launch.hardware import this_machine
    from tandem.plan.arrangement import arrange
    from tandem.plan.shape import read_shape

    config = config_of(work, name, overrides)
    plan = arrange(config, this_machine(), read_shape(config))
    if plan.fits is False:
        return [Row(name, f"needs {plan.needed / GIB:.0f} GiB", verdict="skipped")]
    lines = train_without_saving(work, config)
    last = lines[-1]
    note = f", {last['time/generate']:.2f} s of it generating"
    rows = [
        gap_row(name, lines, exact=config.model.kernels != "stock"),
        timed_row(name, work, last["step_time"], last["completions/mean_length"], note),
    ]
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        peak = torch.cuda.max_memory_reserved() + total - free - torch.cuda.memory_reserved()
        verdict = "met" if peak <= 1.15 * plan.needed else "missed"
        rows.append(Row(f"Peak, {name}", f"{peak / GIB:.1f} GiB", f"planned: {plan.needed / GIB:.1f}", verdict))
    return rows


def time_shape(shape: str, name: str, overrides: dict[str, Any], work: Workload) -> list[Row]:
    """Another model, on the batch of the 7B recipes."""
    return time_tandem(name, overrides, replace(work, shape=shape, new_tokens=min(work.new_tokens, 1024)))


def time_trl(name: str, options: dict[str, Any], work: Workload) -> list[Row]:
    """The same recipe: bfloat16 over float32 weights, and no activation checkpointing."""
    os.environ.update(VLLM_STAYS_LOCAL)
    import datasets
    import transformers
    import trl

    marks = []
    lengths = []

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

    def measured(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths[:] = map(len, completion_ids)
        return varied(completion_ids)

    on_gpu = torch.cuda.is_available()
    micro_batch = 4 if on_gpu and torch.cuda.mem_get_info()[1] > 70 * GIB else 1  # each is padded to the longest
    names = {field.name for field in dataclasses.fields(trl.GRPOConfig)}
    recomputing = "activation_checkpointing" if "activation_checkpointing" in names else "gradient_checkpointing"
    if options.get("use_vllm"):
        options = options | {"vllm_max_model_length": work.prompt_tokens + work.new_tokens}
    arguments = trl.GRPOConfig(
        str(work.folder / name), max_steps=2, num_generations=work.samples, shuffle_dataset=False,
        per_device_train_batch_size=micro_batch, gradient_accumulation_steps=work.prompts * work.samples // micro_batch,
        max_completion_length=work.new_tokens, model_init_kwargs={"dtype": torch.float32}, **{recomputing: False},
        bf16=on_gpu, use_cpu=not on_gpu, save_strategy="no", report_to="none", **options,
    )  # fmt: skip
    dataset = datasets.Dataset.from_list(work.rows(short_first_step=not options.get("use_vllm")))
    trl.GRPOTrainer(work.model, measured, arguments, train_dataset=dataset, callbacks=[Timing()]).train()
    ((start, stop),) = itertools.pairwise(marks)
    return [timed_row(name, work, stop - start, fmean(lengths))]


def check_resume(work: Workload) -> list[Row]:
    exact = {"model.kernels": "exact"}
    straight = train(work.brief(), "straight", exact)
    train(work.brief(), "resumed", exact | {"run.steps": 1, "run.keep_checkpoints": 1})
    resumed = train(work.brief(), "resumed", exact | {"run.keep_checkpoints": 1})
    same = filecmp.cmp(*(run.model_dir / "model.safetensors" for run in (straight, resumed)), shallow=False)
    return [checked("Weights after 2 steps, and 1 + 1", "identical" if same else "different", "identical", same)]


def check_two_gpus(name: str, overrides: dict[str, Any], work: Workload) -> list[Row]:
    """The first step must have the gradient that it has in one process. A rehearsal takes two CPU processes."""
    if torch.cuda.device_count() == 1:
        return [Row(f"Gap, {name}", "needs two GPUs", verdict="skipped")]
    exact = {"model.kernels": "exact"}
    lines = train_without_saving(work.brief(), config_of(work.brief(), name, exact | overrides))
    rows = [gap_row(name, lines)]
    if name == "sharded":
        one_trainer = exact | {"generator.placement": "separate", "run.steps": 1}
        (alone,) = train_without_saving(work.brief(), config_of(work.brief(), "alone", one_trainer))
        change = abs(lines[0]["grad_norm"] / alone["grad_norm"] - 1)
        rows.append(checked("Gradient's norm, sharded against whole", f"{change:.1e} off", "under 0.01", change < 0.01))
    return rows


def check_kernel(family: str, work: Workload) -> Iterator[Row]:
    if not torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1":
        yield Row(family, "needs a GPU", verdict="skipped")
        return
    import gpu_kernels

    torch.manual_seed(0)
    for cells in getattr(gpu_kernels, family)(gpu_kernels.TINY if work.tiny else gpu_kernels.Sizes()):
        yield Row(*cells)


def check_model(work: Workload) -> Iterator[Row]:
    from gpu_exactness import check

    return (checked(*cells) for cells in check(work.brief()))


def machine() -> str:
    names = ("torch", "triton", "transformers", "trl", "vllm")
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in names if importlib.util.find_spec(name)
    )
    device = "No GPU, so this is only a rehearsal"
    if torch.cuda.device_count():  # without starting CUDA here, which would take memory from the stages
        query = "--query-gpu=name,compute_cap,memory.total,driver_version"
        cards = Counter(_output_of("nvidia-smi", query, "--format=csv,noheader").splitlines())
        device = "; ".join(f"{count} x {card}" for card, count in cards.items()) + f"; CUDA {torch.version.cuda}"
    commit = _output_of("git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty")
    return f"{device}\nTandem {commit}, Python {platform.python_version()}, {versions}"


def _output_of(*command: str) -> str:
    try:
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=30).strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"


KERNELS = ("products", "attention", "row_kernels", "sampling", "experts", "recurrence")  # of gpu_kernels.py
STAGES = {
    **{family: partial(check_kernel, family) for family in KERNELS},
    "model": check_model,
    "exact": partial(time_tandem, "exact", {}),
    "stock": partial(time_tandem, "stock", {"model.kernels": "stock"}),
    "LoRA": partial(time_shape, "7B", "LoRA", LORA),
    "NF4": partial(time_shape, "7B", "NF4", LORA | {"model.quantize": "nf4"}),
    "mixture": partial(time_shape, "experts", "mixture", {}),
    "hybrid": partial(time_shape, "hybrid", "hybrid", {}),
    "resume": check_resume,
    "ranks": partial(check_two_gpus, "sharded", {"trainer.parallel.shard": 2}),
    "server": partial(
        check_two_gpus, "server", {"generator.placement": "separate", "generator.weight_sync": "broadcast"}
    ),
    "TRL": partial(time_trl, "TRL", {}),
    "TRL-vLLM": partial(time_trl, "TRL-vLLM", {"use_vllm": True, "vllm_mode": "colocate"}),
}
PARTS = {
    "kernels": [*KERNELS, "model"],
    "steps": ["exact", "stock", "resume"],
    "lora": ["LoRA", "NF4"],
    "architectures": ["mixture", "hybrid"],
    "two-gpus": ["ranks", "server"],
    "trl": ["exact", "TRL", "TRL-vLLM"],
}
TWO_GPU_STAGES = ("ranks", "server")
