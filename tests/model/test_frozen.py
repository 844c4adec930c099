"""A frozen model in 16 bits behaves as its float32 values do, to the last bit, and is never whole in float32."""

import copy
import io

import peft
import pytest
import torch

import tandem
from tandem.config.model import ModelConfig
from tandem.kernels.compact import Compact, compact, stored
from tandem.kernels.nf4 import NF4, encode_blocks
from tandem.model import loading
from tandem.model.build import start_policy, whole_model
from tandem.model.policy import Policy
from tandem.model.selfcheck import choose_backend
from tandem.model.sharding.lazy import load_lazily
from tandem.trainer.learner import Learner
from tests.model.test_architectures import ALL
from tests.support import (
    count_of_a,
    random_trees,
    slow,
    steps,
    tiny_model,
    tiny_tokenizer,
    train,
    weights,
    write_project,
)

IDS = torch.tensor([[5, 6, 7, 8]])


def project_in(folder, dtype, model_type="llama", *, saved_as=None, **options):
    """A project whose model has values of this type. Its file has them in the type `saved_as`."""
    project = write_project(folder, model_type, **options)
    tiny_model(model_type, **options).to(dtype).to(saved_as or dtype).save_pretrained(folder / "tiny")
    return project


def stored_types(model):
    """Those of the frozen matrices, but for a router's, which is small."""
    frozen = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
    return {stored(weight).dtype for name, weight in frozen.items() if weight.ndim > 1 and ".gate." not in name}


@pytest.fixture
def learners(monkeypatch):
    """The `Learner` of each run."""
    found = []
    begin = Learner.begin_training
    monkeypatch.setattr(Learner, "begin_training", lambda self, total: found.append(self) or begin(self, total))
    return found


@pytest.mark.parametrize(
    ("dtype", "model_type", "options", "settings"),
    [
        (torch.bfloat16, "qwen2", {"tie_word_embeddings": True}, {"lora__rank": 2, "algorithm__beta": 0.1}),
        slow(torch.float16, "gpt2", {}, {"lora__rank": 2, "trainer__activation_checkpointing": True}),
        slow(torch.bfloat16, "gemma", {"head_dim": 8}, {"lora__target_modules": ["embed_tokens", "q_proj", "lm_head"]}),
        slow(torch.bfloat16, "mixtral", {"num_local_experts": 3}, {"lora__rank": 2}),
        slow(torch.bfloat16, "llama", {}, {"lora__rank": 2, "model__kernels": "stock"}),
        (torch.float16, "llama", {}, {"algorithm__beta": 0.1}),
    ],
)
def test_a_run_ends_with_the_bytes_that_float32_storage_gives(
    tmp_path, learners, monkeypatch, dtype, model_type, options, settings
):
    narrow = train(project_in(tmp_path / "a", dtype, model_type, **options), run__steps=2, **settings)
    worker = learners[0].ranks.local
    assert stored_types(worker.models.get("reference", worker.policy).model) == {dtype}

    monkeypatch.setattr("tandem.model.reference.in_fewest_bits", lambda weight: weight)
    wide = train(
        project_in(tmp_path / "b", dtype, model_type, saved_as=torch.float32, **options), run__steps=2, **settings
    )
    worker = learners[1].ranks.local
    assert stored_types(worker.models.get("reference", worker.policy).model) == {torch.float32}
    assert weights(narrow) == weights(wide) and steps(narrow)[-1]["grad_norm"] > 0
    assert [line["logprob_gap/max"] for line in steps(narrow)] == [line["logprob_gap/max"] for line in steps(wide)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_every_architecture_keeps_its_bits_and_stays_in_16(tmp_path, name):
    tiny_model(ALL[name][0], **ALL[name][1]).bfloat16().save_pretrained(tmp_path)
    config = ModelConfig(name=tmp_path)
    narrow = whole_model(load_lazily(config).requires_grad_(False))
    wide = loading.prepare(loading.load_model(config).requires_grad_(False))
    mode = choose_backend(narrow, config)
    groups = random_trees(0, [(7, [5, 1])])
    assert torch.equal(*(Policy(model, mode).logprobs(groups, 1.0) for model in (narrow, wide)))
    assert {stored(weight).dtype for weight in narrow.parameters() if isinstance(weight, Compact)} == {torch.bfloat16}


def test_a_reference_is_not_rounded_and_one_that_moves_is_float32(tmp_path, learners):
    train(write_project(tmp_path / "a"), run__steps=1, algorithm__beta=0.1)
    moving = {"algorithm__sync_ref_model": True, "algorithm__ref_model_sync_steps": 1}
    train(project_in(tmp_path / "b", torch.bfloat16), run__steps=1, algorithm__beta=0.1, **moving)
    for learner in learners:
        assert not any(
            isinstance(weight, Compact) for weight in learner.ranks.local.models["reference"].model.parameters()
        )


def test_gradients_are_gone_while_a_step_samples(project, learners):
    held = []

    def reward(completions, **_):
        held.append(any(weight.grad is not None for weight in learners[0].policy.model.parameters()))
        return count_of_a(completions)

    train(project, run__steps=2, python={"rewards": reward})
    assert held == [False, False]


def test_a_server_holds_its_matrices_in_the_compute_type(tmp_path):
    config = tandem.load_config(write_project(tmp_path), {"model.dtype": "bfloat16"})
    served = start_policy(config, serving=True)
    trained = start_policy(config)
    for name, weight in trained.model.named_parameters():
        served.sharded.assign(name, weight.detach().mul_(1.01))
        expected = torch.bfloat16 if weight.ndim > 1 and "embed" not in name else torch.float32
        assert stored(served.model.get_parameter(name)).dtype == expected
    groups = random_trees(0, [(7, [5, 3])])
    assert served.row_logprobs(groups, 1.0, 99) == trained.row_logprobs(groups, 1.0, 99)
    assert served.rounded.nbytes == 0 < trained.rounded.nbytes


@pytest.mark.parametrize(
    "options",
    [{}, slow({"use_dora": True}), slow({"init_lora_weights": "pissa"}), slow({"modules_to_save": ["lm_head"]})],
)
def test_a_scripts_model_can_be_used_merged_and_saved_as_a_float32_one(tmp_path, options):
    def trained(model):
        arguments = tandem.GRPOConfig(
            str(tmp_path / "out"), max_steps=1, learning_rate=0.01, num_generations=4, max_completion_length=8
        )
        rows = [{"prompt": "1 + 1"}, {"prompt": "abc"}]
        adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **options)
        trainer = tandem.GRPOTrainer(model, count_of_a, arguments, rows, None, tiny_tokenizer(), peft_config=adapters)
        trainer.train()
        return trainer.model

    narrow = trained(tiny_model().bfloat16())
    wide = trained(tiny_model().bfloat16().float())
    assert torch.bfloat16 in stored_types(narrow)
    assert torch.equal(narrow(IDS).logits, wide(IDS).logits)
    assert torch.equal(narrow.generate(IDS, max_new_tokens=3), wide.generate(IDS, max_new_tokens=3))
    for name, model in (("narrow", copy.deepcopy(narrow)), ("wide", wide)):
        model.merge_and_unload().save_pretrained(tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("narrow", "wide")}) == 1
    assert torch.bfloat16 in stored_types(narrow)


def test_a_weight_that_is_unfrozen_later_is_float32_again():
    model = loading.prepare(tiny_model().bfloat16().requires_grad_(False))
    assert stored_types(model) == {torch.bfloat16}
    assert all(type(weight) is torch.nn.Parameter for weight in loading.prepare(model.requires_grad_()).parameters())


def test_a_base_does_not_change_with_its_file(tmp_path):
    config = tandem.load_config(project_in(tmp_path, torch.bfloat16), {"lora.rank": 2})
    model = start_policy(config).model
    before = model(IDS).logits
    file = tmp_path / "tiny" / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert torch.equal(model(IDS).logits, before)


def reloaded(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def written_through_a_view(tensor):
    tensor.data[1, ::2] += 1e-4
    return tensor


USES = [
    lambda w: w.T[3:9, 1].unsqueeze(0).expand(2, 6) * 3,
    lambda w: torch.cat(w.split(2)[::-1]).reshape(-1, 4),
    lambda w: w.T.contiguous().view(torch.int32),
    lambda w: w[torch.tensor([2, 0, 2])],
    lambda w: w.bfloat16().float(),
    lambda w: w.to(torch.float64) / 3,
    lambda w: torch.tensor(w.tolist()) + torch.from_numpy(w.numpy()),
    lambda w: torch.nn.functional.linear(torch.ones(2, 3, 64), w),
    lambda w: w.to(torch.float32, copy=True).zero_() + w,
    reloaded,
    written_through_a_view,
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, "nf4"])
def test_a_compact_tensor_does_what_a_float32_one_does(kind, mode):
    values = torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    narrow = NF4.of(*encode_blocks(values), 5) if kind == "nf4" else values.to(kind)
    for use in USES:
        ours = compact(narrow)
        plain = narrow.decode() if kind == "nf4" else narrow.float()
        with mode():
            assert torch.equal(use(ours), use(plain))
        assert torch.equal(ours, plain)
