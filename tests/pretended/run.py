"""`tandem train` on the pretended GPU, from the command to the end of its steps."""

import contextlib
import faulthandler
import functools
import io
import json
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import tandem
from tandem.cli import main
from tandem.config.files import dump_config
from tandem.kernels import flash, stock
from tandem.kernels import gpu as exact
from tandem.model.loading import load_tokenizer
from tandem.model.packing import pack
from tandem.rollout.sampler import Sampler
from tandem.run.session import Session
from tandem.servers.serve.model import ServedModel
from tandem.trainer.update import Trainer
from tandem.trainer.worker import Worker
from tandem.types import Request, Sampling, Tokens
from tests import preloaded
from tests.pretended.cuda import pretend
from tests.pretended.device import Counts, Gpu, compiled_backend
from tests.pretended.machine import join_absent_ranks, pretend_machine, wrap
from tests.pretended.project import write_inputs
from tests.support import generate, read_lines

STEPS = 2  # the second is the first to begin with the optimizer's state


@dataclass
class Report:
    """What a run did on one GPU."""

    # Each time that these ran: "run", "start-up", "generation", "graph" (one decode step), "gradient",
    # "micro-batch" and "optimizer".
    sections: dict[str, list[Counts]]
    cache_tokens: int  # what the largest KV cache had room for
    metrics: list[dict]
    config: tandem.Config  # as the run resolved it

    def peak(self, section="run"):
        """The most bytes in use on the GPU."""
        return max(counts.peak for counts in self.sections[section])

    def micro_batch_traffic(self):
        """The bytes that any micro-batch moves, and those for each token. It takes a run with two sizes of them."""
        by_size = {counts.tokens: counts.traffic.total() for counts in self.sections["micro-batch"]}
        (few, least), *_, (many, most) = sorted(by_size.items())
        each = (most - least) / (many - few)
        return least - few * each, each


def write_config(folder, model, overrides=(), recipe=None, prompt_tokens=300, **architecture):
    """Write a config file that trains a model of tests/launch/shapes.py, and all that it names. Returns its path."""
    own = write_inputs(folder, model, prompt_tokens, **architecture)
    own["run"] = {"dir": str(folder / "run"), "steps": STEPS, "keep_checkpoints": 0, "save_rollouts": False}
    (folder / "config.toml").write_text(dump_config(tandem.load_config(recipe or {}, own | dict(overrides))))
    return folder / "config.toml"


def train(file, gpu):
    """Run `tandem train` on a config file, as rank 0. This process is of no other use afterwards."""
    config = tandem.load_config(file)
    device, caches = _watched_device(gpu)
    flags = _on_one_machine(device, config)
    Session._save_model = lambda *_: None  # it would write every weight
    with device.counting("run"):
        status = main(["train", str(file), *flags])
    if status:
        raise RuntimeError(f"`tandem train` ended with status {status}")
    folder = Path(config.run.dir)
    metrics = read_lines(folder / "metrics.jsonl")
    return Report(dict(device.sections), max(caches), metrics, tandem.load_config(folder / "config.toml"))


def serve(file, gpu, servers=1):
    """Start one of so many built-in servers' models, and generate its share of a step. Otherwise as `train`."""
    config = tandem.load_config(file)
    device, caches = _watched_device(gpu)
    if config.generator.parallel.tensor > 1:
        join_absent_ranks(config.generator.parallel.tensor)
    rollout = config.rollout
    tokenizer = load_tokenizer(config.model)
    rows = read_lines(Path(config.data.train))[: -(-rollout.prompts_per_step // servers)]
    prompts = [tokenizer.encode(row["prompt"]) for row in rows]
    with device.counting("run"):
        model = ServedModel(config, tokenizer)
        with device.counting("generation"):
            generate(
                model.engine,
                [Request(Tokens(ids), rollout.group_size, 0, Sampling(rollout.max_new_tokens)) for ids in prompts],
            )
    return Report(dict(device.sections), max(caches), [], config)


def in_a_fork(function, *arguments):
    """Call `train`, `serve` or any function that calls `pretend`, in a process of its own. Returns its result."""
    compiled_backend()
    ours, theirs = preloaded.context().Pipe()
    process = preloaded.context().Process(target=_answer, args=(theirs, function, arguments))
    process.start()
    theirs.close()
    try:
        result, failure = ours.recv()
    finally:
        process.kill()
        process.join()
    if failure:
        raise RuntimeError(failure)
    return result


def count(model, overrides=(), gpu=Gpu(), **options):  # noqa: B008  it is frozen
    """Train a model of tests/launch/shapes.py in a fork, and return the `Report`. `options` go to `write_config`."""
    with tempfile.TemporaryDirectory() as folder:
        return in_a_fork(train, write_config(Path(folder), model, overrides, **options), gpu)


def plan_and_count(file):
    """For a config that names its GPUs: `tandem plan`'s answer, and a `Report` for the trainer and built-in servers."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["plan", str(file), "--json"]) == 0
    plan = json.loads(printed.getvalue())
    gpu = Gpu(plan["hardware"]["memory_gb"])
    reports = [in_a_fork(train, file, gpu)]
    if plan["generation"]["servers"] and plan["generation"]["engine"] == "builtin":
        reports.append(in_a_fork(serve, file, gpu, plan["generation"]["servers"]))
    return plan, reports


def _answer(connection, function, arguments):
    with tempfile.TemporaryFile("w+") as log:
        try:
            with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
                connection.send((function(*arguments), None))
        except BaseException:
            log.seek(0)
            connection.send((None, log.read() + traceback.format_exc()))


def _on_one_machine(device, config):
    """Put the GPUs of all the config's nodes into one machine. Returns the flags that make the run use them so."""
    each = config.cluster.gpus_per_node or config.trainer.parallel.processes
    nodes = config.slurm.trainer_nodes + config.slurm.generator_nodes if config.slurm else 1
    pretend_machine(device, each * nodes)
    return ["--slurm=none"] if config.slurm else []


def _watched_device(gpu):
    """A pretended GPU that counts each part of a run by itself, and a list that collects the KV caches' sizes."""
    faulthandler.enable(2)  # code that reads a pretended tensor's memory ends the process
    device = pretend(gpu)
    caches = [0]
    micro_batches = {}

    def counted(section, method, *arguments, **options):
        with device.counting(section):
            return method(*arguments, **options)

    def start_up(method, *arguments):
        counted("start-up", method, *arguments)
        device.sections.pop("graph", None)  # those of its check
        caches[:] = [0]

    def micro_batch(method, trainer, groups, *arguments):
        """One like an earlier one, with the same memory in use, would count the same. So it is not run again."""
        key = device.allocated, *((len(group[0].prompt), *(each.length for each in group)) for group in groups)
        with device.counting("micro-batch") as counts:
            if key in micro_batches:
                device.replay(micro_batches[key][0])
            else:
                micro_batches[key] = counts, method(trainer, groups, *arguments)
        counts.tokens = len(pack(groups))
        first, tally = micro_batches[key]
        counts.peak = first.peak
        return tally

    def new_cache(like, *shape):
        cache = like.new_empty(shape)
        device.caches.add(cache.untyped_storage().data_ptr())
        caches.append(shape[1])  # for a recurrent state that is a small number, and not of tokens
        return cache

    wrap(Session, "__init__", start_up)
    wrap(ServedModel, "__init__", start_up)
    wrap(Sampler, "batch", functools.partial(counted, "generation"))
    wrap(Worker, "backward", functools.partial(counted, "gradient"))
    wrap(Trainer, "_micro_batch", micro_batch)
    wrap(Worker, "optimizer_step", functools.partial(counted, "optimizer"))
    exact.new_cache = flash.new_cache = stock.new_cache = new_cache
    return device, caches
