"""Runs a scheduler's steps. A decoder holds what is made from the weights, so it ends when they change."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tandem.config.generator import GeneratorConfig
from tandem.engine.burst import Slots
from tandem.engine.completion import Completion, Stops, advance
from tandem.engine.graphs import Graphs, first_wait
from tandem.kernels import runs_on_device
from tandem.model.attention import KVCache
from tandem.model.packing import Layout
from tandem.model.policy import Policy

logger = logging.getLogger(__name__)

MAX_CACHE_ROWS = 2**24  # as many as the kernels can address
CPU_CACHE_GB = 2.0
SHARE_OF_FREE_MEMORY = 0.8  # the rest is for activations, logits and graphs
FEWEST_SLOTS = 16

_row_bytes: WeakKeyDictionary[Policy, int] = WeakKeyDictionary()
_capturable: WeakKeyDictionary[Policy, bool] = WeakKeyDictionary()


def open_decoder(policy: Policy, stops: Stops, cache_rows: int) -> "Decoder":
    """A policy that is divided among ranks can only `decode`, a step at a time."""
    kernels, whole = policy.mode.kernels, type(policy) is Policy
    if whole and runs_on_device(kernels):
        return BurstDecoder(policy, stops, cache_rows)
    return (ReplayDecoder if whole and kernels.EXACT else Decoder)(policy, stops, cache_rows)


class Decoder:
    def __init__(self, policy: Policy, stops: Stops, cache_rows: int) -> None:
        self.policy, self.stops = policy, stops
        self.cache = KVCache(cache_rows + 1)  # a spare row, for idle slots to write to
        self._rounded = {layer: layer.weight.detach().to(policy.mode.dtype) for layer in _layers_to_round(policy)}

    def step(self, layout: Layout, decoding: Sequence[Completion]) -> None:
        """Run the layout, and give each of `decoding` at least one more token."""
        with self._rounded_weights():
            logits = self.policy.decode(layout, self.cache)
        if decoding:  # not while a long prompt is still being cached
            advance(decoding, logits, self.policy.mode, self.stops)

    def close(self) -> None:
        self.cache.layers.clear()
        self._rounded.clear()
        if self.policy.device.type == "cuda":
            torch.cuda.empty_cache()

    @contextmanager
    def _rounded_weights(self) -> Iterator[None]:
        """Otherwise every step would round every float32 matrix again, which takes longer than multiplying by it."""
        masters = {layer: layer.weight for layer in self._rounded}
        try:
            _set_weights(self._rounded)
            yield
        finally:
            _set_weights(masters)


class ReplayDecoder(Decoder):
    """For the exact CPU kernels. Once the prompts are cached, its steps are replayed from tapes."""

    def __init__(self, policy: Policy, stops: Stops, cache_rows: int) -> None:
        from tandem.engine.replay import Replays  # it loads Numba, which the other kernels do without

        super().__init__(policy, stops, cache_rows)
        self.replays = Replays(policy, self.cache)

    def step(self, layout: Layout, decoding: Sequence[Completion]) -> None:
        if len(layout) > len(decoding) or not _capturable.get(self.policy, True):
            super().step(layout, decoding)
            return
        logits = self.replays.decode(layout, steps_left=max(completion.tokens_left for completion in decoding))
        if self.replays.obstacle:
            _capturable[self.policy] = False
            logger.warning(
                f"Decoding is slower, because the model's steps cannot be replayed: {self.replays.obstacle}."
            )
        advance(decoding, logits, self.policy.mode, self.stops)

    def close(self) -> None:
        self.replays.clear()
        super().close()


class BurstDecoder(Decoder):
    """Once the prompts are cached, it makes several tokens for each look at the results, from CUDA graphs."""

    def __init__(self, policy: Policy, stops: Stops, cache_rows: int) -> None:
        super().__init__(policy, stops, cache_rows)
        self._graphs = Graphs(policy.device)
        self._slots: dict[int, Slots] = {}

    @torch.inference_mode()
    def step(self, layout: Layout, decoding: Sequence[Completion]) -> None:
        if len(layout) > len(decoding):
            super().step(layout, decoding)
            return
        size = max(FEWEST_SLOTS, 1 << (len(decoding) - 1).bit_length())
        with self._rounded_weights():
            if size not in self._slots:
                self._slots[size] = Slots(self.policy, self.cache, size, self._graphs if self._can_capture() else None)
            outcomes = self._slots[size].run(layout, decoding)
        for completion, tokens in zip(decoding, outcomes, strict=True):
            for token, logprob, entropy in tokens:
                if not completion.finish_reason:
                    completion.append(int(token), logprob, entropy, self.stops)
                    self.policy.tokens_processed += 1

    def close(self) -> None:
        self._slots.clear()
        super().close()

    def _can_capture(self) -> bool:
        """A failed capture leaves CUDA unusable, so an idle step is watched first."""
        if self.policy not in _capturable:
            wait = first_wait(Slots(self.policy, self.cache, FEWEST_SLOTS, None).step, self.policy.device)
            if wait:
                logger.warning(
                    f"Decoding runs without CUDA graphs, and so slower: the model waits for the GPU in {wait}."
                )
            _capturable[self.policy] = wait is None
        return _capturable[self.policy]


def cache_budget(policy: Policy, config: GeneratorConfig) -> int:
    """The rows that a decoder's cache may have besides its spare one, if it is opened now."""
    if config.cache_gb is None and policy.device.type == "cuda":
        unused = torch.cuda.memory_reserved(policy.device) - torch.cuda.memory_allocated(policy.device)
        rounded = sum(layer.weight.numel() for layer in _layers_to_round(policy)) * policy.mode.dtype.itemsize
        budget = (torch.cuda.mem_get_info(policy.device)[0] + unused - rounded) * SHARE_OF_FREE_MEMORY
    else:
        budget = (config.cache_gb or CPU_CACHE_GB) * 2**30
    return max(0, min(int(budget) // row_bytes(policy), MAX_CACHE_ROWS) - 1)


def row_bytes(policy: Policy) -> int:
    if policy not in _row_bytes:
        layout, cache = Layout(), KVCache(1)
        layout.extend([0], own_start=0)
        policy.decode(layout, cache)
        _row_bytes[policy] = cache.nbytes
    return _row_bytes[policy]


def _layers_to_round(policy: Policy) -> list[Any]:
    if type(policy) is not Policy:
        return []
    layers = (module for module in policy.model.modules() if type(module) in (nn.Linear, Conv1D))
    return [layer for layer in layers if layer.weight.dtype.itemsize > policy.mode.dtype.itemsize]


def _set_weights(weights: dict[nn.Module, Tensor]) -> None:
    for layer, weight in weights.items():
        vars(layer)["_parameters"]["weight"] = weight
