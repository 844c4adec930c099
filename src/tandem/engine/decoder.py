"""Runs the forward passes that the scheduler lays out, and samples from their logits."""

import functools
import itertools
import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tandem.config.generator import GeneratorConfig
from tandem.engine.burst import BURST_STEPS, Burst, Slots
from tandem.engine.completion import Completion, Stops, advance
from tandem.kernels import PAGE_SIZE, runs_on_device
from tandem.kernels.compact import ROUNDED, raw, stored
from tandem.kernels.graphs import Graphs, first_wait, free_bytes
from tandem.kernels.segments import FIRST_SLOT
from tandem.model.cache import Cache
from tandem.model.fixed_inputs import length_bucket
from tandem.model.packing import PackedBatch
from tandem.model.policy import Policy

logger = logging.getLogger(__name__)

MAX_CACHE_ROWS = 2**24  # as many as the kernels can address
CPU_CACHE_GB = 2.0
SHARE_OF_FREE_MEMORY = 0.8  # the rest is for activations, logits and graphs
FEWEST_SLOTS = 16
SLOT_STEP = 32


class Decoder:
    """Runs each pass as it comes. It holds the KV cache, and whatever else is made from the present weights."""

    LOOKAHEAD = 1  # the tokens that a sample needs room for in one `run`

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.slots = 1  # a pass that only decodes takes as long as one with the next multiple of so many tokens
        self.cache = Cache(policy.backend.kernels)
        self.unread: Burst | None = None  # steps that `run` has started, whose tokens the samples do not have yet
        self._kept_bytes = 0  # what the last `clear` has left in place, until the next pass

    def run(self, packed: PackedBatch, decoding: Sequence[Completion], stops: Stops) -> int:
        """Run the packed batch, and give each of `decoding` at least one more token. Returns the number of passes."""
        with self.policy.rounded.decoding():
            logits = self.policy.decode(packed, self.cache)
        if decoding:  # not while a long prompt is still being cached
            advance(decoding, logits, self.policy.backend, stops)
        return 1

    def catch_up(self, stops: Stops) -> None:
        """Give the samples their `unread` tokens."""
        if self.unread:
            self.policy.tokens_processed += self.unread.read(stops)
            self.unread = None

    def grow_pages(self, pages: int, keep: int) -> None:
        """Enlarge the cache to so many pages. The first `keep` of them keep their contents."""
        if self.cache.rows <= pages * PAGE_SIZE:  # it may have been kept from earlier requests
            self._forget_recordings()
            # One row more, which is the start of a page that the idle slots of a recorded step write to.
            self.cache.grow_rows(pages * PAGE_SIZE + 1, keep * PAGE_SIZE)

    def grow_states(self, states: int, keep: int) -> None:
        """Enlarge the cache to so many recurrent states. The first `keep` of them keep their contents."""
        if self.cache.slots < FIRST_SLOT + states:
            self._forget_recordings()
            self.cache.grow_slots(FIRST_SLOT + states, FIRST_SLOT + keep)

    def clear(self, spare_bytes: float = 0) -> None:
        """Free the cache, and all that was made from the weights. A subclass may keep up to `spare_bytes` of it."""
        self._forget_recordings()
        self.cache = Cache(self.cache.kernels)
        self.policy.rounded.clear()
        self._kept_bytes = 0
        if self.policy.device.type == "cuda":
            torch.cuda.empty_cache()

    def budget(self, config: GeneratorConfig) -> float:
        """Return the bytes that the cache may have. On a GPU that depends on what is free, so ask after a `clear`."""
        device = self.policy.device
        if config.cache_gb is None and device.type == "cuda":
            return (free_bytes(device) + self._kept_bytes - self.policy.rounded.nbytes) * SHARE_OF_FREE_MEMORY
        return (config.cache_gb or CPU_CACHE_GB) * 2**30

    def pages_in(self, nbytes: float) -> int:
        """Count the pages that fit into so many bytes."""
        return max(0, int(min(nbytes / max(1, self.row_bytes), MAX_CACHE_ROWS)) - 1) // PAGE_SIZE

    @property
    def row_bytes(self) -> int:
        """What one token takes in the cache."""
        return self._measured[0]

    @property
    def state_bytes(self) -> int:
        """What one sequence takes in the cache, besides its tokens."""
        return self._measured[1]

    @functools.cached_property
    def _measured(self) -> tuple[int, int]:
        packed = PackedBatch()
        packed.extend([0], own_start=0)
        cache = Cache(self.cache.kernels)
        self.policy.decode(packed, cache)
        self.policy.tokens_processed -= 1
        return cache.bytes_per_token, cache.bytes_per_sequence

    def _forget_recordings(self) -> None:
        """Drop the recorded steps, which hold the addresses of the cache and of the rounded weights."""


class ReplayDecoder(Decoder):
    """For the exact CPU kernels. A pass that only decodes is replayed from a tape."""

    def __init__(self, policy: Policy) -> None:
        from tandem.engine.replay import SLOTS, Replays  # it loads Numba, which the other kernels do without

        super().__init__(policy)
        self.slots = SLOTS
        self.replays = Replays(policy)

    def run(self, packed: PackedBatch, decoding: Sequence[Completion], stops: Stops) -> int:
        if not _only_decodes(packed):
            return super().run(packed, decoding, stops)
        tokens_before = sum(len(completion.ids) for completion in decoding)
        advance(decoding, self._logits(packed, decoding), self.policy.backend, stops)
        kept = sum(len(completion.ids) for completion in decoding) - tokens_before
        self.policy.tokens_processed -= len(packed) - kept  # a wrong guess is only an idle slot
        return 1

    def _logits(self, packed: PackedBatch, decoding: Sequence[Completion]) -> Tensor:
        if self.replays.obstacle:
            return self.policy.decode(packed, self.cache)
        steps_left = max(completion.tokens_left for completion in decoding)
        logits = self.replays.decode(packed, self.cache, steps_left)
        if self.replays.obstacle:
            logger.warning(
                f"Decoding is slower, because the model's steps cannot be replayed: {self.replays.obstacle}."
            )
        return logits

    def _forget_recordings(self) -> None:
        self.replays.clear()


class BurstDecoder(Decoder):
    """For a GPU. It replays CUDA graphs in bursts, and leaves the last burst `unread` while the host works.

    While one is, `run` may be given only samples of that burst. Before any other pass, call `catch_up`.
    """

    LOOKAHEAD = 2 * BURST_STEPS

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._graphs = Graphs(policy.device, collectives=policy.mesh.ranks > 1)
        self._slots: dict[tuple[int, int], Slots] = {}
        self._addresses: list[int] = []  # of the weights, as the graphs read them

    @torch.inference_mode()
    def run(self, packed: PackedBatch, decoding: Sequence[Completion], stops: Stops) -> int:
        if self._kept_bytes:
            self._take_new_weights()
        if not _only_decodes(packed):
            return super().run(packed, decoding, stops)
        size = slots_for(len(decoding))
        longest = max(len(completion.tokens) for completion in decoding)
        max_length = length_bucket(longest - 1 + self.LOOKAHEAD, self.policy.context)
        with self.policy.rounded.decoding():
            if (size, max_length) not in self._slots:
                self._addresses = _addresses(self.policy)
                graphs = self._graphs if self.policy.backend.cuda_graphs and self._can_capture else None
                self._slots[size, max_length] = Slots(self.policy, self.cache, size, max_length, graphs)
            slots = self._slots[size, max_length]
            counted = self.unread.steps if self.unread else 0
            first = self.unread or slots.start(packed, decoding, None)
            goes_on = any(completion.tokens_left > first.steps for completion in decoding)
            self.unread = slots.start(packed, decoding, first) if goes_on else None
        self.policy.tokens_processed += first.read(stops)
        return first.steps - counted + (self.unread.steps if self.unread else 0)

    def clear(self, spare_bytes: float = 0) -> None:
        """Graphs hold the addresses of the cache and of the rounded weights, so either all three stay or none."""
        self.unread = None
        held = self.cache.nbytes + self.policy.rounded.nbytes
        if self._slots and held <= spare_bytes:
            self._kept_bytes = held
        else:
            super().clear()

    def _take_new_weights(self) -> None:
        self._kept_bytes = 0
        self.policy.rounded.refresh()
        with self.policy.rounded.decoding():
            if _addresses(self.policy) != self._addresses:  # some weight was replaced, and not overwritten
                self._forget_recordings()

    def _forget_recordings(self) -> None:
        self._slots.clear()
        self._graphs = Graphs(self.policy.device, collectives=self._graphs.collectives)

    @functools.cached_property
    def _can_capture(self) -> bool:
        """Whether a step never waits for the GPU, which would make its capture fail."""
        idle = Slots(self.policy, self.cache, FEWEST_SLOTS, length_bucket(0, self.policy.context), None)
        wait = first_wait(idle.step, self.policy.device)
        if wait:
            logger.warning(f"Decoding runs without CUDA graphs, and so slower: the model waits for the GPU in {wait}.")
        return wait is None


def slots_for(samples: int) -> int:
    """Round a number of samples up to a size of graph. Each size costs a capture, so there are four to a doubling."""
    whole = max(FEWEST_SLOTS, 1 << (samples - 1).bit_length())
    step = min(whole, max(SLOT_STEP, whole // 8))
    return math.ceil(samples / step) * step


def decoder_for(policy: Policy) -> Decoder:
    """The fastest decoder for this policy."""
    kernels = policy.backend.kernels
    if runs_on_device(kernels):
        return BurstDecoder(policy)
    taped = kernels.EXACT and policy.mesh.ranks == 1  # a graph can hold collectives, but a tape cannot
    return ReplayDecoder(policy) if taped else Decoder(policy)


def _addresses(policy: Policy) -> list[int]:
    tensors = itertools.chain(policy.model.parameters(), policy.model.buffers())
    return [raw(stored(getattr(tensor, ROUNDED, tensor))).data_ptr() for tensor in tensors]


def _only_decodes(packed: PackedBatch) -> bool:
    return len(packed) == len(packed.outputs) and not packed.copies
