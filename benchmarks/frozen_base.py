"""Memory and generation speed of a LoRA run on a CPU, with the frozen base in float32, in 16 bits and in NF4.

Own memory is `RssAnon`, as a batch has been generated. After the first update it also has AdamW's moments, and the
activations that the kernels' pool keeps. The peak is `VmHWM` of the whole run, with the libraries' files and the saving
of `model/`.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from harness import in_fresh_process, machine, resident_bytes

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
GIB = 2**30
QUESTIONS = ("What is 17 times 23?", "Name a river in Africa.", "Why is the sky blue?", "How do bees make honey?")


def float32_copy(name: str, folder: str) -> None:
    from tandem.config.model import ModelConfig
    from tandem.model import loading
    from tandem.trainer.export import save_model

    config = ModelConfig(name=name)
    save_model(loading.load_model(config), loading.load_tokenizer(config), Path(folder))


def measure(model: dict[str, str], arguments: argparse.Namespace) -> dict[str, float]:
    import tandem

    held: list[int] = []
    rates: list[float] = []
    gaps: list[float] = []

    class Meter(tandem.Callback):
        def on_start(self, state: Any) -> None:
            self.began = time.process_time()

        def on_step(self, state: Any, metrics: dict[str, Any], groups: Any) -> None:
            gaps.append(metrics["logprob_gap/max"])
            tokens = sum(len(sample.ids) for group in groups for sample in group.samples)
            rates.append(tokens / (self.sampled - self.began if arguments.cpu_time else metrics["time/generate"]))
            self.began = time.process_time()

    def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
        meter.sampled = time.process_time()
        held.append(resident_bytes("RssAnon"))
        return [float(len(set(ids))) for ids in completion_ids]

    meter = Meter()
    with tempfile.TemporaryDirectory() as folder:
        rollout = {"prompts_per_step": 1, "group_size": arguments.samples, "max_new_tokens": arguments.new_tokens}
        run = {"dir": folder, "steps": arguments.steps}
        trainer = {"micro_batch_tokens": arguments.micro_batch_tokens}
        config = tandem.load_config({"model": model, "lora": {}, "rollout": rollout, "trainer": trainer, "run": run})
        rows = [{"prompt": question} for question in QUESTIONS]
        tandem.train(config, rewards=variety, dataset=rows, callbacks=[meter])
    return {
        "first": held[0] / GIB,
        "later": max(held[1:]) / GIB,
        "peak": resident_bytes("VmHWM") / GIB,
        "rate": statistics.median(rates[1:]),
        "gap": max(gaps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="one whose checkpoint is in 16 bits")
    parser.add_argument("--steps", type=int, default=4, help="the first does not count for the speed")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--micro-batch-tokens", type=int, default=1536)
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a busy machine")
    parser.add_argument("--only", nargs="+", choices=("float32", "16-bit", "NF4"))
    arguments = parser.parse_args()
    print(machine(), end="\n\n")
    print("| Base | Own memory, step 1 | Later steps | Peak | Tokens/s | Gap |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as copy:
        bases = {"float32": {"name": copy}, "16-bit": {"name": arguments.model}}
        bases["NF4"] = {"name": arguments.model, "quantize": "nf4"}
        for label in arguments.only or bases:
            if label == "float32":
                in_fresh_process(float32_copy, arguments.model, copy)
            found = in_fresh_process(measure, bases[label], arguments)
            memory = " | ".join(f"{found[key]:.2f} GiB" for key in ("first", "later", "peak"))
            print(f"| {label} | {memory} | {found['rate']:.1f} | {found['gap']} |", flush=True)


if __name__ == "__main__":
    main()
