"""Run folders and metrics that are made up, so that a test knows what it must find."""

import json

import tomli_w


def step_line(step, **changes):
    """A healthy step."""
    return {
        "step": step,
        "reward": step / 100,
        "rewards/correct/mean": step / 200,
        "rewards/correct/std": 0.4,
        "rewards/brief/mean": step / 400,
        "rewards/brief/std": 0.1,
        "frac_reward_zero_std": 0.25,
        "completions/mean_length": 20.0,
        "completions/clipped_ratio": 0.125,
        "entropy": 1.5,
        "loss": 1e-9,
        "kl": step / 1000,
        "grad_norm": 2.0,
        "logprob_gap/max": 0.0,
        "time/generate": 5.0,
        "time/reward": 1.0,
        "time/update": 3.0,
        "time/publish": 0.5,
        "step_time": 10.0,
    } | changes


def eval_line(step):
    return {"step": step, "eval/reward": 0.25 + step / 100, "eval/pass@4": 0.75, "eval/completions/mean_length": 9.0}


def sample_lines(step):
    return [
        {
            "group": group,
            **({} if index else {"prompt": f"question {step}.{group}"}),
            "source": "rows.jsonl, line 1",
            "completion_ids": [7] * (index + 3),
            "completion": f"answer {step}.{group}.{index}",
            "finish_reason": "stop" if index else "length",
            "reward": 1.5 * index,
            "rewards": {"correct": index, "brief": 0.25 if index else None},
            "advantage": 0.707 if index else -0.707,
        }
        for group in range(2)
        for index in range(2)
    ]


def episode_lines(step):
    """One group: an episode with a tool call, one whose history was rewritten, and one whose environment failed."""
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
    common = {"group": 0, "source": "rows.jsonl, line 1", "finish_reason": "stop", "advantage": 0.0}
    tokens = {"completion_ids": [5, 6, 7], "logprobs": [-0.1, None, -0.2], "loss_mask": [True, False, True]}
    return [
        common
        | tokens
        | {
            "prompt": "What is 2 + 3?",
            "reward": 1.0,
            "completion": "It is 5.",
            "messages": [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "name": "add", "content": "5"},
                {"role": "assistant", "content": "It is 5."},
            ],
            "spans": [["add(2, 3)</s>", True], ["<s>tool:5</s><s>assistant:", False], ["It is 5.</s>", True]],
        },
        common
        | tokens
        | {
            "prompt": "What is 2 + 3? Be brief.",
            "reward": 0.0,
            "spans": [["Six.</s>", True]],
            "forks": [{"spans": [["<s>user:Again.</s>", False], ["Seven.</s>", True]]}],
        },
        common | {"reward": None, "messages": [], "spans": [], "failure": "KeyError: 'board'"},
    ]


def troubled_lines(step):
    """Groups of episodes. All is well in the first, and each of the others has its own trouble."""

    def episode(group, calls, **changes):
        results = [[f"<s>tool:{call['result']}</s>", False] for call in calls if call["shown"]]
        spans = [["call()", True], *results]
        return {
            "group": group,
            "reward": 0,
            "advantage": 0,
            "spans": spans,
            **({"tool_calls": calls} if calls else {}),
        } | changes

    def call(status, result, shown=True):
        return {"name": "add", "status": status, "result": result, "shown": shown}

    return [
        episode(0, [call("ok", "5")], prompt="first"),
        episode(0, [call("ok", "5")]),
        episode(1, [], prompt="second", reward=1),
        episode(1, [call("ok", "5"), call("failed", "No such key"), call("failed", "Too late", shown=False)]),
        episode(2, [call("timeout", "Too slow")], prompt="third", failure="KeyError: 'board'"),
        episode(2, [call("ok", "5")], reward=None, skipped="The judge is down."),
        episode(3, [call("ok", "5")], prompt="fourth", extras={"timed_out": "tests"}),
    ]


def write_lines(path, lines, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode) as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)


def write_run(folder, steps, line=step_line, samples=sample_lines, config=None):
    lines = [eval_line(0), *map(line, range(1, steps + 1)), eval_line(steps)]
    write_lines(folder / "metrics.jsonl", lines)
    (folder / "config.toml").write_text(tomli_w.dumps({"model": {"name": "tiny"}} | (config or {})))
    for step in range(1, steps + 1) if samples else ():
        write_lines(folder / "rollouts" / f"step-{step:06d}.jsonl", samples(step))
    return folder
