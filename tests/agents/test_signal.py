"""What episodes are paid for: their own rewards, their failures, their tasks and their limits."""

import asyncio
import itertools
import random
import time

import numpy as np
import pytest

from tandem import InputError, Skip, TandemError
from tests.agents.scripts import SURE, call, multiply


@pytest.mark.parametrize(("choice", "expected"), [("worst", -1), (-5, -5), ("skip", None)])
def test_an_agent_that_raises_after_a_reply_gets_what_on_failure_says(stage, choice, expected):
    async def agent(episode):
        await episode.chat(episode.messages)
        return [-1, 2][episode._trajectory.index]

    samples = stage.run(["a"], agent, rewards=[], rollout__group_size=3, rollout__on_failure=choice)
    assert [sample.reward for sample in samples] == [-1, 2, expected] and "IndexError" in samples[2].failure


def test_what_is_not_the_models_fault_is_left_out(stage):
    async def agent(episode):
        1 / episode._trajectory.index  # before the model has spoken
        await episode.chat(episode.messages)
        if episode._trajectory.index == 1:
            raise ExceptionGroup("in a task", [Skip("the search is down")])
        return 1

    samples = stage.run(["a"], agent, rewards=[], rollout__group_size=3)
    assert [sample.reward for sample in samples] == [None, None, 1] and samples[1].skipped == "the search is down"


def test_a_tool_can_skip_its_episode(stage):
    calls = itertools.count()

    def search() -> str:
        """Searches."""
        if next(calls):
            raise Skip("the search is down")
        return "found"

    assert {sample.skipped for sample in stage.run([call("search", "{}"), "a"], tools=[search])} == {
        None,
        "the search is down",
    }


def test_many_failures_stop_the_run_unless_they_are_given_a_number(stage):
    async def agent(episode):
        await episode.chat(episode.messages)
        return [1][episode._trajectory.index]

    with pytest.raises(TandemError, match=r"(?s)2 of 3 episodes failed.*on_failure to a number"):
        stage.run(["a"], agent, rewards=[], rollout__group_size=3)
    samples = stage.run(["a"], agent, rewards=[], rollout__group_size=3, rollout__on_failure=0)
    assert [sample.reward for sample in samples] == [1, 0, 0]


def test_an_agent_that_is_stopped_does_not_escape_its_reward(stage):
    async def agent(episode):
        while not await episode.chat(episode.messages) or episode._trajectory.index:
            pass
        return -1

    assert [sample.reward for sample in stage.run(["a"], agent, rewards=[], rollout__max_turns=1)] == [-1, -1]


def test_an_agent_gives_named_rewards_and_metrics_and_credits_turns(stage):
    async def agent(episode):
        for text, value in (("A long first question", 0.5), ("Second", np.float32(0.25))):
            await episode.chat([{"role": "user", "content": text}])
            episode.reward(value)
        episode.log_metric("tries", episode._trajectory.index)
        episode.log_metric("loss", 3)
        return {"correct": 1, "style": None}

    sample, _ = stage.run(["a"], agent, rewards=[])
    assert (sample.rewards, sample.reward) == ({"correct": 1, "agent": 0.75}, 1.75)
    assert [turn.reward for turn in sample.turns] == [0.5, 0.25]
    assert (stage.metrics["tries"], stage.metrics["logged/loss"]) == (0.5, 3)


def test_each_task_credits_its_own_turn(stage):
    async def agent(episode):
        both = asyncio.Barrier(2)

        async def part(number):
            await episode.chat([{"role": "user", "content": f"Part {number}"}])
            await both.wait()
            episode.reward(number)

        await asyncio.gather(part(2), part(1))

    sample, _ = stage.run(["a"], agent, rewards=[])
    assert [(turn.reward, "Part 2" in stage.tokenizer.decode(turn.context.ids)) for turn in sample.turns] == [
        (2, True),
        (1, False),
    ]


def test_calls_that_race_for_the_last_turn_are_not_trained(stage):
    async def agent(episode):
        chats = [episode.messages, [SURE]][: 1 + episode._trajectory.index]
        await asyncio.gather(*map(episode.chat, chats))
        return 1

    sound, raced = stage.run(["a"], agent, rewards=[], rollout__max_turns=1)
    assert (sound.reward, raced.reward, raced.turns) == (1, 0, []) and "rollout.max_turns" in raced.failure


def test_gymnasium_as_it_defines_itself(stage):
    class Walk:
        def reset(self, *, seed=None, options=None):
            self.place, self.done = 0, True
            return {"seed": type(seed).__name__, "answer": options["answer"], "at": np.int64(0)}, {}

        def get_reward(self):
            return np.array([9.0]) if self.place == 3 else np.float32(-1)

        def step(self, action):
            self.place += 1
            return np.arange(2), self.get_reward(), np.bool_(self.place == 3), False, {}

    class Wrapper(Walk):
        def reset(self, **keywords):
            return super().reset(**keywords)

    sample, _ = stage.run("abc", environment=Wrapper, rewards=[])
    assert (sample.reward, [turn.reward for turn in sample.turns]) == (7, [-1, -1, 9])
    assert sample.prompt.content[-1]["content"].endswith("{'seed': 'int', 'answer': 12, 'at': 0}")
    assert sample.messages[1]["content"] == "[0, 1]"


def test_an_empty_cell_replaces_neither_the_seed_nor_a_default(stage):
    class Game:
        def reset(self, seed=None, level=3):
            return f"{seed} {level}", {}

        def step(self, action):
            return "", 0, True, False, {}

    rows = [{"prompt": "A", "seed": 7, "level": 1}, {"prompt": "B", "seed": None, "level": None}]
    samples = stage.run("a", environment=Game, rows=rows, rollout__prompts_per_step=2, data__shuffle=False)
    fixed, _, free, sibling = (sample.prompt.content[-1]["content"].split() for sample in samples)
    assert fixed == ["A", "7", "1"] and free == sibling and free[1].isdigit() and free[2] == "3"


def test_step_is_a_tool_where_the_config_says_so(stage):
    class Robot:
        def reset(self): ...

        def step(self, metres: int) -> str:
            """Walks."""
            return f"Walked {metres}."

    sample, _ = stage.run([call("step", '{"metres": 2}'), "a"], environment=Robot, rollout__environment_api="trl")
    assert sample.messages[1]["content"] == "Walked 2."


@pytest.mark.parametrize("library", [random, np.random])
def test_a_game_on_a_global_generator_plays_as_it_would_alone(stage, library):
    class Dice:
        def reset(self, seed):
            library.seed(seed)
            self.seed = seed
            return self.step("")[0], {}

        def step(self, action):
            time.sleep(0.002)
            return f"{library.random():.6f}", 0, action == "c", False, {}

    def reward(environments, prompts, completions, **_):
        for game, prompt, completion in zip(environments, prompts, completions, strict=True):
            library.seed(game.seed)
            seen = [prompt[-1]["content"].split()[-1], completion[1]["content"], completion[3]["content"]]
            assert seen == [f"{library.random():.6f}" for _ in seen]
        return [1.0] * len(prompts)

    samples = stage.run("abc", environment=Dice, rewards=[reward], rollout__group_size=4, rollout__prompts_per_step=2)
    assert [sample.reward for sample in samples] == [1] * 8


def test_calls_are_recorded_even_where_their_results_do_not_fit(stage):
    def explodes() -> str:
        """Fails."""
        raise ValueError("x" * 300)

    sample, _ = stage.run([call("multiply", '{"a": 3, "b": 4}'), call("explodes", "{}")], tools=[multiply, explodes])
    assert sample.tool_calls == [
        {"name": "multiply", "status": "ok", "shown": True},
        {"name": "explodes", "status": "failed", "result": "x" * 300, "shown": False},
    ]


def test_limits_on_prompts_count_the_tools(stage_for):
    stage = stage_for("plain")
    rows = [{"prompt": "word " * 20 + "So?"}, {"prompt": "So?"}]
    settings = {"tools": [multiply], "rows": rows, "data__max_prompt_tokens": 200, "data__shuffle": False}
    settings["rollout__prompts_per_step"] = 2
    long, _, short, _ = stage.run(["multiply(3, 4)", "12"], data__overlong="truncate", **settings)
    text = stage.tokenizer.decode(long.prompt.ids)
    assert len(long.prompt.ids) == 200 > len(short.prompt.ids) and len(long.rows) == 1 and len(long.turns) == 2
    assert "Multiplies two numbers." in text and text.endswith("word So?<|im_end|>\n<|im_start|>assistant\n")

    long, _, short, _ = stage.run(["a"], **settings)
    assert "data.max_prompt_tokens" in long.skipped and not short.skipped
    with pytest.raises(InputError, match=r"data\.max_prompt_tokens"):
        stage.run(["a"], data__overlong="error", **settings)
