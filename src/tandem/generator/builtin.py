"""The built-in generator. It runs the trainer's own model, so there are no weights to copy or to go stale."""

import functools
import logging
from collections.abc import Sequence

import torch

from tandem.config.generator import GeneratorConfig
from tandem.generator.completion import Completion, Stops, advance
from tandem.generator.interface import Request
from tandem.generator.scheduler import Scheduler, rows_needed
from tandem.model.attention import KVCache
from tandem.model.packing import Layout
from tandem.model.policy import Policy
from tandem.rollout import Metrics, Sample

logger = logging.getLogger(__name__)

MAX_CACHE_ROWS = 2**24  # as many as the kernels can address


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
        cache = KVCache(cache_rows)  # gone before the update, so it holds no memory and nothing of older weights
        scheduler = Scheduler(groups, cache_rows, self.config.max_batch_size)
        while True:
            layout, decoding = scheduler.next_step()
            if not layout:
                return
            logits = self.policy.decode(layout, cache)
            if decoding:  # not while a long prompt is still being cached
                advance(decoding, logits, self.policy.mode, self.stops)

    def _decode_in_lockstep(self, siblings: list[Completion]) -> None:
        """For a model that cannot be packed. Siblings are equally long, so its cache never meets padding."""
        cache: dict[str, object] = {}
        ids = torch.tensor([completion.request.prompt_ids for completion in siblings])
        while rows := [row for row, completion in enumerate(siblings) if not completion.finish_reason]:
            logits = self.policy.decode_unpacked(ids, cache)
            advance([siblings[row] for row in rows], logits[rows], self.policy.mode, self.stops)
            ids = torch.tensor([completion.ids[-1:] for completion in siblings])

    def _cache_rows(self, requests: Sequence[Request]) -> int:
        budget = min(int(self.config.cache_gb * 2**30) // self._row_bytes, MAX_CACHE_ROWS)
        least = max((rows_needed(request, 1) for request in requests), default=0)
        if least > budget and not self._warned_of_budget:
            self._warned_of_budget = True
            logger.warning(
                f"One sample needs {least * self._row_bytes / 2**30:.2g} GiB of KV cache, more than "
                "generator.cache_gb, so it gets that much and runs alone. Raise generator.cache_gb to go faster."
            )
        return max(least, min(budget, sum(rows_needed(request, request.samples) for request in requests)))

    @functools.cached_property
    def _row_bytes(self) -> int:
        layout, cache = Layout(), KVCache(1)
        layout.extend([0], own_start=0)
        self.policy.decode(layout, cache)
        return cache.nbytes
