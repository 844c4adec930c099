import sys

import datasets
import peft
import pytest
import torch
import transformers

from tandem import GRPOTrainer, InputError, load_config
from tandem.system.processor import has_bfloat16
from tests import preloaded
from tests.support import read_lines, tiny_model, tiny_tokenizer
from tests.trl.cases import ROWS, spread

SCRIPT = """
import sys

from datasets import Dataset
from tandem import GRPOConfig, GRPOTrainer

def reward_len(completions, **kwargs):
    return [-abs(5 - len(completion)) for completion in completions]

training_args = GRPOConfig(
    output_dir="out",
    logging_steps=2,
    max_steps=4,
    num_generations=4,
    max_completion_length=16,
    max_prompt_length=6,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    bf16=True,
    use_vllm=True,
    vllm_gpu_memory_utilization=0.5,
)
dataset = Dataset.from_dict({"prompt": [f"please repeat {word}" for word in ("apple", "lemon", "melon")]})
trainer = GRPOTrainer(model=sys.argv[1], reward_funcs=reward_len, args=training_args, train_dataset=dataset)
trainer.train()
trainer.save_model(training_args.output_dir)
assert [line["step"] for line in trainer.state.log_history if "reward" in line] == [2, 4]
assert "trl" not in sys.modules
"""


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(4, 14)[None]).logits


def test_a_typical_trl_script(model_dir, tmp_path):
    done = preloaded.run([sys.executable, "-c", SCRIPT, model_dir], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("use_vllm") == done.stderr.count("computes in float32") + has_bfloat16() == 1
    assert [line["step"] for line in read_lines(tmp_path / "out" / "metrics.jsonl")] == [1, 2, 3, 4]
    samples = read_lines(tmp_path / "out" / "rollouts" / "step-000001.jsonl")
    assert [sample["group"] for sample in samples] == [0] * 4 + [1] * 4
    assert {tiny_tokenizer().decode(sample["prompt_ids"]) for sample in samples} < {" apple", " lemon", " melon"}
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert not torch.equal(saved.lm_head.weight, tiny_model().lm_head.weight)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template


def test_a_module_is_trained_in_place_and_can_be_evaluated_at_any_time(make_trainer):
    model = tiny_model()
    trainer = make_trainer({"learning_rate": 0.02}, model=model, processing_class=tiny_tokenizer(), eval_dataset=ROWS)
    before = trainer.evaluate()
    assert before["eval_reward"] == trainer.evaluate()["eval_reward"]
    output = trainer.train()
    assert output.global_step == trainer.state.global_step == 2
    assert output.training_loss == output.metrics["train_loss"]
    assert not any("eval_reward" in line for line in trainer.state.log_history)  # eval_strategy is "no"
    assert trainer.model is model
    assert not torch.equal(logits(model), logits(tiny_model()))
    assert trainer.evaluate(ROWS, metric_key_prefix="test")["test_entropy"] != before["eval_entropy"]
    assert trainer.state.log_history[-1]["step"] == 2


def test_adapters_are_saved_alone_and_merged(make_trainer, model_dir, tmp_path):
    trainer = make_trainer({"learning_rate": 0.02}, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"))
    trainer.train()
    trainer.save_model()
    assert not (tmp_path / "out" / "model.safetensors").exists()
    assert torch.equal(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")), logits(trainer.model))
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "model")
    assert torch.allclose(logits(merged), logits(trainer.model), atol=1e-4)
    assert not torch.allclose(logits(merged), logits(tiny_model()), atol=1e-3)

    frozen = peft.PeftModel.from_pretrained(tiny_model(), tmp_path / "out")
    with pytest.raises(InputError, match="is_trainable"):
        make_trainer(model=frozen, processing_class=tiny_tokenizer()).train()


def test_the_scripts_model_stops_where_it_was_trained_to_stop(make_trainer, tmp_path):
    model, tokenizer = tiny_model(), tiny_tokenizer()
    model.config.eos_token_id = model.generation_config.eos_token_id = 9
    chats = [{"prompt": [{"role": "user", "content": "why"}]}] * 2
    trainer = make_trainer({"max_steps": 1}, model=model, processing_class=tokenizer, train_dataset=chats)
    trainer.train()
    trainer.save_model()
    saved = [transformers.GenerationConfig.from_pretrained(tmp_path / "out" / name) for name in (".", "checkpoint-1")]
    for settings in (trainer.model.generation_config, *saved):
        assert set(settings.eos_token_id) == {9, tokenizer.eos_token_id}


def test_the_seed_decides_the_samples_and_earlier_runs_are_kept(make_trainer, tmp_path):
    for seed in (1, 1, 2):
        make_trainer({"seed": seed}).train()
    runs = [tmp_path / "out" / name for name in ("previous/1", "previous/2", ".")]
    first, same, other = (read_lines(run / "rollouts" / "step-000002.jsonl") for run in runs)
    assert first == same != other


def test_reward_models_by_name_and_as_modules(make_trainer, tmp_path):
    judge = transformers.AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1).config)
    judge.save_pretrained(tmp_path / "judge")
    tiny_tokenizer().save_pretrained(tmp_path / "judge")
    metrics = make_trainer(
        {"reward_weights": [1, 2, 4, 0]},
        reward_funcs=[str(tmp_path / "judge"), tmp_path / "judge", judge, spread],
        reward_processing_classes=[None, tiny_tokenizer(), tiny_tokenizer(), None],
    ).evaluate(ROWS)
    assert metrics["eval_reward"] == pytest.approx(7 * metrics["eval_rewards/judge/mean"], rel=1e-4)


def test_data_smaller_than_a_batch_is_one_batch_an_epoch(make_trainer, caplog):
    assert make_trainer({"max_steps": -1}, train_dataset=ROWS[:1]).train().global_step == 3
    assert "1 rows and a batch takes 2" in caplog.text


def test_each_notice_is_given_once(make_trainer, caplog):
    make_trainer({"report_to": [], "save_strategy": "no", "torch_compile": True})
    assert not caplog.messages
    options = {"report_to": "mlflow", "optim": "adamw_8bit"}
    make_trainer(options, peft_config=peft.LoraConfig(lora_dropout=0.1)).train()
    make_trainer(model=tiny_model("mixtral"), processing_class=tiny_tokenizer())
    for topic in ("report_to", "optim:", "Dropout", "auxiliary loss"):
        assert sum(topic in message for message in caplog.messages) == 1, topic


def test_callbacks_see_each_update_and_can_stop_within_a_batch(make_trainer, tmp_path):
    seen = []

    class Stopper(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            seen.append(f"begin {state.global_step}")

        def on_step_end(self, args, state, control, model, **kwargs):
            control.should_evaluate = state.global_step == 1
            control.should_training_stop = state.global_step == 3

        def on_log(self, args, state, control, logs, **kwargs):
            seen.extend(f"{name} {state.global_step}" for name in ("reward", "eval_reward") if name in logs)

        def on_train_end(self, args, state, control, **kwargs):
            seen.append("end")

    trainer = make_trainer({"max_steps": 8, "num_iterations": 2}, callbacks=[Stopper()], eval_dataset=ROWS)
    assert trainer.train().global_step == 3
    assert seen == ["begin 0", "reward 1", "eval_reward 1", "begin 1", "reward 2", "begin 2", "reward 3", "end"]
    assert ["eval/reward" in line for line in read_lines(tmp_path / "out" / "metrics.jsonl")] == [True, False, False]
    assert (tmp_path / "out" / "model").is_dir()


def test_early_stopping(make_trainer):
    options = {"max_steps": 9, "learning_rate": 0.0, "eval_strategy": "steps", "metric_for_best_model": "reward"}
    trainer = make_trainer(options, eval_dataset=ROWS, callbacks=[transformers.EarlyStoppingCallback(2)])
    assert trainer.train().global_step == 3


class Clipper(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, **kwargs): ...


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, {"quantization_config": {"load_in_8bit": True}}, "quantization_config: .* only those in NF4"),
        ({}, {"tokenizer": "any"}, "tokenizer: .* processing_class"),
        ({}, {"reward_funcs": []}, "reward_funcs: "),
        ({"reward_weights": [1, 2]}, {}, "reward_weights: has 2 entries for 1"),
        ({}, {"model": "./absent"}, "model: there is no folder"),
        ({}, {"model": tiny_model()}, "processing_class: is required"),
        ({}, {"peft_config": peft.PromptTuningConfig(task_type="CAUSAL_LM")}, "peft_config: .*PromptTuningConfig"),
        ({}, {"peft_config": peft.LoraConfig(layer_replication=[(0, 2), (1, 2)])}, "peft_config: .*layer_replication"),
        ({}, {"callbacks": [print]}, "callbacks: "),
        ({}, {"callbacks": [Clipper]}, "callbacks: Clipper.on_pre_optimizer_step"),
        ({}, {"train_dataset": None}, "train_dataset: is required"),
        ({}, {"train_dataset": [{"question": "a"}]}, "(?s:.*)train_dataset"),
        ({"max_steps": -1}, {"train_dataset": datasets.Dataset.from_list(ROWS).to_iterable_dataset()}, "max_steps: is"),
        ({"eval_strategy": "epoch"}, {}, "eval_dataset: is required"),
        ({"max_completion_length": 1024}, {}, "rollout.max_new_tokens: 1024 leaves no room.*\n.*max_completion_length"),
    ],
)
def test_mistakes_are_refused_before_the_run_folder_is_made(make_trainer, tmp_path, options, arguments, message):
    with pytest.raises(InputError, match=f"^{message}"):
        make_trainer(options, **arguments).train()
    assert not (tmp_path / "out").exists()


def test_what_would_silently_train_otherwise_is_refused(make_trainer, model_dir):
    for step in ("compute_loss", "_maybe_log_save_evaluate", "_generate_and_score_completions"):
        with pytest.raises(InputError, match=rf"Custom\.{step}: it would never be called"):
            type("Custom", (GRPOTrainer,), {step: print, "_own_helper": print})(model_dir, spread)
    trainer = make_trainer()
    with pytest.raises(InputError, match="resume_from_checkpoint"):
        trainer.train(resume_from_checkpoint=True)
    trainer.args.label_smoothing_factor = 0.1
    with pytest.raises(InputError, match="label_smoothing_factor"):
        trainer.train()


def test_it_resumes_only_when_asked(make_trainer, tmp_path):
    class Crash(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 5:
                raise ZeroDivisionError

    options = {"max_steps": 6, "num_iterations": 2, "save_steps": 2, "beta": 0.1, "learning_rate": 0.01}
    whole = make_trainer(options)
    whole.train()
    with pytest.raises(ZeroDivisionError):
        make_trainer(options, callbacks=[Crash()]).train()
    for _ in range(2):  # the second time it has finished, and only loads the weights
        resumed = make_trainer(options)
        assert resumed.train(resume_from_checkpoint=True).global_step == 6
        assert [line["step"] for line in resumed.state.log_history if "reward" in line] == [1, 2, 3, 4, 5, 6]
        assert torch.equal(logits(resumed.model), logits(whole.model))
    assert [line["step"] for line in read_lines(tmp_path / "out" / "metrics.jsonl")] == [1, 2, 3]


def test_it_does_not_resume_with_other_adapters(make_trainer):
    make_trainer(peft_config=peft.LoraConfig(lora_alpha=2)).train()
    with pytest.raises(InputError, match=r"(?s)peft_config.*remove resume_from_checkpoint"):
        make_trainer(peft_config=peft.LoraConfig(lora_alpha=64)).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("start", ["pissa", False])
def test_the_kl_starts_at_0_with_adapters_that_do_not(make_trainer, start):
    adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=start)
    trainer = make_trainer({"beta": 0.1}, peft_config=adapters)
    trainer.train()
    assert trainer.state.log_history[0]["kl"] == 0


@pytest.mark.slow
def test_the_script_runs_under_torchrun_with_the_batch_that_trl_would_have(model_dir, tmp_path):
    script = SCRIPT.replace("bf16=True", "learning_rate=0.01, adam_epsilon=1e-3, beta=0.1, max_grad_norm=0.0")
    script = script.replace(
        "assert [line",
        "trainer.evaluate(dataset)\nassert not trainer.state.is_world_process_zero or [line",
    )
    script += "trainer.accelerator.wait_for_everyone()\n"
    for name in ("replicas", "shard"):
        (tmp_path / f"{name}.py").write_text(script.replace('"out"', f'"{name}"'))
    (tmp_path / "one.py").write_text(
        script.replace("accumulation_steps=2", "accumulation_steps=4").replace('"out"', '"one"')
    )
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]

    def run(name, *launcher, **environment):
        command = [sys.executable, *launcher, f"{name}.py", model_dir]
        done = preloaded.run(command, tmp_path, environment)
        assert done.returncode == 0, done.stderr[-3000:]
        return logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name))

    one = run("one")
    for name, environment in (("replicas", {}), ("shard", {"ACCELERATE_USE_FSDP": "true"})):
        assert torch.allclose(run(name, *launcher, "--local-addr=127.0.0.1", **environment), one, atol=1e-4)
        layout = load_config(tmp_path / name / "config.toml").trainer.parallel
        assert getattr(layout, name) == layout.processes == 2
    assert not torch.allclose(one, logits(tiny_model()), atol=1e-2)
