"""The stages of `gpu_check.py`."""

import dataclasses
import filecmp
import importlib.metadata
import importlib.util
import itertools
import os
import platform
import random
import time
import zlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

SHAPES = {  # Qwen3-0.6B's, and the rehearsal's
    "vocab_size": (151936, 64),
    "hidden_size": (1024, 32),
    "intermediate_size": (3072, 48),
    "num_hidden_layers": (28, 1),
    "num_attention_heads": (16, 2),
    "num_key_value_heads": (8, 1),
    "head_dim": (128, 16),
}
TIMED_STEPS = 2  # after one that warms up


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
    folder: Path
    shape: dict[str, int]
    prompts: int
    prompt_tokens: int
    samples: int
    new_tokens: int

    @classmethod
    def of(cls, folder: Path, tiny: bool) -> "Workload":
        shape = {key: sizes[tiny] for key, sizes in SHAPES.items()}
        return cls(folder, shape, 2, 6, 2, 3) if tiny else cls(folder, shape, 16, 512, 8, 256)

    def __str__(self) -> str:
        return f"A step: {self.prompts} prompts of {self.prompt_tokens} tokens x {self.samples} x {self.new_tokens} new"

    @property
    def model(self) -> str:
        return str(self.folder / "model")

    @property
    def dtype(self) -> str:
        """A CPU's exact kernels have no bfloat16."""
        return "bfloat16" if torch.cuda.is_available() else "float32"

    def brief(self) -> "Workload":
        """For the checks that are not timed."""
        return replace(self, prompts=2, new_tokens=min(self.new_tokens, 40))

    def prompt_ids(self, count: int) -> list[list[int]]:
        rng = random.Random(0)
        return [rng.choices(range(2, self.shape["vocab_size"]), k=self.prompt_tokens) for _ in range(count)]

    def rows(self) -> list[dict[str, str]]:
        prompts = self.prompt_ids((1 + TIMED_STEPS) * self.prompts)
        return [{"prompt": " ".join(f"<{token}>" for token in ids)} for ids in prompts]


def write_model(work: Workload) -> None:
    import tokenizers
    import transformers

    vocabulary = {
        f"<{token}>": token for token in range(work.shape["vocab_size"])
    }  # so many that hardly a sample ends early
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<0>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", eos_token="<1>").save_pretrained(
        work.model
    )
    context = max(64, 2 * (work.prompt_tokens + work.new_tokens))
    config = transformers.Qwen3Config(**work.shape, tie_word_embeddings=True, max_position_embeddings=context)
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).to(torch.bfloat16).save_pretrained(work.model)
    loaded = transformers.AutoTokenizer.from_pretrained(work.model)
    assert loaded.encode(work.rows()[0]["prompt"]) == work.prompt_ids(1)[0], (
        "the prompts would not be as long as stated"
    )


def varied(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs between any two completions, so that none can be skipped."""
    return [zlib.crc32(repr(ids).encode()) / 2**32 for ids in completion_ids]


def memory_share() -> int:
    """In units of 20 GB, of which an H100 has four. Micro-batches grow with it."""
    return min(4, max(1, round(torch.cuda.mem_get_info()[1] / 21e9))) if torch.cuda.is_available() else 1


def train(work: Workload, name: str, kernels: str, steps: int, checkpoints: int = 0, **overrides: Any) -> Any:
    import tandem  # only after the check for its dependencies

    group_tokens = work.prompt_tokens + work.samples * work.new_tokens
    config = {
        "model": {"name": work.model, "kernels": kernels, "dtype": work.dtype},
        "rollout": {"prompts_per_step": work.prompts, "group_size": work.samples, "max_new_tokens": work.new_tokens},
        "trainer": {"micro_batch_tokens": group_tokens * memory_share()},
        "generator": {"placement": "shared"},
        "run": {"dir": str(work.folder / name), "steps": steps, "keep_checkpoints": checkpoints},
    }
    return tandem.train(tandem.load_config(config, overrides), rewards=varied, dataset=work.rows())


def gap_row(check: str, result: Any, exact: bool = True) -> Row:
    gap = max(line["logprob_gap/max"] for line in result.metrics)
    return checked(check, f"{gap:.3g}", "0" if exact else "under 0.5", gap == 0 if exact else gap < 0.5)


def timed_row(name: str, seconds: list[float], note: str = "") -> Row:
    peak = f", peak {torch.cuda.max_memory_allocated() / 1e9:.0f} GB" if torch.cuda.is_available() else ""
    return Row(f"Step, {name}", f"{fmean(seconds[1:]):.2f} s{note}{peak}", seconds=fmean(seconds[1:]))


def time_tandem(kernels: str, work: Workload) -> list[Row]:
    result = train(work, kernels, kernels, 1 + TIMED_STEPS)
    generating = f", {fmean(line['time/generate'] for line in result.metrics[1:]):.2f} s of it generating"
    return [
        gap_row(f"Gap, {kernels}", result, exact=kernels == "exact"),
        timed_row(kernels, [line["step_time"] for line in result.metrics], generating),
    ]


def time_trl(work: Workload) -> list[Row]:
    """The same recipe: bfloat16 over float32 weights, and no activation checkpointing."""
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    import datasets
    import transformers
    import trl

    marks = []

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

        on_train_begin = on_step_end

    micro_batch = min({1: 4, 2: 8, 3: 8, 4: 16}[memory_share()], work.prompts * work.samples)
    names = {field.name for field in dataclasses.fields(trl.GRPOConfig)}
    recomputing = "activation_checkpointing" if "activation_checkpointing" in names else "gradient_checkpointing"
    arguments = trl.GRPOConfig(
        str(work.folder / "trl"), max_steps=1 + TIMED_STEPS, num_generations=work.samples,
        per_device_train_batch_size=micro_batch, gradient_accumulation_steps=work.prompts * work.samples // micro_batch,
        max_completion_length=work.new_tokens, model_init_kwargs={"dtype": torch.float32}, **{recomputing: False},
        bf16=torch.cuda.is_available(), use_cpu=not torch.cuda.is_available(), save_strategy="no", report_to="none",
    )  # fmt: skip
    dataset = datasets.Dataset.from_list(work.rows())
    trl.GRPOTrainer(work.model, varied, arguments, train_dataset=dataset, callbacks=[Timing()]).train()
    return [timed_row("TRL", [stop - start for start, stop in itertools.pairwise(marks)])]


def check_resume(work: Workload) -> list[Row]:
    straight = train(work.brief(), "straight", "exact", 2)
    train(work.brief(), "resumed", "exact", 1, checkpoints=1)
    resumed = train(work.brief(), "resumed", "exact", 2, checkpoints=1)
    same = filecmp.cmp(*(run.model_dir / "model.safetensors" for run in (straight, resumed)), shallow=False)
    return [checked("Weights after 2 steps, and 1 + 1", "identical" if same else "different", "identical", same)]


def check_two_gpus(name: str, overrides: dict[str, Any], work: Workload) -> list[Row]:
    """A rehearsal takes two CPU processes."""
    if torch.cuda.device_count() == 1:
        return [Row(f"Gap, {name}", "needs two GPUs", verdict="skipped")]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2])
    return [gap_row(f"Gap, {name}", train(work.brief(), name, "exact", 2, **overrides))]


def check_kernels(work: Workload) -> list[Row]:
    from gpu_exactness import check

    return [checked(*cells) for cells in check(work.brief())]


def machine() -> str:
    packages = [name for name in ("torch", "triton", "transformers", "trl") if importlib.util.find_spec(name)]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU, so this is only a rehearsal"
    return f"{device}; Python {platform.python_version()}, {versions}"


STAGES = {
    "kernels": check_kernels,
    "exact": partial(time_tandem, "exact"),
    "stock": partial(time_tandem, "stock"),
    "TRL": time_trl,
    "resume": check_resume,
    "ranks": partial(check_two_gpus, "sharded", {"trainer.parallel.shard": 2}),
    "server": partial(
        check_two_gpus, "server", {"generator.placement": "separate", "generator.weight_sync": "broadcast"}
    ),
}
