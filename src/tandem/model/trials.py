"""Trial passes over a few tokens. Each raises `Unsupported` if a way of running a model gives wrong answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tandem.errors import Unsupported
from tandem.kernels import PAGE_SIZE, Draws, KeySpans, runs_on_device, stock
from tandem.model.attention import KVCache
from tandem.model.packing import PackedBatch, sampled_ids
from tandem.model.policy import Mode, Policy
from tandem.types import Group, Prompt, Sample

TOLERANCE = 1e-4  # on the relative error of the logits; float32 rounding is about 1e-6
SAMPLE_TOKENS = 4
SHORT_PROMPT = 5
LONG_PROMPT = 40  # for a model on its own attention, which may choose among tokens once there are enough
DEVICE_PROMPT = 270  # several blocks of keys, and the matrix tiles of training as well as those of decoding


@torch.no_grad()
def transformers_logits(model: Any, prompt: Prompt, sample: Sample) -> Tensor:
    """Compute the logits for a sample's tokens with the unmodified model."""
    ids = torch.tensor([prompt.ids + sample.ids[:-1]], device=model.device)
    return model(input_ids=ids, use_cache=False).logits[0, len(prompt.ids) - 1 :].float()


def check_against_transformers(policy: Policy) -> None:
    """Compare training, decoding and which tokens see which with `transformers`, in float32, where any fault shows."""
    model = policy.model
    mode = policy.mode
    if mode.packed and getattr(model, "_is_stateful", False):
        raise Unsupported("it has recurrent layers, which would leak between packed samples")
    group = _random_group(policy, SHORT_PROMPT if mode.packed else LONG_PROMPT)
    expected = torch.cat([transformers_logits(model, group.prompt, sample) for sample in group.samples])
    if not expected.isfinite().all():
        raise Unsupported("its logits are not finite, so its weights may be damaged")
    trained = policy.logits(_isolated_hidden_states(policy, group))
    _compare("logits", mode.transform(trained), expected, "transformers", TOLERANCE)
    decoded = _decode(policy, group)
    _compare("decoded logits", mode.transform(decoded), expected[:SAMPLE_TOKENS], "transformers", TOLERANCE)
    _same_bits(policy, "decoding and a whole forward pass", decoded, trained[:SAMPLE_TOKENS])


def check_on_device(policy: Policy) -> None:
    """Check GPU kernels in the run's own type: about as close to float32 as PyTorch's, and exact if they say so."""
    group = _random_group(policy, DEVICE_PROMPT)
    plain = Mode(stock, True, policy.mode.transform)
    expected = _logits_and_gradient(Policy(policy.model, plain), group)
    rounded = _logits_and_gradient(Policy(policy.model, replace(plain, dtype=policy.mode.dtype)), group)
    slack = 10 * TOLERANCE if policy.mode.dtype == torch.float32 else 0.02
    logits_limit, gradient_limit = (4 * _error(*pair) + slack for pair in zip(rounded, expected, strict=True))

    logits, gradient = _logits_and_gradient(policy, group)
    decoded = _decode(policy, group)
    _compare("logits", logits, expected[0], "float32", logits_limit)
    _compare("gradients", gradient, expected[1], "float32", gradient_limit)
    _compare("decoded logits", decoded, expected[0][:SAMPLE_TOKENS], "float32", logits_limit)
    _same_bits(policy, "decoding and a whole forward pass", decoded, logits[:SAMPLE_TOKENS])
    if policy.mode.kernels.EXACT:
        _same_bits(policy, "two backward passes", gradient, _logits_and_gradient(policy, group)[1])
        _check_sampler(policy, decoded)


def _check_sampler(policy: Policy, logits: Tensor) -> None:
    kernels = policy.mode.kernels
    transform = policy.mode.transform
    ones = torch.ones(SAMPLE_TOKENS)
    draws = Draws(torch.tensor([0.13, 0.41, 0.63, 0.93]), ones * 0.7, ones, torch.tensor([1, 3, 3, 3]))
    tokens, logprobs, _ = kernels.sample(logits.clone(), transform, draws)
    if not torch.equal(tokens, stock.sample(logits, transform, draws)[0]):
        raise Unsupported("the sampler chose other tokens than PyTorch does")
    _same_bits(policy, "sampling and scoring", logprobs, kernels.token_logprobs(logits.clone(), tokens, transform, 0.7))


def _random_group(policy: Policy, prompt_tokens: int) -> Group:
    """Its prompt has a padding token, as a sample may: some models leave those out when they count positions."""
    config = policy.model.config.get_text_config()
    length = max(2, min(prompt_tokens, (policy.context or 2**20) - 2 * SAMPLE_TOKENS))
    generator = torch.Generator().manual_seed(0)
    prompt, *samples = torch.randint(config.vocab_size, (3, length + SAMPLE_TOKENS), generator=generator).tolist()
    if isinstance(padding := getattr(config, "pad_token_id", None), int) and 0 <= padding < config.vocab_size:
        prompt[1] = padding
    return Group(Prompt(prompt[:length], ""), [Sample(ids[:SAMPLE_TOKENS], [], "length") for ids in samples])


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected).norm() / expected.norm().clamp(min=1e-12))


def _compare(what: str, actual: Tensor, expected: Tensor, reference: str, tolerance: float) -> None:
    if not (error := _error(actual, expected)) <= tolerance:
        raise Unsupported(f"its {what} came out {error:.1e} away from those of {reference}")


def _same_bits(policy: Policy, what: str, first: Tensor, second: Tensor) -> None:
    if policy.mode.kernels.EXACT and not torch.equal(first, second):
        raise Unsupported(f"{what} gave different bits")


@contextmanager
def _tracked_embeddings(policy: Policy) -> Iterator[list[Tensor]]:
    embeddings: list[Tensor] = []

    def track(_: Any, __: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with torch.enable_grad(), policy.model.get_input_embeddings().register_forward_hook(track):
        yield embeddings


def _isolated_hidden_states(policy: Policy, group: Group) -> Tensor:
    """The hidden states, once a gradient has shown that a token depends on no sibling and on no later token."""
    with _tracked_embeddings(policy) as embeddings:
        hidden = policy.hidden_states([group])
        (influence,) = torch.autograd.grad(hidden[SAMPLE_TOKENS + 1].sin().sum(), embeddings[-1])
    influential = influence[0].abs().amax(-1).nonzero()[:, 0].tolist()
    own_token = len(influence[0]) - (SAMPLE_TOKENS - 1)
    if not set(influential) <= {*range(len(group.prompt.ids)), own_token}:
        raise Unsupported("a token is influenced by tokens that it must not see")
    return hidden.detach()


def _logits_and_gradient(policy: Policy, group: Group) -> tuple[Tensor, Tensor]:
    with _tracked_embeddings(policy) as embeddings:
        logits = policy.logits(policy.hidden_states([group]))
        tokens = sampled_ids([group]).to(policy.device)
        logprobs = policy.mode.kernels.token_logprobs(logits.clone(), tokens, policy.mode.transform, 1.0)
        return logits.detach(), torch.autograd.grad(logprobs.sum(), embeddings[-1])[0]


def _decode(policy: Policy, group: Group) -> Tensor:
    """The logits of the first sample, as the generator would come to them."""
    prompt = group.prompt.ids
    completion = group.samples[0].ids
    if not policy.mode.packed:
        own_cache: dict[str, Any] = {}
        steps = [prompt, *([token] for token in completion[:-1])]
        return torch.cat([policy.decode_unpacked(torch.tensor([ids]), own_cache) for ids in steps])
    pages = [*reversed(range(len(prompt) // PAGE_SIZE + 2))]  # out of order, as in a cache that has been in use
    cache = KVCache(len(pages) * PAGE_SIZE)
    trunk = range(len(prompt) - 1)
    packed = PackedBatch(pages=pages)
    packed.extend(prompt[:-1], own_start=0)
    logits = []
    for done, token in enumerate([prompt[-1], *completion[:-1]]):
        packed.outputs.append(len(packed))
        packed.extend([token], own_start=len(prompt), done=done, shared=trunk)
        if done and runs_on_device(policy.mode.kernels):
            parts = (packed.ids, packed.positions, packed.rows, packed.bounds, pages)
            ids, positions, rows, bounds, table = (torch.tensor(part, device=policy.device) for part in parts)
            spans = KeySpans(bounds, resident=True, reach=len(prompt) + done, pages=table)
            logits.append(policy.decode_resident(ids, positions, spans.cache_rows(rows), spans, cache))
        else:
            logits.append(policy.decode(packed, cache))
        packed = PackedBatch(pages=pages)
    return torch.cat(logits)
