"""How a step's time and memory grow at ten times the prompts, prompt length, new tokens and turns. Needs Linux.

The prompts are random tokens, and no sample ends early, so the work is exactly what is asked for.
"""

import argparse
import random
import time
from pathlib import Path

from floor import operations
from harness import MODEL, generate_all, in_fresh_process, machine, resident_bytes

GROUP_SIZE = 8
TOOL_TOKENS = 16  # between two turns
SIZES = {  # prompts, tokens in each, new tokens in each turn, and turns
    "2 prompts of 64 tokens, 64 new": (2, 64, 64, 1),
    "20 prompts": (20, 64, 64, 1),
    "640 prompt tokens": (2, 640, 64, 1),
    "640 new tokens": (2, 64, 640, 1),
    "10 turns": (2, 64, 64, 10),
}


def measure(model: str, size: tuple[int, int, int, int]) -> tuple[float, float, float, float]:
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

    def random_ids(count: int) -> list[int]:
        return rng.choices(range(policy.model.config.vocab_size), k=count)

    def add_turn(groups: list[Group], sampling: Sampling) -> None:
        requests = []
        for seed, group in enumerate(groups):
            for index, sample in enumerate(group.samples):
                sample.ids += random_ids(TOOL_TOKENS)
                sample.logprobs += [None] * TOOL_TOKENS
                context = group.prompt.ids + sample.ids
                requests.append(Request(context, 1, seed, sampling, first_sample=index, offset=len(sample.ids)))
        for sample, (turn,) in zip(samples_of(groups), generate_all(generator, requests, clear=False), strict=True):
            sample.ids += turn.ids
            sample.logprobs += turn.logprobs
            sample.loss_mask += [False] * TOOL_TOKENS + turn.loss_mask

    def step(count: int, length: int, new_tokens: int, turns: int) -> list[Group]:
        prompts = [Prompt(random_ids(length), "") for _ in range(count)]
        requests = [Request(prompt.ids, GROUP_SIZE, seed, Sampling(new_tokens)) for seed, prompt in enumerate(prompts)]
        groups = list(map(Group, prompts, generate_all(generator, requests, clear=False)))
        for _ in range(turns - 1):
            add_turn(groups, Sampling(new_tokens))
        generator.clear()
        for sample in samples_of(groups):
            sample.advantage = rng.gauss(0, 1)
        (metrics,) = trainer.gradients(groups, version=0)
        trainer.optimizer.step()
        assert metrics["logprob_gap/max"] == 0
        return groups

    step(1, 4, 4, 1)  # it makes the gradients and the optimizer's state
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
