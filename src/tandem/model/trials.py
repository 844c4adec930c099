"""Trial passes over a few tokens. Each raises `Unsupported` if a way of running a model gives wrong answers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from tandem.errors import Unsupported
from tandem.kernels import KEY_SEGMENT, PAGE_SIZE, Draws, runs_on_device, stock
from tandem.kernels.graphs import Graphs, Step, first_wait
from tandem.kernels.segments import FIRST_SLOT
from tandem.model.arithmetic import inexact_modules
from tandem.model.cache import Cache
from tandem.model.exact.experts import experts_of
from tandem.model.expert_trials import fixed_routing, small_mixture
from tandem.model.fixed_inputs import FixedInputs
from tandem.model.packing import PackedBatch, pages_for, sampled_ids
from tandem.model.policy import Backend, Policy
from tandem.model.rounding import RoundedWeights
from tandem.types import Tokens, TrainRow, Tree

TOLERANCE = 1e-4  # on the relative error of the logits; float32 rounding is about 1e-6
SAMPLE_TOKENS = 4
SHORT_PROMPT = 5
LONG_PROMPT = 40  # for a model on its own attention, which may choose among tokens once there are enough
DEVICE_PROMPT = KEY_SEGMENT + 14  # two segments of keys, and the matrix tiles of training as well as those of decoding
GRAPH_SLOTS = 16  # as in the generator's smallest graph
MANY_SLOTS = 320  # as in one with larger matrix tiles, in which siblings read their prompt together
WATCHED_NUMBERS = 2**23  # of the weights whose gradients are compared


def trial_policy(model: Any, backend: Backend) -> Policy:
    """A policy for trial passes. On a GPU it recomputes each layer, or it would keep a cast copy of every weight."""
    return Policy(model, backend, activation_checkpointing=next(model.parameters()).is_cuda)


def weights_to_watch(model: Any) -> list[Tensor]:
    """The smaller trained weights of the first layer that has any, with at least one matrix if it has one."""
    trained = ([weight for weight in layer.parameters() if weight.requires_grad] for layer in _layers(model))
    chosen: list[Tensor] = []
    for weight in sorted(next(filter(None, trained), []), key=Tensor.numel):
        has_matrix = any(other.ndim > 1 for other in chosen)
        if has_matrix and sum(map(Tensor.numel, [*chosen, weight])) > WATCHED_NUMBERS:
            break
        chosen.append(weight)
    return chosen


def _layers(model: Any) -> list[nn.Module]:
    decoder = model.get_decoder()
    return [module for module in decoder.modules() if isinstance(module, GradientCheckpointingLayer)] or [decoder]


@torch.no_grad()
def transformers_logits(model: Any, row: TrainRow, **inputs: Any) -> Tensor:
    """Compute the logits for a row's tokens with the unmodified model."""
    ids = torch.tensor([row.prompt.ids + row.ids[:-1]], device=model.device)
    return model(input_ids=ids, use_cache=False, **inputs).logits[0, len(row.prompt) - 1 :].float()


@torch.no_grad()
def with_inexact_modules(model: Any, backend: Backend) -> Backend:
    """Tell an exact backend which modules do arithmetic between their children, as a pass on stock operations shows."""
    policy = Policy(model, Backend(stock, True, backend.transform))
    tree = _random_tree(policy, SHORT_PROMPT)
    return replace(backend, inexact=inexact_modules(model, lambda: policy.hidden_states([tree])))


def check_against_transformers(policy: Policy) -> None:
    """Compare training, decoding and which tokens see which with `transformers`, in float32, where any fault shows."""
    model = policy.model
    backend = policy.backend
    tree = _random_tree(policy, SHORT_PROMPT if backend.packed else LONG_PROMPT)
    expected = torch.cat([transformers_logits(model, row) for row in tree])
    if not expected.isfinite().all():
        raise Unsupported("its logits are not finite, so its weights may be damaged")
    trained = policy.logits(_isolated_hidden_states(policy, tree))
    compare("logits", backend.transform(trained), expected, "transformers")
    decoded = _decode(policy, tree)
    compare("decoded logits", backend.transform(decoded), expected, "transformers")
    _same_bits(policy, "decoding and a whole forward pass", decoded, trained)


def check_on_device(policy: Policy, watched: Sequence[Tensor]) -> None:
    """Check GPU kernels in the run's own type: about as close to float32 as PyTorch's, and exact if they say so.

    That covers the logits, the gradients of the embeddings and of the `watched` weights, and replayed decode steps.
    """
    tree = _random_tree(policy, DEVICE_PROMPT)
    with fixed_routing(policy.model), _adapters_in_effect(policy.model), _window_in_effect(policy.model, tree):
        _check_against_float32(policy, tree, watched)
    if experts_of(policy.model):
        _check_experts(policy, tree)


def _check_experts(policy: Policy, tree: Tree) -> None:
    """Check the experts' kernels and the routing, which a pass with fixed routes does not reach."""
    backend = policy.backend
    found = small_mixture(backend.kernels, backend.dtype, policy.device)
    for name, expected in small_mixture(stock, torch.float32, policy.device).items():
        compare(name, found[name], expected, "float32", _slack(backend))
    if backend.kernels.EXACT:
        with torch.no_grad():
            logits = policy.logits(policy.hidden_states([tree]))
        _same_bits(policy, "routing in decoding and in a whole pass", _decode(policy, tree, GRAPH_SLOTS), logits)


def _slack(backend: Backend) -> float:
    return 10 * TOLERANCE if backend.dtype == torch.float32 else 0.02


def _check_against_float32(policy: Policy, tree: Tree, watched: Sequence[Tensor]) -> None:
    plain = Backend(stock, True, policy.backend.transform)
    expected = _logits_and_gradients(trial_policy(policy.model, plain), tree, watched)
    rounded = _logits_and_gradients(
        trial_policy(policy.model, replace(plain, dtype=policy.backend.dtype)), tree, watched
    )
    limits = {name: 4 * _error(rounded[name], expected[name]) + _slack(policy.backend) for name in expected}

    found = _logits_and_gradients(policy, tree, watched)
    for name in expected:
        compare(name, found[name], expected[name], "float32", limits[name])
    # One layer reads rounded copies of its weights from here on, as all do in a run. More might not fit.
    copies = RoundedWeights(_layers(policy.model)[0], policy.backend.dtype, policy.backend.kernels)
    for slots in {GRAPH_SLOTS, MANY_SLOTS}:
        with copies.decoding():
            decoded = _decode(policy, tree, slots)
        compare("decoded logits", decoded, expected["logits"], "float32", limits["logits"])
        _same_bits(policy, "decoding and a whole forward pass", decoded, found["logits"])
    if policy.backend.kernels.EXACT:
        with copies.training():
            second = _logits_and_gradients(policy, tree, watched)
        for name, again in second.items():
            _same_bits(policy, f"the {name} of two passes", found[name], again)
        _check_sampler(policy, decoded)


def _check_sampler(policy: Policy, logits: Tensor) -> None:
    """Check the draw itself, because a wrong token with its right log-probability would show no gap."""
    kernels = policy.backend.kernels
    transform = policy.backend.transform
    rows, size = logits.shape
    # A few likely tokens all over the vocabulary, so that rounding cannot move a draw to the next token.
    peaked = torch.full((rows, size), -30.0)
    peaked[:, torch.linspace(0, size - 1, rows).long()] = torch.arange(rows).sin()
    peaked = (peaked / transform.scale).to(logits)
    ones = torch.ones(rows)
    plain = Draws((torch.arange(rows) + 0.5) / rows, ones * 0.7, ones, torch.zeros(rows, dtype=torch.int64))
    for draws in (
        replace(plain, filtered=False),
        replace(plain, top_p=ones * 0.7),
        replace(plain, top_k=plain.top_k + 3),
    ):
        if not torch.equal(*(each.sample(peaked.clone(), transform, draws)[0] for each in (kernels, stock))):
            raise Unsupported("the sampler chose other tokens than PyTorch does")
    tokens, logprobs, _ = kernels.sample(logits.clone(), transform, plain)
    _same_bits(policy, "sampling and scoring", logprobs, kernels.token_logprobs(logits.clone(), tokens, transform, 0.7))


@contextmanager
def _adapters_in_effect(model: Any) -> Iterator[None]:
    """Give new adapters random values for the block. Their zeros would hide any fault in their products."""
    new = [weight.detach() for name, weight in model.named_parameters() if "lora_B" in name and not weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in new:
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.02)
        yield
    finally:
        for weight in new:
            weight.zero_()


@contextmanager
def _window_in_effect(model: Any, tree: Tree) -> Iterator[None]:
    """Narrow a sliding window for the block, if it is so wide that it would hide none of the tree."""
    config = model.config.get_text_config()
    window = vars(config).get("sliding_window")
    if not isinstance(window, int) or window < len(tree[0].prompt):
        yield
        return
    config.sliding_window = len(tree[0].prompt) // 2 + 1
    try:
        yield
    finally:
        config.sliding_window = window


def _random_tree(policy: Policy, prompt_tokens: int) -> Tree:
    """Make a prompt with two samples. It has a padding token, which some models leave out when they count positions."""
    config = policy.model.config.get_text_config()
    length = max(2, min(prompt_tokens, (policy.context or 2**20) - 2 * SAMPLE_TOKENS))
    generator = torch.Generator().manual_seed(0)
    prompt, *samples = torch.randint(config.vocab_size, (3, length + SAMPLE_TOKENS), generator=generator).tolist()
    if isinstance(padding := getattr(config, "pad_token_id", None), int) and 0 <= padding < config.vocab_size:
        prompt[1] = padding
    return [TrainRow(Tokens(prompt[:length]), ids[:SAMPLE_TOKENS]) for ids in samples]


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected).norm() / expected.norm().clamp(min=1e-12))


def compare(what: str, actual: Tensor, expected: Tensor, reference: str, tolerance: float = TOLERANCE) -> None:
    """Raise `Unsupported` if the relative error is over the tolerance."""
    if not (error := _error(actual, expected)) <= tolerance:
        raise Unsupported(f"its {what} came out {error:.1e} away from those of {reference}")


def _same_bits(policy: Policy, what: str, first: Tensor, second: Tensor) -> None:
    if policy.backend.kernels.EXACT and not torch.equal(first, second):
        raise Unsupported(f"{what} gave different bits")


@contextmanager
def _tracked_embeddings(policy: Policy) -> Iterator[list[Tensor]]:
    embeddings: list[Tensor] = []

    def track(_: Any, __: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with torch.enable_grad(), policy.model.get_input_embeddings().register_forward_hook(track):
        yield embeddings


def _isolated_hidden_states(policy: Policy, tree: Tree) -> Tensor:
    """The hidden states, once a gradient has shown that a token depends on no sibling and on no later token."""
    with _tracked_embeddings(policy) as embeddings:
        hidden = policy.hidden_states([tree])
        (influence,) = torch.autograd.grad(hidden[SAMPLE_TOKENS + 1].sin().sum(), embeddings[-1])
    influential = influence[0].abs().amax(-1).nonzero()[:, 0].tolist()
    own_token = len(influence[0]) - (SAMPLE_TOKENS - 1)
    if not set(influential) <= {*range(len(tree[0].prompt.ids)), own_token}:
        raise Unsupported("a token is influenced by tokens that it must not see")
    return hidden.detach()


def _logits_and_gradients(policy: Policy, tree: Tree, watched: Sequence[Tensor]) -> dict[str, Tensor]:
    """The results of a forward and a backward pass, by what a message calls them."""
    with _tracked_embeddings(policy) as embeddings, _training(watched) as gradients:
        logits = policy.logits(policy.hidden_states([tree]))
        tokens = sampled_ids([tree]).to(policy.device)
        policy.backend.kernels.token_logprobs(logits.clone(), tokens, policy.backend.transform, 1.0).sum().backward()
    assert embeddings[-1].grad is not None
    results = {"logits": logits.detach(), "gradients": embeddings[-1].grad}
    # Apart, or the larger of the two kinds would hide a fault in the other.
    for name, is_matrix in (("matrices' gradients", True), ("norms' and biases' gradients", False)):
        if parts := [gradient.flatten().float() for gradient in gradients if (gradient.ndim > 1) == is_matrix]:
            results[name] = torch.cat(parts)
    return results


@contextmanager
def _training(weights: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Give frozen weights gradients of zero, to which a backward pass adds as it does in an update."""
    earlier = [weight.grad for weight in weights]
    gradients = [torch.zeros_like(weight) for weight in weights]
    try:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.requires_grad_().grad = gradient
        yield gradients
    finally:
        for weight, before in zip(weights, earlier, strict=True):
            weight.requires_grad_(False).grad = before


def _decode(policy: Policy, tree: Tree, slots: int | None = None) -> Tensor:
    """Compute the logits of all the samples as the generator would. With `slots`, from a CUDA graph of that size."""
    *trunk, last = tree[0].prompt.ids
    steps = list(zip(*([last, *row.ids[:-1]] for row in tree), strict=True))  # each has a token for each sample
    if policy.backend.packed:
        logits = list(_decode_packed(policy, trunk, steps, slots))
    else:
        own_cache: dict[str, Any] = {}
        inputs = [torch.tensor([tree[0].prompt.ids] * len(tree)), *torch.tensor(steps[1:])[:, :, None]]
        logits = [policy.decode_unpacked(ids, own_cache) for ids in inputs]
    return torch.stack(logits, dim=1).flatten(0, 1)


def _decode_packed(
    policy: Policy, trunk: list[int], steps: list[tuple[int, ...]], slots: int | None
) -> Iterator[Tensor]:
    count = len(steps[0])
    replayed = slots is not None and policy.backend.cuda_graphs
    shared_pages = pages_for(len(trunk))
    pages = [*reversed(range(shared_pages + count))]  # out of order, as in a cache that has been in use
    cache = Cache(policy.backend.kernels, len(pages) * PAGE_SIZE + 1, FIRST_SLOT + 1 + count)
    max_length = min((shared_pages + 1) * PAGE_SIZE, policy.context or 2**20)
    inputs = FixedInputs(policy, cache, slots or count, max_length)
    resident_step = None
    for done, tokens in enumerate(steps):
        packed = PackedBatch(pages=pages)
        if not done:
            packed.extend(trunk, own_start=0, target=FIRST_SLOT)
        for index, token in enumerate(tokens):
            packed.outputs.append(len(packed))
            own_start, slot = (shared_pages + index) * PAGE_SIZE, FIRST_SLOT + 1 + index
            source = slot if done else FIRST_SLOT
            packed.extend([token], own_start=own_start, done=done, shared=range(len(trunk)), source=source, target=slot)
        if not done or not runs_on_device(policy.backend.kernels):
            logits = policy.decode(packed, cache)
        else:
            with torch.inference_mode():
                resident_step = resident_step or _resident_step(inputs, logits, replayed)
                inputs.load(packed)
                resident_step()
        yield logits.clone()


def _resident_step(inputs: FixedInputs, logits: Tensor, replayed: bool) -> Step:
    """Return a decode step that leaves its result in `logits`. The slots are idle while it is recorded."""

    def step() -> None:
        logits.copy_(inputs.logits()[: len(logits)])

    device = inputs.policy.device
    if not replayed or first_wait(step, device):  # the generator, too, will do without graphs
        return step
    return Graphs(device).run_and_capture(step)
