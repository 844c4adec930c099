"""Runs one piece of work on Tandem or on TRL, each in a process of its own, and measures both in the same way."""

import argparse
import json
import os
import platform
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from floor import operations

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOWERS = ("vision_model", "connector")  # SmolVLM's

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Work:
    model: str
    rows: Rows
    reward: Callable[..., list[float]]
    steps: int
    prompts: int
    group_size: int
    new_tokens: int
    lr: float
    seed: int = 0
    lora_rank: int | None = None  # of adapters on every linear layer
    snapshots: Path | None = None  # the model is saved here every `snapshot_every` steps, off the clock
    snapshot_every: int = 0
    dtype: str = "float32"  # the compute type; both trainers keep float32 weights


@dataclass
class Step:
    seconds: float = 0.0
    generation_seconds: float = 0.0
    tokens_processed: int = 0  # into the model, in generation and training, with TRL's padding
    tokens_generated: float = 0.0
    operations: int = 0  # the necessary ones; counted for Tandem only


@dataclass
class Measurement:
    steps: list[Step] = field(default_factory=list)
    peak_gb: float = 0.0


class Meter:
    def __init__(self, work: Work, model: Any, tokenizer: Any) -> None:
        self.work, self.model, self.tokenizer = work, model, tokenizer
        self.result, self.current = Measurement(), Step()

    def count_tokens(self, _: Any, inputs: Any) -> None:
        self.current.tokens_processed += inputs[0].numel()

    def begin_step(self) -> None:
        self.current, self.started = Step(), time.perf_counter()

    def end_step(self) -> None:
        self.current.seconds = time.perf_counter() - self.started
        self.result.steps.append(self.current)
        self.result.peak_gb = (
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        )
        done, self.current = len(self.result.steps), Step()
        if self.work.snapshots and done % self.work.snapshot_every == 0:
            for part in (self.model, self.tokenizer):
                part.save_pretrained(self.work.snapshots / str(done))


def generate_all(engine: Any, requests: list[Any], *, clear: bool = True) -> list[list[Any]]:
    """The samples of each request, from a built-in engine. It is then cleared, as before an update."""
    tickets = [engine.add(request) for request in requests]
    finished = {}
    while engine.busy:
        finished.update(engine.step())
    if clear:
        engine.clear()
    return [finished[ticket] for ticket in tickets]


def load_engine(name: str, dtype: str = "float32") -> Any:
    """A built-in engine on the exact kernels."""
    from tandem.config.generator import GeneratorConfig
    from tandem.config.model import ModelConfig
    from tandem.engine.completion import Stops
    from tandem.engine.engine import engine_for
    from tandem.model import loading
    from tandem.model.policy import Policy
    from tandem.model.selfcheck import choose_backend

    config = ModelConfig(name=name, dtype=dtype, kernels="exact")
    model, tokenizer = loading.prepare(loading.load_model(config)), loading.load_tokenizer(config)
    stops = Stops(loading.stop_token_ids(model, tokenizer), tokenizer)
    return engine_for(Policy(model, choose_backend(model, config)), stops, GeneratorConfig())


def run_tandem(work: Work, kernels: str = "exact") -> Measurement:
    import tandem
    from tandem.model import loading
    from tandem.model.sharding.lazy import load_lazily
    from tandem.run.folder import RunFolder
    from tandem.run.inputs import Supplied, prepare
    from tandem.run.start import start_or_resume

    class Timing(tandem.Callback):
        def on_start(self, state: Any) -> None:
            meter.begin_step()

        def on_step(self, state: Any, metrics: dict[str, Any], groups: Any) -> None:
            assert metrics["logprob_gap/max"] == 0 or kernels == "stock"
            meter.current.tokens_processed = metrics["tokens_processed"]
            meter.current.generation_seconds = metrics["time/generate"]
            meter.current.tokens_generated = metrics["completions/mean_length"] * work.prompts * work.group_size
            meter.end_step()
            meter.result.steps[-1].operations = operations(model, groups)
            meter.begin_step()

    with tempfile.TemporaryDirectory() as folder:
        config = tandem.load_config(
            {
                "model": {"name": work.model, "dtype": work.dtype, "kernels": kernels},
                "lora": {"rank": work.lora_rank} if work.lora_rank else None,
                "data": {"shuffle": False},
                "rollout": {
                    "prompts_per_step": work.prompts,
                    "group_size": work.group_size,
                    "max_new_tokens": work.new_tokens,
                },
                "optimizer": {"lr": work.lr},
                "run": {"dir": folder, "steps": work.steps, "seed": work.seed, "keep_checkpoints": 0},
            }
        )
        model = load_lazily(config.model) if config.lora else loading.load_model(config.model)  # as a run loads it
        tokenizer = loading.load_tokenizer(config.model)
        meter = Meter(work, model, tokenizer)
        supplied = Supplied([tandem.Reward(work.reward)], work.rows, model=model, tokenizer=tokenizer)
        with prepare(config, supplied, needs="train") as (inputs, hardware):
            start_or_resume(inputs, hardware, RunFolder(config), [Timing()])
    return meter.result


def run_trl(work: Work, micro_batch: int, **options: Any) -> Measurement:
    """Without activation checkpointing, which is TRL's default but slower."""
    os.environ.pop("GOMP_SPINCOUNT", None)  # Tandem's setting, if the parent process has imported it
    import datasets
    import peft
    import torch
    import transformers
    import trl

    class Timing(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            meter.begin_step()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            meter.end_step()

    class Trainer(trl.GRPOTrainer):
        def _generate(self, *arguments: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            outputs = super()._generate(*arguments, **keywords)
            meter.current.generation_seconds += time.perf_counter() - started
            meter.current.tokens_generated += sum(map(len, outputs[1]))
            return outputs

    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.GRPOConfig(
            output_dir=folder,
            max_steps=work.steps,
            num_generations=work.group_size,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=work.prompts * work.group_size // micro_batch,
            max_completion_length=work.new_tokens,
            learning_rate=work.lr,
            lr_scheduler_type="constant",
            shuffle_dataset=False,
            seed=work.seed,
            model_init_kwargs={"dtype": torch.float32},
            use_cpu=not torch.cuda.is_available(),
            bf16=work.dtype == "bfloat16",
            activation_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        dataset = datasets.Dataset.from_list(work.rows)
        rank = work.lora_rank
        lora = rank and peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        trainer = Trainer(work.model, work.reward, arguments, dataset, callbacks=[Timing()], peft_config=lora)
        for tower in filter(None, (getattr(trainer.model.base_model, name, None) for name in TOWERS)):
            tower.requires_grad_(False)  # as Tandem does by default, and faster
        meter = Meter(work, trainer.model, trainer.processing_class)
        trainer.model.get_input_embeddings().register_forward_pre_hook(meter.count_tokens)
        trainer.train()
    return meter.result


def in_fresh_process(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """So that peak memory is the work's own. What it prints goes to standard error."""
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(function, *arguments, **keywords).result()


def resident_bytes(field: str) -> int:
    """`VmRSS` is now, and `VmHWM` the peak. Needs Linux."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def read_rows(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def add_dtypes(parser: argparse.ArgumentParser) -> None:
    """Add the compute types to try. By default bfloat16 is among them only if the processor has instructions for it."""
    from llvmlite import binding

    has_it = any(name.endswith("bf16") and is_on for name, is_on in binding.get_host_cpu_features().items())
    both = ["float32", "bfloat16"]
    parser.add_argument("--dtypes", nargs="+", choices=both, default=both[: 1 + has_it], help="the fastest counts")


def machine() -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl", "numba"))
    return f"{os.cpu_count()} {platform.machine()} cores, load {os.getloadavg()[0]:.1f}; {versions}"
