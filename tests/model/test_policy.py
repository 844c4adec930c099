import copy
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tandem.config.model import ModelConfig
from tandem.model import head
from tandem.model.loading import load_model, prepare
from tandem.model.packing import deal, micro_batches, pack
from tandem.model.policy import Policy
from tandem.types import flatten
from tests import preloaded
from tests.support import (
    gradient_of,
    padded_logprobs,
    policy_of,
    random_trees,
    relative_error,
    save_tiny_model,
    tiny_model,
)

shapes = st.lists(
    st.tuples(st.integers(1, 30), st.lists(st.integers(1, 20), min_size=1, max_size=6)), min_size=1, max_size=5
)


@given(shapes, st.integers(1, 150))
def test_micro_batches_hold_each_sample_once_within_the_budget(shapes, budget):
    groups = random_trees(0, shapes)
    batches = micro_batches(groups, budget)
    assert sorted(id(row) for batch in batches for row in flatten(batch)) == sorted(map(id, flatten(groups)))
    assert all(row.prompt is tree[0].prompt for batch in batches for tree in batch for row in tree)
    assert all(len(pack(batch)) <= budget or len(flatten(batch)) == 1 for batch in batches)


@given(shapes, st.integers(1, 7))
def test_ranks_are_dealt_equally_many_tokens_to_within_a_sample(shapes, count):
    groups = random_trees(0, shapes)
    shares = deal(groups, count)
    assert len(shares) == count and [sample for share in shares for sample in flatten(share)] == flatten(groups)
    longest_prompt, longest_sample = max(prompt for prompt, _ in shapes), max(max(sizes) for _, sizes in shapes)
    slack = 3 * longest_prompt + longest_sample  # a sample's cost, and a prompt repeated at each end
    assert max(len(pack(share)) for share in shares) <= len(pack(groups)) / count + slack


@given(shapes)
def test_a_tree_has_its_prompt_once_and_no_padding(shapes):
    layout = pack(random_trees(0, shapes))
    assert len(layout) == sum(prompt + sum(size - 1 for size in sizes) for prompt, sizes in shapes)
    assert len(layout.outputs) == sum(sum(sizes) for _, sizes in shapes)


def test_the_model_is_unmodified_between_calls():
    model, groups = tiny_model("gpt2"), random_trees(0, [(5, [3])])
    before = padded_logprobs(model, groups, 1.0)[0]
    policy = policy_of(model)
    policy.logprobs(groups, 1.0).sum().backward()
    with pytest.raises(IndexError):
        policy.logprobs(random_trees(0, [(2000, [3])]), 1.0)
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())
    assert torch.equal(padded_logprobs(copy.deepcopy(model), groups, 1.0)[0], before)


@pytest.mark.parametrize("kernels", ["exact", "stock"])
def test_chunks_and_activation_checkpointing_change_memory_alone(monkeypatch, kernels):
    model, groups = tiny_model(tie_word_embeddings=True), random_trees(0, [(30, [9, 20]), (4, [11])])
    whole = policy_of(model, kernels=kernels)

    def run(policy):
        saved = []
        model.zero_grad()
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            logprobs = policy.logprobs(groups, 0.8)
        logprobs.sum().backward()
        return logprobs, gradient_of(model), sum(saved)

    logprobs, gradient, saved = run(whole)
    for limit in ("LOGITS_AT_ONCE", "STOCK_LOGITS_AT_ONCE"):
        monkeypatch.setattr(head, limit, 7 * model.config.vocab_size)
    monkeypatch.setattr(head, "MIN_CHUNK_ROWS", 1)
    lean_logprobs, lean_gradient, lean_saved = run(Policy(model, whole.backend, activation_checkpointing=True))
    assert (lean_logprobs - logprobs).abs().max() <= (0 if kernels == "exact" else 1e-5)
    assert relative_error(lean_gradient, gradient) < 1e-6
    assert lean_saved < saved / 3


def test_positions_beyond_the_first_rotary_block():
    model, groups = tiny_model(), random_trees(0, [(600, [30, 4])])
    assert (policy_of(model).logprobs(groups, 1.0) - torch.cat(padded_logprobs(model, groups, 1.0))).abs().max() < 1e-4


def test_bfloat16_computes_over_float32_weights():
    model, groups = tiny_model(), random_trees(0, [(10, [8, 4])])
    logprobs = policy_of(model, dtype="bfloat16").logprobs(groups, 1.0)
    logprobs.sum().backward()
    assert 1e-4 < (logprobs - torch.cat(padded_logprobs(model, groups, 1.0))).abs().max() < 0.1
    assert gradient_of(model).dtype == torch.float32


PEAK_MEMORY = """
import psutil
from tests.support import policy_of, random_trees, tiny_model
policy = policy_of(tiny_model(vocab_size=150_000, hidden_size=32, num_attention_heads=4))
policy.logprobs(random_trees(0, [(4, [4])]), 1.0).sum().backward()
before = psutil.Process().memory_info().rss
policy.logprobs(random_trees(0, [(8, [512] * 8)]), 1.0).sum().backward()
print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024 - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_full_logits_never_exist():
    done = preloaded.run([sys.executable, "-c", PEAK_MEMORY])
    assert done.returncode == 0, done.stderr
    assert 0 < int(done.stdout) < 4096 * 150_000 * 4 / 4


def test_loaded_weights_do_not_follow_their_file(tmp_path):
    model = prepare(load_model(ModelConfig(name=save_tiny_model(tmp_path))))
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes((tmp_path / "model.safetensors").stat().st_size))
    assert all(map(torch.equal, model.parameters(), tiny_model().parameters()))
