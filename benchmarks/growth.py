"""How a step's time and memory grow at ten times the prompts, prompt length, new tokens and turns. Needs Linux.

The prompts are random tokens, and no sample ends early, so the work is exactly what is asked for.
"""

import argparse
import random
import time
from pathlib import Path

from floor import operations
from harness import MODEL, generate_all, in_fresh_process, machine, resident_bytes

from tandem.turns import rows_of
from tandem.types import Episode, Group, Prompt, Request, Sampling, samples_of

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
    from tandem.algorithm.updates import updates_of
    from tandem.engine.completion import Stops
    from tandem.engine.engine import engine_for
    from tandem.trainer.worker import Worker

    config = tandem.load_config({"model": {"name": model, "dtype": "float32", "kernels": "exact"}})
    worker, rng = Worker(config, images=False), random.Random(0)
    worker.begin_training(2)
    policy = worker.policy
    generator = engine_for(policy, Stops(frozenset(), None), config.generator)

    def random_ids(count: int) -> list[int]:
        return rng.choices(range(policy.model.config.vocab_size), k=count)

    def add_turn(groups: list[Group], sampling: Sampling) -> None:
        requests = []
        for seed, group in enumerate(groups):
            for index, sample in enumerate(group.samples):
                context = sample.turns[-1].whole.followed_by(random_ids(TOOL_TOKENS))
                requests.append(Request(context, 1, seed, sampling, index, len(context) - len(group.prompt.ids)))
        for sample, (turn,) in zip(samples_of(groups), generate_all(generator, requests, clear=False), strict=True):
            turn.parent = sample.turns[-1]
            sample.turns.append(turn)

    def step(count: int, length: int, new_tokens: int, turns: int) -> list[Group]:
        prompts = [Prompt(random_ids(length), "") for _ in range(count)]
        requests = [Request(each.tokens, GROUP_SIZE, seed, Sampling(new_tokens)) for seed, each in enumerate(prompts)]
        replies = zip(prompts, generate_all(generator, requests, clear=False), strict=True)
        groups = [Group(prompt, [Episode(prompt, [turn]) for turn in firsts]) for prompt, firsts in replies]
        for _ in range(turns - 1):
            add_turn(groups, Sampling(new_tokens))
        generator.clear()
        for sample in samples_of(groups):
            (row,) = sample.rows = rows_of(sample.prompt.tokens, sample.turns)
            row.advantages = [rng.gauss(0, 1)] * row.length
        (update,) = updates_of(groups, config.algorithm, new_tokens, version=0)
        metrics = worker.backward(update)
        worker.optimizer_step()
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
