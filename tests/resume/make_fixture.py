"""Writes a project with a killed run, in the format of the Tandem that is imported.

    python -m tests.resume.make_fixture tests/resume/format-2

The run has episodes that fork and fail, KL, a rate that follows evaluations, and batches that were sampled ahead. It
is killed after step 3 of 4, and its checkpoint is of step 2. `expected.safetensors` is from the same run, left alone.
Never write a fixture again once its format is released: it stands for users' run folders.
"""

import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path

import tandem
from tests.support import save_tiny_model

CONFIG = """\
model.name = "tiny"
data = {train = "rows.jsonl", eval = "held-out.jsonl"}
rewards = [{function = "play.py:count_of_a"}, {function = "length_penalty", weight = 0.5, args = {max_tokens = 40}}]
rollout = {prompts_per_step = 2, group_size = 3, max_new_tokens = 48, max_lag = 2, agent = "play.py:play"}
algorithm.beta = 0.1
optimizer = {lr = 1e-2, eps = 1e-3, schedule = "reduce_lr_on_plateau", schedule_args = {patience = 0, factor = 0.5}}
generator.placement = "shared"
run = {dir = "run", steps = 4, checkpoint_every = 2, eval_every = 1}
"""
SMALLEST = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


async def play(episode):
    messages = list(episode.messages)
    first = await episode.chat(messages, max_tokens=6)
    if episode.row["may_fail"] and sum(first["content"].encode()) % 4 == 1:
        raise ValueError("the agent cannot use this reply")
    if sum(first["content"].encode()) % 3 == 1:  # a rewritten history makes the episode fork
        first = {"role": "assistant", "content": "no"}
    second = await episode.chat([*messages, first, {"role": "user", "content": "sure?"}], max_tokens=6)
    return float(len(set(second["content"])))


def count_of_a(completions, **kwargs):
    return [float(sum(message["content"].count("a") for message in chat)) for chat in completions]


class CopyAfterStep3(tandem.Callback):
    """Leaves in `target` what a kill would leave."""

    def __init__(self, project, target):
        self.project, self.target = project, target

    def on_step(self, state, metrics, groups):
        if state.step == 3:
            shutil.copytree(self.project, self.target, ignore=shutil.ignore_patterns("__pycache__", ".lock", "*.html"))


def main(target):
    project = Path(tempfile.gettempdir(), "project")  # run.json names it
    project.mkdir()
    try:
        save_tiny_model(project / "tiny", num_key_value_heads=1, **SMALLEST)
        for name, count in (("rows", 10), ("held-out", 2)):
            rows = [{"prompt": f"{n} + {n * n} = ?", "may_fail": name == "rows"} for n in range(count)]
            (project / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (project / "play.py").write_text("\n\n".join(map(inspect.getsource, (play, count_of_a))))
        (project / "config.toml").write_text(CONFIG)
        shutil.rmtree(target, ignore_errors=True)
        result = tandem.train(project / "config.toml", callbacks=[CopyAfterStep3(project, target)])
        assert (target / "run/checkpoints/step-000002").is_dir(), "the checkpoint was still being written; try again"
        shutil.copy(result.model_dir / "model.safetensors", target / "expected.safetensors")
    finally:
        shutil.rmtree(project)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
