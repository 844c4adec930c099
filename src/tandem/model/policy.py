"""A model as the generator and the trainer use it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from tandem.errors import Unsupported
from tandem.kernels import Kernels, LogitTransform, runs_on_device
from tandem.kernels.segments import Segments
from tandem.model.attention import IMPLEMENTATION
from tandem.model.cache import Cache
from tandem.model.exact.experts import expert_forwards
from tandem.model.exact.substitutes import Forward, exact_forwards
from tandem.model.forward_pass import ForwardPass, current_pass, running
from tandem.model.head import ExpectedGradient, Scoring, logit_rows
from tandem.model.image_inputs import Vision
from tandem.model.loading import context_length
from tandem.model.lora import original_layers
from tandem.model.packing import PackedBatch, micro_batches, pack, sampled_ids
from tandem.model.recurrent import is_recurrent, recurrent_forwards
from tandem.model.rounding import RoundedWeights
from tandem.model.sharding.weights import ShardedWeights
from tandem.ranks.mesh import Mesh
from tandem.types import Tokens, TrainRow, Tree, flatten

CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass(frozen=True)
class Backend:
    """How a model is run: on which kernels, in which type, and whether its samples are packed."""

    kernels: Kernels
    packed: bool  # otherwise each sample is a sequence of its own, with the attention and cache of `transformers`
    transform: LogitTransform
    dtype: torch.dtype = torch.float32
    cuda_graphs: bool = True
    inexact: tuple[type, ...] = field(default=(), compare=False)  # modules whose own code needs exact arithmetic


class Policy:
    """Runs a model on Tandem's attention and kernels. Between calls the model is unmodified."""

    def __init__(
        self, model: Any, backend: Backend, *, activation_checkpointing: bool = False, adapters: bool = True
    ) -> None:
        self.model = model
        self.backend = backend
        self.mesh = Mesh()
        self.head = model.get_output_embeddings()
        self.device = next(model.parameters()).device
        self.context = context_length(model.config)
        self.tokens_processed = 0
        self.vision: Vision | None = None  # in a run that may have images
        self.obstacle_to_images: str | None = None  # why such a run has no `vision`
        self.rounded = RoundedWeights(model, backend.dtype, backend.kernels)
        self.is_recurrent = backend.packed and any(map(is_recurrent, model.modules()))
        forwards = _substitutes(model, backend, self.context)
        if not adapters:  # peft's own switch also freezes them, which FSDP would remember
            forwards |= original_layers(model)
        if activation_checkpointing:
            layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
            forwards |= {layer: self._recomputed(forwards.get(layer, layer.forward)) for layer in layers}
        self._forwards = forwards
        self._modules = list(model.modules())
        self._is_installed = False

    @functools.cached_property
    def sharded(self) -> ShardedWeights:
        return ShardedWeights(self.model, self.mesh)

    @property
    def trains_tower(self) -> bool:
        """Whether its images' features change in training."""
        return self.vision is not None and self.vision.tower.is_trained

    def own_batches(self, trees: Sequence[Tree], budget: int) -> list[list[Tree]]:
        """The micro-batches that this rank runs. For an empty one, it calls `run_dummy_batch`."""
        return micro_batches(trees, budget, share_prompts=self.backend.packed)

    def run_dummy_batch(self) -> None:
        """Run an empty pass, so that this rank joins FSDP's collectives."""
        logprobs = self.logprobs([[TrainRow(Tokens([0]), [0])]], 1.0)
        if logprobs.requires_grad:
            logprobs.backward(torch.zeros_like(logprobs))

    def logprobs(self, trees: Sequence[Tree], temperature: float, expected: ExpectedGradient | None = None) -> Tensor:
        """The log-probability of every sampled token, in order, from one forward pass."""
        return self._scored(
            trees, Scoring(self.backend.kernels.token_logprobs, self.backend.transform, temperature, expected)
        )

    def scores(self, trees: Sequence[Tree], temperature: float, expected: ExpectedGradient | None = None) -> Tensor:
        """[tokens, 2]: the same, and beside each the entropy of the distribution that it was drawn from."""
        return self._scored(
            trees, Scoring(self.backend.kernels.token_scores, self.backend.transform, temperature, expected)
        )

    def row_logprobs(self, trees: Sequence[Tree], temperature: float, budget: int) -> dict[TrainRow, list[float]]:
        """The log-probabilities of each row's sampled tokens, from forward passes of at most `budget` tokens."""
        return self._by_row(trees, budget, lambda batch: self.logprobs(batch, temperature))

    def row_entropies(self, trees: Sequence[Tree], temperature: float, budget: int) -> dict[TrainRow, list[float]]:
        """The same for the entropies at those tokens."""
        return self._by_row(trees, budget, lambda batch: self.scores(batch, temperature)[:, 1])

    def hidden_states(self, trees: Sequence[Tree]) -> Tensor:
        """Compute the head's input for each sampled token."""
        if self.backend.packed:
            return self._forward_packed(pack(trees), None)
        states = []
        for row in flatten(trees):
            hidden = self._forward(row.prompt.ids + row.ids[:-1])[len(row.prompt) - 1 :]
            states.append(hidden[row.where_sampled(range(len(hidden)))])
        return torch.cat(states)

    def logits(self, hidden: Tensor) -> Tensor:
        """The head's output, before `backend.transform`."""
        with self._installed():
            return self.head(hidden)

    @torch.inference_mode()
    def decode(self, packed: PackedBatch, cache: Cache) -> Tensor:
        """Add the packed batch's tokens to the cache, and return the logits of its outputs."""
        with self._installed():
            return self.head(self._forward_packed(packed, cache))

    def rotary_positions(self, packed: PackedBatch) -> list[int]:
        """The positions that the model gets for tokens of text, which may fall behind their count after an image."""
        return self.vision.rotary_positions(packed) if self.vision else packed.positions

    @torch.inference_mode()
    def decode_resident(self, ids: Tensor, positions: Tensor, forward: ForwardPass) -> Tensor:
        """Decode tokens that are already on the device, each with an output. It never waits for the device."""
        with self._installed(), running(forward):
            return self.head(self._run(ids, position_ids=positions[None]))

    @torch.inference_mode()
    def decode_unpacked(self, ids: Tensor, cache: dict[str, Any]) -> Tensor:
        """Decode [samples, new tokens] on the cache of `transformers`, which the first call puts into `cache`."""
        self.tokens_processed += ids.numel()
        with self._installed(), self._head_inputs() as hidden:
            output = self.model(input_ids=ids.to(self.device), use_cache=True, **cache)
        name = next((name for name in CACHE_NAMES if output.get(name) is not None), None)
        if name is None:
            raise Unsupported("it returns no cache")
        cache[name] = output[name]
        return self.logits(hidden[0][:, -1])

    @torch.no_grad()
    def _by_row(
        self, trees: Sequence[Tree], budget: int, compute: Callable[[list[Tree]], Tensor]
    ) -> dict[TrainRow, list[float]]:
        found: dict[TrainRow, list[float]] = {}
        for batch in self.own_batches(trees, budget):
            if not batch:
                self.run_dummy_batch()
                continue
            rows = flatten(batch)
            parts = compute(batch).split([row.length for row in rows])
            found |= {row: part.tolist() for row, part in zip(rows, parts, strict=True)}
        return found

    def _scored(self, trees: Sequence[Tree], scoring: Scoring) -> Tensor:
        return self._score_tokens(self.hidden_states(trees), sampled_ids(trees), scoring)

    def _score_tokens(self, hidden: Tensor, tokens: Tensor, scoring: Scoring) -> Tensor:
        vocabulary = self.model.config.get_text_config().vocab_size
        rows = logit_rows(vocabulary, on_gpu=hidden.is_cuda, exact=self.backend.kernels.EXACT)
        return scoring.run(self.logits, hidden, tokens.to(self.device), rows)

    def _forward_packed(
        self, packed: PackedBatch, cache: Cache | None, all_rows: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        spans = packed.spans()
        rows = spans.cache_rows(torch.tensor(packed.rows)).to(self.device)
        copies = torch.tensor([[*packed.copies], [*packed.copies.values()]]).to(self.device) if packed.copies else None
        segments = Segments.of(packed.segments, self.device) if self.is_recurrent else None
        forward = ForwardPass(self.backend.kernels, spans, rows, cache, segments, all_rows, copies)
        inputs = {"position_ids": self._tensor(packed.positions)[None]}
        if any(packed.images):
            assert self.vision, "the run was started without images"
            inputs, forward.ahead = self.vision.inputs(packed, self.device)
        with running(forward):
            hidden = self._forward(packed.ids, **inputs)
        if not forward.calls:
            raise Unsupported("it does not use the attention interface of transformers")
        outputs = self._tensor(packed.outputs)  # rows repeat, and each way has a gradient of fixed order on its device
        return hidden[outputs] if hidden.is_cuda else hidden.index_select(0, outputs)

    def _forward(self, ids: list[int], **inputs: Tensor) -> Tensor:
        self.tokens_processed += len(ids)
        return self._run(self._tensor(ids), **inputs)

    def _run(self, ids: Tensor, **inputs: Any) -> Tensor:
        if getattr(self.model.config, "output_router_logits", False):  # for a router loss, which nothing would use
            inputs["output_router_logits"] = False
        # Given no mask, transformers would guess from the positions where sequences start.
        mask = torch.ones_like(ids[None])
        if self.is_recurrent:  # it searches a mask of two axes for padding, which a recorded step cannot do
            mask = mask[None]
        with self._installed(), self._head_inputs() as hidden:
            self.model(input_ids=ids[None], attention_mask=mask, use_cache=False, **inputs)
        return hidden[0][0]

    def _tensor(self, integers: list[int]) -> Tensor:
        return torch.tensor(integers, dtype=torch.int64, device=self.device)

    @contextmanager
    def _head_inputs(self) -> Iterator[list[Tensor]]:
        """Take the hidden states on their way into the head, which then computes no logits."""
        taken: list[Tensor] = []

        def take(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:, :0]

        with self.head.register_forward_pre_hook(take):
            yield taken

    @contextmanager
    def _installed(self) -> Iterator[None]:
        if self._is_installed:
            yield
            return
        config, forwards = self.model.config, self._forwards
        implementation = config._attn_implementation
        training = [module for module in self._modules if module.training]
        hooked = {module: vars(module)["forward"] for module in forwards if "forward" in vars(module)}
        try:  # through `vars`, because a module's own `setattr` is too slow for every decode step
            self._is_installed = True
            for module, forward in forwards.items():
                vars(module)["forward"] = forward
            for module in training:
                module.training = False  # no dropout
            if self.backend.packed:
                config._attn_implementation = IMPLEMENTATION
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.backend.dtype == torch.bfloat16):
                yield
        finally:
            self._is_installed, config._attn_implementation = False, implementation
            for module in training:
                module.training = True
            for module in forwards:
                vars(module).pop("forward", None)
            for module, forward in hooked.items():
                vars(module)["forward"] = forward

    def _recomputed(self, forward: Forward) -> Forward:
        """Wrap `forward` in activation checkpointing: it keeps only its inputs, and the backward pass runs it again."""

        def installed(own_pass: ForwardPass | None, *inputs: Any, **options: Any) -> Any:
            with self._installed(), running(own_pass):
                return forward(*inputs, **options)

        def run(*inputs: Any, **options: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*inputs, **options)
            return checkpoint(functools.partial(installed, current_pass.get(), **options), *inputs, use_reentrant=False)

        return run


def _substitutes(model: Any, backend: Backend, context: int | None) -> dict[nn.Module, Forward]:
    """Find the `forward` that each module has on this backend, where that is not its own."""
    if backend.kernels.EXACT:
        return exact_forwards(model, backend.kernels, context, backend.inexact)
    recurrent = recurrent_forwards(model) if backend.packed else {}
    # On a GPU the experts' own code would make the host wait, or copy the experts.
    forwards = expert_forwards(model, backend.kernels) if runs_on_device(backend.kernels) else {}
    return forwards | {layer: functools.partial(method, layer) for layer, method in recurrent.items()}
