import ast
import dataclasses
import pickle
import re
from pathlib import Path

import pytest
import transformers
import trl

from tandem import GRPOConfig, InputError
from tandem.trl import unmapped
from tandem.trl.names import KEYS
from tandem.trl.translate import native_config

DOCS = Path(__file__).parents[2] / "docs" / "trl.md"
OURS = {option.name: option.default for option in dataclasses.fields(GRPOConfig)}


def test_every_option_of_trl_is_known_and_has_its_default():
    for option in dataclasses.fields(trl.GRPOConfig):
        assert OURS[option.name] == option.default, option.name


@pytest.mark.parametrize(
    ("options", "key", "value"),
    [
        ({}, "optimizer.schedule", "linear"),
        ({}, "model.dtype", "auto"),
        ({}, "trainer.activation_checkpointing", True),
        ({"gradient_checkpointing": False}, "trainer.activation_checkpointing", False),
        ({"bf16": False}, "model.dtype", "float32"),
        ({"model_init_kwargs": {"revision": "v2", "attn_implementation": "sdpa"}}, "model.revision", "v2"),
        ({"per_device_train_batch_size": 4, "gradient_accumulation_steps": 6}, "rollout.prompts_per_step", 3),
        ({"gradient_accumulation_steps": 2, "generation_batch_size": 48}, "algorithm.updates_per_batch", 3),
        ({"max_steps": 25, "warmup_ratio": 0.1}, "optimizer.warmup_steps", 3),
        ({"lr_scheduler_type": transformers.SchedulerType.COSINE}, "optimizer.schedule", "cosine"),
        ({"temperature": 0.7}, "eval.temperature", 0.7),
        ({"num_generations": 4}, "eval.samples", 4),
        ({"num_generations_eval": 1}, "eval.samples", 1),
        ({"save_steps": 5, "num_iterations": 2}, "run.checkpoint_every", 3),
        ({"save_strategy": "no"}, "run.keep_checkpoints", 0),
        ({"model_init_kwargs": {"use_kernels": True}}, "model.revision", "main"),
        ({"use_vllm": True}, "generator.engine", "builtin"),
        ({"use_vllm": True, "vllm_mode": "server"}, "generator.urls", ["http://127.0.0.1:8000"]),
        ({"use_vllm": True, "vllm_mode": "server"}, "algorithm.mismatch_correction", "sequence_mask"),
        (
            {"use_vllm": True, "vllm_mode": "server", "vllm_importance_sampling_clip_max": None},
            "algorithm.mismatch_cap",
            1e30,
        ),
        ({"top_k": None, "min_p": 0, "optim": "adamw_torch"}, "rollout.top_k", 0),
        ({"min_p": 0.1, "generation_kwargs": {"do_sample": True, "top_k": -1}}, "rollout.min_p", 0.1),
        ({"top_p": 0.5, "generation_kwargs": {"top_p": None}}, "rollout.top_p", 1.0),
        ({"generation_kwargs": {"temperature": 0.6}}, "eval.temperature", 0.6),
        ({"generation_kwargs": '{"max_tokens": 7}'}, "rollout.max_new_tokens", 7),
        ({"generation_kwargs": {"stop_strings": "</answer>"}}, "rollout.stop", ["</answer>"]),
    ],
)
def test_translation(options, key, value):
    section, name = key.split(".")
    assert native_config(GRPOConfig(**options), "any").model_dump()[section][name] == value


def test_vllms_context_is_that_of_the_run(monkeypatch):
    monkeypatch.setattr("tandem.trl.vllm.is_installed", lambda name: True)
    config = native_config(GRPOConfig(use_vllm=True, vllm_max_model_length=700), "any")
    assert config.generator.usable_context(4096) == 700


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rat": 1e-5}, "learning_rat: .* Did you mean 'learning_rate'"),
        ({"learning_rate": -1.0}, "optimizer.lr: should be greater.*\n.* optimizer.lr is set by learning_rate.$"),
        ({"loss_type": "ppo"}, "algorithm.loss: .*'ppo'.*\n.* loss_type"),
        ({"lr_scheduler_type": "cubic"}, "lr_scheduler_type: 'cubic'"),
        ({"lr_scheduler_type": "greedy", "eval_strategy": "steps"}, "lr_scheduler_type: .*metric_for_best_model"),
        ({"generation_kwargs": {"num_beams": 4}}, "generation_kwargs: num_beams=4 is not supported"),
        ({"generation_kwargs": {"min_p": 3}}, "rollout.min_p: should be less.*\n.* by min_p"),
        ({"generation_kwargs": "top_k=3"}, "generation_kwargs: should be a dict"),
        ({"max_completion_length": None}, "max_completion_length: needs a number, such as 2048"),
        ({"num_generations": 3}, "num_generations: 3 does not divide the batch of 8"),
        ({"num_generations": 1}, "(?s:.*)num_generations"),
        ({"per_device_train_batch_size": 0}, "per_device_train_batch_size: "),
        ({"gradient_accumulation_steps": 4, "steps_per_generation": 2}, "steps_per_generation.* not a whole number"),
        ({"generation_batch_size": 16, "steps_per_generation": 4}, "generation_batch_size and .* disagree"),
        ({"max_steps": 0}, "(?s:.*)max_steps"),
        ({"num_train_epochs": 0}, "num_train_epochs: "),
        ({"logging_steps": 0}, "logging_steps: "),
        ({"model_init_kwargs": {"load_in_4bit": True}}, "model_init_kwargs: 'load_in_4bit'"),
        ({"optim": "sgd", "neftune_noise_alpha": 5}, "optim: 'sgd' is not supported.*\nneftune_noise_alpha: 5 is not"),
    ],
)
def test_mistakes_are_refused_by_name(options, message):
    with pytest.raises(InputError, match=f"^{message}"):
        GRPOConfig(**options)


def test_it_is_an_ordinary_dataclass():
    @dataclasses.dataclass
    class Extended(GRPOConfig):
        task: str = "sums"

    args = GRPOConfig("out", gradient_accumulation_steps=2, hub_token="secret")
    assert (args.generation_batch_size, args.steps_per_generation) == (16, 2)
    assert dataclasses.replace(args, beta=0.1).beta == 0.1
    assert pickle.loads(pickle.dumps(args)) == args
    assert isinstance(args, transformers.TrainingArguments)
    assert "secret" not in f"{args} {args.to_dict()} {Extended(hub_token='secret')!r}"
    assert Extended(task="products").task == "products"
    (parsed,) = transformers.HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(["--beta", "0.5"])
    assert native_config(parsed, "any") == native_config(GRPOConfig(beta=0.5), "any")


def test_the_docs_list_every_option_under_its_fate():
    sections = dict(re.findall(r"^### ([^\n]+)\n(.*?)(?=^#|\Z)", DOCS.read_text(), re.MULTILINE | re.DOTALL))
    named = {title: set(re.findall(r"`(\w+)`", text)) for title, text in sections.items()}
    assert named["Accepted with a notice"] == set(unmapped.NOTICED)
    assert named["Refused"] == set(unmapped.REFUSED)
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", sections["Mapped"], re.MULTILINE))
    mapped = set(re.findall(r"`(\w+)`", first_cells))
    assert sorted([*mapped, *unmapped.NOTICED, *unmapped.REFUSED, *named["Without effect"]]) == sorted(OURS)
    source = "".join(file.read_text() for file in Path(unmapped.__file__).parent.glob("*.py"))
    assert not [name for name in named["Without effect"] if re.search(rf"\bargs\.{name}\b", source) or name in KEYS]
    rows = re.findall(r"^\| `(\w+)` \| `([^`]+)` \| `([\w.]+)` \|", sections["Mapped"], re.MULTILINE)
    assert {name: (ast.literal_eval(default), key) for name, default, key in rows} == {
        name: (OURS[name], key) for name, key in KEYS.items()
    }


@pytest.mark.parametrize("options", [{"bf16": True}, {"bf16": False, "model_init_kwargs": {"torch_dtype": "bfloat16"}}])
@pytest.mark.parametrize(("features", "dtype"), [("+avx512bf16,-sse4a", "bfloat16"), ("-avx512bf16,+sse4a", "auto")])
def test_bf16_on_a_cpu_means_bfloat16_where_the_processor_has_it(options, features, dtype, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("tandem.system.processor.features", lambda: features)
    assert native_config(GRPOConfig(**options), "tiny").model.dtype == dtype
