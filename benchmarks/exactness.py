"""The tests' claims about exactness, measured on a real model instead of a tiny one."""

import argparse
import hashlib
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from harness import MODEL, machine
from quickstart import RECIPE
from step_time import varied

import tandem
from tandem.algorithm.updates import updates_of
from tandem.model.selfcheck import transformers_logprobs
from tandem.run.start import open_sampler
from tandem.system.threads import threads
from tandem.trainer.update import Trainer
from tandem.types import flatten, trees_of

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import gradient_of, padded_logprobs, relative_error

BATCHES = [(1, 1, 1.0), (7, 2, 0.6), (64, 3, 1.5), (257, 2, 0.8), (33, 5, 1.0)]  # samples, threads, temperature


def largest_gap(first, second) -> float:
    return max(abs(a - b) for sample in second for a, b in zip(first[sample], second[sample], strict=True))


def compare_log_probabilities(session, sampler) -> None:
    for samples, count, temperature in BATCHES:
        sampling = replace(sampler.sampling, max_new_tokens=8, temperature=temperature)
        with threads(count):
            (group,) = sampler.generate([session.train_prompts[samples]], samples, sampling, ()).groups
            (tree,) = trees_of([group])
            trainer = session.learner.policy.row_logprobs([tree], temperature, 500)
        gap = largest_gap({row: row.logprobs["sampler"] for row in tree}, trainer)
        plain = transformers_logprobs(session.learner.policy.model, [tree[:16]], temperature)
        error = largest_gap(trainer, plain)
        print(f"batch {samples}, {count} threads, T {temperature}: gap {gap}; against transformers {error:.1e}")


def compare_gradients(session, sampler) -> None:
    model = session.learner.policy.model
    groups = sampler.generate([session.train_prompts[0], session.train_prompts[1]], 4, sampler.sampling, ()).groups
    samples = flatten(trees_of(groups))
    for index, sample in enumerate(samples):
        sample.advantages = [index % 4 - 1.5] * sample.length

    def padded_gradient(dtype: torch.dtype) -> torch.Tensor:
        """PyTorch's float32 log-softmax loses the tail of a large vocabulary, so it is run in float64 too."""
        model.zero_grad()
        with model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits.to(dtype)):
            terms = zip(samples, padded_logprobs(model, trees_of(groups), 1.0), strict=True)
        total = sum(-sample.advantages[0] * values.sum() for sample, values in terms)
        (total / sum(len(sample.ids) for sample in samples)).backward()
        return gradient_of(model)

    single, double = padded_gradient(torch.float32), padded_gradient(torch.float64)
    print(f"padded gradient, float32 log-softmax against float64: {relative_error(single, double):.1e}")
    for budget in (1, 110, 4096):
        algorithm = session.config.algorithm
        (update,) = updates_of(groups, algorithm, session.config.rollout.max_new_tokens, version=0)
        model.zero_grad(set_to_none=False)
        Trainer(session.learner.policy, algorithm, 1.0, budget, is_exact=True, is_builtin_engine=True).backward(update)
        errors = [relative_error(gradient_of(model), expected) for expected in (double, single)]
        print(f"micro_batch_tokens {budget}: gradient against float64 {errors[0]:.1e}, float32 {errors[1]:.1e}")


def compare_weights(config: tandem.Config) -> None:
    for count in (1, 2, 5):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"run.dir": folder, "run.threads": count, "run.steps": 2, "rollout.prompts_per_step": 2}
            result = tandem.train(tandem.load_config(config, settings | {"rollout.group_size": 4}), rewards=varied)
            digest = hashlib.sha256((result.model_dir / "model.safetensors").read_bytes()).hexdigest()
        print(f"{count} threads: final weights {digest[:16]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    model = {"model.name": arguments.model, "model.dtype": arguments.dtype}
    config = tandem.load_config(RECIPE, model | {"data.eval": None, "generator.max_batch_size": 257})
    print(machine())
    with open_sampler(config, needs="train") as (session, sampler):
        compare_log_probabilities(session, sampler)
        compare_gradients(session, sampler)
    compare_weights(config)


if __name__ == "__main__":
    main()
