"""How a step's time and memory grow at ten times the prompts, the prompt length and the new tokens. Needs Linux.

The prompts are random tokens, and no sample ends early, so the work is exactly what is asked for.
"""

import argparse
import random
import time
from pathlib import Path

from floor import operations
from harness import MODEL, generate_all, in_fresh_process, machine, resident_bytes

GROUP_SIZE = 8
SIZES = {  # prompts, tokens in each, and new tokens
    "2 prompts of 64 tokens, 64 new": (2, 64, 64),
    "20 prompts": (20, 64, 64),
    "640 prompt tokens": (2, 640, 64),
    "640 new tokens": (2, 64, 640),
}


def measure(model: str, size: tuple[int, int, int]) -> tuple[float, float, float, float]:
    """Operations, seconds, peak bytes, and the bytes of those that were not there before the step."""
    import tandem
    from tandem.engine.completion import Stops
    from tandem.engine.engine import engine_for
    from tandem.model.build import start_policy
    from tandem.trainer.update import Trainer
    from tandem.types import Group, Prompt, Request, Sampling, samples_of

    config = tandem.load_config({"model": {"name": model, "dtype": "float32", "kernels": "exact"}})
    policy, rng = start_policy(config), random.Random(0)
    generator, trainer = (
        engine_for(policy, Stops(frozenset(), None), config.generator),
        Trainer(policy, config, 2),
    )

    def step(count: int, length: int, new_tokens: int) -> list[Group]:
        prompts = [Prompt(rng.choices(range(policy.model.config.vocab_size), k=length), "") for _ in range(count)]
        requests = [Request(prompt.ids, GROUP_SIZE, seed, Sampling(new_tokens)) for seed, prompt in enumerate(prompts)]
        groups = list(map(Group, prompts, generate_all(generator, requests)))
        for sample in samples_of(groups):
            sample.advantage = rng.gauss(0, 1)
        (metrics,) = trainer.gradients(groups, version=0)
        trainer.optimizer.step()
        assert metrics["logprob_gap/max"] == 0
        return groups

    step(1, 4, 4)  # it makes the gradients and the optimizer's state
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again
    before, started = resident_bytes("VmRSS"), time.perf_counter()
    groups = step(*size)
    seconds, peak = time.perf_counter() - started, resident_bytes("VmHWM")
    return operations(policy.model, groups), seconds, peak, peak - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    model = parser.parse_args().model
    print(f"{machine()}\n\n| Step | Arithmetic | Seconds | Peak GB | The step's own GB |\n|---|--:|--:|--:|--:|")
    first = None
    for name, size in SIZES.items():
        work, seconds, peak, own = measured = in_fresh_process(measure, model, size)
        first = first or measured
        cells = [
            f"{work / first[0]:.1f}x",
            f"{seconds:.1f} ({seconds / first[1]:.1f}x)",
            f"{peak / 1e9:.2f}",
            f"{own / 1e9:.2f} ({own / first[3]:.1f}x)",
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
