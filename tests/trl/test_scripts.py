"""The calls that public TRL scripts make around a run, and the whole public surface of TRL's two classes."""

import functools
import json
import logging

import accelerate
import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file

from tandem import GRPOConfig, GRPOTrainer, InputError
from tandem.errors import OutOfMemory
from tandem.trl.names import naming_options
from tandem.trl.translate import native_config
from tests.support import read_lines, tiny_model, tiny_tokenizer
from tests.trl.cases import ROWS, SMALL_RUN, spread


def test_each_public_member_of_trls_trainer_and_config_is_there_or_refused_with_a_reason(
    make_trainer, model_dir, tmp_path
):
    args = trl.GRPOConfig(tmp_path, use_cpu=True, bf16=False, **SMALL_RUN)
    theirs = trl.GRPOTrainer(model_dir, spread, args, datasets.Dataset.from_list(ROWS))
    ours = make_trainer()
    missing = []
    for real, own in ((theirs, ours), (theirs.args, ours.args), (theirs.state, ours.state)):
        for name in (name for name in dir(real) if not name.startswith(("_", "is_torch_"))):  # the second is an import
            try:
                getattr(own, name)
            except InputError as error:
                missing += [] if "because" in str(error) else [name]
            except AttributeError:
                missing.append(name)
    assert not missing
    for name in ("device", "n_gpu", "world_size", "process_index", "should_save", "train_batch_size", "parallel_mode"):
        assert getattr(ours.args, name) == getattr(theirs.args, name), name
    for name in ("reward_funcs", "reward_func_names", "num_generations", "epsilon_low", "is_in_train", "hub_model_id"):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.args.get_process_log_level() == theirs.args.get_process_log_level()
    assert json.loads(ours.args.to_json_string())["max_steps"] == 2
    assert ours.args.set_optimizer(learning_rate=0.5).set_save(steps=3).save_steps == 3


def test_a_script_with_a_parser_and_an_epilogue(model_dir, tmp_path, caplog):
    out = tmp_path / "out"
    recipe = {"output_dir": str(out), "optim": "paged_adamw_8bit", "fp16": True, "log_level": "info", **SMALL_RUN}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    parser = trl.TrlParser((trl.ScriptArguments, GRPOConfig, trl.ModelConfig))
    command = ["--config", str(tmp_path / "recipe.yaml"), "--dtype", "bfloat16", "--chat_template_kwargs", '{"a": 1}']
    _, args, model_args = parser.parse_args_and_config(command)
    assert args.get_process_log_level() == logging.INFO
    args.model_init_kwargs = {"dtype": model_args.dtype, "quantization_config": None, "device_map": None}
    args.vllm_sampling_params = object()

    class Doubling(GRPOTrainer):
        def log(self, logs, start_time=None):
            super().log(logs | {"twice": 2 * logs.get("reward", 0)}, start_time)

    trainer = Doubling(model_dir, spread, args, ROWS, {"easy": ROWS[:1], "hard": ROWS[1:3]}, quantization_config=None)
    assert [message.partition(":")[0] for message in caplog.messages][:3] == ["optim", "fp16", "vllm_sampling_params"]
    metrics = trainer.train(resume_from_checkpoint=args.resume_from_checkpoint).metrics
    assert trainer.state.log_history[0]["twice"] == 2 * trainer.state.log_history[0]["reward"]
    trainer.log_metrics("train", metrics)
    trainer.save_metrics("train", metrics)
    trainer.save_state()
    trainer.accelerator.wait_for_everyone()
    args.distributed_state.wait_for_everyone()
    trainer.save_model(args.output_dir)
    trainer.create_model_card(dataset_name="sums", tags="maths")
    trainer.accelerator.unwrap_model(trainer.model).config.save_pretrained(out)
    trainer.end()
    assert trainer.evaluate()["eval_hard_reward"] == trainer.evaluate("hard")["eval_reward"]
    assert json.loads((out / "all_results.json").read_text()) == metrics
    assert transformers.TrainerState.load_from_json(out / "trainer_state.json").global_step == 2
    saved = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert torch.equal(saved.lm_head.weight, trainer.model.lm_head.weight.bfloat16())
    for folder, dtype in ((".", torch.bfloat16), ("checkpoint-2", torch.bfloat16), ("model", torch.float32)):
        assert {tensor.dtype for tensor in load_file(out / folder / "model.safetensors").values()} == {dtype}


def test_a_module_is_saved_in_its_own_type_by_a_second_trainer_too(make_trainer, tmp_path):
    model = tiny_model().to(torch.float16)
    for _ in range(2):
        make_trainer(model=model, processing_class=tiny_tokenizer()).save_model()
        assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.float16


def test_a_model_that_comes_from_sft_in_mixed_precision_trains_exactly(make_trainer, model_dir, tmp_path):
    texts = datasets.Dataset.from_dict({"text": ["1 + 1 = 2"]})
    settings = trl.SFTConfig(tmp_path / "sft", max_steps=1, bf16=True, use_cpu=True, save_strategy="no")
    sft = trl.SFTTrainer(model_dir, settings, train_dataset=texts, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"))
    try:
        sft.train()
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # it would keep bfloat16 for all
    trainer = make_trainer({"beta": 0.1, "learning_rate": 0.1}, model=sft.model)
    trainer.train()
    first, second, _ = trainer.state.log_history
    assert first["logprob_gap/max"] == second["logprob_gap/max"] == first["kl"] == 0 < second["kl"]


def test_rewards_see_the_whole_state_and_may_return_nan(make_trainer):
    seen = []

    def partly(completions, trainer_state, prompts=None, scale=0):
        seen.append((len(trainer_state.log_history), trainer_state.is_world_process_zero, trainer_state.step, prompts))
        return scale * np.array([1, np.nan, 3, np.nan])

    async def later(completions, **kwargs):
        return torch.tensor([1, 1, 1, torch.nan])

    trainer = make_trainer(reward_funcs=[functools.partial(partly, scale=2, prompts="bound"), later])
    trainer.train()
    assert seen == [(0, True, 0, "bound"), (1, True, 1, "bound")]
    first = trainer.state.log_history[0]
    assert (first["rewards/partly/mean"], first["reward"]) == (4, pytest.approx(11 / 3))


def test_a_change_that_would_have_no_effect_is_refused(make_trainer):
    class Curriculum(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            trainer.reward_weights[0] += 1

    trainer = make_trainer(callbacks=[Curriculum])
    with pytest.raises(InputError, match=r"trainer\.reward_weights: it cannot change"):
        trainer.train()
    assert isinstance(trainer.pop_callback(Curriculum), Curriculum)
    trainer.num_generations = 4
    assert native_config(trainer.args, "any").rollout.group_size == 4
    assert trainer.evaluate(ROWS[:1])["eval_reward"] == 2 * trainer.state.log_history[-1]["eval_rewards/spread/mean"]


def test_lora_targets_that_the_model_lacks_are_passed_over_with_a_notice(make_trainer, caplog):
    trainer = make_trainer(peft_config=peft.LoraConfig(target_modules=["o_proj", "qkv_proj"]))
    assert "no layer named qkv_proj" in caplog.text
    assert {name.split(".")[-4] for name, weight in trainer.model.named_parameters() if weight.requires_grad} == {
        "o_proj"
    }


def test_a_processor_gives_its_template_and_is_saved_with_the_model(make_trainer, tmp_path):
    from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

    tiny_tokenizer().save_pretrained(tmp_path / "plain")
    marks = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<img>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "plain", extra_special_tokens=marks)
    template = "{% for message in messages %}q {{ message.content[0].text }}{% endfor %} a"
    processor = transformers.Gemma3Processor(Gemma3ImageProcessorPil(), tokenizer, chat_template=template)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 32}, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "gemma")
    processor.save_pretrained(tmp_path / "gemma")
    chats = [{"prompt": [{"role": "user", "content": "why"}]}] * 2
    trainer = make_trainer({"max_steps": 1}, model=tmp_path / "gemma", processing_class=processor, train_dataset=chats)
    trainer.train()
    assert trainer.processing_class is processor
    first = read_lines(tmp_path / "out" / "rollouts" / "step-000001.jsonl")[0]
    assert tokenizer.decode(first["prompt_ids"]) == "q why a"
    for folder in ("model", "checkpoint-1"):
        assert isinstance(transformers.AutoProcessor.from_pretrained(tmp_path / "out" / folder), type(processor))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fsdp": True}, (4, 1, False)),
        ({"fsdp": "hybrid_shard offload"}, (2, 2, True)),
        ({"fsdp": ["no_shard"]}, (1, 1, False)),
        ({"deepspeed": {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}}, (4, 1, True)),
        ({"deepspeed": '{"zero_optimization": {"stage": 0}}'}, (1, 1, False)),
    ],
)
def test_fsdp_and_deepspeed_shard_over_the_launchers_processes(monkeypatch, options, expected):
    assert native_config(GRPOConfig(**options), "any").trainer.parallel.processes == 1
    launcher = {"RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    for name, value in launcher.items():
        monkeypatch.setenv(name, str(value))
    trainer = native_config(GRPOConfig(**options), "any").trainer
    assert (trainer.parallel.shard, trainer.parallel.replicas, trainer.cpu_offload) == expected


@pytest.mark.parametrize(("accumulation", "group", "completions"), [(1, 4, 4), (4, 16, 64), (4, 6, 24), (8, 4, 8)])
def test_a_batch_of_one_is_raised_to_a_group_where_it_holds_no_whole_groups(accumulation, group, completions):
    args = GRPOConfig(per_device_train_batch_size=1, gradient_accumulation_steps=accumulation, num_generations=group)
    assert args.generation_batch_size == completions


def test_sizes_that_a_script_sets_later_take_effect():
    args = GRPOConfig(num_generations=np.int64(2))
    args.per_device_train_batch_size = 2
    args.gradient_accumulation_steps = 3
    assert native_config(args, "any").rollout.prompts_per_step == 3
    args.steps_per_generation = 6
    assert native_config(args, "any").algorithm.updates_per_batch == 2


def test_the_command_line_takes_each_option_in_the_form_that_trl_does():
    def forms(config):
        actions = transformers.HfArgumentParser(config)._actions
        plain = [action for action in actions if not action.option_strings[0].startswith("--no_")]
        return {action.dest: (action.nargs, action.type in (int, float)) for action in plain}

    ours = forms(GRPOConfig)
    theirs = {name: form for name, form in forms(trl.GRPOConfig).items() if any(form)}
    differing = {name for name, form in theirs.items() if ours[name] != form}
    assert not differing
    parser = transformers.HfArgumentParser(GRPOConfig)
    assert parser.parse_args_into_dataclasses(["--report_to", "a", "b"])[0].report_to == ["a", "b"]
    (flagged,) = parser.parse_args_into_dataclasses(["--bf16", "--tf32"])
    assert flagged.bf16 is flagged.tf32 is True
    assert GRPOConfig(report_to="none").report_to == GRPOConfig(report_to=None).report_to == []


def test_subclasses_with_their_own_options_methods_and_metrics(model_dir, tmp_path):
    class Config(GRPOConfig):
        def __init__(self, bonus, **options):
            super().__init__(**options)
            self.bonus = bonus

    class Trainer(GRPOTrainer):
        def predict(self, text): ...

    def reward(completion_ids, **kwargs):
        trainer._metrics["train"]["bonus"] += [trainer.args.bonus, trainer.state.global_step]
        return spread(completion_ids)

    trainer = Trainer(model_dir, reward, Config(bonus=3, output_dir=tmp_path, **SMALL_RUN), ROWS)
    trainer.train()
    assert [line.get("bonus") for line in trainer.state.log_history] == [1.5, 2, None]


def test_trls_callback_that_generates_from_padded_prompts(make_trainer):
    prompts = datasets.Dataset.from_list([ROWS[0], ROWS[6]])
    trainer = make_trainer({"max_steps": 1}, eval_dataset=prompts)
    assert trainer.processing_class.padding_side == "left"
    settings = transformers.GenerationConfig(max_new_tokens=2)
    callback = trl.LogCompletionsCallback(trainer, settings, freq=1)
    trainer.add_callback(callback)
    trainer.train()
    assert [row[:2] for row in callback.table] == [("1", prompt) for prompt in prompts["prompt"]]


def test_errors_gain_trls_names_and_keep_their_own_words(make_trainer):
    def broken(completions):
        model = None
        return completions.to(model.dtype)

    with pytest.raises(InputError, match=r"completions\.to\(model\.dtype\)") as caught:
        make_trainer(reward_funcs=broken).train()
    assert "bf16" not in str(caught.value)
    with pytest.raises(OutOfMemory, match=r"^No room\.\n[^\n]*fsdp=True\.$"), naming_options(), naming_options():
        raise OutOfMemory("No room.")


def test_rewards_and_callbacks_have_the_whole_batch_under_a_launcher(monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}.items():
        monkeypatch.setenv(name, str(value))
    args = GRPOConfig()
    with args.distributed_state.leading(), args.main_process_first():
        assert args.distributed_state.gather([1]) == [1]
    with pytest.raises(InputError, match="only rank 0"):
        args.distributed_state.gather([1])
    assert (args.world_size, args.parallel_mode.value) == (2, "distributed")
