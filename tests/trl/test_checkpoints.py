import json
import shutil
import time

import peft
import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from tandem import InputError
from tandem.cli import main
from tandem.system.interrupts import Interrupted
from tests.resume.test_pinning import FIRST, SECOND, publish  # noqa: F401
from tests.support import save_tiny_model
from tests.trl.cases import ROWS, spread

FOUR = {"max_steps": 4, "save_steps": 1, "learning_rate": 0.01}


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def kept(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def logged_updates(trainer):
    return [line["step"] for line in trainer.state.log_history if "reward" in line]


class StopAt(transformers.TrainerCallback):
    def __init__(self, update):
        self.update = update

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop = state.global_step == self.update


def test_any_kept_checkpoint_loads_and_resumes_to_the_same_weights(make_trainer, tmp_path):
    out = tmp_path / "out"
    saves = []

    class Watcher(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            loaded = transformers.AutoModelForCausalLM.from_pretrained(get_last_checkpoint(out))
            saves.append((state.global_step, same_weights(loaded, model)))

    whole = make_trainer(FOUR, callbacks=[Watcher])
    whole.train()
    assert saves == [(1, True), (2, True), (3, True), (4, True)]
    shutil.copytree(out / "checkpoint-1", tmp_path / "copy")

    back = make_trainer(FOUR, callbacks=[StopAt(3)])
    back.train(str(out / "checkpoint-2"))
    assert logged_updates(back) == [1, 2, 3]
    assert kept(out / "previous" / "1") == ["checkpoint-3", "checkpoint-4"]
    requeued = make_trainer(FOUR, model=get_last_checkpoint(out))
    requeued.train(resume_from_checkpoint=get_last_checkpoint(out))
    assert logged_updates(requeued) == [1, 2, 3, 4]
    assert same_weights(requeued.model, whole.model)

    elsewhere = make_trainer(FOUR)
    elsewhere.args.output_dir = tmp_path / "elsewhere"
    elsewhere.train(tmp_path / "copy")
    assert kept(tmp_path / "elsewhere") == ["checkpoint-2", "checkpoint-3", "checkpoint-4"]
    assert same_weights(elsewhere.model, whole.model)

    make_trainer({"max_steps": 1}).train()
    assert kept(out) == ["checkpoint-1"]  # or get_last_checkpoint would find the earlier run's

    shutil.copytree(tmp_path / "elsewhere" / "checkpoint-3", out / "checkpoint-3")
    adopted = make_trainer(FOUR)
    adopted.train(get_last_checkpoint(out))
    assert kept(out) == ["checkpoint-3", "checkpoint-4"]
    assert same_weights(adopted.model, whole.model)


def test_a_rewards_counters_are_no_change_and_an_option_may_change(make_trainer, tmp_path, caplog):
    calls = 0
    started = time.time()

    def counting(completion_ids, **kwargs):
        nonlocal calls, started
        calls += 1
        started = time.time()
        return spread(completion_ids)

    lora = {"reward_funcs": counting, "peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    make_trainer(FOUR | {"save_total_limit": 1}, callbacks=[StopAt(2)], **lora).train()
    assert kept(tmp_path / "out") == ["checkpoint-2"]
    assert peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out" / "checkpoint-2")
    make_trainer(FOUR | {"learning_rate": 0.5}, **lora).train(True)
    assert calls == 4
    assert [message for message in caplog.messages if "change" in message] == [
        "Going on with a change to optimizer.lr: 0.01 is now 0.5."
    ]


def test_a_resume_does_not_take_a_new_commit_of_the_model_unasked(make_trainer, model_dir, tmp_path, publish):  # noqa: F811
    options = {"beta": 0.1, "save_steps": 1}
    publish("someone/tiny", FIRST, model_dir)
    whole = make_trainer(options, model="someone/tiny")
    whole.train()
    publish("someone/tiny", SECOND, save_tiny_model(tmp_path / "other", seed=1))
    with pytest.raises(InputError, match=f'changed on the Hub.*"revision": "{FIRST}"'):
        make_trainer(options, model="someone/tiny").train(tmp_path / "out/checkpoint-1")
    resumed = make_trainer(options | {"model_init_kwargs": {"revision": FIRST}}, model="someone/tiny")
    resumed.train(tmp_path / "out/checkpoint-1")
    assert same_weights(resumed.model, whole.model)


def test_a_checkpoint_that_cannot_be_resumed_is_named_and_nothing_moves(make_trainer, tmp_path):
    out = tmp_path / "out"
    make_trainer({"save_steps": 1, "save_only_model": True}).train()
    with pytest.raises(InputError, match=r"no folder .* has checkpoint-1, checkpoint-2"):
        make_trainer().train(out / "checkpoint-7")
    with pytest.raises(InputError, match="pass it as `model`"):
        make_trainer().train(out / "checkpoint-1")
    assert not (out / "previous").exists()


def test_a_checkpoint_that_a_callback_asks_for_resumes_though_the_strategy_saves_none(make_trainer, tmp_path):
    class SaveFirst(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_save = state.global_step == 1

    whole = make_trainer({"save_strategy": "no"}, callbacks=[SaveFirst])
    whole.train()
    resumed = make_trainer({"save_strategy": "no"})
    resumed.train(tmp_path / "out" / "checkpoint-1")
    assert same_weights(resumed.model, whole.model)


def test_an_interruption_between_checkpoints_keeps_the_history_and_the_best(make_trainer, tmp_path):
    def worse_and_interrupted(completion_ids, trainer_state, **kwargs):
        if trainer_state.global_step == 3 and not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            raise Interrupted("SIGTERM")
        return [score - 100 * trainer_state.global_step for score in spread(completion_ids)]

    options = FOUR | {"save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    arguments = {"reward_funcs": worse_and_interrupted, "eval_dataset": ROWS[:1]}
    with pytest.raises(KeyboardInterrupt):
        make_trainer(options, **arguments).train()
    resumed = make_trainer(options, **arguments)
    resumed.train(True)
    assert logged_updates(resumed) == [1, 2, 3, 4]
    assert resumed.state.best_model_checkpoint == str(tmp_path / "out" / "checkpoint-2")


@pytest.mark.parametrize("strategy", ["steps", "best"])
def test_the_best_model_is_kept_and_loaded_at_the_end(make_trainer, tmp_path, strategy):
    def peaks_at_two(completion_ids, trainer_state, **kwargs):
        return [score - 100 * abs(trainer_state.global_step - 2) for score in spread(completion_ids)]

    options = {"eval_strategy": "steps", "save_strategy": strategy, "save_total_limit": 1}
    trainer = make_trainer(
        FOUR | options | {"load_best_model_at_end": True},
        reward_funcs=peaks_at_two,
        eval_dataset=ROWS[:1],
        callbacks=[transformers.EarlyStoppingCallback(5)],
    )
    trainer.train()
    best = tmp_path / "out" / "checkpoint-2"
    assert trainer.state.best_model_checkpoint == str(best)
    assert kept(tmp_path / "out") == ["checkpoint-2", "checkpoint-4"][: 2 if strategy == "steps" else 1]
    assert same_weights(trainer.model, transformers.AutoModelForCausalLM.from_pretrained(best))
    assert "EarlyStoppingCallback" in json.loads((best / "trainer_state.json").read_text())["stateful_callbacks"]


@pytest.mark.parametrize("place", ["fork", "moved/previous/1"])
def test_frozen_weights_that_a_script_changed_stay_with_a_fork_and_an_earlier_run(
    make_trainer, model_dir, tmp_path, capsys, place
):
    out, run, exported = tmp_path / "out", str(tmp_path / place), str(tmp_path / "exported")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_dir)
    model.model.norm.weight.data.mul_(2)
    make_trainer({"save_steps": 1}, model=model, peft_config=peft.LoraConfig(task_type="CAUSAL_LM")).train()
    expected = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    if place == "fork":
        assert main(["fork", str(out), run, "--step", "2"]) == 0
    else:
        make_trainer({"max_steps": 1}).train()
    out.rename(tmp_path / "moved")
    assert main(["export", run, exported]) == 0
    assert same_weights(transformers.AutoModelForCausalLM.from_pretrained(exported), expected)

    for base in list(tmp_path.glob("*/base-*")):
        shutil.rmtree(base)
    assert main(["export", run, str(tmp_path / "again")]) == 2
    assert "frozen weights were in" in capsys.readouterr().err
