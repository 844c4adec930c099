"""Whole runs on tiny models."""

import json
import logging

import peft
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer

import tandem
from tests.support import as_trees, count_of_a, padded_logprobs, rollouts, steps, train, weights, write_project


def test_it_learns_and_the_run_folder_holds_everything(project):
    held_out = {"data__eval": project.with_name("rows.jsonl"), "eval__temperature": 1.0, "run__eval_every": 8}
    result = train(project, run__steps=20, rollout__temperature=0.9, **held_out)

    evaluations = {line["step"]: line["eval/reward"] for line in result.metrics if "eval/reward" in line}
    assert list(evaluations) == [0, 8, 16, 20] and evaluations[20] > evaluations[0] + 5
    assert [(line["step"], line["logprob_gap/max"]) for line in steps(result)] == [(step, 0.0) for step in range(1, 21)]
    assert {"reward", "grad_norm", "step_time", "entropy", "rewards/count_of_a/mean", "epoch"} < set(steps(result)[0])
    assert "kl" not in steps(result)[0]

    first, tokenizer = rollouts(result, 1), AutoTokenizer.from_pretrained(result.model_dir)
    assert [line["group"] for line in first] == [0] * 4 + [1] * 4 + [2] * 4
    assert [rollouts(result, step)[0]["weight_version"] for step in (1, 20)] == [0, 19]
    start = AutoModelForCausalLM.from_pretrained(project.parent / "tiny")
    for line, expected in zip(first, padded_logprobs(start, as_trees(first), 0.9), strict=True):
        assert (torch.tensor(line["logprobs"]) - expected).abs().max() < 1e-4
        assert line["completion"] == tokenizer.decode(line["completion_ids"], skip_special_tokens=True)
        assert line["reward"] == line["completion"].count("a")
        assert line["finish_reason"] == ("stop" if line["completion_ids"][-1] == 2 else "length")


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"rollout__temperature": 0.6}),
        ("qwen2", {"algorithm__beta": 0.1, "algorithm__iterations": 2, "trainer__activation_checkpointing": True}),
        (
            "qwen3",
            {"lora__rank": 4, "algorithm__beta": 0.1, "algorithm__updates_per_batch": 5, "algorithm__loss": "sapo"},
        ),
        ("gpt2", {"rollout__top_k": 20, "rollout__resample_rounds": 2, "trainer__micro_batch_tokens": 50}),
    ],
)
@pytest.mark.slow
def test_the_weights_depend_on_the_seed_and_not_on_the_threads(tmp_path, model_type, settings):
    # Wide enough for PyTorch to divide its own operations among threads.
    project = write_project(tmp_path, model_type, hidden_size=132, intermediate_size=301, tie_word_embeddings=True)
    settings = settings | {
        "rollout__prompts_per_step": 7,
        "rollout__group_size": 6,
        "optimizer__max_grad_norm": 0.01,
        "optimizer__lr": 1e-4,
        "data__shuffle": False,  # so that another seed has the same prompts
    }
    results = [train(project, f"threads{n}", run__threads=n, run__steps=2, **settings) for n in (1, 2, 3, 5)]
    assert len({weights(result) for result in results}) == 1
    assert all(line["logprob_gap/max"] == 0.0 for result in results for line in steps(result))
    assert all(line["grad_norm"] > 0.01 for line in steps(results[0]))  # so every step was clipped
    other = train(project, "other", run__seed=1, run__steps=1, **settings)
    assert [line["completion_ids"] for line in rollouts(other, 1)] != [
        line["completion_ids"] for line in rollouts(results[0], 1)
    ]


def test_the_saved_config_runs_again_as_it_is_and_nothing_is_overwritten(project, monkeypatch, caplog):
    first = train(project, lora__rank=2)
    before, saved = weights(first), first.run_dir / "config.toml"
    (first.run_dir / "notes.txt").write_text("mine")
    monkeypatch.chdir("/")
    assert tandem.load_config(saved).model.kernels == "exact"

    assert tandem.train(saved).metrics == train(project, lora__rank=2).metrics == first.metrics
    assert "holds a finished run" in caplog.text
    with pytest.raises(tandem.InputError, match=r"(?s)run\.dir.*--restart"):
        train(project)
    with pytest.raises(tandem.InputError, match="would be moved"):
        train(project, restart=True, model__name=first.model_dir)

    again = tandem.train(saved, restart=True)
    assert weights(again) == before == (first.run_dir / "previous/1/model/model.safetensors").read_bytes()
    assert len(again.metrics) == 3 and (first.run_dir / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("lora", [{}, {"lora__rank": 4}])
@pytest.mark.parametrize(
    "sampling",
    [
        {"rollout__temperature": 0.6},
        {"rollout__top_p": 0.8},
        {"rollout__top_k": 5},
        {"rollout__min_p": 0.3},
        {"rollout__repetition_penalty": 1.5},
    ],
)
def test_before_any_update_the_ratio_is_1_and_the_kl_is_0_whatever_the_checkpoint_says(tmp_path, lora, sampling):
    project = write_project(tmp_path, attention_dropout=0.5)
    settings = {"algorithm__beta": 0.1, "algorithm__epsilon": 0.0, "run__steps": 2, **lora, **sampling}
    # With top-k the model may never write an "a", and then the project's own reward would teach nothing.
    settings["python"] = {"rewards": lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]}
    clean = train(project, "clean", **settings)
    meddling = {"eos_token_id": 2, "temperature": 0.1, "top_k": 2, "repetition_penalty": 3.0, "do_sample": False}
    (tmp_path / "tiny/generation_config.json").write_text(json.dumps(meddling))
    result = train(project, **settings)
    first, second = steps(result)
    assert (first["kl"], first["clip_ratio/region_mean"], first["logprob_gap/max"]) == (0, 0, 0)
    assert rollouts(result, 2) == rollouts(clean, 2) and weights(result) == weights(clean)
    assert first["grad_norm"] > 0 and second["kl"] > 0


def test_every_stop_token_of_the_model_stops(project):
    (project.parent / "tiny/generation_config.json").write_text(json.dumps({"eos_token_id": [10, 11, 12]}))
    lines = rollouts(train(project, run__steps=1, rollout__group_size=20), 1)
    assert {line["completion_ids"][-1] for line in lines if line["finish_reason"] == "stop"} == {2, 10, 11, 12}
    assert not any({2, 10, 11, 12} & set(line["completion_ids"][:-1]) for line in lines)


@pytest.mark.parametrize("targets", [None, ["q_proj", "lm_head"]])
def test_lora_is_saved_as_an_adapter_and_merged(tmp_path, targets):
    project = write_project(tmp_path, tie_word_embeddings=True)
    result = train(project, lora__rank=4, lora__target_modules=targets)
    expected = rollouts(train(project, "longer", lora__rank=4, lora__target_modules=targets, run__steps=4), 4)
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "tiny")

    def gap(model):
        pairs = zip(expected, padded_logprobs(model, as_trees(expected), 1.0), strict=True)
        return max((torch.tensor(line["logprobs"]) - logprobs).abs().max() for line, logprobs in pairs)

    assert gap(base) > 0.01
    assert gap(AutoModelForCausalLM.from_pretrained(result.model_dir)) < 1e-4
    assert gap(peft.PeftModel.from_pretrained(base, result.run_dir / "adapter")) < 1e-4


def test_python_supplies_rewards_data_and_callbacks(project):
    seen = []

    def reward(completions, level, trainer_state, **kwargs):
        seen.append((trainer_state.global_step, set(level)))
        return count_of_a(completions)

    class StopEarly(tandem.Callback):
        def on_step(self, state, metrics, groups):
            state.should_stop = metrics["step"] == 2

    python = {
        "rewards": [tandem.Reward(reward, weight=2.0)],
        "dataset": [{"prompt": "a", "level": 7}],
        "callbacks": [StopEarly()],
    }
    result = train(project, python=python, algorithm__iterations=2)
    assert seen == [(0, {7}), (2, {7})]
    assert [line["reward"] for line in result.metrics] == [2 * line["rewards/reward/mean"] for line in result.metrics]
    assert result.model_dir.is_dir() and "rewards, train_data" in (result.run_dir / "config.toml").read_text()


@pytest.mark.parametrize(
    ("length", "expected"),
    [({}, (4, 8)), ({"run__epochs": 1.5}, (5, 10)), ({"run__updates": 5}, (3, 5))],
)
def test_the_length_of_a_run(project, length, expected):
    class Count(tandem.Callback):
        def on_end(self, state):
            self.counts = (state.step, state.global_step)

    count = Count()
    train(project, python={"callbacks": [count]}, run__steps=None, algorithm__updates_per_batch=2, **length)
    assert count.counts == expected


def test_resampling_replaces_groups_without_signal_up_to_its_cap(project):
    def only_some_prompts_teach(completion_ids, useful, **kwargs):
        return [float(sum(ids)) if flag else 1.0 for ids, flag in zip(completion_ids, useful, strict=True)]

    rows = [{"prompt": str(n), "useful": n in (1, 4, 9)} for n in range(20)]
    python = {"rewards": only_some_prompts_teach, "dataset": rows}
    result = train(project, python=python, data__shuffle=False, rollout__resample_rounds=2, run__steps=1)
    tokenizer = AutoTokenizer.from_pretrained(result.model_dir)
    prompts = [tokenizer.decode(line["prompt_ids"]) for line in rollouts(result, 1)[::4]]
    assert prompts == [f"<s>user:{n}</s><s>assistant:" for n in (5, 1, 4)]
    assert result.metrics[0]["resampled_groups"] == 3


def test_a_reward_may_first_log_its_timeouts_while_resampling(project):
    def judge(completions, slow, log_metric, **kwargs):
        if any(slow):
            log_metric("judge/timeouts", 2)
        return [0.0] * len(completions)

    python = {"rewards": judge, "dataset": [{"prompt": str(n), "slow": n > 2} for n in range(6)]}
    result = train(project, python=python, data__shuffle=False, rollout__resample_rounds=1, run__steps=1)
    assert result.metrics[0]["judge/timeouts"] == 2


def test_a_run_that_cannot_learn_says_so_once_and_leaves_the_weights_alone(project, caplog):
    python = {
        "rewards": [
            tandem.Reward(lambda completions: [1.0] * len(completions), name="flat"),
            lambda completions: [None] * len(completions),
        ]
    }
    settings = {"rollout__max_new_tokens": 1, "algorithm__mask_truncated_completions": True, "algorithm__beta": 0.1}
    with caplog.at_level(logging.WARNING):
        result = train(project, python=python, run__steps=12, **settings)
    for warning in (
        "no group has differing rewards",
        "truncated and masked out",
        "'flat' has been 1.0",
        "has been None",
    ):
        assert caplog.text.count(warning) == 1
    assert {(line["loss"], line["grad_norm"], line["kl"], line["logprob_gap/max"]) for line in result.metrics} == {
        (0, 0, 0, 0)
    }
    start = safetensors.torch.load_file(project.parent / "tiny/model.safetensors")
    torch.testing.assert_close(safetensors.torch.load(weights(result)), start, rtol=0, atol=0)


def test_long_prompts_are_dropped_before_step_1_to_fit_the_context(tmp_path, caplog):
    project = write_project(tmp_path, "gpt2", max_position_embeddings=64)
    rows = [{"prompt": "a" * size} for size in (3, 30, 31, 500)]  # the chat template adds 18 tokens
    result = train(project, python={"dataset": rows}, run__steps=1)
    assert {len(line["prompt_ids"]) for line in rollouts(result, 1)} == {21, 48}
    assert "2 of" in caplog.text


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mixtral", {"model__kernels": "stock"}),
        ("mamba", {}),
        ("llama", {"model__dtype": "bfloat16", "model__kernels": "stock"}),
    ],
)
def test_a_model_on_stock_operations_trains_and_reports_its_gap(tmp_path, model_type, settings):
    result = train(
        write_project(tmp_path, model_type), algorithm__beta=0.1, trainer__activation_checkpointing=True, **settings
    )
    assert all(
        line["logprob_gap/max"] < (0.1 if "model__dtype" in settings else 1e-4) and line["grad_norm"] > 0
        for line in result.metrics
    )
    assert result.metrics[0]["kl"] < 1e-4 < result.metrics[-1]["kl"]
    assert tandem.load_config(result.run_dir / "config.toml").model.kernels == "stock"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_learns_even_where_the_caller_has_turned_gradients_off(project, usual_weights, mode):
    with mode():
        result = train(project, "off")
    assert weights(result) == usual_weights()


def test_a_logged_metric_cannot_overwrite_tandems_own(project):
    def reward(completions, log_metric, **kwargs):
        for name in [*own, "mine"]:
            log_metric(name, -7.0)
        return count_of_a(completions)

    settings = {"run__steps": 1, "algorithm__beta": 0.1, "algorithm__entropy_coef": 0.01}
    own = train(project, "plain", python={"rewards": count_of_a}, **settings).metrics[0]
    line = train(project, python={"rewards": reward}, **settings).metrics[0]
    assert {"reward", "step", "loss"} <= set(own)
    assert {name for name in line if line[name] == -7} == {"mine", *(f"logged/{name}" for name in own)}


def test_a_token_that_the_model_lacks_is_named(tmp_path):
    with pytest.raises(tandem.InputError, match=r"rows\.jsonl, line \d+: the token .* has 40 embeddings"):
        train(write_project(tmp_path, vocab_size=40))


def test_a_vocabulary_that_is_padded_beyond_the_tokenizers(tmp_path):
    project = write_project(tmp_path, vocab_size=800)
    for file in [*(tmp_path / "tiny").glob("tokenizer*"), tmp_path / "tiny/chat_template.jinja"]:
        file.unlink()
    ByT5Tokenizer().save_pretrained(tmp_path / "tiny")
    lines = rollouts(train(project, rollout__stop=["zz"], run__steps=1), 1)
    assert max(token for line in lines for token in line["completion_ids"]) >= len(ByT5Tokenizer())


@pytest.mark.parametrize(
    "wish", [{"return_dict": False}, {"output_attentions": True}, {"attn_implementation": "flash_attention_2"}]
)
def test_a_checkpoints_wishes_for_how_to_run_change_nothing(project, usual_weights, wish):
    file = project.parent / "tiny/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | wish))
    assert weights(train(project)) == usual_weights()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is a quantized model"),
        ("config.json", {"intermediate_size": 80}, "config.json asks for"),
        ("tokenizer.json", {"model": {"type": "Nonsense"}}, "cannot load the tokenizer"),
    ],
)
def test_a_model_folder_that_cannot_be_used_is_a_clear_error(project, name, change, message):
    file = project.parent / "tiny" / name
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(tandem.InputError, match=message):
        train(project)
