"""The shipped agents, each with a model that plays its task well and one that does not."""

import itertools
import re
from pathlib import Path

import pytest

import tandem

ROOT = Path(__file__).parents[2]


def step_of(stage, config, **settings):
    small = {"run.dir": stage.folder / "run", "run.steps": 1, "rollout.prompts_per_step": 1, "rollout.group_size": 2}
    small |= {"model.name": stage.model, "data.eval": None, "rollout.max_new_tokens": 400}
    (line,) = tandem.train(tandem.load_config(ROOT / config, small | settings), restart=True).metrics
    return line


@pytest.mark.parametrize(
    ("config", "reward"), [("recipes/tool-use.toml", "correct"), ("examples/openai-agent/config.toml", "play")]
)
def test_the_calculator(stage_for, config, reward):
    stage, lazy = stage_for("plain"), itertools.cycle([True, False])

    def script(context, turn):
        last = re.findall(r"\d+", context.rpartition("It is 84.")[2])
        return f"It is {last[-1]}." if turn > 3 or next(lazy) else f"multiply({last[0]}, {last[1]})"

    stage.say(script)
    line = step_of(stage, config)
    assert (line[f"rewards/{reward}/mean"], line["episodes/turns"], line["episodes/fork_rate"]) == (0.5, 1.5, 0)


def test_the_game(stage_for):
    def bisects(context, _):
        low, high = 1, 9
        for hint in re.findall("Higher|Lower", context):
            middle = (low + high) // 2
            low, high = (middle + 1, high) if hint == "Higher" else (low, middle - 1)
        return str((low + high) // 2)

    stage = stage_for("plain")
    for script, reward in ((bisects, 1.0), (lambda *_: "Hm.", -0.4)):
        stage.say(script)
        assert step_of(stage, "examples/guess/config.toml")["rewards/Guess/mean"] == pytest.approx(reward)
