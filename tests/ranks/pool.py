"""Three follower processes that serve one test after another. The test's own process is rank 0."""

import math
import os
import pkgutil
import sys
import tempfile
import threading
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist

from tandem import load_config
from tandem.model import head
from tandem.ranks import commands
from tandem.trainer.learner import Learner
from tandem.trainer.worker import Worker
from tests import preloaded
from tests.support import tiny_tokenizer

# So that the loss comes in several.
SMALL_CHUNKS = {"LOGITS_AT_ONCE": 1, "STOCK_LOGITS_AT_ONCE": 1, "MIN_CHUNK_ROWS": 7}
HANG_SECONDS = 240
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"


def visit(worker, function, *arguments):
    return worker.policy.mesh.from_ranks(pkgutil.resolve_name(function)(worker, *arguments))


Worker.visit = visit


def on_every_rank(learner, function, *arguments):
    """`function(worker, *arguments)` of each rank."""
    return learner.ranks.call(visit, name_of(function), *arguments)


def own_rows(worker, kind):
    """Of each trained weight: where this rank's rows start, and their weights, gradients or moments."""
    optimizer, found = worker.optimizer, {}
    for name, piece in optimizer.pieces.items():
        tensor = (optimizer.adamw.state.get(piece, {}) | {"weight": piece, "gradient": piece.grad}).get(kind, piece)
        found[name] = optimizer.sharded.first_row(name), tensor.detach().numpy().tobytes()
    return found


def assembled(learner, kind="weight"):
    """Whole tensors, from what the ranks hold. Ranks that hold the same rows must have the same bits."""
    wholes = {name: torch.full(shape, math.nan) for name, shape in learner.weight_shapes("trained").items()}
    for rank in on_every_rank(learner, own_rows, kind):
        for name, (first, data) in rank.items():
            values = torch.tensor(np.frombuffer(data, np.float32))
            place = wholes[name][first:].view(-1)[: len(values)]
            assert place.isnan().all() or torch.equal(place, values)
            place.copy_(values)
    return wholes


def flat(learner, kind="weight"):
    return torch.cat([tensor.flatten() for tensor in assembled(learner, kind).values()])


def name_of(function):
    return f"tests.ranks.{function.__module__.rpartition('.')[2]}:{function.__name__}"


def config_of(folder, layout=None, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    settings |= {f"trainer.parallel.{axis}": size for axis, size in (layout or {}).items()}
    usual = {"rollout.temperature": 0.8, "trainer.micro_batch_tokens": 60, "optimizer.lr": 1e-2, "optimizer.eps": 1e-2}
    return load_config({"model": {"name": str(folder)}}, usual | settings)


def learner_of(folder, layout=None, model=None, reference_model=None, **settings):
    return Learner(config_of(folder, layout, **settings), tiny_tokenizer(), model, reference_model)


class Pool:
    def __init__(self):
        self.context = preloaded.context()
        self.followers = {}

    @contextmanager
    def ranks(self, count, make_models=None, *arguments, sessions=1):
        """Inside, the process group has `count` ranks. Each calls `make_models`; rank 0's result is yielded."""
        lines, endings = [self._line_to(rank) for rank in range(1, count)], []
        watchdog = threading.Timer(HANG_SECONDS, self.close)
        watchdog.start()
        with tempfile.TemporaryDirectory() as folder:
            job = {"store": f"{folder}/store", "count": count, "sessions": sessions}
            job |= {"make": make_models and name_of(make_models), "arguments": arguments}
            try:
                for line in lines:
                    line.send(job)
                yield _join(job, 0)
            finally:
                commands.dismiss()
                if commands.channel.world().out_of_sync:
                    self.close()
                else:
                    endings = [line.recv() for line in lines]
                dist.destroy_process_group()
                watchdog.cancel()
        assert set(endings) <= {"dismissed"}

    def _line_to(self, rank):
        if rank not in self.followers:
            ours, theirs = self.context.Pipe()
            self.followers[rank] = self.context.Process(target=serve, args=(rank, theirs), daemon=True), ours
            self.followers[rank][0].start()
            theirs.close()
        return self.followers[rank][1]

    def close(self):
        followers, self.followers = self.followers, {}
        for process, _ in followers.values():
            process.kill()
            process.join()


def _join(job, rank):
    dist.init_process_group("gloo", init_method=f"file://{job['store']}", rank=rank, world_size=job["count"])
    commands.connect()
    return pkgutil.resolve_name(job["make"])(*job["arguments"]) if job["make"] else ()


def serve(rank, line):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    vars(head).update(SMALL_CHUNKS)
    while job := line.recv():
        models = _join(job, rank)
        for _ in range(job["sessions"]):
            commands.follow(*models)
        dist.destroy_process_group()
        line.send("dismissed")
