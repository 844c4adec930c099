"""The engine on several ranks. Each run of `generator.parallel.tensor` ranks is one engine, with its own requests."""

import itertools
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tandem.config.model import ModelConfig
from tandem.engine.completion import Stops
from tandem.engine.engine import Engine, Finished, Ticket
from tandem.model import loading
from tandem.ranks import channel
from tandem.ranks.commands import Mirrored
from tandem.ranks.mesh import Mesh
from tandem.types import EngineCounts, Request

STEPS_PER_COMMAND = 8  # the engines wait for each other only this often


@dataclass
class Changes:
    """What rank 0 was asked between two steps."""

    added: list[tuple[Ticket, int, Request]] = field(default_factory=list)  # each with the engine that takes it
    cancelled: list[Ticket] = field(default_factory=list)
    stop_token_ids: frozenset[int] = frozenset()
    tokenizer_files: dict[str, bytes] | None = None


class RankEngine:
    """One rank's part of one engine. Every rank gets the same commands."""

    def __init__(self, engine: Engine, mesh: Mesh) -> None:
        self.engine = engine
        self.mesh = mesh
        self._tickets: dict[Ticket, Ticket] = {}  # rank 0's, by this engine's own
        self._is_awake = False

    def step(self, changes: Changes) -> list[tuple[Finished, EngineCounts]]:
        """Apply the changes and run a few steps. Returns what each engine has finished, and what it has counted."""
        if not self._is_awake:
            self.wake()
        try:
            with channel.agreed():  # the ranks of an engine see the same logits, so they fail together
                self._apply(changes)
                finished = [
                    (self._tickets.pop(ticket), samples)
                    for _ in range(STEPS_PER_COMMAND)
                    if self.engine.busy
                    for ticket, samples in self.engine.step()
                ]
        except BaseException:
            self.clear()
            raise
        return self.mesh.from_dp_ranks((finished, self.engine.take_counts()))

    def wake(self) -> None:
        """Get ready to step, after a `clear`."""
        self._is_awake = True
        if self.mesh.tensor.size > 1 and self.engine.policy.backend.packed:
            # The ranks of an engine must schedule alike, though their free memory differs.
            self.engine.budget = min(self.mesh.from_ranks(self.engine.decoder.budget(self.engine.config)))

    def clear(self, spare_bytes: float = 0) -> None:
        """As `Engine.clear`."""
        self.engine.clear(spare_bytes)
        self._tickets.clear()
        self._is_awake = False

    def _apply(self, changes: Changes) -> None:
        files = changes.tokenizer_files
        tokenizer = self.engine.stops.tokenizer if files is None else _tokenizer_from(files)
        self.engine.stops = Stops(changes.stop_token_ids, tokenizer)
        for ticket, index, request in changes.added:
            if index == self.mesh.dp_rank:
                self._tickets[self.engine.add(request)] = ticket
        for own in [own for own, ticket in self._tickets.items() if ticket in changes.cancelled]:
            self.engine.cancel(own)
            del self._tickets[own]


class ParallelEngine:
    """Stands in on rank 0 for the engines of all ranks, with the methods of one `Engine`."""

    def __init__(self, ranks: Mirrored[Any], stops: Stops) -> None:
        """`ranks` holds a `RankEngine`."""
        self.ranks = ranks
        self.stops = stops
        self._changes = Changes()
        self._tickets = itertools.count()
        self._engine_of_group: dict[int, int] = {}  # by seed, so that a later turn finds its cached pages
        self._counts = [EngineCounts() for _ in range(ranks.local.mesh.dp_size)]
        self._has_sent_tokenizer = False

    def add(self, request: Request) -> Ticket:
        """As `Engine.add`. Groups are dealt to the engines in turn."""
        ticket = next(self._tickets)
        index = self._engine_of_group.setdefault(request.seed, len(self._engine_of_group) % len(self._counts))
        self._changes.added.append((ticket, index, request))
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """As `Engine.cancel`."""
        self._changes.cancelled.append(ticket)

    def step(self) -> Finished:
        """As `Engine.step`, but for several passes."""
        changes = self._changes
        self._changes = Changes()
        changes.stop_token_ids = self.stops.token_ids
        if not self._has_sent_tokenizer and any(request.sampling.stop for _, _, request in changes.added):
            changes.tokenizer_files = _files_of(self.stops.tokenizer)
        outcomes = self.ranks.call(RankEngine.step, changes)
        self._has_sent_tokenizer |= changes.tokenizer_files is not None
        self._counts = [total + counts for total, (_, counts) in zip(self._counts, outcomes, strict=True)]
        return [entry for finished, _ in outcomes for entry in finished]

    def clear(self, spare_bytes: float = 0) -> None:
        """As `Engine.clear`."""
        self._changes = Changes()
        self._engine_of_group.clear()
        self.ranks.call(RankEngine.clear, spare_bytes)

    def take_counts(self) -> EngineCounts:
        """As `Engine.take_counts`."""
        counts = EngineCounts.side_by_side(self._counts)
        self._counts = [EngineCounts() for _ in self._counts]
        return counts


def _files_of(tokenizer: Any) -> dict[str, bytes]:
    """A script may have made its own tokenizer, which the other ranks can neither load by name nor unpickle."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def _tokenizer_from(files: dict[str, bytes]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / name).write_bytes(content)
        return loading.load_tokenizer(ModelConfig(name=folder))
