"""The built-in generator. It runs the trainer's own model, so there are no weights to copy or to go stale."""

import logging
from collections.abc import Sequence
from contextlib import closing

import torch

from tandem.config.generator import GeneratorConfig
from tandem.engine.completion import Completion, Stops, advance
from tandem.engine.decoder import cache_budget, open_decoder, row_bytes
from tandem.engine.scheduler import Scheduler, rows_needed
from tandem.model.policy import Policy
from tandem.types import Metrics, Request, Sample

logger = logging.getLogger(__name__)


class BuiltinGenerator:
    overlaps = False

    def __init__(self, policy: Policy, stops: Stops, config: GeneratorConfig) -> None:
        self.policy, self.stops, self.config = policy, stops, config
        self.version = 0
        self._warned_of_budget = False

    def publish(self, version: int) -> Metrics:
        self.version = version
        return {}

    def sleep(self) -> None:
        """Its cache is already gone."""

    def close(self) -> None:
        """It starts nothing."""

    def generate(self, requests: Sequence[Request]) -> list[list[Sample]]:
        groups = [[Completion(request, index) for index in range(request.samples)] for request in requests]
        if self.policy.mode.packed:
            self._batch_continuously(groups, self._cache_rows(requests))
        else:
            for group in groups:
                for start in range(0, len(group), self.config.max_batch_size):
                    self._decode_in_lockstep(group[start : start + self.config.max_batch_size])
        return [[completion.to_sample(self.version) for completion in group] for group in groups]

    def _batch_continuously(self, groups: list[list[Completion]], cache_rows: int) -> None:
        scheduler = Scheduler(groups, cache_rows, self.config.max_batch_size)
        # Gone before the update, so it holds no memory and nothing of older weights.
        with closing(open_decoder(self.policy, self.stops, cache_rows)) as decoder:
            while (step := scheduler.next_step())[0]:
                decoder.step(*step)

    def _decode_in_lockstep(self, siblings: list[Completion]) -> None:
        """For a model that cannot be packed. Siblings are equally long, so its cache never meets padding."""
        cache: dict[str, object] = {}
        ids = torch.tensor([completion.request.prompt_ids for completion in siblings])
        while rows := [row for row, completion in enumerate(siblings) if not completion.finish_reason]:
            logits = self.policy.decode_unpacked(ids, cache)
            advance([siblings[row] for row in rows], logits[rows], self.policy.mode, self.stops)
            ids = torch.tensor([completion.ids[-1:] for completion in siblings])

    def _cache_rows(self, requests: Sequence[Request]) -> int:
        budget = cache_budget(self.policy, self.config)
        least = max((rows_needed(request, 1) for request in requests), default=0)
        if least > budget and not self._warned_of_budget:
            self._warned_of_budget = True
            logger.warning(
                f"One sample needs {least * row_bytes(self.policy) / 2**30:.2g} GiB of KV cache, more than "
                "its budget, so it gets that much and runs alone. Raise generator.cache_gb to go faster."
            )
        return max(least, min(budget, sum(rows_needed(request, request.samples) for request in requests)))
