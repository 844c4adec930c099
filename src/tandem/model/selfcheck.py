"""Chooses how to run a model: the fastest way that gives the same answers as unmodified `transformers`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tandem.config.schema import ModelConfig
from tandem.errors import InputError
from tandem.kernels import LogitTransform, stock
from tandem.model.attention import KVCache
from tandem.model.errors import Unsupported
from tandem.model.packing import Layout
from tandem.model.policy import Mode, Policy
from tandem.rollout import Group, Prompt, Sample

logger = logging.getLogger(__name__)

TOLERANCE = 1e-4  # on the relative error of the logits; float32 rounding is about 1e-6
PROMPT_TOKENS, SAMPLE_TOKENS = 5, 4


def choose_mode(model: Any, config: ModelConfig) -> Mode:
    """Try exact kernels, then stock ones, then stock ones without packing. Says once what was given up, and why."""
    on_cpu = next(model.parameters()).is_cpu
    bfloat16 = config.dtype == "bfloat16" or (config.dtype == "auto" and not on_cpu)
    try:
        with _probing(model):
            transform = _find_logit_transform(model)
            modes = [Mode(stock, True, transform), Mode(stock, False, transform)]
            obstacle = None if config.kernels == "stock" else "the exact kernels are for float32 on a CPU"
            if config.kernels != "stock" and on_cpu and not bfloat16:
                from tandem.kernels import cpu  # Numba is slow to import

                modes.insert(0, Mode(cpu, True, transform))
            mode, obstacle = _first_that_passes(model, modes, obstacle)
    except Unsupported as reason:
        raise InputError(
            f"model.name: {config.name} ({type(model).__name__}) cannot be run correctly: {reason}. "
            "Choose a decoder-only language model."
        ) from None
    if config.kernels == "exact" and not mode.kernels.EXACT:
        raise InputError(f'model.kernels: {config.name} cannot run on exact kernels: {obstacle}. Set it to "auto".')
    if obstacle and not mode.kernels.EXACT:
        logger.warning(
            f"{config.name} runs {'' if mode.packed else 'unpacked, '}on stock operations: {obstacle}. "
            "Results will vary with batch shape and threads; logprob_gap/max reports the difference."
        )
    return replace(mode, dtype=torch.bfloat16 if bfloat16 else torch.float32)


def transformers_logprobs(model: Any, groups: Sequence[Group], temperature: float) -> dict[Sample, list[float]]:
    """From the unmodified model, run on each sample alone."""
    found = {}
    for group in groups:
        for sample in group.samples:
            logprobs = (_transformers_logits(model, group.prompt, sample) / temperature).log_softmax(-1)
            found[sample] = logprobs[range(len(sample.ids)), sample.ids].tolist()
    return found


@torch.no_grad()
def _transformers_logits(model: Any, prompt: Prompt, sample: Sample) -> Tensor:
    ids = torch.tensor([prompt.ids + sample.ids[:-1]], device=model.device)
    return model(input_ids=ids, use_cache=False).logits[0, len(prompt.ids) - 1 :].float()


def _first_that_passes(model: Any, modes: list[Mode], obstacle: str | None) -> tuple[Mode, str | None]:
    ids = torch.randint(
        model.config.get_text_config().vocab_size, (3, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0)
    ).tolist()
    group = Group(Prompt(ids[0], ""), [Sample(row[:SAMPLE_TOKENS], [], "length") for row in ids[1:]])
    expected = torch.cat([_transformers_logits(model, group.prompt, sample) for sample in group.samples])
    if not expected.isfinite().all():
        raise Unsupported("its logits are not finite, so its weights may be damaged")
    for mode in modes:
        try:
            _check(Policy(model, mode), group, expected)
            return mode, obstacle
        except Unsupported as reason:
            obstacle = str(reason)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            obstacle = f"a trial pass raised {type(error).__name__}: {error}"
    raise Unsupported(obstacle)


def _check(policy: Policy, group: Group, expected: Tensor) -> None:
    def compare(logits: Tensor, reference: Tensor) -> None:
        error = (policy.mode.transform(logits) - reference).norm() / reference.norm().clamp(min=1e-12)
        if not error <= TOLERANCE:
            raise Unsupported(f"its logits came out {float(error):.1e} away from those of transformers")

    if policy.mode.packed and getattr(policy.model, "_is_stateful", False):
        raise Unsupported("it has recurrent layers, which would leak between packed samples")
    trained = policy.logits(_isolated_hidden_states(policy, group))
    compare(trained, expected)
    decoded = _decode(policy, group.prompt.ids, group.samples[0].ids)
    compare(decoded, expected[:SAMPLE_TOKENS])
    if policy.mode.kernels.EXACT and not torch.equal(decoded, trained[:SAMPLE_TOKENS]):
        raise Unsupported("decoding and a whole forward pass gave different bits")


def _isolated_hidden_states(policy: Policy, group: Group) -> Tensor:
    """The hidden states, once a gradient has shown that a token depends on no sibling and on no later token."""
    embeddings: list[Tensor] = []

    def track(_: Any, __: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with torch.enable_grad(), policy.model.get_input_embeddings().register_forward_hook(track):
        hidden = policy.hidden_states([group])
        (influence,) = torch.autograd.grad(hidden[SAMPLE_TOKENS + 1].sin().sum(), embeddings[-1])
    influential = influence[0].abs().amax(-1).nonzero()[:, 0].tolist()
    own_token = len(influence[0]) - (SAMPLE_TOKENS - 1)
    if not set(influential) <= {*range(PROMPT_TOKENS), own_token}:
        raise Unsupported("a token is influenced by tokens that it must not see")
    return hidden.detach()


def _decode(policy: Policy, prompt: list[int], completion: list[int]) -> Tensor:
    steps, logits, done = [prompt, *([token] for token in completion[:-1])], [], 0
    cache, own_cache = KVCache(len(prompt) + len(completion)), dict[str, Any]()
    for ids in steps:
        layout = Layout(outputs=[len(ids) - 1])
        layout.extend(ids, own_start=0, done=done)
        done += len(ids)
        packed = policy.mode.packed
        logits.append(
            policy.decode(layout, cache) if packed else policy.decode_unpacked(torch.tensor([ids]), own_cache)
        )
    return torch.cat(logits)


def _find_logit_transform(model: Any) -> LogitTransform:
    """Put known values in place of the head's output, and see what the model makes of them."""
    head = model.get_output_embeddings()
    if head is None:
        raise Unsupported("it has no language-model head")
    given: list[Tensor] = []

    def substitute(_: Any, __: Any, output: Tensor) -> Tensor:
        given.append(torch.linspace(-60, 60, output.shape[-1], device=output.device))
        given[0][:2] = given[0].new_tensor([2.0**-20, 2.0**40])
        return given[0].expand_as(output).clone()

    with head.register_forward_hook(substitute):
        logits = model(input_ids=torch.zeros(1, 2, dtype=torch.int64, device=model.device), use_cache=False).logits[
            0, 0
        ]
    if not given:
        raise Unsupported("it does not call its language-model head")
    slope, ceiling = float(logits[0]) * 2.0**20, float(logits[1])
    transform = LogitTransform(float(f"{slope:.6g}"), ceiling) if ceiling < 2.0**20 else LogitTransform(slope)
    if logits.shape != given[0].shape or not torch.allclose(transform(given[0]), logits, rtol=1e-5, atol=1e-5):
        raise Unsupported("it changes its logits in a way that is neither a scale nor a soft cap")
    return transform


@contextmanager
def _probing(model: Any) -> Iterator[None]:
    """No dropout, and no gradients for the weights."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.eval().requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
