"""The `model` stage of `gpu_check.py`: samples and gradients, against themselves and against plain transformers."""

from collections.abc import Iterator
from typing import Any

import torch
from harness import generate_all
from torch import Tensor

from tandem.config.generator import GeneratorConfig
from tandem.config.model import ModelConfig
from tandem.engine.completion import Stops
from tandem.engine.engine import engine_for
from tandem.model import loading
from tandem.model.policy import Policy
from tandem.model.selfcheck import choose_backend
from tandem.turns import tree_of
from tandem.types import Request, Sampling, Tokens, Tree, flatten

Finding = tuple[str, object, str, bool]  # the check, its result, the target, whether it passed
TEMPERATURE = 0.8


def check(work: Any) -> Iterator[Finding]:
    model = loading.prepare(loading.load_model(ModelConfig(name=work.model)))
    for kernels in ("exact", "stock"):
        # Not "exact", which would refuse to go on: the findings are wanted most when something is wrong.
        config = ModelConfig(name=work.model, dtype=work.dtype, kernels="auto" if kernels == "exact" else kernels)
        policy = Policy(model, choose_backend(model, config))
        taken = policy.backend.kernels.__name__.rpartition(".")[2]
        wanted = {"exact": ("gpu", "cpu"), "stock": ("flash", "stock")}[kernels][
            : 1 if torch.cuda.is_available() else 2
        ]
        yield f"Kernels after the start-up check, {kernels}", taken, " or ".join(wanted), taken in wanted
        yield from ((f"{name}, {kernels}", *rest) for name, *rest in _check_policy(policy, work))


def _check_policy(policy: Policy, work: Any) -> Iterator[Finding]:
    sampling, prompts = Sampling(work.new_tokens, TEMPERATURE, top_p=0.95), work.prompt_ids(work.lengths)
    prompts[0] = prompts[0][: 1 + len(prompts[0]) // 3]  # it ends inside a block of keys
    requests = [Request(Tokens(ids), work.samples, seed, sampling) for seed, ids in enumerate(prompts)]

    def generate(requests: list[Request], **settings: Any) -> list[Tree]:
        samples = generate_all(engine_for(policy, Stops(frozenset(), None), GeneratorConfig(**settings)), requests)
        return list(map(tree_of, samples))

    groups = generate(requests)
    if policy.device.type == "cuda":
        before, processed = torch.cuda.memory_allocated(), []
        with policy.model.get_input_embeddings().register_forward_hook(lambda *_: processed.append(1)):
            generate(requests)
        kept = torch.cuda.memory_allocated() - before
        yield f"Passes from Python for {work.new_tokens} tokens", len(processed), "under 10", len(processed) < 10
        yield "Memory that generation keeps", f"{kept / 1e6:.0f} MB", "under 1 MB", kept < 1e6

    expected = _gradient(policy.model, _plain_logprobs(policy.model, groups, torch.float32))
    rounding = _error(_gradient(policy.model, _plain_logprobs(policy.model, groups, policy.backend.dtype)), expected)
    gradient = _gradient(policy.model, policy.logprobs(groups, TEMPERATURE))
    error, limit = _error(gradient, expected), max(2 * rounding, 1e-5)
    yield "Gradient against transformers in float32", f"{error:.1e}", f"under {limit:.1e}", error < limit
    if policy.backend.kernels.EXACT:
        again = _gradient(policy.model, policy.logprobs(groups, TEMPERATURE))
        yield _identical("The gradient twice", torch.equal(gradient, again))
        alone, together = (
            [(sample.ids, sample.logprobs) for sample in flatten(found)]
            for found in (generate(requests[:1], max_batch_size=max(1, work.samples // 2 - 1)), groups[:1])
        )
        yield _identical("Samples in another batch", alone == together)


def _identical(name: str, same: bool) -> Finding:
    return name, "identical" if same else "different", "identical", same


def _plain_logprobs(model: Any, groups: list[Tree], dtype: torch.dtype) -> Iterator[Tensor]:
    for prompt, sample in ((row.prompt.ids, row.ids) for row in flatten(groups)):
        ids = torch.tensor([prompt + sample[:-1]], device=model.device)
        with torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            logits = model(input_ids=ids, use_cache=False, logits_to_keep=len(sample)).logits[0]
        yield (logits.float() / TEMPERATURE).log_softmax(-1)[range(len(sample)), sample]


def _gradient(model: Any, logprobs: Tensor | Iterator[Tensor]) -> Tensor:
    """Of the sum of the log-probabilities, which may come a sample at a time."""
    model.zero_grad()
    for part in [logprobs] if isinstance(logprobs, Tensor) else logprobs:
        part.sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
