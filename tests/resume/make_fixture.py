"""Writes two projects with killed runs, in the format of the Tandem that is imported.

    python -m tests.resume.make_fixture tests/resume/format-3

Format 2 is frozen: its fixtures stand for users' run folders, so this refuses to write a fixture that exists.

Each run is killed before its last step, one step after a checkpoint that holds batches which were sampled ahead.
`expected.safetensors` is from the same run, left alone.

- The first has episodes that fork and fail, a KL reference that moves, evaluations, and a rate that follows them.
- The second, whose folder ends in `-images`, has images, LoRA, named sources, a teacher, advantages by turn and a chat
  template of its own. It is a fork of `parent/`, a finished run that had been made longer with another rate.

Neither has commits of the hub, calls of tools, or a checkpoint from several ranks.
"""

import argparse
import inspect
import json
import shutil
import tempfile
from pathlib import Path

import tandem
from tandem.run.fork import fork
from tests.images import families
from tests.support import save_tiny_model

CONFIG = """\
model.name = "tiny"
data = {train = "rows.jsonl", eval = "held-out.jsonl"}
rewards = [{function = "play.py:count_of_a"}, {function = "length_penalty", weight = 0.5, args = {max_tokens = 40}}]
rollout = {prompts_per_step = 2, group_size = 3, max_new_tokens = 48, max_lag = 2, agent = "play.py:play"}
algorithm = {beta = 0.1, sync_ref_model = true, ref_model_sync_steps = 1}
optimizer = {lr = 1e-2, eps = 1e-3, schedule = "reduce_lr_on_plateau", schedule_args = {patience = 0, factor = 0.5}}
generator.placement = "shared"
run = {dir = "run", steps = 4, checkpoint_every = 2, eval_every = 1}
"""
IMAGES_CONFIG = """\
model.name = "tiny"
lora.rank = 2
data.train = [{source = "seen.jsonl", name = "seen"}, {source = "sums.jsonl", name = "sums"}]
data.chat_template = "tiny/chat_template.jinja"
rewards = [{function = "play.py:checksum"}]
rollout = {prompts_per_step = 2, group_size = 2, max_new_tokens = 64, max_lag = 2, agent = "play.py:look"}
algorithm.advantage = "turn"
teacher.name = "tiny"
optimizer = {lr = 1e-2, eps = 1e-3}
generator.placement = "shared"
run = {dir = "run", steps = 5, checkpoint_every = 3, keep_checkpoints = 1}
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


async def look(episode):
    import PIL.Image

    first = await episode.chat(episode.messages, max_tokens=4)
    episode.reward(float(len(set(first["content"]))))
    shown = [{"type": "image", "image": PIL.Image.new("RGB", (32, 32), "red")}, {"type": "text", "text": "and now?"}]
    await episode.chat([*episode.messages, first, {"role": "user", "content": shown}], max_tokens=4)


def checksum(completions, log_extra, **kwargs):
    log_extra("last", [chat[-1]["content"] for chat in completions])
    return [float(sum(chat[-1]["content"].encode()) % 5) for chat in completions]


class CopyBeforeLastStep(tandem.Callback):
    """Leaves in `target` what a kill would leave."""

    def __init__(self, project, target):
        self.project, self.target = project, target

    def on_step(self, state, metrics, groups):
        if state.step == state.total_steps - 1:
            assert (self.project / f"run/checkpoints/step-{state.step - 1:06d}").is_dir(), "a slow disk; try again"
            shutil.copytree(self.project, self.target, ignore=shutil.ignore_patterns("__pycache__", ".lock", "*.html"))


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_text_project(project):
    save_tiny_model(project / "tiny", num_key_value_heads=1, **SMALLEST)
    for name, count in (("rows", 10), ("held-out", 2)):
        rows = [{"prompt": f"{n} + {n * n} = ?", "may_fail": name == "rows"} for n in range(count)]
        write_rows(project / f"{name}.jsonl", rows)
    (project / "play.py").write_text("\n\n".join(map(inspect.getsource, (play, count_of_a))))
    (project / "config.toml").write_text(CONFIG)


def write_image_project(project):
    families.qwen2_5_vl(project / "tiny", num_hidden_layers=1)
    for n in range(2):
        families.picture(n, (32, 32)).save(project / f"{n}.png")
    write_rows(project / "seen.jsonl", [{"prompt": "what is this?", "image": f"{n}.png"} for n in range(2)])
    write_rows(project / "sums.jsonl", [{"prompt": f"{n} + {n} = ?"} for n in range(2)])
    (project / "play.py").write_text("\n\n".join(map(inspect.getsource, (look, checksum))))
    (project / "config.toml").write_text(IMAGES_CONFIG)
    parent = tandem.load_config(project / "config.toml", {"run.dir": project / "parent"})
    tandem.train(tandem.load_config(parent, {"run.steps": 1, "optimizer.lr": 2e-2}))
    tandem.train(parent, accept_changes=True)
    fork(project / "parent", project / "run", 2, {})


def write_fixture(write_project, target):
    assert not target.exists(), f"{target} exists, and a fixture is never written again"
    project = Path(tempfile.gettempdir(), "project")  # run.json names it
    project.mkdir()
    try:
        write_project(project)
        result = tandem.train(project / "config.toml", callbacks=[CopyBeforeLastStep(project, target)])
        shutil.copy(result.model_dir / "model.safetensors", target / "expected.safetensors")
    finally:
        shutil.rmtree(project)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", type=Path)
    target = parser.parse_args().target.resolve()
    write_fixture(write_text_project, target)
    write_fixture(write_image_project, target.with_name(f"{target.name}-images"))
