"""The built-in generator on the ranks of a trainer."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from tandem.config.schema import Config, ModelConfig
from tandem.config.trainer import TrainerLayout
from tandem.engine.builtin import BuiltinGenerator
from tandem.engine.completion import Stops
from tandem.engine.decoder import cache_budget, row_bytes
from tandem.errors import InputError
from tandem.model import loading
from tandem.model.build import check_tensor_plan, stand_in
from tandem.model.policy import Policy
from tandem.model.sharding.limits import check_tensor_degree
from tandem.model.sharding.policy import ParallelPolicy
from tandem.ranks import channel
from tandem.ranks.mesh import mesh_of
from tandem.types import Request, Sampling

KEY = "generator.parallel.tensor"


class GeneratorPart:
    """On each rank. Each run of `generator.parallel.tensor` ranks is one engine, and takes a share of the requests."""

    def __init__(self, config: Config, trained: Policy, stop_ids: list[int]) -> None:
        degree, ranks, source = config.generator.parallel.tensor, trained.mesh.ranks, trained.spread
        with channel.agreed():
            check_tensor_degree(KEY, degree, config.model.name, trained.model.config)
            check_fits(degree, ranks)
        self.mesh, self._source = mesh_of(TrainerLayout(replicas=ranks // degree, tensor=degree)), source
        borrows = trained.mesh.shard.size == 1 and trained.mesh.tensor.size == degree
        if degree not in (1, trained.mesh.tensor.size):
            trial = loading.prepare(stand_in(source.blueprint, source.whole))
            check_tensor_plan(KEY, config.model.name, trial, trained.mode, self.mesh)
        self._spread = source if borrows else source.hollow_copy(self.mesh)
        self._config, self._mode, self._is_current = config.generator, trained.mode, borrows
        self._refresh()
        policy = Policy(self._spread.model, trained.mode) if degree == 1 else ParallelPolicy(self._spread, trained.mode)
        self.engine = BuiltinGenerator(policy, Stops(frozenset(stop_ids), None), config.generator)

    def take_tokenizer(self, files: dict[str, str]) -> None:
        with channel.agreed(), tempfile.TemporaryDirectory() as folder:
            for name, content in files.items():
                (Path(folder) / name).write_bytes(content.encode("latin-1"))
            tokenizer = loading.load_tokenizer(ModelConfig(name=folder))
        self.engine.stops = Stops(self.engine.stops.token_ids, tokenizer)

    def generate(self, plain: list[dict[str, Any]], version: int) -> list[list[dict[str, Any]]]:
        self._refresh()
        self.engine.publish(version)
        if self.mesh.tensor.size > 1:  # its ranks must schedule alike, though their free memory differs
            rows = min(self.mesh.from_ranks(cache_budget(self.engine.policy, self._config)))
            budget = (rows + 1) * row_bytes(self.engine.policy) / 2**30
            self.engine.config = self._config.model_copy(update={"cache_gb": budget})
        with channel.agreed():  # the ranks of an engine see the same logits, so they fail together
            own = self.engine.generate([_request(fields) for fields in plain[self.mesh.team :: self.mesh.teams]])
        shares = self.mesh.from_teams([[vars(sample) for sample in group] for group in own])
        return [shares[index % self.mesh.teams][index // self.mesh.teams] for index in range(len(plain))]

    def free(self) -> None:
        """Before the trainer needs the memory, or changes its weights. The next `generate` copies them anew."""
        self.engine.sleep()
        if self._spread is not self._source:
            self._spread.empty()
            self._is_current = False

    def _refresh(self) -> None:
        if not self._is_current:
            self._mode.kernels.release_memory()
            self._spread.fill(self._source.whole, matrices=self._mode.dtype)
            self._is_current = True


def check_fits(degree: int, ranks: int) -> None:
    if ranks % degree:
        raise InputError(
            f"{KEY}: a shared generator runs on the trainer's {ranks} processes, which {degree} does not divide. "
            'Lower it, or set generator.placement = "separate".'
        )


def tokenizer_files(tokenizer: Any) -> dict[str, str]:
    """For `take_tokenizer`. A script may have made its own, so the other ranks cannot load it by name."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes().decode("latin-1") for path in Path(folder).iterdir() if path.is_file()}


def _request(fields: dict[str, Any]) -> Request:
    sampling = Sampling(**fields["sampling"])
    return replace(Request(**fields), sampling=replace(sampling, stop=tuple(sampling.stop)))
