"""The rest of a pretended machine. This process is rank 0; the other ranks and the servers only seem to be there."""

import functools
import itertools
import os

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tandem.engine.driver import LocalGenerator
from tandem.engine.parallel import RankEngine
from tandem.launch import hardware
from tandem.launch.ranks import Ranks
from tandem.model.parallel_policy import ParallelPolicy
from tandem.run import inputs
from tandem.run.session import Session
from tandem.types import EngineCounts, Turn, flatten


def pretend_machine(device, gpus):
    """Make Tandem find so many GPUs like this device."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    hardware._installed_gpus = lambda: [(str(index), f"GPU-{index}", device.total) for index in range(gpus)]
    inputs.check_generator = lambda config: None  # vLLM need not be installed
    wrap(Ranks, "start", _start_alone)
    wrap(RankEngine, "step", _step_with_absent_engines)
    wrap(Session, "_open_generator", _open_absent_servers)


def join_absent_ranks(count):
    """Form a process group in which every other rank answers just as this one does."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=count)
    dist.ProcessGroup.set_timeout = lambda *_: None
    new_group = dist.new_group
    dist.new_group = lambda *arguments, backend=None, **options: new_group(*arguments, **options)
    wrap(ParallelPolicy, "_by_row", _with_absent_ranks_samples)


def wrap(owner, name, wrapper):
    """From now on, calls of this function or method go to `wrapper`, which gets the original first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments, **options):
        return wrapper(original, *arguments, **options)

    setattr(owner, name, wrapped)


def _start_alone(start, ranks):
    if ranks.count == 1:
        start(ranks)
    else:
        join_absent_ranks(ranks.count)


def _with_absent_ranks_samples(by_sample, policy, groups, *arguments):
    return {sample: [0.0] * sample.length for sample in flatten(groups)} | by_sample(policy, groups, *arguments)


def _step_with_absent_engines(step, engine, changes):
    own, *others = step(engine, changes)
    theirs = [(ticket, _longest_samples(request)) for ticket, index, request in changes.added if index]
    return [(own[0] + theirs, own[1])] + [([], EngineCounts())] * len(others)


def _open_absent_servers(open_generator, session, folder):
    if session.placement.generation == "shared" and session.config.generator.spec.native:
        return open_generator(session, folder)
    return _AbsentServers(session.learner)


def _longest_samples(request):
    length = request.sampling.max_new_tokens
    return [Turn(request.context, [0] * length, [0.0] * length, "length") for _ in range(request.samples)]


class _AbsentServers(LocalGenerator):
    def __init__(self, learner):
        super().__init__(_AbsentEngine(learner.stops))
        self._learner = learner

    def publish(self, version):
        for _, weight in self._learner.weights("trained"):  # gathering them takes memory on the trainer's side
            assert isinstance(weight, torch.Tensor)
        return super().publish(version)


class _AbsentEngine:
    def __init__(self, stops):
        self.stops = stops
        self._finished = []
        self._tickets = itertools.count()

    def add(self, request):
        self._finished.append((next(self._tickets), _longest_samples(request)))
        return self._finished[-1][0]

    def step(self):
        finished = self._finished
        self._finished = []
        return finished

    def clear(self, *_):
        self._finished = []

    def take_counts(self):
        return EngineCounts()
