"""An ESTIMATE of a step's time on H100s, beside one for a tuned engine with a tuned trainer. Nothing is timed.

What runs is decided by Tandem's own scheduler and micro-batches, and launches and bytes are counted on the pretended
GPU. The rates that turn those into seconds are assumptions, below. Never report these figures as measurements.
"""

import argparse
import math
import random
import sys
import tempfile
from collections import Counter, deque
from dataclasses import dataclass, replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import tandem
from tandem.engine.burst import BURST_STEPS, OVERRUN
from tandem.engine.completion import Completion, Stops
from tandem.engine.decoder import FEWEST_SLOTS, SHARE_OF_FREE_MEMORY
from tandem.engine.fixed_inputs import reach_above
from tandem.engine.scheduler import Scheduler
from tandem.kernels import PAGE_SIZE
from tandem.kernels.gpu import matmul
from tandem.kernels.gpu.attention import KEY_SEGMENT, SPLIT_PROGRAMS
from tandem.launch.hardware import Hardware
from tandem.model.packing import micro_batches
from tandem.model.policy import logit_rows
from tandem.plan.memory import Estimate
from tandem.plan.shape import ModelShape, read_shape
from tandem.types import Group, Prompt, Request, Sample, Sampling
from tests.pretended import run
from tests.pretended.device import CONTEXT, GIB, Counts, Gpu

USABLE_BYTES = 80 * GIB - 1.5e9
MEMORY_RATE = 2.7e12  # bytes a second
L2_RATE = 5e12
LINK_RATE = 330e9  # between GPUs
PRODUCT_RATE = 550e12  # operations a second
ATTENTION_RATE = 170e12
PRODUCT_PROGRAMS = 396  # that run at a time
ATTENTION_PROGRAMS = 264
BLOCK = 64  # keys in a block, and the side of the tile whose step `Latencies.terms` is for

GROUP = 8
PROMPT = 300
LIMIT = 4096
COUNTED_SLOTS = 256
END = 0


@dataclass(frozen=True)
class Latencies:
    """In seconds."""

    small_kernel: float = 1.8e-6  # in a graph
    terms: float = 0.23e-6  # 64 terms of a product's sum
    block: float = 1.5e-6  # of keys
    triton_launch: float = 25e-6  # on the host
    torch_launch: float = 9e-6
    token: float = 4.6e-6  # the host's work for each sampled one

    def on_the_host(self, counts: Counts) -> float:
        triton = sum(launches for kernel, launches in counts.launches.items() if kernel.startswith("triton:"))
        return triton * self.triton_launch + (counts.launches.total() - triton) * self.torch_launch


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    shards: int  # and as many servers, if more than one
    checkpointing: bool


CASES = [Case("Qwen3-1.7B, one GPU", "qwen3-1.7b", 1, False), Case("Llama-8B, 4 + 4 GPUs", "llama-3.1-8b", 4, True)]


@dataclass(frozen=True)
class Counted:
    """What the pretended GPU and the plan say of a case."""

    shape: ModelShape
    decode_step: Counts  # of COUNTED_SLOTS samples
    micro_batch: Counts
    fixed_bytes: float  # of a micro-batch
    token_bytes: float
    update_bytes: float  # outside its micro-batches
    micro_batch_tokens: int
    held_bytes: float  # on a GPU that generates, beside the cache

    @property
    def body(self) -> int:
        return sum(inputs * outputs for _, inputs, outputs in self.shape.linears)

    @property
    def row_bytes(self) -> int:
        return 4 * self.shape.layers * self.shape.key


def count(case: Case) -> Counted:
    layout = {"trainer.parallel.shard": case.shards, "trainer.activation_checkpointing": case.checkpointing}
    layout["cluster.gpus_per_node"] = 2 * case.shards if case.shards > 1 else 1
    two_sizes = {"rollout": {"prompts_per_step": case.shards, "group_size": 3, "max_new_tokens": 2049}}
    two_sizes["trainer.micro_batch_tokens"] = PROMPT + 2 * 2048
    wide = {"rollout": {"prompts_per_step": COUNTED_SLOTS // GROUP, "group_size": GROUP, "max_new_tokens": 16}}
    with tempfile.TemporaryDirectory() as name:
        trained = run.in_a_fork(run.train, run.write_config(Path(name), case.model, layout | two_sizes), Gpu())
        file = run.write_config(Path(name), case.model, layout | wide)
        served = run.in_a_fork(run.serve, file, Gpu())
        config = tandem.load_config(file)
        shape = read_shape(config)
    generating = trained if case.shards == 1 else served
    cache = generating.cache_tokens * 4 * shape.layers * shape.key
    steps, micro = (
        sum(each.traffic.total() for each in trained.sections[name]) for name in ("gradient", "micro-batch")
    )
    return Counted(
        shape,
        max(served.sections["graph"], key=lambda counts: counts.traffic.total()),
        max(trained.sections["micro-batch"], key=lambda counts: counts.tokens),
        *trained.micro_batch_traffic(),
        (steps - micro) / run.STEPS,
        Estimate(config, shape, Hardware(("0",), 1, 80 * GIB)).micro_batch_tokens,
        generating.sections["graph"][-1].before - CONTEXT - cache,
    )


def sample_lengths(prompts: int = 64, median: int = 1000) -> list[list[int]]:
    """Log-normal, with one factor for the prompt and one for each sample."""
    rng = random.Random(0)
    groups = []
    for _ in range(prompts):
        difficulty = rng.gauss(0, 0.6)
        groups.append(
            [max(8, min(LIMIT, int(median * math.exp(difficulty + rng.gauss(0, 0.5))))) for _ in range(GROUP)]
        )
    return groups


def tandem_decode_step(counted: Counted, time: Latencies, running: list[Completion], slots: int, reach: int) -> Counter:
    shape = counted.shape
    step = counted.decode_step
    tile = matmul.SMALL if slots <= matmul.FEW_ROWS else matmul.LARGE
    products = 0.0
    for _, (programs,), ((_, terms), *_) in step.products:
        columns = programs * matmul.SMALL["COLUMNS"] // math.ceil(COUNTED_SLOTS / matmul.SMALL["ROWS"])
        waves = math.ceil(math.ceil(slots / BLOCK) * math.ceil(columns / BLOCK) / PRODUCT_PROGRAMS)
        tiles = math.ceil(slots / tile["ROWS"]) * math.ceil(columns / tile["COLUMNS"])
        through_l2 = 2 * tiles * terms * (tile["COLUMNS"] + min(tile["ROWS"], slots))
        products += 3e-6 + max(
            2 * columns * terms / MEMORY_RATE, waves * terms / BLOCK * time.terms, through_l2 / L2_RATE
        )

    heads = shape.key // 128
    lengths = [len(completion.tokens) + BURST_STEPS // 2 for completion in running]
    keys = sum(lengths) - PROMPT * (len(running) - len({id(completion.request) for completion in running}))
    splits = max(1, min(math.ceil(reach / KEY_SEGMENT), SPLIT_PROGRAMS // (slots * heads)))
    longest_walk = min(max(lengths), math.ceil(math.ceil(max(lengths) / KEY_SEGMENT) / splits) * KEY_SEGMENT)
    blocks = max(
        math.ceil(longest_walk / BLOCK), sum(math.ceil(n / BLOCK) for n in lengths) * heads / ATTENTION_PROGRAMS
    )
    attention = max(keys * counted.row_bytes / MEMORY_RATE, shape.layers * blocks * time.block) + shape.layers * 4e-6

    small = step.launches.total() - len(step.products) - (shape.layers if splits == 1 else 0)  # a split adds a merge
    rest = small * time.small_kernel + step.traffic.total() * slots / COUNTED_SLOTS / L2_RATE + 1.5e-4
    return Counter(products=products, attention=attention, rest=rest)


def tandem_generation(counted: Counted, time: Latencies, lengths: list[list[int]], rows: int) -> Counter:
    scheduler = Scheduler(tandem.load_config({"model": {"name": "any"}}).generator.max_batch_size, BURST_STEPS)
    scheduler.pool.size = rows // PAGE_SIZE
    goals = {}
    for number, group in enumerate(lengths, 1):
        request = Request([number] * PROMPT, GROUP, 0, Sampling(LIMIT))
        siblings = {Completion(request, index): length for index, length in enumerate(group)}
        scheduler.add(siblings)
        goals |= siblings
    stops = Stops(frozenset({END}), None)
    eager = time.on_the_host(counted.decode_step)
    seconds: Counter = Counter()
    graphs = set()
    while (scheduled := scheduler.schedule())[0]:
        packed, decoding = scheduled
        steps = 1
        if len(packed) > len(packed.outputs) or packed.copies:
            seconds["prefill"] += max(eager, 2 * counted.body * len(packed) / PRODUCT_RATE)
        else:
            steps = min(BURST_STEPS, 1 + max(len(completion.ids) for completion in decoding) // OVERRUN)
            slots = max(FEWEST_SLOTS, 1 << (len(decoding) - 1).bit_length())
            reach = reach_above(max(packed.positions) + BURST_STEPS, None)
            graphs.add((slots, reach))
            for part, one_step in tandem_decode_step(counted, time, decoding, slots, reach).items():
                seconds[part] += steps * one_step
            seconds["host"] += steps * len(decoding) * time.token + 4e-4
        for completion in decoding:
            for _ in range(min(steps, goals[completion] - len(completion.ids))):
                is_last = len(completion.ids) + 1 == goals[completion]
                completion.append(END if is_last else completion.index + 1, 0.0, 0.0, stops)
        scheduler.record(decoding)
    seconds["capture"] = len(graphs) * (2 * eager + 0.04)
    return seconds


def tandem_update(counted: Counted, time: Latencies, lengths: list[list[int]], case: Case) -> float:
    shape = counted.shape
    groups = [Group(Prompt([1] * PROMPT, ""), [Sample([1] * n, [], "stop") for n in group]) for group in lengths]
    link = counted.micro_batch.exchanged * (case.shards - 1) / case.shards / LINK_RATE
    recomputed = 2 * case.checkpointing
    seconds = counted.update_bytes / MEMORY_RATE
    for batch in micro_batches(groups, counted.micro_batch_tokens):
        sampled = [len(sample.ids) for group in batch for sample in group.samples]
        tokens = len(batch) * PROMPT + sum(sampled)
        pairs = len(batch) * PROMPT**2 / 2 + sum(n * (PROMPT + n / 2) for n in sampled)
        twice = max(0, sum(sampled) - logit_rows(shape.vocabulary, on_gpu=True, exact=True))
        device = ((6 + recomputed) * counted.body * tokens + shape.head * (6 * sum(sampled) + 2 * twice)) / PRODUCT_RATE
        device += (9 + recomputed) * 2 * shape.query * shape.layers * pairs / ATTENTION_RATE
        device += (counted.fixed_bytes + counted.token_bytes * tokens) / MEMORY_RATE
        seconds += max(device + 0.2 * link, link, time.on_the_host(counted.micro_batch)) + 3e-3 + 2e-6 * tokens
    return seconds


def reference_decode_step(counted: Counted, time: Latencies, samples: int, keys: int) -> float:
    """Four joined products and six small kernels in a layer, each at the device's limit."""
    shape = counted.shape
    widths = [shape.query + 2 * shape.key, shape.query, 2 * shape.intermediate, shape.intermediate]

    def product(weights: int) -> float:
        return max(2 * weights / MEMORY_RATE, 2 * samples * weights / 600e12) + 3e-6

    layer = sum(product(shape.hidden * width) for width in widths) + 6e-6 + 6 * time.small_kernel
    read = keys * counted.row_bytes + 20 * samples * shape.vocabulary
    return shape.layers * layer + product(shape.head) + read / MEMORY_RATE + 1e-4


def reference_generation(counted: Counted, time: Latencies, lengths: list[list[int]], rows: int) -> float:
    """A paged engine without overheads, which shares prompts and preempts the youngest sample."""
    waiting = deque({"group": index, "done": 0, "goal": n} for index, group in enumerate(lengths) for n in group)
    running: list[dict[str, int]] = []
    seconds = 0.0

    def used() -> int:
        return PROMPT * len({each["group"] for each in running}) + sum(each["done"] + 16 for each in running)

    while waiting or running:
        while used() > rows:
            waiting.appendleft(running.pop())
        while waiting and used() + PROMPT + waiting[0]["done"] + 16 <= 0.98 * rows:
            sample = waiting.popleft()
            is_first = all(each["group"] != sample["group"] for each in running)
            seconds += 2 * counted.body * (sample["done"] + PROMPT * is_first) / PRODUCT_RATE
            running.append(sample)
        seconds += 8 * reference_decode_step(counted, time, len(running), used())
        for each in running:
            each["done"] += 8
        running[:] = [each for each in running if each["done"] < each["goal"]]
    return seconds


def reference_update(counted: Counted, lengths: list[list[int]]) -> float:
    """No padding and no shared prompts, at 40% of the peak rate, and one more forward pass at 50%."""
    shape = counted.shape
    sizes = [PROMPT + n for group in lengths for n in group]
    forward = sum(2 * (counted.body + shape.head) * n + 2 * shape.query * shape.layers * n**2 for n in sizes)
    return 3 * forward / 395e12 + forward / 495e12


def report(case: Case, counted: Counted, time: Latencies) -> None:
    lengths = sample_lengths()[:: case.shards]
    parameters = counted.shape.parameters
    rows = int(SHARE_OF_FREE_MEMORY * (USABLE_BYTES - counted.held_bytes) / counted.row_bytes)
    # Beside a trainer that keeps its gradients, or on a server of its own.
    room = 0.8 * (USABLE_BYTES - 18 * parameters) if case.shards == 1 else 0.9 * USABLE_BYTES - 2 * parameters - 2e9
    their_rows = int(room / counted.row_bytes)
    parts = tandem_generation(counted, time, lengths, rows)
    ours = parts.total(), tandem_update(counted, time, lengths, case)
    theirs = reference_generation(counted, time, lengths, their_rows), reference_update(counted, lengths)
    as_roomy = reference_generation(counted, time, lengths, max(rows, their_rows)) + theirs[1]
    cells = [f"{own:.0f} / {other:.0f} s" for own, other in zip(ours, theirs, strict=True)]
    cells += [f"{sum(ours) / sum(theirs):.2f}x", f"{sum(ours) / as_roomy:.2f}x"]
    cells.append(", ".join(f"{part} {seconds:.1f}" for part, seconds in parts.most_common()))
    print(f"| {case.title} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latencies", type=float, nargs="+", default=[1.0], help="factors on the assumed latencies")
    parser.add_argument("--only", choices=[case.model for case in CASES], help="one of the models")
    arguments = parser.parse_args()
    print(f"Estimated, not measured: 64 prompts x {GROUP} samples of log-normal length, under a limit of {LIMIT:,}.\n")
    print("| Tandem / reference | Generate | Update | Step | If the reference had as much cache | Generating, in s |")
    print("|---|---|---|--:|--:|---|")
    for case in (case for case in CASES if arguments.only in (None, case.model)):
        counted = count(case)
        for factor in arguments.latencies:
            time = Latencies(*(factor * seconds for seconds in vars(Latencies()).values()))
            report(case if factor == 1 else replace(case, title=f"{case.title}, latencies x {factor}"), counted, time)


if __name__ == "__main__":
    main()
